"""EMA of the weights. Only active weights are updated at each step."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from common.base.devices import named_device
from common.freezing import Settings, Weights
from common.freezing.call_order import misuse
from common.freezing.storage import PIECE


class Ema:
    """`shadow = decay * shadow + (1 - decay) * weight` after each step, in fp32, for the parameters `names`.

    A frozen weight does not move, so its shadow is brought up to date only when needed: after steps whose
    decays multiply to p, it is `weight + p * (shadow - weight)`. Buffers are not averaged; the averaged model
    uses the live ones. With an `ema_decay` of 0 there are no shadows, and the methods do nothing.
    """

    def __init__(self, weights: Weights, names: Iterable[str], args: Settings | Any) -> None:
        self.enabled = args.ema_decay > 0
        self._weights, self._args = weights, args
        device = named_device(args.ema_device, "ema_device", weights.device)
        # All at once, so that memory stays flat and a lack of it shows at start.
        self._shadows: dict[str, torch.Tensor] = {}
        self._writes = device.type != "cpu" or weights.host.writes  # in RAM, ranks may share the shadows
        for name in names if self.enabled else ():
            if device.type == "cpu":
                self._shadows[name] = weights.host.copy(weights.trainable_part(name), torch.float32, shared=True)
            else:
                self._shadows[name] = weights.trainable_part(name).to(device, torch.float32, copy=True)
        self._log_decay = 0.0  # summed over all steps
        self._updated_at: dict[str, float] = {}  # that sum when each shadow was last up to date
        self._updates_seen = weights.calls.updates
        self._is_applied = False

    def catch_up(self) -> None:
        """Call after `Weights.activate`, before the newly active weights change."""
        self._require_updated("ema.catch_up")
        for name in filter(self._shadows.__contains__, self._weights.masters):
            if self._writes:
                self._shadows[name].copy_(self._average(name))
            self._updated_at[name] = self._log_decay

    def update(self, step: int) -> None:
        if not self.enabled:
            return
        decay = min(self._args.ema_decay, (1 + step) / (10 + step)) if self._args.ema_warmup else self._args.ema_decay
        self._updates_seen = self._weights.calls.updates
        if any(self._updated_at.get(name) != self._log_decay for name in self._weights.masters):
            raise misuse("No ema.catch_up has followed weights.activate")
        self._log_decay += math.log(decay)
        for name, master in self._weights.masters.items():
            pieces = zip(self._shadows[name].view(-1).split(PIECE), master.view(-1).split(PIECE), strict=True)
            for shadow, weight in pieces if self._writes else ():
                shadow.lerp_(weight.to(shadow.device).float(), 1 - decay)
            self._updated_at[name] = self._log_decay

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Let the model compute with the averaged weights, and then restore its own, bit for bit."""
        self._require_updated("ema.applied")
        weights, originals = self._weights, {}
        weights.drop_copies()
        weights.host.barrier()
        try:
            self._is_applied = self.enabled
            for name in self._updated_at:  # the others have never trained
                average = self._average(name)
                originals[name] = weights.host.copy(weights.trainable_part(name), shared=weights.is_shared(name))
                weights.store(name, average, seed=f"{self._args.seed}/ema/{name}")
            yield
        finally:
            self._is_applied = False
            weights.drop_copies()
            for name, original in originals.items():
                weights.store(name, original, seed="")

    def state_dict(self) -> dict[str, Any]:
        """Shadows that never moved equal their weights, and are left out."""
        shadows = {name: self._shadows[name] for name in self._updated_at}
        return {"log_decay": self._log_decay, "updated_at": self._updated_at, "shadows": shadows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call once the weights are restored."""
        self._log_decay, self._updated_at = state["log_decay"], dict(state["updated_at"])
        for name, shadow in self._shadows.items() if self._writes else ():
            shadow.copy_(state["shadows"][name] if name in self._updated_at else self._weights.trainable_part(name))

    def held_bytes(self) -> int:
        return sum(shadow.nbytes for shadow in self._shadows.values())

    def _require_updated(self, call: str) -> None:
        if self._is_applied:
            raise RuntimeError("ema.applied() is for evaluating and saving. Its end would undo any training within it.")
        if self.enabled and self._updates_seen != self._weights.calls.updates:
            raise misuse(f"{call} was called with no ema.update since the last optimizer.step")

    def _average(self, name: str) -> torch.Tensor:
        if name not in self._updated_at:  # it has never trained
            return self._weights.trainable_part(name)
        shadow, missed = self._shadows[name], self._log_decay - self._updated_at[name]
        if not missed:
            return shadow
        return shadow.lerp(self._weights.trainable_part(name).to(shadow.device, torch.float32), -math.expm1(missed))
