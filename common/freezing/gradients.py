"""Brings a step's gradients together: summed over processes, unscaled, and on the masters."""

import math

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.tensor import DTensor

from common.base.distributed import sum_over_ranks
from common.base.errors import RunError

from .weights import Weights


def reduce_gradients(weights: Weights, accelerator: Accelerator, loss: torch.Tensor) -> tuple[float, torch.Tensor]:
    """Set each master's `.grad`. Returns the loss summed over processes, and the gradient's norm.

    The norm is not finite when fp16's loss scale overflowed, and then the step must be skipped.
    Any other value that is not finite ends the run.
    """
    total_loss, *users = sum_over_ranks(float(loss), *(name in weights._used for name in weights.masters))
    if not math.isfinite(total_loss):
        raise _diverged("loss", weights)
    # As in one process, the optimizer leaves alone a parameter that no row reached.
    names = [name for name, count in zip(weights.masters, users, strict=True) if count]
    gradients = {name: weights._gradients.pop(name, None) for name in names}
    weights._gradients.clear()
    weights._used.clear()

    whole: list[torch.Tensor] = []
    shards: list[torch.Tensor] = []
    for name, gradient in gradients.items():
        if gradient is None:
            gradient = torch.zeros(weights.masters[name].shape, device=accelerator.device)
        gradients[name] = gradient = gradient.contiguous()
        (shards if isinstance(weights._parameters[name], DTensor) else whole).append(gradient)
    if dist.is_initialized():
        for pending in [dist.all_reduce(gradient, async_op=True) for gradient in whole]:
            pending.wait()
    squares = _squared_norm(whole) + (sum_over_ranks(_squared_norm(shards))[0] if weights._args.fsdp else 0)
    norm = torch.tensor(math.sqrt(squares))

    scale = 1.0
    if accelerator.scaler is not None:
        scale = accelerator.scaler.get_scale()
        norm = _unscale(norm, accelerator)
    if not norm.isfinite() and scale <= 1:
        raise _diverged("gradient", weights)
    for name, gradient in gradients.items():
        if gradient is not None and gradient.numel():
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
    remedy = "--bf16 in place of fp16, or " if weights._args.mixed_precision == "fp16" else ""
    return RunError(
        f"The {what} is not finite at step {weights._step + 1}. "
        f"Try {remedy}a lower --learning_rate or more --warmup_steps."
    )
