"""The spectral update: Adafactor, with the largest singular directions of each matrix's update shrunk.

A few directions, mostly those of a layer's mean input, take up most of Adafactor's update. They bound the rate, and
the others learn slowly. Muon (Jordan et al., 2024) gives all directions the same size. This does so only for the
largest, which a random sketch finds, and it has no momentum, so it needs no state beyond Adafactor's.
"""

import functools
import zlib
from collections.abc import Callable, Sequence

import torch

from common.base.devices import upload

DIRECTIONS = 128
CEILING = 0.5  # the most that a squared singular value keeps, as a multiple of their mean
ROW_FLOOR = 0.1  # added to each token's second moment, as a share of their mean
LARGEST_ROW_STEP = 3  # in multiples of the rate
_THINNEST = 8  # a thinner tensor, such as a convolution's kernel, is no linear map worth flattening
MATRICES_AT_ONCE = 32  # of a stack of experts. Each batch waits once for the device
_JITTER = 1e-12
_Sum = Callable[[torch.Tensor], torch.Tensor]


def floored_rows(averaged: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
    """The rows' second moments for embeddings and the head, which are not flattened. All are relative to their mean."""
    # Without the floor, a token that the data never uses is pushed down as fast as any other moves, until the
    # model has forgotten it. Without the maximum, a rare token's steps grow with the length of the run.
    return torch.maximum(averaged, present / LARGEST_ROW_STEP**2) + ROW_FLOOR


def flatten_spectrum(update: torch.Tensor, rows: int, seed: str, summed: _Sum) -> None:
    """Shrink the leading singular values of a matrix, or of each in a stack, in place, and scale it to an RMS of 1.

    `update` may be some of a matrix's `rows`, and `summed` then adds a tensor up over all such shards.
    """
    columns = update.shape[-1]
    if min(rows, columns) < _THINNEST:
        return
    # Drawn on the CPU, so that every device and rank finds the same directions.
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    sketch = upload(torch.randn(columns, min(DIRECTIONS, rows, columns), generator=generator), update.device)
    _make_room_for_solver(update.device)
    for matrices in update.split(MATRICES_AT_ONCE) if update.ndim == 3 else [update[None]]:
        _flatten(matrices, rows, sketch, summed)


def _flatten(matrices: torch.Tensor, rows: int, sketch: torch.Tensor, summed: _Sum) -> None:
    columns = matrices.shape[-1]
    basis = _solved(_orthonormal, summed(matrices.mT @ (matrices @ sketch)))[0]
    projected = matrices @ basis
    squares, directions = _solved(torch.linalg.eigh, summed(projected.mT @ projected))

    tiny = torch.finfo(matrices.dtype).tiny  # an expert that no token reached has an update of zeros
    ceiling = CEILING * summed(_squared_norms(matrices)) / min(rows, columns) + tiny
    shrink = (1 + squares[:, None].clamp(min=0) / ceiling).rsqrt()
    matrices.baddbmm_(projected @ (directions * (shrink - 1)), (basis @ directions).mT)
    matrices.mul_((summed(_squared_norms(matrices)) / (rows * columns) + tiny).rsqrt())


def _orthonormal(vectors: torch.Tensor) -> tuple[torch.Tensor]:
    """Cholesky QR, since a GPU does Householder's one matrix at a time. It squares the condition, and so needs fp64.

    The jitter fades out the directions that are only fp32's rounding, as when an expert has seen few tokens.
    """
    exact = vectors.double()
    gram = exact.mT @ exact
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal += _JITTER * diagonal.mean(dim=-1, keepdim=True) + torch.finfo(torch.float32).tiny
    triangle = torch.linalg.cholesky_ex(gram, upper=True).L  # whose check would wait for the device
    return (torch.linalg.solve_triangular(triangle, exact, upper=True, left=False).to(vectors.dtype),)


def _solved(solver: Callable[[torch.Tensor], Sequence[torch.Tensor]], matrices: torch.Tensor) -> Sequence[torch.Tensor]:
    """On the CPU if the device fails: cuSOLVER may not converge at a low rank, and MPS has no eigh and no fp64."""
    try:
        return solver(matrices)
    except (RuntimeError, TypeError):
        return [part.to(matrices.dtype).to(matrices.device) for part in solver(matrices.cpu().double())]


@functools.cache
def _make_room_for_solver(device: torch.device) -> None:
    """cuSOLVER's first call takes memory from outside torch's cache, which may fill the GPU after a backward pass."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _squared_norms(matrices: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(matrices, dim=-1, keepdim=True).square().sum(dim=-2, keepdim=True)
