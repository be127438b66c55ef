"""`LeanOptimizer`'s lr="auto". It sees no rows, so it measures its first steps on the model's own samples alone."""

import copy
from typing import Any

from common.freezing import Weights

from .auto_rate import MOST_GROWTH, USUAL_STEPS, Probe, first_rate, sample_probe, usual_rate

_MEASURED_STEPS = 10


class SampledRate:
    """Call `before_update` and `after_update` around each one."""

    def __init__(self, weights: Weights, total_steps: int | None) -> None:
        self._weights, self._total_steps = weights, total_steps or USUAL_STEPS
        self._state: dict[str, Any] = {"rate": first_rate(weights), "steps": 0, "probe": {}}
        self._probe: Probe | None = None

    @property
    def rate(self) -> float:
        return self._state["rate"]

    def before_update(self) -> None:
        # Not earlier, since a resumed run may load its weights after its optimizer.
        if self._probe is None and self._state["steps"] < _MEASURED_STEPS:
            self._probe = sample_probe(self._weights, self._state["probe"])

    def after_update(self, learning_rate: float) -> None:
        if self._probe is None:
            return
        state, squared_rates = self._state, self._state["probe"]["squared_rates"]
        self._probe.observe(learning_rate)
        if state["probe"]["squared_rates"] > squared_rates:  # the step moved the predictions
            state["rate"] = min(usual_rate(self._probe, self._total_steps), MOST_GROWTH * state["rate"])
            state["steps"] += 1
        if state["steps"] == _MEASURED_STEPS:
            self._probe = None

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state, self._probe = copy.deepcopy(state), None
