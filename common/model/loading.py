"""Loads configs, tokenizers and models."""

import contextlib
import copy
import functools
import hashlib
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate import PartialState, init_empty_weights
from accelerate.utils import set_seed
from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from common.args import TrainingArguments
from common.base.distributed import on_main
from common.base.errors import UsageError, is_out_of_memory
from common.base.hub import Source, briefly
from common.data.text.template import stop_token_ids
from common.freezing.host import HostAllocator
from common.freezing.layers import parameter_aliases, replace_parameter
from common.freezing.policy import StoragePolicy
from common.freezing.storage import lazy_weight, require_finite

from . import weight_files
from .added_tokens import added_tokens, grow_tables, read_tokenizer, start_embeddings, token_tables
from .conversions import taking_conversions

_UNPACKED = ("mxfp4", "fp8")  # some models are published in these formats alone


def load_config(args: TrainingArguments, longest_default: int | None = None) -> PreTrainedConfig:
    """The model's config. Also resolves the flags that depend on it, and checks --max_length against its limit.

    A script that wants long rows cut by default gives that length as `longest_default`.
    """
    weight_files.refuse_adapter(args.source())
    if not args.is_frozen:
        args.model_revision = on_main(args.source().commit)
    source = args.source()
    config = source.load(AutoConfig)
    tied = [part for part in (config, config.get_text_config()) if getattr(part, "tie_word_embeddings", False)]
    if tied and weight_files.has_own_head(source, download=not args.dry_run):
        for part in tied:
            part.tie_word_embeddings = False
    if packing := getattr(config, "quantization_config", None):
        if packing.get("quant_method") not in _UNPACKED:
            raise UsageError(
                f"--model_name_or_path {args.model_name_or_path} is already quantised, so its weights cannot train. "
                "Give the unquantised model; --frozen_dtype int8 or nf4 stores it small."
            )
        del config.quantization_config  # `read_model` unpacks the weights, and they are saved unpacked
    files_dtype: Any = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(config.dtype)
    is_default = args.frozen_dtype == "fp32" and "frozen_dtype" not in args.given and not args.resumed
    if args.frozen_device and is_default and files_dtype:
        args.frozen_dtype = files_dtype
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if args.max_length is None and longest_default:
        args.max_length = min(limit, longest_default) if limit > 0 else longest_default
    elif 0 < limit < (args.max_length or 0):
        raise UsageError(f"--max_length {args.max_length} is more than the model's {limit} positions. Lower it.")
    return config


def load_tokenizer(args: TrainingArguments) -> PreTrainedTokenizerBase:
    return read_tokenizer(args.tokenizer_source(), args.add_tokens or (), args.chat_template)[0]


def empty_model(auto_class: Any, config: PreTrainedConfig, args: TrainingArguments) -> PreTrainedModel:
    """The model's structure without weights, for whatever can be checked or planned before they load."""
    if auto_class in (AutoModelForCausalLM, AutoModelForImageTextToText) and config.is_encoder_decoder:
        raise UsageError(
            f"--model_name_or_path {args.model_name_or_path} is not causal: {config.model_type} has an encoder and a "
            "decoder. Give a decoder-only model."
        )
    if auto_class is AutoModelForCausalLM:
        auto_class = _class_for_text(config, args)
    options: dict[str, Any] = {"dtype": StoragePolicy(args).dtype}
    if args.attn_implementation:
        options["attn_implementation"] = args.attn_implementation
    build = functools.partial(auto_class.from_config, trust_remote_code=False)
    if args.trust_remote_code and auto_class.__name__ in getattr(config, "auto_map", {}):
        build = _remote_class(auto_class, config, args.source())._from_config
    try:
        with torch.device("meta"):
            model = build(copy.deepcopy(config), **options)
    except (ValueError, ImportError) as error:
        attention = f" with --attn_implementation {args.attn_implementation}" if args.attn_implementation else ""
        raise UsageError(
            f"--model_name_or_path {args.model_name_or_path} cannot be built as {auto_class.__name__}{attention}: "
            f"{briefly(error)}"
        ) from error
    weight_files.as_buffers(model, [name for name, weight in model.named_parameters() if not weight.requires_grad])
    added = added_tokens(args)
    with torch.device("meta"):
        grow_tables(model, added)
    return model


def _remote_class(auto_class: Any, config: PreTrainedConfig, source: Source) -> Any:
    """What `from_config` does for a model with its own code, except that it would take the code of `main`."""
    model_class = source.remote_class(config.auto_map[auto_class.__name__])
    if not type(config).__module__.startswith("transformers."):
        auto_class.register(type(config), model_class, exist_ok=True)
    model_class.register_for_auto_class(auto_class)
    return add_generation_mixin_to_remote_model(model_class)


def _class_for_text(config: PreTrainedConfig, args: TrainingArguments) -> Any:
    """A multimodal model stays whole, where `AutoModelForCausalLM` would drop its other towers, or refuse it."""
    own_code = args.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if own_code or config.get_text_config() is config:
        return AutoModelForCausalLM
    # Its files, or the checkpoint that is resumed, may hold the language model alone.
    language_model = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if language_model and language_model.__name__ in [*(config.architectures or []), args.resumed.get("model_class")]:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForMultimodalLM if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING else AutoModelForCausalLM


def load_model(empty: PreTrainedModel, args: TrainingArguments, checkpoint: Path | None = None) -> PreTrainedModel:
    """The model with its weights, on the host. With --fsdp only rank 0 reads them."""
    set_seed(args.seed)  # weights that the files lack start alike on every rank
    policy = StoragePolicy(args)
    if args.fsdp and not PartialState().is_main_process:
        with torch.device("meta"):
            model = type(empty)._from_config(copy.deepcopy(empty.config), dtype=policy.dtype)
        weight_files.as_buffers(model, dict(empty.named_buffers()))
        return model
    if policy.loads_lazily(empty):
        return converted_lazily(read_model(empty, args, checkpoint, "auto"), policy.dtype)
    model = read_model(empty, args, checkpoint, policy.dtype)
    for name, parameter in model.named_parameters():
        # Parameters only: rotary frequencies are buffers, and must stay in fp32.
        parameter.data = parameter.data.to(policy.dtype)
        require_finite(name, parameter.data)
    return model


def converted_lazily(model: PreTrainedModel, dtype: torch.dtype, device: torch.device | None = None) -> PreTrainedModel:
    """The model as if it had loaded in `dtype`, on `device`, while its weights stay in the mapped files."""
    if model.dtype != dtype:
        with init_empty_weights(include_buffers=False):
            built = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
        saved = model.state_dict().keys()
        for name, buffer in built.named_buffers():  # some are computed in the dtype of loading, as Gemma's scale is
            module, _, key = name.rpartition(".")
            setattr(
                model.get_submodule(module), key, model.get_buffer(name).to(buffer.dtype) if name in saved else buffer
            )
    for name, aliases in parameter_aliases(model).items():
        weight = model.get_parameter(name).detach()
        require_finite(name, weight)
        replace_parameter(model, aliases, lazy_weight(weight, dtype, device or weight.device))
    return model


def require_trained(
    model: PreTrainedModel, trained: Collection[str], rows: Collection[str], args: TrainingArguments
) -> None:
    """Refuse a run that would not train what is new. `rows` names those of `trained` in which only some rows do."""
    if args.add_tokens and token_tables(model).keys() - trained:
        raise UsageError("--add_tokens needs embeddings that train, and this script keeps them frozen.")
    untrained = [name for name in getattr(model, "new_weights", []) if name not in trained or name in rows]
    if untrained and not args.resumed:
        raise UsageError(
            f"The model's files lack {untrained[0]}, and this run would leave it random. Give a model that has it, "
            "or let it train: do not freeze the embeddings or the projector."
        )


def settle_generation(model: PreTrainedModel, processor: Any) -> None:
    """Make the model stop where training ends an answer, here and in whatever loads its export."""
    if not model.can_generate():
        return
    config = model.generation_config
    own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    if added := [token for token in stop_token_ids(processor) if token not in own]:
        config.eos_token_id = [token for token in own + added if token is not None]
    try:
        config.validate(strict=True)
    except ValueError as error:  # transformers loads options that have no effect, yet refuses to save them
        for option in re.findall(r"^- `(\w+)`:", str(error), re.MULTILINE):
            setattr(config, option, None)
        config.validate(strict=True)  # now, and not at the first save


def own_class(model: PreTrainedModel) -> Any:
    return next(cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP"))


def read_model(empty: PreTrainedModel, args: TrainingArguments, checkpoint: Path | None, dtype: Any) -> PreTrainedModel:
    # The class and config are the base model's, so that no code comes from a checkpoint.
    model_class = own_class(empty)
    config = copy.deepcopy(empty.config)
    config.dtype = config._attn_implementation = None
    source, added = (args.source(str(checkpoint)), {}) if checkpoint else (args.source(), added_tokens(args))
    weight_files.refuse_adapter(source)
    if added:  # the tables grow once they are read
        saved = source.load(AutoConfig)
        sizes = saved.get_text_config().to_dict()
        config.get_text_config().update({key: size for key, size in sizes.items() if key.startswith("vocab_size")})
    if packing := source.json("config.json").get("quantization_config"):
        config.quantization_config = packing | {"dequantize": True}
    try:
        with _mapping_files(empty, args), taking_conversions(HostAllocator(args.frozen_device, args.output_dir)):
            model, outcome = model_class.from_pretrained(
                source.name,
                config=config,
                dtype=dtype,
                attn_implementation=args.attn_implementation,
                use_safetensors=True if checkpoint else None,
                use_kernels=False,  # or `train()` and `eval()` fetch kernels from the Hub, and undo the lean ops
                output_loading_info=True,
                cache_dir=source.cache_dir,
                revision=source.revision,
            )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise source.not_loaded(error) from error
    if packing:  # or transformers 5.17 would undo the unpacking as it saves, and lose the experts
        model._weight_conversions = None
    unused = outcome["unexpected_keys"]
    model.new_weights = weight_files.new_weights(model, outcome["missing_keys"], unused, source.name)
    if not args.resumed:  # a run that has begun is not turned away
        weight_files.refuse_unread(model, unused, source.name)
        if token_tables(model).keys() - token_tables(empty).keys():
            raise UsageError(f"{source} has a head of its own. Set tie_word_embeddings to false in its config.json.")
    weight_files.as_buffers(model, dict(empty.named_buffers()))
    # The export has these as they are here, unless they train.
    in_fp32 = {name: weight.detach() for name, weight in weight_files.needs_fp32(model).items()}
    model.fp32_weights = {name: weight for name, weight in in_fp32.items() if (weight.bfloat16() != weight).any()}
    model.spare_tensors = {} if packing else weight_files.spare_tensors(model, source)  # saved again as they are
    if added:
        dtypes = saved.dtype or torch.float32, StoragePolicy(args).dtype
        start_embeddings(model, added, min(dtypes, key=lambda one: one.itemsize))
    return model


def _mapping_files(empty: PreTrainedModel, args: TrainingArguments) -> contextlib.AbstractContextManager:
    """On Windows transformers reads all weights into RAM, which suits only a model that will train there."""
    stays_in_ram = PartialState().device.type == "cpu" and not StoragePolicy(args).loads_lazily(empty)
    if sys.platform != "win32" or stays_in_ram:
        return contextlib.nullcontext()
    return patch("transformers.modeling_utils.safe_open", lambda path, *_, **__: safe_open(path, "pt"))


def model_fingerprint(args: TrainingArguments) -> str:
    """Tells models apart without reading them whole, wherever a folder has been moved."""
    folder = Path(args.model_name_or_path)
    if not folder.is_dir():
        return args.model_name_or_path
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        with path.open("rb") as file:
            for sample in range(64):
                file.seek(path.stat().st_size * sample // 64)
                digest.update(file.read(16384))
    return f"a folder with content {digest.hexdigest()[:12]}"
