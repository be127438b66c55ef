"""Part 1: the scripts' results on the device, each against a reference. A check returns its relative error."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from benchmarks.rows import IGNORED, read_jsonl, tokenize
from common.optim import RotatingOptimizer

from .inputs import RECIPE_FLAGS, SMALL_ROWS, Setup, run_script

_Flags = dict[str, Any]
_Tensors = dict[str, torch.Tensor]
LISA, LINEAR, VISION = "train_lisa", "train_random_linear", "train_vlm_layerdecay"
# A larger epsilon keeps Adam from turning the rounding noise of a gradient near zero into a whole step.
_ADAM = {"learning_rate": 1e-3, "adam_epsilon": 1e-4}
_METHODS: dict[str, _Flags] = {
    LISA: _ADAM | {"lisa_step_interval": 1, "optimizer_state": "keep", "log_layer_norms": False},
    LINEAR: RECIPE_FLAGS | {"max_instant_params": "40%linear", "learning_rate": 1e-3},
    VISION: _ADAM | {"vision_layer_decay": 0.9},
}
_FP32_GRADIENTS, _HALF_GRADIENTS, _SAME_RUN = 1e-3, 0.2, 0.03  # tolerances


@dataclass(frozen=True)
class Check:
    name: str
    error: Callable[[], float]
    tolerance: float
    needs: tuple[str, ...] = ()


def all_checks(setup: Setup) -> list[Check]:
    half = setup.machine.half_precision
    checks = []
    for script in _METHODS:
        for precision, tolerance in (("no", _FP32_GRADIENTS), (half, _HALF_GRADIENTS)):
            name = f"{script}: gradients against transformers, {precision.replace('no', 'fp32')}"
            checks.append(Check(name, partial(gradient_error, setup, script, precision), tolerance))

    offloaded = {"frozen_device": "disk", "gradient_checkpointing": True, "offload_activations": True}
    offloaded |= {"gpu_blocks": 2, "ram_blocks": 3}
    for script, place in ((LINEAR, offloaded), (LISA, {"frozen_device": "cpu"})):
        name = f"{script}: streamed from {place['frozen_device']} against resident"
        checks.append(Check(name, partial(streaming_error, setup, script, place), _SAME_RUN))

    quantised = {"frozen_dtype": "nf4", "optim": "adamw_8bit"}
    for script, label, flags, needs in (
        (LINEAR, "streamed", {"frozen_device": "cpu", "offload_active": False}, ()),
        (LISA, "with EMA", {"ema_decay": 0.5}, ()),
        (VISION, "with EMA", {"ema_decay": 0.5}, ()),
        (LISA, "nf4 and 8-bit Adam", quantised, ("bitsandbytes",)),
    ):
        name = f"{script}: resumed against unbroken, {label}"
        checks.append(Check(name, partial(resume_error, setup, script, flags), _SAME_RUN, needs))
    return checks


def gradient_error(setup: Setup, script: str, precision: str) -> float:
    """Of the worst tensor in any step. Every step has all the rows, and the weights stay as they are."""
    steps: list[dict[str, torch.Tensor | None]] = []

    def note_gradients(optimizer: RotatingOptimizer) -> None:
        pairs = [
            pair for group in optimizer.param_groups for pair in zip(group["active"], group["params"], strict=True)
        ]
        steps.append({name: None if master.grad is None else master.grad.cpu().to_dense() for name, master in pairs})
        optimizer.zero_grad()

    step_count = 8 if precision == "fp16" else 2  # fp16 skips steps until its loss scale fits
    with patch.object(RotatingOptimizer, "step", note_gradients):
        _train(setup, script, {"mixed_precision": precision, "max_steps": step_count})
    if not steps:
        raise RuntimeError("The run skipped every update.")

    expected = _stock_gradients(setup, _kind(script))
    floor = 1e-3 * max(gradient.norm() for gradient in expected.values())  # some, as a key bias's, are only noise
    errors = []
    for gradients in steps:
        for name, gradient in gradients.items():
            difference = expected[name] if gradient is None else gradient - expected[name]
            errors.append(difference.norm() / expected[name].norm().clamp_min(floor))
    return float(torch.stack(errors).max())


def streaming_error(setup: Setup, script: str, place: _Flags) -> float:
    return _weight_error(setup, script, _train(setup, script, place), expected=_train(setup, script, {}))


def resume_error(setup: Setup, script: str, flags: _Flags) -> float:
    unbroken = _train(setup, script, flags | {"save_steps": 2})
    resumed = _train(setup, script, flags | {"resume_from_checkpoint": unbroken / "checkpoint-2"})
    exports = ["", "ema"] if "ema_decay" in flags else [""]
    return max(_weight_error(setup, script, resumed / export, unbroken / export) for export in exports)


def _kind(script: str) -> str:
    return "llava" if script == VISION else "llama"


def _train(setup: Setup, script: str, flags: _Flags) -> Path:
    usual = {
        "model_name_or_path": setup.model(_kind(script)),
        "dataset": setup.rows(_kind(script)),
        "output_dir": tempfile.mkdtemp(dir=setup.work),
        "mixed_precision": setup.machine.half_precision,
        "max_steps": 3,
        "lr_scheduler_type": "constant",
        "lr_scheduler_kwargs": "none",
        "warmup_steps": 0,
        "per_device_train_batch_size": SMALL_ROWS // 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0,
    }
    return run_script(script, _METHODS[script] | usual | flags)


def _weight_error(setup: Setup, script: str, actual: Path, expected: Path) -> float:
    """How far apart two exports are, as a share of how far training moved the second."""

    def all_weights(folder: Path) -> torch.Tensor:
        return torch.cat([weight.flatten() for _, weight in sorted(load_file(folder / "model.safetensors").items())])

    wanted = all_weights(expected)
    start = all_weights(setup.model(_kind(script))).to(wanted.dtype)
    return float((all_weights(actual).double() - wanted).norm() / (wanted.double() - start).norm())


def _stock_gradients(setup: Setup, kind: str) -> _Tensors:
    """Of the mean loss over all targets, from transformers' own model and loss, in fp32 and a row at a time."""
    auto_class = transformers.AutoModelForImageTextToText if kind == "llava" else transformers.AutoModelForCausalLM
    model = auto_class.from_pretrained(setup.model(kind), dtype=torch.float32, use_kernels=False)
    model.to(setup.machine.device)
    processor = transformers.AutoProcessor.from_pretrained(setup.model(kind))
    rows = [_stock_inputs(row, processor, setup.work) for row in read_jsonl(setup.rows(kind))]
    targets = [int((row["labels"] != IGNORED).sum()) for row in rows]
    for row, count in zip(rows, targets, strict=True):
        loss = model(**{key: value.to(model.device) for key, value in row.items()}).loss
        (loss * count / sum(targets)).backward()
    return {
        name: torch.zeros(weight.shape) if weight.grad is None else weight.grad.cpu()
        for name, weight in model.named_parameters()
    }


def _stock_inputs(row: dict[str, str], processor: Any, folder: Path) -> _Tensors:
    if "image" not in row:
        return {key: torch.tensor([values]) for key, values in tokenize(row, processor).items()}
    text = f"<image> {row['prompt']} <eos> {row['response']} <eos>"
    inputs = dict(processor(images=Image.open(folder / row["image"]), text=text, return_tensors="pt"))
    inputs["labels"] = inputs["input_ids"].clone()
    inputs["labels"][:, : -len(row["response"].split()) - 1] = IGNORED
    return inputs
