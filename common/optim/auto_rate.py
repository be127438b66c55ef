"""--learning_rate auto: sets the rate from how far the warm-up's steps move the model's predictions.

Neither a model's width nor the size of its weights tells which rate suits it: the best ones lie 20 times apart. The
KL divergence that one step causes carries over far better. It grows as the square of the rate.
"""

import copy
import math
import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from common.base import UsageError
from common.freezing import Weights

from .sampling import free_samples
from .schedule import MEASURED_STEPS

SAMPLES, SAMPLE_TOKENS = 8, 32
UNSTEADY_TOKENS = 4  # at the start of a row, where predictions move tens of times as far as elsewhere
USUAL_DIVERGENCE = 0.01  # of a step, in nats a token of the model's own samples
LOWEST_FLOOR, FLOOR, CEILING = 0.12, 0.6, 4.0  # multiples of the rate that gives it
USUAL_STEPS = 40  # of the runs on which these were measured
USUAL_STEP_LOSS = 700  # in nats, over all its targets. Only a step with more to learn from may go further than usual.
RARE_ROW_LOSS = 20  # in nats, over all its targets
DIVERGENCE_SCALE = 4.0
SMALL_STEP = 128  # targets
MOST_GROWTH = 6.0  # of the rate in one step
_FIRST_STEP = 0.03  # the most that it changes a layer's output, as a share of it
_LOWEST_FACTOR = 0.1  # earlier in a long warm-up, a step moves the predictions less than rounding does

TokenLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Probe:
    """Some fixed rows, on which to measure how far each step moves the predictions.

    `mean_loss(token_loss)` runs the rows, and gives the mean of `token_loss(logits, targets)`.
    `record` holds the state, as plain values.
    """

    def __init__(self, weights: Weights, mean_loss: Callable[[TokenLoss], float], record: dict[str, Any]) -> None:
        self._weights, self._mean_loss, self._record = weights, mean_loss, record
        self._predictions: deque[torch.Tensor] = deque()  # the last, in RAM, in the pieces that the loss gets
        loss, _ = self._measure()
        if "losses" not in record:
            record |= {"losses": [loss], "noise": self._rounding_noise(), "divergence": 0.0, "squared_rates": 0.0}

    def observe(self, learning_rate: float) -> None:
        """Call after an update at `learning_rate` has been written back."""
        loss, divergence = self._measure()
        self._record["losses"].append(loss)
        if divergence:  # a step without a gradient says nothing of the rate
            # Summed over the steps, since each draws other layers, and some layers move the predictions far more.
            self._record["divergence"] += max(divergence - self._record["noise"], 0.0)
            self._record["squared_rates"] += learning_rate**2

    def rate_for(self, divergence: float) -> float:
        """The rate at which a step moves the predictions that far. Infinite until a step has moved them."""
        moved = self._record["divergence"]
        return math.sqrt(divergence * self._record["squared_rates"] / moved) if moved else math.inf

    def _measure(self, remember: bool = True) -> tuple[float, float]:
        """The loss, and the KL divergence from the last predictions, both in nats a token."""
        earlier, self._predictions = self._predictions, deque()
        divergences = []

        def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            now = logits.log_softmax(dim=-1).clamp_(min=-1e4)  # some models rule tokens out with -inf
            before = earlier.popleft().to(now.device) if earlier else now
            divergences.append(F.kl_div(now, before, log_target=True, reduction="none").sum(dim=-1))
            self._predictions.append((now if remember else before).cpu())
            return F.nll_loss(now, targets, reduction="none")

        # Quantised layers would change the predictions at each switch, whatever the rate.
        with self._weights.evaluating(), self._weights.unquantised():
            loss = self._mean_loss(token_loss)
        self.targets = sum(map(len, divergences))
        return _of_rank_zero((loss, float(torch.cat(divergences).mean())))

    def _rounding_noise(self) -> float:
        """The divergence that 16-bit rounding makes of any change, however small. Call it after `_measure`."""
        dtype = self._weights.policy.autocast_dtype
        if dtype == torch.float32:
            return 0.0

        def nudge(module: torch.nn.Module, args: Any, embedded: torch.Tensor) -> torch.Tensor:
            return embedded * (1 + torch.finfo(dtype).eps)

        with self._weights.model.get_input_embeddings().register_forward_hook(nudge):  # type: ignore[operator]
            return self._measure(remember=False)[1]


def sample_probe(weights: Weights, record: dict[str, Any]) -> Probe:
    """A probe of text that the model writes itself. How far a step moves it there depends little on the task."""
    model: Any = weights.model
    if "rows" not in record:
        length = min(SAMPLE_TOKENS, getattr(model.config.get_text_config(), "max_position_embeddings", 0) or math.inf)
        with weights.evaluating():
            record["rows"] = _of_rank_zero(free_samples(model, SAMPLES, int(length)))
    ids = torch.tensor(record["rows"], device=weights.device)

    def mean_loss(token_loss: TokenLoss) -> float:
        logits, targets = model(input_ids=ids, use_cache=False).logits[:, UNSTEADY_TOKENS:-1], ids[:, 1:]
        losses = [token_loss(one.float(), row[UNSTEADY_TOKENS:]) for one, row in zip(logits, targets, strict=True)]
        return float(torch.cat(losses).mean())

    return Probe(weights, mean_loss, record)


def usual_rate(samples: Probe, total_steps: int = USUAL_STEPS) -> float:
    """A rate that suits most tasks. A longer run takes smaller steps."""
    return samples.rate_for(USUAL_DIVERGENCE * math.sqrt(min(1, USUAL_STEPS / total_steps)))


def target_divergence(losses: list[float], total_steps: int, step_targets: float) -> float:
    """How far one step should move the predictions of the task's targets, from their losses so far.

    A step's noise costs about its divergence, so it pays only as far as there is something to gain, and the pace at
    which the loss has fallen shows that. The same change of the weights moves sure predictions less than unsure ones,
    so the target is also in proportion to the loss. A longer run takes smaller steps, and so does one whose steps have
    so few targets that their gradients are mostly noise.
    """
    steps, lowest = len(losses) - 1, min(losses)
    pace = (losses[0] - lowest) / math.sqrt(steps)
    return DIVERGENCE_SCALE * pace * lowest * min(1, step_targets / SMALL_STEP) / math.sqrt(max(total_steps, steps))


def floor_share(losses: list[float], probe_targets: int) -> float:
    """The least multiple of the usual rate, whatever the task's probe asks for.

    A probe that the model already has right says nothing of rare rows that it has wrong, and those then hold most of
    the loss. The floor is for them. It gives way to a probe whose loss falls, and to one with more loss left than a
    rare row has: if that loss hardly falls, the model knows such data, and a large step only adds noise.
    """
    gain, left = losses[0] - min(losses), probe_targets * min(losses)
    return max(LOWEST_FLOOR, FLOOR / max(min(2, 1 + gain), left / RARE_ROW_LOSS))


class AutoRate:
    """Sets the peak of `schedule`. With a number as the learning rate, it does nothing.

    Build it once a checkpoint is restored. `record` holds all of its state, as plain values for the checkpoint.
    `target_loss.probe(rows, args)` gives the `mean_loss` of a few training rows, and the targets of a mean step.
    """

    def __init__(
        self, schedule: Any, record: dict[str, Any], target_loss: Any, weights: Weights, rows: Any, args: Any
    ) -> None:
        self._schedule, self._record = schedule, record
        self.is_measuring = args.learning_rate == "auto" and not record.get("settled")
        if self.is_measuring:
            mean_loss, self._step_targets = target_loss.probe(rows, args)
            self._task = Probe(weights, mean_loss, record)
            self._samples = sample_probe(weights, record.setdefault("samples", {}))
            if "learning_rate" not in record:
                record["learning_rate"] = first_rate(weights)
        if args.learning_rate == "auto":
            schedule.peak = record["learning_rate"]

    def adjust(self, learning_rate: float) -> None:
        """Call after an update at `learning_rate` has been written back."""
        schedule, record = self._schedule, self._record
        self._task.observe(learning_rate)
        self._samples.observe(learning_rate)
        if record["samples"]["squared_rates"]:
            # The task's own rows can mislead by orders of magnitude: a few may be very hard, or known already.
            wanted = self._task.rate_for(target_divergence(record["losses"], schedule.total_steps, self._step_targets))
            floor = usual_rate(self._samples, schedule.total_steps) * floor_share(record["losses"], self._task.targets)
            step_loss = self._step_targets * min(record["losses"])
            ceiling = usual_rate(self._samples) * min(CEILING, max(1, step_loss / USUAL_STEP_LOSS))
            record["learning_rate"] = min(max(wanted, floor), ceiling, MOST_GROWTH * record["learning_rate"])
            schedule.peak = record["learning_rate"]

        steps = len(record["losses"]) - 1
        if steps in (schedule.measured_steps, schedule.total_steps):
            PartialState().print(f"Learning rate: {schedule.peak:.3g}, as measured in {steps} step(s)", flush=True)
        if steps == schedule.measured_steps:
            record["settled"], self.is_measuring = True, False
            del self._task, self._samples  # and with them their predictions


class SampledRate:
    """`LeanOptimizer`'s lr="auto". It sees no rows, so it measures its first steps on the model's own samples alone.

    Call `before_update` and `after_update` around each one.
    """

    def __init__(self, weights: Weights, total_steps: int) -> None:
        self._weights, self._total_steps = weights, total_steps
        self._state: dict[str, Any] = {"rate": first_rate(weights), "steps": 0, "probe": {}}
        self._probe: Probe | None = None

    @property
    def rate(self) -> float:
        return self._state["rate"]

    def before_update(self, group: dict[str, Any]) -> None:
        """`group` is one that the loop schedules. Its "lr" is a factor of the rate."""
        if not self._state["probe"] and group["lr"] < _LOWEST_FACTOR:
            peak = group.get("max_lr", group.get("initial_lr", group["lr"]))  # as torch's schedulers note it
            if 0 < peak < _LOWEST_FACTOR:
                raise UsageError(
                    f'With lr="auto", the loop sets a factor of the measured rate, and {peak:g} would hardly train. '
                    "Use a torch scheduler that peaks at 1, or give LeanOptimizer a number as lr."
                )
            return
        # Not earlier, since a resumed run may load its weights after its optimizer.
        if self._probe is None and self._state["steps"] < MEASURED_STEPS:
            self._probe = sample_probe(self._weights, self._state["probe"])

    def after_update(self, learning_rate: float) -> None:
        if self._probe is None:
            return
        state, squared_rates = self._state, self._state["probe"]["squared_rates"]
        self._probe.observe(learning_rate)
        if state["probe"]["squared_rates"] > squared_rates:  # the step moved the predictions
            state["rate"] = min(usual_rate(self._probe, self._total_steps), MOST_GROWTH * state["rate"])
            state["steps"] += 1
        if state["steps"] == MEASURED_STEPS:
            self._probe = None

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state, self._probe = copy.deepcopy(state), None


def first_rate(weights: Weights) -> float:
    """Safely low: an update that is aligned with a layer's input outgrows its weights by the root of their width."""
    names = [name for name, weight in weights.parameters.items() if weight.ndim > 1 and ".lora_" not in name]
    sample = names[:: math.ceil(len(names) / 15)]
    sizes = [float(weights.whole(name).flatten()[: 1 << 16].float().square().mean().sqrt()) for name in sample]
    width = weights.model.get_input_embeddings().weight.shape[1]  # type: ignore[operator]
    return _of_rank_zero(_FIRST_STEP * statistics.median(sizes) / math.sqrt(width))


def _of_rank_zero(value: Any) -> Any:
    """Ranks may round differently, and must not drift apart."""
    return broadcast_object_list([value])[0]
