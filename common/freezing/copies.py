"""Copies between RAM and the device that neither the device nor the calling thread has to wait for."""

import collections
import contextlib
import itertools
import math
import mmap
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from common.base.devices import GPU_TYPES

_WITHOUT_STREAMS = ("mps",)  # where the calling thread copies. Its memory is RAM, so that is quick
_STAGING_BYTES = (1 << 24, 1 << 20)  # of each of two buffers. Powers of two, since pinned memory rounds up to them
_PIECES, _SMALLEST_PIECE = 8, 1 << 19  # of a copy, of which one piece is staged while another is on the bus; in bytes


def streams_of(device: torch.device) -> Any:
    """`torch.cuda` or its like. None where the CPU computes, and nothing needs to be copied."""
    return torch.get_device_module(device) if device.type in GPU_TYPES else None


@dataclass
class Transfer:
    """Keeps the device's side of a copy allocated until the copy is complete."""

    tensor: torch.Tensor
    done: Future | None = None

    def result(self) -> torch.Tensor:
        if self.done:
            self.done.result()
        return self.tensor


class Copier:
    """Runs copies in the order of their requests, on a thread and a stream of its own, through two pinned buffers.

    A copy starts once the device has finished the work that was queued before the request. That work may still be
    writing the source of a download, or using the memory that an upload was given.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._streams = device, streams_of(device)
        self.enabled = self._streams is not None
        self._thread, self._reader = ThreadPoolExecutor(1, "copier"), ThreadPoolExecutor(1, "reader")
        self._downloads = collections.deque[Transfer]()
        self._stream: Any = None
        self._staging: list[torch.Tensor] = []

    def upload(self, source: torch.Tensor) -> Transfer:
        """`source` on the device. It must not change until the transfer's `result` has returned."""
        if not (self.enabled and source.is_cpu):
            return Transfer(source.to(self.device))
        target = torch.empty(source.shape, dtype=source.dtype, device=self.device)
        return Transfer(target, self._start(target, source.contiguous(), "up"))

    def prefetched(self, sources: Iterable[torch.Tensor], limit: float = math.inf) -> Iterator[torch.Tensor]:
        """Each of `sources` on the device. Those of at most `limit` bytes travel while the one before is in use."""
        transfers = collections.deque[Transfer]()
        for source in sources:
            if transfers and source.nbytes > limit:
                yield transfers.popleft().result()
            transfers.append(self.upload(source))
            if len(transfers) > 1:
                yield transfers.popleft().result()
        if transfers:
            yield transfers.popleft().result()

    def read_ahead(self, sources: list[torch.Tensor]) -> None:
        """Have the system read these mapped files, by touching each page. Its own advice calls stop after a few MB."""
        for source in sources:
            self._reader.submit(source.detach().view(-1).view(torch.uint8)[:: mmap.PAGESIZE].numpy().max)

    def download(self, source: torch.Tensor, target: torch.Tensor, add: bool = False) -> None:
        """Copy or add `source` to `target` in RAM. Neither may be used before `wait`, except by this copier."""
        source = source.detach().contiguous()
        self._downloads.append(Transfer(source, self._start(target, source, "add" if add else "down")))

    def wait(self, keep_bytes: int = 0) -> None:
        """Finish the oldest downloads and free their sources, until the rest hold `keep_bytes` or less."""
        while sum(transfer.tensor.nbytes for transfer in self._downloads) > keep_bytes:
            self._downloads.popleft().result()

    def _start(self, target: torch.Tensor, source: torch.Tensor, kind: str) -> Future | None:
        if self.device.type in _WITHOUT_STREAMS:
            with torch.inference_mode():
                target.add_(source.cpu()) if kind == "add" else target.copy_(source)
            return None
        if not self._staging:
            self._stream, self._staging = self._streams.Stream(self.device), _staging_buffers(self.device)
        queued = self._streams.Event()
        queued.record(self._streams.current_stream(self.device))
        tensors = [target.detach(), source.detach()]
        # The list is emptied, so that the thread has let go of the tensors by the time it reports.
        return self._thread.submit(lambda: self._copy(tensors.pop(0), tensors.pop(0), kind, queued))

    @torch.inference_mode()  # the caller's mode does not reach this thread, and this one may write to any tensor
    def _copy(self, target: torch.Tensor, source: torch.Tensor, kind: str, queued: Any) -> None:
        """The CPU fills or empties one buffer while the other is on the bus."""
        buffers = [buffer.view(source.dtype) for buffer in self._staging]
        size = min(len(buffers[0]), max(math.ceil(source.numel() / _PIECES), _SMALLEST_PIECE // source.itemsize))
        pieces = (tensor.view(-1).split(size) for tensor in (target, source))
        sleeping = {"blocking": True} if self.device.type == "cuda" else {}  # or a wait would keep a core spinning
        on_bus = collections.deque[tuple[Any, torch.Tensor, torch.Tensor]]()

        def finish(arrived: Any, target_piece: torch.Tensor, staged: torch.Tensor) -> None:
            arrived.synchronize()
            if kind != "up":
                (target_piece.add_ if kind == "add" else target_piece.copy_)(staged)

        self._streams.set_device(self.device)  # a new thread is on GPU 0, where each rank would open a context
        self._stream.wait_event(queued)
        for target_piece, source_piece, buffer in zip(*pieces, itertools.cycle(buffers)):
            if len(on_bus) == len(buffers):
                finish(*on_bus.popleft())
            staged, arrived = buffer[: len(source_piece)], self._streams.Event(**sleeping)
            to, origin = (target_piece, staged.copy_(source_piece)) if kind == "up" else (staged, source_piece)
            with self._streams.stream(self._stream):
                to.copy_(origin, non_blocking=True)
            arrived.record(self._stream)
            on_bus.append((arrived, target_piece, staged))
        while on_bus:
            finish(*on_bus.popleft())


def _staging_buffers(device: torch.device) -> list[torch.Tensor]:
    """Some systems, such as WSL2, pin little memory. Without any, copies are slower but still off the main thread."""
    for size in _STAGING_BYTES:
        with contextlib.suppress(RuntimeError):
            return list(torch.empty(2, size, dtype=torch.uint8, pin_memory=device.type != "cpu"))
    return list(torch.empty(2, _STAGING_BYTES[0], dtype=torch.uint8))
