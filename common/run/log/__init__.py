"""The console, the log files and the model card."""

from common.model.lean_ops import describe_lean_ops

from . import coverage
from .coverage import describe_run, end_token_warning, planned_steps, warn_if_nothing_freezes
from .layer_norms import layer_norms
from .report import describe_groups

__all__ = [
    "coverage",
    "describe_groups",
    "describe_lean_ops",
    "describe_run",
    "end_token_warning",
    "layer_norms",
    "planned_steps",
    "warn_if_nothing_freezes",
]
