"""Finds a model's files, in a folder or at one commit on the Hub."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import cached_file

from common.args import TrainingArguments
from common.base.errors import UsageError

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def resolve_revision(args: TrainingArguments) -> str | None:
    """The commit that --model_revision names now, or None for a folder."""
    source = args.model_name_or_path
    if Path(source).exists():
        if args.model_revision:
            raise UsageError(f"--model_revision has no effect on {source}, which is not on the Hub. Remove it.")
        return None
    try:
        config = cached_file(source, "config.json", cache_dir=args.cache_dir, revision=args.model_revision)
    except (OSError, ValueError) as error:
        raise not_loaded("model_name_or_path", source, error) from error
    return Path(config).parent.name if config else None  # the cache has a folder for each commit


def processor_files(args: TrainingArguments) -> dict[str, bytes]:
    """The files that the model's processor has beside its tokenizer's. To copy them needs no image library."""
    names = [*_PROCESSOR_FILES] if args.chat_template else [*_PROCESSOR_FILES, "chat_template.json"]
    paths = {name: _optional_file(args.model_name_or_path, name, args) for name in names}
    return {name: path.read_bytes() for name, path in paths.items() if path}


def spare_tensors(model: Any, source: str, args: TrainingArguments) -> dict[str, torch.Tensor]:
    """Parts of the model that transformers leaves in the files on purpose, such as Qwen3.5's draft head, mapped."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or []
    own = list(model.state_dict())
    patterns = [pattern for pattern in patterns if not any(re.search(pattern, name) for name in own)]
    names = ["model.safetensors"] if patterns else []
    if patterns and (index := _optional_file(source, "model.safetensors.index.json", args)):
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    spare: dict[str, torch.Tensor] = {}
    for path in filter(None, (_optional_file(source, name, args) for name in names)):
        with safe_open(path, "pt") as file:
            keys = file.keys()
            spare |= {key: file.get_tensor(key) for key in keys if re.search("|".join(patterns), key)}
    if not any(key.endswith(".weight") for key in spare):  # just an old version's buffers
        return {}
    keeps_its_name = revert_weight_conversion(model, dict(spare)).keys() == spare.keys()  # as `save_pretrained` would
    return spare if keeps_its_name else {}


def _optional_file(source: str, name: str, args: TrainingArguments) -> Path | None:
    path = cached_file(
        source,
        name,
        cache_dir=args.cache_dir,
        revision=args.model_revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(path) if path else None


def hub_options(args: TrainingArguments, source: str) -> dict[str, Any]:
    return {
        "cache_dir": args.cache_dir,
        "trust_remote_code": args.trust_remote_code,
        "revision": args.model_revision if source == args.model_name_or_path else None,
    }


def not_loaded(flag: str, source: str, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(f"--{flag} {source} comes with its own code. If you trust it, pass --trust_remote_code.")
    where = "cannot be loaded" if Path(source).is_dir() else "is not a folder, and cannot be loaded from the Hub"
    # An OSError gives its address and remedy after the first line. Other errors go on to list every model type.
    reason = " ".join(str(error).split()) if isinstance(error, OSError) else first_line(error)
    if "gated repo" in reason:
        reason += "\nOnce you have access, run `hf auth login`, or set HF_TOKEN."
    return UsageError(f"--{flag} {source} {where}: {reason}")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
