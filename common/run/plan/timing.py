"""Estimates how long a step takes, from the work that its trace counted."""

import dataclasses
import math
from collections import Counter
from typing import Any

from common.freezing.layers import head_names
from common.freezing.storage import PIECE
from common.optim.spectral import DIRECTIONS, MATRICES_AT_ONCE

from .hardware import Speeds, find_speeds
from .trace import find_trace
from .workload import Workload

_UPDATE_BYTES = 80  # that norms, the optimizer and rounding move for each active parameter
_UPDATE_KERNELS = {"tensor": 30, "piece": 15, "batch": 40}  # that the update launches for each
_BLOCK_KERNELS = 60  # in a forward pass
_Phase = tuple[float, float, float]  # seconds of the device, and bytes on the bus and on the disk


def plan_time(work: Workload, disk_writes: int) -> dict[str, Any]:
    """The times in plan.json."""
    cards = find_speeds(work.on_gpu, work.policy.autocast_dtype)
    own, *others = [estimate_step(work, disk_writes, speeds) for speeds in cards]
    sizes = {"rows_per_step": work.ranks * work.step_rows, "tokens_per_step": work.ranks * work.step_tokens}
    return {"steps": work.steps, **sizes, "longest_row": work.length, **own, "on_other_cards": others}


def estimate_step(work: Workload, disk_writes: int, speeds: Speeds) -> dict[str, Any]:
    """The card, the bus and the disk overlap. So forward, backward and the update each take as long as the slowest."""
    phases = [_pass(work, speeds, backward) for backward in (False, True)]
    phases.append((_update_seconds(work, speeds), _update_copies(work), disk_writes))
    times = [
        (card, bus / speeds.bus_bytes_per_second, disk / speeds.disk_bytes_per_second) for card, bus, disk in phases
    ]
    names = ("card" if work.on_gpu else "processor", "bus", "disk")
    busy = {name: sum(column) for name, column in zip(names, zip(*times, strict=True), strict=True)}
    return {
        "step_seconds": sum(map(max, times)),
        "sampling_seconds": _sampling_seconds(work, speeds),
        "bound_by": max(names, key=busy.__getitem__),
        "busy_seconds": busy,
        "speeds": dataclasses.asdict(speeds),
    }


def _pass(work: Workload, speeds: Speeds, backward: bool) -> _Phase:
    """A step's forward or backward passes."""
    args, trace = work.args, find_trace(work, work.heaviest_periods[0], work.micro_batch_rows)
    tokens, micro_batches = work.step_tokens + work.replayed.rows * work.replayed.length, work.passes
    scale = tokens / (trace.rows * work.row_tokens)
    if getattr(args, "grad_cache", False):
        scale *= 4 / 3  # forward runs twice
    done = Counter({kind: count for (when, kind), count in trace.work.items() if when == backward})
    kernels = done["flops"] / speeds.flops_per_second + done["device bytes"] / speeds.device_bytes_per_second
    launches = done["kernels"] * max(scale, micro_batches) / speeds.kernels_per_second

    streamed = _streamed_bytes(work, with_head=not backward)  # which stays for its backward pass
    uploads = done["weight uploads"] * (1 - streamed["device"] / max(1, streamed.total()))  # as traced, none stays
    copied = (uploads + done["gradient copies"]) * micro_batches + done["activation copies"] * scale
    return max(kernels * scale, launches), copied, streamed["disk"] * micro_batches


def _sampling_seconds(work: Workload, speeds: Speeds) -> float:
    """Each new token of a batch takes a pass over the weights, with little to compute."""
    batches, streamed = math.ceil(work.replayed.sampled / work.args.sampling_batch_size), _streamed_bytes(work, True)
    parameters, rows = sum(work.sizes.values()), work.replayed.sampled / max(1, batches)
    each_pass = max(
        parameters * work.policy.dtype.itemsize / speeds.device_bytes_per_second,
        parameters * 2 * rows / speeds.flops_per_second,
        len(work.blocks) * _BLOCK_KERNELS / speeds.kernels_per_second,
        work.on_gpu * (streamed["cpu"] + streamed["disk"]) / speeds.bus_bytes_per_second,
        streamed["disk"] / speeds.disk_bytes_per_second,
    )
    return batches * work.replayed.written * each_pass


def _streamed_bytes(work: Workload, with_head: bool) -> Counter[str]:
    """Of the offloaded weights that a pass reads, by place. Of an embedding it reads only some rows."""
    sizes, head = Counter[str](), head_names(work.model) if with_head else []
    for name in (name for name in work.places if work.block_of[name] or name in head):
        sizes[work.places[name]] += work.policy.frozen_dtype(name in work.packable).itemsize * work.sizes[name]
    return sizes


def _update_seconds(work: Workload, speeds: Speeds) -> float:
    active = work.heaviest_periods[0]
    sizes = [work.gradient_sizes[name] for name in active]
    busy, launches, solving = _UPDATE_BYTES * sum(sizes) / speeds.device_bytes_per_second, 0, 0.0
    if work.policy.factored:  # the others take all tensors in a few kernels
        launches = sum(_UPDATE_KERNELS["tensor"] + _UPDATE_KERNELS["piece"] * math.ceil(n / PIECE) for n in sizes)
    for name in active if work.args.optim == "spectral" else ():
        if work.block_of[name] and len(shape := work.shapes[name]) in (2, 3):
            matrices, directions = shape[:-2].numel(), min(DIRECTIONS, *shape[-2:])
            # Four products in fp32, which has a third of the speed of 16 bits.
            slower = 3 if work.on_gpu and work.policy.autocast_dtype.itemsize == 2 else 1
            busy += slower * 4 * 2 * work.own[name] * directions / speeds.flops_per_second
            launches += _UPDATE_KERNELS["batch"] * math.ceil(matrices / MATRICES_AT_ONCE)
            solving += matrices * speeds.solver_seconds * directions / DIRECTIONS
    return max(busy, launches / speeds.kernels_per_second) + solving


def _update_copies(work: Workload) -> float:
    """In bytes, on average."""
    if not work.on_gpu:
        return 0
    policy, rotation = work.policy, work.outline.rotation
    elements = {name: share * work.gradient_sizes[name] for name, share in work.active_shares.items()}
    if policy.secondary_device:  # gradients go, masters return, and the host does the update
        return 16 * sum(elements.values())
    sketches = sum(share * _sketch_bytes(work, name) for name, share in work.active_shares.items())
    away = [name for name in elements if work.places.get(name, "device") != "device"]
    if policy.offloads_active:  # gradients go up, and weights up and down
        gradients = sum(elements[name] for name in elements if name in work.places)
        return sketches + 4 * gradients + 2 * policy.dtype.itemsize * sum(elements[name] for name in away)
    switched = sum(elements[name] for name in away if work.active_shares[name] < 1)
    return sketches + 2 * policy.dtype.itemsize * switched / rotation.interval


def _sketch_bytes(work: Workload, name: str) -> int:
    shape = work.shapes[name]
    is_flattened = work.args.optim == "spectral" and work.block_of[name] and len(shape) in (2, 3)
    return 4 * shape[-1] * min(DIRECTIONS, *shape[-2:]) if is_flattened else 0
