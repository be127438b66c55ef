"""Start-up lines on the run's steps and the optimizer's groups."""

import math
import re
from typing import Any

from accelerate import Accelerator
from torch import nn

from common.args import TrainingArguments
from common.base.console import Detail
from common.data.batches import global_batch


def describe_steps(args: TrainingArguments, accelerator: Accelerator, steps: int, rows: int) -> list[str]:
    """How long the run is, and where it runs."""
    ranks = accelerator.num_processes
    rows_a_step = global_batch(args, ranks)
    epochs = steps / math.ceil(rows / rows_a_step)
    seen = f"{epochs:.3g} epoch(s) of" if epochs >= 1 else f"{100 * steps * rows_a_step / rows:.3g}% of the"
    length = f"Length: {steps:,} steps of {rows_a_step:,} rows, or {seen} {rows:,} rows"
    if args.max_steps and (epochs < 1 or args.num_train_epochs):
        length += ", since --max_steps sets the length in place of --num_train_epochs"
    elif epochs > 1 and not (args.max_steps or args.num_train_epochs):
        length += f", to reach --min_steps {args.min_steps}"
    micro_batches = f"{args.gradient_accumulation_steps} of {args.per_device_train_batch_size} rows in each process"
    if args.max_batch_tokens:
        micro_batches = f"filled up to {args.max_batch_tokens:,} tokens, or one longer row"
    device = "CPU" if accelerator.device.type == "cpu" else f"GPU ({accelerator.device.type})"
    processes = f", in {ranks} {'sharded ' * args.fsdp}processes" if ranks > 1 else ""
    precision = "fp32" if args.mixed_precision == "no" else args.mixed_precision
    return [length, Detail(f"Micro-batches: {micro_batches}"), f"Runs on: {device}{processes}, in {precision}"]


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
    return [f"Trainable: {short_count(trained)} of {short_count(sum(sizes.values()))} parameters", *lines]


def group_title(group: dict[str, Any]) -> str:
    return group["name"].removesuffix(".decay").removesuffix(".no_decay")


def short_count(number: int) -> str:
    size, unit = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if number >= pair[0]), (1, ""))
    return f"{number / size:.1f}{unit}" if unit else str(number)
