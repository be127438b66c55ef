"""Puts a memory plan into words, and says how much of a device's memory a plan may fill."""

from typing import Any

import torch

from common.args import TrainingArguments

from .workload import largest_pass

# What a plan does not count: a fixed part, and the share of the rest that an allocator loses between its blocks.
_RESERVES = {"gpu": (500e6, 1 / 16), "cpu": (450e6, 1 / 5), "host": (1.5e9, 0)}


def usable_bytes(limit: float, place: str) -> float:
    """What a plan may fill of a `gpu`, a `cpu` run's process, or the `host` beside a GPU."""
    fixed, slack = _RESERVES[place]
    return limit * (1 - slack) - fixed


def needed_bytes(planned: float, place: str) -> float:
    fixed, slack = _RESERVES[place]
    return (planned + fixed) / (1 - slack)


def found_gpu() -> Any:
    return torch.cuda.get_device_properties(torch.cuda.current_device()) if torch.cuda.is_available() else None


def describe_plan(plan: dict[str, Any], args: TrainingArguments, image_side: int) -> list[str]:
    image = f" with one image of {image_side} px" if image_side else ""
    lines = [
        f"Planned, not measured, for {plan['num_processes']} {args.dry_run_device.upper()} process(es) and batches of "
        f"{largest_pass(args):g} row(s) of {args.max_length:,} tokens{image}"
    ]
    places = {"Device": plan, **plan["other_devices"]}
    if args.dry_run_device == "gpu":
        places["Host" if plan["num_processes"] == 1 else "Host, for all processes"] = plan["host"]
    if plan["disk"]["peak_memory_bytes"]:
        places["Working files on the disk"] = plan["disk"]
    for title, peak in places.items():
        lines.append(f"{title}: {size_text(peak['peak_memory_bytes'])} at the peak, in {peak['peak_phase']}")
        lines += [f"  {part.replace('_', ' '):<17}{size_text(size):>10}" for part, size in peak["parts"].items()]
        others = [f"{phase} {size_text(size)}" for phase, size in peak["phases"].items() if phase != peak["peak_phase"]]
        lines += [f"  other phases: {', '.join(others)}"] if others else []
    checkpoint = f", and each checkpoint {size_text(plan['checkpoint_bytes'])}" if args.save_steps else ""
    lines.append(f"Files: the export takes {size_text(plan['export_bytes'])}{checkpoint}")
    if args.dry_run_device == "gpu" and (gpu := found_gpu()):
        needed = needed_bytes(plan["peak_memory_bytes"], "gpu")
        verdict = "Fits" if needed <= gpu.total_memory else "Does not fit"
        remedy = "" if needed <= gpu.total_memory else f" Add --max_memory {gpu.total_memory // 10**6}MB."
        lines.append(
            f"{verdict} this {gpu.name}: it has {size_text(gpu.total_memory)}, and the run needs about "
            f"{size_text(needed)} with the CUDA context.{remedy}"
        )
    if plan["peak_phase"] == "evaluation":
        lines.append("Evaluation sets the peak. A smaller --per_device_eval_batch_size lowers it.")
    if plan["activations_from"] != "fake tensors":
        lines.append(f"warning: activations are a rough estimate from {plan['activations_from']}")
    unplanned = [f"--{name}" for name in ("eval_generate", "torch_compile") if getattr(args, name)]
    unplanned += ["the CUDA context"] if args.dry_run_device == "gpu" else []
    lines.append(
        f"Not counted: {', '.join([*unplanned, 'the allocator’s slack', 'Python and its libraries', 'page cache'])}"
    )
    return lines


def size_text(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
