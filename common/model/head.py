"""Applies the output head and the loss a chunk at a time, so that the logits never exist in full."""

from collections.abc import Callable
from typing import Any

import torch

TokenLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_PIECES = 8  # of a chunk. Products want many rows, but a loss makes several fp32 copies of what it is given.


def rows_per_chunk(weight: torch.Tensor) -> int:
    logits = 1 << 24 if weight.device.type == "cpu" else 1 << 26  # a GPU needs larger products to be busy
    return max(128, logits // len(weight))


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


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient in the forward pass, while its logits exist. Nothing is computed twice."""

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
        hidden_gradient, weight_gradient, bias_gradient = ctx.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if training and needed and tensor is not None else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        total = torch.zeros((), device=hidden.device)
        size = rows_per_chunk(weight)
        buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(targets[rows])])
            if bias is not None:
                logits += bias
            total += _loss_in_place(logits, targets[rows], token_loss, training)
            gradient = logits  # overwritten just above
            if hidden_gradient is not None:
                hidden_gradient[rows] = gradient @ weight
            if weight_gradient is not None and dtype == torch.float32:
                weight_gradient.addmm_(gradient.T, hidden[rows])
            elif weight_gradient is not None:
                # No loss scale protects this sum over rows, so it gets room to spare in fp16.
                weight_gradient.add_(gradient.T @ (hidden[rows] / 64), alpha=64)
            if bias_gradient is not None:
                bias_gradient += gradient.sum(dim=0, dtype=torch.float32)
        return total

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        gradients, ctx.gradients = ctx.gradients, None  # let go, so that autograd can take them without a copy
        return *(None if gradient is None else gradient.mul_(scale) for gradient in gradients), None, None, None
