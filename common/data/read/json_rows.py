"""Reads JSON and JSON Lines one row at a time, with line numbers and with numbers as they were typed."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from common.base.errors import UsageError

from .rows import MAX_NESTING, MAX_ROW_CHARACTERS, SHARED, WRAPPERS, BadRow, column_name, with_shared_columns

_HELD_CHARACTERS = 2**22
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have byte-order marks in the middle
_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it"
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it"


class _TypedNumber(float):
    """A number that prints as it was typed: 1.50, not 1.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class _RepeatedKeys(dict):
    """An object that gave `key` two values."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if value[key] != item:
                value = _RepeatedKeys(value)
                value.key = key
                break
    return value


# pandas writes NaN for a missing value. Tabs typed into a string are not strictly JSON, but have one meaning.
_DECODER = json.JSONDecoder(
    parse_float=_TypedNumber, parse_constant=lambda _: None, object_pairs_hook=_object, strict=False
)


def parse_json(text: str) -> Any:
    """One JSON value, within the limits on a row."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(_TOO_LONG)
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except ValueError as error:
        raise BadRow(_syntax_problem(error)) from None
    if isinstance(checked := _checked(value), BadRow):
        raise checked
    return value


def json_rows(file: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    """(line, value) for each row. The value is a `BadRow` where the rows after it can still be read."""
    one_a_line = _is_json_lines(file)
    file.seek(0)
    return _line_rows(file) if one_a_line else _Document(file, name).rows()


def _checked(value: Any) -> Any:
    """The value, or a `BadRow` if it is nested too deeply or repeats a key."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        if not level:
            return value
        for item in level:
            if isinstance(item, _RepeatedKeys):
                return BadRow(f"the key {item.key!r} has two values. Keep one")
        level = [
            child
            for item in level
            for child in (item.values() if isinstance(item, dict) else item)
            if isinstance(child, (dict, list))
        ]
    return BadRow(_TOO_DEEP) if level else value


def _is_pandas_column(value: Any) -> bool:
    """`DataFrame.to_json` writes {"column": {"0": cell, "1": cell}} by default."""
    return isinstance(value, dict) and bool(value) and all(key.isdecimal() for key in value)


def _syntax_problem(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "a number has too many digits. Put it in quotes"
    near = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
    return f"not valid JSON ({error.msg.removesuffix(' at')}, near {near!r}). Correct it"


def _parse_line(line: str) -> Any:
    try:
        return parse_json(line.strip().lstrip("\ufeff").removesuffix(","))
    except BadRow as problem:
        return problem


def _is_json_lines(file: TextIO) -> bool:
    lines = (line.strip() for line in iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""))
    filled = (line for line in lines if line)
    first, second = next(filled, ""), next(filled, "")
    if not second:
        return False
    if len(first) >= MAX_ROW_CHARACTERS:  # a whole document on one line, unless a row starts on the next
        return first[0] == "{" and not re.match(r'\{.{0,200}?"\s*:\s*\[', first)
    if isinstance(_parse_line(first), dict | list):
        return True
    # The first row may be the broken one.
    return not first.endswith(("[", ":", ",")) and isinstance(_parse_line(second), dict | list)


def _line_rows(file: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            yield number, BadRow(_TOO_LONG)
            while line and not line.endswith("\n"):
                line = file.readline(2**20)
        elif line.strip("\ufeff\x1a \t\n"):
            yield number, _parse_line(line)


class _Document:
    """Steps through the outer list or object of a JSON file; the standard decoder reads each row.

    Streaming parsers report neither a row's line nor how its numbers were typed.
    """

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._position, self._line = "", 0, 1
        self._last_size = 0  # characters of the value read last

    def rows(self) -> Iterator[tuple[int, Any]]:
        while start := self._peek():
            if start == "[":
                yield from self._list()
            elif start == "{":
                yield from self._outer_object()
            else:
                raise self._error(f"not valid JSON (a row cannot start with {start!r}). Correct it")
            self._accept(",")

    def _list(self) -> Iterator[tuple[int, Any]]:
        for _ in self._members("[", "]"):
            yield self._line, _checked(self._value())

    def _outer_object(self) -> Iterator[tuple[int, Any]]:
        line, size, wraps_rows, is_streamed = self._line, 0, False, False
        pairs: list[tuple[str, Any]] = []
        held: list[tuple[int, Any]] = []  # rows that wait for the object's end, as a later key may be their instruction
        held_size = 0
        for _ in self._members("{", "}"):
            key = self._value()
            if not isinstance(key, str) or not self._accept(":"):
                raise self._error("not valid JSON (expected a key in quotes and a colon). Correct it")
            if column_name(key) in WRAPPERS and self._at_list_of_objects():
                wraps_rows, outer = True, dict(pairs)
                for row in self._list():
                    held.append(row)
                    held_size += self._last_size
                    if held_size > _HELD_CHARACTERS:
                        yield from ((place, with_shared_columns(outer, value)) for place, value in held)
                        held, is_streamed = [], True
            else:
                if is_streamed and column_name(key) in SHARED:
                    raise self._error(f"`{key}` comes after the long list of rows that it applies to. Put it first")
                pairs.append((key, self._value()))
                size += len(key) + self._last_size
                if size > MAX_ROW_CHARACTERS:
                    raise self._error(_TOO_LONG)
        if wraps_rows:
            outer = dict(pairs)
            yield from ((place, with_shared_columns(outer, value)) for place, value in held)
            return
        value = _checked(_object(pairs))
        if not isinstance(value, BadRow) and pairs and all(_is_pandas_column(cells) for _, cells in pairs):
            yield from ((line, {key: cells.get(index) for key, cells in pairs}) for index in pairs[0][1])
        else:
            yield line, value

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._accept(opening)
        while not self._accept(closing):
            if not self._peek():
                raise self._error(f"the file ends before its closing {closing}. It may have been cut off; restore it")
            yield
            if not self._accept(",") and self._peek() not in (closing, ""):
                raise self._error(f"not valid JSON (expected a comma or {closing}). Correct it")

    def _at_list_of_objects(self) -> bool:
        self._peek()
        if len(self._text) - self._position < 4096:
            self._read_more()
        return re.compile(r"\[\s*[{\]]").match(self._text, self._position) is not None

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except RecursionError:
                raise self._error(_TOO_DEEP) from None
            except ValueError as error:
                at = getattr(error, "pos", self._position)
                cut_short = at > len(self._text) - 16 or "Unterminated" in str(error)
                if cut_short and len(self._text) - self._position > MAX_ROW_CHARACTERS:
                    raise self._error(_TOO_LONG) from None
                if not (cut_short and self._read_more()):
                    self._advance(at)
                    raise self._error(_syntax_problem(error)) from None
            else:
                self._last_size = end - self._position
                if self._last_size > MAX_ROW_CHARACTERS:
                    raise self._error(_TOO_LONG)
                if end < len(self._text) - 16 or not self._read_more():  # a number may go on
                    self._advance(end)
                    return value

    def _peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _accept(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        more = self._file.read(max(2**16, len(self._text) - self._position))  # doubling keeps a long row linear
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _error(self, problem: str) -> UsageError:
        return UsageError(
            f"{self._name}, line {self._line}: {problem}. (Only in JSON Lines can such a row be skipped.)"
        )
