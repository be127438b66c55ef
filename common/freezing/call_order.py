"""Raises when a loop skips one of a step's calls or makes it at the wrong time. It would otherwise train nothing."""

from typing import Any

import torch

_STEP = (
    "A step goes: at a switch weights.activate, optimizer.follow and ema.catch_up; then backward, reduce_gradients, "
    "weights.scale_gradients, optimizer.step, weights.write_back and ema.update."
)
# For each call, those that may come directly before it.
_MAY_FOLLOW = {
    "weights.activate": (None, "weights.activate", "weights.write_back", "optimizer.zero_grad"),
    "reduce_gradients": ("weights.activate", "weights.write_back", "optimizer.zero_grad"),
    "weights.scale_gradients": ("reduce_gradients", "weights.scale_gradients"),
    "optimizer.step": ("reduce_gradients", "weights.scale_gradients"),
}
_DUE_AFTER = {
    None: "weights.activate",
    "reduce_gradients": "optimizer.step",
    "weights.scale_gradients": "optimizer.step",
    "optimizer.step": "weights.write_back",
}


def misuse(problem: str) -> RuntimeError:
    return RuntimeError(f"{problem}. {_STEP}")


class CallOrder:
    """The calls that one `Weights` has seen."""

    def __init__(self) -> None:
        self.last: str | None = None
        self.updates = 0  # calls of `optimizer.step` in this process
        self.is_finite = True  # the last reduced gradient. Under fp16, a step whose gradient is not must be skipped

    @property
    def awaits_update(self) -> bool:
        return self.last in _MAY_FOLLOW["optimizer.step"]

    def note(self, call: str) -> None:
        if call in _MAY_FOLLOW and self.last not in _MAY_FOLLOW[call]:
            raise misuse(f"{call} was called where {_DUE_AFTER.get(self.last, 'reduce_gradients')} is due")
        self.last = call
        self.updates += call == "optimizer.step"


class MovedGradient(torch.Tensor):
    """A `.grad` that raises when it is used, as by `clip_grad_norm_(model.parameters())` or another backward pass."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, parameter: torch.Tensor) -> "MovedGradient":
        dtype = parameter.grad_dtype or parameter.dtype
        return torch.Tensor._make_wrapper_subclass(cls, parameter.shape, dtype=dtype, device=parameter.device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise misuse("The model's gradients are in weights.masters from reduce_gradients until weights.write_back")
