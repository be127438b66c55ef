"""The machine, the random models and the rows that the check works with."""

import importlib
import importlib.metadata
import os
import platform
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from PIL import Image
from transformers import LlamaConfig, PreTrainedConfig

from benchmarks.plan_models import save_model, word_tokenizer
from benchmarks.rows import write_jsonl
from benchmarks.shapes import SHAPES
from common.freezing.policy import FLOAT_DTYPES
from common.run.plan.hardware import find_speeds, free_gpu_bytes

RECIPE = Path(__file__).resolve().parents[2] / "configs" / "recommended.yaml"
# The references and peers train on the data's rows alone.
RECIPE_FLAGS = {"config": RECIPE, "replay_weight": 0, "compare_with_base": False, "load_best_model_at_end": False}
SMALL_ROWS = 4
STEPS = 4  # of a timed run, whose first step is left out
_PACKAGES = ("torch", "transformers", "accelerate", "datasets", "bitsandbytes", "peft")


@dataclass(frozen=True)
class Scale:
    small_width: int  # of the models whose results are compared
    shape_name: str
    shape: PreTrainedConfig  # of the model that is timed
    rows: int  # in a timed step
    length: int
    caps: tuple[int, ...]  # in bytes


FULL = Scale(256, "Llama-3.1-8B", SHAPES["Llama-3.1-8B"], 4, 2048, (4 * 10**9, 12 * 10**9))
_TOY_SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 3, "num_attention_heads": 4}
TOY = Scale(32, "a toy", LlamaConfig(**_TOY_SIZES, vocab_size=512, dtype=torch.bfloat16), 2, 16, ())
TOY_PLAN_BYTES = 7.5e6  # a toy's cap leaves this much, which makes it stream


@dataclass(frozen=True)
class Machine:
    device: str  # cuda or cpu
    name: str
    half_precision: str  # the 16-bit type that it computes in
    timed_precision: str
    free_bytes: int
    flops_per_second: float
    software: str


@dataclass(frozen=True)
class Setup:
    """What every job knows."""

    machine: Machine
    scale: Scale
    work: Path

    def model(self, kind: str) -> Path:
        """`kind` is llama or llava, which are small, or `shape`."""
        return self.work / kind

    def rows(self, kind: str) -> Path:
        return self.work / f"{kind}.jsonl"


def inspect_machine(toy: bool) -> dict[str, Any]:
    """The fields of `Machine`."""
    if not (toy or torch.cuda.is_available()):
        raise SystemExit(f"torch {torch.__version__} finds no CUDA GPU. --toy runs the check's code on a CPU.")
    on_gpu = torch.cuda.is_available()
    half = "fp16" if on_gpu and torch.cuda.get_device_capability() < (8, 0) else "bf16"
    timed = half if on_gpu else "no"
    versions = ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    return {
        "device": "cuda" if on_gpu else "cpu",
        "name": torch.cuda.get_device_name() if on_gpu else platform.machine(),
        "half_precision": half,
        "timed_precision": timed,
        "free_bytes": free_gpu_bytes() if on_gpu else psutil.virtual_memory().available,
        "flops_per_second": find_speeds(on_gpu, FLOAT_DTYPES[timed])[0].flops_per_second,
        "software": f"{platform.system()}, Python {platform.python_version()}, CUDA {torch.version.cuda}, {versions}",
    }


def describe_host(work: Path) -> str:
    memory, disk = psutil.virtual_memory().total, psutil.disk_usage(str(work)).free
    return f"{os.cpu_count()} cores, {memory / 1e9:.0f} GB of memory, {disk / 1e9:.0f} GB of free disk"


def write_inputs(setup: Setup) -> None:
    """All but the weights of the timed model, which take long."""
    draw, scale = random.Random(0), setup.scale
    words = [f"w{number}" for number in range(scale.shape.vocab_size // 4)]

    def text(count: int, among: list[str]) -> str:
        return " ".join(draw.choices(among, k=count))

    few = words[: scale.small_width]
    rows = [{"prompt": text(3 + number, few), "response": text(4 + 5 * number, few)} for number in range(SMALL_ROWS)]
    for kind in ("llama", "llava"):
        save_model(kind, scale.small_width, setup.model(kind), few)
    for number in range(SMALL_ROWS):
        Image.frombytes("RGB", (64, 64), draw.randbytes(3 * 64 * 64)).save(setup.work / f"{number}.png")
    write_jsonl(setup.rows("llama"), rows)
    write_jsonl(setup.rows("llava"), [{"image": f"{number}.png", **row} for number, row in enumerate(rows)])

    scale.shape.save_pretrained(setup.model("shape"))
    word_tokenizer(words).save_pretrained(setup.model("shape"))
    # With the end token, every row is full, so that Trainer loses nothing to padding.
    full = [{"prompt": text(1, words), "response": text(scale.length - 2, words)} for _ in range(STEPS * scale.rows)]
    write_jsonl(setup.rows("shape"), full)


def run_script(script: str, flags: dict[str, Any]) -> Path:
    """In this process, with nothing held out and no trackers. Returns the output folder."""
    flags = {"eval_dataset_size": 0, "save_steps": 0, "logging_steps": 1, "report_to": "none"} | flags
    words = [f"--{name}={value}" for name, value in flags.items()]
    print(script, *words)
    importlib.import_module(script).main(words)
    return Path(str(flags["output_dir"]))


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"
