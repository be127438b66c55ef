"""Fine-tune a vision-language model with layer-wise learning-rate decay, model-supplied groups and EMA.

For a chat model, start from the recipe, which measures its learning rate and fits itself to the GPU:

    accelerate launch -q train_vlm_layerdecay.py --config configs/vlm_recommended.yaml --image_size 128 \\
        --model_name_or_path HuggingFaceTB/SmolVLM-256M-Instruct --dataset demo --output_dir outputs/vlm

The rates are InternVL's (Chen et al., arXiv 2312.14238); the groups hook and the EMA are after Libra.
Chat models train on assistant turns, and dual encoders on image-text retrieval. To save memory, a few linear layers
can train at a time (--max_instant_params), and a large batch can be contrasted in parts (--grad_cache).
"""

import math
import os
import random
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModel, AutoModelForImageTextToText, PreTrainedModel

from common.args import RotationArguments, UsageError, VisionArguments, flag, parse_args, refuse_unused
from common.data import Batch, count_steps, load_processor, load_vision_data, training_steps
from common.ema import Ema
from common.freezing import Rotation, Weights, budget, find_linear_layers, reduce_gradients
from common.model import TargetLoss, added_rows, empty_model, load_config, load_model, retrieval, tune_blocks
from common.optim import AutoRate, RotatingOptimizer, decay_groups, lr_schedule, optimizer_from_flags, towers
from common.optim.groups import model_supplied_groups
from common.run import Checkpoints, Monitor, Outline, dry_run, fit_memory, score_only, score_retrieval, score_text
from common.run.launch import exit_codes, launch_options, launched
from common.run.log import describe_groups, describe_lean_ops, warn_if_nothing_freezes

_VARIABLES = {
    "vision_layer_decay": "VIT_LAYER_DECAY_RATE",
    "language_layer_decay": "QLLAMA_LAYER_DECAY_RATE",
    "language_lr_scale": "QLLAMA_LR_SCALE",
}


@dataclass
class Arguments(VisionArguments, RotationArguments):
    """Fine-tune a chat model or a dual encoder on images and text, with lower rates for earlier layers."""

    vision_layer_decay: float = flag(
        1.0, "each vision block's rate over the next one's", aliases=["vit_layer_decay_rate"], above=0, at_most=1
    )
    language_layer_decay: float = flag(
        1.0, "the same for language", aliases=["qllama_layer_decay_rate"], above=0, at_most=1
    )
    language_lr_scale: float = flag(
        1.0, "multiplies the language scales, which are then capped at 1", aliases=["qllama_lr_scale"], above=0
    )
    projector_lr_scale: float = flag(1.0, "scale of what is in neither tower; not capped", above=0)
    freeze_vision: bool = flag(False, "do not train the vision tower")
    freeze_language: bool = flag(False, "do not train the language tower")
    freeze_projector: bool = flag(False, "do not train what is in neither tower")
    layer_rules: list[dict[str, Any]] | None = flag(
        None, "name rules that place irregular parameters; see docs/images.md"
    )
    max_instant_params: str = flag(
        "0",
        "how many parameters train at once, projector included: 500 (million), 10% (of the model), "
        "15%linear (of the linear layers), or 0 (all)",
    )
    reshuffle_steps: int = flag(10, "steps between draws", interval=True)
    churn_percent: float = flag(
        100.0, "share of the active layers that leaves at a draw, oldest first", above=0, at_most=100
    )
    train_embeddings: bool = flag(False, "the towers' embeddings, norms and head train throughout, outside the budget")
    grad_cache: bool = flag(False, "retrieval: contrast all rows of a step, over its accumulation and ranks")
    log_layer_norms: bool = flag(
        False, "at each evaluation, log every layer's norm and distance from its start", group="Output", may_change=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rotates:
            unused = ["reshuffle_steps", "churn_percent", "train_embeddings", "sampler", "optimizer_state"]
            unused += ["flush_allocator"]
            if self.packs_only_frozen and not (self.freeze_vision or self.freeze_language):
                unused.append("frozen_dtype")
            refuse_unused(self, unused, "without --max_instant_params, when all layers train")

    @property
    def rotates(self) -> bool:
        return budget.parse_budget(self.max_instant_params)[0] > 0

    def describe_method(self) -> str:
        rates = f"{self.vision_layer_decay} in vision and {self.language_layer_decay} in language"
        drawn = f"; random linear layers within {self.max_instant_params}" if self.rotates else ""
        return f"layer-wise rate decay of {rates}{drawn}"


def lr_scale(place: towers.Place, args: Arguments) -> float:
    """InternVL's formula, exactly. Depth is 0 before the blocks, i + 1 in block i, and blocks + 1 after them."""
    if place.tower is None:
        return args.projector_lr_scale
    rate = args.vision_layer_decay if place.tower == "vision" else args.language_layer_decay
    exponent = place.blocks + 1 - place.depth if place.depth <= place.blocks else -1
    return min(1.0, rate**exponent * (args.language_lr_scale if place.tower == "language" else 1))


def trainable_parameters(model: PreTrainedModel, args: Arguments) -> list[str]:
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    frozen = {"vision": args.freeze_vision, "language": args.freeze_language, None: args.freeze_projector}
    if any(frozen.values()):
        places = towers.locate_parameters(model, args.layer_rules)
        names = [name for name in names if not frozen[places[name].tower]]
    if not names:
        raise UsageError("--freeze_vision, --freeze_language and --freeze_projector leave nothing to train.")
    return names


def parameter_groups(model: PreTrainedModel, trainable: list[str], args: Arguments) -> list[dict[str, Any]]:
    """The model's own groups if it has them, or else groups by tower, depth and weight decay."""
    if hasattr(model, "get_optimizer_parameters"):
        if not (args.freeze_vision or args.freeze_language or args.freeze_projector):
            refuse_unused(args, ["layer_rules"], "on a model that supplies its own groups")
        return model_supplied_groups(model, trainable, args.weight_decay)
    places = towers.locate_parameters(model, args.layer_rules)
    if all(lr_scale(place, args) == 1 for place in places.values()):
        return decay_groups(model, "all", trainable, 1, args.weight_decay)
    groups = []
    for place in sorted(
        {places[name] for name in trainable}, key=lambda p: (["vision", None, "language"].index(p.tower), p.depth)
    ):
        position = (
            "before" if place.depth == 0 else "after" if place.depth > place.blocks else f"block_{place.depth - 1:02d}"
        )
        title = f"{place.tower}.{position}" if place.tower else "projector"
        members = [name for name in trainable if places[name] == place]
        groups += decay_groups(model, title, members, lr_scale(place, args), args.weight_decay)
    return groups


def tower_layers(model: PreTrainedModel, args: Arguments) -> dict[str, list[str]]:
    """The linear layers in the blocks of both towers, with the names of their parameters."""
    if not args.layer_rules:
        return find_linear_layers(model, towers.block_names(model))
    places = towers.locate_parameters(model, args.layer_rules)
    in_blocks = {name for name, place in places.items() if 0 < place.depth <= place.blocks}
    return {layer: names for layer, names in find_linear_layers(model, [""]).items() if names[0] in in_blocks}


def rotate_layers(
    model: PreTrainedModel, layers: dict[str, list[str]], trainable: list[str], args: Arguments
) -> tuple[Rotation, list[dict[str, str]]]:
    """Trainable `layers` are drawn at random, and the projector trains throughout. Also gives smaller budgets."""
    places, sizes = (
        towers.locate_parameters(model, args.layer_rules),
        {n: p.numel() for n, p in model.named_parameters()},
    )
    layers = {layer: names for layer, names in layers.items() if set(names) <= set(trainable)}
    if not layers:
        raise UsageError("--max_instant_params has no effect, since no linear layer of a tower trains. Remove it.")
    in_layers = {name for names in layers.values() for name in names}
    projector = [name for name in trainable if places[name].tower is None]
    always = [name for name in trainable if name not in in_layers] if args.train_embeddings else projector

    layer_sizes = {layer: sum(sizes[name] for name in names) for layer, names in layers.items()}
    taken = sum(sizes[name] for name in projector)
    room = budget.budget_for_layers(args.max_instant_params, layer_sizes, sum(sizes.values()), taken, "the projector")

    def shuffled(period: int) -> list[str]:
        return random.Random(f"{args.seed}/{period}").sample(list(layers), len(layers))

    # At each draw the oldest layers leave, and others enter in shuffled order until the budget is full.
    draws = partial(budget.take_turns, layer_sizes, room, shuffled, args.churn_percent, args.sampler == "shuffle")
    rotation = Rotation.from_sequence(layers, always, args.reshuffle_steps, draws)
    return rotation, budget.smaller_budgets(layer_sizes, room, taken)


def contrastive_loss(
    model: PreTrainedModel,
    images: torch.Tensor,
    texts: torch.Tensor,
    image_ids: torch.Tensor,
    caption_ids: torch.Tensor,
) -> torch.Tensor:
    """Summed over rows. Rows that share an image or a caption are positives of each other."""
    scale, total = model.logit_scale.float().exp(), images.new_zeros(())
    for start in range(0, len(images), 256):  # an evaluation has too many rows to hold all their pairs at once
        rows = slice(start, start + 256)
        positives = (image_ids[rows, None] == image_ids) | (caption_ids[rows, None] == caption_ids)
        to_texts = images[rows] @ texts.T * scale
        if getattr(model, "logit_bias", None) is not None:  # SigLIP judges each pair by itself
            total = total - F.logsigmoid(torch.where(positives, 1, -1) * (to_texts + model.logit_bias)).sum()
        else:
            targets = positives / positives.sum(dim=1, keepdim=True)
            for logits in (to_texts, texts[rows] @ images.T * scale):
                total = total + F.cross_entropy(logits, targets, reduction="sum") / 2
    return total


def cap_logit_scale(weights: Weights) -> None:
    """As in CLIP, the softmax loss multiplies similarities by at most 100. SigLIP's sigmoid loss has no cap."""
    if "logit_scale" in weights.masters and getattr(weights.model, "logit_bias", None) is None:
        spacing = 4 * torch.finfo(weights.policy.dtype).eps  # of stored values near the cap, so none rounds past it
        weights.masters["logit_scale"].clamp_(max=math.log(100) // spacing * spacing)


def outline_run(args: Arguments) -> Outline:
    """Decide what trains, when, and at which rates, on a model that has no weights."""
    model = outline_for_task(args)
    trainable, layers = trainable_parameters(model, args), tower_layers(model, args)
    rotation = Rotation({}, always=trainable, interval=args.reshuffle_steps, draw=lambda period: [])
    smaller: list[dict[str, str]] = []
    if args.rotates:
        rotation, smaller = rotate_layers(model, layers, trainable, args)
    groups = parameter_groups(model, rotation.parameters_of(rotation.modules), args)
    new_rows = added_rows(model, rotation.always, args)  # even a frozen head learns a template's new end token
    rotation.always = [*rotation.always, *new_rows]
    groups += decay_groups(model, "end_token", new_rows, 1, 0.0)
    optimizer = RotatingOptimizer(optimizer_from_flags(groups, args))  # any torch optimizers fit here
    # Chat rows need no image, so not every rank runs the vision tower: FSDP cannot gather it block by block.
    blocks = towers.block_names(model, ["language"]) if args.fsdp and args.task == "chat" else towers.block_names(model)
    return Outline(
        model, blocks, layers, rotation, optimizer, smaller=smaller, pair_loss=contrastive_loss, trained_rows=new_rows
    )


def train(args: Arguments, accelerator: Accelerator, checkpoints: Checkpoints) -> None:
    # Plan. On a GPU, or with --max_memory, this also chooses the memory flags that are not set.
    outline = fit_memory(outline_run, args, accelerator)
    blocks, rotation, optimizer = towers.block_names(outline.model), outline.rotation, outline.optimizer
    if args.rotates:
        warn_if_nothing_freezes(rotation, args, ["reshuffle_steps", "churn_percent"])
    notes = describe_groups(outline.model, optimizer.param_groups) + remarks(outline.model, args)
    if args.dry_run:
        return dry_run(outline, args, accelerator, notes)

    # Read the data, and then the weights: the base model's, or a checkpoint's.
    processor = load_processor(args, outline.model.config)
    data = load_vision_data(args, processor, outline.model)
    total_steps = count_steps(args, len(data.train), accelerator.num_processes)
    schedule = lr_schedule(args, total_steps)
    contrasted = args.per_device_train_batch_size * accelerator.num_processes
    by_micro_batch = args.task == "retrieval" and not args.grad_cache
    fixed = {"rows contrasted (--per_device_train_batch_size × processes)": contrasted if by_micro_batch else None}
    model = load_model(outline.model, args, checkpoints.choose(data, total_steps, fixed))
    tune_blocks(model, blocks, args)
    weights = Weights(model, args, accelerator, outline.blocks, outline.linear_layers, outline.trained_rows)
    # For mixed precision. DDP's wrapper is left out, since it fixes what trains; see docs/design.md.
    model = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    ema = Ema(weights, rotation.parameters_of(rotation.modules), args)

    target_loss: Any = None
    if args.task == "chat":
        target_loss = TargetLoss(model, args, accelerator, join_rows=False)
        notes += target_loss.report
        score = partial(score_text, target_loss, weights, data.eval, processor.tokenizer, args, accelerator)
    else:
        notes += describe_lean_ops(model, accelerator.device)
        embed, pair_loss = partial(retrieval.embed_pairs, model, accelerator), partial(contrastive_loss, model)
        score = partial(score_retrieval, embed, pair_loss, weights, data.eval, args, accelerator)
    if args.eval_only:
        return score_only(score, model, processor, data, args, accelerator)

    def summed_loss(batch: Batch) -> torch.Tensor:
        if args.task == "chat":
            return target_loss(batch)
        return pair_loss(*embed(batch)) / accelerator.num_processes  # each rank computes the loss of all rows

    # Go on from the checkpoint, if there is one.
    log = Monitor(args, accelerator, outline, data, total_steps, weights, ema, score, notes)
    done = checkpoints.start(weights, optimizer, ema, log, processor)
    auto_rate = AutoRate(schedule, log.rate_record, target_loss, weights, data.train, args)
    log.begin()

    for step in training_steps(data.train, args, accelerator, done, total_steps):
        if log.best.out_of_patience():
            break

        # Switch. A layer that enters keeps its group, and with it the rate of its depth.
        if rotation.switches_at(step.number):
            weights.activate(rotation.parameters_of(rotation.drawn_at(step.number)))
            optimizer.follow(weights, frozen_state=args.optimizer_state)
            ema.catch_up()

        # Forward and backward. Dividing by the whole step's targets weighs each alike in any micro-batch.
        if args.grad_cache:
            own_loss = retrieval.backward_with_cache(step, embed, pair_loss, accelerator)
        else:
            own_loss = torch.zeros((), device=accelerator.device)
            for batch in step.batches:
                batch_loss = summed_loss(batch) / step.targets
                accelerator.backward(batch_loss)
                own_loss += batch_loss.detach()
        loss, grad_norm = reduce_gradients(weights, accelerator, own_loss)

        # Update the masters, and write them back into the stored weights.
        learning_rate = schedule(step.number - 1)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_scale"]
        if grad_norm.isfinite():  # fp16 skips a step whose loss scale was too high
            if 0 < args.max_grad_norm < grad_norm:
                weights.scale_gradients(args.max_grad_norm / (grad_norm + 1e-6))  # clipping
            optimizer.step()
            cap_logit_scale(weights)
        weights.write_back(step.number)
        ema.update(step.number)
        if auto_rate.is_measuring and grad_norm.isfinite():  # --learning_rate auto, during the warm-up
            auto_rate.adjust(learning_rate)

        log.record(step, loss, learning_rate, grad_norm)
        checkpoints.save_if_due(step)  # and then evaluates, when that is due

    checkpoints.export()  # unless the model is clearly worse than its base
    log.end()


def outline_for_task(args: Arguments) -> PreTrainedModel:
    """The model without weights. Also settles `args.task`."""
    config = load_config(args)
    remote = "AutoModelForImageTextToText" in getattr(config, "auto_map", {})
    args.task = args.task or ("chat" if remote or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else "retrieval")
    outline = empty_model(AutoModelForImageTextToText if args.task == "chat" else AutoModel, config, args)
    if args.task == "retrieval":
        if not hasattr(outline, "logit_scale"):
            raise UsageError(
                f"--model_name_or_path {args.model_name_or_path} is no dual encoder, which --task retrieval needs. "
                "Chat models take --task chat, and text-only models train_lisa.py."
            )
        refuse_unused(args, ["eval_generate"], "with --task retrieval")
        if args.learning_rate == "auto":
            raise UsageError("--learning_rate auto measures predicted tokens, and retrieval has none. Give a number.")
    else:
        refuse_unused(args, ["grad_cache"], "with --task chat")
    return outline


def remarks(model: PreTrainedModel, args: Arguments) -> list[str]:
    """Start-up lines on settings that do less, or come from somewhere else, than one might think."""
    lines = [
        f"${variable} supplies the default of --{name}, which is now {getattr(args, name)}"
        for name, variable in _VARIABLES.items()
        if variable in os.environ
    ]
    if hasattr(model, "get_optimizer_parameters"):
        overridden = [f"--{name}" for name in (*_VARIABLES, "projector_lr_scale") if getattr(args, name) != 1]
        lines.append("Groups: from the model's get_optimizer_parameters()")
        lines += [f"warning: the model's own groups win over {', '.join(overridden)}"] if overridden else []
    elif args.language_lr_scale > 1:
        lines.append(
            f"warning: scales are capped at 1, which cancels --language_lr_scale {args.language_lr_scale} "
            "wherever it would pass 1"
        )
    if not (hasattr(model, "get_optimizer_parameters") or args.layer_rules):
        lines += towers.placement_notes(model)
    for tower in ("vision", "language", "projector"):
        if getattr(args, f"freeze_{tower}"):
            idle = [name for name in (f"{tower}_layer_decay", f"{tower}_lr_scale") if getattr(args, name, 1) != 1]
            lines += [f"warning: --{name} has no effect with --freeze_{tower}" for name in idle]
    if args.grad_cache:
        lines.append("Negatives: all rows of a step, over its accumulation and ranks.")
    elif args.task == "retrieval":
        lines.append(
            "Negatives: the rows of one micro-batch on all ranks. "
            "Gradient accumulation adds no negatives without --grad_cache."
        )
    return lines


def main(argv: list[str] | None = None) -> None:
    with exit_codes():
        args = parse_args(Arguments, argv, environment=_VARIABLES)
        accelerator = Accelerator(mixed_precision=args.mixed_precision, **launch_options(args))
        with launched(accelerator, args), Checkpoints(args, accelerator) as checkpoints:
            train(args, accelerator, checkpoints)


if __name__ == "__main__":
    main()
