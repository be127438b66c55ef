"""Shortens a trace: a loop over a row's tokens runs once for each shape, and later calls only take what it took.

Without a fused kernel, linear attention is such a loop, of thousands of operations in every block.
"""

import functools
import itertools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from common.freezing.streaming import in_backward
from common.model import attention

from .fake_tensors import LiveBytes, map_tensors, on_meta

# Functions of tensors alone: those of transformers' models, and ours for a sliding window.
_LOOPS = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention", "mamba_selective_scan", "_attend_in_window")


class _Pass(NamedTuple):
    peak: int  # bytes, beyond those that were held as it began
    work: Counter[tuple[bool, str]]


class _Cost(NamedTuple):
    result: Any  # with its tensors on the meta device
    forward: _Pass
    backward: _Pass | None
    saves_input: list[bool]
    saved_bytes: int  # for backward, beside the inputs
    held_bytes: int  # by its closures, which a checkpoint does not free


def measured_loops(model: nn.Module, memory: LiveBytes, known: dict[Any, Any]) -> list[Any]:
    """The patches for `model`'s code. `known` keeps the costs for later traces."""
    files = {attention, *(sys.modules[type(module).__module__] for module in model.modules())}
    return [
        patch.object(file, name, functools.partial(_call, getattr(file, name), memory, known))
        for file in files
        for name in _LOOPS
        if hasattr(file, name)
    ]


def _call(loop: Callable, memory: LiveBytes, known: dict[Any, Any], *args: Any, **options: Any) -> Any:
    values = [*args, *options.values()]
    inputs = [value for value in values if isinstance(value, FakeTensor)]

    def run(tensors: list[torch.Tensor]) -> Any:
        rest = iter(tensors)
        own = [next(rest) if isinstance(value, FakeTensor) else value for value in values]
        return loop(*own[: len(args)], **dict(zip(options, own[len(args) :], strict=True)))

    shapes = [(one.shape, one.dtype, one.requires_grad and torch.is_grad_enabled()) for one in inputs]
    key = loop, *shapes, *(value for value in values if isinstance(value, int))
    if key not in known:
        with memory.aside():
            known[key] = _measure(run, inputs, memory)
    outputs = iter(_Replayed.apply(memory, known[key], *inputs))
    return map_tensors(lambda _: next(outputs), known[key].result)


def _measure(run: Callable, inputs: list[FakeTensor], memory: LiveBytes) -> _Cost:
    leaves, saved = [one.detach().requires_grad_(one.requires_grad) for one in inputs], dict[int, int]()

    def save(tensor: torch.Tensor) -> torch.Tensor:
        saved[id(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def measured(action: Callable[[], Any]) -> tuple[Any, _Pass]:
        start, memory.peak, memory.work = memory.held(), Counter(), Counter()
        return action(), _Pass(memory.peak.total() - start, memory.work.copy())

    start, backward = memory.held(), None
    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):  # in place of a checkpoint's
        result, forward = measured(lambda: run(leaves))
    left = max(0, memory.held() - start - sum(one.nbytes for one in _tensors(result)))
    saves_input = [id(one.untyped_storage()) in saved for one in inputs]
    of_inputs = {id(one.untyped_storage()) for one in inputs}
    saved_bytes = min(left, sum(size for storage, size in saved.items() if storage not in of_inputs))
    if ends := [one for one in _tensors(result) if one.requires_grad]:
        gradients, starts = list(map(torch.empty_like, ends)), [one for one in leaves if one.requires_grad]
        with torch.autocast("cpu", enabled=False):
            _, backward = measured(lambda: torch.autograd.grad(ends, starts, gradients, allow_unused=True))
    return _Cost(map_tensors(on_meta, result), forward, backward, saves_input, saved_bytes, left - saved_bytes)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, memory: LiveBytes, cost: _Cost, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.memory, ctx.cost, ctx.inputs = memory, cost, [(one.shape, one.dtype) for one in inputs]
        _spend(memory, cost.forward)
        ctx.held, saved = (
            memory.fake(size, torch.uint8, "activations") for size in (cost.held_bytes, cost.saved_bytes)
        )
        ctx.save_for_backward(saved, *itertools.compress(inputs, cost.saves_input))
        return tuple(memory.fake(one.shape, one.dtype, "activations") for one in _tensors(cost.result))

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        saved = ctx.saved_tensors  # under a checkpoint, this runs the block again
        _spend(ctx.memory, ctx.cost.backward)
        del saved, ctx.held
        return None, None, *(ctx.memory.fake(*layout, "activations") for layout in ctx.inputs)


def _spend(memory: LiveBytes, one: _Pass) -> None:
    memory.fake(max(0, one.peak), torch.uint8, "activations")
    for (_, kind), count in one.work.items():
        memory.work[in_backward(), kind] += memory.times * count


def _tensors(result: Any) -> list[torch.Tensor]:
    return [one for one in (result if isinstance(result, list | tuple) else [result]) if isinstance(one, torch.Tensor)]
