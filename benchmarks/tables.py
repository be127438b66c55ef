"""Turns finished runs into one result a contender, and results into Markdown."""

from statistics import mean
from typing import Any

from .ledger import Record, group_by

MIB = 2**20
_QUALITY_COLUMNS = {  # title, unit and format
    "useful_flops": ("TFLOP", 1e12, ".1f"),
    "test_loss": ("Test loss", 1, ".3f"),
    "exact_match": ("Exact match", 1, ".1%"),
    "drift": ("Drift", 1, ".3f"),
    "train_seconds": ("Seconds", 1, ",.0f"),
    "process_cpu_seconds": ("CPU seconds", 1, ",.0f"),
    "peak_memory_bytes": ("Peak MiB", MIB, ",.0f"),
    "update_bytes": ("Update MiB", MIB, ",.0f"),
}


def markdown_table(rows: list[dict[str, Any]]) -> str:
    lines = [list(rows[0]), ["---"] + ["--:"] * (len(rows[0]) - 1), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def best_trial(runs: list[Record]) -> dict[str, Any]:
    """The flags with the lowest validation loss at the first seed; the test rows have no say."""
    return min((run for run in runs if run["seed"] == 0), key=lambda run: run["validation_loss"])["flags"]


def quality_results(records: list[Record]) -> list[Record]:
    """Each contender at each length: its trials, and the seeds of the best. The lowest test loss comes first."""
    results = []
    for runs in group_by(records, "name", "steps"):
        flags = best_trial(runs)
        chosen = [run for run in runs if run["flags"] == flags]
        result = {"label": runs[0]["label"], "steps": runs[0]["steps"], "flags": flags}
        result["trials"] = [run for run in runs if run["seed"] == 0]
        results.append(result | {name: [run[name] for run in chosen if name in run] for name in _QUALITY_COLUMNS})
    return sorted(results, key=lambda result: mean(result["test_loss"]))


def quality_table(results: list[Record]) -> str:
    """Means over the seeds, with the range of the task's own scores."""
    rows = []
    for result in results:
        row = {"Contender": result["label"], "Steps": result["steps"], "Seeds": len(result["test_loss"])}
        for name, (title, unit, style) in _QUALITY_COLUMNS.items():
            if values := [value / unit for value in result[name]]:
                row[title] = _with_range(mean(values), values if name in ("test_loss", "exact_match") else [], style)
            elif any(other[name] for other in results):
                row[title] = ""
        rows.append(row)
    return markdown_table(rows)


def trials_table(results: list[Record]) -> str:
    """Every trial, named by its rate and by the flags in which it differs from the contender's others."""
    rows = []
    for result in results:
        tried = [run["flags"] for run in result["trials"]]
        for run in result["trials"]:
            shown = [
                f"{name}={value}"
                for name, value in run["flags"].items()
                if name == "learning_rate" or any(other.get(name) != value for other in tried)
            ]
            row = {"Contender": result["label"], "Steps": result["steps"], "Trial": " ".join(shown)}
            rows.append(
                row | {"Validation loss": f"{run['validation_loss']:.3f}", "Test loss": f"{run['test_loss']:.3f}"}
            )
    return markdown_table(rows)


def _with_range(centre: float, values: list[float], style: str) -> str:
    return f"{centre:{style}}" + (f" ({min(values):{style}}–{max(values):{style}})" if len(values) > 1 else "")
