"""Draws the results of `tables` as PNG files."""

from pathlib import Path
from statistics import mean

from matplotlib import colormaps
from matplotlib.figure import Figure

from .ledger import Record, group_by
from .tables import MIB

_DPI = 120


def plot_speed(results: list[Record], path: Path) -> None:
    panels = [
        ("Tokens/s, without padding", "tokens_per_second", 1),
        ("Share of the matrix-multiply rate, %", "matmul_share", 100),
        ("Peak memory, MiB", "peak_memory_bytes", 1 / MIB),
    ]
    figure = Figure(figsize=(12, 1 + 0.32 * len(results)), layout="constrained")
    colors = ["tab:blue" if result["ours"] else "darkgray" for result in results]
    for axes, (title, name, scale) in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        bars = axes.barh(range(len(results)), [result[name] * scale for result in results], color=colors)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2)
        axes.set_yticks(range(len(results)), [result["label"] for result in results])
        axes.set(title=title, ylim=(len(results) - 0.5, -0.5), xmargin=0.18, xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=_DPI)


def plot_memory(results: list[Record], path: Path) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    axes.set_prop_cycle(color=colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)]).tolist())
    for result in results:
        memory = [size / MIB for size in result["memory_bytes_by_step"]]
        axes.plot(range(1, len(memory) + 1), memory, "o-" if result["ours"] else ".--", label=result["label"])
    axes.set(xlabel="Step", ylabel="Memory after the step, MiB", ylim=(0, None))
    axes.locator_params(axis="x", integer=True)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=_DPI)


def plot_quality(results: list[Record], path: Path) -> None:
    """A line for each contender, through its lengths."""
    panels = [("Seconds of training", "train_seconds", 1), ("Peak memory, MiB", "peak_memory_bytes", MIB)]
    clocked = sorted((result for result in results if result["train_seconds"]), key=lambda result: result["steps"])
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, name, unit) in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        for lengths in group_by(clocked, "label"):
            costs, losses = ([mean(result[key]) for result in lengths] for key in (name, "test_loss"))
            label = lengths[0]["label"] if name == "train_seconds" else None
            axes.plot([cost / unit for cost in costs], losses, "o:", label=label)
        axes.set(xlabel=title, xlim=(0, 1.05 * axes.get_xlim()[1]))
    figure.axes[0].set(ylabel="Test loss, mean of the seeds")
    if clocked:
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=_DPI)
