"""--dry_run: plans a run's memory from the model's config."""

from accelerate import Accelerator
from torch import nn

from .args import TrainingArguments
from .errors import UsageError


def plan_run(
    model: nn.Module,
    args: TrainingArguments,
    accelerator: Accelerator,
    report: list[str],
    blocks: list[str],
    active_sets: list[list[str]],
    linear_layers: dict[str, list[str]] | None = None,
) -> None:
    raise UsageError("--dry_run is not available yet.")
