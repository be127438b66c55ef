"""Brings a step's gradients together: summed over ranks, unscaled, and on the masters."""

import math
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import reduce
from torch.distributed.tensor import DTensor

from common.base import RunError
from common.base.distributed import gather_rows, sum_over_ranks

from .call_order import misuse
from .layers import parameters_outside
from .storage import PIECE
from .weights import Weights

_REDUCED_AT_ONCE = 1 << 24  # elements; Accelerate's `reduce` works on a copy


def reduce_gradients(weights: Weights, accelerator: Accelerator, loss: torch.Tensor) -> tuple[float, torch.Tensor]:
    """Set each master's `.grad`. Returns the loss summed over ranks, and the gradient's norm.

    The norm is not finite when fp16's loss scale overflowed, and then the step must be skipped.
    Any other value that is not finite ends the run.
    """
    weights.calls.note("reduce_gradients")
    weights.drop_copies()
    sums = [weights.gradients[name] for name in weights.masters]
    reached, dense = [one.reached for one in sums], [one.dense is not None for one in sums]
    total_loss, *counts = sum_over_ranks(float(loss), *reached, *dense)
    if not math.isfinite(total_loss):
        raise _diverged("loss", weights)
    # A step may miss a vision tower, but not the layers that text goes through.
    if weights.step == 0 and not any(counts) and weights.masters.keys() & parameters_outside(weights.model, {}):
        raise misuse("No gradient has reached the weights that train: backward must come before reduce_gradients")

    gradients: dict[str, torch.Tensor] = {}
    whole: list[torch.Tensor] = []
    shards: list[torch.Tensor] = []
    for name, users, dense_users in zip(weights.masters, counts, counts[len(sums) :], strict=False):
        is_shard = isinstance(weights.parameters[name], DTensor)  # FSDP has summed it
        norms = weights.gradients[name].norms if accelerator.num_processes == 1 else None
        gradient = weights.gradients[name].take(dense=bool(users and (dense_users or is_shard)))
        if users:  # as on one rank, the optimizer leaves alone a parameter that no row reached
            summed: Any = gradient if is_shard else _summed(gradient, weights.masters[name].shape, accelerator)
            gradients[name] = summed
            (shards if is_shard else whole).extend(norms or [summed.values() if summed.is_sparse else summed])
    squares = squared_norm(whole) + (sum_over_ranks(squared_norm(shards))[0] if weights.policy.sharded else 0)
    norm = torch.tensor(math.sqrt(squares))

    scale = 1.0
    if accelerator.scaler is not None:
        scale = accelerator.scaler.get_scale()
        norm = _unscale(norm, accelerator)
    if not norm.isfinite() and scale <= 1:
        raise _diverged("gradient", weights)
    for name, gradient in gradients.items():
        if gradient.numel() or weights.policy.factored:  # Adafactor's sums need the empty shards too
            weights.set_gradient(name, gradient if scale == 1 else gradient.div_(scale))
    weights.calls.is_finite = bool(norm.isfinite())
    weights.guard_model_gradients(True)
    return total_loss, norm


def _summed(gradient: torch.Tensor | None, shape: torch.Size, accelerator: Accelerator) -> torch.Tensor:
    """Over the ranks. None stands for a sparse gradient without rows."""
    if gradient is not None and accelerator.num_processes == 1:
        return gradient
    if gradient is not None and not gradient.is_sparse:
        for piece in gradient.view(-1).split(_REDUCED_AT_ONCE):
            piece.copy_(reduce(piece.to(accelerator.device), "sum"))
        return gradient
    rows, values = torch.zeros(0, dtype=torch.long), torch.zeros(0, *shape[1:])
    if gradient is not None:
        rows, values = gradient.indices()[0], gradient.values()
    rows, values = (gather_rows(part.to(accelerator.device)) for part in (rows, values))
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False).coalesce()


def squared_norm(gradients: list[torch.Tensor]) -> float:
    # A CPU adds a tensor's squares up one after the other, and in a long sum fp32 drops the small ones.
    pieces = [piece for one in gradients for piece in (one.reshape(-1).split(PIECE) if one.is_cpu else [one])]
    # Each device sums its own, since every value that is read from a GPU waits for it.
    devices = dict.fromkeys(piece.device for piece in pieces)
    groups = ([piece for piece in pieces if piece.numel() and piece.device == device] for device in devices)
    return sum(float(torch.nn.utils.get_total_norm(group)) ** 2 for group in groups)


def _unscale(norm: torch.Tensor, accelerator: Accelerator) -> torch.Tensor:
    """Show the scaler the global norm in place of the gradients, so that every rank skips the same steps."""
    probe = torch.zeros((), device=accelerator.device)
    probe.grad = norm.to(accelerator.device)
    accelerator.scaler.unscale_(torch.optim.SGD([probe]))
    accelerator.scaler.update()
    return probe.grad.cpu()


def _diverged(what: str, weights: Weights) -> RunError:
    remedy = "bf16 in place of fp16, or " if weights.policy.autocast_dtype == torch.float16 else ""
    return RunError(
        f"The {what} is not finite at step {weights.step + 1}. Try {remedy}a lower learning rate or a longer warm-up."
    )
