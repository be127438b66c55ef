"""Splits rows into steps, micro-batches and ranks. The order is a function of the seed and the step alone."""

import functools
import math
import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import set_seed
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from common.args.flags import TrainingArguments
from common.base.distributed import sum_over_ranks
from common.base.errors import STOP_SIGNALS

from .micro_batches import fill_micro_batches
from .mix import MixedRows, batchable
from .splits import Rows

PROBE_TARGETS, _PROBE_ROWS, _PROBE_BATCH_TOKENS = 256, 16, 512
_SAMPLED_ROWS = 32
_TEXT_INPUTS = {"input_ids", "attention_mask", "labels"}


@dataclass(frozen=True)
class Batch:
    """A micro-batch: the rows of one forward pass, on the host.

    A rank that has no row gets a filler, so that it takes part in every collective operation.
    A filler has no `indices` and no targets.
    """

    inputs: dict[str, Any]
    indices: list[int]

    @property
    def targets(self) -> int:
        """What the loss is a mean over: target tokens, or without labels, rows."""
        labels = self.inputs.get("labels")
        return len(self.indices) if labels is None else int((labels[:, 1:] != -100).sum())

    @property
    def tokens(self) -> int:
        mask = self.inputs.get("attention_mask")
        return 0 if not self.indices else self.inputs["input_ids"].numel() if mask is None else int(mask.sum())


@dataclass(frozen=True)
class Step:
    number: int  # from 1: the updates done once this step is
    batches: list[Batch]  # of this rank
    targets: int  # on all ranks
    tokens: int
    is_last: bool

    def is_due(self, interval: int) -> bool:
        """Whether something done every `interval` steps and at the end is done now. 0 means never."""
        return interval > 0 and (self.number % interval == 0 or self.is_last)


def count_steps(args: TrainingArguments, rows: int, ranks: int) -> int:
    steps_per_epoch = math.ceil(rows / global_batch(args, ranks))
    if args.num_train_epochs and not args.max_steps:
        return max(1, math.ceil(round(args.num_train_epochs * steps_per_epoch, 6)))
    return args.max_steps or max(steps_per_epoch, args.min_steps)


def typical_rows(rows: Rows) -> range:
    """A few from all over the data, by which to judge a mean step."""
    return range(0, len(rows), math.ceil(len(rows) / _SAMPLED_ROWS))


def step_targets(rows: Rows, args: TrainingArguments, ranks: int | None = None) -> float:
    """The targets in a mean step, on all ranks, judged by some of the rows. One whose weight is 0 does not count."""
    counts = []
    for index in typical_rows(rows):
        inputs = rows.batch([index])
        counts.append(int(((inputs["labels"] != -100) & (inputs.get("weights", 1) != 0))[:, 1:].sum()))
    return min(global_batch(args, ranks or PartialState().num_processes), len(rows)) * sum(counts) / len(counts)


def training_steps(
    rows: Rows, args: TrainingArguments, accelerator: Accelerator, done: int, total: int, joined: bool = False
) -> Iterator[Step]:
    """The steps after the first `done`. Each reseeds the global generators, so dropout needs no saved state.

    `joined` says that the model sees the rows without padding, which then does not count against --max_batch_tokens.
    """
    steps = functools.partial(_step_batches, rows, args, accelerator.process_index, accelerator.num_processes, joined)
    for number, batches in enumerate(_load(steps, range(done, total), args), start=done + 1):
        set_seed(int(np.random.SeedSequence([args.seed, number, accelerator.process_index]).generate_state(1)[0]))
        targets, tokens = sum_over_ranks(sum(b.targets for b in batches), sum(b.tokens for b in batches))
        yield Step(number, batches, int(targets), int(tokens), is_last=number == total)


def evaluation_batches(rows: Rows, args: TrainingArguments, accelerator: Accelerator) -> Iterator[Batch]:
    size, rank, ranks = args.per_device_eval_batch_size, accelerator.process_index, accelerator.num_processes
    return _load(functools.partial(_batch, rows, filler=0), _split(rows, range(len(rows)), size, rank, ranks), args)


def probe_batches(rows: Rows, args: TrainingArguments) -> list[Batch]:
    """The first targets of the rows that the first epoch trains on last, whatever the batch size and the ranks."""
    indices = _epoch_order(args.seed, 0, len(rows))[::-1][:_PROBE_ROWS].tolist()
    batches: list[Batch] = []
    for index in rows.in_epoch(indices, 0) if isinstance(rows, MixedRows) else indices:
        together = [*(batches[-1].indices if batches else []), index]
        joined = _first_targets(rows, batchable(rows, together)[-1])
        is_text = joined.inputs.keys() <= _TEXT_INPUTS
        is_small = joined.inputs["input_ids"].numel() <= _PROBE_BATCH_TOKENS
        if joined.indices == together and is_small and (is_text or len(together) <= args.per_device_train_batch_size):
            batches[-1:] = [joined]
        else:
            batches.append(_first_targets(rows, [index]))
        if sum(batch.targets for batch in batches) >= PROBE_TARGETS:
            break
    return batches


def _first_targets(rows: Rows, indices: list[int]) -> Batch:
    inputs = {name: value for name, value in rows.batch(indices).items() if name != "weights"}
    labels = inputs["labels"] = inputs["labels"].clone()
    labels[:, 0] = -100  # nothing predicts it
    labels[(labels != -100).cumsum(dim=1) > PROBE_TARGETS // 4] = -100
    if inputs.keys() <= _TEXT_INPUTS:  # a cut might go through an image
        end = int((labels != -100).nonzero()[:, 1].max()) + 1
        inputs = {name: value[:, :end] for name, value in inputs.items()}
    return Batch(inputs, indices)


def merged(batches: list[Batch]) -> Batch:
    inputs = {}
    for name in {name for batch in batches for name in batch.inputs}:
        # Only some of a mix's batches may have weights.
        rows = [row for batch in batches for row in batch.inputs.get(name, batch.inputs["attention_mask"].float())]
        inputs[name] = pad_sequence(rows, batch_first=True, padding_value=-100 * (name == "labels"))
    return Batch(inputs, [index for batch in batches for index in batch.indices])


def global_batch(args: TrainingArguments, ranks: int) -> int:
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks


def _split(rows: Rows, indices: Iterable[int], batch_size: int, rank: int, ranks: int) -> list[list[int]]:
    size, groups = batch_size * ranks, batchable(rows, indices)
    return [group[start : start + size][rank::ranks] for group in groups for start in range(0, len(group), size)]


def _batch(rows: Rows, indices: list[int], filler: int) -> Batch:
    inputs = dict(rows.batch(indices or [filler]))
    if not indices and "labels" in inputs:
        inputs["labels"] = torch.full_like(inputs["labels"], -100)
    return Batch(inputs, indices)


@functools.lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def _step_batches(rows: Rows, args: TrainingArguments, rank: int, ranks: int, joined: bool, step: int) -> list[Batch]:
    size = global_batch(args, ranks)
    epoch, position = divmod(step, math.ceil(len(rows) / size))
    indices = _epoch_order(args.seed, epoch, len(rows))[position * size :][:size].tolist()
    if isinstance(rows, MixedRows):
        indices = rows.in_epoch(indices, epoch)
    if args.max_batch_tokens:
        lengths = {index: _batch(rows, [index], index).tokens for index in indices}
        shares = fill_micro_batches(lengths, args.max_batch_tokens, ranks, padded=not joined)[rank::ranks]
    else:
        shares = _split(rows, indices, args.per_device_train_batch_size, rank, ranks)
    return [_batch(rows, share, filler=indices[0]) for share in shares]


def _load(make: Callable[[Any], Any], keys: Any, args: TrainingArguments) -> Iterator[Any]:
    """`make` of each of `keys`, in order, in the loader's workers if there are any."""
    loader = DataLoader(
        keys,
        batch_size=None,
        collate_fn=make,
        num_workers=args.dataloader_num_workers,
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),  # or the loader draws from the global one
    )
    batches: Any = iter(loader)
    try:
        yield from batches
    finally:
        if args.dataloader_num_workers:
            batches._shutdown_workers()  # they ignore the SIGTERM that would end them at exit


def _ignore_stop_signals(worker: int) -> None:
    """A terminal or SLURM signals the workers too, and they must outlive the step that is ending."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
