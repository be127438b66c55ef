"""What a script has decided about a run before any weight loads, and the ways into the planner.

The planner builds on torch's private fake tensors, so it is imported only when a plan is made.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from common.args import TrainingArguments, UsageError, VisionArguments
from common.base.distributed import on_main
from common.base.gpu import gpu_module, use_precision
from common.data import Splits, count_steps, load_processor, load_text_data, load_vision_data
from common.data.prepare import check_local_rows
from common.freezing import Rotation
from common.freezing.policy import StoragePolicy
from common.model import load_config, load_tokenizer
from common.model.head import TokenLoss
from common.model.loss import cross_entropy
from common.model.precision import why_imprecise
from common.optim import RotatingOptimizer

_FORECAST_PERIODS = 1000  # enough for the start-up summary and the memory plan, however long the run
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
    fit: list[str] = field(default_factory=list)  # for the start-up summary: where the run fits, and how long it takes
    traces: dict[Any, Any] = field(default_factory=dict, repr=False)  # the planner's, which take long to make

    def plan(self, args: TrainingArguments, accelerator: Accelerator, report: list[str], steps: int | None) -> None:
        """--dry_run, for a run of `steps` steps, or if that is None, of as many as its data gives."""
        from .plan.planner import report_plan
        from .plan.workload import Workload

        ranks = args.dry_run_processes or accelerator.num_processes
        report_plan(Workload(self, args, ranks, read_data(self.model, args, self.load_data), steps), report)


def fit_memory(outline_run: Callable[[_Args], Outline], args: _Args, accelerator: Accelerator) -> Outline:
    """The script's outline of the run, once the memory flags in `args` fit the machine. Call it on every rank.

    It also settles --mixed_precision auto, and an interval between draws that was not given. `args` is frozen
    afterwards. A run whose working files would fill the disk is refused.
    """
    unfitted = dict(vars(args))
    outline = _fitted(outline_run, args, accelerator)
    while args.probes_precision and (reason := on_main(partial(why_imprecise, outline.model, args, accelerator))):
        rotation, tried = outline.rotation, args.mixed_precision
        has_frozen = len(rotation.drawn_at(1)) < len(rotation.modules) or hasattr(outline.model, "peft_config")
        files_dtype = load_config(args).dtype
        vars(args).clear()
        vars(args).update(unfitted)
        # fp16 has three bits more than bf16, but is fast only on a GPU.
        precision = "fp16" if tried == "bf16" and accelerator.device.type != "cpu" else "no"
        args.set_precision(precision, ("bf16" if files_dtype == torch.bfloat16 else "fp16") if has_frozen else None)
        use_precision(accelerator, precision)
        accelerator.print(f"Precision: {precision.replace('no', 'fp32')}, since in {tried} {reason}", flush=True)
        outline = _fitted(outline_run, args, accelerator)
    args.freeze()
    return outline


def _fitted(outline_run: Callable[[_Args], Outline], args: _Args, accelerator: Accelerator) -> Outline:
    outline = _with_suitable_interval(outline_run, args, accelerator.num_processes)
    policy = StoragePolicy(args)
    if args.frozen_device and not (policy.offloads_active or args.eval_only):
        active = outline.rotation.parameters_of(outline.rotation.drawn_at(1))
        if policy.offloaded(outline.model, outline.linear_layers) <= set(active):
            accelerator.print(
                "warning: --frozen_device offloads no weight, since all train at once. "
                "Add --optim spectral, or train fewer layers at a time"
            )
    if has_limit(args, accelerator) or args.frozen_device == "disk":
        from .plan.fit import fitted

        outline = fitted(outline_run, outline, args, accelerator)
    return outline


def _with_suitable_interval(outline_run: Callable[[_Args], Outline], args: _Args, ranks: int) -> Outline:
    """Shorten a default interval between draws until every module gets a turn. A resumed run keeps its own."""
    outline = outline_run(args)
    rotation = outline.rotation
    if args.eval_only or len(rotation.drawn_at(1)) == len(rotation.modules):
        return outline
    for flag in dataclasses.fields(args):
        is_default = flag.name not in args.given and getattr(args, flag.name) == flag.default
        if not (flag.metadata.get("interval") and is_default and flag.default == rotation.interval):
            continue
        steps = args.max_steps
        with contextlib.suppress(UsageError):  # a fork may read data of its own, and otherwise the script reports it
            if not steps and isinstance(data := read_data(outline.model, args, outline.load_data), Splits):
                steps = count_steps(args, len(data.train), args.dry_run_processes or ranks)
        periods = math.ceil(max(first_turns(rotation).values()) / rotation.interval)
        suitable = min(rotation.interval, max(1, steps // periods)) if steps else rotation.interval
        setattr(args, flag.name, args.resumed.get("settings", {}).get(f"--{flag.name}", suitable))
        if getattr(args, flag.name) != flag.default and (new := outline_run(args)).rotation.interval != flag.default:
            return new
        setattr(args, flag.name, flag.default)  # it suits, or a fork's rotation does not follow this flag
    return outline


def forecast(rotation: Rotation, steps: int | None) -> list[list[str]]:
    """The draws of a run of `steps` steps, or the first ones of a run that is very long or of unknown length."""
    periods = min(math.ceil(steps / rotation.interval), _FORECAST_PERIODS) if steps else _FORECAST_PERIODS
    return [rotation.draw(period) for period in range(periods)]


def first_turns(rotation: Rotation) -> dict[str, int]:
    """The step at which each module is first drawn, however long the run. A fork may never draw some."""
    first: dict[str, int] = {}
    period, latest = 0, 0
    patience = max(1000, 20 * len(rotation.modules))  # uniform draws all but never miss a module for so long
    while len(first) < len(rotation.modules) and period < latest + patience:
        for module in rotation.draw(period):
            if module not in first:
                first[module], latest = period * rotation.interval + 1, period
        period += 1
    return first


def device_kind(args: TrainingArguments, accelerator: Accelerator) -> str:
    return args.dry_run_device if args.dry_run else "cpu" if accelerator.device.type == "cpu" else "gpu"


def has_limit(args: TrainingArguments, accelerator: Accelerator) -> bool:
    """Whether there is a size to fit the run to: the user's, or the GPU's."""
    has_gpu = device_kind(args, accelerator) == "gpu" and gpu_module()
    return bool(args.max_memory or args.max_host_memory or has_gpu)


def require_fitted(args: TrainingArguments) -> None:
    if (args.max_memory or args.max_host_memory) and args.chosen is None:
        raise UsageError("--max_memory and --max_host_memory have no effect: this script does not call fit_memory.")


def read_data(model: Any, args: TrainingArguments, load: Callable[[], Splits] | None = None) -> Splits | str:
    """The run's data, or why there is none: --dry_run needs no tokenizer. Call it on every rank."""
    if not (args.dataset or args.eval_only):
        return "no --dataset is given"

    def load_owner() -> Any:
        return load_processor(args, model.config) if isinstance(args, VisionArguments) else load_tokenizer(args)

    images = isinstance(args, VisionArguments)
    load_data: Any = load_vision_data if images else load_text_data
    try:
        return load() if load else load_data(args, load_owner(), model)
    except UsageError:
        if not args.dry_run:
            raise
        try:
            load_owner()
        except UsageError as error:
            if not load:
                check_local_rows(args, images)
            return f"the data cannot be made into tokens ({str(error).rstrip('.')})"
        raise
