"""Writes the trained weights as an ordinary transformers model."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from .args import TrainingArguments
from .distributed import _on_main
from .ema import Ema
from .errors import RunError
from .files import _move_files, _staging
from .freezing import Weights
from .lora import _adapter_scale, _merged
from .models import _own_class
from .storage import _is_finite


def export_model(weights: Weights, ema: Ema, processor: Any, args: TrainingArguments) -> None:
    """Write the model with its tokenizer or processor to --output_dir, and the averaged one to `ema/` in it."""
    if ema.enabled:
        with ema.applied():
            _export(weights, processor, Path(args.output_dir, "ema"))
    _export(weights, processor, Path(args.output_dir))


def _export(weights: Weights, processor: Any, folder: Path) -> None:
    state = _state_dict(weights)

    def write() -> None:
        with _staging(folder, "the-model") as scratch:
            _save_model(weights.model, state, processor, scratch)
            _move_files(scratch, folder)

    _on_main(write)


def _exported_weights(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Each whole weight on the host, one at a time. Under --fsdp, every process must go through them."""
    weights._reshard()
    return _merged(weights._parameters, weights._whole, weights.model, _adapter_scale(weights.model))


def _state_dict(weights: Weights) -> dict[str, torch.Tensor]:
    """Complete in the first process only."""
    state: dict[str, torch.Tensor] = {}
    for name, tensor in _exported_weights(weights):
        if PartialState().is_main_process:
            state |= dict.fromkeys(weights._aliases.get(name, [name]), tensor)
    return state | _saved_buffers(weights.model)


def _saved_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{key}".lstrip("."): buffer.cpu()
        for prefix, module in model.named_modules()
        for key, buffer in module.named_buffers(recurse=False)
        if key not in module._non_persistent_buffers_set
    }


def _save_model(model: Any, state: dict[str, torch.Tensor], processor: Any, folder: Path) -> None:
    buffers = dict(model.named_buffers())  # these may hold infinite bounds on purpose
    _refuse_non_finite({name: tensor for name, tensor in state.items() if name not in buffers})
    with _as_own_class(model):
        model.save_pretrained(folder, state_dict=state, max_shard_size="5GB")
    if processor is not None:
        processor.save_pretrained(folder)


@contextlib.contextmanager
def _as_own_class(model: Any) -> Iterator[None]:
    """FSDP gives a model a subclass, whose name and source file would be saved as the model's own code."""
    present, model.__class__ = type(model), _own_class(model)
    try:
        yield
    finally:
        model.__class__ = present


def _refuse_non_finite(tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not _is_finite(tensor):
            raise RunError(
                f"{name} is not finite, so nothing was saved. Try a lower --learning_rate, or bf16 for fp16."
            )
