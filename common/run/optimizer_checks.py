"""Finds out, before a run starts, how much state its optimizers will keep and whether they can take its weights."""

import collections
import copy
import functools
import math

import torch
from torch.optim import Optimizer

from common.base import UsageError
from common.freezing.layers import embedding_names
from common.optim.adafactor import Adafactor
from common.optim.optimizer import RotatingOptimizer, use_32_bits

_TRIAL_SIDES = (257, 263, 269)  # unlike each other, so that a state's shape shows which sides it follows


def planned_state_bytes(optimizer: RotatingOptimizer, model: torch.nn.Module) -> dict[str, int]:
    """For each parameter that can train. Any optimizer shows it by a step on a small tensor."""
    shapes, embeddings = {name: p.shape for name, p in model.named_parameters()}, embedding_names(model)
    size = functools.cache(_state_bytes_for)
    return {name: size(owner, shapes[name], name in embeddings) for name, owner in optimizer.owners.items()}


def require_shardable(optimizer: RotatingOptimizer) -> None:
    """Under --fsdp each process updates some rows of a matrix, which must give what the whole would."""
    gradient = torch.linspace(-1, 2, 32).pow(3).view(8, 4)
    for one in optimizer.optimizers:
        if isinstance(one, Adafactor):
            continue  # it sums over the shards itself
        if not torch.allclose(_trial_step(one, gradient)[0][:4], _trial_step(one, gradient[:4])[0], atol=1e-5):
            raise UsageError(f"{type(one).__name__} needs whole matrices, and --fsdp cuts them up. Remove --fsdp.")


def require_countable(optimizer: RotatingOptimizer, parameters: dict[str, torch.Tensor], shards: int) -> None:
    """bitsandbytes' kernels count a tensor's elements in 32 bits."""
    for name in (name for name, owner in optimizer.owners.items() if hasattr(owner, "mng")):
        rows = len(parameters[name]) if parameters[name].ndim else 1
        if math.ceil(rows / shards) * parameters[name].shape[1:].numel() >= 2**31:
            raise UsageError(
                f"{name} has {parameters[name].numel():,} elements, and 8-bit Adam takes fewer than 2^31 in a "
                "tensor. Use --optim spectral or adamw, or keep it frozen."
            )


def _state_bytes_for(optimizer: Optimizer, shape: torch.Size, is_embedding: bool) -> int:
    if isinstance(optimizer, Adafactor):
        return 4 * shape[:-2].numel() * sum(shape[-2:])  # a second moment for each row and column
    small = torch.Size(map(min, shape, _TRIAL_SIDES)) if len(shape) in (2, 3) and shape.numel() > 1 << 16 else shape
    real_sides, total = dict(zip(small, shape, strict=True)), 0.0
    for key, value in _trial_step(optimizer, torch.ones(small), is_embedding)[1].items():
        if torch.is_tensor(value) and value.ndim and "qmap" not in key:
            # A side that is none of the parameter's, as in 8-bit Adam's scales, grows with its size.
            sides = [real_sides.get(side, side * shape.numel() / small.numel()) for side in value.shape if side > 1]
            total += value.itemsize * math.prod(sides)
    return round(total)


def _trial_step(optimizer: Optimizer, gradient: torch.Tensor, is_embedding: bool = False) -> tuple[torch.Tensor, dict]:
    """The weight and the state after one step of a copy of `optimizer`."""
    weight, trial = torch.ones_like(gradient), copy.copy(optimizer)
    weight.grad = gradient.clone()
    vars(trial).update(vars(optimizer), param_groups=[optimizer.param_groups[0] | {"params": [weight], "lr": 0.1}])
    trial.state = collections.defaultdict(dict)
    if hasattr(trial, "mng"):
        use_32_bits(trial, [weight] if is_embedding else [])
    trial.step()
    return weight, trial.state[weight]
