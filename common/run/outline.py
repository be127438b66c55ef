"""What a script has decided about a run before any weight loads, and the ways into the planner.

The planner builds on torch's private fake tensors, so it is imported only when a plan is made.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from common.args import TrainingArguments, UsageError, VisionArguments
from common.data import Splits, load_processor, load_text_data, load_vision_data
from common.freezing import Rotation
from common.freezing.policy import StoragePolicy
from common.model import load_tokenizer
from common.model.head import TokenLoss
from common.model.loss import cross_entropy
from common.optim import RotatingOptimizer

_Args = TypeVar("_Args", bound=TrainingArguments)


@dataclass
class Outline:
    model: PreTrainedModel  # on the meta device
    blocks: list[str]
    linear_layers: dict[str, list[str]]
    rotation: Rotation
    optimizer: RotatingOptimizer
    token_loss: TokenLoss = cross_entropy
    # Flags that make the active set smaller, and then smaller still: --max_memory's last resort.
    smaller: list[dict[str, Any]] = field(default_factory=list)
    # In retrieval, in place of `token_loss`: of the model, the image and text embeddings, and the ids of both.
    pair_loss: Callable[..., torch.Tensor] | None = None
    trained_rows: dict[str, list[int]] = field(default_factory=dict)  # see `Weights`
    load_data: Callable[[], Splits] | None = None  # for a script that reads its data in a way of its own
    sequences_per_row: int = 1  # 2 if a row is a pair of answers
    traces: dict[Any, Any] = field(default_factory=dict, repr=False)  # the planner's, which take long to make

    def plan(self, args: TrainingArguments, accelerator: Accelerator, report: list[str], steps: int | None) -> None:
        """--dry_run, for a run of `steps` steps, or if that is None, of as many as its data gives."""
        from .plan.planner import report_plan
        from .plan.workload import Workload

        ranks = args.dry_run_processes or accelerator.num_processes
        report_plan(Workload(self, args, ranks, read_data(self.model, args, self.load_data), steps), report)


def fit_memory(outline_run: Callable[[_Args], Outline], args: _Args, accelerator: Accelerator) -> Outline:
    """The script's outline of the run, once the memory flags in `args` fit the machine. Call it on every rank.

    `args` is frozen afterwards. Also refuses a run whose working files would fill the disk.
    """
    outline = outline_run(args)
    policy = StoragePolicy(args)
    if args.frozen_device and not (policy.offloads_active or args.eval_only):
        active = outline.rotation.parameters_of(outline.rotation.forecast(1)[0])
        if policy.offloaded(outline.model, outline.linear_layers) <= set(active):
            accelerator.print(
                "warning: --frozen_device offloads no weight, since all train at once. "
                "Add --optim spectral, or let layers take turns"
            )
    if has_limit(args, accelerator) or args.frozen_device == "disk":
        from .plan.fit import fitted

        outline = fitted(outline_run, outline, args, accelerator)
    args.freeze()
    return outline


def device_kind(args: TrainingArguments, accelerator: Accelerator) -> str:
    return args.dry_run_device if args.dry_run else "cpu" if accelerator.device.type == "cpu" else "gpu"


def has_limit(args: TrainingArguments, accelerator: Accelerator) -> bool:
    """Whether there is a size to fit the run to: the user's, or the GPU's."""
    has_gpu = device_kind(args, accelerator) == "gpu" and torch.cuda.is_available()
    return bool(args.max_memory or args.max_host_memory or has_gpu)


def require_fitted(args: TrainingArguments) -> None:
    if (args.max_memory or args.max_host_memory) and args.chosen is None:
        raise UsageError("--max_memory and --max_host_memory have no effect: this script does not call fit_memory.")


def read_data(model: Any, args: TrainingArguments, load: Callable[[], Splits] | None = None) -> Splits | str:
    """The run's data, or why there is none: --dry_run needs no more than the model's config. Call it on every rank."""
    if not (args.dataset or args.eval_only):
        return "no --dataset is given"
    try:
        if load:
            return load()
        if isinstance(args, VisionArguments):
            return load_vision_data(args, load_processor(args, model.config), model)
        return load_text_data(args, load_tokenizer(args), model)
    except UsageError as error:
        if not args.dry_run:
            raise
        return f"the data cannot be read ({str(error).rstrip('.')})"
