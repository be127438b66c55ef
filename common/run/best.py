"""Follows a run's losses: to keep the best model, to stop once it no longer improves, and to refuse a worse one."""

import math
import statistics
from typing import Any

from common.args import TrainingArguments
from common.data import Step

_NOTABLE_RISE = 1.02
_EVALUATIONS, _FEWEST_STEPS_BETWEEN = 5, 5  # of a run that keeps its best model and names no --eval_steps
_RECENT_STEPS = 10


class BestModel:
    """`Monitor` tells it of each step and evaluation. The best step is a trained one."""

    def __init__(self, args: TrainingArguments, total_steps: int, scored_on: str) -> None:
        self._args, self._total, self._loss = args, total_steps, f"loss on {scored_on}"
        self.step: int | None = None
        self._scores: dict[str, float] = {}
        self._last_step, self._last_scores, self._evaluations_since = 0, dict[str, float](), 0
        self._first_loss: float | None = None
        self._training: list[list[float]] = []  # the loss and the targets of the first step, and of the recent ones

    @property
    def kept_step(self) -> int | None:
        """The step to export, as things stand. None stands for the last."""
        return self.step if self._args.load_best_model_at_end else None

    def evaluates_after(self, step: Step) -> bool:
        args = self._args
        if args.eval_steps or not args.load_best_model_at_end or self._first_loss is None:
            return step.is_last or step.is_due(args.eval_steps)
        between = max(_FEWEST_STEPS_BETWEEN, math.ceil(self._total / _EVALUATIONS))
        return step.is_due(between) or step.is_due(args.save_steps)

    def record_training(self, loss: float, targets: int) -> None:
        self._training.append([loss, targets])
        del self._training[1:-_RECENT_STEPS]

    def record(self, step: int, scores: dict[str, float]) -> None:
        self._last_step = step
        if "eval_loss" not in scores:
            return
        if step == 0:
            self._first_loss = scores["eval_loss"]
            return
        self._last_scores = scores
        self._evaluations_since += 1
        lowest = self._scores.get("eval_loss", math.nan)
        if scores["eval_loss"] < lowest or math.isnan(lowest):
            self.step, self._scores, self._evaluations_since = step, scores, 0

    def has_scored(self, step: int) -> bool:
        return self._last_step == step

    def out_of_patience(self) -> bool:
        patience = self._args.early_stopping_patience
        return bool(patience and self._evaluations_since >= patience)

    def may_be_exported(self, step: int, is_last: bool) -> bool:
        return step == self.kept_step if self.kept_step else is_last

    def training_losses(self) -> tuple[float, float] | None:
        """The first step's, and the mean of the recent ones."""
        losses = [loss for loss, _ in self._training]
        return (losses[0], statistics.mean(losses[1:])) if len(losses) > 1 else None

    def why_worse(self) -> str | None:
        """What shows that the model to export is clearly worse than its base, if anything does."""
        if self._first_loss is not None and self._last_scores:
            before, after = self._first_loss, self._exported_scores()["eval_loss"]
            # A run's first few steps can raise the loss of a few rows by chance, and later ones make up for that.
            if not after <= before + 0.02 + abs(before) * (0.02 + 0.4 / self._last_step):
                at_best = " at best" if self.kept_step else ""
                return f"the {self._loss} rose from {before:.4f} before training to {after:.4f}{at_best}"
        elif len(self._training) > 1:
            # Each step has other rows. So the margin, in nats, is wide if there are few targets or steps to go by.
            (first, targets), *recent = self._training
            lowest = min(loss for loss, _ in recent)
            if lowest > first + (2 + 6 / math.sqrt(targets or 1)) / math.sqrt(len(recent)):
                return f"the training loss rose from {first:.4f} to {lowest:.4f} or more"
        return None

    def summary(self) -> dict[str, Any]:
        decides = self.step and (self._args.load_best_model_at_end or self._args.early_stopping_patience)
        return {"best_step": self.step, **self._exported_scores()} if decides else {}

    def remarks(self) -> list[str]:
        if self.step is None:
            keeps = self._args.load_best_model_at_end
            return ["No rows were held out to find the best step by, so the model is that of the last"] * keeps
        lines, lowest, exported = [], self._scores["eval_loss"], self._exported_scores()["eval_loss"]
        if self.out_of_patience() and self._last_step < self._total:
            lines.append(
                f"Stopped after step {self._last_step}: {self._evaluations_since} evaluation(s) without a gain"
            )
        if self.kept_step:
            lines.append(f"The model is that of step {self.step}, which had the lowest {self._loss}")
        if self._first_loss is not None and exported > self._first_loss:
            lines.append(
                f"warning: the {self._loss} went from {self._first_loss:.4f} before training to {exported:.4f}, "
                "so the model is no better on those rows"
            )
        elif exported > _NOTABLE_RISE * lowest:
            lines.append(
                f"warning: the {self._loss} rose from {lowest:.4f} at step {self.step} to {exported:.4f}. "
                "--load_best_model_at_end keeps the best model"
            )
        return lines

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": [self.step, self._scores],
            "last": [self._last_step, self._last_scores],
            "evaluations_since": self._evaluations_since,
            "first_loss": self._first_loss,
            "training": self._training,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        (self.step, self._scores), (self._last_step, self._last_scores) = state["best"], state["last"]
        self._evaluations_since, self._first_loss = state["evaluations_since"], state["first_loss"]
        self._training = state["training"]

    def _exported_scores(self) -> dict[str, float]:
        return self._scores if self.kept_step else self._last_scores
