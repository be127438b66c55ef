"""Compares --dry_run with the peak tensor memory of real runs, from loading to export.

    python -m benchmarks.plan_check
    python -m benchmarks.plan_check --model HuggingFaceTB/SmolLM2-135M --cases lisa
    torchrun --nproc_per_node 2 -m benchmarks.plan_check

A GPU reports its own peak. On a CPU, it is the running sum of the allocations and releases that the profiler records.
Under a launcher, the cases are those for several processes. The exit code is 1 if a plan is off by more than 10%.
"""

import argparse
import functools
import json
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from .paper_memory import run_quietly
from .plan_models import save_model, write_rows

TOLERANCE = 0.1


class Case(NamedTuple):
    script: str
    model: str
    flags: dict[str, Any]


_LISA, _LINEAR, _VLM = "train_lisa", "train_random_linear", "train_vlm_layerdecay"
_RECOMPUTE, _ADAM8, _BF16 = {"gradient_checkpointing": True}, {"optim": "adamw_8bit"}, {"mixed_precision": "bf16"}
_FROZEN, _LORA, _FULL = {"freeze_embeddings": True}, {"method": "lora", "lora_r": 8}, {"method": "full"}
_ACCUMULATE = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 1}
_RECIPE = {"config": Path(__file__).parent.parent / "configs/recommended.yaml", "mixed_precision": "no"}
_STREAMED = _RECOMPUTE | {"frozen_device": "disk"}
CASES = {
    "lisa": Case(_LISA, "llama", {}),
    "lisa_checkpointing": Case(_LISA, "llama", _RECOMPUTE),
    "lisa_frozen_embeddings": Case(_LISA, "llama", _FROZEN),
    "lisa_keep_ema": Case(_LISA, "llama", _RECOMPUTE | {"optimizer_state": "keep", "ema_decay": 0.9}),
    "lisa_evaluation": Case(_LISA, "llama", _RECOMPUTE | {"eval_dataset_size": 16, "per_device_eval_batch_size": 16}),
    "lisa_bf16": Case(_LISA, "llama", _BF16),
    "lisa_24gb_recipe": Case(_LISA, "llama", _BF16 | _RECOMPUTE | _ADAM8 | _ACCUMULATE),
    "lisa_12gb_recipe": Case(
        _LISA, "llama", _BF16 | _RECOMPUTE | _ADAM8 | _ACCUMULATE | _FROZEN | {"frozen_dtype": "nf4"}
    ),
    "lisa_gpt2": Case(_LISA, "gpt2", {}),
    "lisa_mixture": Case(_LISA, "mixtral", {}),
    "lisa_mixture_nf4": Case(_LISA, "mixtral", _RECOMPUTE | {"frozen_dtype": "nf4"}),
    "full": Case(_LISA, "llama", _FULL),
    "full_accumulation": Case(_LISA, "llama", _FULL | _ACCUMULATE),
    "full_8bit_checkpointing": Case(_LISA, "llama", _FULL | _ADAM8 | _RECOMPUTE),
    "lora": Case(_LISA, "llama", _LORA),
    "lora_nf4_checkpointing": Case(_LISA, "llama", _LORA | _RECOMPUTE | {"frozen_dtype": "nf4"}),
    "linear": Case(_LINEAR, "llama", {}),
    "linear_stored_fp16": Case(_LINEAR, "llama", {"frozen_dtype": "fp16"}),
    "linear_stored_bf16_checkpointing": Case(_LINEAR, "llama", _RECOMPUTE | {"frozen_dtype": "bf16"}),
    "linear_int8_8bit": Case(_LINEAR, "llama", _RECOMPUTE | _ADAM8 | {"frozen_dtype": "int8"}),
    "linear_nf4": Case(_LINEAR, "llama", {"frozen_dtype": "nf4"}),
    "recipe": Case(_LINEAR, "llama", _RECIPE),
    "recipe_linear_attention": Case(_LINEAR, "qwen3_5", _RECIPE | {"learning_rate": 1e-3, "max_length": 192}),
    "recipe_bf16_passes": Case(_LINEAR, "llama", _RECIPE | _BF16 | {"max_batch_tokens": 128}),
    "recipe_streamed": Case(_LINEAR, "llama", _RECIPE | _STREAMED),
    "recipe_gradients_on_disk": Case(_LINEAR, "llama", _RECIPE | _STREAMED | {"gradient_device": "disk"}),
    "recipe_streamed_activations": Case(_LINEAR, "llama", _RECIPE | _STREAMED | {"offload_activations": True}),
    "recipe_streamed_active_resident": Case(_LINEAR, "llama", _RECIPE | _STREAMED | {"offload_active": False}),
    "lisa_streamed": Case(_LISA, "llama", _STREAMED | {"frozen_dtype": "bf16"}),
    "lora_streamed": Case(_LISA, "llama", _LORA | _STREAMED),
    "chat_recipe_streamed": Case(_VLM, "llava", _STREAMED | {"optim": "adafactor", "max_instant_params": "30%"}),
    "retrieval_grad_cache": Case(
        _VLM,
        "clip",
        {"max_length": 32, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "grad_cache": True},
    ),
    "chat": Case(_VLM, "llava", {}),
    "chat_frozen_vision_ema": Case(_VLM, "llava", _RECOMPUTE | {"freeze_vision": True, "ema_decay": 0.9}),
    "retrieval": Case(_VLM, "clip", {"max_length": 32, "per_device_train_batch_size": 8}),
    "retrieval_checkpointing": Case(_VLM, "clip", _RECOMPUTE | {"max_length": 32, "per_device_train_batch_size": 8}),
}
_ON_HOST = _RECIPE | _RECOMPUTE | {"frozen_device": "cpu", "learning_rate": 1e-3}
GPU_CASES = {
    "recipe_resident": Case(_LINEAR, "llama", _RECIPE | {"learning_rate": 1e-3}),
    "recipe_on_host": Case(_LINEAR, "llama", _ON_HOST),
    "recipe_on_host_in_chunks": Case(
        _LINEAR,
        "llama",
        _ON_HOST | {"offload_activations": True, "max_chunk_tokens": 64, "per_device_train_batch_size": 6},
    ),
    "recipe_in_three_places": Case(
        _LINEAR, "llama", _ON_HOST | {"frozen_device": "disk", "gpu_blocks": 3, "ram_blocks": 3}
    ),
}
LAUNCHED_CASES = {
    "replicated_lisa": Case(_LISA, "llama", {}),
    "sharded_lisa": Case(_LISA, "llama", {"fsdp": True}),
    "sharded_full_checkpointing": Case(_LISA, "llama", _FULL | _RECOMPUTE | {"fsdp": True}),
}


def peak_tensor_bytes(script: str, flags: dict[str, Any]) -> int:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run_quietly(script, flags)
        return torch.cuda.max_memory_allocated() - before
    with (
        # The profiler sees neither the loader's threads nor anonymous maps.
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        mock.patch("common.freezing.host.mmap", mmap=lambda _, size: torch.empty(size, dtype=torch.uint8).numpy()),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile,
    ):
        run_quietly(script, flags)
    live: dict[int, int] = {}
    total = peak = 0
    for _, address, size in sorted(_allocations(profile.profiler.kineto_results.experimental_event_tree())):
        total += max(size, 0) - live.pop(address, 0)
        live[address], peak = max(size, 0), max(peak, total)
    return peak


def _allocations(events: list[Any], within: str = "") -> Iterator[tuple[int, int, int]]:
    """Time, address and size, which is negative for a release. Mapped files are page cache, and are left out."""
    for event in events:
        if event.name == "[memory]":
            address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
            is_mapped = within in ("", "aten::from_file") and size > 0 and address % mmap.PAGESIZE == 0
            yield event.start_time_ns, address, 0 if is_mapped else size
        elif not event.name.startswith("c10d::"):  # gloo frees its buffers in threads that the profiler cannot see
            yield from _allocations(event.children, event.name)


def planned_and_measured(case: Case, width: int, steps: int, folder: Path, model: str | None = None) -> tuple[int, int]:
    """Bytes. Without `model`, the case's own is built `width` wide, and a row has as many tokens."""
    flags = {
        "model_name_or_path": model or folder / "model",
        "dataset": folder / "rows.jsonl",
        "cache_dir": None if model else folder / "cache",
        "output_dir": folder / "run",
        "max_length": width,
        "max_steps": steps,
        "per_device_train_batch_size": 2,
        "eval_dataset_size": 0,
        "save_steps": 0,
        "report_to": "none",
        "log_layer_norms": False,  # a few MB at any size, which the plan's reserve covers
        **case.flags,
    }
    if "method" not in flags and case.script != _VLM:
        flags["lisa_step_interval" if case.script == _LISA else "reshuffle_steps"] = 2
    flags = {name: value for name, value in flags.items() if value is not None}
    if os.environ.get("RANK", "0") == "0":
        write_rows(case.model, 64, flags["max_length"], flags["dataset"])
        if not model:
            save_model(case.model, width, folder / "model")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    device = "gpu" if torch.cuda.is_available() else "cpu"
    run_quietly(case.script, flags | {"dry_run": True, "dry_run_device": device})
    planned = json.loads((folder / "run" / "plan.json").read_text())["peak_memory_bytes"]
    return planned, peak_tensor_bytes(case.script, flags)


def main() -> None:
    join_group = functools.partial(PartialState, cpu=not torch.cuda.is_available())
    process = join_group()
    cases = LAUNCHED_CASES if process.num_processes > 1 else CASES | (GPU_CASES if torch.cuda.is_available() else {})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=list(cases), default=list(cases), metavar="CASE")
    parser.add_argument("--model", help="Hub id or folder, in place of the cases' random models")
    parser.add_argument("--width", type=int, default=256, help="hidden size and tokens a row; use 2048 on a GPU")
    parser.add_argument("--steps", type=int, default=4, help="there is a switch after every second step")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    is_main, ratios = process.is_main_process, []
    process.print("| Case | Planned MB | Measured MB | Ratio |\n|---|---|---|---|")
    for name in args.cases:
        slow = (
            cases[name].flags.get("mixed_precision") == "bf16" and not torch.cuda.is_available()
        )  # 16-bit products on a CPU
        with tempfile.TemporaryDirectory() as own_folder:
            join_group()  # each run leaves Accelerate reset
            (folder,) = broadcast_object_list([Path(own_folder)])
            planned, measured = planned_and_measured(
                cases[name], args.width // (1 + slow), args.steps, folder, args.model
            )
        if is_main:
            ratios.append(planned / measured)
            print(f"| {name} | {planned / 1e6:.1f} | {measured / 1e6:.1f} | {ratios[-1]:.3f} |", flush=True)
    raise SystemExit(any(abs(ratio - 1) > TOLERANCE for ratio in ratios))


if __name__ == "__main__":
    main()
