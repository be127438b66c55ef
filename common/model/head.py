"""Applies the output head and the loss a chunk at a time, so that the logits never exist in full."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from common.freezing.storage import PIECE

TokenLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_PIECES = 8  # of a chunk. Products want many rows, but a loss makes several fp32 copies of what it is given.


def rows_per_chunk(weight: torch.Tensor) -> int:
    logits = 1 << 24 if weight.device.type == "cpu" else 1 << 26  # a GPU needs larger products to be busy
    return max(128, logits // len(weight))


def chunks_of(rows: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, rows, size)]


def finish_logits(logits: torch.Tensor, config: Any) -> torch.Tensor:
    """What models do to the head's output. `TargetLoss` checks that this is all that its model does."""
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


def chunked_loss(
    hidden: torch.Tensor, head: torch.nn.Linear, targets: torch.Tensor, token_loss: TokenLoss
) -> torch.Tensor:
    return _ChunkedLoss.apply(hidden, head.weight, head.bias, targets, token_loss, torch.is_grad_enabled())


def _loss_in_place(logits: torch.Tensor, targets: torch.Tensor, token_loss: TokenLoss, training: bool) -> torch.Tensor:
    """The summed loss. In training, its gradient overwrites the logits."""
    losses = []
    for piece, piece_targets in zip(logits.chunk(_PIECES), targets.chunk(_PIECES), strict=True):
        leaf = piece.detach().requires_grad_(training)
        with torch.set_grad_enabled(training):
            loss = token_loss(leaf, piece_targets)
        if training:
            piece.copy_(torch.autograd.grad(loss, leaf)[0])
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def _add_product(total: torch.Tensor, gradient: torch.Tensor, hidden: torch.Tensor, scale: Any) -> None:
    """Add `scale` times the head's gradient for one chunk to `total`."""
    if hidden.dtype == torch.float32:
        total.addmm_(gradient.T, hidden * scale)
        return
    # No loss scale protects this sum over rows, so it gets room to spare in fp16.
    hidden, size = hidden / 64, max(1, 4 * PIECE // hidden.shape[1])
    for part, part_gradient in zip(total.split(size), gradient.split(size, dim=1), strict=True):
        part.addcmul_(part_gradient.T @ hidden, torch.as_tensor(64.0 * scale))


def _run_chunks(
    inputs: tuple[Any, ...], token_loss: TokenLoss, dtype: torch.dtype, gradients: list[Any], scale: Any = 1.0
) -> torch.Tensor:
    """The summed loss. Also fills those of `gradients`, for the hidden states, weight and bias, that are not None."""
    hidden, weight, bias, targets = inputs
    hidden_gradient, weight_gradient, bias_gradient = gradients
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    total = torch.zeros((), device=hidden.device)
    size = rows_per_chunk(weight)
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
    for rows in chunks_of(len(hidden), size):
        logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(targets[rows])])
        if bias is not None:
            logits += bias
        total += _loss_in_place(logits, targets[rows], token_loss, any(one is not None for one in gradients))
        gradient = logits  # overwritten just above
        if hidden_gradient is not None:
            hidden_gradient[rows] = gradient @ weight
        if weight_gradient is not None:
            _add_product(weight_gradient, gradient, hidden[rows], scale)
        if bias_gradient is not None:
            bias_gradient += gradient.sum(dim=0, dtype=torch.float32)
    return total


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient in the forward pass, while its logits exist.

    A weight with a `gradient_sum` never has a second gradient beside that sum. The first micro-batch's gradient
    becomes the sum. Later ones are added to it in the backward pass, once their scale is known, which costs
    computing the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        token_loss: TokenLoss,
        training: bool,
    ) -> torch.Tensor:
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        needs_hidden, needs_weight, needs_bias = (training and needed for needed in ctx.needs_input_grad[:3])
        ctx.sum = getattr(weight, "gradient_sum", None) if needs_weight else None
        run = functools.partial(_run_chunks, (hidden.detach(), weight, bias, targets), token_loss, dtype)
        ctx.run_again = run if ctx.sum and ctx.sum.open_total() is not None else None

        zeros: Any = functools.partial(torch.zeros_like, dtype=torch.float32)
        ctx.gradients = [zeros(hidden) if needs_hidden else None, None, zeros(bias) if needs_bias else None]
        if needs_weight and not ctx.run_again:
            ctx.gradients[1] = ctx.sum.zeros() if ctx.sum else hidden.new_zeros(weight.shape, dtype=torch.float32)
        return run(ctx.gradients)

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        gradients = [None if gradient is None else gradient.mul_(scale) for gradient in ctx.gradients]
        run_again, ctx.run_again, ctx.gradients = ctx.run_again, None, None  # so that autograd need not copy them
        if run_again:
            run_again([None, ctx.sum.open_total(), None], scale)
        elif ctx.sum:
            ctx.sum.add(gradients[1], from_zeros=True)
            ctx.sum.reached, gradients[1] = True, None
        return *gradients, None, None, None
