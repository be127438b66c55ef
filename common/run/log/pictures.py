"""Draws a run: its loss curves, and which modules trained when."""

import io
import math
import os
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

_CURVES = {"mean_loss": ("training", "#1f6fb4"), "eval_loss": ("held out", "#d9590d")}
_CURVES["ema_eval_loss"] = ("held out, averaged weights", "#2b8a3e")
_WIDTH, _HEIGHT, _MARGIN = 560, 240, 24


def run_picture(records: list[dict[str, Any]], modules: list[str], turns: list[list[Any]], steps: int) -> bytes:
    """A PNG of the losses in `records`, the lines of `metrics.jsonl`, above the turns on the same axis of steps."""
    below = Image.fromarray(turns_picture(modules, turns, steps, _WIDTH)) if turns else Image.new("RGB", (0, 0))
    left = below.width - _WIDTH - 4 if turns else 50
    shift, left = max(0, 50 - left), max(50, left)
    bottom = _MARGIN + _HEIGHT
    picture = Image.new("RGB", (left + _WIDTH + _MARGIN, bottom + _MARGIN + below.height), "white")
    picture.paste(below, (shift, bottom + _MARGIN))
    draw = ImageDraw.Draw(picture)

    curves = {key: [(r["step"], r[key]) for r in records if math.isfinite(r.get(key, math.nan))] for key in _CURVES}
    losses = [loss for points in curves.values() for _, loss in points]
    low = min(losses, default=0)
    span = max(losses, default=0) - low or 1
    for share in (0, 0.25, 0.5, 0.75, 1):
        height = bottom - share * _HEIGHT
        draw.line((left, height, left + _WIDTH, height), fill="#dddddd")
        draw.text((left - 6, height), f"{low + share * span:.3f}", fill="black", anchor="rm")
    _label_steps(draw, left, _WIDTH, bottom, steps)
    legend = float(left)
    for key, (title, colour) in _CURVES.items():
        points = [(left + _WIDTH * step / steps, bottom - _HEIGHT * (loss - low) / span) for step, loss in curves[key]]
        if points:
            draw.line(points, fill=colour, width=2)
            for x, y in points if len(points) <= 50 else ():
                draw.ellipse((x - 3, y - 3, x + 3, y + 3), fill=colour)
            draw.text((legend, 4), f"loss: {title}", fill=colour)
            legend += draw.textlength(f"loss: {title}") + 20
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def turns_picture(modules: list[str], turns: list[list[Any]], steps: int, width: int | None = None) -> np.ndarray:
    """A row for each module, filled where it trained. `turns` holds each switch's first step and module numbers."""
    prefix = os.path.commonprefix(modules).rpartition(".")[0]  # noqa: RUF071 (these are not paths)
    modules = [name.removeprefix(f"{prefix}.") for name in modules]
    row, top, left = (12 if len(modules) <= 48 else 3), 18, 10 + 6 * max(map(len, modules))
    width = width or max(330 - left, 160)  # TensorBoard shrinks a wider picture, and its labels with it
    picture = Image.new("RGB", (left + width + 4, top + row * len(modules) + 20), "white")
    draw = ImageDraw.Draw(picture)
    draw.text((2, 2), prefix, fill="black")
    bottom = top + row * len(modules)
    draw.rectangle((left, top, left + width, bottom), fill="#eeeeee")
    for index in range(0, len(modules), 12 // row):
        draw.text((left - 6, top + index * row), modules[index], fill="black", anchor="ra")
    for (first, active), following in zip(turns, [*(turn[0] for turn in turns[1:]), steps + 1], strict=True):
        start, end = (left + width * (step - 1) / steps for step in (first, following))
        for index in active:
            draw.rectangle((start, top + index * row, end, top + (index + 1) * row - 2), fill="#1f6fb4")
    _label_steps(draw, left, width, bottom, steps)
    return np.array(picture)


def _label_steps(draw: ImageDraw.ImageDraw, left: int, width: int, bottom: int, steps: int) -> None:
    for step, anchor in {steps // 2: "ma", 0: "la", steps: "ra"}.items():
        draw.text((left + width * step / max(steps, 1), bottom + 6), f"step {step}", fill="black", anchor=anchor)
