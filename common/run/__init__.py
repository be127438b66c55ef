"""What surrounds the loop: launch, checkpoints, logs, the export and the memory plan."""

from .checkpoint.checkpoints import Checkpoints
from .exits import exit_codes
from .export import export_model
from .launch import launch_options, launched
from .log.layer_norms import layer_norms
from .log.metrics import RunLog
from .log.report import describe_groups, describe_rotation
from .plan.planner import plan_run

__all__ = [
    "Checkpoints",
    "RunLog",
    "describe_groups",
    "describe_rotation",
    "exit_codes",
    "export_model",
    "launch_options",
    "launched",
    "layer_norms",
    "plan_run",
]
