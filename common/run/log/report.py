"""Puts a run into words and pictures: start-up lines, the picture of turns, and the model card."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image, ImageDraw
from torch import nn

from common.args import TrainingArguments
from common.args.parsing import as_values
from common.run.output_dir import run_config


def describe_groups(model: nn.Module, groups: list[dict[str, Any]]) -> list[str]:
    """A table of the groups. The blocks of a tower share a line."""
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    families: dict[str, list[dict[str, Any]]] = {}
    for group in groups:
        families.setdefault(re.sub(r"(?<=block_)\d+$", "", group_title(group)), []).append(group)
    table, trained = [("group", "lr scale", "parameters", "with weight decay")], 0
    for stem, members in families.items():
        counts = [sum(sizes[name] for name in group["param_names"]) for group in members]
        decayed = sum(count for count, group in zip(counts, members, strict=True) if group["weight_decay"])
        numbers = dict.fromkeys(group_title(group).removeprefix(stem) for group in (members[0], members[-1]))
        scales = dict.fromkeys(f"{group['lr_scale']:.3g}" for group in (members[0], members[-1]))
        table.append((stem + " to ".join(numbers), " to ".join(scales), short_count(sum(counts)), short_count(decayed)))
        trained += sum(counts)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return [f"Trains: {short_count(trained)} of {short_count(sum(sizes.values()))} parameters", *lines]


def group_title(group: dict[str, Any]) -> str:
    return group["name"].removesuffix(".decay").removesuffix(".no_decay")


def short_count(number: int) -> str:
    size, unit = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if number >= pair[0]), (1, ""))
    return f"{number / size:.1f}{unit}" if unit else str(number)


def turns_picture(modules: list[str], turns: list[list[Any]], steps: int) -> np.ndarray:
    """A row for each module, filled where it trained. `turns` holds each switch's first step and module numbers."""
    prefix = os.path.commonprefix(modules).rpartition(".")[0]  # noqa: RUF071 (these are not paths)
    modules = [name.removeprefix(f"{prefix}.") for name in modules]
    row, top, left = (12 if len(modules) <= 48 else 3), 18, 10 + 6 * max(map(len, modules))
    width = max(330 - left, 160)  # TensorBoard shrinks a wider picture, and its labels with it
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
    for share, anchor in ((0, "la"), (0.5, "ma"), (1, "ra")):
        draw.text((left + share * width, bottom + 6), f"step {share * steps:g}", fill="black", anchor=anchor)
    return np.array(picture)


def model_card(args: TrainingArguments, script: str, summary: dict[str, Any], averaged: bool) -> str:
    defaults = {field.name: field.default for field in dataclasses.fields(args)} | {"output_dir": args.output_dir}
    settings = {key: value for key, value in run_config(args).items() if value != defaults[key]}
    header: dict[str, Any] = {"library_name": "transformers", "tags": ["fine-tuned", script]}
    if not Path(args.model_name_or_path).exists():  # the Hub accepts only its own ids here
        header["base_model"] = args.model_name_or_path
    results = [f"| {key} | {value:.6g} |" for key, value in summary.items() if "eval_" in key]
    lines = [
        f"---\n{yaml.safe_dump(header)}---\n",
        f"# {Path(args.model_name_or_path).name}, fine-tuned\n",
        f"`{args.model_name_or_path}`, trained with `{script}.py` for {summary['steps']} steps on "
        f"{summary['train_rows']:,} rows of `{'`, `'.join(as_values(args.dataset))}`."
        + (" These weights are the run's moving average; the `ema_` results are theirs.\n" if averaged else "\n"),
        *(["## Held-out results\n\n| Measure | Value |\n|---|---|", *results, ""] if results else []),
        "## Settings that are not defaults\n",
        f"```yaml\n{yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)}```\n",
        f"Library versions: {json.dumps(summary['versions'])}\n",
    ]
    return "\n".join(lines)
