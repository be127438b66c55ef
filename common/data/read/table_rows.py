"""Reads CSV and its relatives: finds the header and the separator, and leaves every cell as text."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TextIO

from common.base.errors import UsageError

from .request import Request
from .rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Row, column_name, limited_lines

_SEPARATORS = ",\t;|"
_TITLE_LINES = 30
_FLICKR_TOKEN_LINE = re.compile(r"(\S+\.(?:jpe?g|png))#\d+\t", re.IGNORECASE)


@dataclass(frozen=True)
class TableLayout:
    separator: str
    header: list[str]
    header_line: int  # 0: the file has none
    known_columns: int
    padded: bool = False  # a space follows every separator


def find_layout(head: str, known: Collection[str]) -> TableLayout:
    """Take as the header the first line with `known` column names, under any separator."""
    if _FLICKR_TOKEN_LINE.match(head):
        return TableLayout("\t", ["image", "caption"], 0, 2)
    lines = head.split("\n")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(_SEPARATORS + ' "')]
    best: tuple[int, ...] = ()
    layout = TableLayout(",", [], len(lines), 0)
    for (number, line), separator in itertools.product(filled[:_TITLE_LINES], _SEPARATORS):
        cells = _cells(line, separator)
        matches = len({column_name(cell) for cell in cells}.intersection(known))
        if matches == 1 and number > filled[0][0] and 1 < len(cells) == sum(map(bool, _cells(filled[0][1], separator))):
            matches = 0  # a cell that happens to read "text", under a header of unknown names
        # Two known names make a header. With none, the first line that splits is the one to show in the error.
        rank = (min(matches, 2), not matches and len(cells) > 1, -number, matches, len(cells))
        if rank > best and not line.lower().startswith("sep="):
            unpadded = re.compile(rf'[^"{separator}]*[{separator}][^ "{separator}]')
            padded = f"{separator} " in line and not any(map(unpadded.match, lines[number - 1 : number + 20]))
            best, layout = rank, TableLayout(separator, cells, number, matches, padded)
    return layout


def table_rows(file: TextIO, name: str, layout: TableLayout, request: Request) -> Iterator[Row]:
    if layout.header_line > 1:
        request.note(f"{name}: the header is on line {layout.header_line}; what is above it was left out.")
    if layout.padded:
        request.note(f"{name}: the space after each {layout.separator!r} was read as padding, not as text.")
    names = [column_name(cell) for cell in layout.header]
    while names and not names[-1]:
        names.pop()
    if not names:
        return
    for column in names:
        if column in request.known and names.count(column) > 1:
            raise UsageError(f"{name}, line {layout.header_line}: two columns are named {column!r}. Rename one.")
    # Caption lists and single columns are written without quoting, so the last cell is the rest of the line.
    is_caption_list = names[0].startswith("image") and column_name(layout.header[-1]) in ("caption", "comment")
    open_ended = len(layout.header) == 1 or is_caption_list
    needed = max((index + 1 for index, column in enumerate(names) if column in request.known), default=0)
    for place, cells, raw in _records(file, name, layout):
        as_typed = raw.rstrip("\n").split(layout.separator, len(names) - 1 if open_ended else -1)
        as_typed = [cell.lstrip(" ") for cell in as_typed] if layout.padded else as_typed
        if cells is None and (open_ended or layout.separator == "\t") and len(as_typed) == len(names):
            cells = as_typed  # such files rarely quote, so a quotation mark is just text
        if cells is None:
            yield Row(BadRow("a quotation mark is not closed, or not doubled inside a quoted cell. Correct it"), place)
            continue
        if not any(cell.strip("\x1a\ufeff").strip() for cell in cells):
            continue
        if open_ended and len(cells) > len(names):
            cells = [*cells[: len(names) - 1], as_typed[-1]]
        if not layout.header_line:
            cells[0] = cells[0].rpartition("#")[0]
        if len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
            problem = f"{len(cells)} cell(s) under {len(names)} columns ({', '.join(names)})"
            yield Row(BadRow(f"{problem}. Fill in each, with quotes around any that holds {layout.separator!r}"), place)
            continue
        # Files that were joined repeat the header.
        as_names = [column_name(cell) for cell in cells[: len(names)]] if len(names) > 1 and len(raw) < 1000 else []
        if sorted(as_names) != sorted(names):
            yield Row(dict(zip(names, cells, strict=False)), place)
        elif as_names != names:
            raise UsageError(f"{place}: the header recurs in another order. Give the parts as two files.")


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True))


def _records(file: TextIO, name: str, layout: TableLayout) -> Iterator[tuple[str, list[str] | None, str]]:
    """(place, cells, text). After broken quoting there are no cells, and reading goes on from the next line."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines: Iterator[str] = itertools.islice(limited_lines(file), layout.header_line, None)
    number = layout.header_line + 1
    while True:
        lines, ahead = itertools.tee(lines)
        reader = csv.reader(ahead, delimiter=layout.separator, skipinitialspace=layout.padded, strict=True)
        try:
            cells, count = next(reader), reader.line_num
        except StopIteration:
            return
        except csv.Error as error:  # the lines of a cell that is only too long must not pass for rows
            cells, count = None, reader.line_num if "field limit" in str(error) else 1
        taken = list(itertools.islice(lines, count))
        if sum(map(len, taken)) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{name}, line {number}: {TOO_LONG}, or close its quotation mark.")
        yield f"{name}, line {number}", cells, "".join(taken)
        number += count
