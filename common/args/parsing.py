"""Turns a dataclass into command-line flags, with a config file underneath them."""

import argparse
import dataclasses
import json
import math
import operator
import os
import re
import reprlib
import sys
import types
import typing
from collections.abc import Iterable
from typing import Any, Literal, NoReturn, TypeVar

from common.base import UsageError

from .config_file import read_config
from .other_tools import Translation, unknown_flags

_T = TypeVar("_T")
_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_DEEPEST = 16  # levels of lists and dicts in a value
_shown = reprlib.repr  # a value, cut short for a message
_COMPARISONS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}


def flag(
    default: Any,
    help: str,
    *,
    group: str = "Method",
    aliases: Iterable[str] = (),
    shorthands: dict[str, str] | None = None,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    may_change: bool = False,
    replaces: str | None = None,
    several: bool = False,
    words: bool = False,
) -> Any:
    """Declare a dataclass field as a flag.

    `shorthands` are switches that stand for one value, as `--bf16` does for `--mixed_precision bf16`.
    `may_change` marks a flag that a resumed run may set differently.
    `replaces` names a key of the config file that is dropped when the command line changes this flag.
    `several` lets a text flag be repeated: its value is then a list, and stays a text if it is given once.
    `words` makes a list of numbers or texts follow its flag word by word, and not as JSON.
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    metadata = {
        "help": help,
        "group": group,
        "aliases": tuple(aliases),
        "shorthands": shorthands or {},
        "bounds": {words: limit for words, limit in bounds.items() if limit is not None},
        "may_change": may_change,
        "replaces": replaces,
        "several": several,
        "words": words,
    }
    return dataclasses.field(default=default, metadata=metadata)


def parse_args(cls: type[_T], argv: list[str] | None = None, environment: dict[str, str] | None = None) -> _T:
    """Build `cls` from the command line, then `--config`, then the variable that `environment` names for a flag.

    Where `cls` has the attribute `given`, it gets the names of the fields that the command line or the config file set.
    """
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    hints = typing.get_type_hints(cls)
    words = [_with_underscores(word) for word in (sys.argv[1:] if argv is None else argv)]
    namespace, unknown = _build_parser(cls, fields, hints).parse_known_args(words)
    if unknown and not unknown[0].startswith("-"):
        raise UsageError(f"{unknown[0]!r} belongs to no flag. Put quotes around a value with spaces or wildcards.")
    given = vars(namespace)
    config, *further = dict.fromkeys(given.pop("config", None) or [None])
    if further:
        raise UsageError(f"--config is given twice, as {config} and {further[0]}. Keep one.")
    for name in given.keys() & fields:
        if isinstance(repeats := given[name], list):
            given[name] = _joined(repeats, hints[name], fields[name])
    configured, typed = _by_field(fields, hints, config, given | unknown_flags(unknown))

    values = {name: os.environ[variable] for name, variable in (environment or {}).items() if variable in os.environ}
    values |= configured
    for name, value in typed.items():
        if value != values.get(name):
            values.pop(fields[name].metadata.get("replaces", ""), None)
    switched_off = [
        (shorthand, name, value)
        for name, field in fields.items()
        for shorthand, value in field.metadata.get("shorthands", {}).items()
        if _BOOLEANS.get(str(given.get(shorthand)).lower()) is False
    ]
    for _, name, value in switched_off:
        if values.get(name) == value:
            del values[name]
    args = cls(**{name: _convert(value, hints[name], fields[name]) for name, value in (values | typed).items()})
    for shorthand, name, value in switched_off:
        if getattr(args, name) == value:
            raise UsageError(f"--{shorthand} is false, yet the launcher or another flag implies it. Set --{name}.")
    if hasattr(cls, "given") and "given" not in fields:
        names = {*(configured.keys() & values), *typed, *(name for _, name, _ in switched_off)}
        args.given = frozenset(names)  # type: ignore[attr-defined]
    return args


def refuse_unused(args: Any, names: Iterable[str], reason: str) -> None:
    """Raise if one of the flags `names` was moved off its default, although it can have no effect."""
    for name in changed_flags(args, names):
        raise UsageError(f"--{name} has no effect {reason}. Remove it.")


def changed_flags(args: Any, names: Iterable[str]) -> list[str]:
    """Those of `names` that are not at their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    return [name for name in names if getattr(args, name) != defaults[name]]


def as_values(value: str | list[str] | None) -> list[Any]:
    """The values of a flag that may be given several times."""
    if isinstance(value, list):
        return value
    return [value] if value else []


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")


def _build_parser(cls: type, fields: dict[str, dataclasses.Field], hints: dict[str, Any]) -> argparse.ArgumentParser:
    parser = _Parser(
        usage="%(prog)s --model_name_or_path MODEL --dataset DATA --output_dir DIR [flags]",
        description=cls.__doc__,
        epilog="--flag-name equals --flag_name. A switch takes --x, --x true or --x false. "
        "`none` unsets an optional value of --config.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    titles = ["Config", "Method", *(field.metadata.get("group", "Method") for field in fields.values())]
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(titles)}
    groups["Config"].add_argument(
        "--config", action="append", metavar="FILE", help="YAML or JSON file of flags; the command line wins"
    )
    for name, field in fields.items():
        kind = _without_none(hints[name])
        text = field.metadata.get("help", "") + ("" if field.default in (None, "") else f" (default: {field.default})")
        group = groups[field.metadata.get("group", "Method")]
        spellings = [f"--{spelling}" for spelling in (name, *field.metadata.get("aliases", ()))]
        switch: dict[str, Any] = {"nargs": "?", "const": True, "metavar": "BOOL"}
        metavar = {int: "N", float: "X", str: "TEXT"}.get(kind, "JSON")
        if typing.get_origin(kind) is Literal:
            metavar = "|".join(typing.get_args(kind))
        options = switch if kind is bool else {"metavar": metavar, "action": "append"}
        if field.metadata.get("words"):
            options = {"metavar": "X" if kind == list[float] else "TEXT", "action": "extend", "nargs": "+"}
        group.add_argument(*spellings, help=text.replace("%", "%%"), **options)
        for shorthand, value in field.metadata.get("shorthands", {}).items():
            group.add_argument(f"--{shorthand}", help=f"the same as --{name} {value}", **switch)
    return parser


def _with_underscores(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _joined(values: list[str], hint: Any, field: dataclasses.Field) -> Any:
    """One value from all that the command line gives a flag. Lists and dicts add up."""
    kind = _without_none(hint)
    if len(values) == 1:
        return values[0]
    if field.metadata.get("several") or field.metadata.get("words"):
        return values
    if typing.get_origin(kind) is list:
        return [item for value in values for item in _convert(value, hint, field) or []]
    if typing.get_origin(kind) is dict:
        return {key: item for value in values for key, item in (_convert(value, hint, field) or {}).items()}
    if len(set(values)) > 1 and os.environ.get("RANK", "0") == "0":
        print(
            f"warning: --{field.name} is given {len(values)} times, and only the last value, {values[-1]}, is used.",
            file=sys.stderr,
        )
    return values[-1]


def _by_field(
    fields: dict[str, dataclasses.Field], hints: dict[str, Any], config: str | None, command: dict[str, Any]
) -> list[dict[str, Any]]:
    """The values of the config file and of the command, by field. All that is wrong with either is one error."""
    owners = {
        spelling: field
        for field in fields.values()
        for spelling in (field.name, *field.metadata.get("aliases", ()), *field.metadata.get("shorthands", ()))
    }

    def check(spelling: str, value: Any) -> Any:
        field = owners[spelling]
        if spelling in field.metadata.get("shorthands", ()):
            return _boolean(value, spelling)
        return _convert(value, hints[field.name], field)

    translation = Translation(owners, check)
    sources = [translation.translate(read_config(config), "", f" in {config}") if config else []]
    sources.append(translation.translate(command, "--"))
    if translation.notice() and os.environ.get("RANK", "0") == "0":
        print(translation.notice(), file=sys.stderr)
    if translation.problems:
        count = [f"{len(translation.problems)} settings need a change:"] if len(translation.problems) > 1 else []
        raise UsageError("\n  ".join(count + translation.problems))
    return [_resolved(pairs, owners) for pairs in sources]


def _resolved(pairs: list[tuple[str, Any]], owners: dict[str, dataclasses.Field]) -> dict[str, Any]:
    """Resolve aliases and shorthands to field names."""
    values: dict[str, Any] = {}
    for spelling, value in pairs:
        field = owners[spelling]
        if spelling in field.metadata.get("shorthands", ()):
            if not _boolean(value, spelling):
                continue
            value = field.metadata["shorthands"][spelling]
        if field.name in values and values[field.name] != value:
            raise UsageError(f"--{field.name} is set to both {values[field.name]} and {value}. Keep one.")
        values[field.name] = value
    return values


def _without_none(hint: Any) -> Any:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return next(option for option in typing.get_args(hint) if option is not type(None))
    return hint


def _boolean(value: Any, name: str) -> bool:
    if str(value).lower() not in _BOOLEANS:
        raise UsageError(f"--{name} takes true or false, not {_shown(value)}.")
    return _BOOLEANS[str(value).lower()]


def _convert(value: Any, hint: Any, field: dataclasses.Field) -> Any:
    kind, name = _without_none(hint), field.name
    if isinstance(value, list) and field.metadata.get("several"):
        if len(value) > 1:
            return [_text(item, name) for item in value]
        value = value[0] if value else field.default
    if value in (None, "none") and type(None) in typing.get_args(hint):
        return None
    if field.metadata.get("words") and kind == list[str]:
        return [_text(word, name) for word in (value if isinstance(value, list) else [value])] or None
    if field.metadata.get("words"):  # "3 1", "3,1" and "[3, 1]" are the same
        return [_number(word, float, field) for word in re.findall(r"[^\s,'\[\]]+", str(value))]
    if kind is bool:
        return _boolean(value, name)
    if kind in (int, float):
        return _number(value, kind, field)
    if typing.get_origin(kind) is Literal:
        choices = typing.get_args(kind)
        if value not in choices and "no" in choices and _BOOLEANS.get(str(value).lower()) is False:
            return "no"  # YAML tools rewrite a bare `no` as false
        if value not in choices:
            raise UsageError(f"--{name} must be one of {', '.join(choices)}, not {_shown(value)}.")
        return value
    if kind is str:
        return _text(value, name)
    return _container(value, typing.get_origin(kind) or kind, name)


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str) or re.search("[\0\ud800-\udc7f\udd00-\udfff]", value):  # no path can hold these
        raise UsageError(f"--{name} takes text, not {_shown(value)}.")
    return value


def _container(value: Any, kind: type, name: str) -> Any:
    try:
        value = json.loads(value) if isinstance(value, str) else value
        json.dumps(value, sort_keys=True)  # a checkpoint keeps it as JSON
        if _depth(value) > _DEEPEST:
            raise ValueError("it is nested too deeply")
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"--{name} takes JSON: {error}.") from error
    if not isinstance(value, kind):
        raise UsageError(f"--{name} takes a {kind.__name__}, not {_shown(value)}.")
    return {key: _float_if_exponent(item) for key, item in value.items()} if isinstance(value, dict) else value


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _float_if_exponent(value: Any) -> Any:
    """YAML reads 1e-5 as text."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d+", value) else value


def _number(value: Any, kind: type, field: dataclasses.Field) -> float:
    try:
        number = kind(str(value))
        if kind is float and not math.isfinite(number):
            raise ValueError
    except ValueError:
        expected = "a whole number" if kind is int else "a number"
        raise UsageError(f"--{field.name} takes {expected}, not {_shown(value)}.") from None
    if kind is int and abs(number) >= 2**63:
        raise UsageError(f"--{field.name} is too large: {_shown(value)}.")
    for words, limit in field.metadata.get("bounds", {}).items():
        if not _COMPARISONS[words](number, limit):
            raise UsageError(f"--{field.name} must be {words} {limit}, not {value}.")
    return number
