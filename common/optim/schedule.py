"""The learning rate at each step, which each group's `lr_scale` multiplies."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from transformers import SchedulerType, get_scheduler

from common.base import UsageError

_SCHEDULES = [kind.value for kind in SchedulerType if kind.value not in ("reduce_lr_on_plateau", "greedy")]
MEASURED_STEPS = 10


@dataclass
class Schedule:
    """Called with the number of updates done so far."""

    peak: float | None  # with --learning_rate auto, `AutoRate` sets it
    factor: Callable[[int], float]
    total_steps: int
    measured_steps: int = 0

    def __call__(self, done: int) -> float:
        if self.peak is None:
            raise UsageError("This script has no AutoRate, which --learning_rate auto needs. Give a number.")
        return self.peak * self.factor(done)


def lr_schedule(args: Any, total_steps: int) -> Schedule:
    """transformers' schedule, but never zero. With --learning_rate auto, measuring takes the place of its ramp.

    `args` has `learning_rate`, `warmup_steps`, `lr_scheduler_type` and `lr_scheduler_kwargs`.
    """
    kind, options = args.lr_scheduler_type, args.lr_scheduler_kwargs or {}
    if kind not in _SCHEDULES:
        raise UsageError(f"--lr_scheduler_type must be one of {', '.join(_SCHEDULES)}, not {kind!r}.")
    warmup = ceil(round(args.warmup_steps * total_steps, 6)) if args.warmup_steps < 1 else int(args.warmup_steps)
    if args.learning_rate == "auto":
        for name in sorted(options.keys() & {"min_lr", "lr_end"}):
            raise UsageError(f"{name} is a rate, and --learning_rate auto has none yet. Use min_lr_rate, or a number.")
        return Schedule(None, _factor(args, 1.0, 0, total_steps), total_steps, warmup or MEASURED_STEPS)
    return Schedule(args.learning_rate, _factor(args, args.learning_rate, warmup, total_steps), total_steps)


def _factor(args: Any, peak: float, warmup: int, total_steps: int) -> Callable[[int], float]:
    carrier = torch.optim.SGD([torch.zeros(())], lr=peak)
    try:
        scheduler = get_scheduler(args.lr_scheduler_type, carrier, warmup, total_steps, args.lr_scheduler_kwargs)
        factor = scheduler.lr_lambdas[0]
        last = factor(total_steps - 1)  # some options are first used after the warm-up
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UsageError(
            f"--lr_scheduler_type {args.lr_scheduler_type} needs other --lr_scheduler_kwargs: {error}."
        ) from error
    if last <= 0 and total_steps > warmup:
        raise UsageError(
            f"--lr_scheduler_kwargs bring the rate to 0 before step {total_steps}, the last, so it would not learn. "
            "Let the schedule span the run, or shorten the run."
        )
    if factor(0) > 0:
        return factor
    # Most of transformers' warm-ups start at 0 and waste a step. The same ramp is started one step earlier.
    return lambda done: factor((done + 1) * warmup / (warmup + 1) if done < warmup else done)
