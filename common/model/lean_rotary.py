"""Rotary position embedding with one new tensor for the queries and one for the keys, in place of five each.

An attention module is changed only if the function that it calls, run on a probe, gives the same result.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

_NAME = "apply_rotary_pos_emb"


def use_lean_rotary(module: nn.Module) -> None:
    forward = inspect.unwrap(type(module).forward)
    if not inspect.isfunction(forward) or _NAME not in forward.__code__.co_names or "forward" in vars(module):
        return
    if _NAME in forward.__globals__ and _turns_halves(forward.__globals__[_NAME]):
        module.forward = MethodType(_forward, module)


def _forward(module: nn.Module, /, *args: Any, **options: Any) -> Any:
    """The function is a global of the model's file. Swap it for this call alone, so other models are untouched."""
    names = inspect.unwrap(type(module).forward).__globals__
    own = names[_NAME]
    names[_NAME] = functools.partial(_rotate_both, own)
    try:
        return type(module).forward(module, *args, **options)
    finally:
        names[_NAME] = own


def _rotate_both(own: Callable, *args: Any, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Calls of any other form than the probe's, such as a rotation of part of each head, go to the model's own."""
    if len(args) == 4 and not options:
        query, key, cos, sin = args
        usual = query.ndim == key.ndim == 4 and cos.ndim == 3 and query.shape[2:] == key.shape[2:] == cos.shape[1:]
        if usual and not (cos.requires_grad or sin.requires_grad):
            return _Rotation.apply(query, cos[:, None], sin[:, None]), _Rotation.apply(key, cos[:, None], sin[:, None])
    return own(*args, **options)


@functools.cache
def _turns_halves(own: Callable) -> bool:
    with _disable_current_modes():  # --dry_run gets here with fake tensors
        query, key, tables = torch.linspace(-40, 50, 480, device="cpu").sin().view(3, 2, 2, 5, 8)
        # In bf16 beside fp32 tables, as under autocast: some models round the result, and some do not.
        probes = [(query, key, *tables), (query.bfloat16(), key.bfloat16(), *tables)]
        try:
            for probe in probes:
                torch.testing.assert_close(_rotate_both(own, *probe), own(*probe))
        except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False
    return True


class _Rotation(torch.autograd.Function):
    """states * cos + rotate_half(states) * sin, without building the rotated copy."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, dim=-1)
        return _cross_halves(states, cos, first, second, sign=-1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:  # type: ignore[override]
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, dim=-1)
        return _cross_halves(gradient, cos, second, first, sign=1), None, None


def _cross_halves(
    states: torch.Tensor, cos: torch.Tensor, into_first: torch.Tensor, into_second: torch.Tensor, sign: int
) -> torch.Tensor:
    result, half = states * cos, states.shape[-1] // 2
    result[..., :half].addcmul_(states[..., half:], into_first, value=sign)
    result[..., half:].addcmul_(states[..., :half], into_second, value=-sign)
    return result
