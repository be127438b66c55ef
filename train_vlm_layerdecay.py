"""Fine-tune a vision-language model with layer-wise learning-rate decay, model-supplied groups and EMA.

The rates are InternVL's (Chen et al., arXiv 2312.14238); the groups hook and the EMA are after Libra.
Chat models train on assistant turns, and dual encoders on image-text retrieval.

    accelerate launch train_vlm_layerdecay.py --model_name_or_path HuggingFaceTB/SmolVLM-256M-Instruct \\
        --dataset demo --image_size 128 --output_dir outputs/vlm --vision_layer_decay 0.9 --ema_decay 0.99
"""

import math
import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModel, AutoModelForImageTextToText, PreTrainedModel

from common.args import UsageError, VisionArguments, flag, parse_args, refuse_unused
from common.base.devices import upload
from common.data import Batch, count_steps, gather_rows, load_processor, load_vision_data, training_steps
from common.ema import Ema
from common.freezing import Weights, reduce_gradients
from common.model import TargetLoss, empty_model, load_config, load_model, tune_blocks
from common.model.evaluation import score_retrieval, score_text, score_with_ema
from common.optim import RotatingOptimizer, decay_groups, lr_schedule, model_supplied_groups, optimizer_from_flags
from common.optim.towers import Place, locate_parameters, placement_notes, tower_blocks
from common.run import Checkpoints, exit_codes, export_model, launch_options, launched, plan_run
from common.run.log import RunLog, describe_groups, describe_lean_ops, end_token_warning

_VARIABLES = {
    "vision_layer_decay": "VIT_LAYER_DECAY_RATE",
    "language_layer_decay": "QLLAMA_LAYER_DECAY_RATE",
    "language_lr_scale": "QLLAMA_LR_SCALE",
}


@dataclass
class Arguments(VisionArguments):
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


def lr_scale(place: Place, args: Arguments) -> float:
    """InternVL's arithmetic, exactly. Depth is 0 before the blocks, i + 1 in block i, and blocks + 1 after them."""
    if place.tower is None:
        return args.projector_lr_scale
    rate = args.vision_layer_decay if place.tower == "vision" else args.language_layer_decay
    exponent = place.blocks + 1 - place.depth if place.depth <= place.blocks else -1
    return min(1.0, rate**exponent * (args.language_lr_scale if place.tower == "language" else 1))


def trainable_parameters(model: PreTrainedModel, args: Arguments) -> list[str]:
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    frozen = {"vision": args.freeze_vision, "language": args.freeze_language, None: args.freeze_projector}
    if any(frozen.values()):
        places = locate_parameters(model, args.layer_rules)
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
    places = locate_parameters(model, args.layer_rules)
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


def embed_pairs(model: PreTrainedModel, accelerator: Accelerator, batch: Batch) -> tuple[torch.Tensor, ...]:
    """Unit embeddings and ids of the images and captions of all processes, with gradients."""
    inputs = upload(dict(batch.inputs), accelerator.device)
    ids = inputs.pop("image_id"), inputs.pop("caption_id")
    with accelerator.autocast():
        output = model(**inputs)
    embeddings = (F.normalize(embeds.float(), dim=-1) for embeds in (output.image_embeds, output.text_embeds))
    return tuple(gather_rows(rows[: len(batch.indices)]) for rows in (*embeddings, *ids))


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


def train(args: Arguments, accelerator: Accelerator, checkpoints: Checkpoints) -> None:
    # Decide what trains, and at which rates, on an outline of the model that has no weights.
    outline = outline_for_task(args)
    trainable = trainable_parameters(outline, args)
    groups = parameter_groups(outline, trainable, args)
    optimizer = RotatingOptimizer(optimizer_from_flags(groups, args))  # any torch optimizers fit here
    report = describe_groups(outline, groups) + remarks(outline, args)
    names, towers = {module: name for name, module in outline.named_modules()}, tower_blocks(outline)
    vision_blocks, language_blocks = ([names[block] for block in towers[tower]] for tower in ("vision", "language"))
    # Chat rows need no image, so not every process runs the vision tower: it cannot be gathered block by block.
    shards = language_blocks if args.task == "chat" else vision_blocks + language_blocks
    if args.dry_run:
        return plan_run(outline, args, accelerator, report, shards, [trainable], optimizer=optimizer)

    # Read the data, and then the weights: the base model's, or a checkpoint's.
    processor = load_processor(args, outline.config)
    data = load_vision_data(args, processor)
    total_steps = count_steps(args, len(data.train), accelerator.num_processes)
    schedule = lr_schedule(args, total_steps)
    contrasted = args.per_device_train_batch_size * accelerator.num_processes if args.task == "retrieval" else None
    fixed = {"rows contrasted (--per_device_train_batch_size × processes)": contrasted}
    model = load_model(outline, args, checkpoints.choose(data, total_steps, fixed))
    report += end_token_warning(model, processor, data.end_token, trainable, "Remove --freeze_language")
    tune_blocks(model, vision_blocks + language_blocks, args)
    weights = Weights(model, args, accelerator, shards)
    # For mixed precision. DDP's wrapper is left out, since it fixes what trains; see docs/design.md.
    model = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    weights.activate(trainable)
    optimizer.follow(weights)
    ema = Ema(weights, trainable, args)

    if args.task == "chat":
        target_loss = TargetLoss(model, args, accelerator, join_rows=False)
        report += target_loss.report
        score = partial(score_text, target_loss, weights, data.eval, processor.tokenizer, args, accelerator)
    else:
        report += describe_lean_ops(model, accelerator.device)
        embed, pair_loss = partial(embed_pairs, model, accelerator), partial(contrastive_loss, model)
        score = partial(score_retrieval, embed, pair_loss, weights, data.eval, args, accelerator)
    log = RunLog(args, accelerator, data, total_steps, report)

    def summed_loss(batch: Batch) -> torch.Tensor:
        if args.task == "chat":
            return target_loss(batch)
        return pair_loss(*embed(batch)) / accelerator.num_processes  # each process computes the loss of all rows

    def evaluate(step: int) -> None:
        log.evaluation(step, score_with_ema(score, ema))

    done = checkpoints.start(weights, optimizer, ema, log, processor)
    if not done:
        evaluate(0)
    for step in training_steps(data.train, args, accelerator, done, total_steps):
        # Forward and backward. Dividing by the whole step's targets weighs each alike in any micro-batch.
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
                torch.nn.utils.clip_grads_with_norm_(weights.masters.values(), args.max_grad_norm, grad_norm)
            optimizer.step()
            cap_logit_scale(weights)
        weights.write_back(step.number)
        ema.update(step.number)

        # Log, evaluate and save.
        log.advance(step, loss)
        if step.is_due(args.logging_steps):
            log.training(step.number, learning_rate, grad_norm, weights, optimizer)
        if step.is_due(args.eval_steps) and not step.is_last:
            evaluate(step.number)
        if checkpoints.stop_requested() or step.is_due(args.save_steps):
            checkpoints.save(step.number)

    export_model(weights, ema, processor, args)
    evaluate(total_steps)
    log.finish(weights, optimizer, ema)


def outline_for_task(args: Arguments) -> PreTrainedModel:
    """The model without weights. Also settles `args.task`."""
    config = load_config(args, longest_default=8192)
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
        lines += placement_notes(model)
    for tower in ("vision", "language", "projector"):
        if getattr(args, f"freeze_{tower}"):
            idle = [name for name in (f"{tower}_layer_decay", f"{tower}_lr_scale") if getattr(args, name, 1) != 1]
            lines += [f"warning: --{name} has no effect with --freeze_{tower}" for name in idle]
    if args.task == "retrieval":
        lines.append(
            "Negatives: the rows of one forward pass in all processes. Gradient accumulation adds no negatives."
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
