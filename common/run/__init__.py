"""What surrounds the loop: launch, checkpoints, logs, the export and the memory plan."""

from .best import BestModel
from .checkpoint.checkpoints import Checkpoints
from .eval_only import score_only
from .export import export_model
from .launch import exit_codes, launch_options, launched
from .plan.fit import fit_memory
from .plan.outline import Outline
from .plan.planner import plan_run

__all__ = ["Checkpoints", "exit_codes", "export_model", "launch_options", "launched", "plan_run"]
__all__ += ["Outline", "fit_memory"]
__all__ += ["BestModel", "score_only"]
