"""Reads CSV and its relatives: finds the header and the separator, and leaves every cell as text."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from .errors import UsageError
from .rows import MAX_ROW_CHARACTERS, BadRow, column_name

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
    """Take as the header the first line with the most `known` column names, under any separator."""
    if _FLICKR_TOKEN_LINE.match(head):
        return TableLayout("\t", ["image", "caption"], 0, 2)
    lines = head.split("\n")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(_SEPARATORS + ' "')]
    candidates = []
    for (number, line), separator in itertools.product(filled[:_TITLE_LINES], _SEPARATORS):
        cells = next(csv.reader([line[: 2**16].replace("\0", "")], delimiter=separator, skipinitialspace=True))
        matches = len({column_name(cell) for cell in cells}.intersection(known))
        if not line.lower().startswith("sep="):
            candidates.append(((matches, len(cells) > 1, -number, len(cells)), separator, cells, number))
    if not candidates:
        return TableLayout(",", [], len(lines), 0)
    (matches, *_), separator, header, number = max(candidates, key=lambda c: c[0] if c[0][0] > 1 else _unsure(c[0]))
    sample = csv.reader(io.StringIO("\n".join(lines[number - 1 : number + 20])), delimiter=separator)
    padded = len(header) > 1 and all(row[1].startswith(" ") for row in sample if len(row) > 1 and row[1])
    return TableLayout(separator, header, number, matches, padded)


def _unsure(rank: tuple[int, bool, int, int]) -> tuple[int, bool, int, int]:
    """One known name may be a word in a cell, so the earliest line wins; with none, the first that splits."""
    matches, splits, earliness, width = rank
    return matches, splits and not matches, earliness, width


def table_rows(file: TextIO, name: str, layout: TableLayout, known: Collection[str]) -> Iterator[tuple[int, Any]]:
    """(line, columns or a `BadRow`) for each row below the header."""
    names = [column_name(cell) for cell in layout.header]
    while names and not names[-1]:
        names.pop()
    for column in names:
        if column in known and names.count(column) > 1:
            raise UsageError(f"{name}, line {layout.header_line}: two columns are named {column!r}. Rename one.")
    # Caption lists are written without quoting, so all that follows the image is the caption.
    open_ended = len(names) > 1 and names[0].startswith("image") and names[-1] in ("caption", "comment")
    for line, cells, raw in _records(file, name, layout):
        as_typed = raw.rstrip("\n").split(layout.separator, len(names) - 1 if open_ended else -1)
        if cells is None and (open_ended or layout.separator == "\t") and len(as_typed) == len(names):
            cells = as_typed  # such files rarely quote, so a quotation mark is just text
        if cells is None:
            yield line, BadRow("a quotation mark is not closed, or is not doubled inside a quoted cell. Correct it")
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            if not open_ended:
                problem = f"{len(cells)} cells under {len(names)} columns ({', '.join(names)})"
                yield line, BadRow(f"{problem}. Put quotes around a cell that contains {layout.separator!r}")
                continue
            cells = [*cells[: len(names) - 1], as_typed[-1].lstrip() if layout.padded else as_typed[-1]]
        if not layout.header_line:
            cells[:1] = [cell.rpartition("#")[0] for cell in cells[:1]]
        if [cell.strip("\ufeff ") for cell in cells] != [cell.strip() for cell in layout.header]:  # joined files
            yield line, dict(zip(names, cells, strict=False))


def _records(file: TextIO, name: str, layout: TableLayout) -> Iterator[tuple[int, list[str] | None, str]]:
    """(line, cells, text). After broken quoting there are no cells, and reading goes on from the next line."""
    unread: deque[str] = deque()
    taken: list[str] = []
    line, size = layout.header_line + 1, 0

    def next_line() -> str:
        nonlocal size
        text = unread.popleft() if unread else file.readline(MAX_ROW_CHARACTERS + 1)
        size += len(text)
        if size > MAX_ROW_CHARACTERS:
            raise UsageError(
                f"{name}, line {line}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
                "Split it, or close its quotation mark."
            )
        if text:
            taken.append(text)
        return text

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    for _ in range(layout.header_line):
        file.readline(MAX_ROW_CHARACTERS)
    while True:
        lines = iter(next_line, "")
        try:
            for cells in csv.reader(lines, delimiter=layout.separator, skipinitialspace=layout.padded, strict=True):
                yield line, cells, "".join(taken)
                line, size = line + len(taken), 0
                taken.clear()
            return
        except csv.Error:
            yield line, None, taken[0]
            unread.extendleft(reversed(taken[1:]))
            line, size = line + 1, 0
            taken.clear()
