"""Sets up and measures a Trainer run, and writes the files that the training scripts write."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import TrainerCallback

from common.base.memory import peak_memory

from .rows import write_jsonl


def peer_parser(description: str | None) -> argparse.ArgumentParser:
    """Flags named as in the training scripts."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model_name_or_path", required=True)
    parser.add_argument("--attn_implementation")
    parser.add_argument("--dataset", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--per_device_train_batch_size", type=int, required=True)
    parser.add_argument("--gradient_accumulation_steps", type=int, required=True)
    parser.add_argument("--mixed_precision", choices=["no", "bf16"], default="no")
    parser.add_argument("--learning_rate", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=42)
    return parser


def trainer_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The scripts' arithmetic, with the fastest optimizer and no work besides training."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in the scripts
    same = ["per_device_train_batch_size", "gradient_accumulation_steps", "learning_rate", "seed"]
    return {name: getattr(args, name) for name in same} | {
        "output_dir": str(args.output_dir),
        "num_train_epochs": 1,
        "lr_scheduler_type": "linear",
        "optim": "adamw_torch_fused",
        "bf16": args.mixed_precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _synchronized_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Meter(TrainerCallback):
    """Records time and memory: allocated memory on a GPU, resident memory otherwise."""

    def __init__(self, rotating: dict[str, torch.nn.Module]) -> None:
        self.rotating = rotating
        self.steps: list[dict[str, Any]] = []
        self.update_bytes = 0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = _synchronized_clock()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        active = [name for name, module in self.rotating.items() if next(module.parameters()).requires_grad]
        self.steps.append({"step": len(self.steps) + 1, "active": active})

    def on_optimizer_step(self, *_: Any, optimizer: torch.optim.Optimizer, **__: Any) -> None:
        tensors = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
        tensors += [value for state in optimizer.state.values() for value in state.values()]
        self.update_bytes = max(self.update_bytes, sum(each.nbytes for each in tensors if torch.is_tensor(each)))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        seconds = _synchronized_clock() - self.start
        memory = torch.cuda.memory_allocated() if torch.cuda.is_available() else psutil.Process().memory_info().rss
        self.steps[-1] |= {"train_seconds": seconds, "memory_bytes": memory}

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.steps[-1]["loss"] = logs["loss"]

    def write(self, folder: Path, tokens: int) -> None:
        summary = {
            "train_tokens": tokens,
            "train_seconds": self.steps[-1]["train_seconds"],
            "peak_memory_bytes": peak_memory(torch.device("cuda" if torch.cuda.is_available() else "cpu")),
            "update_bytes": self.update_bytes,
        }
        write_jsonl(folder / "metrics.jsonl", self.steps)
        (folder / "summary.json").write_text(json.dumps(summary, indent=2))
