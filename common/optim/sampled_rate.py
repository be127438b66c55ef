"""`LeanOptimizer`'s lr="auto". It sees no rows, so it measures its first steps on the model's own samples alone."""

import copy
from typing import Any

from common.base import UsageError
from common.freezing import Weights

from .auto_rate import MOST_GROWTH, Probe, first_rate, sample_probe, usual_rate
from .schedule import MEASURED_STEPS

_LOWEST_FACTOR = 0.1  # earlier in a long warm-up, a step moves the predictions less than rounding does


class SampledRate:
    """Call `before_update` and `after_update` around each one."""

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
