"""The little that Adafactor needs to know about where its weights are."""

import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from accelerate.utils import reduce

from common.freezing import Weights
from common.freezing.layers import embedding_names, head_names
from common.freezing.storage import PIECE

_SMALLEST_VOCABULARY = 4096


class Role(NamedTuple):
    """Of one weight in one step."""

    seed: str  # of its rounding and its sketch
    whole: torch.Size  # its shape, of which this rank may hold a shard
    is_embedding: bool  # it has a row for each token, as the output head does too


class Placement:
    """For ordinary parameters: whole, and on the device of their gradients."""

    def roles(self, groups: list[dict], state: dict) -> Iterator[tuple[torch.Tensor, dict, Role]]:
        """Each weight, with its group and its role."""
        weights = [(weight, group) for group in groups for weight in group["params"]]
        # Where a group does not say, the embeddings and the head are known by being the one or two tallest matrices.
        heights = [len(weight) for weight, _ in weights if weight.ndim == 2]
        tallest = max([*heights, _SMALLEST_VOCABULARY])
        vocabulary = tallest if heights.count(tallest) <= 2 else None
        for number, (weight, group) in enumerate(weights):
            is_embedding = weight.ndim == 2 and group.get("embedding", len(weight) == vocabulary)
            yield weight, group, Role(f"{number}/{state.get(weight, {}).get('step', 0)}", weight.shape, is_embedding)

    def gradients_to_apply(self, gradients: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """One at a time, in fp32. The update overwrites them."""
        return (one.to(torch.float32, copy=True, memory_format=torch.contiguous_format) for one in gradients)

    def pieces_to_update(self, weight: torch.Tensor) -> Iterator[torch.Tensor]:
        """The weight in flat pieces, to change in place."""
        in_order = weight.contiguous()
        yield from in_order.view(-1).split(PIECE)
        if in_order is not weight:
            weight.copy_(in_order)

    def summed_over_shards(self, values: torch.Tensor) -> torch.Tensor:
        return values


class MasterPlacement(Placement):
    """For the masters of a `Weights`, which may be offloaded or sharded. `RotatingOptimizer` fills their groups."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._embeddings = {*embedding_names(weights.model), *head_names(weights.model)}

    def roles(self, groups: list[dict], state: dict) -> Iterator[tuple[torch.Tensor, dict, Role]]:
        weights = self.weights
        for group in groups:
            for name, master in zip(group["active"], group["params"], strict=True):
                seed = f"{weights.seed}/{weights.step}/{name}"
                yield master, group, Role(seed, weights.parameters[name].shape, name in self._embeddings)

    def gradients_to_apply(self, gradients: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """The masters' `gradients`, one at a time, where the update is computed. The next is on its way meanwhile."""
        weights = self.weights
        weights.drop_copies()
        if weights.policy.offloads_active:
            sources = (getattr(gradient, "source", gradient) for gradient in gradients)
            uploaded, scale = weights.uploads.prefetched(sources, weights.transfer_bytes), weights.gradient_scale
            # A generator would hold one gradient on the device while the next arrives.
            return uploaded if scale == 1 else map(operator.methodcaller("mul_", scale), uploaded)
        return (gradient.to(weights.master_device) for gradient in gradients)

    def pieces_to_update(self, master: torch.Tensor) -> Iterator[torch.Tensor]:
        """A master in flat pieces, to change in place. Those of an offloaded one visit the device, and go back."""
        weights, pieces = self.weights, master.view(-1).split(PIECE)
        if not (weights.uploads.enabled and weights.policy.offloads_active and master.is_cpu):
            yield from pieces
            return
        for piece, copy in zip(pieces, weights.uploads.prefetched(pieces), strict=True):
            yield copy
            weights.downloads.download(copy, piece)
            weights.downloads.wait(copy.nbytes)
        weights.downloads.wait()

    def summed_over_shards(self, values: torch.Tensor) -> torch.Tensor:
        if not self.weights.policy.sharded:
            return values
        return reduce(values.to(self.weights.device), "sum").to(values.device)
