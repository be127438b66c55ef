"""What `LeanOptimizer` cannot do. Each of these would otherwise train a part of the model, or nothing."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from common.base import UsageError
from common.freezing import Weights

PRECISIONS = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}
_WRAPPED = (
    "{} fixes which parameters train, and LeanOptimizer changes them at each step. Under Trainer, use one process and "
    "one visible GPU. In a loop of your own, leave the model unwrapped: LeanOptimizer averages over the ranks itself."
)


def refuse_wrappers(model: nn.Module, inputs: Any) -> None:
    """A hook before each forward pass, since Trainer wraps the model only as it begins to train."""
    if DistributedDataParallel._get_active_ddp_module() is not None:  # noqa: SLF001
        raise UsageError(_WRAPPED.format("DistributedDataParallel"))
    if getattr(model, "_is_replica", False):
        raise UsageError(_WRAPPED.format("DataParallel"))


def require_trainable(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError("LeanOptimizer takes the model itself, not its parameters. For those, there is Spectral.")
    if isinstance(model, DistributedDataParallel | nn.DataParallel | FullyShardedDataParallel):
        raise UsageError(_WRAPPED.format(type(model).__name__))
    if refuse_wrappers in model._forward_pre_hooks.values():  # noqa: SLF001
        raise UsageError("This model has a LeanOptimizer already, which has frozen most of it. Load the model again.")
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise UsageError("device_map has spread this model out. Load it without, and pass frozen_device to offload it.")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise UsageError(_WRAPPED.format("Sharding"))
        if parameter.is_meta:
            raise UsageError(f"{name} has no values. Load the model without device_map, and pass frozen_device.")
        if parameter.dtype not in PRECISIONS or getattr(model, "is_quantized", False):
            raise UsageError(
                f"LeanOptimizer trains fp32, bf16 and fp16 weights, and {name} is {parameter.dtype} or quantised. "
                'Load the unquantised model; frozen_dtype="int8" or "nf4" stores it small.'
            )


def require_same_parameters(weights: Weights) -> None:
    for name, parameter in weights.model.named_parameters():
        master = weights.masters.get(name)
        is_same = parameter is weights.parameters.get(name)
        is_same = is_same and (parameter.device, parameter.dtype) == (weights.device, weights.policy.dtype)
        if is_same and master is not None and master.dtype == parameter.dtype:  # it is its own master
            is_same = master.data_ptr() == weights.stored(name).data_ptr()
        if not is_same:
            raise UsageError(
                f"{name} was added, replaced, moved or cast after LeanOptimizer was built, so it would not train. "
                "Build the optimizer last, and do not shard the model with FSDP or DeepSpeed."
            )
        if parameter.requires_grad != (master is not None):
            raise UsageError(
                f"{name} was frozen or unfrozen after LeanOptimizer was built, which sets requires_grad itself. "
                "Freeze parameters and add adapters first, and build the optimizer last."
            )
