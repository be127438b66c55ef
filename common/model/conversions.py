"""Keeps the tensors that transformers builds as it loads or saves out of RAM, for a model that is on the disk."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from common.freezing.host import HostAllocator
from common.freezing.storage import PIECE


def taking_conversions(host: HostAllocator) -> contextlib.AbstractContextManager:
    """For transformers' loading and saving, which fuse and split all of a mixture's experts in private memory."""
    return _MoveConversions(host.copy) if host.on_disk else contextlib.nullcontext()


class _MoveConversions(TorchFunctionMode):
    """Passes each large tensor that is joined or rearranged through `move`, as soon as it is built."""

    def __init__(self, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._move = move

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_built = function in (torch.cat, torch.stack) or (
            function is torch.Tensor.contiguous and result is not args[0]
        )
        return self._move(result) if is_built and result.is_cpu and result.numel() >= PIECE else result
