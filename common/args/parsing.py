"""Turns a dataclass into command-line flags, with a config file underneath them."""

import argparse
import dataclasses
import functools
import os
import re
import sys
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

from common.base import UsageError
from common.base.console import say
from common.base.files import RUN_CONFIG

from .config_file import SHIPPED_CONFIGS, read_config
from .other_tools import own_name, translate
from .values import BOOLEANS, convert, is_repeatable, without_none

_T = TypeVar("_T")
_Fields = dict[str, dataclasses.Field]
# With --config, the flags that --help lists first.
_MAIN_FLAGS = ["model_name_or_path", "dataset", "output_dir", "dry_run", "max_memory", "max_length", "num_train_epochs"]
_MAIN_FLAGS += ["per_device_train_batch_size", "resume_from_checkpoint"]


def flag(
    default: Any,
    help: str,
    *,
    group: str = "Method",
    aliases: Iterable[str] = (),
    shorthands: dict[str, str] | None = None,
    otherwise: Callable[[], str] | None = None,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    may_change: bool = False,
    replaces: str | None = None,
    words: bool = False,
    interval: bool = False,
) -> Any:
    """Declare a dataclass field as a flag.

    `shorthands` are switches that stand for one value, as `--bf16` does for `--mixed_precision bf16`.
    `otherwise` gives the value for when such a switch is false and nothing else sets the flag.
    `may_change` marks a flag that a resumed run may set differently.
    `replaces` names a key of the config file that is dropped when the command line changes this flag.
    `words` makes a list follow its flag word by word, and not as JSON. A text flag joins its words with commas.
    `interval` marks the steps between draws: unless it is given, `fit_memory` shortens it to suit a short run.
    A flag of type `str | list[str]` may be repeated: its value is then a list.
    """
    aliases, shorthands = tuple(aliases), shorthands or {}
    if interval:
        help, at_least = f"{help}; unless given, fewer in a run too short to train every layer", 1
    return dataclasses.field(default=default, metadata=dict(locals()))  # each argument, by its name


def parse_args(cls: type[_T], argv: list[str] | None = None, environment: dict[str, str] | None = None) -> _T:
    """Build `cls` from the command line, then `--config`, then the variable that `environment` names for a flag.

    Where `cls` has the attribute `given`, it gets the names of the fields that the command line or the config file set.
    """
    fields, hints = {field.name: field for field in dataclasses.fields(cls)}, typing.get_type_hints(cls)  # type: ignore[arg-type]
    for name, field in fields.items():
        field.type = hints[name]  # it is text under `from __future__ import annotations`
    flags = {
        spelling: field
        for name, field in fields.items()
        for spelling in (name, *field.metadata.get("aliases", ()), *field.metadata.get("shorthands", ()))
    }
    config, command = _read_command(cls, flags, sys.argv[1:] if argv is None else argv)
    if config in SHIPPED_CONFIGS and not os.path.isfile(config):
        _tell(f"--config {config} is no file here, so the package's own is used: {SHIPPED_CONFIGS[config]}")
        config = SHIPPED_CONFIGS[config]
    in_file = read_config(config) if config else {}
    overridden = {name: in_file.pop(name) for name in in_file.keys() & command}
    configured, typed, notice = translate(in_file, command, flags, config)
    _tell(notice)
    for name, value in typed.items():
        if without_none(hints[name]) is not str or (configured | overridden).get(name, value) != value:
            configured.pop(fields[name].metadata.get("replaces", ""), None)
    switched_off = _switched_off(fields, in_file | command)
    for shorthand, name, value in switched_off:
        if name not in configured or (shorthand in command and configured[name] == value):
            otherwise = fields[name].metadata["otherwise"]
            configured[name] = otherwise() if otherwise else fields[name].default
    variables = {name: os.environ[key] for name, key in (environment or {}).items() if key in os.environ}

    def build(values: dict[str, Any]) -> Any:
        return cls(**{name: convert(value, fields[name]) for name, value in (variables | values).items()})

    required = {name: typed.get(name, "any") for name, field in fields.items() if field.default == ""}
    file_alone = required | configured | {name: overridden[name] for name in overridden.keys() & fields}
    args = None
    while args is None:
        try:
            args = build(configured | typed)
        except _Unused as unused:  # drop what the command line leaves without effect, but not a mistake of the file
            name, reason = unused.args
            if name not in configured.keys() - typed:
                raise
            try:
                build(file_alone)
            except UsageError:
                raise unused from None
            _tell(f"warning: {name} of {config} is left out, since it has no effect {reason}.")
            del configured[name]
    if config and Path(config).name == RUN_CONFIG:
        for name in _only_recorded(args):
            configured.pop(name, None)
        args = build(configured | typed)
    for shorthand, name, value in switched_off:
        if shorthand in command and getattr(args, name) == value:
            raise UsageError(f"--{shorthand} is false, yet the launcher or another flag implies it. Set --{name}.")
    if hasattr(cls, "given") and "given" not in fields:
        args.given = frozenset(configured | typed)
    return args


def _only_recorded(args: Any) -> list[str]:
    """The flags that a run's own config holds although the user never set them. --max_memory may choose them again."""
    manifest = getattr(args, "resumed", {})
    chosen = manifest.get("chosen") or {}
    return [
        field.name
        for field in dataclasses.fields(args)
        if field.metadata.get("may_change")
        and field.name not in manifest.get("given", ())
        and getattr(args, field.name) == chosen.get(field.name, field.default)
    ]


def _switched_off(fields: _Fields, settings: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each shorthand that `settings` make false, with the flag and the value that it stands for."""
    return [
        (shorthand, name, value)
        for name, field in fields.items()
        for shorthand, value in field.metadata.get("shorthands", {}).items()
        if BOOLEANS.get(str(settings.get(shorthand)).lower()) is False
    ]


def refuse_unused(args: Any, names: Iterable[str], reason: str) -> None:
    """Raise if one of the flags `names` was moved off its default, although it can have no effect."""
    for name in changed_flags(args, names):
        raise _Unused(name, reason)


def changed_flags(args: Any, names: Iterable[str]) -> list[str]:
    """Those of `names` that are not at their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    return [name for name in names if getattr(args, name) != defaults[name]]


def as_values(value: str | list[str] | None) -> list[Any]:
    """The values of a flag that may be given several times."""
    if isinstance(value, list):
        return value
    return [value] if value else []


class _Unused(UsageError):
    def __str__(self) -> str:
        return "--{} has no effect {}. Remove it.".format(*self.args)


def _tell(line: str) -> None:
    if line and os.environ.get("RANK", "0") == "0":
        say(line, sys.stderr)


def _read_command(cls: type, flags: _Fields, words: list[str]) -> tuple[str | None, dict[str, Any]]:
    """The path of --config, and the value of each other flag, known or not."""
    words = [re.sub(r"^--([\w-]+)(?==|$)", lambda flag: "--" + flag[1].replace("-", "_"), word) for word in words]
    parser = _build_parser(cls)
    names = {word.partition("=")[0][2:] for word in words if word.startswith("--")}
    for name in filter(str.isidentifier, names - {*flags, "config", "help"}):  # another tool's, or a slip
        parser.add_argument(f"--{name}", action="append", nargs="*", help=argparse.SUPPRESS)
    namespace, strays = parser.parse_known_args(words)
    if strays:
        raise UsageError(f"{strays[0]!r} belongs to no flag. Put quotes around a value with spaces or wildcards.")
    given = vars(namespace)
    config, *further = dict.fromkeys(given.pop("config", None) or [None])
    if further:
        raise UsageError(f"--config is given twice, as {config} and {further[0]}. Keep one.")
    for name, values in given.items():
        if name not in flags:
            values = [" ".join(words) if words else True for words in values]
        given[name] = _joined(name, values, flags.get(name) or flags.get(own_name(name)))
    return config, given


def _build_parser(cls: type) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s --model_name_or_path MODEL --dataset DATA --output_dir DIR [flags]",
        description=getattr(sys.modules.get(cls.__module__), "__doc__", None),  # the script's, which has its command
        epilog="--flag-name equals --flag_name. A switch takes --x, --x true or --x false.\n"
        "`none` unsets an optional value of --config.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    group_named = functools.cache(parser.add_argument_group)
    main_group = group_named("The flags that most runs need")
    main_group.add_argument(
        "--config",
        action="append",
        metavar="FILE",
        help="YAML or JSON file of flags. It overrides the defaults below, and the command line overrides it",
    )
    group_named("Method")  # the script's own flags come next
    group_named("Config").add_argument("-h", "--help", action="help", help="show this text")
    order = {name: place for place, name in enumerate(_MAIN_FLAGS)}
    for field in sorted(dataclasses.fields(cls), key=lambda field: order.get(field.name, len(order))):
        name, kind = field.name, without_none(field.type)
        text = field.metadata.get("help", "") + ("" if field.default in (None, "") else f" (default: {field.default})")
        group = main_group if name in order else group_named(field.metadata.get("group", "Method"))
        spellings = [f"--{spelling}" for spelling in (name, *field.metadata.get("aliases", ()))]
        switch: dict[str, Any] = {"nargs": "?", "const": True, "metavar": "BOOL", "action": "append"}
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


def _joined(name: str, values: list[Any], field: dataclasses.Field | None) -> Any:
    """One value from all that the command line gives a flag. Lists and dicts add up."""
    if field and len(values) > 1:
        kind = typing.get_origin(without_none(field.type))
        if is_repeatable(field) or field.metadata.get("words"):
            return values
        if kind is list:
            return [item for value in values for item in convert(value, field) or []]
        if kind is dict:
            return {key: item for value in values for key, item in (convert(value, field) or {}).items()}
    if len(set(values)) > 1:
        _tell(f"warning: --{name} is given {len(values)} times, and only the last value, {values[-1]}, is used.")
    return values[-1]
