"""Reads JSON Lines a row at a time, and JSON whole. Numbers stay as they were typed."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from common.base.errors import UsageError

from .rows import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    WEIGHT,
    BadRow,
    Row,
    column_name,
    limited_lines,
    wrapped_rows,
)

_GAP = re.compile(r"[\s,\ufeff\x1a]*")  # files that were joined have byte-order marks in the middle
_LAST_COMMA = re.compile(r",(?=[\s\]}]*\Z)")
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it"


class _TypedNumber(float):
    """A number that prints as it was typed: 1.50, not 1.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_CONSTANTS = {name: _TypedNumber(name) for name in ("NaN", "Infinity", "-Infinity")}
_NAN = _CONSTANTS["NaN"]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | BadRow:
    value = dict(pairs)
    for key, item in pairs if len(value) < len(pairs) else ():
        if value[key] is not item and value[key] != item:
            return BadRow(f"the key {key!r} has two values. Keep one")
    if _NAN in value.values():  # pandas writes it for a missing value, but a weight that failed must not count as 1
        return {key: None if item is _NAN and column_name(key) not in WEIGHT else item for key, item in pairs}
    return value


# Tabs typed into a string are not strictly JSON, but have one meaning.
_DECODER = json.JSONDecoder(
    parse_float=_TypedNumber, parse_constant=_CONSTANTS.get, object_pairs_hook=_object, strict=False
)


def parse_json(text: str) -> Any:
    """One JSON value, within the limits on a row."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LONG)
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise BadRow(_problem(error)) from None
    is_flat = isinstance(value, dict) and text.count("{") + text.count("[") == 1
    if not is_flat and isinstance(checked := _checked(value), BadRow):
        raise checked
    return value


def json_rows(file: TextIO, name: str) -> Iterator[Row]:
    """A row's value is a `BadRow` where the rows after it can still be read."""
    filled = filter(None, map(str.strip, limited_lines(file)))
    first, second = next(filled, ""), next(filled, "")
    file.seek(0)
    # The first row may be the broken one, unless that line opens a document.
    telling = [first] if first.endswith(("[", ":", ",")) else [first, second]
    if second and any(isinstance(_parse_line(line), dict | list) for line in telling):
        return _line_rows(file, name)
    return _document_rows(file, name)


def _checked(value: Any) -> Any:
    """The value, or a `BadRow` if it is nested too deeply or repeats a key."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, (dict, list, BadRow))]
        if problem := next((item for item in level if isinstance(item, BadRow)), None):
            return problem
        if not level:
            return value
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return BadRow(_TOO_DEEP)


def _problem(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return _TOO_DEEP if isinstance(error, RecursionError) else str(error)
    near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
    cause = "it ends too early" if error.pos == len(error.doc) else error.msg.removesuffix(" at")
    return f"not valid JSON ({cause}, near {near!r}). Correct it"


def _parse_line(line: str) -> Any:
    try:
        return parse_json(line.strip().lstrip("\ufeff").removesuffix(","))
    except BadRow as problem:
        return problem


def _line_rows(file: TextIO, name: str) -> Iterator[Row]:
    for number, line in enumerate(limited_lines(file), 1):
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            yield Row(BadRow(TOO_LONG), f"{name}, line {number}")
            while line and not line.endswith("\n"):
                line = file.readline(2**20)
        elif line.strip("\ufeff\x1a \t\n"):
            yield Row(_parse_line(line), f"{name}, line {number}")


def _document_rows(file: TextIO, name: str) -> Iterator[Row]:
    """The rows of a JSON value, or of several values that follow one another."""
    blocks = []
    while block := file.read(MAX_ROW_CHARACTERS):
        if len(block) == MAX_ROW_CHARACTERS and '"' not in block:  # so an endless text does not fill the memory
            raise UsageError(f"{name}: {TOO_LONG}.")
        blocks.append(block)
    blocks[-1] = _LAST_COMMA.sub("", blocks[-1])
    text, end, previous, line = "".join(blocks), 0, 0, 1
    del blocks
    while (start := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, previous = line + text.count("\n", previous, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            place = f"{name}, line {getattr(error, 'lineno', line)}"
            raise UsageError(f"{place}: {_problem(error)}. Only JSON Lines can skip such a row.") from None
        listed = _listed_rows(value)
        for number, row in enumerate([value] if listed is None else listed, 1):
            place = f"{name}, line {line}" if listed is None else f"{name}, row {number}"
            yield Row(_checked(row), place)


def _listed_rows(value: Any) -> list[Any] | None:
    """None if the value is itself one row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    # `DataFrame.to_json` writes {"column": {"0": cell, "1": cell}} by default.
    if value and all(isinstance(cells, dict) and cells and all(map(str.isdecimal, cells)) for cells in value.values()):
        return [{key: cells.get(index) for key, cells in value.items()} for index in next(iter(value.values()))]
    return wrapped_rows(value)
