"""--dry_run: plans a run's memory from the model's config, and reports it."""

import copy
import json
import logging
import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from common.args import TrainingArguments
from common.base import UsageError
from common.base.distributed import on_main
from common.base.files import write_atomically
from common.model.head import TokenLoss
from common.model.loading import load_config
from common.model.loss import summed_cross_entropy
from common.model.recompute import tune_blocks
from common.optim import RotatingOptimizer, decay_groups, lr_schedule, optimizer_from_flags

from .footprint import Footprint, Usage
from .rehearsal import Rehearsal, estimate_activations
from .workload import Workload, largest_pass, planned_image_side


def plan_run(
    model: nn.Module,
    args: TrainingArguments,
    accelerator: Accelerator,
    report: list[str],
    blocks: list[str],
    active_sets: list[list[str]],
    linear_layers: dict[str, list[str]] | None = None,
    token_loss: TokenLoss = summed_cross_entropy,
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    """Print `report` and the planned peak memory, and write plan.json if there is an --output_dir.

    `model` is on the meta device. `active_sets` name the parameters that train in each period. `blocks` and
    `linear_layers` are what `Weights` would get, and `token_loss` what `TargetLoss` would. The `optimizer` is
    by default the one that the flags name.
    """
    processes = args.dry_run_processes or accelerator.num_processes
    if args.fsdp and processes == 1:
        raise UsageError("--fsdp needs several processes. Add --dry_run_processes N, or remove it.")
    lr_schedule(args, args.max_steps or 1000)  # refuses what the run would refuse
    if optimizer is None:
        optimizer = optimizer_from_flags(decay_groups(model, "all", dict(model.named_parameters()), 1, 0), args)
    optimizer = RotatingOptimizer.of(optimizer)
    if args.fsdp:
        optimizer.require_shardable()

    def plan_and_report() -> None:
        plan = _plan(Workload(model, args, processes, blocks, active_sets, linear_layers or {}, token_loss, optimizer))
        print("\n".join([*report, *_describe(plan, args, planned_image_side(model, args))]), flush=True)
        if args.output_dir:
            try:
                Path(args.output_dir).mkdir(parents=True, exist_ok=True)
                write_atomically(Path(args.output_dir, "plan.json"), json.dumps(plan, indent=2) + "\n")
            except OSError as error:
                raise UsageError(f"--output_dir {args.output_dir} cannot be written: {error.strerror}.") from error

    on_main(plan_and_report)


def _plan(work: Workload) -> dict[str, Any]:
    args, footprint, periods = work.args, Footprint(work), _heaviest_periods(work.active_sets, work.sizes)
    training, evaluation, source = _passes(work, periods)
    file_dtype = load_config(args).dtype or torch.float32
    phases = [("loading", footprint.reading(file_dtype)), ("loading", footprint.placing(file_dtype))]
    for active, peak in zip(periods, training, strict=True):
        phases += [
            ("forward and backward", footprint.computing(active, peak)),
            ("update", footprint.updating(active)),
            ("switch", footprint.switching(active)),
            ("saving", footprint.saving(active)),
        ]
        phases += [("evaluation", footprint.computing(active, evaluation))] if evaluation else []
        if getattr(args, "log_layer_norms", False):
            phases.append(("layer norms", footprint.measuring_norms(active, file_dtype)))
    host = "device" if args.dry_run_device == "cpu" else "host"
    further = sorted({place for _, usage in phases for place in usage} - {"device", "host"})
    return {
        "total_params": sum(work.sizes.values()),
        "active_params": sum(work.sizes[name] for name in periods[0]),
        "device": args.dry_run_device,
        "num_processes": work.processes,
        "activations_from": source,
        **_peak(phases, "device"),
        "host": _peak(phases, host),
        "other_devices": {place: _peak(phases, place) for place in further},
    }


def _heaviest_periods(active_sets: list[list[str]], sizes: dict[str, int]) -> list[set[str]]:
    """The period that trains most, as late in the model as possible, and the one whose backward pass goes furthest.

    In the first, gradients arrive while most activations are still held. In the second, most activations are kept.
    """
    position = {name: index for index, name in enumerate(sizes)}
    periods = sorted({tuple(sorted(position[name] for name in names)) for names in active_sets})
    names = list(sizes)
    largest = max(periods, key=lambda period: (sum(sizes[names[index]] for index in period), period))
    return [{names[index] for index in period} for period in dict.fromkeys([largest, periods[0]])]


def _passes(work: Workload, periods: list[set[str]]) -> tuple[list[Counter[str]], Counter[str], str]:
    """The peak of each period's training pass, that of evaluation, and where the figures come from."""
    model, args, evaluates = work.model, work.args, work.args.eval_dataset_size != 0
    uncompiled = copy.copy(args)
    uncompiled.torch_compile = False
    layers = [name for name, module in model.named_modules() if isinstance(module, GradientCheckpointingLayer)]
    tune_blocks(model, {*work.blocks, *layers}, uncompiled)  # a vision tower's blocks need not be among the first
    logging.disable(logging.ERROR)  # fake tensors log each failure at length
    try:
        for join in (False,) if planned_image_side(model, args) else (True, False):
            try:
                rehearsal = Rehearsal(work, join)
                training = [rehearsal.train(active) for active in periods]
                return training, rehearsal.evaluate() if evaluates else Counter(), "fake tensors"
            except UsageError:
                raise
            except Exception as error:  # whatever a model raises when it looks at values that are not there
                reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:80]}"
    finally:
        logging.disable(logging.NOTSET)

    activations = estimate_activations(work, math.ceil(largest_pass(args)), training=True)
    training = [Counter(activations=activations, gradients=4 * sum(map(work.own.__getitem__, p))) for p in periods]
    evaluation = estimate_activations(work, args.per_device_eval_batch_size, training=False) if evaluates else 0
    source = f"layer shapes, as the model does not run on fake tensors ({reason})"
    return training, +Counter(activations=evaluation), source


def _peak(phases: list[tuple[str, Usage]], place: str) -> dict[str, Any]:
    by_phase: dict[str, int] = {}
    for phase, usage in phases:
        if size := usage[place].total():
            by_phase[phase] = max(size, by_phase.get(phase, 0))
    phase, usage = max(phases, key=lambda pair: pair[1][place].total())
    return {"peak_memory_bytes": by_phase[phase], "peak_phase": phase, "parts": dict(+usage[place]), "phases": by_phase}


def _describe(plan: dict[str, Any], args: TrainingArguments, image_side: int) -> list[str]:
    image = f" with one image of {image_side} px" if image_side else ""
    lines = [
        f"Planned, not measured, for {plan['num_processes']} {args.dry_run_device.upper()} process(es) and batches of "
        f"{largest_pass(args):g} row(s) of {args.max_length:,} tokens{image}"
    ]
    places = {"Device": plan, **plan["other_devices"]}
    if args.dry_run_device == "gpu":
        places["Host" if plan["num_processes"] == 1 else "Host, for all processes"] = plan["host"]
    for title, peak in places.items():
        lines.append(f"{title}: {_size(peak['peak_memory_bytes'])} at the peak, in {peak['peak_phase']}")
        lines += [f"  {part.replace('_', ' '):<17}{_size(size):>10}" for part, size in peak["parts"].items()]
        others = [f"{phase} {_size(size)}" for phase, size in peak["phases"].items() if phase != peak["peak_phase"]]
        lines += [f"  other phases: {', '.join(others)}"] if others else []
    if any("mapped_files" in peak["parts"] for peak in places.values()):
        lines.append("Mapped files are page cache, which the system takes back when it is short of memory.")
    if plan["peak_phase"] == "evaluation":
        lines.append("Evaluation sets the peak. A smaller --per_device_eval_batch_size lowers it.")
    if plan["activations_from"] != "fake tensors":
        lines.append(f"warning: activations are a rough estimate from {plan['activations_from']}")
    unplanned = [f"--{name}" for name in ("eval_generate", "torch_compile") if getattr(args, name)]
    unplanned += ["the CUDA context"] if args.dry_run_device == "gpu" else []
    lines.append(f"Not counted: {', '.join([*unplanned, 'the allocator’s slack', 'Python and its libraries'])}")
    return lines


def _size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
