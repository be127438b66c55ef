"""Draws a run: its loss curves, and which modules trained when."""

import itertools
import math
import os
from collections.abc import Callable

from PIL import Image, ImageDraw

_CURVES = {"mean_loss": ("training", "#1f6fb4"), "eval_loss": ("evaluation", "#d9590d")}
_CURVES["ema_eval_loss"] = ("evaluation, averaged weights", "#2b8a3e")
_HEIGHT, _MARGIN = 240, 24


def run_picture(
    records: list[dict], modules: list[str], turns: list[list], steps: int, width: int = 720
) -> Image.Image:
    """The losses in `records`, the lines of `metrics.jsonl`, above a row for each module, filled where it trained.

    `turns` holds each switch's first step and module numbers.
    """
    prefix = os.path.commonprefix(modules).rpartition(".")[0]  # noqa: RUF071 (these are not paths)
    labels = [name.removeprefix(f"{prefix}.") for name in modules]
    row = 12 if len(labels) <= 48 else 3
    left = max([50, *(10 + 6 * len(label) for label in labels)])
    right = max(width, left + 160)
    top = _MARGIN + (_HEIGHT + _MARGIN if records else 0)
    bottom = top + row * len(labels)
    picture = Image.new("RGB", (right + 4, bottom + 20), "white")
    draw = ImageDraw.Draw(picture)

    def x_of(step: int) -> float:
        return left + (right - left) * step / max(steps, 1)

    if records:
        _draw_losses(draw, records, x_of, left, right)
    draw.text((2, bottom + 4), prefix, fill="black")
    draw.rectangle((left, top, right, bottom), fill="#eeeeee")
    for index in range(0, len(labels), 12 // row):
        draw.text((left - 6, top + index * row), labels[index], fill="black", anchor="ra")
    for (first, active), (following, _) in itertools.pairwise([*turns, [steps + 1, []]]):
        for y in (top + index * row for index in active):
            draw.rectangle((x_of(first - 1), y, x_of(following - 1), y + row - 2), fill="#1f6fb4")
    for step, anchor in {steps // 2: "ma", 0: "la", steps: "ra"}.items():
        draw.text((x_of(step), top - 15), f"step {step}", fill="black", anchor=anchor)
    return picture


def _draw_losses(draw: ImageDraw.ImageDraw, records: list[dict], x_of: Callable, left: float, right: float) -> None:
    curves = {key: [(r["step"], r[key]) for r in records if math.isfinite(r.get(key, math.nan))] for key in _CURVES}
    losses = [loss for points in curves.values() for _, loss in points]
    low, bottom = min(losses, default=0), _MARGIN + _HEIGHT
    span = max(losses, default=0) - low or 1
    for share in (0, 0.25, 0.5, 0.75, 1):
        height = bottom - share * _HEIGHT
        draw.line((left, height, right, height), fill="#dddddd")
        draw.text((left - 6, height), f"{low + share * span:.3f}", fill="black", anchor="rm")
    legend = left
    for key, (title, colour) in _CURVES.items():
        if points := [(x_of(step), bottom - _HEIGHT * (loss - low) / span) for step, loss in curves[key]]:
            draw.line(points, fill=colour, width=2)
            for x, y in points if len(points) <= 50 else ():
                draw.ellipse((x - 3, y - 3, x + 3, y + 3), fill=colour)
            draw.text((legend, 4), f"loss: {title}", fill=colour)
            legend += draw.textlength(f"loss: {title}") + 20
