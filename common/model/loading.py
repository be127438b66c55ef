"""Loads configs, tokenizers and models."""

import copy
import hashlib
import re
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState, init_empty_weights
from accelerate.utils import set_seed
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from common.args import TrainingArguments
from common.base.errors import UsageError, is_out_of_memory
from common.data.text.template import stop_token_ids
from common.freezing.layers import parameter_aliases, replace_parameter
from common.freezing.policy import StoragePolicy
from common.freezing.storage import lazy_weight, require_finite


def load_config(args: TrainingArguments, longest_default: int = 2048) -> PreTrainedConfig:
    """The model's config. Also settles `args.max_length` against the model's limit."""
    try:
        config = AutoConfig.from_pretrained(args.model_name_or_path, **_hub_options(args))
    except (OSError, ValueError) as error:
        raise _not_loaded("model_name_or_path", args.model_name_or_path, error) from error
    if getattr(config, "quantization_config", None):
        raise UsageError(
            f"--model_name_or_path {args.model_name_or_path} is already quantised, so its weights cannot train. "
            "Give the unquantised model; --frozen_dtype int8 or nf4 stores it small."
        )
    if args.frozen_device and "frozen_dtype" not in args.given and StoragePolicy(args).frozen == "fp32":
        args.frozen_dtype = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(config.dtype, "fp32")  # type: ignore[attr-defined]
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if args.max_length is None:
        args.max_length = min(limit, longest_default) if limit > 0 else longest_default
    elif 0 < limit < args.max_length:
        raise UsageError(f"--max_length {args.max_length} is more than the model's {limit} positions. Lower it.")
    return config


def load_tokenizer(args: TrainingArguments) -> PreTrainedTokenizerBase:
    flag, source = ("tokenizer", args.tokenizer) if args.tokenizer else ("model_name_or_path", args.model_name_or_path)
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, **_hub_options(args))
    except (OSError, ValueError, ImportError) as error:
        raise _not_loaded(flag, source, error) from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # without its files, transformers builds an empty one
        raise UsageError(f"--{flag} {source} has no tokenizer files. Name a tokenizer with --tokenizer.")
    return tokenizer


def empty_model(auto_class: Any, config: PreTrainedConfig, args: TrainingArguments) -> PreTrainedModel:
    """The model's structure without weights, for whatever can be checked or planned before they load."""
    options = {"dtype": StoragePolicy(args).dtype, "trust_remote_code": args.trust_remote_code}
    if args.attn_implementation:
        options["attn_implementation"] = args.attn_implementation
    try:
        with torch.device("meta"):
            return auto_class.from_config(copy.deepcopy(config), **options)
    except (ValueError, ImportError) as error:
        attention = f" with --attn_implementation {args.attn_implementation}" if args.attn_implementation else ""
        raise UsageError(
            f"--model_name_or_path {args.model_name_or_path} cannot be built as {auto_class.__name__}{attention}: "
            f"{_first_line(error)}"
        ) from error


def load_model(empty: PreTrainedModel, args: TrainingArguments, checkpoint: Path | None = None) -> PreTrainedModel:
    """The model with its weights, on the host. With --fsdp only the first process reads them."""
    set_seed(args.seed)  # weights that the files lack start alike in every process
    policy = StoragePolicy(args)
    if args.fsdp and not PartialState().is_main_process:
        with torch.device("meta"):
            return type(empty)._from_config(copy.deepcopy(empty.config), dtype=policy.dtype)
    model = read_model(empty, args, checkpoint, "auto" if policy.loads_lazily else policy.dtype)
    if policy.loads_lazily:
        return _converted_lazily(model, policy.dtype)
    for name, parameter in model.named_parameters():
        # Parameters only: rotary frequencies are buffers, and must stay in fp32.
        parameter.data = parameter.data.to(policy.dtype)
        require_finite(name, parameter.data)
    return model


def _converted_lazily(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """The model as if it had loaded in `dtype`, while its weights stay in the mapped files."""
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
        replace_parameter(model, aliases, lazy_weight(weight, dtype, weight.device))
    return model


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
    try:
        return model_class.from_pretrained(
            checkpoint or args.model_name_or_path,
            config=config,
            dtype=dtype,
            cache_dir=args.cache_dir,
            attn_implementation=args.attn_implementation,
            use_safetensors=True if checkpoint else None,
        )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _not_loaded("model_name_or_path", args.model_name_or_path, error) from error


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


def _hub_options(args: TrainingArguments) -> dict[str, Any]:
    return {"cache_dir": args.cache_dir, "trust_remote_code": args.trust_remote_code}


def _not_loaded(flag: str, source: str, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(f"--{flag} {source} comes with its own code. If you trust it, pass --trust_remote_code.")
    where = "cannot be loaded" if Path(source).is_dir() else "is not a folder, and cannot be loaded from the Hub"
    return UsageError(f"--{flag} {source} {where}: {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
