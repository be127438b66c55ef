"""Moves numbers and rows between processes. With one process, each function returns its input."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from .errors import RunError, UsageError

_T = TypeVar("_T")


def sum_over_ranks(*values: float) -> list[float]:
    if not dist.is_initialized():
        return list(values)
    totals = torch.tensor(values, dtype=torch.float64, device=PartialState().device)
    dist.all_reduce(totals)
    return totals.tolist()


def gather_rows(rows: torch.Tensor) -> torch.Tensor:
    """The rows of all processes, in rank order, with gradients. Processes may hold different numbers of rows."""
    return _GatherRows.apply(rows) if dist.is_initialized() else rows


def on_main(action: Callable[[], _T]) -> _T:
    """Run `action` in the first process. Every process waits for it, and gets its result or its complaint."""
    outcome: Any = None
    if PartialState().is_main_process:
        try:
            outcome = action()
        except (UsageError, RunError) as error:
            outcome = error
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, UsageError | RunError):
        raise outcome
    return outcome


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor) -> torch.Tensor:
        rank = dist.get_rank()
        own_count = [len(rows) if other == rank else 0 for other in range(dist.get_world_size())]
        counts = [int(count) for count in sum_over_ranks(*own_count)]
        ctx.own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        gathered = rows.new_zeros(sum(counts), *rows.shape[1:])
        gathered[ctx.own] = rows
        dist.all_reduce(gathered)
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[ctx.own]
