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
from common.args.parsing import as_values
from common.base.errors import UsageError
from common.base.progress import progress_bar

from .cache import Records, cached_records
from .mix import Encoder, Part
from .read.data_sets import open_data
from .read.losses import find_loss
from .read.rows import BadRow
from .read.selection import Selection
from .read.sources import is_on_the_hub
from .splits import HELD_OUT, Splits, checked_splits


def prepare_splits(
    args: TrainingArguments, encoder: Encoder, train_sets: list[Selection], eval_sets: list[Selection]
) -> Splits:
    """No score comes from a row that trains, unless a flag names nothing else. The splits then say so."""
    size, report, scored_on = args.eval_dataset_size, list(encoder.report), HELD_OUT

    def hashes(selection: Selection) -> np.ndarray:
        return row_hashes(selection, args.cache_dir)

    def unseen(found: np.ndarray, trained: list[np.ndarray], name: str, is_named: bool) -> np.ndarray:
        """Which evaluation rows to score, by their hashes and those of the training rows."""
        nonlocal scored_on
        seen = np.isin(found, np.concatenate([found[:0], *trained]))
        if seen.any() and is_named and seen.all():
            report.append(f"warning: {seen.sum():,} evaluation row(s) of {name} also train, so scores are too good.")
            scored_on = "training rows"
            return np.ones_like(seen)
        if seen.any():
            report.append(f"{name}: {seen.sum():,} evaluation row(s) also train, and are not scored")
        return ~seen

    for one in train_sets + eval_sets:
        _refuse_loss(_first_rows(one, args), args)
    train_sets = _without_named_rows(train_sets, eval_sets, hashes)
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
    sources = [one.source for one in train_sets + eval_sets]
    report += [line for source in sources for line in source.request.losses]
    files = tuple(dict.fromkeys(path for source in sources for path in source.files))
    return replace(checked_splits(args, train, scored, encoder, report), files=files, scored_on=scored_on)


def check_local_rows(args: TrainingArguments, images: bool) -> None:
    """Refuse what is wrong with the rows whatever the tokenizer. Nothing is downloaded."""
    if not any(
        name == "demo" or is_on_the_hub(name) for name in as_values(args.dataset) + as_values(args.eval_dataset)
    ):
        for one in itertools.chain(*open_data(args, list, images)):
            one = _first_rows(one, args)
            _refuse_loss(one, args)
            if not sum(1 for _ in one.examples()):
                raise UsageError(one.summary()["error_if_empty"])


def _first_rows(selection: Selection, args: TrainingArguments) -> Selection:
    return replace(selection, limit=args.max_train_samples if selection.label == "training" else args.max_eval_samples)


def _refuse_loss(selection: Selection, args: TrainingArguments) -> None:
    found = cached_records(args.cache_dir, ["loss", selection.key], lambda _: {"loss": find_loss(selection)})
    if found.info["loss"]:
        selection.source.request.refuse(found.info["loss"])


def _without_named_rows(
    train_sets: list[Selection], eval_sets: list[Selection], hashes: Callable[[Selection], np.ndarray]
) -> list[Selection]:
    """The training sets without any evaluation set that they hold whole, as a glob may. None is left empty."""
    if not (train_sets and eval_sets):
        return train_sets
    rows = np.concatenate(list(map(hashes, train_sets)))
    named = [found[found >= 0] for found in map(hashes, eval_sets)]
    inside, rest = np.concatenate([rows[:0], *(one for one in named if np.isin(one, rows).all())]), []
    for one in train_sets:
        is_named = np.isin(found := hashes(one), inside)
        if is_named.any() and not is_named[found >= 0].all():
            one.source.request.note(f"{one.source.name}: {is_named.sum():,} row(s) are scored, and so do not train")
            one = one.where(~is_named)
        rest.append(one)
    return rest


def row_hashes(selection: Selection, cache_dir: str | None) -> np.ndarray:
    """A hash of what each row of the source says. That of an unreadable row is negative."""

    def build(append: Callable[..., None]) -> dict[str, Any]:
        rows = itertools.islice(selection.source.read(), selection.limit)
        for row in progress_bar(rows, "Reading data", leave=False, unit=" rows"):
            digest = xxhash.xxh3_64_intdigest(ascii(selection.parser.content(row)).encode()) >> 1
            append(b"", ~digest if isinstance(row.value, BadRow) else digest)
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
        info = {"has_answers": True}
        for record in itertools.islice(encoder.records(selection, info), limit if selection.is_cut else None):
            append(*record)
        if selection.truncated:
            selection.notes[f"Truncated {selection.truncated:,} {selection.label} row(s) to {encoder.limit}"] = None
        return selection.summary() | info

    records = cached_records(args.cache_dir, [selection.key, encoder.key(selection), encoder.limit, limit], build)
    long_rows, first = records.info["long_rows"]
    if long_rows and not encoder.limit.is_given:
        selection.source.request.refuse(
            f"{long_rows:,} {selection.label} row(s) are longer than {encoder.limit}. The first: {first}. Shorten "
            f"them, pass --skip_bad_rows to leave them out, or --max_length {encoder.limit.tokens} to cut them."
        )
    fingerprint = records.info.get("fingerprint") or _fingerprint(records, range(len(records)), [])
    return Part(selection.name, records, np.arange(len(records)), fingerprint)


def _fingerprint(records: Records, indices: Any, gaps: list[int]) -> str:
    """Checkpoints hold this, so its spelling must not change. `gaps` are the indices that follow a held-out block."""
    return hashlib.sha256(f"{records.digest} {indices} {gaps}".encode()).hexdigest()
