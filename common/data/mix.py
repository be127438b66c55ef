"""Joins the prepared rows of one or more data sets into the rows that a script sees."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from .cache import Records


class Part(Protocol):
    """The prepared training rows, or held-out rows, of one data set."""

    name: str
    records: Records  # whose `info` has the summary of their selection
    has_answers: bool  # unlike blocks of plain text

    def __len__(self) -> int: ...

    def read(self, index: int) -> Any: ...

    def hashes(self) -> Iterator[int]:
        """Equal for a held-out row and a training row that gives it away."""

    def fingerprint(self) -> str: ...


class MixedRows:
    """The rows of `parts`, one after another. The `collator` makes a `batch` or `prompts` of rows that were read.

    With `weights`, an epoch is as long as without, and each part has its share of it. A part then goes round its
    rows in a fixed, shuffled order, and each epoch takes up where the one before stopped.
    """

    def __init__(self, parts: list[Part], collator: Any, weights: list[float] | None = None) -> None:
        self.parts, self._collator = parts, collator
        self.counts = [len(part) for part in parts]  # rows in an epoch
        if weights:
            weights = [weight / max(weights) for weight in weights]  # so that their sum is finite
            self.counts = [max(1, round(sum(self.counts) * weight / sum(weights))) for weight in weights]
        self._starts = [0, *itertools.accumulate(self.counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def batch(self, indices: list[int]) -> dict[str, Any]:
        return self._collator.batch(list(map(self._read, indices)))

    def prompts(self, indices: list[int]) -> tuple[dict[str, Any], list[str]]:
        return self._collator.prompts(list(map(self._read, indices)))

    def in_epoch(self, indices: list[int], epoch: int) -> list[int]:
        """The indices under which an epoch finds its rows. Only weights make them differ between epochs."""
        if self.counts == [len(part) for part in self.parts]:
            return indices
        return [epoch * len(self) + index for index in indices]

    def by_source(self) -> dict[str, "MixedRows"]:
        return {part.name: MixedRows([part], self._collator) for part in self.parts}

    def with_answers(self) -> "MixedRows":
        return MixedRows([part for part in self.parts if part.has_answers], self._collator)

    def fingerprint(self) -> str:
        if len(self.parts) == 1:
            return self.parts[0].fingerprint()
        return hashlib.sha256(repr(([part.fingerprint() for part in self.parts], self.counts)).encode()).hexdigest()

    def _read(self, index: int) -> Any:
        epoch, position = divmod(index, len(self))
        number = bisect.bisect_right(self._starts, position) - 1
        part, count = self.parts[number], self.counts[number]
        row = (epoch * count + position - self._starts[number]) % len(part)
        return part.read(row if count == len(part) else int(_shuffled(len(part))[row]))


@functools.cache
def _shuffled(rows: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)
