"""The spectral update: Adafactor, with the largest singular directions of each matrix's update shrunk.

A few directions, mostly those of a layer's mean input, take up most of Adafactor's update. They bound the rate, and
the others learn slowly. Muon (Jordan et al., 2024) gives all directions the same size. This does so only for the
largest, which a random sketch finds, and it has no momentum, so it needs no state beyond Adafactor's.
"""

import functools
import zlib
from collections.abc import Callable

import torch

from common.base.devices import upload

DIRECTIONS = 128
CEILING = 0.5  # the most that a squared singular value keeps, as a multiple of their mean
ROW_FLOOR = 0.1  # added to each token's second moment, as a share of their mean
LARGEST_ROW_STEP = 3  # in multiples of the rate
_THINNEST = 8  # a thinner tensor, such as a convolution's kernel, is no linear map worth flattening


def floored_rows(averaged: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
    """The rows' second moments for embeddings and the head, which are not flattened. All are relative to their mean."""
    # Without the floor, a token that the data never uses is pushed down as fast as any other moves, until the
    # model has forgotten it. Without the maximum, a rare token's steps grow with the length of the run.
    return torch.maximum(averaged, present / LARGEST_ROW_STEP**2) + ROW_FLOOR


def flatten_spectrum(
    update: torch.Tensor, rows: int, seed: str, summed: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    """Shrink the leading singular values of `update` in place, and scale it to an RMS of 1.

    `update` may be some of a matrix's `rows`, and `summed` then adds a tensor up over all such shards.
    """
    columns = update.shape[1]
    rank = min(rows, columns)
    if rank < _THINNEST:
        return
    # Drawn on the host, so that every device and rank finds the same directions.
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    sketch = upload(torch.randn(columns, min(DIRECTIONS, rank), generator=generator), update.device)
    _make_room_for_solver(update.device)
    basis = torch.linalg.qr(summed(update.T @ (update @ sketch))).Q
    projected = update @ basis
    squares, directions = torch.linalg.eigh(summed(projected.T @ projected))

    tiny = torch.finfo(update.dtype).tiny  # an expert that no token reached has an update of zeros
    ceiling = CEILING * summed(_squared_norm(update)) / rank + tiny
    shrink = (1 + squares.clamp(min=0) / ceiling).rsqrt()
    update.addmm_(projected @ (directions * (shrink - 1)), (basis @ directions).T)
    update.mul_((summed(_squared_norm(update)) / (rows * columns) + tiny).rsqrt())


@functools.cache
def _make_room_for_solver(device: torch.device) -> None:
    """cuSOLVER's first call takes memory from outside torch's cache, which may fill the card after a backward pass."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _squared_norm(matrix: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(matrix, dim=-1).square().sum()
