"""Reports on a run: its plan, its start-up summary, and the scores that are due."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate import Accelerator

from common.args import RotationArguments
from common.data import Splits, Step
from common.ema import Ema
from common.freezing import Weights
from common.model.evaluation import score_with_ema

from .best import BestModel
from .log import RunLog, describe_run, layer_norms, planned_steps
from .outline import Outline


def dry_run(outline: Outline, args: RotationArguments, accelerator: Accelerator, notes: Iterable[str] = ()) -> None:
    """--dry_run: print what would train, the script's `notes`, and the plan."""
    steps = planned_steps(outline.model, args, accelerator.num_processes, outline.load_data)
    outline.plan(args, accelerator, _summary(outline, steps, args, notes), steps)


class Monitor(RunLog):
    """A log that takes its own measurements. `score` gives the held-out scores of the weights as they are."""

    def __init__(
        self,
        args: RotationArguments,
        accelerator: Accelerator,
        outline: Outline,
        data: Splits,
        total_steps: int,
        weights: Weights,
        ema: Ema,
        score: Callable[[], dict[str, Any]],
        notes: Iterable[str] = (),
    ) -> None:
        report = _summary(outline, total_steps, args, notes)
        super().__init__(args, accelerator, data, total_steps, report, outline.rotation.modules, BestModel(args))
        self._outline, self._weights, self._ema, self._score = outline, weights, ema, score
        self._logs_norms = args.log_layer_norms

    def begin(self) -> None:
        """Score the untrained model, or a checkpoint at the last step that has yet to compete for the best."""
        competes = self.step == self._total and self.best.decides and not self.best.has_final_scores(self._total)
        if self.step == 0 or competes:
            self._evaluate(self.step)

    def record(self, step: Step, loss: float, learning_rate: float, grad_norm: torch.Tensor) -> None:
        """Count a finished step, and log and evaluate it if that is due."""
        self.advance(step, loss, self._outline.rotation.active(self._weights, step.number))
        if step.is_due(self._args.logging_steps):
            self.training(step.number, learning_rate, grad_norm, self._weights, self._outline.optimizer)
        # The last evaluation waits until the model is saved, unless it decides which model that is.
        if step.is_due(self._args.eval_steps) and (self.best.decides or not step.is_last):
            self._evaluate(step.number)

    def end(self) -> None:
        """Call after the export."""
        if not self.best.has_final_scores(self._total):
            self._evaluate(self._total)
        self.finish(self._weights, self._outline.optimizer, self._ema)

    def _evaluate(self, step: int) -> None:
        scores = score_with_ema(self._score, self._ema)
        norms = None
        if self._logs_norms:  # under --fsdp, a rank that went on alone would leave the others waiting
            with contextlib.nullcontext() if self._args.fsdp else self._optional("layer_norms.jsonl"):
                norms = layer_norms(self._weights, self._outline.blocks, self._args, step)
        self.evaluation(step, scores, norms)


def _summary(outline: Outline, steps: int | None, args: RotationArguments, notes: Iterable[str]) -> list[str]:
    turns = describe_run(outline.model, outline.rotation, steps, args) if outline.rotation.modules else []
    return [*turns, *notes]
