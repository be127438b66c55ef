"""--learning_rate auto: sets the rate from how far the warm-up's steps move the model's predictions.

Neither a model's width nor the size of its weights tells which rate suits it: the best ones lie 20 times apart. The
KL divergence that one step causes carries over far better. It grows as the square of the rate.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from common.args import TrainingArguments
from common.data.batches import Batch, global_batch, probe_batches
from common.data.splits import Rows
from common.freezing import Weights

from .schedule import Schedule

DIVERGENCE_SCALE = 4.0
SMALL_STEP = 256  # tokens
_LEAST_GAIN = 0.01  # nats a token; data with nothing to teach still gets a small rate
_MOST_GROWTH = 6.0  # of the rate in one step
_FIRST_STEP = 0.03  # the most that it changes a layer's output, as a share of it


def target_divergence(losses: list[float], total_steps: int, step_tokens: float) -> float:
    """How far one step should move the predictions, in nats a token, from the probe's losses so far.

    A step's noise costs about its divergence, so it pays only as far as there is something to gain, and the pace at
    which the loss has fallen shows that. The same change of the weights moves sure predictions less than unsure ones,
    so the target is also in proportion to the loss. A longer run takes smaller steps, and so does one whose steps have
    so few tokens that their gradients are mostly noise.
    """
    steps, lowest = len(losses) - 1, min(losses)
    pace = max(losses[0] - lowest, _LEAST_GAIN) / math.sqrt(steps)
    return DIVERGENCE_SCALE * pace * lowest * min(1, step_tokens / SMALL_STEP) / math.sqrt(max(total_steps, steps))


class AutoRate:
    """Sets the peak of `schedule`. With a number as --learning_rate, it does nothing.

    Build it once a checkpoint is restored. `record` holds all of its state, as plain values for the checkpoint.
    `target_loss` is the run's `TargetLoss`, and the probe is a few fixed training rows.
    """

    def __init__(
        self,
        schedule: Schedule,
        record: dict[str, Any],
        target_loss: Callable[..., torch.Tensor],
        weights: Weights,
        rows: Rows,
        args: TrainingArguments,
    ) -> None:
        self._schedule, self._record, self._target_loss, self._weights = schedule, record, target_loss, weights
        self._predictions: deque[torch.Tensor] = deque()  # the last, on the host, in the pieces that the loss gets
        self.is_measuring = args.learning_rate == "auto" and not record.get("settled")
        if self.is_measuring:
            self._probe = probe_batches(rows, args)
            lengths = [Batch(rows.batch([row]), [row]).tokens for batch in self._probe for row in batch.indices]
            step_rows = min(global_batch(args, PartialState().num_processes), len(rows))
            self._step_tokens = statistics.mean(lengths) * step_rows
            loss, _ = self._measure()
            if not record:
                start = {"learning_rate": _first_rate(weights), "losses": [loss], "noise": self._rounding_noise()}
                record |= _of_rank_zero(start | {"divergence": 0.0, "squared_rates": 0.0})
        if args.learning_rate == "auto":
            schedule.peak = record["learning_rate"]

    def adjust(self, learning_rate: float) -> None:
        """Call after an update at `learning_rate` has been written back."""
        schedule, record = self._schedule, self._record
        loss, divergence = _of_rank_zero(self._measure())
        record["losses"].append(loss)
        # Summed over the steps, since each draws other layers, and some layers move the predictions far more.
        record["divergence"] += max(divergence - record["noise"], 0.0)
        record["squared_rates"] += learning_rate**2
        sensitivity = record["divergence"] / record["squared_rates"]
        target = target_divergence(record["losses"], schedule.total_steps, self._step_tokens)
        fitting = math.sqrt(target / sensitivity) if sensitivity else math.inf
        schedule.peak = record["learning_rate"] = min(fitting, _MOST_GROWTH * record["learning_rate"])

        steps = len(record["losses"]) - 1
        if steps == schedule.measured_steps:
            record["settled"], self.is_measuring = True, False
            self._predictions.clear()
        if steps in (schedule.measured_steps, schedule.total_steps):
            PartialState().print(
                f"Learning rate: {schedule.peak:.3g}, at which a step moves the predictions by "
                f"{sensitivity * schedule.peak**2:.2g} nats a token",
                flush=True,
            )

    def _measure(self, remember: bool = True) -> tuple[float, float]:
        """The probe's loss, and the KL divergence from the last predictions, both in nats a token."""
        earlier, self._predictions = self._predictions, deque()
        divergence = 0.0

        def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            nonlocal divergence
            now = logits.log_softmax(dim=-1).clamp_(min=-1e4)  # some models rule tokens out with -inf
            before = earlier.popleft().to(now.device) if earlier else now
            divergence += float(F.kl_div(now, before, log_target=True, reduction="none").sum(dim=-1).sum())
            self._predictions.append((now if remember else before).cpu())
            return F.nll_loss(now, targets, reduction="none")

        weights = self._weights
        weights.model.eval()
        # Quantised layers would change the predictions at each switch, whatever the rate.
        with torch.no_grad(), weights.unquantised():
            loss = sum(float(self._target_loss(batch, token_loss)) for batch in self._probe)
        weights.model.train()
        weights.reshard()
        targets = sum(batch.targets for batch in self._probe)
        return loss / targets, divergence / targets

    def _rounding_noise(self) -> float:
        """The divergence that 16-bit arithmetic makes of any change, however small. Call it after `_measure`."""
        dtype = self._weights.policy.autocast_dtype
        if dtype == torch.float32:
            return 0.0

        def nudge(module: torch.nn.Module, args: Any, embedded: torch.Tensor) -> torch.Tensor:
            return embedded * (1 + torch.finfo(dtype).eps)

        with self._weights.model.get_input_embeddings().register_forward_hook(nudge):  # type: ignore[operator]
            return self._measure(remember=False)[1]


def _first_rate(weights: Weights) -> float:
    """Safely low: an update that is aligned with a layer's input outgrows its weights by the root of their width."""
    names = [name for name, weight in weights.parameters.items() if weight.ndim > 1 and ".lora_" not in name]
    sample = names[:: math.ceil(len(names) / 15)]
    sizes = [float(weights.whole(name).flatten()[: 1 << 16].float().square().mean().sqrt()) for name in sample]
    width = weights.model.get_input_embeddings().weight.shape[1]  # type: ignore[operator]
    return _FIRST_STEP * statistics.median(sizes) / math.sqrt(width)


def _of_rank_zero(value: Any) -> Any:
    """Ranks may round differently, and must not drift apart."""
    return broadcast_object_list([value])[0]
