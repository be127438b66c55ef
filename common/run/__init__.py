"""What surrounds the loop: launch, checkpoints, scores, logs, the export and the memory plan."""

from common.model.evaluation import score_retrieval, score_text, score_with_ema

from .checkpoint.checkpoints import Checkpoints
from .eval_only import score_only
from .export import export_model
from .launch import exit_codes, launch_options, launched
from .monitor import Monitor, dry_run
from .outline import Outline, fit_memory

__all__ = [
    "Checkpoints",
    "Monitor",
    "Outline",
    "dry_run",
    "exit_codes",
    "export_model",
    "fit_memory",
    "launch_options",
    "launched",
    "score_only",
    "score_retrieval",
    "score_text",
    "score_with_ema",
]
