"""Gradient accumulation in fp32, whatever a weight's dtype."""

import math

import torch

from .copies import Copier
from .host import HostAllocator
from .storage import PIECE

_MOST_SLICES = 4  # each costs the head another product


class GradientSum:
    """One parameter's gradient over the micro-batches of a step. It stays sparse for as long as its terms are."""

    slices = 1  # in how many slices of rows the head should build a term

    def __init__(
        self,
        shape: torch.Size,
        device: torch.device,
        host: HostAllocator | None = None,
        rows: torch.Tensor | None = None,
    ) -> None:
        """On a CPU, `host` gives the sum its memory. With `rows`, the sum and its terms hold only those."""
        self._shape, self._device, self._host, self.rows = shape, device, host, rows
        self._clear()

    def _clear(self) -> None:
        self.dense: torch.Tensor | None = None
        self._sparse: torch.Tensor | None = None
        self.norms: list[torch.Tensor] | None = None  # of the sum's slices, if they were taken on the way
        self.reached = False  # by this rank's rows. FSDP hands over zeros for the others

    def wanted_rows(self, gradient: torch.Tensor) -> torch.Tensor:
        """A whole parameter's gradient as a term."""
        if self.rows is None:
            return gradient
        if not gradient.is_sparse:
            return gradient[self.rows]
        gradient, count = gradient.float().coalesce(), len(self.rows)
        places = self.rows.new_full((len(gradient),), count)  # all other rows go to a spare one
        places[self.rows] = torch.arange(count, device=places.device)
        return self._zeros(count + 1).index_add_(0, places[gradient.indices()[0]], gradient.values())[:count]

    def buffer(self, rows: int) -> torch.Tensor:
        """A tensor to which the device can add a term in place. Pass it to `add_buffer` afterwards."""
        if self.dense is not None:
            return self.dense
        return self._host.zeros(self._shape) if self._host else self._zeros(rows)

    def add_buffer(self, buffer: torch.Tensor, start: int) -> None:
        if self.dense is None:
            self.dense = buffer
        elif buffer is not self.dense:
            self.add(buffer)

    def add(self, term: torch.Tensor) -> None:
        """Takes over `term`, without a copy if it is in fp32 and where the sum belongs."""
        if term.is_sparse:
            self._add_sparse(term.float().coalesce())
        elif self.dense is None:
            self.dense = self._host.copy(term, torch.float32) if self._host else term.float().contiguous()
        elif term.device.type != "cpu" or term.dtype == torch.float32:
            self.dense.add_(term)
        else:  # a CPU would convert the whole term first
            for part, piece in zip(self.dense.view(-1).split(PIECE), term.reshape(-1).split(PIECE), strict=True):
                part.add_(piece)

    def take(self, dense: bool) -> torch.Tensor | None:
        """The sum, after which the next step's begins."""
        total = self.so_far(dense)
        self._clear()
        return total

    def so_far(self, dense: bool = False) -> torch.Tensor | None:
        """The sum until now, to read or to change in place. With `dense` it is a dense tensor, if need be of zeros."""
        if dense and self.dense is None:
            self.dense = self._host.zeros(self._shape) if self._host else self._zeros()
        if self.dense is not None and self._sparse is not None:
            self.dense.add_(self._sparse)
            self._sparse = None
        self.norms = None
        return self._sparse if self.dense is None else self.dense

    def _add_sparse(self, term: torch.Tensor) -> None:
        if self.dense is not None:
            self.dense.add_(term)
        else:
            self._sparse = term if self._sparse is None else self._sparse.add_(term).coalesce()

    def _zeros(self, rows: int | None = None) -> torch.Tensor:
        shape = self._shape if rows is None else (rows, *self._shape[1:])
        return torch.zeros(shape, dtype=torch.float32, device=self._device)


class OffloadedGradientSum(GradientSum):
    """A sum in RAM or on the disk, whose terms are downloaded while the device goes on."""

    _host: HostAllocator

    def __init__(
        self, shape: torch.Size, host: HostAllocator, downloads: Copier, block_size: int, keep_bytes: int
    ) -> None:
        """A slice is no larger than a block. Downloads in flight hold at most `keep_bytes` of the device."""
        super().__init__(shape, downloads.device, host)
        self.slices = min(_MOST_SLICES, math.ceil(shape.numel() / max(1, block_size)))
        self._downloads, self._keep_bytes = downloads, keep_bytes

    def _clear(self) -> None:
        super()._clear()
        self.norms, self._rows_written = [], 0

    def buffer(self, rows: int) -> torch.Tensor:
        self._downloads.wait()  # for the slice before, to have its memory
        return self._zeros(rows)

    def add_buffer(self, buffer: torch.Tensor, start: int) -> None:
        if self.dense is None:
            self.dense = self._host.reused(self._shape, torch.float32)
        is_first = start >= self._rows_written
        if is_first and self.norms is not None:
            self.norms.append(torch.linalg.vector_norm(buffer, dtype=torch.float32))
        else:
            self.norms = None
        self._rows_written = max(self._rows_written, start + len(buffer))
        self._downloads.download(buffer, self.dense[start : start + len(buffer)], add=not is_first)
        self._downloads.wait(self._keep_bytes)

    def add(self, term: torch.Tensor) -> None:
        if not term.is_sparse:
            return self.add_buffer(term, 0)
        term = term.float().coalesce()
        values, rows, self.norms = torch.empty(term.values().shape), term.indices().cpu(), None
        self._downloads.download(term.values(), values)
        self._downloads.wait()
        self._add_sparse(torch.sparse_coo_tensor(rows, values, term.shape, is_coalesced=True, check_invariants=False))

    def so_far(self, dense: bool = False) -> torch.Tensor | None:
        self._downloads.wait()
        return super().so_far(dense)
