"""RMS norms and gated feed-forward parts that keep fewer activations for backward. docs/methods.md has the savings.

A module is changed only if its own code, run on a probe, gives the same result.
"""

import functools
from collections import Counter
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from common.base.console import Detail

_FUSED_NORM_DEVICES = ("cuda",)  # on a CPU, torch's norm keeps two to four times as much for backward as ours


def use_lean_ops(block: nn.Module) -> None:
    for module in block.modules():
        kind, forward = type(module).__name__, type(module).forward
        activation = type(getattr(module, "act_fn", None)).__name__
        if "RMSNorm" in kind and getattr(module, "weight", None) is not None and _passes(_is_rms_norm, forward):
            module.forward = MethodType(_rms_norm, module)
        elif "MLP" in kind and activation in ("SiLU", "SiLUActivation") and _passes(_is_gated, forward):
            module.forward = MethodType(_gated, module)


def describe_lean_ops(model: nn.Module, device: torch.device) -> list[str]:
    """A start-up line on the code that the blocks will really run."""
    names = {
        _rms_norm: "RMS norms in torch's fused kernel" if device.type in _FUSED_NORM_DEVICES else "lean RMS norms",
        _gated: "lean SiLU gates",
    }
    counts = Counter(getattr(module.forward, "__func__", None) for module in model.modules())
    changed = [f"{counts[function]} {name}" for function, name in names.items() if counts[function]]
    ours = f"{', '.join(changed)}; otherwise " if changed else ""
    return [Detail(f"Blocks: {ours}the model's own code")]


def _rms_norm(self: Any, hidden: torch.Tensor) -> torch.Tensor:
    if hidden.device.type not in _FUSED_NORM_DEVICES or hidden.dtype != self.weight.dtype:
        return _RmsNorm.apply(hidden, self.weight, self.variance_epsilon)
    with torch.autocast(hidden.device.type, enabled=False):  # or it would keep an fp32 copy of its input
        return nn.functional.rms_norm(hidden, self.weight.shape, self.weight, self.variance_epsilon)


def _gated(self: Any, hidden: torch.Tensor) -> torch.Tensor:
    return self.down_proj(_SiluGate.apply(self.gate_proj(hidden), self.up_proj(hidden)))


@functools.cache
def _passes(check: Callable[[Callable], bool], forward: Callable) -> bool:
    """Remembered by function, not by class, since a fork or a library may replace a class's `forward`."""
    with _disable_current_modes():  # --dry_run gets here with fake tensors
        try:
            return check(forward)
        except Exception:  # whatever it raises, it does something more
            return False


def _is_rms_norm(forward: Callable) -> bool:
    weight = torch.arange(-40.0, 0, 5, device="cpu")
    return _same(forward, _rms_norm, _StandIn(weight=weight, variance_epsilon=50.0))


def _is_gated(forward: Callable) -> bool:
    parts = {"gate_proj": lambda x: x + 1, "up_proj": lambda x: x - 2, "down_proj": lambda x: x * 3 + 1}
    return _same(forward, _gated, _StandIn(**parts, act_fn=nn.functional.silu))


def _same(forward: Callable, lean: Callable, stand_in: Any) -> bool:
    probe = torch.linspace(-40, 50, 24, device="cpu").view(3, 8)
    takes_one_input = forward.__code__.co_argcount == 2
    return takes_one_input and torch.allclose(forward(stand_in, probe), lean(stand_in, probe), rtol=1e-5)


class _StandIn(SimpleNamespace):
    """A module with only the given attributes. Even a `getattr` with a default cannot ask for another."""

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)


class _RmsNorm(torch.autograd.Function):
    """Keeps its input as it is, where autograd would keep an fp32 copy and the normalised values."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).to(torch.result_type(hidden, weight)).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        hidden, weight, scale = ctx.saved_tensors
        product = (hidden * scale).mul_(gradient)
        weight_gradient = product.flatten(0, -2).sum(dim=0) if ctx.needs_input_grad[1] else None
        along = product.mul_(weight).mean(dim=-1, keepdim=True).mul_(scale)
        hidden_gradient = torch.mul(gradient, weight.float(), out=product).addcmul_(hidden, along, value=-1).mul_(scale)
        return hidden_gradient, weight_gradient, None


class _SiluGate(torch.autograd.Function):
    """silu(gate) * up. Keeps two tensors where autograd would keep three."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:  # type: ignore[override]
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient * up, gate), nn.functional.silu(gate).mul_(gradient)
