"""CPU tensors in RAM, or in working files whose pages the system takes back when it needs them."""

import contextlib
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from common.base.devices import prefer_huge_pages


class HostAllocator:
    """Makes tensors in `place`: `disk` for files in `folder`, and otherwise RAM.

    A working file vanishes with its tensor, even if the process is killed. Where there is a `place`, a machine's
    ranks can share a tensor. All must then ask for it, and only one of them `writes` to it.
    """

    def __init__(self, place: str | None, folder: str) -> None:
        self.on_disk, self._folder, self._state = place == "disk", folder, PartialState()
        self.shares = place is not None and self._state.num_processes > 1
        self.writes = self._state.is_local_main_process or not self.shares
        self._free: list[np.ndarray] = []  # see `reused`

    def empty(self, shape: Sequence[int], dtype: torch.dtype, shared: bool = False) -> torch.Tensor:
        elements = torch.Size(shape).numel()
        if shared and elements and not (self.shares or self.on_disk):
            # Shared with the data loader's workers. Each would otherwise keep the pages as they were when it forked.
            return torch.frombuffer(mmap.mmap(-1, elements * dtype.itemsize), dtype=dtype).view(shape)
        shared = shared and self.shares
        if not (self.on_disk or shared) or not elements:
            return torch.empty(shape, dtype=dtype)
        with contextlib.ExitStack() as held:
            path = self._new_file(elements * dtype.itemsize, held) if self.writes or not shared else ""
            if shared:
                path = gather_object([path])[self._state.process_index - self._state.local_process_index]
            tensor = _mapped(path, elements, dtype)
            if self.on_disk:  # each time the system saves a page to the disk, the next write to it faults
                prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
            if shared:
                self.barrier()  # until all have opened the file
        return tensor.view(shape)

    def reused(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """As `empty`, but in the memory of an earlier one that nothing refers to any more, which saves page faults."""
        size = torch.Size(shape).numel() * dtype.itemsize
        for index, buffer in enumerate(self._free):
            if size <= len(buffer) <= 1.25 * size:
                del self._free[index]
                break
        else:
            released = 0
            while self._free and released < size:  # so that the pool stays near the most that was ever in use
                released += len(self._free.pop())
            buffer = self.empty([size], torch.uint8).numpy()
        lent = buffer[:size]  # torch holds this array for as long as the tensor or any view of it lives
        weakref.finalize(lent, self._free.append, buffer)
        return torch.from_numpy(lent).view(dtype).view(shape)

    def zeros(self, shape: Sequence[int]) -> torch.Tensor:
        tensor = self.empty(shape, torch.float32)
        return tensor if self.on_disk else tensor.zero_()  # a new file reads as zeros

    def copy(self, tensor: torch.Tensor, dtype: torch.dtype | None = None, shared: bool = False) -> torch.Tensor:
        copy = self.empty(tensor.shape, dtype or tensor.dtype, shared)
        if self.writes or not shared:
            copy.copy_(tensor)
        if shared:
            self.barrier()
        return copy

    def barrier(self) -> None:
        """Call before and after a write to a shared tensor, so that no rank reads it meanwhile."""
        if self.shares:
            self._state.wait_for_everyone()

    def _new_file(self, size: int, held: contextlib.ExitStack) -> str:
        """Mapping a file gives it its size. Linux can do without a name, and for memory, without the disk."""
        if sys.platform != "linux":
            return held.enter_context(tempfile.NamedTemporaryFile(prefix=".working-", dir=self._folder)).name
        if self.on_disk:
            number = held.enter_context(tempfile.TemporaryFile(dir=self._folder)).fileno()  # noqa: SIM115
            os.posix_fallocate(number, 0, size)  # a full disk is an error here, and a crash later
        else:
            number = os.memfd_create("weights")
            held.callback(os.close, number)
        return f"/proc/{os.getpid()}/fd/{number}"


def _mapped(path: str, elements: int, dtype: torch.dtype) -> torch.Tensor:
    """Python's `mmap` would use up a POSIX descriptor for each tensor, and torch opens no temporary file on Windows."""
    if sys.platform != "win32":
        return torch.from_file(path, shared=True, size=elements, dtype=dtype)
    with open(os.open(path, os.O_RDWR | os.O_TEMPORARY), "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), elements * dtype.itemsize), dtype=dtype)
