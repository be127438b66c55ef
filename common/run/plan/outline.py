"""What a script has decided about a run before any weight loads."""

from dataclasses import dataclass, field
from typing import Any

from accelerate import Accelerator
from transformers import PreTrainedModel

from common.args import TrainingArguments
from common.freezing import Rotation
from common.model.head import TokenLoss
from common.model.loss import summed_cross_entropy
from common.optim import RotatingOptimizer

from .planner import plan_run
from .workload import Workload


@dataclass
class Outline:
    model: PreTrainedModel  # on the meta device
    blocks: list[str]
    linear_layers: dict[str, list[str]]
    rotation: Rotation
    optimizer: RotatingOptimizer
    token_loss: TokenLoss = summed_cross_entropy
    # Flags that make the active set smaller, and then smaller still: --max_memory's last resort.
    smaller: list[dict[str, Any]] = field(default_factory=list)

    def plan(self, args: TrainingArguments, accelerator: Accelerator, report: list[str], steps: int | None) -> None:
        """--dry_run, for a run of `steps` steps."""
        parts = self.blocks, self._active_sets(steps), self.linear_layers, self.token_loss, self.optimizer
        plan_run(self.model, args, accelerator, report, *parts)

    def workload(self, args: TrainingArguments, processes: int, memo: dict[Any, Any]) -> Workload:
        parts = self.blocks, self._active_sets(args.max_steps), self.linear_layers, self.token_loss, self.optimizer
        return Workload(self.model, args, processes, *parts, memo)

    def _active_sets(self, steps: int | None) -> list[list[str]]:
        return [self.rotation.parameters_of(drawn) for drawn in self.rotation.forecast(steps)]
