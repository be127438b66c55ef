"""Turns the text of a flag into a value of its field's type."""

import contextlib
import dataclasses
import json
import math
import operator
import re
import reprlib
import types
import typing
from typing import Any, Literal

from common.base import UsageError

BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_shown = reprlib.repr  # a value, cut short for a message
_COMPARISONS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


class Unquoted(str):
    """What a config file's format would read as a number, a boolean or a date, as it was written."""


def without_none(hint: Any) -> Any:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return next(option for option in typing.get_args(hint) if option is not type(None))
    return hint


def is_repeatable(field: dataclasses.Field) -> bool:
    """Whether its type is `str | list[str]`: a text if the flag is given once, and otherwise a list."""
    return {str, list[str]} <= set(typing.get_args(field.type))


def boolean(value: Any, name: str) -> bool:
    if str(value).lower() not in BOOLEANS:
        raise UsageError(f"--{name} takes true or false, not {_shown(value)}.")
    return BOOLEANS[str(value).lower()]


def convert(value: Any, field: dataclasses.Field) -> Any:
    kind, options, name = without_none(field.type), typing.get_args(field.type), field.name
    if isinstance(value, list) and is_repeatable(field):
        if len(value) != 1:
            return [_text(item, name) for item in value] or field.default
        value = value[0]
    if value in (None, "none") and type(None) in options:
        return None
    if field.metadata.get("words") and kind is str and isinstance(value, list):
        return ",".join(_text(word, name) for word in value) or "none"
    if field.metadata.get("words") and kind == list[str]:
        return [_text(word, name) for word in (value if isinstance(value, list) else [value])] or None
    if field.metadata.get("words") and kind == list[float]:  # "3 1", "3,1" and "[3, 1]" are the same
        return [_number(word, float, field) for word in re.findall(r"[^\s,'\[\]]+", str(value))]
    if kind is bool:
        return boolean(value, name)
    if value == "auto" and Literal["auto"] in options:
        return value
    if kind in (int, float):
        return _number(value, kind, field)
    if typing.get_origin(kind) is Literal:
        choices = typing.get_args(kind)
        if value not in choices and "no" in choices and BOOLEANS.get(str(value).lower()) is False:
            return "no"  # YAML tools rewrite a bare `no` as false
        if value not in choices:
            raise UsageError(f"--{name} must be one of {', '.join(choices)}, not {_shown(value)}.")
        return str(value)
    if kind is str:
        return _text(value, name)
    return _container(value, kind, name)


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str) or re.search("[\0\ud800-\udc7f\udd00-\udfff]", value):  # no path can hold these
        raise UsageError(f"--{name} takes text, not {_shown(value)}.")
    return str(value)


def _container(value: Any, kind: type, name: str) -> Any:
    try:
        value = json.loads(value) if isinstance(value, str) else value
        json.dumps(value, sort_keys=True)  # a checkpoint keeps it as JSON
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"--{name} takes JSON: {error}.") from error
    if not isinstance(value, typing.get_origin(kind) or kind):
        raise UsageError(f"--{name} takes a {kind.__name__}, not {_shown(value)}.")
    value = _typed(value)
    return {key: _number_if_text(item) for key, item in value.items()} if isinstance(value, dict) else value


def _typed(value: Any) -> Any:
    """Within a list or a dict, numbers are decimal and dates are text, as in the JSON of the command line."""
    if isinstance(value, dict):
        return {_typed(key): _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(value)
    return BOOLEANS.get(value.lower(), str(value))


def _number_if_text(value: Any) -> Any:
    """YAML reads 1e-5 as text, and some programs quote their numbers."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"[-+]?\d+\.?\d*([eE][-+]?\d+)?", value) else value


def _number(value: Any, kind: type, field: dataclasses.Field) -> float:
    try:
        number = kind(str(value).removesuffix(".0") if kind is int else str(value))  # not 1.000, which may be 1000
        if kind is float and not math.isfinite(number):
            raise ValueError
    except ValueError:
        expected = "a whole number" if kind is int else "a number"
        raise UsageError(f"--{field.name} takes {expected}, not {_shown(value)}.") from None
    if kind is int and abs(number) >= 2**63:
        raise UsageError(f"--{field.name} is too large: {_shown(value)}.")
    for bound, holds in _COMPARISONS.items():
        limit = field.metadata.get(bound)
        if limit is not None and not holds(number, limit):
            raise UsageError(f"--{field.name} must be {bound.replace('_', ' ')} {limit}, not {value}.")
    return number
