"""LISA: fine-tune a language model by training a few randomly drawn blocks at a time.

    accelerate launch -q train_lisa.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
        --dataset demo --output_dir outputs/lisa

For the best model with no tuning, use the recipe: train_random_linear.py --config configs/recommended.yaml.

Pan et al., "LISA: Layerwise Importance Sampling for Memory-Efficient Large Language Model Fine-Tuning",
arXiv 2403.17919. Gradients, fp32 masters and Adam state exist only for what is trainable at the time.
"""

import math
import random
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from common.args import RotationArguments, UsageError, flag, parse_args, refuse_unused
from common.data import count_steps, load_text_data, training_steps
from common.ema import Ema
from common.freezing import Rotation, Weights, find_blocks, find_linear_layers, parameters_outside, reduce_gradients
from common.model import TargetLoss, added_rows, empty_model, load_config, load_model, load_tokenizer, tune_blocks
from common.model.replay import Replay, kl_divergence
from common.optim import AutoRate, RotatingOptimizer, decay_groups, lr_schedule, optimizer_from_flags
from common.run import Checkpoints, Monitor, Outline, dry_run, fit_memory, score_only, score_text
from common.run.launch import exit_codes, launch_options, launched
from common.run.log import warn_if_nothing_freezes


@dataclass
class Arguments(RotationArguments):
    """Fine-tune a causal language model by LISA, or by one of the paper's two baselines."""

    method: Literal["lisa", "full", "lora"] = flag("lisa", "full and lora train every block in every step")
    lisa_n_layers: int = flag(2, "blocks that train at once (γ)", aliases=["lisa_activated_layers"], at_least=1)
    lisa_step_interval: int = flag(20, "steps between draws (K)", aliases=["lisa_interval_steps"], interval=True)
    lisa_layers_attribute: str | None = flag(None, "path of the list of blocks (default: found from the model)")
    freeze_embeddings: bool = flag(False, "freeze all outside the blocks: embeddings, final norm and head")
    embedding_lr_scale: float = flag(1.0, "multiplies the learning rate of all outside the blocks", above=0)
    lora_r: int = flag(128, "rank of the adapters, on every linear layer of the blocks", at_least=1)
    lora_alpha: float | None = flag(None, "adapters are scaled by alpha / r (default: r)", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(self)

    def describe_method(self) -> str:
        return {
            "lisa": f"LISA, with {self.lisa_n_layers} block(s) drawn every {self.lisa_step_interval} step(s)",
            "full": "full fine-tuning",
            "lora": f"LoRA of rank {self.lora_r}, merged into the weights",
        }[self.method]


def draw_blocks(blocks: list[str], period: int, args: Arguments) -> list[str]:
    """The blocks that train in a period. A function of the seed, so every rank and every resume agrees."""
    if args.method != "lisa":
        return blocks
    if args.sampler == "uniform":
        return random.Random(f"{args.seed}/{period}").sample(blocks, args.lisa_n_layers)
    cycle, turn = divmod(period, math.ceil(len(blocks) / args.lisa_n_layers))
    order = random.Random(f"{args.seed}/{cycle}").sample(blocks, len(blocks))
    # A cycle's last turn is filled up from its first, so that memory is the same in every period.
    return (order + order)[turn * args.lisa_n_layers :][: args.lisa_n_layers]


def prepare_method(model: PreTrainedModel, args: Arguments) -> tuple[dict[str, list[str]], list[str]]:
    """The names of what trains in each block, and of what trains throughout. For LoRA, adds the adapters."""
    blocks = find_blocks(model, args.lisa_layers_attribute)
    if args.method == "lisa" and args.lisa_n_layers > len(blocks):
        raise UsageError(f"--lisa_n_layers {args.lisa_n_layers} is more than the model's {len(blocks)} blocks.")
    if args.method != "lora":
        return blocks, [] if args.freeze_embeddings else parameters_outside(model, blocks)

    from peft import LoraConfig  # slow to import

    from common.model.lora import adaptable_layers, with_adapters

    targets = adaptable_layers(model, blocks)  # the start-up summary lists the rest
    transposed = isinstance(model.get_submodule(targets[0]), Conv1D)
    lora = LoraConfig(
        r=args.lora_r, lora_alpha=args.lora_alpha or args.lora_r, target_modules=targets, fan_in_fan_out=transposed
    )
    blocks = find_blocks(with_adapters(model, blocks, lora), args.lisa_layers_attribute)
    return {block: [name for name in names if ".lora_" in name] for block, names in blocks.items()}, []


def token_loss(args: Arguments, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The loss of each of some target tokens, from their fp32 logits of shape (tokens, vocabulary)."""
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def replay_loss(args: Arguments, logits: torch.Tensor, ids: torch.Tensor, log_probs: torch.Tensor) -> torch.Tensor:
    """The loss of each replayed token: how far its prediction has moved from the base model's top `log_probs`."""
    return args.replay_weight * kl_divergence(logits, ids, log_probs)


def outline_run(args: Arguments) -> Outline:
    """Decide what trains, and with which optimizer, on a model that has no weights."""
    model = empty_model(AutoModelForCausalLM, load_config(args), args)
    blocks, always = prepare_method(model, args)
    layers = {name: names for name, names in find_linear_layers(model, blocks).items() if ".lora_" not in name}
    new_rows = added_rows(model, always, args)  # even frozen embeddings learn new tokens, and a new end token
    draw = partial(draw_blocks, list(blocks), args=args)
    rotation = Rotation(blocks, [*always, *new_rows], args.lisa_step_interval, draw)
    in_blocks = [name for names in blocks.values() for name in names]
    groups = decay_groups(model, "blocks", in_blocks, 1, args.weight_decay)
    groups += decay_groups(model, "embeddings", always, args.embedding_lr_scale, args.weight_decay)
    groups += decay_groups(model, "added_tokens", new_rows, 1, 0.0)
    optimizer = RotatingOptimizer(optimizer_from_flags(groups, args))  # any torch optimizers fit here
    fewer_blocks = range(args.lisa_n_layers - 1, 0, -1) if args.method == "lisa" else ()
    smaller = [{"lisa_n_layers": count} for count in fewer_blocks if "lisa_n_layers" not in args.given]
    loss = partial(token_loss, args)
    return Outline(model, list(blocks), layers, rotation, optimizer, loss, smaller, trained_rows=new_rows)


def train(args: Arguments, accelerator: Accelerator, checkpoints: Checkpoints) -> None:
    # Plan. On a GPU, or with --max_memory, this also chooses the memory flags that are not set.
    outline = fit_memory(outline_run, args, accelerator)
    blocks, rotation, optimizer = outline.blocks, outline.rotation, outline.optimizer
    if args.method == "lisa":
        warn_if_nothing_freezes(rotation, args, ["lisa_step_interval"])
    if args.dry_run:
        return dry_run(outline, args, accelerator)

    # Read the data, and then the weights: the base model's, or a checkpoint's.
    tokenizer = load_tokenizer(args)
    data = load_text_data(args, tokenizer, outline.model)
    total_steps = count_steps(args, len(data.train), accelerator.num_processes)
    schedule = lr_schedule(args, total_steps)
    model = load_model(outline.model, args, checkpoints.choose(data, total_steps))
    prepare_method(model, args)
    tune_blocks(model, blocks, args)
    weights = Weights(model, args, accelerator, blocks, outline.linear_layers, outline.trained_rows)
    # For mixed precision. DDP's wrapper is left out, since it fixes what trains; see docs/design.md.
    model = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    ema = Ema(weights, rotation.parameters_of(rotation.modules), args)
    target_loss = TargetLoss(model, args, accelerator)
    score = partial(score_text, target_loss, weights, data.eval, tokenizer, args, accelerator)
    if args.eval_only:
        return score_only(score, model, tokenizer, data, args, accelerator)

    # Go on from the checkpoint, if there is one. Otherwise the base model writes the samples to replay.
    replay = Replay(target_loss, weights, data.train, total_steps, args, accelerator)
    log = Monitor(args, accelerator, outline, data, total_steps, weights, ema, score, target_loss.report, replay)
    done = checkpoints.start(weights, optimizer, ema, log, tokenizer)
    replay.sample()
    auto_rate = AutoRate(schedule, log.rate_record, target_loss, weights, data.train, args)
    log.begin()

    for step in training_steps(data.train, args, accelerator, done, total_steps, joined=target_loss.joins_rows):
        if log.best.out_of_patience():
            break

        # Switch. What freezes loses its fp32 master and, unless --optimizer_state keeps it, its optimizer state.
        if rotation.switches_at(step.number):
            weights.activate(rotation.parameters_of(rotation.drawn_at(step.number)))
            optimizer.follow(weights, frozen_state=args.optimizer_state)
            ema.catch_up()

        # Forward and backward. Dividing by the whole step's targets weighs each token alike in any micro-batch.
        # With --replay_weight, a few of the base model's samples come along, so that it keeps what it knew.
        step_loss = replay.beside(partial(token_loss, args), partial(replay_loss, args))
        own_loss = torch.zeros((), device=accelerator.device)
        for batch in replay.added_to(step):
            batch_loss = target_loss(batch, step_loss) / step.targets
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
        weights.write_back(step.number)
        ema.update(step.number)
        if auto_rate.is_measuring and grad_norm.isfinite():  # --learning_rate auto, during the warm-up
            auto_rate.adjust(learning_rate)

        log.record(step, loss, learning_rate, grad_norm)
        checkpoints.save_if_due(step)  # and then evaluates, when that is due

    checkpoints.export()  # unless the model is clearly worse than its base
    log.end()


def check_flags(args: Arguments) -> None:
    """Refuse flags that are malformed, or that would have no effect."""
    unused = ["freeze_embeddings", "embedding_lr_scale"] if args.method == "lora" else []
    if args.method != "lisa":
        unused += ["lisa_n_layers", "lisa_step_interval", "sampler", "optimizer_state", "flush_allocator"]
    if args.method != "lora":
        refuse_unused(args, ["lora_r", "lora_alpha"], f"with --method {args.method} (LoRA needs --method lora)")
    refuse_unused(args, unused, f"with --method {args.method}")
    if args.freeze_embeddings:
        refuse_unused(args, ["embedding_lr_scale"], "with --freeze_embeddings")
    if args.method == "full" and args.packs_only_frozen:
        raise UsageError(f"--frozen_dtype {args.frozen_dtype} has no effect: --method full freezes no block.")


def main(argv: list[str] | None = None) -> None:
    with exit_codes():
        args = parse_args(Arguments, argv)
        accelerator = Accelerator(mixed_precision=args.mixed_precision, **launch_options(args))
        with launched(accelerator, args), Checkpoints(args, accelerator) as checkpoints:
            train(args, accelerator, checkpoints)


if __name__ == "__main__":
    main()
