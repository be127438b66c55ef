"""Reads the budget of parameters that train at once, and fills it with layers in the order that a script gives."""

import itertools
import math
from collections.abc import Callable, Iterator

from common.base import UsageError


def parse_budget(text: str, name: str = "--max_instant_params") -> tuple[float, str]:
    """The number and the unit of a budget. `name` is what the user knows it by."""
    digits, percent, of = text.partition("%")
    try:
        number = float(digits)
    except ValueError:
        number = math.nan
    if of not in ("", "linear") or not (0 < number <= 100 if percent else 0 <= number < math.inf):
        raise UsageError(f"{name} takes millions, as in 350, or a share, as in 10% or 15%linear, not {text!r}.")
    return number, percent + of


def budget_for_layers(
    text: str,
    layer_sizes: dict[str, int],
    model_size: int,
    taken: int,
    taken_by: str,
    name: str = "--max_instant_params",
) -> int:
    """The parameters that the layers may use, once `taken` have gone to what `taken_by` names."""
    number, unit = parse_budget(text, name)
    if number == 0:
        return sum(layer_sizes.values())
    unit_size = {"": 1e6, "%": model_size / 100, "%linear": sum(layer_sizes.values()) / 100}[unit]
    budget = math.floor(round(number * unit_size, 3))
    largest = max(layer_sizes, key=layer_sizes.__getitem__)
    if budget < taken + layer_sizes[largest]:
        besides = f", beside the {taken:,} of {taken_by}" if taken else ""
        raise UsageError(
            f"{name} {text} is {budget:,} parameters, "
            f"too few for {largest} ({layer_sizes[largest]:,}){besides}. "
            f"The smallest budget that works is {name} {(taken + layer_sizes[largest]) / 1e6:.6f}"
        )
    return budget - taken


def smaller_budgets(layer_sizes: dict[str, int], budget: int, taken: int) -> list[dict[str, str]]:
    """Flags for --max_memory to fall back on, down to the largest layer alone."""
    budgets = [max(share * budget, *layer_sizes.values()) for share in (0.7, 0.5, 0.3, 0.15, 0)]
    return [{"max_instant_params": f"{(taken + lower) / 1e6:.6f}"} for lower in budgets]


def fill_budget(active: list[str], queue: list[str], sizes: dict[str, int], budget: int) -> list[str]:
    """Move each layer that fits from `queue` to `active`, in order. Returns the layer that holds up the queue, if any.

    If the first in line is too large for now, its room is kept free, or small layers would take it for ever.
    """
    stayed, room = len(active), budget - sum(sizes[name] for name in active)
    for name in list(queue):
        if name in active:
            continue
        if sizes[name] <= room:
            active.append(name)
            queue.remove(name)
            room -= sizes[name]
        elif len(active) == stayed:
            return [name]
    return []


def take_turns(
    sizes: dict[str, int], budget: int, order: Callable[[int], list[str]], churn_percent: float, keep_queue: bool
) -> Iterator[list[str]]:
    """The draw of train_random_linear.py, for a script whose method is another. Layers queue in `order(period)`."""
    active: list[str] = []
    queue: list[str] = []
    for period in itertools.count():
        active = active[math.ceil(len(active) * churn_percent / 100) :]
        if not keep_queue or sum(sizes[name] for name in active + queue) <= budget:
            queue += order(period)
        deferred = fill_budget(active, queue, sizes, budget)
        queue = queue if keep_queue else deferred
        yield active
