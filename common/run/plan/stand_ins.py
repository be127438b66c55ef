"""Shortens a trace: of the blocks that would do the same, one runs, and its work counts for all.

A block can be left out only if nothing but its input outlives it: under a checkpoint where next to nothing trains, or
in an evaluation. Its stand-in holds that input and fetches the block's weights, so memory and copies stay as they are.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from common.freezing.storage import LazyWeight
from common.freezing.streaming import in_backward

from .fake_tensors import LiveBytes
from .workload import Workload

_NEXT_TO_NOTHING = 0.01  # of a block's parameters, such as its norms and its router


def use_stand_ins(model: nn.Module, work: Workload, active: set[str], memory: LiveBytes) -> set[str]:
    """For a pass that trains `active`, or without any, for an evaluation. Returns those that get no gradient now."""
    names = list(work.shapes)
    first_active = min(map(names.index, active), default=len(names))
    has_backward = {work.block_of[name] for name in names[first_active:]}
    excess = Counter[str]()  # of what trains in a block, over next to nothing
    for name, size in work.sizes.items():
        excess[work.block_of[name]] += size * (name in active) - int(size * _NEXT_TO_NOTHING)
    groups = defaultdict[Any, list[str]](list)
    for name in work.blocks:
        is_recomputed = getattr(model.get_submodule(name), "gradient_checkpointing", False)
        # The first and the last block meet other weights: the head arrives while the last one runs.
        runs = name in (work.blocks[0], work.blocks[-1]) or excess[name] > 0 or (active and not is_recomputed)
        groups[name if runs else (work.block_kinds[name], name in has_backward)].append(name)
    for first, *others in (map(model.get_submodule, group) for group in groups.values()):
        _wrap(first, functools.partial(_counted, memory, 1 + len(others)))
        for block in others:
            _wrap(block, functools.partial(_stand_in, memory, block))
    left_out = {name for group in groups.values() for name in group[1:]}
    return {name for name in active if work.block_of[name] in left_out}


def repeating(piecewise_losses: Callable, memory: LiveBytes) -> Callable:
    """The head's chunks are alike too. One that follows another of its size takes that one's losses and work."""
    last: Any = None

    def losses(loss_at: Callable, logits: torch.Tensor, start: int, with_gradient: bool) -> list[torch.Tensor]:
        nonlocal last
        if last and last[0] == (logits.shape, start, with_gradient):
            _, result, work = last
            memory.work.update(work)
        else:
            before = memory.work.copy()
            result = piecewise_losses(loss_at, logits, start, with_gradient)
            work = memory.work - before
        last = (logits.shape, start + len(logits), with_gradient), result, work
        return result

    return losses


def _wrap(block: Any, wrapper: Callable) -> None:
    """Inside the block's checkpoint, which transformers puts around its `forward` or within it, by version."""
    forward, checkpoint = block.forward, getattr(block, "_gradient_checkpointing_func", None)

    def outside_checkpoint(*args: Any, **options: Any) -> Any:
        if checkpoint and block.gradient_checkpointing and block.training:
            return forward(*args, **options)
        return wrapper(forward, *args, **options)

    block.forward = outside_checkpoint
    if checkpoint:
        block._gradient_checkpointing_func = lambda run, *args: checkpoint(functools.partial(wrapper, run), *args)


def _counted(memory: LiveBytes, times: int, forward: Callable, *args: Any, **options: Any) -> Any:
    memory.times = times
    output = forward(*args, **options)
    if times > 1 and not (args and isinstance(output, torch.Tensor) and output.shape == args[0].shape):
        raise TypeError("a block does more than change its hidden states")
    if not in_backward():  # there, the block's own backward pass is next
        memory.times = 1
    return output


def _stand_in(memory: LiveBytes, block: nn.Module, forward: Callable, hidden: Any, *_: Any, **__: Any) -> Any:
    memory.times = 0
    if lazy := [weight for weight in block.parameters() if isinstance(weight, LazyWeight)]:
        lazy[0].expand_fully()
    output = hidden.sin()  # which keeps its input for backward
    if not in_backward():
        memory.times = 1
    return output
