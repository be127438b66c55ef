"""Decides which rows train and which evaluate, parses them, and keeps count of the bad ones."""

import functools
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from common.args.flags import TrainingArguments
from common.base.errors import UsageError
from common.base.progress import progress_bar

from .formats import Example, RowParser
from .rows import BadRow, Row
from .sources import Source, open_sources


class Selection:
    """The training rows or the evaluation rows. Nothing is read until `examples` is."""

    def __init__(self, args: TrainingArguments, source: Source, images: bool, label: str, key: Any = None) -> None:
        self.source, self.label, self.skipped = source, label, 0
        columns = [args.prompt_column, args.response_column, args.text_column]
        # JSON that changes when the examples do, for a cache.
        self.key = [source.signature, columns, args.encoding, args.skip_bad_rows, images, label, key]
        self._args, self._images = args, images
        self._parser = RowParser(args, images)
        self._rows: Callable[[], Iterator[Row]] = self._unsplit_rows
        self._total: Callable[[], int | None] = lambda: None  # for the progress bar, where it is known
        self._first_problem = ""

    def examples(self) -> Iterator[tuple[str, Example]]:
        """(place, example) for each good row, under a progress bar."""
        with _progress(self._rows(), f"Preparing {self.label} data", self._total()) as rows:
            yield from self._parsed(rows)

    def first_example(self) -> Example:
        """A row from the start of the whole source, which tells what kind of data it is."""
        probe = Selection(self._args, self.source, self._images, self.label)
        # A stray first row must not turn all the others into bad ones.
        sample = itertools.islice(probe._parsed(self.source.read()), 25 if self._args.skip_bad_rows else 1)
        kinds, firsts = Counter[type](), dict[type, Example]()
        for _, example in sample:
            kinds[type(example)] += 1
            firsts.setdefault(type(example), example)
        if not kinds:
            raise probe.nothing_left()
        return firsts[kinds.most_common(1)[0][0]]

    def reject(self, place: str, problem: BadRow | str) -> None:
        """Stop at a bad row, or with --skip_bad_rows count it."""
        message = f"{place}: {str(problem).rstrip('.')}."
        if not self._args.skip_bad_rows:
            raise UsageError(f"{message} --skip_bad_rows skips such rows.")
        self.skipped += 1
        self._first_problem = self._first_problem or message

    def nothing_left(self) -> UsageError:
        if self.skipped:
            return UsageError(f"All the {self.label} rows were skipped as bad. The first: {self._first_problem}")
        return UsageError(f"{self.source.name} has no {self.label} rows. Check the path and the file's content.")

    def report(self) -> list[str]:
        """Summary lines on what `examples` met: shapes, guesses about files, and skipped rows."""
        lines = [f"{self.source.name}: {'; '.join(self._parser.shapes_seen)}"] if self._parser.shapes_seen else []
        lines += list(self.source.notes)[:10]
        if self.skipped:
            lines.append(f"Skipped {self.skipped:,} bad {self.label} row(s). The first: {self._first_problem}")
        return lines

    def _unsplit_rows(self) -> Iterator[Row]:
        """For data whose rows exist only once it is cut to length, so that `split_rows` cannot repeat them."""
        for row in self.source.read():
            if row.repeat > 1 and self.label == "training":
                raise UsageError(f"{row.place}: plain text and flat message lists take no `repeat_time` above 1.")
            yield row

    def _parsed(self, rows: Iterable[Row]) -> Iterator[tuple[str, Example]]:
        for row in rows:
            try:
                example = self._parser.parse(row)
            except BadRow as problem:
                self.reject(row.place, problem)
            else:
                yield row.place, example

    def _count(self) -> int:
        """Rows of the source. Where a bad one would stop the run anyway, it does so now, before any slow work."""
        checks = not (self._args.skip_bad_rows or self._args.max_train_samples)
        with _progress(self.source.read(), "Reading data", None) as rows:
            return sum(1 for _ in (self._parsed(rows) if checks else rows))

    def _narrowed(
        self, label: str, key: Any, rows: Callable[[], Iterator[Row]], total: Callable[[], int | None]
    ) -> "Selection":
        narrowed = Selection(self._args, self.source, self._images, label, key)
        narrowed._rows, narrowed._total = rows, total
        return narrowed


def open_data(
    args: TrainingArguments, demo: Callable[[], list[dict[str, Any]]], images: bool = False
) -> tuple[Selection, Selection | None]:
    """All rows of --dataset, and all of the evaluation data if a flag names it. `demo` gives the demo's rows."""
    train, held_out = open_sources(args, RowParser(args, images).known_columns, demo)
    evaluation = Selection(args, held_out, images, "evaluation") if held_out else None
    return Selection(args, train, images, "training"), evaluation


def split_rows(
    args: TrainingArguments, train: Selection, held_out: Selection | None
) -> tuple[Selection, Selection | None]:
    """Apply --eval_dataset_size, repeats and --max_*_samples to what `open_data` gave.

    Rows held out from a tiny data set may turn out to be none.
    """
    holds_out = held_out is None and args.eval_dataset_size != 0
    size = [holds_out, args.eval_dataset_size]

    total = functools.cache(train._count)

    @functools.cache
    def chosen() -> frozenset[int]:
        return frozenset(held_out_indices(args, total()) if holds_out else ())

    def train_total() -> int | None:
        return min(total() - len(chosen()), args.max_train_samples or total()) if holds_out else args.max_train_samples

    def train_rows() -> Iterator[Row]:
        kept = (row for index, row in enumerate(train.source.read()) if index not in chosen())
        return itertools.islice((row for row in kept for _ in range(row.repeat)), args.max_train_samples)

    def eval_rows() -> Iterator[Row]:
        if held_out:
            return itertools.islice(held_out.source.read(), args.max_eval_samples)
        rows = (row for index, row in enumerate(train.source.read()) if index in chosen())
        return itertools.islice(rows, min(len(chosen()), args.max_eval_samples or len(chosen())))

    training = train._narrowed("training", [size, args.max_train_samples], train_rows, train_total)
    if not held_out and not holds_out:
        return training, None
    return training, (held_out or train)._narrowed("evaluation", [size, args.max_eval_samples], eval_rows, lambda: None)


def held_out_indices(args: TrainingArguments, total: int) -> list[int]:
    """Which of `total` rows --eval_dataset_size holds out, in order. --seed has no say, so runs are comparable."""
    size = args.eval_dataset_size
    if size is None:
        count = min(total // 20, 256)
    elif 0 < size < 1:
        count = max(1, round(size * total))
    else:
        count = int(size)
    if count and count >= total:
        raise UsageError(f"--eval_dataset_size {size:g} leaves none of the {total:,} rows to train on. Lower it.")
    return sorted(random.Random(0).sample(range(total), count))


def _progress(rows: Iterator[Row], description: str, total: int | None) -> Any:
    return progress_bar(rows, description, total, leave=False, unit=" rows")
