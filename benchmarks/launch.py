"""Runs a contender in a process of its own, so that no run inherits another's memory or warm caches."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from .contenders import Contender
from .rows import read_jsonl

_REPOSITORY = Path(__file__).resolve().parent.parent
_ONLY_TRAINING = {"eval_dataset_size": 0, "save_steps": 0, "logging_steps": 1, "log_layer_norms": False}
_ONLY_TRAINING["compare_with_base"] = False


class RunFailed(Exception):
    """A process ended with an error. The message has its last line and its log."""


def run_module(module: str, flags: dict[str, Any], log: Path) -> None:
    """Run `python -m module` on one device."""
    words = [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}" for name, value in flags.items()]
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_REPOSITORY), environment.get("PYTHONPATH")]))
    # Trainer would spread over all the GPUs that it sees.
    environment["CUDA_VISIBLE_DEVICES"] = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        command = [sys.executable, "-m", module, *words]
        code = subprocess.run(command, stdout=output, stderr=output, env=environment).returncode
    if code:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise RunFailed(f"exit code {code}: {last_line} (see {log})")


def fresh_folder(output_dir: Path, *parts: object) -> Path:
    folder = output_dir / "runs" / re.sub(r"[^\w.=-]+", "_", "_".join(map(str, parts)))
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def train(contender: Contender, flags: dict[str, Any], folder: Path) -> dict[str, Any]:
    print(f"Running {folder.name}", flush=True)
    flags = contender.flags | flags | (_ONLY_TRAINING if contender.ours else {}) | {"output_dir": folder}
    given = {name: value for name, value in flags.items() if value is not None}
    run_module(contender.module, given, Path(f"{folder}.log"))
    summary = json.loads((folder / "summary.json").read_text())
    names = ("train_tokens", "train_seconds", "peak_memory_bytes", "update_bytes", "learning_rate", "replay")
    return {name: summary[name] for name in names if name in summary}


def read_steps(folder: Path) -> list[dict[str, Any]]:
    lines = [line for line in read_jsonl(folder / "metrics.jsonl") if "memory_bytes" in line]
    return [{name: line.get(name) for name in ("step", "loss", "memory_bytes", "active")} for line in lines]


def update_bytes(folder: Path) -> int:
    """The most that a script's run held in gradients and optimizer state. In fp32 storage there are no masters."""
    lines = [line for line in read_jsonl(folder / "metrics.jsonl") if "active_params" in line]
    return max(4 * line["active_params"] + line["optimizer_state_bytes"] for line in lines)


def remove_weights(folder: Path) -> None:
    for path in folder.glob("**/*.safetensors"):
        path.unlink()
