"""Writes the trained weights as an ordinary transformers model, with any LoRA adapters merged in."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers.pytorch_utils import Conv1D

from common.args import TrainingArguments
from common.base import RunError
from common.base.distributed import on_main
from common.base.files import move_files, staging
from common.ema import Ema
from common.freezing import Weights
from common.freezing.storage import is_finite, round_into
from common.model.loading import own_class


def export_model(weights: Weights, ema: Ema, processor: Any, args: TrainingArguments) -> None:
    """Write the model with its tokenizer or processor to --output_dir, and the averaged one to `ema/` in it."""
    if ema.enabled:
        with ema.applied():
            _export(weights, processor, Path(args.output_dir, "ema"))
    _export(weights, processor, Path(args.output_dir))


def _export(weights: Weights, processor: Any, folder: Path) -> None:
    state = exported_state_dict(weights)

    def write() -> None:
        with staging(folder, "the-model") as scratch:
            save_model(weights.model, state, processor, scratch)
            move_files(scratch, folder)

    on_main(write)


def exported_weights(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Each whole weight on the host, one at a time. Under --fsdp, every process must go through them."""
    weights.reshard()
    return merge_adapters(weights.parameters, weights.whole, weights.model, adapter_scale(weights.model))


def exported_state_dict(weights: Weights) -> dict[str, torch.Tensor]:
    """Complete in the first process only."""
    state: dict[str, torch.Tensor] = {}
    for name, tensor in exported_weights(weights):
        if PartialState().is_main_process:
            state |= dict.fromkeys(weights.aliases.get(name, [name]), tensor)
    return state | saved_buffers(weights.model)


def saved_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{key}".lstrip("."): buffer.cpu()
        for prefix, module in model.named_modules()
        for key, buffer in module.named_buffers(recurse=False)
        if key not in module._non_persistent_buffers_set
    }


def save_model(model: Any, state: dict[str, torch.Tensor], processor: Any, folder: Path) -> None:
    buffers = dict(model.named_buffers())  # these may hold infinite bounds on purpose
    refuse_non_finite({name: tensor for name, tensor in state.items() if name not in buffers})
    with as_own_class(model):
        model.save_pretrained(folder, state_dict=state, max_shard_size="5GB")
    if processor is not None:
        processor.save_pretrained(folder)


@contextlib.contextmanager
def as_own_class(model: Any) -> Iterator[None]:
    """FSDP gives a model a subclass, whose name and source file would be saved as the model's own code."""
    present, model.__class__ = type(model), own_class(model)
    try:
        yield
    finally:
        model.__class__ = present


def refuse_non_finite(tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not is_finite(tensor):
            raise RunError(f"{name} is not finite, so nothing was saved. Try a lower --learning_rate, or --bf16.")


def adapter_scale(model: torch.nn.Module) -> float | None:
    """alpha / r, or None for a model without adapters."""
    return next((module.scaling["default"] for module in model.modules() if hasattr(module, "lora_A")), None)  # type: ignore[index,return-value]


def merge_adapters(
    names: Iterable[str], read: Callable[[str], torch.Tensor], model: torch.nn.Module, scale: float | None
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
