"""Applies FSDP2, and moves tensors between whole and sharded form."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from .layers import is_inside, parameter_aliases, replace_parameter


def shard_model(
    model: nn.Module, blocks: list[str], device: torch.device, dtype: torch.dtype, on_use: Callable[[str], None]
) -> None:
    """Shard `model`, whose weights only the first rank holds, without it ever being whole on a device.

    `on_use` is told each sharded parameter that gets a gradient on this rank. The others get zeros: FSDP reduces
    whichever gradients a rank has, so ranks with and without images would otherwise exchange mismatched buffers.
    """
    whole = {name: tensor.data for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    for name, aliases in parameter_aliases(model).items():
        empty = torch.empty_like(whole[name], device="meta" if whole[name].ndim else device)
        replace_parameter(model, aliases, nn.Parameter(empty))

    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # no output is changed in place
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "ignored_params": {p for p in model.parameters() if p.ndim == 0},  # FSDP cannot shard a scalar
    }
    reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower() != "false"
    outside = [name for name, parameter in model.named_parameters() if parameter.ndim]
    watched: set[str] = set()

    def watch(names: list[str], module: nn.Module, inputs: Any) -> None:
        for name in names if torch.is_grad_enabled() else ():
            gathered = model.get_parameter(name)
            if gathered.requires_grad and name not in watched:
                watched.add(name)
                gathered.register_post_accumulate_grad_hook(lambda _, name=name: on_use(name))  # type: ignore[misc]
            if gathered.requires_grad and module is model and gathered.grad is None:
                gathered.grad = torch.zeros_like(gathered)

    for path in blocks:
        block: Any = model.get_submodule(path)
        fully_shard(block, reshard_after_forward=reshard, **options)
        block.register_forward_pre_hook(functools.partial(watch, [name for name in outside if is_inside(name, path)]))
        outside = [name for name in outside if not is_inside(name, path)]
        if hasattr(block, "set_reduce_scatter_unused_params"):
            block.set_reduce_scatter_unused_params(True, recurse=False)
    fully_shard(model, reshard_after_forward=False, **options)  # the head is applied after the forward pass
    model.register_forward_pre_hook(functools.partial(watch, outside))
    model.to_empty(device=device)

    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            source = whole.pop(name)
            source = torch.empty_like(source, device=device) if source.is_meta else source.to(device).contiguous()
            if isinstance(tensor, DTensor):
                source = distribute_tensor(source, tensor.device_mesh, tensor.placements).to_local()
            else:
                dist.broadcast(source, src=0)
            local_part(tensor).copy_(source)
    # FSDP settles each block's gradient dtype once, from what is trainable then. Now everything is.
    fully_shard.state(model)._lazy_init()  # type: ignore[attr-defined]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of `tensor`, sharing its memory."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def own_part(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if not isinstance(like, DTensor):
        return whole
    rows = -(-len(whole) // dist.get_world_size())
    return whole[dist.get_rank() * rows :][:rows]
