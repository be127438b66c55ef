"""The console, the log files and the model card."""

from .layer_norms import layer_norms
from .metrics import RunLog
from .report import describe_groups, describe_rotation, describe_run

__all__ = ["RunLog", "describe_groups", "describe_rotation", "describe_run", "layer_norms"]
