"""Start-up lines on the optimizer's groups."""

import re
from typing import Any

from torch import nn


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
