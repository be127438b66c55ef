"""Estimates how long a step takes, from the work that its trace counted."""

import dataclasses
import math
from collections import Counter
from typing import Any

from .hardware import Speeds, find_speeds
from .trace import find_trace
from .workload import Workload

_UPDATE_BYTES = 80  # that norms, the optimizer and rounding move for each active parameter


def plan_time(work: Workload, disk_writes: int) -> dict[str, Any]:
    """The times in plan.json."""
    cards = find_speeds(work.on_gpu, work.policy.autocast_dtype)
    own, *others = [_estimate_step(work, disk_writes, speeds) for speeds in cards]
    sizes = {"rows_per_step": work.ranks * work.step_rows, "tokens_per_step": work.ranks * work.step_tokens}
    return {"steps": work.steps, **sizes, "longest_row": work.length, **own, "on_other_cards": others}


def _estimate_step(work: Workload, disk_writes: int, speeds: Speeds) -> dict[str, Any]:
    """The card, the bus and the disk overlap. So forward, backward and the update each take as long as the slowest."""
    args, active = work.args, work.heaviest_periods[0]
    trace = find_trace(work, active, work.micro_batch_rows)
    scale = work.step_tokens / (trace.rows * work.row_tokens)
    micro_batches = args.gradient_accumulation_steps
    if args.max_batch_tokens:
        micro_batches = min(math.ceil(work.step_tokens / args.max_batch_tokens), work.step_rows)
    if getattr(args, "grad_cache", False):
        scale *= 4 / 3  # forward runs twice
    phases = []
    for backward in (False, True):
        done = Counter({kind: count for (when, kind), count in trace.work.items() if when == backward})
        kernels = done["flops"] / speeds.flops_per_second + done["device bytes"] / speeds.device_bytes_per_second
        launches = done["kernels"] * max(scale, micro_batches) / speeds.kernels_per_second
        copied = done["weight copies"] * micro_batches + done["activation copies"] * scale
        read = work.policy.dtype.itemsize * work.elements(work.offloaded) * micro_batches
        phases.append((max(kernels * scale, launches), copied, read if args.frozen_device == "disk" else 0))

    elements = sum(work.gradient_sizes[name] for name in active)
    copied = 0.0
    if work.on_gpu and work.policy.secondary_device:  # gradients go, masters return, and the host does the update
        copied = 16 * elements
    elif work.on_gpu:  # offloaded weights go up and down when they train, or else when they switch
        offloaded = sum(work.gradient_sizes[name] for name in active & work.offloaded)
        each_way = 2 * work.policy.dtype.itemsize * offloaded
        copied = each_way + 4 * offloaded if work.policy.offloads_active else each_way / work.outline.rotation.interval
    phases.append((_UPDATE_BYTES * elements / speeds.device_bytes_per_second, copied, disk_writes))

    times = [
        (card, bus / speeds.bus_bytes_per_second, disk / speeds.disk_bytes_per_second) for card, bus, disk in phases
    ]
    names = ("card" if work.on_gpu else "processor", "bus", "disk")
    busy = {name: sum(column) for name, column in zip(names, zip(*times, strict=True), strict=True)}
    return {
        "step_seconds": sum(map(max, times)),
        "bound_by": max(names, key=busy.__getitem__),
        "busy_seconds": busy,
        "speeds": dataclasses.asdict(speeds),
    }
