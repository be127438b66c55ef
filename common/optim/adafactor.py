"""Adafactor (Shazeer and Stern, arXiv 1804.04235), with the settings that transformers' Trainer gives it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from common.base import UsageError
from common.freezing.storage import PIECE, round_into

from .placement import Placement, Role
from .spectral import flatten_spectrum, floored_rows

_EPSILON = 1e-30


class Adafactor(torch.optim.Optimizer):
    """A second moment for each row and column, no momentum, updates clipped to an RMS of 1, and the rate as given.

    No temporary grows with a tensor's size: `step` turns each gradient into its update in place. A gradient may be
    sparse in its rows. A weight may be a shard, be offloaded, or be 16-bit, in which case its update is rounded
    into it without bias.
    """

    placement = Placement()  # a `RotatingOptimizer` sets another
    _spectral = False

    def __init__(self, params: ParamsT, lr: float, weight_decay: float = 0.0) -> None:
        if not (lr >= 0 and weight_decay >= 0):
            raise UsageError(f"lr and weight_decay must be at least 0, not {lr} and {weight_decay}.")
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for weight in self.param_groups[-1]["params"]:
            if weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
                raise UsageError(f"{type(self).__name__} updates fp32, bf16 and fp16 weights, not {weight.dtype}.")
            if isinstance(weight, DTensor):
                raise UsageError(f"{type(self).__name__} needs whole matrices, and this model is sharded.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would round the moments to each weight's dtype."""
        super().load_state_dict(state_dict)
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        weights = (weight for group in self.param_groups for weight in group["params"])
        for number, weight in zip(numbers, weights, strict=True):
            for key, value in state_dict["state"].get(number, {}).items():
                self.state[weight][key] = value.to(weight.device, copy=True) if torch.is_tensor(value) else value

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        updates: list[Any] = [
            (weight, group, role)
            for weight, group, role in self.placement.roles(self.param_groups, self.state)
            if weight.grad is not None
        ]
        for weight, _, _ in updates:
            weight.grad = weight.grad.coalesce() if weight.grad.is_sparse else weight.grad
        values = (weight.grad.values() if weight.grad.is_sparse else weight.grad for weight, _, _ in updates)
        gradients = self.placement.gradients_to_apply(values)
        for weight, group, role in updates:
            self._update(weight, role, next(gradients), group["lr"], group["weight_decay"])
        return loss

    def _update(self, weight: Any, role: Role, gradient: torch.Tensor, lr: float, weight_decay: float) -> None:
        """`gradient` has the rows that were seen, if the weight's own is sparse."""
        seed, whole = role.seed, role.whole
        seen = weight.grad.indices()[0].to(gradient.device) if weight.grad.is_sparse else None

        state = self.state[weight]
        state["step"] = state.get("step", 0) + 1
        if weight.ndim > 1:
            update = self._scale_by_factors(role, gradient, seen, state)
        else:
            update = gradient.mul_(_average(state, "exp_avg_sq", gradient.square()).rsqrt())
        # A stack of matrices is cut into shards between them, and a single one between its rows.
        if self._spectral and weight.ndim in (2, 3) and not role.is_embedding:
            flatten_spectrum(update, whole[-2], seed, functools.partial(self._summed, is_cut=weight.ndim == 2))

        # Row by row first, since one long sum in fp32 loses precision.
        squares = torch.linalg.vector_norm(torch.atleast_1d(update), dim=-1).square().sum()
        step_size = -lr / (self._summed(squares, is_cut=weight.ndim > 0) / whole.numel()).sqrt().clamp(min=1)
        shrink = 1 - lr * weight_decay
        if seen is None:
            self._apply(weight, shrink, update, step_size, seed)
            return
        if shrink != 1:
            self._apply(weight, shrink, None, step_size, f"{seed}/decay")
        seen = seen.to(weight.device)
        weight[seen] = self._apply(weight[seen], 1, update, step_size, seed)

    def _apply(
        self, weight: torch.Tensor, shrink: float, update: torch.Tensor | None, step_size: torch.Tensor, seed: str
    ) -> torch.Tensor:
        """`weight = shrink * weight + step_size * update`, in fp32, a piece at a time."""
        for number, stored in enumerate(self.placement.pieces_to_update(weight)):
            exact, start = stored.to(step_size.device).float(), number * PIECE
            if shrink != 1:
                exact.mul_(shrink)
            if update is not None:
                exact.addcmul_(update.view(-1)[start : start + PIECE], step_size)
            if exact is not stored:
                round_into(stored, exact, f"{seed}/{start}")
        return weight

    def _scale_by_factors(
        self, role: Role, gradient: torch.Tensor, seen: torch.Tensor | None, state: dict
    ) -> torch.Tensor:
        """Divide the gradient by the root of its second moment, as estimated from its rows and columns."""
        whole = role.whole
        column_sums, row_means = gradient.new_zeros(*gradient.shape[:-2], whole[-1]), []
        for piece in gradient.split(max(1, PIECE // max(1, column_sums.numel())), dim=-2):
            squares = piece.square()
            column_sums += squares.sum(dim=-2)
            row_means.append(squares.mean(dim=-1))
        row_mean = torch.cat(row_means, dim=-1)
        if seen is not None:
            row_mean = gradient.new_zeros(whole[0]).index_copy_(0, seen, row_mean)

        rows = _average(state, "exp_avg_sq_row", row_mean)
        columns = _average(state, "exp_avg_sq_col", self._summed(column_sums, is_cut=len(whole) == 2) / whole[-2])
        mean = columns.mean(dim=-1, keepdim=True)  # rows and columns have the same mean
        is_floored = self._spectral and role.is_embedding
        row_factors = (floored_rows(rows / mean, row_mean / mean) if is_floored else rows / mean).rsqrt_()
        row_factors = row_factors if seen is None else row_factors[seen]
        return gradient.mul_(row_factors.unsqueeze(-1)).mul_(columns.rsqrt().unsqueeze(-2))

    def _summed(self, values: torch.Tensor, is_cut: bool) -> torch.Tensor:
        """Over the ranks, if the weights are sharded and that cuts up what `values` are sums of."""
        return self.placement.summed_over_shards(values) if is_cut else values


class Spectral(Adafactor):
    """Adafactor with the largest singular directions of each matrix's update shrunk; see spectral.py.

    Embeddings and the output head get another update. They are taken to be the one or two tallest matrices, if those
    have at least 4,096 rows. A parameter group can say otherwise, with `"embedding": True` or `False`.
    """

    _spectral = True


def _average(state: dict[str, Any], key: str, squares: torch.Tensor) -> torch.Tensor:
    """A running mean that forgets more slowly as the steps add up."""
    squares = squares + _EPSILON
    state[key] = state[key].lerp_(squares, state["step"] ** -0.8) if key in state else squares
    return state[key]
