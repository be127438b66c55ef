"""Folds peft's LoRA adapters into the weights that they adapt."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from common.freezing.storage import round_into


def adapter_scale(model: nn.Module) -> float | None:
    """alpha / r, or None for a model without adapters."""
    return next((module.scaling["default"] for module in model.modules() if hasattr(module, "lora_A")), None)  # type: ignore[index,return-value]


def merge_adapters(
    names: Iterable[str], read: Callable[[str], torch.Tensor], model: nn.Module, scale: float | None
) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights `names`, one at a time, as the model without adapters would hold them."""
    for name in names:
        layer, adapted, key = name.partition(".base_layer.")
        if scale is None or not (adapted or ".lora_" in name):
            yield name, read(name)
        elif key == "weight":
            down, up = (read(f"{layer}.lora_{part}.default.weight").float() for part in "AB")
            module, weight = model.get_submodule(layer), read(name)
            update = (up @ down).T if isinstance(getattr(module, "base_layer", module), Conv1D) else up @ down
            yield f"{layer}.weight", round_into(torch.empty_like(weight), weight + scale * update, seed=name)
        elif adapted:
            yield f"{layer}.{key}", read(name)
