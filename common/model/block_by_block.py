"""Runs an evaluation's batches through one block before the next, so that each lazy weight is expanded once.

A batch goes through the model three times. First the blocks only note their arguments. Then each block runs on all
the batches. Last, the blocks are skipped and the model finishes from the final block's output. A skipped block
returns NaN, so a model that does more than hand one block's output to the next cannot get a wrong loss: it gets NaN
or an error, and is then run in the ordinary way. So is an evaluation that has no room for a whole block.
"""

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from common.data.batches import Batch
from common.freezing.layers import find_blocks, replace_parameter
from common.freezing.storage import LazyWeight

_LEAST_WAITING_BYTES = 1 << 24

Loss = Callable[[Batch], torch.Tensor]


@dataclass
class _Waiting:
    """A batch between two blocks."""

    batch: Batch
    hidden: Any = None  # on the host; None if the batch must run in the ordinary way
    device: Any = None
    calls: list[tuple[tuple, dict[str, Any]]] = field(default_factory=list)  # each block's other arguments


class _AllNoted(Exception):
    """Ends the first pass before the head."""


def waiting_bytes(block_bytes: int, on_device: bool) -> int:
    """What waiting batches may hold on the compute device, or on a host beside it. More go in several rounds."""
    return block_bytes // 4 if on_device else block_bytes * 4


def batch_losses(
    model: nn.Module, loss: Loss, batches: Iterable[Batch], autocast: Callable[[], Any]
) -> Iterator[tuple[Batch, float]]:
    """Each batch with its loss."""
    batches = iter(batches)
    if any(isinstance(weight, LazyWeight) for weight in model.parameters()):
        blocks = [model.get_submodule(name) for name in find_blocks(model)]
        while waiting := _take_round(blocks, loss, batches):
            losses = _run_round(blocks, loss, waiting, autocast)
            taken = [each.batch for each in waiting]
            del waiting
            if any(map(math.isnan, losses)):
                batches = itertools.chain(taken, batches)
                break
            yield from zip(taken, losses, strict=True)
    for batch in batches:
        yield batch, float(loss(batch))


def _take_round(blocks: list[nn.Module], loss: Loss, batches: Iterator[Batch]) -> list[_Waiting]:
    """As many batches as may wait at once, at the first block."""
    waiting, held = [], Counter[torch.device]()
    block_bytes = max(sum(weight.numel() * weight.itemsize for weight in block.parameters()) for block in blocks)
    for batch in batches:
        waiting.append(each := _note_calls(blocks, loss, batch))
        if each.hidden is None:
            break
        leaves = tree_leaves((batch.inputs, each.hidden, each.calls))
        for tensor in {leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}:
            held[tensor.device] += tensor.nbytes
        limits = {place: max(_LEAST_WAITING_BYTES, waiting_bytes(block_bytes, place == each.device)) for place in held}
        if any(held[place] > limits[place] for place in held):
            break
    return waiting


def _note_calls(blocks: list[nn.Module], loss: Loss, batch: Batch) -> _Waiting:
    waiting, handed_on = _Waiting(batch), []

    def note(index: int, hidden: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
        if index == 0:
            waiting.hidden, waiting.device = hidden.cpu(), hidden.device
            handed_on.append(torch.full_like(hidden, torch.nan))
        untouched = index == 0 or (hidden is handed_on[0] and hidden._version == 0)  # noqa: SLF001
        if index != len(waiting.calls) or not untouched:
            raise ValueError("the blocks do not simply follow each other")
        waiting.calls.append((args, options))
        if len(waiting.calls) == len(blocks):
            raise _AllNoted
        return handed_on[0]

    with contextlib.suppress(Exception), _replaced(blocks, note):
        try:
            loss(batch)
        except _AllNoted:
            return waiting
    return _Waiting(batch)


def _run_round(
    blocks: list[nn.Module], loss: Loss, waiting: list[_Waiting], autocast: Callable[[], Any]
) -> list[float]:
    """The batches' losses, or NaN if this order does not suit the model."""
    if all(each.hidden is not None for each in waiting):
        with contextlib.suppress(Exception):
            for block in blocks:
                with _expanded(block), autocast():
                    for each in waiting:
                        args, options = each.calls.pop(0)
                        each.hidden = block(each.hidden.to(each.device), *args, **options).cpu()
            return [_finish(blocks, loss, each) for each in waiting]
    return [math.nan]


def _finish(blocks: list[nn.Module], loss: Loss, waiting: _Waiting) -> float:
    poison = torch.full_like(waiting.hidden, torch.nan, device=waiting.device)
    outputs = [poison] * (len(blocks) - 1) + [waiting.hidden.to(waiting.device)]
    calls = itertools.count()

    def skip(index: int, *args: Any, **options: Any) -> torch.Tensor:
        return outputs[next(calls)]  # a model that goes through its blocks again runs off the end

    with _replaced(blocks, skip):
        return float(loss(waiting.batch))


@contextlib.contextmanager
def _replaced(blocks: list[nn.Module], forward: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Call `forward(index, ...)` in place of each block and its hooks."""
    with contextlib.ExitStack() as stack:
        for index, block in enumerate(blocks):
            stack.enter_context(patch.object(block, "_call_impl", functools.partial(forward, index)))
        yield


@contextlib.contextmanager
def _expanded(block: nn.Module) -> Iterator[None]:
    weights: Any = block.named_parameters(remove_duplicate=False)
    lazy = {name: weight for name, weight in weights if isinstance(weight, LazyWeight)}
    try:
        for name, weight in lazy.items():
            replace_parameter(block, [name], weight.expand_fully())
        yield
    finally:
        for name, weight in lazy.items():
            replace_parameter(block, [name], weight)
