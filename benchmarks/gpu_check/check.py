"""The parts in order of worth, and what the report says of them."""

import contextlib
import gc
import importlib
import math
import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.shapes import save_random_weights
from common.run.plan.hardware import needed_bytes

from . import correctness, speed
from .inputs import FULL, STEPS, TOY, TOY_PLAN_BYTES, Machine, Setup, describe_host, inspect_machine, write_inputs
from .jobs import Jobs, Outcome
from .report import Report

_IMPORTED_ONCE = [correctness.LISA, correctness.LINEAR, correctness.VISION]
_IMPORTED_ONCE += [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "llava", "clip")]
_MAY_START_CUDA = ["bitsandbytes", "benchmarks.peer"]  # on import, so with a GPU each job imports them itself
_CLEANING_SECONDS = 10
_WHOLE_CARD = "All free memory"
_TIMED_COLUMNS = ("Run", "Tokens/s", "Share of the matrix rate", "Peak GB")
_Measured = dict[str, dict[str, Any]]  # by the run's name


def run_check(output_dir: Path, work: Path, toy: bool, started: float, seconds: float) -> int:
    """Returns the exit code. The check ends `seconds` after `started`, a time of `time.monotonic`."""
    report = Report(output_dir / "report.md")
    report.add("# GPU check")
    if toy:
        report.add("", "**A toy run without a GPU. Its speed and memory figures mean nothing.**")
    for module in _IMPORTED_ONCE + (_MAY_START_CUDA if toy else []):
        with contextlib.suppress(Exception):  # the jobs that need it will say so
            importlib.import_module(module)
    gc.freeze()  # or each job's garbage collections would go through all that was imported

    longest = seconds / 4  # for any one job, so that a slow one leaves time for others
    with Jobs(output_dir / "logs", work, started + seconds - _CLEANING_SECONDS) as jobs:
        setup = _prepare(jobs, report, work, toy, longest)
        if setup:
            # This needs only the host, and is done before anything is timed.
            weights = jobs.start("weights", partial(save_random_weights, setup.scale.shape, setup.model("shape")))
            _check_correctness(jobs, report, setup, longest / 2)
            written = jobs.finish(weights, 2 * longest)
            ours = _time_recipe(jobs, report, setup, written, longest)
            peers = _time_trainer(jobs, report, setup, written, longest)
            _compare(report, ours, peers)
            _time_int8(jobs, report, setup, ours, peers, longest)

    elapsed = time.monotonic() - started
    report.add("", f"**{report.failed} failed, {report.skipped} skipped**, in {elapsed:.0f} of {seconds:.0f} s.")
    print(f"The report is in {report.path}")
    return 1 if report.failed or not setup else 0


def _prepare(jobs: Jobs, report: Report, work: Path, toy: bool, longest: float) -> Setup | None:
    report.table("Machine", "The matrix rate is the best that large square products reach here.", "Item", "Value")
    report.row("Host", describe_host(work))
    found = jobs.run("machine", partial(inspect_machine, toy), longest)
    if found.status == "failed" and "finds no CUDA GPU" not in found.log_end:
        jobs.start_method = "spawn"  # an import may have started CUDA, which a forked process then cannot use
        found = jobs.run("machine", partial(inspect_machine, toy), longest)
    if found.status != "done":
        report.problem("Device", found)
        print(found.log_end)
        return None
    machine = Machine(**found.value)
    os.environ["ACCELERATE_USE_CPU"] = str(machine.device == "cpu").lower()
    report.row("Device", f"{machine.name}, {machine.free_bytes / 1e9:.1f} GB free")
    precision = machine.timed_precision.replace("no", "fp32")
    report.row("Matrix rate", f"{machine.flops_per_second / 1e12:.3g} TFLOP/s in {precision}")
    report.row("Software", machine.software)

    toy_cap = round(needed_bytes(TOY_PLAN_BYTES, "gpu" if machine.device == "cuda" else "cpu"), -6)
    setup = Setup(machine, replace(TOY, caps=(int(toy_cap),)) if toy else FULL, work)
    written = jobs.run("inputs", partial(write_inputs, setup), longest)
    if written.status != "done":
        report.problem("Writing the models and rows", written)
        return None
    return setup


def _memory_limits(setup: Setup) -> dict[str, int]:
    free = setup.machine.free_bytes
    return {_WHOLE_CARD: free} | {_cap_name(cap): cap for cap in setup.scale.caps if cap < 0.9 * free}


def _cap_name(cap: int) -> str:
    return f"Cap of {cap / 1e9:g} GB"


def _check_correctness(jobs: Jobs, report: Report, setup: Setup, longest: float) -> None:
    text = (
        "Small random models. A gradient's error is that of the worst tensor, relative to its norm. "
        "Two runs' error is the distance between their weights, relative to how far training moved them."
    )
    report.table("1. Correctness", text, "Check", "Result", "Error", "Allowed")
    for check in correctness.all_checks(setup):
        outcome = jobs.run(check.name, check.error, longest, check.needs)
        if outcome.status != "done":
            report.problem(check.name, outcome)
            continue
        passed = outcome.value <= check.tolerance
        report.failed += not passed
        report.row(check.name, "passed" if passed else "**FAILED**", f"{outcome.value:.2g}", f"{check.tolerance:g}")


def _time_recipe(jobs: Jobs, report: Report, setup: Setup, weights: Outcome, longest: float) -> _Measured:
    scale, limits = setup.scale, _memory_limits(setup)
    text = (
        f"Random weights in the shape of {scale.shape_name}, and steps of {scale.rows} × {scale.length:,} tokens, of "
        f"which {STEPS - 1} are timed. "
        "All runs should have about the same gradient norm and loss, if they train the same layers."
    )
    columns = (
        "Planned GB",
        "Seconds a step",
        "Planned seconds",
        "First gradient norm",
        "Last loss",
        "Chosen by --max_memory",
    )
    report.table("2. The recommended recipe", text, *_TIMED_COLUMNS, *columns)
    if weights.status != "done":
        report.problem("Writing the weights", weights)
        return {}
    measured = {}
    for name, limit in limits.items():
        # One at a time, since a plan measures the card's speed.
        plan = jobs.run(f"plan {name}", partial(speed.plan_recipe, setup, limit), longest)
        if plan.status != "done":
            report.problem(name, plan)
            continue
        chosen = plan.value["chosen"]
        outcome = jobs.run(name, partial(speed.time_recipe, setup, limit, chosen), longest)
        if outcome.status != "done":
            report.problem(name, outcome)
            continue
        run = measured[name] = outcome.value | {"chosen": chosen}
        norm = "overflowed" if run["grad_norm"] is None else f"{run['grad_norm']:.4g}"
        beside = plan.value["peak_memory_bytes"] / 1e9, run["step_seconds"], plan.value["step_seconds"]
        report.row(
            name,
            *_timed_cells(run),
            *(f"{value:.2f}" for value in beside),
            norm,
            f"{run['loss']:.4f}",
            _as_flags(chosen),
        )
    return measured


def _time_trainer(jobs: Jobs, report: Report, setup: Setup, weights: Outcome, longest: float) -> _Measured:
    text = (
        f"The same weights and rows, with all free memory. LoRA has rank {speed.LORA_RANK} on every linear layer. "
        "LISA trains two blocks, the embeddings and the head."
    )
    report.table("3. Trainer", text, *_TIMED_COLUMNS, "The fastest layout that fits")
    measured = {}
    for method, needs in speed.PEERS.items():
        outcome = Outcome("skipped", reason="no weights")
        if weights.status == "done":
            outcome = jobs.run(f"Trainer {method}", partial(speed.time_trainer, setup, method), longest, needs)
        if outcome.status != "done":
            report.problem(method, outcome)
        elif not outcome.value:
            report.row(method, "out of memory")
        else:
            measured[method] = outcome.value
            report.row(method, *_timed_cells(outcome.value), _as_flags(outcome.value["chosen"]))
    return measured


def _compare(report: Report, ours: _Measured, peers: _Measured) -> None:
    if _WHOLE_CARD not in ours:
        return
    whole = ours[_WHOLE_CARD]
    report.table("Speed ratios", "In tokens/s.", "Runs", "Ratio")
    for method, run in peers.items():
        title = f"{'Streaming' if whole['chosen'].get('frozen_device') else 'Resident'} over Trainer's {method}"
        report.row(title, f"{whole['tokens_per_second'] / run['tokens_per_second']:.2f}")
    for name, run in ours.items():
        if run is not whole:
            report.row(f"{name} over all free memory", f"{run['tokens_per_second'] / whole['tokens_per_second']:.2f}")


def _time_int8(jobs: Jobs, report: Report, setup: Setup, ours: _Measured, peers: _Measured, longest: float) -> None:
    if _WHOLE_CARD not in ours:
        return
    text = (
        "examples/int8_matmul.py, with the flags of the recipe in all free memory. Its loss should be about the same."
    )
    columns = ("Last loss", "Over the recipe", "Over the faster of LoRA and QLoRA")
    report.table("4. int8 products", text, *_TIMED_COLUMNS, *columns)
    outcome = jobs.run("int8", partial(speed.time_int8, setup, ours[_WHOLE_CARD]["chosen"]), longest)
    if outcome.status != "done":
        return report.problem("int8", outcome)
    adapters = [run["tokens_per_second"] for method, run in peers.items() if "LoRA" in method]
    others = ours[_WHOLE_CARD]["tokens_per_second"], max(adapters, default=math.nan)
    ratios = (f"{outcome.value['tokens_per_second'] / other:.2f}" for other in others)
    report.row("int8", *_timed_cells(outcome.value), f"{outcome.value['loss']:.4f}", *ratios)


def _timed_cells(run: dict[str, Any]) -> list[str]:
    return [f"{run['tokens_per_second']:,.0f}", f"{run['share']:.0%}", f"{run['peak_memory_bytes'] / 1e9:.2f}"]


def _as_flags(flags: dict[str, Any]) -> str:
    return " ".join(f"`--{name} {str(value).lower()}`" for name, value in flags.items()) or "nothing"
