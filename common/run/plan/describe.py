"""Puts a plan into words."""

from typing import Any

from common.base.gpu import gpu_module, gpu_name

from .hardware import free_gpu_bytes, needed_bytes
from .trace import TRACED
from .workload import Workload


def describe_plan(plan: dict[str, Any], work: Workload) -> list[str]:
    args = work.args
    lines = [work.splits.example] if work.splits else []
    lines += [f"Planned, not measured, for {work.ranks} {args.dry_run_device.upper()} process(es)", *_time(plan, work)]
    places = {"Device": plan, **plan["other_devices"]}
    if work.on_gpu:
        places["Host" if work.ranks == 1 else "Host, for all processes"] = plan["host"]
    if plan["disk"]["peak_memory_bytes"]:
        places["Working files"] = plan["disk"]
    for title, peak in places.items():
        lines.append(f"{title}: {size_text(peak['peak_memory_bytes'])} at the peak, in {peak['peak_phase']}")
        lines += [f"  {part.replace('_', ' '):<19}{size_text(size):>10}" for part, size in peak["parts"].items()]
        others = [f"{phase} {size_text(size)}" for phase, size in peak["phases"].items() if phase != peak["peak_phase"]]
        lines += [f"  other phases: {', '.join(others)}"] if others else []

    checkpoint = f", and a checkpoint {size_text(plan['checkpoint_bytes'])}" if args.save_steps else ""
    lines.append(
        f"Disk: at most {size_text(plan['disk_bytes'])}. The export takes {size_text(plan['export_bytes'])}{checkpoint}"
    )
    if writes := plan["disk_write_bytes_per_step"]:
        in_all = f", and {size_text(writes * work.steps)} in the run" if work.steps else ""
        lines.append(f"  writes to working files: about {size_text(writes)} a step{in_all}")
    needed = needed_bytes(plan["peak_memory_bytes"], args.dry_run_device)
    lines.append(f"Needs: about {size_text(needed)} of the device, with its libraries and the allocator's slack")
    if work.on_gpu and gpu_module():
        verdict = "Fits" if needed <= free_gpu_bytes() else "Does not fit"
        lines.append(f"{verdict} this {gpu_name()}, which has {size_text(free_gpu_bytes())} free")
    if args.dataset and not work.splits:
        lines.append("warning: this plan is not for your data, which cannot be read. The cause is above")
    if plan["activations_from"] != TRACED:
        lines.append(f"warning: activations are a rough estimate from {plan['activations_from']}")
    return lines


def _time(plan: dict[str, Any], work: Workload) -> list[str]:
    rows = f"The longest row has {work.length:,} tokens"
    if not work.splits:
        image = f" and one image of {work.image_side} px" if work.image_side else ""
        rows = f"Each row is taken to have {work.length:,} tokens{image}, since {work.data}"
    lines = [f"A step: {plan['rows_per_step']:,} row(s), about {plan['tokens_per_step']:,} tokens. {rows}"]
    if work.replayed.rows:
        lines.append(f"  replay adds {work.replayed.rows:,} row(s) of up to {work.replayed.length} tokens to each")
    for estimate in (plan, *plan["on_other_cards"]):
        seconds, speeds = estimate["step_seconds"], estimate["speeds"]
        run = f", and {_duration(seconds * work.steps)} for {work.steps:,} step(s)" if work.steps else ""
        busy = ", ".join(f"{name} {_duration(time)}" for name, time in estimate["busy_seconds"].items() if time)
        rates = [f"{speeds['flops_per_second'] / 1e12:.3g} TFLOP/s"]
        rates += [f"a bus of {size_text(speeds['bus_bytes_per_second'])}/s"] if work.on_gpu else []
        disk = f"; assumed for the disk: {size_text(speeds['disk_bytes_per_second'])}/s"
        lines += [
            f"Time: about {_duration(seconds)} a step{run}, bound by the {estimate['bound_by']} ({busy})",
            f"  {speeds['source']}: {' and '.join(rates)}{disk if estimate['busy_seconds']['disk'] else ''}",
        ]
        if estimate["sampling_seconds"]:
            sampling = f"{work.replayed.sampled:,} rows, in about {_duration(estimate['sampling_seconds'])}"
            lines.append(f"  before the first step, the base model writes {sampling}")
    return lines


def size_text(size: float) -> str:
    scale, unit = next((pair for pair in ((1e12, "TB"), (1e9, "GB")) if size >= pair[0]), (1e6, "MB"))
    return f"{size / scale:.2f} {unit}"


def _duration(seconds: float) -> str:
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
    scale, unit = next((pair for pair in units if seconds >= 1.5 * pair[0]), (1, "s"))
    return f"{float(f'{seconds / scale:.2g}'):g} {unit}"
