"""All that `Weights` does to real memory and real values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from common.base.devices import flush_allocator
from common.base.distributed import sum_over_ranks

from .copies import Copier
from .host import HostAllocator
from .storage import QuantisedWeight, require_finite


@dataclass
class Backend:
    """The planner passes its own, in order to run `Weights` on tensors that have shapes but no values."""

    allocator: Callable[[str | None, str], HostAllocator] = HostAllocator
    copier: Callable[[torch.device], Copier] = Copier
    quantise: Callable[..., Any] = QuantisedWeight
    flush: Callable[[torch.device], None] = flush_allocator
    require_finite: Callable[[str, torch.Tensor], None] = require_finite
    sum_over_ranks: Callable[..., list[float]] = sum_over_ranks
