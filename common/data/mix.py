"""Joins the prepared rows of one or more data sets into the rows that a script sees."""

import bisect
import functools
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .cache import Records
from .lengths import LengthLimit
from .read.selection import Selection

Record = tuple[bytes, int, int]  # a prepared row; its hash, to detect overlap with held-out rows; and its tokens


class Encoder(ABC):
    """Turns examples into records, once. From records that it has `read`, it makes what `Rows` gives."""

    def __init__(self, limit: LengthLimit) -> None:
        self.limit = limit
        self.report: list[str] = []  # lines for the start-up summary
        self.template_date: str | None = None
        self.end_token: str | None = None

    @abstractmethod
    def key(self, selection: Selection) -> Any:
        """For the cache: all that the records depend on, apart from the selection and the limit."""

    @abstractmethod
    def records(self, selection: Selection, info: dict[str, Any]) -> Iterator[Record]:
        """What it adds to `info` is kept with them."""

    def batch_key(self, records: Records, position: int) -> int:
        """Only rows with the same key may share a forward pass."""
        return 0


@dataclass
class Part:
    """The prepared training rows, or held-out rows, of one data set."""

    name: str
    records: Records  # whose `info` has the summary of their selection
    positions: np.ndarray  # of the records in use
    fingerprint: str

    def __len__(self) -> int:
        return len(self.positions)

    def hashes(self) -> np.ndarray:
        return self.records.hashes[self.positions]


class MixedRows:
    """The rows of `parts`, one after another.

    With `weights`, an epoch is as long as without, and each part has its share of it. A part then cycles through its
    rows in a fixed, shuffled order, and each epoch continues where the one before stopped.
    """

    def __init__(self, parts: list[Part], encoder: Any, weights: list[float] | None = None) -> None:
        self.parts, self._encoder = parts, encoder
        self.counts = [len(part) for part in parts]  # rows in an epoch
        if weights:
            weights = [weight / max(weights) for weight in weights]  # so that their sum is finite
            self.counts = [max(1, round(sum(self.counts) * weight / sum(weights))) for weight in weights]
        self._starts = [0, *itertools.accumulate(self.counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def batch(self, indices: list[int]) -> dict[str, Any]:
        return self._encoder.batch(list(map(self._read, indices)))

    def prompts(self, indices: list[int]) -> tuple[dict[str, Any], list[str]]:
        return self._encoder.prompts(list(map(self._read, indices)))

    def columns(self, indices: list[int]) -> dict[str, list[Any]]:
        return self._encoder.columns(list(map(self._read, indices)))

    def example(self) -> str:
        return self._encoder.example(self._read(0))

    def in_epoch(self, indices: list[int], epoch: int) -> list[int]:
        """The indices under which an epoch finds its rows. Only weights make them differ between epochs."""
        if self.counts == [len(part) for part in self.parts]:
            return indices
        return [epoch * len(self) + index for index in indices]

    def by_source(self) -> dict[str, "MixedRows"]:
        return {part.name: MixedRows([part], self._encoder) for part in self.parts}

    def with_answers(self) -> "MixedRows":
        return MixedRows([part for part in self.parts if part.records.info["has_answers"]], self._encoder)

    def fingerprint(self) -> str:
        if len(self.parts) == 1:
            return self.parts[0].fingerprint
        return hashlib.sha256(repr(([part.fingerprint for part in self.parts], self.counts)).encode()).hexdigest()

    def batch_key(self, index: int) -> int:
        return self._encoder.batch_key(*self._place(index))

    def _read(self, index: int) -> Any:
        return self._encoder.read(*self._place(index))

    def _place(self, index: int) -> tuple[Records, int]:
        epoch, position = divmod(index, len(self))
        number = bisect.bisect_right(self._starts, position) - 1
        part, count = self.parts[number], self.counts[number]
        row = (epoch * count + position - self._starts[number]) % len(part)
        row = row if count == len(part) else _shuffled(len(part))[row]
        return part.records, part.positions[row]


def batchable(rows: Any, indices: Iterable[int]) -> list[list[int]]:
    """The indices, in groups of rows that may share a forward pass. For most models, that is one group."""
    groups: dict[int, list[int]] = {}
    for index in indices:
        groups.setdefault(rows.batch_key(index) if isinstance(rows, MixedRows) else 0, []).append(index)
    return list(groups.values())


@functools.cache
def _shuffled(rows: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)
