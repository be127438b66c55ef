"""Puts a plan into words: first the answer, and then what it is made of."""

from collections import Counter
from dataclasses import fields
from typing import Any

from common.base.console import Detail
from common.base.gpu import gpu_module, gpu_name
from common.freezing.policy import FLOAT_DTYPES

from .hardware import free_gpu_bytes, in_ram, needed_bytes
from .trace import TRACED
from .workload import Workload

_BOUNDS = {"card": "the GPU", "processor": "the CPU", "bus": "copies between RAM and the GPU", "disk": "the disk"}


def describe_fit(plan: dict[str, Any], work: Workload, fitted: bool) -> list[str]:
    """The memory, the place of the weights, the time if `plan` has one, and the flags that fitting chose."""
    device = size_text(needed_bytes(plan["peak_memory_bytes"], plan["device"]))
    each = f" in each of {work.ranks} processes" if work.ranks > 1 else ""
    sizes = [f"{device} of {'GPU memory' if work.on_gpu else 'RAM'}{each}"]
    sizes += [f"{size_text(needed_bytes(in_ram(plan), 'host'))} of RAM"] if work.on_gpu else []
    sizes += [f"{size_text(plan['disk_bytes'])} of disk"] if plan["disk_bytes"] else []
    lines = [f"{'Fits in' if fitted else 'Needs'}: {_listed(sizes)}", _weights(plan, work)]
    lines += [_time(plan, work)] if "step_seconds" in plan else []
    if chosen := plan["chosen"]:
        fixed = {flag.name for flag in fields(work.args) if not flag.metadata.get("may_change")}
        method = [name for name, value in chosen.items() if name in fixed and value not in FLOAT_DTYPES]
        changes = f". To fit, --{' and --'.join(method)} had to change what is learnt" if method else ""
        lines.append(f"Chosen: {as_flags(chosen)}{changes}")
    if plan["activations_from"] != TRACED:
        lines.append(f"warning: activations are a rough estimate from {plan['activations_from']}")
    return lines


def describe_plan(plan: dict[str, Any], work: Workload, report: list[str]) -> list[str]:
    """--dry_run. `report` says what trains."""
    args = work.args
    lines = describe_fit(plan, work, fitted=args.chosen is not None)
    if work.on_gpu and gpu_module() and needed_bytes(plan["peak_memory_bytes"], "gpu") > free_gpu_bytes():
        lines.append(f"warning: it does not fit this {gpu_name()}, which has {size_text(free_gpu_bytes())} free")
    if args.dataset and not work.splits:
        lines.append("warning: this plan is not for your data, which cannot be read. The cause is below")
    lines += ["", *([work.splits.example] if work.splits else []), *report, *_step(plan, work)]
    return [*lines, "", "In memory at the moment of the peak:", *_memory_table(plan, work), "", _disk(plan, work)]


def _weights(plan: dict[str, Any], work: Workload) -> str:
    names = {"device": "on the GPU" if work.on_gpu else "in RAM", "cpu": "in RAM", "disk": "on disk"}
    shares = Counter(dict.fromkeys(names.values(), 0.0))
    for name in work.places or work.sizes:
        shares[names[work.places.get(name, "device")]] += work.sizes[name]
    places = [f"{size / shares.total():.0%} " * (size < shares.total()) + place for place, size in (+shares).items()]
    kind = "Frozen weights" if plan["active_params"] < plan["total_params"] else "Weights"
    return f"{kind}: {_listed(places)}, in {work.policy.frozen}"


def _time(plan: dict[str, Any], work: Workload) -> str:
    seconds = plan["step_seconds"]
    times = [f"{_duration(seconds)} a step"]
    times += [f"{_duration(seconds * work.steps)} for {work.steps:,} steps"] if (work.steps or 0) > 1 else []
    times += [f"{_duration(plan['sampling_seconds'])} to sample rows for replay"] if plan["sampling_seconds"] else []
    return f"Time: about {_listed(times)}, estimated for {plan['speeds']['source'].split(' ', 2)[-1]}"


def _step(plan: dict[str, Any], work: Workload) -> list[str]:
    rows = f"The longest row has {work.length:,} tokens"
    if not work.splits:
        image = f" and one image of {work.image_side} px" if work.image_side else ""
        rows = f"Each row is taken to have {work.length:,} tokens{image}, since {work.data}"
    replayed = f", and {work.replayed.rows:,} short row(s) for replay" if work.replayed.rows else ""
    lines = [f"A step: {plan['rows_per_step']:,} row(s), about {plan['tokens_per_step']:,} tokens{replayed}. {rows}"]
    for estimate in (plan, *plan["on_other_cards"]):
        speeds, seconds = estimate["speeds"], _duration(estimate["step_seconds"])
        busy = [f"{_BOUNDS[name]} {_duration(time)}" for name, time in estimate["busy_seconds"].items() if time]
        rates = [f"{speeds['flops_per_second'] / 1e12:.3g} TFLOP/s"]
        rates += [f"copies at {size_text(speeds['bus_bytes_per_second'])}/s"] if work.on_gpu else []
        disk = f". Assumed for the disk: {size_text(speeds['disk_bytes_per_second'])}/s"
        lines += [
            f"  {seconds} at the speeds {speeds['source']}, limited by {_BOUNDS[estimate['bound_by']]}",
            Detail(f"    {_listed(rates)}{disk if estimate['busy_seconds']['disk'] else ''}. Busy: {', '.join(busy)}"),
        ]
    return lines


def _memory_table(plan: dict[str, Any], work: Workload) -> list[str]:
    """Each place's peak, by part."""
    peaks = {"GPU" if work.on_gpu else "RAM": plan, **plan["other_devices"]}
    peaks |= {"RAM": plan["host"]} if work.on_gpu else {}
    peaks |= {"Disk": plan["disk"]} if plan["disk"]["peak_memory_bytes"] else {}
    columns = {place: peak["parts"] for place, peak in peaks.items()}
    parts = dict.fromkeys(part for column in columns.values() for part in column)
    rows = [["Planned, not measured", *columns]]
    for part in parts:
        rows.append(
            [part.replace("_", " "), *(size_text(one[part]) if part in one else "" for one in columns.values())]
        )
    rows.append(["peak, without libraries", *(size_text(peak["peak_memory_bytes"]) for peak in peaks.values())])
    lines = [(f"{title:<24}" + "".join(f"{cell:>11}" for cell in cells)).rstrip() for title, *cells in rows]
    for place, peak in peaks.items():
        phases = ", ".join(f"{phase} {size_text(size)}" for phase, size in peak["phases"].items())
        lines.append(Detail(f"  {place} by phase: {phases}"))
    return lines


def _disk(plan: dict[str, Any], work: Workload) -> str:
    line = f"Output: the export takes {size_text(plan['export_bytes'])}"
    line += f", and each checkpoint {size_text(plan['checkpoint_bytes'])}" if work.args.save_steps else ""
    line += ". The best step's model is kept too" if work.args.load_best_model_at_end else ""
    if writes := plan["disk_write_bytes_per_step"]:
        line += f". Working files take about {size_text(writes)} of writes a step"
        line += f", and {size_text(writes * work.steps)} in the run" if work.steps else ""
    return line


def as_flags(flags: dict[str, Any]) -> str:
    return " ".join(f"--{name} {str(value).lower()}" for name, value in flags.items())


def size_text(size: float) -> str:
    scale, unit = next((pair for pair in ((1e12, "TB"), (1e9, "GB")) if size >= pair[0]), (1e6, "MB"))
    return f"{float(f'{size / scale:.3g}'):g} {unit}"


def _duration(seconds: float) -> str:
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
    scale, unit = next((pair for pair in units if seconds >= 1.5 * pair[0]), (1, "s"))
    return f"{float(f'{seconds / scale:.2g}'):g} {unit}"


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
