"""Finds out how a model behaves by running it on a few tokens. A probe that fails never ends a run."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from common.base.errors import is_out_of_memory

_aten = torch.ops.aten


def fallback_reason(check: Callable[[], str]) -> str:
    """What `check` has against a short cut, or nothing. Whatever an unusual model raises is a reason too."""
    try:
        return check()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        first_line = str(error).partition("\n")[0]
        return f"the model does not allow it ({type(error).__name__}: {first_line[:80]})"


def is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def sees_ahead(model: Any, row: torch.Tensor) -> bool:
    """Whether the logits in the first half of `row` are shown to depend on its second half."""
    half = row.shape[1] // 2
    with contextlib.suppress(Exception):
        rows = torch.cat([row, torch.cat([row[:, :half], row[:, half:] + 1], dim=1)])
        first, second = model(input_ids=rows, use_cache=False).logits[:, :half]
        # Rounding can differ between rows, as in a mixture's experts. A gradient has no such noise.
        return bool((first != second).any()) and _gradient_reaches_ahead(model, row, half)
    return False


def _gradient_reaches_ahead(model: Any, row: torch.Tensor, half: int) -> bool:
    leaves = []

    def start_graph(module: nn.Module, args: Any, embedded: torch.Tensor) -> torch.Tensor:
        leaves.append(embedded.detach().requires_grad_())
        return leaves[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(start_graph):
        logits = model(input_ids=row, use_cache=False).logits
        (gradient,) = torch.autograd.grad(logits[:, :half].float().amax(dim=-1).sum(), leaves[:1])
    by_token = gradient.float().reshape(row.shape[1], -1)
    return bool(by_token[half:].norm() > 1e-4 * by_token[:half].norm())


class PositionWatch(TorchDispatchMode):
    """Notices when a model numbers the `length` tokens of its input by itself, and computes with those numbers.

    The effect may begin after thousands of tokens, as with Llama 4's attention temperature, where no short probe
    sees it. Numbers that serve only as indices, as in a mixture's routing, do not count.
    """

    def __init__(self, length: int) -> None:
        super().__init__()
        self.counted = False
        self._length = length
        self._numbers: list[torch.Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor):
            return result
        numbers_tokens = op.overloadpacket is _aten.arange and len(result) == self._length
        passes_on = (
            op.is_view
            or torch.Tag.pointwise in op.tags
            or op.overloadpacket in (_aten._to_copy, _aten.floor_divide, _aten.repeat)
        )
        if numbers_tokens or (passes_on and any(arg is numbers for arg in args for numbers in self._numbers)):
            self.counted |= result.is_floating_point()
            self._numbers += [] if result.is_floating_point() else [result]
        return result
