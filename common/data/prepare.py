"""Decides which rows train and which are held out, and has an encoder prepare them. Text and images share this."""

import hashlib
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from common.args.flags import TrainingArguments
from common.base.errors import UsageError
from common.base.progress import progress_bar

from .cache import Records, cached_records
from .mix import Encoder, Part
from .read.selection import Selection
from .splits import Splits, checked_splits


def prepare_splits(
    args: TrainingArguments, encoder: Encoder, train_sets: list[Selection], eval_sets: list[Selection]
) -> Splits:
    """No held-out score comes from a row that trains, unless a flag names nothing but such rows."""
    size, report = args.eval_dataset_size, list(encoder.report)

    def hashes(selection: Selection) -> np.ndarray:
        return row_hashes(selection, args.cache_dir)

    def unseen(found: np.ndarray, trained: list[np.ndarray], name: str, is_named: bool) -> np.ndarray:
        """Which evaluation rows to score, by their hashes and those of the training rows."""
        seen = np.isin(found, np.concatenate([found[:0], *trained]))
        if seen.any() and is_named and seen.all():
            report.append(f"Warning: {seen.sum():,} evaluation row(s) of {name} also train, so scores are too good.")
            return np.ones_like(seen)
        if seen.any():
            report.append(f"{name}: {seen.sum():,} evaluation row(s) also train, and are not scored")
        return ~seen

    train: list[Part] = []
    texts: list[Selection] = []  # the documents that train
    held_out: list[Part | Selection] = []
    for one in train_sets:
        groups = hashes(one) if one.holds_out else np.empty(0)
        others = (hashes(other) for other in train_sets if other is not one and other.is_cut)
        # Blocks exist only once a text is cut. But copies of a document are cut at different places, so where
        # there are any, whole documents are held out.
        if one.holds_out and one.is_cut and _are_unique(groups, others):
            part, blocks = _split_blocks(args, _prepare(args, encoder, one, None))
            held_out.append(blocks)
        else:
            if one.holds_out:
                one, evaluation = split_rows(one, groups, size)
                held_out.append(evaluation)
            part = _prepare(args, encoder, one, args.max_train_samples)
        if not part:
            raise UsageError(part.records.info["error_if_empty"])
        train.append(part)
        texts += [replace(one, limit=part.records.info["rows_read"])] if one.is_cut else []

    scored = []
    for number, rows in enumerate([*held_out, *eval_sets]):
        is_named = number >= len(held_out)
        if isinstance(rows, Selection):
            if rows.is_cut and texts:  # the blocks of a document need not line up, so compare whole documents too
                rows = rows.where(unseen(hashes(rows), list(map(hashes, texts)), rows.name, is_named))
            rows = _prepare(args, encoder, rows, args.max_eval_samples)
        if not rows and (is_named or (size and rows.records.info["rows_read"])):  # rows were asked for, and are bad
            raise UsageError(rows.records.info["error_if_empty"])
        # Rows that differ in the files may still be the same once prepared.
        wanted = unseen(rows.hashes(), [part.hashes() for part in train], rows.name, is_named)
        scored.append(replace(rows, positions=rows.positions[wanted]))
    files = dict.fromkeys(path for one in train_sets + eval_sets for path in one.source.files)
    return replace(checked_splits(args, train, scored, encoder, report), files=tuple(files))


def row_hashes(selection: Selection, cache_dir: str | None) -> np.ndarray:
    """A hash of what each row of the source says."""

    def build(append: Callable[..., None]) -> dict[str, Any]:
        rows = itertools.islice(selection.source.read(), selection.limit)
        for row in progress_bar(rows, "Reading data", leave=False, unit=" rows"):
            append(b"", xxhash.xxh3_64_intdigest(ascii(selection.parser.content(row)).encode()) >> 1)
        return {}

    return cached_records(cache_dir, ["hashes", selection.key], build).hashes


def split_rows(selection: Selection, groups: np.ndarray, size: float | None) -> tuple[Selection, Selection]:
    """The rows that train, and those held out. Copies of a row share a number in `groups`, and stay on one side."""
    distinct = np.sort(np.unique(groups, return_index=True)[1])
    held = distinct[_held_out_indices(len(distinct), size)]
    trains, is_held = ~np.isin(groups, groups[held]), np.isin(np.arange(len(groups)), held)
    if len(distinct) < len(groups):
        selection.source.request.note(
            f"{selection.source.name}: {len(distinct):,} of the {len(groups):,} rows are distinct. {len(held):,} of "
            f"these are held out, with their {len(groups) - trains.sum() - len(held):,} repeat(s)"
        )
    return selection.where(trains), replace(selection.where(is_held), label="evaluation")


def _are_unique(hashes: np.ndarray, others: Iterator[np.ndarray]) -> bool:
    return len(np.unique(hashes)) == len(hashes) and not any(np.isin(hashes, other).any() for other in others)


def _split_blocks(args: TrainingArguments, whole: Part) -> tuple[Part, Part]:
    held = _held_out_indices(len(whole), args.eval_dataset_size)
    rest, scored = np.delete(whole.positions, held)[: args.max_train_samples], held[: args.max_eval_samples]
    gaps = [index - before for before, index in enumerate(held)]
    return (
        replace(whole, positions=rest, fingerprint=_fingerprint(whole.records, range(len(rest)), gaps)),
        replace(whole, positions=np.array(scored, int), fingerprint=_fingerprint(whole.records, scored, [])),
    )


def _held_out_indices(total: int, size: float | None) -> list[int]:
    """Which of `total` rows --eval_dataset_size holds out, in order. --seed has no say, so runs are comparable."""
    if size is None:
        count = min(total // 20, 256)
    elif 0 < size < 1:
        count = max(1, round(size * total))
    else:
        count = int(size)
    if count and count >= total:
        raise UsageError(
            f"--eval_dataset_size {size:g} leaves none of the {total:,} rows to train on (copies count once). Lower it."
        )
    return sorted(random.Random(0).sample(range(total), count))


def _prepare(args: TrainingArguments, encoder: Encoder, selection: Selection, limit: int | None) -> Part:
    """The first `limit` rows of a selection. Those of data that is cut to length can be counted only afterwards."""
    selection = replace(selection, limit=None if selection.is_cut else limit)

    def build(append: Callable[..., None]) -> dict[str, Any]:
        count, info = 0, {"has_answers": True}
        for record in itertools.islice(encoder.records(selection, info), limit if selection.is_cut else None):
            append(*record)
            count += 1
        cut, length = selection.truncated, encoder.limit
        # A model that seldom sees an end cannot learn to stop.
        if not args.max_length and selection.label == "training" and cut > count / 2:
            raise UsageError(
                f"{selection.source.name}: {cut:,} of {count:,} rows are longer than {length}, and would lose their "
                f"end. Shorten them, use another model, or pass --max_length {length.tokens} to cut them."
            )
        if cut:
            selection.notes[f"Truncated {cut:,} {selection.label} row(s) to {length}"] = None
        return selection.summary() | info

    records = cached_records(args.cache_dir, [selection.key, encoder.key(selection), encoder.limit, limit], build)
    fingerprint = records.info.get("fingerprint") or _fingerprint(records, range(len(records)), [])
    return Part(selection.name, records, np.arange(len(records)), fingerprint)


def _fingerprint(records: Records, indices: Any, gaps: list[int]) -> str:
    """Checkpoints hold this, so its spelling must not change. `gaps` are the indices that follow a held-out block."""
    return hashlib.sha256(f"{records.digest} {indices} {gaps}".encode()).hexdigest()
