"""Brings a step's gradients together: summed over processes, unscaled, and on the masters."""

import math

import torch
from accelerate import Accelerator
from torch.distributed.tensor import DTensor

from common.base import RunError
from common.base.distributed import sum_over_ranks

from .weights import Weights

_REDUCED_AT_ONCE = 1 << 24  # elements; `Accelerator.reduce` works on a copy


def reduce_gradients(weights: Weights, accelerator: Accelerator, loss: torch.Tensor) -> tuple[float, torch.Tensor]:
    """Set each master's `.grad`. Returns the loss summed over processes, and the gradient's norm.

    The norm is not finite when fp16's loss scale overflowed, and then the step must be skipped.
    Any other value that is not finite ends the run.
    """
    own, reached = weights.take_gradients()
    total_loss, *users = sum_over_ranks(float(loss), *(name in reached for name in weights.masters))
    if not math.isfinite(total_loss):
        raise _diverged("loss", weights)
    # As in one process, the optimizer leaves alone a parameter that no row reached.
    names = [name for name, count in zip(weights.masters, users, strict=True) if count]
    for name in set(names) - own.keys():
        own[name] = torch.zeros(weights.masters[name].shape, device=accelerator.device)
    gradients = {name: own.pop(name).contiguous() for name in names}

    shards = [gradients[name] for name in names if isinstance(weights.parameters[name], DTensor)]  # FSDP summed these
    whole = [gradients[name] for name in names if not isinstance(weights.parameters[name], DTensor)]
    for gradient in whole if accelerator.num_processes > 1 else ():
        for piece in gradient.view(-1).split(_REDUCED_AT_ONCE):
            piece.copy_(accelerator.reduce(piece, "sum"))
    squares = _squared_norm(whole) + (sum_over_ranks(_squared_norm(shards))[0] if weights.policy.sharded else 0)
    norm = torch.tensor(math.sqrt(squares))

    scale = 1.0
    if accelerator.scaler is not None:
        scale = accelerator.scaler.get_scale()
        norm = _unscale(norm, accelerator)
    if not norm.isfinite() and scale <= 1:
        raise _diverged("gradient", weights)
    for name, gradient in gradients.items():
        if gradient.numel():
            master = weights.masters[name]
            master.grad = (gradient if scale == 1 else gradient.div_(scale)).to(master.device)
    return total_loss, norm


def _squared_norm(gradients: list[torch.Tensor]) -> float:
    return float(torch.nn.utils.get_total_norm([gradient for gradient in gradients if gradient.numel()])) ** 2


def _unscale(norm: torch.Tensor, accelerator: Accelerator) -> torch.Tensor:
    """Show the scaler the global norm in place of the gradients, so that every process skips the same steps."""
    probe = torch.zeros((), device=accelerator.device)
    probe.grad = norm.to(accelerator.device)
    accelerator.scaler.unscale_(torch.optim.SGD([probe]))
    accelerator.scaler.update()
    return probe.grad.cpu()


def _diverged(what: str, weights: Weights) -> RunError:
    remedy = "--bf16 in place of fp16, or " if weights.policy.autocast_dtype == torch.float16 else ""
    return RunError(
        f"The {what} is not finite at step {weights.step + 1}. "
        f"Try {remedy}a lower --learning_rate or more --warmup_steps."
    )
