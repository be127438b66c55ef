"""Applies the output head and the loss a chunk at a time, so that the logits never exist in full."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from common.freezing.storage import PIECE

from .offloading import Offloader, expanded

TokenLoss = Callable[..., torch.Tensor]  # see `TargetLoss.__call__`
LossAt = Callable[[torch.Tensor, slice], torch.Tensor]  # of some logits, and of which targets they belong to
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
    states: list[torch.Tensor], head: torch.nn.Linear, loss_at: LossAt, summed: bool, offloader: Offloader | None = None
) -> torch.Tensor:
    """The loss of each target, or their sum. `states` have a row for each target, and may come from `offloader`."""
    kind = states[0].device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
    weight, bias = (None if part is None else part.detach() for part in (head.weight, head.bias))
    run = _Head(weight, bias, [state.detach() for state in states], dtype, loss_at, summed, offloader)
    return _ChunkedLoss.apply(run, head.weight, head.bias, *states) if torch.is_grad_enabled() else run.losses()


@dataclass
class _Gradients:
    """Those that a run of the head should work out. The others are None."""

    states: list[Any] | None = None
    bias: torch.Tensor | None = None
    weight: torch.Tensor | None = None  # of the vocabulary's `tokens`
    tokens: Any = None  # a slice, or indices
    scale: Any = 1.0


@dataclass
class _Head:
    weight: Any
    bias: torch.Tensor | None
    states: list[torch.Tensor]
    dtype: torch.dtype
    loss_at: LossAt
    summed: bool
    offloader: Offloader | None

    def losses(self, gradients: _Gradients | None = None) -> torch.Tensor:
        each = torch.cat([self.run(index, gradients) for index in range(len(self.states))])
        return each.sum() if self.summed else each

    def run(self, index: int, gradients: _Gradients | None) -> torch.Tensor:
        """The losses of one of the states. Also adds its part to `gradients`."""
        state, start = self.states[index], sum(map(len, self.states[:index]))
        hidden, weight = expanded(state).to(self.dtype), self.weight.to(self.dtype)
        hidden_gradient = torch.empty_like(hidden, dtype=torch.float32) if gradients and gradients.states else None
        size, losses = rows_per_chunk(weight), [hidden.new_zeros(0, dtype=torch.float32)]
        buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
        for first in range(0, len(hidden), size):
            rows = slice(first, first + size)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden[rows])])
            if self.bias is not None:
                logits += self.bias.to(self.dtype)
            losses += piecewise_losses(self.loss_at, logits, start + first, bool(gradients))
            if not gradients:
                continue
            gradient = logits  # overwritten just above
            if hidden_gradient is not None:
                hidden_gradient[rows] = gradient @ weight
            if gradients.bias is not None:
                gradients.bias += gradient.sum(dim=0, dtype=torch.float32) * gradients.scale
            if gradients.weight is not None:
                _add_product(gradients.weight, gradient[:, gradients.tokens], hidden[rows], gradients.scale)
        if gradients and gradients.states and hidden_gradient is not None:
            hidden_gradient *= gradients.scale
            gradients.states[index] = (
                self.offloader.offload(hidden_gradient.to(state.dtype)) if self.offloader else hidden_gradient
            )
        return torch.cat(losses)


def piecewise_losses(loss_at: LossAt, logits: torch.Tensor, start: int, with_gradient: bool) -> list[torch.Tensor]:
    """Of one chunk, whose first target is `start`. Their gradient overwrites the logits."""
    losses = []
    for piece in logits.chunk(_PIECES):
        leaf = piece.detach().requires_grad_(with_gradient)
        with torch.set_grad_enabled(with_gradient):
            loss = loss_at(leaf, slice(start, start + len(piece)))
            if with_gradient:
                piece.copy_(torch.autograd.grad(loss.sum(), leaf)[0])
        losses.append(loss.detach().view(-1))
        start += len(piece)
    return losses


def _add_product(total: torch.Tensor, gradient: torch.Tensor, hidden: torch.Tensor, scale: Any) -> None:
    """Add `scale` times the head's gradient for one chunk to `total`."""
    if hidden.dtype == torch.float32:
        total.addmm_(gradient.T, hidden * scale)
        return
    # No loss scale protects this sum over rows, so it gets room to spare in fp16.
    hidden, size = hidden / 64, max(1, 4 * PIECE // hidden.shape[1])
    for part, part_gradient in zip(total.split(size), gradient.split(size, dim=1), strict=True):
        part.addcmul_(part_gradient.T @ hidden, torch.as_tensor(64.0 * scale))


class _ChunkedLoss(torch.autograd.Function):
    """Takes a plain sum's gradients in forward, while the logits exist. Otherwise backward computes the logits again.

    A weight with a `gradient_sum` never has a second gradient beside that sum. If the sum is offloaded, backward
    builds the gradient for one slice of the vocabulary at a time.
    """

    @staticmethod
    def forward(ctx: Any, head: _Head, weight: torch.Tensor, bias: Any, *states: torch.Tensor) -> torch.Tensor:
        ctx.head, ctx.early = head, None
        ctx.sum = getattr(weight, "gradient_sum", None) if ctx.needs_input_grad[1] else None
        starts_sum = not ctx.sum or (ctx.sum.dense is None and ctx.sum.slices == 1)
        if head.summed and starts_sum and not head.offloader and any(ctx.needs_input_grad):
            ctx.early = _wanted(ctx, head.weight, range(len(weight)), scale=1.0)
        return head.losses(ctx.early)

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        head, early, ctx.head, ctx.early = ctx.head, ctx.early, None, None  # so that autograd need not copy them
        if not head.summed:  # 16-bit products take each target's factor, so it must be at most 1
            largest = torch.nn.functional.pad(scale.abs(), (0, 1), value=1e-30).max()
            factors, scale, loss_at = scale / largest, largest, head.loss_at
            head = replace(head, loss_at=lambda logits, which: loss_at(logits, which) * factors[which])
        vocabulary = range(len(head.weight))
        size = math.ceil(len(vocabulary) / (ctx.sum.slices if ctx.sum else 1))
        for first in vocabulary[::size]:
            gradients = early or _wanted(ctx, head.weight, vocabulary[first : first + size], scale)
            if early:
                for gradient in (early.weight, early.bias, *(early.states or ())):
                    if gradient is not None:
                        gradient.mul_(scale)
            else:
                for index in reversed(range(len(head.states))):  # as the offloader expects of backward
                    head.run(index, gradients)
            if ctx.sum:
                ctx.sum.add_buffer(gradients.weight, first)
                ctx.sum.reached, gradients.weight = True, None
        return None, gradients.weight, gradients.bias, *(gradients.states or [None] * len(head.states))


def _wanted(ctx: Any, weight: torch.Tensor, tokens: range, scale: Any) -> _Gradients:
    """Room for the weight's gradient at `tokens`, and along with the last slice, for the other gradients."""
    gradients = _Gradients(tokens=slice(tokens.start, tokens.stop), scale=scale)
    _, needs_weight, needs_bias, *needs_states = ctx.needs_input_grad
    zeros = functools.partial(torch.zeros, dtype=torch.float32, device=weight.device)
    if ctx.sum and ctx.sum.rows is not None:
        gradients.tokens, gradients.weight = ctx.sum.rows, ctx.sum.buffer(len(ctx.sum.rows))
    elif needs_weight:
        gradients.weight = ctx.sum.buffer(len(tokens)) if ctx.sum else zeros(weight.shape)
    if tokens.stop == len(weight):
        gradients.bias = zeros(len(weight)) if needs_bias else None
        gradients.states = [None] * len(needs_states) if any(needs_states) else None
    return gradients
