"""Writes the trained weights as an ordinary transformers model, with any LoRA adapters merged in and beside it."""

import contextlib
import copy
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from safetensors.torch import load_file, save_file
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.pytorch_utils import Conv1D

from common.args import TrainingArguments
from common.base import RunError
from common.base.distributed import on_main
from common.base.files import staging
from common.ema import Ema
from common.freezing import Weights
from common.freezing.layers import head_names
from common.freezing.policy import FLOAT_DTYPES
from common.freezing.storage import is_finite, round_into
from common.model.base_files import config_files, licence_files, processor_files, with_dtype
from common.model.conversions import taking_conversions
from common.model.loading import own_class, settle_generation
from common.model.lora import expert_factors

from .model_files import RECORD, install_model, remove_model_folder


def prepare_export(model: Any, processor: Any, args: TrainingArguments) -> None:
    """Make all of an export's files but the weights. Before the first step, since the base may be gone by the last."""
    if hasattr(model, "export_files"):
        return
    settle_generation(model, processor)
    model.export_files, base = {}, args.source()
    on_main(lambda: model.export_files.update(config_files(model, own_class(model).__name__, base)))
    on_main(lambda: model.export_files.update(processor_files(processor, base, args.tokenizer_source())))
    on_main(lambda: model.export_files.update(licence_files(base)))
    on_main(lambda: args.licence)  # is kept for the card


def export_model(
    weights: Weights, ema: Ema, processor: Any, args: TrainingArguments, folder: Path | None = None
) -> None:
    """Write the model with its tokenizer or processor to --output_dir, and the averaged one to `ema/` in it.

    In another `folder` it keeps the dtype of training, since a resume may change --export_dtype before `copy_export`.
    """
    dtype = weights.policy.dtype if folder else _export_dtype(weights, args)
    folder = folder or Path(args.output_dir)
    prepare_export(weights.model, processor, args)
    if ema.enabled:
        with ema.applied():
            _export(weights, folder / "ema", dtype, args)
    _export(weights, folder, dtype, args)
    if not ema.enabled:
        on_main(lambda: remove_model_folder(folder / "ema"))  # that of a run which this one replaces


def copy_export(source: Path, folder: Path, weights: Weights, args: TrainingArguments) -> None:
    """Install in `folder` what `export_model` wrote to `source`."""
    if (source / "ema").exists():
        copy_export(source / "ema", folder / "ema", weights, args)
    with staging(folder, "the-model") as scratch:
        shutil.copytree(source, scratch, ignore=shutil.ignore_patterns("ema", RECORD), dirs_exist_ok=True)
        _convert(source, scratch, _export_dtype(weights, args), weights)
        install_model(scratch, folder)
    if not (source / "ema").exists():
        remove_model_folder(folder / "ema")


def _export_dtype(weights: Weights, args: TrainingArguments) -> torch.dtype:
    return FLOAT_DTYPES[args.export_dtype] if args.export_dtype else weights.policy.dtype


def _convert(source: Path, folder: Path, dtype: torch.dtype, weights: Weights) -> None:
    """`folder` is a copy of `source`. Its own shards are not read, since Windows replaces no file that is mapped."""
    config = (folder / "config.json").read_bytes()
    restated = with_dtype(config, str(dtype).removeprefix("torch."))
    if restated == config:
        return
    kept = saved_buffers(weights.model) | getattr(weights.model, "fp32_weights", {})
    kept = revert_weight_conversion(weights.model, kept)  # by their names in the files
    for shard in sorted(source.glob("model*.safetensors")):
        state = load_file(shard)
        for name, tensor in state.items():
            if tensor.is_floating_point() and name not in kept:
                state[name] = round_into(weights.host.empty(tensor.shape, dtype), tensor, name, weights.device)
                refuse_non_finite({name: state[name]})
        save_file(state, folder / shard.name, metadata={"format": "pt"})
    (folder / "config.json").write_bytes(restated)


def _export(weights: Weights, folder: Path, dtype: torch.dtype, args: TrainingArguments) -> None:
    state, adapter = exported_state_dict(weights, dtype), _adapter_state(weights)

    def write() -> None:
        with staging(folder, "the-model") as scratch:
            with taking_conversions(weights.host):
                save_model(weights.model, state, scratch)
            if adapter:
                _save_adapter(weights.model, adapter, scratch / "adapter", args)
            install_model(scratch, folder)

    on_main(write)


def _adapter_state(weights: Weights) -> dict[str, torch.Tensor]:
    """LoRA's weights under peft's names, with the embeddings and the head if rows of them have trained."""
    if not hasattr(weights.model, "peft_config"):
        return {}
    names = [name for name in weights.parameters if ".lora_" in name or name in weights.trained_rows]
    return {f"base_model.model.{name.replace('.default.', '.')}": weights.whole(name).cpu() for name in names}


def _save_adapter(model: Any, state: dict[str, torch.Tensor], folder: Path, args: TrainingArguments) -> None:
    """In a folder of its own: transformers would load the base model in place of a merged one that lay beside it."""
    base = Path(args.model_name_or_path)
    config = copy.copy(model.peft_config["default"])
    config.base_model_name_or_path = str(base.resolve()) if base.is_dir() else args.model_name_or_path
    config.revision, config.inference_mode = args.model_revision, True
    if own_class(model) is MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None):
        config.task_type = "CAUSAL_LM"
    if args.add_tokens and model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        # Or peft would tie the head when it grows the embeddings, if the base's config says so.
        config.modules_to_save = [name.removesuffix(".weight") for name in head_names(model)]
    config.save_pretrained(folder)
    save_file(state, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    # peft learns of added tokens from the tokenizer.
    _write(folder, {name: content for name, content in model.export_files.items() if name != "config.json"})


def exported_weights(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """Each whole weight, with its adapter merged in, one at a time and wherever it lies, on rank 0 alone.

    Under --fsdp the others must call this too, since they hold the shards.
    """
    is_main = PartialState().is_main_process
    if not (is_main or weights.policy.sharded):
        return
    weights.drop_copies()
    scale = adapter_scale(weights.model)
    for name in (name for name in weights.parameters if ".lora_" not in name):
        merged = merge_adapter(name, weights.whole, weights.model, scale, weights.policy.dtype)
        if is_main:
            yield merged


def exported_state_dict(weights: Weights, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """On the host, and complete on rank 0 only. Copies go where the weights are offloaded."""
    state: dict[str, torch.Tensor] = {}
    for name, tensor in exported_weights(weights):
        is_merged = name not in weights.parameters
        original = getattr(weights.model, "fp32_weights", {}).get(name)
        if original is not None and original.to(tensor).equal(tensor):  # it has not trained
            tensor = original
        elif not tensor.is_cpu or tensor.dtype != dtype or (is_merged and weights.policy.frozen_device):
            tensor = round_into(weights.host.empty(tensor.shape, dtype), tensor, name, weights.device)
        state |= dict.fromkeys(weights.aliases.get(name, [name]), tensor)
    return state | saved_buffers(weights.model)


def saved_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{prefix}.{key}".lstrip("."): buffer.cpu()
        for prefix, module in model.named_modules()
        for key, buffer in module.named_buffers(recurse=False)
        if key not in module._non_persistent_buffers_set
    }


def save_model(model: Any, state: dict[str, torch.Tensor], folder: Path) -> None:
    buffers = dict(model.named_buffers())  # these may hold infinite bounds on purpose
    refuse_non_finite({name: tensor for name, tensor in state.items() if name not in buffers})
    with as_own_class(model):
        model.save_pretrained(folder, state_dict=getattr(model, "spare_tensors", {}) | state, max_shard_size="5GB")
    dtypes = [tensor.dtype for name, tensor in state.items() if name not in buffers]
    save_configs(model, folder, min(dtypes, key=lambda dtype: dtype.itemsize))


def save_configs(model: Any, folder: Path, dtype: torch.dtype) -> None:
    """All but the weights, which have `dtype`."""
    if model.is_remote_code():
        with as_own_class(model):
            custom_object_save(model, folder)
    config = with_dtype(model.export_files["config.json"], str(dtype).removeprefix("torch."))
    _write(folder, model.export_files | {"config.json": config})


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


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


def merge_adapter(
    name: str, read: Callable[[str], torch.Tensor], model: torch.nn.Module, scale: float | None, dtype: torch.dtype
) -> tuple[str, torch.Tensor]:
    """The name and the value of a weight in the model without adapters. A merge runs where the adapters are."""
    path, _, key = name.rpartition(".")
    layer = path.replace(".base_layer", "")
    if scale is None or layer == path:
        return name, read(name)
    module = model.get_submodule(layer)
    module = module.get_base_layer() if hasattr(module, "lora_A") else module  # type: ignore[operator]
    stacks = [own for own, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3]
    if key not in (stacks or ["weight"]):
        return f"{layer}.{key}", read(name)
    # Each stack of experts has an adapter of its own, which wraps those of the stacks before it.
    adapter = layer + ".base_layer" * (stacks[::-1].index(key) if stacks else 0)
    down, up = (read(f"{adapter}.lora_{part}.default.weight").float() for part in "AB")
    if stacks:
        update = torch.bmm(*expert_factors(down, up, module, len(getattr(module, key))))
    else:
        update = (up @ down).T if isinstance(module, Conv1D) else up @ down
    exact = update.mul_(scale).add_(read(name).to(update.device, dtype))
    return f"{layer}.{key}", round_into(exact.new_empty(exact.shape, dtype=dtype), exact, seed=name)
