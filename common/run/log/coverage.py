"""Start-up lines on what a run will train, and on what it will leave out."""

import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from accelerate import PartialState
from torch import nn
from transformers import PreTrainedModel

from common.args import RotationArguments, TrainingArguments
from common.args.parsing import changed_flags
from common.base.console import Detail, say
from common.base.files import saved_flags
from common.data import count_steps
from common.freezing import Rotation
from common.model.added_tokens import describe_tokens
from common.model.lora import describe_adapters
from common.run.outline import first_turns, forecast, read_data

from .report import short_count

_HIGH_RATE = 1.2  # divided by the model's width


def describe_run(model: nn.Module, rotation: Rotation, steps: int | None, args: RotationArguments) -> list[str]:
    """What trains in a run of `steps` steps. Coverage is left out where it cannot be known beforehand."""
    draws = forecast(rotation, steps)
    first_steps = first_turns(rotation) if rotation.foreseeable else {}
    is_known = bool(steps and rotation.foreseeable)
    last = steps if steps and is_known else math.inf
    covered = [module for module in rotation.modules if first_steps.get(module, math.inf) <= last]

    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}

    def size(modules: list[str]) -> int:
        return sum(sizes[name] for name in set(rotation.parameters_of(modules)))

    total, most = sum(sizes.values()), max(map(size, draws))
    trained = size(covered if rotation.foreseeable else list(rotation.modules))
    counts = sorted({min(map(len, draws)), max(map(len, draws))})
    part = "all" if trained == total else f"{short_count(trained)} of"
    at_once = f", at most {short_count(most)} ({most / total:.0%}) at a time" if most < trained else ""
    lines = [
        f"Trains: {'up to ' * (not rotation.foreseeable)}{part} {short_count(total)} parameters{at_once}",
        Detail(
            f"Trainable in a step: {' to '.join(map(str, counts))} of {len(rotation.modules)} layers, drawn every "
            f"{rotation.interval} step(s), and {short_count(size([]))} parameters outside them"
        ),
    ]
    needed = max(first_steps.values()) if len(first_steps) == len(rotation.modules) else None
    if steps and is_known:
        lines += _warn_of_untrained(rotation, len(covered), needed, args)
    elif needed and needed > 1:
        lines[0] += f". Every layer has trained by step {needed:,}"
    if args.factored and args.optimizer_state == "reset" and len(draws[0]) < len(rotation.modules):
        lines.append("Adafactor's state is freed at each switch. It is small enough for --optimizer_state keep")
    width = getattr(model.config.get_text_config(), "hidden_size", 0)  # type: ignore[operator,union-attr]
    is_high = args.optim == "adafactor" and args.learning_rate != "auto" and args.learning_rate * width > _HIGH_RATE
    if is_high and not hasattr(model, "peft_config"):
        lines.append(
            f"warning: --learning_rate {args.learning_rate:g} is high for Adafactor in a model {width:,} wide, and may "
            "ruin it. --learning_rate auto measures one that suits it."
        )
    return lines + describe_tokens(model, rotation.always, args) + describe_adapters(model, rotation.modules)


def _warn_of_untrained(rotation: Rotation, covered: int, needed: int | None, args: RotationArguments) -> list[str]:
    modules = len(rotation.modules)
    if covered == modules:
        return []
    remedies = {
        "use --sampler shuffle": args.sampler == "uniform",
        "draw more often": rotation.interval > 1,
        "train more at once": True,
        f"take at least {needed or 0:,} steps": needed is not None,
    }
    remedy = ", or ".join(text for text, helps in remedies.items() if helps).capitalize()
    level = "warning: " if covered < 0.9 * modules else ""
    lines = [f"{level}{modules - covered} of {modules} layers will never train. {remedy}."]
    if _earlier_seed(args) == args.seed:
        lines.append(
            f"warning: {args.model_name_or_path} was itself trained with --seed {args.seed}, so the same layers "
            "are drawn again and the others stay untrained. Give another --seed."
        )
    return lines


def end_token_warning(
    model: PreTrainedModel, processor: Any, end_token: str | None, trainable: Collection[str], remedy: str
) -> list[str]:
    """A line for the summary, if answers end in a token that is new to the model and its head never trains.

    A base model's unused tokens have nearly the same row in the head, so no change to the blocks can single one out.
    """
    if not end_token or not model.can_generate():
        return []
    known = model.generation_config.eos_token_id
    end_id = getattr(processor, "tokenizer", processor).convert_tokens_to_ids(end_token)
    head = getattr(model.get_output_embeddings(), "weight", None)
    head_trains = any(weight is head and name in trainable for name, weight in model.named_parameters())
    if head_trains or end_id in (known if isinstance(known, list) else [known]):
        return []
    return [
        f"warning: answers end with {end_token}, which the model was not trained to stop at, and its embeddings are "
        f"frozen, so it may never learn to stop. {remedy}, or pass --chat_template default, which ends with EOS."
    ]


def planned_steps(model: Any, args: TrainingArguments, ranks: int, load_data: Callable | None = None) -> int | None:
    """A run's length for --dry_run: --max_steps, or else counted from the data, if that can be read."""
    if args.max_steps or isinstance(data := read_data(model, args, load_data), str):
        return args.max_steps
    return count_steps(args, len(data.train), args.dry_run_processes or ranks)


def _earlier_seed(args: TrainingArguments) -> int | None:
    """The seed of the run that wrote the base model, if it is an export or a checkpoint in that run's folder."""
    folder = Path(args.model_name_or_path).resolve()
    if re.fullmatch(r"ema|checkpoint-\d+", folder.name):
        folder = folder.parent
    return saved_flags(folder).get("seed")


def warn_if_nothing_freezes(rotation: Rotation, args: RotationArguments, own_flags: list[str]) -> None:
    """Name the flags that do nothing since every module is drawn. `own_flags` are the script's, about its draws."""
    if len(rotation.drawn_at(1)) < len(rotation.modules):
        return
    idle = changed_flags(args, [*own_flags, "sampler", "optimizer_state", "flush_allocator"])
    if args.packs_only_frozen:
        idle.append("frozen_dtype")
    for name in idle:
        if name not in (args.chosen or {}) and PartialState().is_main_process:
            say(f"warning: --{name} has no effect, since all layers train at once")
