"""Remembers which modules trained when, for the coverage and its picture."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch

_KEPT = 500  # more than their picture can show; in a longer run, neighbours are merged


class Turns:
    """`changes` has each step at which other modules began to train, with their numbers."""

    def __init__(self, modules: Iterable[str], total_steps: int) -> None:
        self.modules = {name: number for number, name in enumerate(modules)}
        self.changes: list[list[Any]] = []
        self._span = math.ceil(total_steps / _KEPT)
        self._updated: set[str] = set()  # the modules, at any depth, whose weights this step changed

    def note_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Being drawn is not enough for coverage: fp16 skips steps, and some layers get no gradient."""
        for group in optimizer.param_groups:
            for name, master in zip(group["active"], group["params"], strict=True):
                if group["lr"] and master.grad is not None:
                    self._updated.update(itertools.accumulate(name.split("."), "{}.{}".format))

    def end_step(self, step: int, active: list[str]) -> None:
        numbers, changes = sorted(self.modules[name] for name in active if name in self._updated), self.changes
        self._updated.clear()
        if changes and (changes[-1][0] - 1) // self._span == (step - 1) // self._span:
            changes[-1][1] = sorted({*changes[-1][1], *numbers})
        elif numbers != (changes[-1][1] if changes else []):
            changes.append([step, numbers])

    def coverage(self, until: int | None = None) -> float:
        trained = [numbers for step, numbers in self.changes if until is None or step <= until]
        return len(set().union(*trained)) / len(self.modules)
