"""The little that Adafactor needs to know about where its weights are."""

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
        return self.weights.gradients_to_apply(gradients)

    def pieces_to_update(self, weight: torch.Tensor) -> Iterator[torch.Tensor]:
        return self.weights.pieces_to_update(weight)

    def summed_over_shards(self, values: torch.Tensor) -> torch.Tensor:
        if not self.weights.policy.sharded:
            return values
        return reduce(values.to(self.weights.device), "sum").to(values.device)
