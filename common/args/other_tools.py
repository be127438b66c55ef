"""What the flags of transformers, TRL, LMFlow, axolotl and QRotaryTraining mean here.

In the table, `--flag` is the same setting under our name, and `--flag value` is that fixed value. An empty text skips
the name. Any other text is advice for an error message, unless the value is false, which asks for nothing.
A dict chooses among these by the value, with `*` for any other.
"""

import contextlib
import difflib
import re
from dataclasses import Field
from typing import Any

from common.base import UsageError

from .values import boolean, convert

_SWITCH = dict.fromkeys(["true", "yes", "on", "1", "1.0"], "true")
_SWITCH |= dict.fromkeys(["false", "no", "off", "0", "0.0", "", "[]", "{}"], "false")
_ADAM, _ADAM_8BIT = "--optim adamw", "--optim adamw_8bit"
_UNSUPPORTED = "not supported"
_UNKNOWN = "Unknown to this script. See --help."
_ADAPTER = {"use_peft", "use_lora", "adapter"}
_EVAL_STRATEGY = {"eval_strategy", "evaluation_strategy"}

_TABLE: dict[str, str | dict[str, str]] = {
    # The same setting. Names that share a meaning share a key.
    "base_model": "--model_name_or_path",
    "tokenizer_name tokenizer_config": "--tokenizer",
    "dataset_name train_file": "--dataset",
    "dataset_config_name": "--dataset_config",
    "dataset_train_split": "--dataset_split",
    "dataset_test_split": "--eval_dataset_split",
    "validation_file eval_dataset_path": "--eval_dataset",
    "val_set_size": "--eval_dataset_size",
    "dataset_text_field": "--text_column",
    "dataset_chat_template chat_template_jinja": "--chat_template",
    "sequence_len max_seq_length model_max_length": "--max_length",
    "train_on_inputs": "--train_on_prompt",
    "num_epochs": "--num_train_epochs",
    "micro_batch_size": "--per_device_train_batch_size",
    "eval_batch_size": "--per_device_eval_batch_size",
    "optimizer": "--optim",
    "lr_scheduler": "--lr_scheduler_type",
    "lora_rank": "--lora_r",
    "reshufle_steps": "--reshuffle_steps",
    "warmup_ratio": {"true": "use --warmup_steps with the run's number of steps", "*": "--warmup_steps"},
    # Values and switches that stand for one of ours.
    "optim": dict.fromkeys(["adamw_torch", "adamw_torch_fused", "adamw_hf", "paged_adamw_32bit"], _ADAM)
    | dict.fromkeys(["adamw_bnb_8bit", "paged_adamw_8bit"], _ADAM_8BIT),
    "bf16": {"auto": "--mixed_precision auto"},
    "torch_dtype dtype": {
        "auto": "",
        "float32": "--mixed_precision no",
        "bfloat16": "--mixed_precision bf16",
        "float16": "--mixed_precision fp16",
    },
    "fsdp": {"false": "", **dict.fromkeys(["full_shard", "full_shard auto_wrap"], "--fsdp true")},
    "max_steps": {"-1": "--max_steps none"},
    "eval_steps": {"-1": "--eval_steps 0"},
    "resume auto_resume_from_checkpoints": {"true": "--resume_from_checkpoint auto", "false": ""},
    "use_lisa": {"true": "--method lisa", "false": "--method full"},
    "use_peft use_lora": {"true": "--method lora"},
    "adapter": {"lora": "--method lora", "qlora": "--method lora --frozen_dtype nf4"},
    "quantize load_in_8bit": {"true": "--frozen_dtype int8", "false": ""},
    "load_in_4bit": {"true": "--frozen_dtype nf4", "false": ""},
    "use_flash_attention flash_attention": {"true": "--attn_implementation flash_attention_2", "false": ""},
    "sdp_attention": {"true": "--attn_implementation sdpa", "false": ""},
    "save_strategy": {"steps": "", "false": "--save_steps 0", "*": "use --save_steps with a number of steps"},
    "eval_strategy evaluation_strategy": {
        "steps": "",
        "false": "--eval_steps 0",
        "*": "use --eval_steps with a number of steps",
    },
    "logging_strategy": {"steps": "", "*": "use --logging_steps with a number of steps"},
    # What a run does in any case.
    "do_train": {"true": "", "false": "use --eval_only"},
    "disable_group_texts": {"true": "", "false": "rows stay apart; --max_batch_tokens fills micro-batches"},
    "metric_for_best_model": {"loss": "", "eval_loss": "", "*": "the best model is chosen by held-out loss"},
    "greater_is_better": "the best model is chosen by held-out loss",
    "lora_target_linear": {"true": "", "false": "adapters go on every linear layer of the blocks"},
    "lora_target_modules": {"all-linear": "", "*": "adapters go on every linear layer of the blocks"},
    "average_tokens_across_devices": {"true": "", "false": "every target token of a step weighs the same"},
    "train_sampling_strategy": {"random": "", "*": "rows are shuffled; --max_batch_tokens fills micro-batches"},
    "dataloader_in_order": {"true": "", "false": "the order of the rows follows from --seed"},
    # No bearing on the result.
    "eval_on_start prediction_loss_only eval_do_concat_batches eval_use_gather_object batch_eval_metrics": "",
    "log_on_each_node log_level_replica logging_nan_inf_filter include_num_input_tokens_seen skip_memory_metrics": "",
    "ddp_backend ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph torch_empty_cache_steps use_cache": "",
    "dataloader_persistent_workers length_column_name label_names hub_strategy project enable_jit_checkpoint": "",
    "do_eval run_name logging_dir logging_first_step log_level disable_tqdm save_safetensors strict": "",
    "ddp_timeout ddp_find_unused_parameters local_rank dataloader_pin_memory dataloader_prefetch_factor": "",
    "remove_unused_columns overwrite_cache preprocessing_num_workers dataset_num_proc dataset_processes": "",
    "dataset_prepared_path data_from_hub dataset_type model_type tokenizer_type low_cpu_mem_usage noresize": "",
    "tf32 pad_to_sequence_len gradient_checkpointing_kwargs use_liger_kernel eval_accumulation_steps": "",
    "flash_attn_cross_entropy flash_attn_rms_norm flash_attn_fuse_qkv flash_attn_fuse_mlp": "",
    # No exact counterpart.
    "deepspeed fsdp_config": "use --fsdp to shard, or --max_memory to fit a GPU",
    "packing sample_packing eval_sample_packing group_by_length": "--max_batch_tokens joins rows without padding",
    "conversation_template": "the tokenizer's chat template is used; --chat_template takes another, as Jinja",
    "source_max_len target_max_len": "--max_length limits prompt and answer together",
    "evals_per_epoch": "use --eval_steps with a number of steps",
    "saves_per_epoch": "use --save_steps with a number of steps",
    "special_tokens tokens": "the tokenizer's own are used; --add_tokens adds new ones",
    "eval_prompt predict_with_generate do_predict": "--eval_generate answers the held-out prompts",
    "wandb_project wandb_entity wandb_name": "use --report_to wandb, with wandb's environment variables",
    "hub_always_push": "--push_to_hub uploads once, at the end",
    "hub_token": "run `hf auth login`, or set HF_TOKEN",
    "data_seed": {"*": "--seed also sets the order of the rows"},
    "save_only_model": "--save_steps 0 writes no checkpoints",
    "auto_find_batch_size": "use --max_memory",
    "use_cpu no_cuda": "set ACCELERATE_USE_CPU=true",
    "lora_dropout lora_model_dir neftune_noise_alpha label_smoothing_factor dataloader_drop_last": _UNSUPPORTED,
    "optim_args bf16_full_eval fp16_full_eval eval_delay save_on_each_node ignore_data_skip debug": _UNSUPPORTED,
    "full_determinism include_for_metrics restore_callback_states_from_checkpoint": _UNSUPPORTED,
}
_MEANINGS = {name: meaning for names, meaning in _TABLE.items() for name in names.split()}
_CLOSE = 0.85  # a slip of a letter or two; a further guess would send the user to another setting


def translate(
    in_file: dict[str, Any], command: dict[str, Any], flags: dict[str, Field], config: str | None
) -> tuple[dict[str, Any], dict[str, Any], str]:
    """The values that the file `config` and the command line each give the fields, and a notice of what was done.

    `flags` holds the field of each name that the script has. All problems are raised at once, so one edit mends them.
    """
    configured: dict[str, Any] = {}
    typed: dict[str, Any] = {}
    renamed, skipped, problems = [], [], []
    every = in_file | command
    for given, values, dashes, place in [(in_file, configured, "", f" in {config}"), (command, typed, "--", "")]:
        overruled = _overruled(given)
        for name, value in given.items():
            try:
                ours = [] if name in overruled else _ours(name, value, flags, every, dashes)
                for field, new in (item for flag, text in ours for item in _setting(flag, text, flags[flag]).items()):
                    if values.setdefault(field, new) != new:
                        raise UsageError(f"--{field} is set to both {values[field]} and {new}. Keep one.")
            except UsageError as error:
                problems.append(str(error) if name in flags else f"{dashes}{name}{place}: {error}")
            else:
                if not ours:
                    skipped.append(name)
                elif ours != [(name, value)]:
                    renamed.append(f"{name} as " + " ".join(f"--{flag} {text}" for flag, text in ours))
    if len(problems) > 1:
        raise UsageError("\n  ".join([f"{len(problems)} settings need a change:", *problems]))
    if problems:
        raise UsageError(problems[0])
    parts = [f"read {', '.join(renamed)}"] if renamed else []
    parts += [f"skipped {', '.join(skipped)}, as empty or not needed"] if skipped else []
    defaults = ". What you leave unset has this script's default, not another tool's" if renamed else ""
    return configured, typed, f"notice: {'; '.join(parts)}{defaults}" if parts else ""


def _setting(flag: str, value: Any, field: Field) -> dict[str, Any]:
    """The field and the value that a flag, an alias or a shorthand sets. A false shorthand sets none."""
    if stands_for := field.metadata.get("shorthands", {}).get(flag):
        return {field.name: stands_for} if boolean(value, flag) else {}
    return {field.name: convert(value, field)}


def _ours(name: str, value: Any, flags: dict[str, Field], every: dict[str, Any], dashes: str) -> list[tuple[str, Any]]:
    """One setting as the script's own flags, with their values. `every` holds the settings of both sources."""
    meaning, word = _MEANINGS.get(name), _word(value)
    if name in flags:  # a script's own flag wins wherever it takes the value
        try:
            _setting(name, value, flags[name])
            return [(name, value)]
        except UsageError:
            if value is not None and not (isinstance(meaning, dict) and word in meaning):
                raise
    is_set = {key for key, other in every.items() if other is not None}
    is_on = {key for key in is_set if _word(every[key]) != "false"}
    if name in _ADAPTER and (value is None or word == "false"):  # then their tools train everything
        has_lisa = any("lisa" in key for key in is_set) or every.get("method") == "lisa"
        return [("method", "full")] if "method" in flags and not (has_lisa or is_on & _ADAPTER) else []
    if value is None or (name == "do_train" and "eval_only" in is_on):
        return []
    if word == "float32" and is_on & {"bf16", "fp16", "mixed_precision"}:
        return []  # beside those, float32 is only the type of the weights
    if name == "do_eval" and word == "true" and is_on.isdisjoint(["do_train", "eval_only"]):
        raise UsageError("by itself it trains in some tools and not in others. Add --do_train or --eval_only")
    if name in _EVAL_STRATEGY and word == "steps" and "eval_steps" not in is_set:
        return [("eval_steps", every.get("logging_steps") or "500")]  # as Trainer does
    if name in _CONVERTED:
        return _CONVERTED[name](value)
    if meaning is None:
        nearest = difflib.get_close_matches(name, flags, n=1, cutoff=_CLOSE)
        raise UsageError(f"Unknown. Did you mean {dashes}{nearest[0]}?" if nearest else _UNKNOWN)
    is_off = word == "false" and isinstance(meaning, str)
    if isinstance(meaning, dict):
        meaning = meaning.get(word, meaning.get("*", f"takes one of {', '.join(meaning)}"))
    if not re.fullmatch(r"--\w+|(--\w+ \w+ ?)+", meaning):
        if meaning and not is_off:
            raise UsageError(meaning)
        return []
    pairs = re.findall(r"--(\w+) ?(\w*)", meaning)
    if any(flag not in flags for flag, _ in pairs):
        raise UsageError(f"stands for {meaning}, which this script does not have")
    if name in _ADAPTER and not (is_set & {"lora_r", "lora_rank"} and "lora_alpha" in is_set):
        raise UsageError("give --lora_r and --lora_alpha too, since each tool has its own defaults")
    flag, fixed = pairs[0]
    return pairs if fixed else _ours(flag, value, flags, every, dashes)


def _overruled(given: dict[str, Any]) -> set[str]:
    """The names that another of the settings makes void, as it would in their own tool."""
    off = {name for name, value in given.items() if _word(value) == "false"}
    on = {name for name, value in given.items() if value is not None} - off
    conditions = {
        "eval_steps": off & _EVAL_STRATEGY,
        "save_steps": "save_strategy" in off,
        "warmup_ratio": "warmup_steps" in on,
        "warmup_steps": "warmup_steps" in off and given.get("warmup_ratio") is not None,
        "use_lisa": "use_lisa" in off and on & {"method", *_ADAPTER},
    }
    return {name for name, holds in conditions.items() if holds}


def _word(value: Any) -> str:
    return _SWITCH.get(str(value).lower(), str(value).lower())


def _percent(value: Any) -> list[tuple[str, Any]]:
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= float(value) < 100:
            return [("eval_dataset_size", str(float(value) / 100))]
    raise UsageError("takes a number from 0 to below 100")


def _data_sets(entries: Any) -> list[tuple[str, Any]]:
    """axolotl's list. An entry's `type` is not needed, since the columns show the format."""
    names = {"path": "dataset", "name": "dataset_config", "split": "dataset_split"}
    for entry in entries if isinstance(entries, list) else [{}]:
        is_plain = isinstance(entry, dict) and isinstance(entry.get("type", ""), str)
        if not (is_plain and "path" in entry and entry.keys() <= {*names, "type"}):
            raise UsageError("use --dataset for each, with --prompt_column and --response_column if need be")
    given = [key for key in names if any(entry.get(key) for entry in entries)]
    return [(names[key], [str(entry.get(key) or "none") for entry in entries]) for key in given]


_CONVERTED = {"validation_split_percentage": _percent, "datasets": _data_sets}


def own_name(name: str) -> str:
    """Our name for the same setting, if there is one."""
    return str(_MEANINGS.get(name)).removeprefix("--")
