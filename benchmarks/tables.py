"""Turns finished runs into one result a contender, and results into Markdown."""

from statistics import mean, median
from typing import Any

from .contenders import CONTENDERS
from .ledger import Record, group_by

MIB = 2**20


def markdown_table(rows: list[dict[str, Any]]) -> str:
    lines = [list(rows[0]), ["---"] + ["--:"] * (len(rows[0]) - 1), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def describe(setup: dict[str, Any], machine: dict[str, Any]) -> str:
    precision = "fp32" if setup["mixed_precision"] == "no" else setup["mixed_precision"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{setup['model']} on {setup['dataset']}, {setup['steps']} steps of {setup['batch_size']} rows, {precision}. "
        f"{machine['device']}. {versions}."
    )


def speed_results(records: list[Record], matmul_flops_per_second: float | None = None) -> list[Record]:
    """The median speed and the highest memory over each contender's repeats, fastest first."""
    results = []
    for runs in group_by(records, "name", "flags"):
        rates = [run["train_tokens"] / run["train_seconds"] for run in runs]
        result = {name: runs[0][name] for name in ("name", "label", "ours", "flags", "train_tokens")}
        result |= {
            "tokens_per_second": median(rates),
            "tokens_per_second_by_run": rates,
            "peak_memory_bytes": max(run["peak_memory_bytes"] for run in runs),
            "memory_bytes_by_step": [step["memory_bytes"] for step in runs[0]["steps"]],
        }
        if matmul_flops_per_second:
            useful = median(run["useful_flops"] / run["train_seconds"] for run in runs)
            result["matmul_share"] = useful / matmul_flops_per_second
        results.append(result)
    return sorted(results, key=lambda result: -result["tokens_per_second"])


def speed_table(results: list[Record], reference: str) -> str:
    """The last columns divide the figures of the contender `reference` by each row's."""
    base = next((result for result in results if result["name"] == reference), None)
    rows = []
    for result in results:
        rates = result["tokens_per_second_by_run"]
        row = {"Contender": result["label"], "Tokens/s": _with_range(result["tokens_per_second"], rates, ",.0f")}
        row["Runs"] = len(rates)
        if "matmul_share" in result:
            row["Share of matmul rate"] = f"{result['matmul_share']:.0%}"
        row["Peak MiB"] = f"{result['peak_memory_bytes'] / MIB:,.0f}"
        if base:
            row[f"Speed: {base['label']} ÷ this"] = f"{base['tokens_per_second'] / result['tokens_per_second']:.2f}×"
            row[f"Memory: {base['label']} ÷ this"] = f"{base['peak_memory_bytes'] / result['peak_memory_bytes']:.2f}×"
        rows.append(row)
    return markdown_table(rows)


def best_learning_rate(runs: list[Record]) -> float:
    """Chosen at the first seed by validation loss; the test rows have no say."""
    return min((run for run in runs if run["seed"] == 0), key=lambda run: run["validation_loss"])["learning_rate"]


def quality_results(records: list[Record], speeds: list[Record] | None = None) -> list[Record]:
    """Each recipe at its best rate. With `speeds`, seconds are tokens over the best tokens/s of the same flags."""
    results = []
    for runs in group_by(records, "name", "flags", "steps"):
        learning_rate = best_learning_rate(runs)
        chosen = [run for run in runs if run["learning_rate"] == learning_rate]
        name, rate = runs[0]["name"], best_speed(speeds or [], runs[0]["flags"])
        results.append(
            {
                "label": CONTENDERS[name].label if name in CONTENDERS else runs[0]["label"],
                "steps": runs[0]["steps"],
                "validation_losses": {run["learning_rate"]: run["validation_loss"] for run in runs if run["seed"] == 0},
                "learning_rate": learning_rate,
                "test_loss": mean(run["test_loss"] for run in chosen),
                "test_loss_by_seed": [run["test_loss"] for run in chosen],
                "seconds": mean(run["train_tokens"] / rate if rate else run["train_seconds"] for run in chosen),
                "seconds_from": "tokens ÷ tokens/s" if rate else "own clock",
                "peak_memory_bytes": max(run["peak_memory_bytes"] for run in chosen),
            }
        )
    return sorted(results, key=lambda result: result["test_loss"])


def best_speed(speeds: list[Record], flags: dict[str, Any]) -> float | None:
    """A peer's layouts share their flags and their gradient, so the peer gets the time of its fastest."""
    return max((speed["tokens_per_second"] for speed in speeds if speed["flags"] == flags), default=None)


def quality_table(results: list[Record]) -> str:
    rows = [
        {
            "Contender": result["label"],
            "Steps": result["steps"],
            "Seconds": f"{result['seconds']:,.0f} ({result['seconds_from']})",
            "Validation loss by rate": ", ".join(
                f"{rate:g}: {loss:.3f}" for rate, loss in sorted(result["validation_losses"].items())
            ),
            "Chosen rate": f"{result['learning_rate']:g}",
            "Test loss": _with_range(result["test_loss"], result["test_loss_by_seed"], ".3f"),
            "Seeds": len(result["test_loss_by_seed"]),
            "Peak MiB": f"{result['peak_memory_bytes'] / MIB:,.0f}",
        }
        for result in results
    ]
    return markdown_table(rows)


def _with_range(centre: float, values: list[float], style: str) -> str:
    return f"{centre:{style}}" + (f" ({min(values):{style}}–{max(values):{style}})" if len(values) > 1 else "")
