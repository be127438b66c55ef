"""RMS norms and gated feed-forward parts that keep less for the backward pass, and make fewer temporaries.

A module is changed only if its own `forward`, run on a stand-in, gives the same result.
"""

import functools
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes


def use_lean_ops(block: nn.Module) -> None:
    for module in block.modules():
        kind: Any = type(module)
        if _is_rms_norm(kind) and getattr(module, "weight", None) is not None:
            module.forward = MethodType(_rms_norm, module)
        elif _is_gated(kind) and type(getattr(module, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation"):
            module.forward = MethodType(_gated, module)


def _rms_norm(self: Any, hidden: torch.Tensor) -> torch.Tensor:
    return _RmsNorm.apply(hidden, self.weight, self.variance_epsilon)


def _gated(self: Any, hidden: torch.Tensor) -> torch.Tensor:
    return self.down_proj(_SiluGate.apply(self.gate_proj(hidden), self.up_proj(hidden)))


@functools.cache
def _is_rms_norm(kind: type) -> bool:
    return "RMSNorm" in kind.__name__ and _same(kind, _rms_norm, lambda x: {"weight": x[0], "variance_epsilon": 50.0})


@functools.cache
def _is_gated(kind: type) -> bool:
    parts = {"gate_proj": lambda x: x + 1, "up_proj": lambda x: x - 2, "down_proj": lambda x: x * 3 + 1}
    return "MLP" in kind.__name__ and _same(kind, _gated, lambda x: {**parts, "act_fn": nn.functional.silu})


def _same(kind: Any, lean: Callable, attributes: Callable[[torch.Tensor], dict[str, Any]]) -> bool:
    if kind.forward.__code__.co_argcount != 2:
        return False
    with _disable_current_modes():  # --dry_run gets here with fake tensors
        probe = torch.linspace(-40, 50, 24, device="cpu").view(3, 8)
        stand_in = SimpleNamespace(**attributes(probe))
        try:
            return torch.allclose(kind.forward(stand_in, probe), lean(stand_in, probe), rtol=1e-5)
        except (AttributeError, TypeError):  # it uses something more
            return False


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
