"""Replay: the base model's predictions on its own samples, to which a run holds it so that it forgets less."""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.nn.utils.rnn import pad_sequence

from common.args import TrainingArguments
from common.base.console import say
from common.base.devices import upload
from common.base.distributed import sum_over_ranks
from common.data.batches import Batch, Step, merged, step_targets
from common.data.splits import Rows
from common.freezing import Weights

from .head import TokenLoss
from .loss import TargetLoss
from .predictions import kl_divergence, top_predictions
from .samples import WRITTEN_TOKENS, Sample, Writer, load_replay_rows

SHARE = 1 / 12  # replayed targets for each of the step's own
HELD_OUT = 16  # samples that never train, on which drift is measured
TOP_TOKENS = 64
_FEWEST_TOKENS = 16  # of a text or an answer
_FEWEST_CHATS = 6  # a step: an answer goes wrong in its first words, so many short ones keep more than a long one
MOST_GIVEN = 4096  # rows of --replay_dataset; each is in every checkpoint
PREDICTED_AT_ONCE = 8  # rows

ReplayLoss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]  # as `kl_divergence`


def rows_per_step(targets: float, are_chats: bool = False) -> int:
    return max(_FEWEST_CHATS if are_chats else 1, round(SHARE * targets / WRITTEN_TOKENS))


def written_tokens(targets: float, rows: int) -> int:
    """Of each of a step's replayed rows. A small step gets short ones."""
    return max(_FEWEST_TOKENS, min(WRITTEN_TOKENS, round(SHARE * targets / rows)))


def pool_size(replayed: int) -> int:
    """The samples for a run that replays that many rows. A longer run has more, and spends less of its time on them."""
    return min(replayed, math.ceil(4 * math.sqrt(replayed)))


class Replay:
    """Build it before `checkpoints.start`, which restores its samples, and call `sample` after that.

    With --replay_weight 0 it adds no rows. It then still measures drift, if --compare_with_base asks for that.
    """

    def __init__(
        self,
        target_loss: TargetLoss,
        weights: Weights,
        rows: Rows,
        total_steps: int,
        args: TrainingArguments,
        accelerator: Accelerator,
    ) -> None:
        self._target_loss, self._weights, self._args, self._accelerator = target_loss, weights, args, accelerator
        self._rows: list[dict[str, torch.Tensor]] = []  # the held-out ones first: `input_ids` and `top_predictions`
        self.writer = Writer(weights.model, args) if args.replay_weight or args.compare_with_base else None
        if self.writer:
            accelerator.register_for_checkpointing(self)
        self._step_targets = step_targets(rows, args) if args.replay_weight else 0
        are_chats = bool(self.writer and self.writer.template)
        self._per_step = rows_per_step(self._step_targets, are_chats) if args.replay_weight else 0
        self._replayed = self._per_step * total_steps
        self._given = load_replay_rows(args, weights.model) if args.replay_dataset and not args.resumed else None

    def sample(self) -> None:
        """Let the base model write, and keep its predictions. A resumed run has them already."""
        if not self.writer or self._rows:
            return
        own = 0 if self._given else pool_size(self._replayed)
        given = min(len(self._given), self._replayed, MOST_GIVEN) if self._given else 0
        if self._per_step and self._accelerator.is_main_process:
            source = f"{given:,} rows of --replay_dataset" if given else f"{own:,} samples that the model now writes"
            say(f"Replay: against forgetting, each step adds {self._per_step} of {source}…")
        with self._weights.evaluating():
            samples = self.writer.samples([f"held out/{n}" for n in range(HELD_OUT)])
            if self._given:
                samples += self.writer.given(self._given, given)
            elif own:
                length = written_tokens(self._step_targets, self._per_step)
                samples += self.writer.samples([f"{self._args.seed}/{n}" for n in range(own)], length)
        self._rows = [_as_row(sample) for sample in samples]
        found: dict[int, dict[str, torch.Tensor]] = {}
        with self._weights.evaluating(), self._weights.unquantised():
            for batch in self._batches(len(self._rows)):
                found |= top_predictions(self._target_loss, batch, TOP_TOKENS)
        for index, predictions in gather_object(list(found.items())):
            self._rows[~index] |= predictions

    def added_to(self, step: Step) -> Iterator[Batch]:
        """The step's micro-batches, with the rows that it replays spread over them and over the ranks."""
        first, pool = (step.number - 1) * self._per_step, len(self._rows) - HELD_OUT
        rows = [HELD_OUT + (first + n) % pool for n in range(self._per_step)]
        rank, ranks = self._accelerator.process_index, self._accelerator.num_processes
        for number, batch in enumerate(step.batches):
            share = rows[number * ranks + rank :: len(step.batches) * ranks]
            if not self._target_loss.joins_rows:  # in one micro-batch, they would be padded to the longest row
                yield from [batch, self._batch(share)] if number * ranks < len(rows) else [batch]
            elif share:  # a micro-batch of their own would upload offloaded weights again
                yield merged([batch, self._batch(share)]) if batch.indices else self._batch(share)
            else:
                yield batch

    def beside(self, token_loss: TokenLoss, replay_loss: ReplayLoss) -> TokenLoss:
        """A loss for those micro-batches: `token_loss` at the data's targets, and `replay_loss` at replayed ones."""
        wanted = inspect.signature(token_loss).parameters

        def loss(logits: torch.Tensor, targets: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor) -> Any:
            own = int((rows >= 0).sum())  # the replayed rows come last
            places = {name: one[:own] for name, one in (("rows", rows), ("positions", positions)) if name in wanted}
            if own == len(rows):
                return token_loss(logits, targets, **places)
            replayed = replay_loss(logits[own:], *self._predictions(rows[own:], positions[own:], logits.device))
            losses = token_loss(logits[:own], targets[:own], **places) if own else replayed[:0]
            return torch.cat([losses, replayed]) if losses.ndim else losses + replayed.sum()

        return loss if self._per_step else token_loss

    def drift(self) -> float:
        """The KL divergence from the base model on samples that never train, in nats a token."""

        def divergence(logits: torch.Tensor, targets: Any, rows: torch.Tensor, positions: torch.Tensor) -> Any:
            return kl_divergence(logits, *self._predictions(rows, positions, logits.device))

        with self._weights.evaluating(), self._weights.unquantised():
            own = sum(float(self._target_loss(batch, divergence)) for batch in self._batches(HELD_OUT))
        return max(0.0, sum_over_ranks(own)[0] / sum(len(row["ids"]) for row in self._rows[:HELD_OUT]))

    def summary(self) -> dict[str, Any]:
        lengths = [len(row["input_ids"]) for row in self._rows[HELD_OUT:]]
        sizes = {"rows": len(lengths), "tokens": sum(lengths), "rows_per_step": self._per_step}
        return {"replay": sizes} if lengths else {}

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows, "per_step": self._per_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A checkpoint has learnt to end a turn, and so would pass for a chat model even if its base did not.
        self._rows, self._per_step = state["rows"], state["per_step"]

    def _batches(self, count: int) -> Iterator[Batch]:
        """This rank's part of the first `count` rows."""
        rank, ranks = self._accelerator.process_index, self._accelerator.num_processes
        for first in range(0, count, PREDICTED_AT_ONCE * ranks):
            yield self._batch(list(range(first, min(count, first + PREDICTED_AT_ONCE * ranks)))[rank::ranks])

    def _batch(self, numbers: list[int]) -> Batch:
        """Row n has the index ~n, which no row of the data has. Without any, it is a filler."""
        rows = [self._rows[number] for number in numbers or [0]]
        inputs = {
            name: pad_sequence([row[name] for row in rows], batch_first=True, padding_value=-100 * (name == "labels"))
            for name in ("input_ids", "attention_mask", "labels")
        }
        if not numbers:
            inputs["labels"].fill_(-100)
        return Batch(inputs, [~number for number in numbers])

    def _predictions(self, rows: torch.Tensor, positions: torch.Tensor, device: torch.device) -> Any:
        """The base model's `ids` and `log_probs` at some targets."""
        places = [(self._rows[~row], position) for row, position in zip(rows.tolist(), positions.tolist(), strict=True)]
        places = [(row, position - int(row["positions"][0])) for row, position in places]
        return upload([torch.stack([row[name][n] for row, n in places]) for name in ("ids", "log_probs")], device)


def _as_row(sample: Sample) -> dict[str, torch.Tensor]:
    ids = torch.tensor(sample.ids)
    labels = ids.masked_fill(torch.arange(len(ids)) < sample.first_target, -100)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
