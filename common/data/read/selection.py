"""Parses some rows of a data set, and counts what becomes of them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from common.base.errors import UsageError
from common.base.progress import progress_bar
from common.data.lengths import LengthLimit

from .formats import Example, RowParser, is_cut
from .rows import BadRow, Row
from .sources import Source

_SKIPPED, _DROPPED = "Skipped {} bad {} row(s)", "Dropped {} {} row(s) with no target"


@dataclass
class Selection:
    """Training rows or evaluation rows. Nothing is read until `examples` is. `replace` resets the counts."""

    source: Source
    parser: RowParser
    skips_bad_rows: bool
    label: str  # training or evaluation
    name: str  # short, and unique among the training sets or among the evaluation sets
    holds_out: bool = False  # whether it gives up some of its rows for evaluation
    first: Example | None = None  # where the kind of data matters
    limit: int | None = None  # rows to read
    total: int | None = None  # for the progress bar, where it is known

    def __post_init__(self) -> None:
        self.parser, self.is_cut = replace(self.parser), is_cut(self.first)
        self.key = [self.source.signature, repr(self.parser), self.skips_bad_rows, self.label, self.limit]
        self.rows_read = self.truncated = self._long_rows = 0
        self._first_long = ""
        self.notes: dict[str, None] = {}  # further lines for the summary
        self._counts: Counter[str] = Counter()  # rows, by the line of the summary that gives their number
        self._firsts: dict[str, str] = {}

    def where(self, wanted: np.ndarray) -> "Selection":
        """The rows of the source for which `wanted` is true."""
        signature = [self.source.signature, xxhash.xxh3_64_hexdigest(wanted.tobytes())]
        source = replace(self.source, signature=signature, read=lambda: itertools.compress(self.source.read(), wanted))
        return replace(self, source=source, total=int(wanted.sum()))

    def examples(self) -> Iterator[tuple[str, Example]]:
        """(place, example) for each good row, under a progress bar. A training row comes as often as it asks."""
        repeats = self.label == "training"
        rows = (row for row in self.source.read() for _ in range(row.repeat if repeats else 1))
        title, total = f"Preparing {self.label} data", self.limit or self.total
        with progress_bar(itertools.islice(rows, self.limit), title, total, leave=False, unit=" rows") as shown:
            yield from self.parsed(shown)

    def first_example(self) -> Example:
        """A row from the start, which tells what kind of data it is."""
        probe = replace(self)
        # A stray first row must not turn all the others into bad ones.
        rows = itertools.islice(probe.parsed(self.source.read()), 25 if self.skips_bad_rows else 1)
        sample = [example for _, example in rows]
        if not sample:
            raise UsageError(probe.summary()["error_if_empty"])
        kinds = Counter(map(type, sample))
        return max(sample, key=lambda example: kinds[type(example)])

    def reject(self, place: str, problem: BadRow | str) -> None:
        """Stop at a bad row, or with --skip_bad_rows count it."""
        message = f"{place}: {str(problem).rstrip('.')}."
        if not self.skips_bad_rows:
            raise UsageError(f"{message} --skip_bad_rows skips such rows.")
        self._count(_SKIPPED, message)

    def drop(self, place: str, reason: str) -> None:
        """Count a good row that has no target."""
        self._count(_DROPPED, f"{place}: {reason}.")

    def skips_long_row(self, place: str, limit: LengthLimit) -> bool:
        """Count a row that is over the limit. Unless --max_length set that, it is a bad row."""
        if self.skips_bad_rows and not limit.is_given:
            self.reject(place, f"the row is longer than {limit}")
            return True
        self._long_rows, self._first_long = self._long_rows + 1, self._first_long or place
        return False

    def warn(self, place: str, warnings: Iterable[str]) -> None:
        """Count a row for each of the warnings, which complete "3 training row(s) …"."""
        for warning in warnings:
            self._count("warning: {} {} row(s) " + warning, place)

    def summary(self) -> dict[str, Any]:
        """What became of the rows, as JSON to cache with them."""
        shapes, label = self.parser.shapes_seen, self.label
        lines = [f"{self.source.name}: {'; '.join(shapes)}"] if shapes else []
        counted = {
            line: f"{line.format(f'{count:,}', label)}. The first: {self._firsts[line]}"
            for line, count in self._counts.items()
        }
        error = f"{self.source.name} has no {label} rows. Check the path and the file's content."
        if _DROPPED in counted:
            error = f"No {label} row is left. {' '.join(counted.values())} Raise --max_length, or correct the rows."
        elif _SKIPPED in counted:
            error = f"All the {label} rows were skipped as bad. The first: {self._firsts[_SKIPPED]}"
        return {
            "report": [*lines, *list(self.source.request.notes)[:10], *self.notes, *counted.values()],
            "rows_read": self.rows_read,
            "left_out": self._counts[_SKIPPED] + self._counts[_DROPPED],
            "long_rows": [self._long_rows, self._first_long],
            "error_if_empty": error,
        }

    def _count(self, line: str, first: str) -> None:
        self._counts[line] += 1
        self._firsts.setdefault(line, first)

    def parsed(self, rows: Iterable[Row]) -> Iterator[tuple[str, Example]]:
        for row in rows:
            self.rows_read += 1
            try:
                example = self.parser.parse(row)
            except BadRow as problem:
                self.reject(row.place, problem)
                continue
            if row.repeat > 1 and self.label == "training" and is_cut(example):  # a held-out block would also train
                raise UsageError(f"{row.place}: plain text and flat message lists take no `repeat_time` above 1.")
            yield row.place, example
