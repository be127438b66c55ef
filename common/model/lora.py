"""Finds the linear layers and fused experts that can take a LoRA adapter, and names those that got none."""

import functools
import importlib.util
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from common.base import UsageError
from common.base.kernels import bitsandbytes
from common.freezing import find_linear_layers


def adaptable_layers(model: Any, blocks: Iterable[str]) -> list[str]:
    """The linear layers in `blocks` that peft accepts, and into which an adapter can be merged afterwards."""
    if importlib.util.find_spec("bitsandbytes"):
        bitsandbytes()  # or peft imports it, with the download
    modules = dict(model.named_modules())
    layers = [
        name
        for name in find_linear_layers(model, blocks)
        if name in modules  # fused experts are no modules; see `with_adapters`
        and _is_plain_product(modules[name])
        and _peft_accepts(model.config.model_type, name.rpartition(".")[2])
    ]
    if not layers:
        raise UsageError(f"--method lora finds no layer to adapt in {type(model).__name__}. Use --method lisa.")
    return layers


def with_adapters(model: Any, blocks: Iterable[str], lora: Any) -> Any:
    """Add the adapters of peft's config `lora`, and one for each expert. The experts that a token visits share r."""
    from peft import inject_adapter_in_model

    modules = dict(model.named_modules())
    if experts := [name for name in find_linear_layers(model, blocks) if name not in modules]:
        visited = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
        rank = max(1, lora.r // visited) if isinstance(visited, int) else lora.r
        lora.target_parameters, lora.rank_pattern = experts, dict.fromkeys(experts, rank)
        lora.alpha_pattern = dict.fromkeys(experts, lora.lora_alpha * rank / lora.r)
    for module in inject_adapter_in_model(lora, model).modules():
        if hasattr(module, "parameter_name"):
            module.forward = functools.partial(_run_adapted_experts, module)
    return model


def expert_factors(down: torch.Tensor, up: torch.Tensor, experts: Any, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Two stacks whose product is the update of a stack of `count` experts. peft keeps each side by side."""
    down, up = down.unflatten(0, (count, -1)), up.unflatten(1, (-1, count)).permute(2, 0, 1)
    return (down.mT, up.mT) if getattr(experts, "is_transposed", False) else (up, down)


def _run_adapted_experts(adapter: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """As peft does, but without torch's parametrizations, which cannot wrap a packed or offloaded weight."""
    experts, name = adapter.get_base_layer(), adapter.parameter_name
    weight, down, up = getattr(experts, name), adapter.lora_A["default"].weight, adapter.lora_B["default"].weight
    with torch.autocast(weight.device.type, enabled=False):
        adapted = weight.baddbmm(*expert_factors(down, up, experts, len(weight)), alpha=adapter.scaling["default"])
    experts._parameters[name] = adapted
    try:
        return adapter.base_layer(*args, **kwargs)
    finally:
        experts._parameters[name] = weight


def describe_adapters(model: nn.Module, blocks: Iterable[str]) -> list[str]:
    """A start-up line on the linear layers that stay frozen in a model with adapters."""
    if not any(hasattr(module, "lora_A") for module in model.modules()):
        return []
    left_out = {
        layer.removeprefix(f"{block}."): None
        for block in blocks
        for layer in find_linear_layers(model, [block])
        if ".lora_" not in layer and ".base_layer" not in layer
    }
    return [f"No adapters, as peft cannot adapt them: {', '.join(left_out)}"] if left_out else []


def _is_plain_product(layer: nn.Module) -> bool:
    """A subclass may do more than multiply, as a router does when it picks experts."""
    if type(layer).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    inputs, weight = torch.linspace(-40, 50, 32, device="cpu").view(2, 4, 4)
    stand_ins = {"weight": weight} | ({} if layer.bias is None else {"bias": torch.zeros(4, device="cpu")})
    try:
        return torch.allclose(torch.func.functional_call(layer, stand_ins, inputs), inputs @ weight.T)
    except Exception:
        return False


@functools.cache
def _peft_accepts(model_type: str, name: str) -> bool:
    """peft refuses layers whose weight a fused kernel reads directly, such as Mamba's `out_proj`."""
    from peft import LoraConfig, inject_adapter_in_model  # slow to import

    with torch.device("meta"):  # so that no random numbers are drawn
        stand_in: Any = nn.ModuleDict({name: nn.Linear(1, 1)})
        stand_in.config = PreTrainedConfig(model_type=model_type)
        try:
            inject_adapter_in_model(LoraConfig(target_modules=[name]), stand_in)
        except ValueError as error:
            return "incompatible" not in str(error)
    return True
