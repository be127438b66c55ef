"""Random linear layers: train a whole language model within a budget of trainable parameters.

Start from the recipe, which measures its learning rate and fits itself to the GPU:

    accelerate launch -q train_random_linear.py --config configs/recommended.yaml \\
        --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset demo --output_dir outputs/mine

The method is QRotaryTraining's. A few linear layers are trainable at a time, and the frozen ones are stored in 16, 8
or 4 bits, as with --max_instant_params 10% --frozen_dtype nf4.
"""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

from common.args import RotationArguments, UsageError, flag, parse_args, refuse_unused
from common.data import count_steps, load_text_data, training_steps
from common.ema import Ema
from common.freezing import Rotation, Weights, find_blocks, find_linear_layers, parameters_outside, reduce_gradients
from common.freezing.budget import budget_for_layers, fill_budget, parse_budget, smaller_budgets
from common.model import TargetLoss, added_rows, empty_model, load_config, load_model, load_tokenizer, tune_blocks
from common.model.replay import Replay, kl_divergence
from common.optim import AutoRate, RotatingOptimizer, decay_groups, lr_schedule, optimizer_from_flags
from common.run import Checkpoints, Monitor, Outline, dry_run, fit_memory, score_only, score_text
from common.run.launch import exit_codes, launch_options, launched
from common.run.log import warn_if_nothing_freezes


@dataclass
class Arguments(RotationArguments):
    """Fine-tune a causal language model by rotating through its linear layers."""

    max_instant_params: str = flag(
        "10%",
        "how many parameters train at once: 500 (million), 10% (of the model), 15%linear (of the linear layers), "
        "or 0 (all)",
    )
    reshuffle_steps: int = flag(10, "steps between draws", interval=True)
    churn_percent: float = flag(
        100.0, "share of the active layers that leaves at a draw, oldest first", above=0, at_most=100
    )
    train_non_linear_layers: bool = flag(False, "train embeddings, norms and head throughout, within the budget")
    train_embeddings: bool = flag(False, "train embeddings, norms and head throughout, outside the budget")
    embedding_lr_scale: float = flag(1.0, "multiplies the learning rate of embeddings, norms and head", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(self)

    def describe_method(self) -> str:
        if parse_budget(self.max_instant_params)[0] == 0:
            return "all linear layers at once"
        return f"random linear layers within {self.max_instant_params}, drawn every {self.reshuffle_steps} step(s)"


def endless_draws(sizes: dict[str, int], budget: int, args: Arguments) -> Iterator[list[str]]:
    """The active layers of each period, oldest first. A function of the seed, so every rank and resume agrees."""
    active: list[str] = []
    queue: list[str] = []
    for period in itertools.count():
        # The oldest layers leave, and others enter in shuffled order until the budget is full.
        active = active[math.ceil(len(active) * args.churn_percent / 100) :]
        shuffled = random.Random(f"{args.seed}/{period}").sample(list(sizes), len(sizes))
        if args.sampler == "uniform":  # a new queue each time, behind a layer that was too large to enter
            queue = fill_budget(active, queue + shuffled, sizes, budget)
        else:  # one queue, which grows only once all of it fits, so that no layer is drawn twice early
            if sum(sizes[name] for name in active + queue) <= budget:
                queue += shuffled
            fill_budget(active, queue, sizes, budget)
        yield active


def token_loss(args: Arguments, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The loss of each of some target tokens, from their fp32 logits of shape (tokens, vocabulary)."""
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def replay_loss(args: Arguments, logits: torch.Tensor, ids: torch.Tensor, log_probs: torch.Tensor) -> torch.Tensor:
    """The loss of each replayed token: how far its prediction has moved from the base model's top `log_probs`."""
    return args.replay_weight * kl_divergence(logits, ids, log_probs)


def outline_run(args: Arguments) -> Outline:
    """Decide what trains, and with which optimizer, on a model that has no weights."""
    model = empty_model(AutoModelForCausalLM, load_config(args), args)
    blocks = find_blocks(model)
    layers = find_linear_layers(model, blocks)
    always = parameters_outside(model, layers) if args.train_non_linear_layers or args.train_embeddings else []
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    layer_sizes = {layer: sum(sizes[name] for name in names) for layer, names in layers.items()}
    within_budget = sum(sizes[name] for name in always) if args.train_non_linear_layers else 0
    budget = budget_for_layers(
        args.max_instant_params, layer_sizes, sum(sizes.values()), within_budget, "--train_non_linear_layers"
    )
    draws = partial(endless_draws, layer_sizes, budget, args)
    new_rows = added_rows(model, always, args)  # even frozen embeddings learn new tokens, and a new end token
    rotation = Rotation.from_sequence(layers, [*always, *new_rows], args.reshuffle_steps, draws)
    always_scale = args.embedding_lr_scale
    if args.train_non_linear_layers:  # QRotaryTraining lowers their rate by how much more often they are updated
        always_scale /= math.ceil(sum(layer_sizes.values()) / sum(layer_sizes[layer] for layer in rotation.drawn_at(1)))
    in_layers = [name for names in layers.values() for name in names]
    groups = decay_groups(model, "linear", in_layers, 1, args.weight_decay)
    groups += decay_groups(model, "non_linear", always, always_scale, args.weight_decay)
    groups += decay_groups(model, "added_tokens", new_rows, 1, 0.0)
    optimizer = RotatingOptimizer(optimizer_from_flags(groups, args))  # any torch optimizers fit here
    smaller = smaller_budgets(layer_sizes, budget, within_budget)
    loss = partial(token_loss, args)
    return Outline(model, list(blocks), layers, rotation, optimizer, loss, smaller, trained_rows=new_rows)


def train(args: Arguments, accelerator: Accelerator, checkpoints: Checkpoints) -> None:
    # Plan. On a GPU, or with --max_memory, this also chooses the memory flags that are not set.
    outline = fit_memory(outline_run, args, accelerator)
    blocks, rotation, optimizer = outline.blocks, outline.rotation, outline.optimizer
    warn_if_nothing_freezes(rotation, args, ["reshuffle_steps", "churn_percent"])
    if args.dry_run:
        return dry_run(outline, args, accelerator)

    # Read the data, and then the weights: the base model's, or a checkpoint's.
    tokenizer = load_tokenizer(args)
    data = load_text_data(args, tokenizer, outline.model)
    total_steps = count_steps(args, len(data.train), accelerator.num_processes)
    schedule = lr_schedule(args, total_steps)
    model = load_model(outline.model, args, checkpoints.choose(data, total_steps))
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
    if args.train_embeddings and args.train_non_linear_layers:
        raise UsageError("--train_embeddings and --train_non_linear_layers train the same weights. Keep one.")
    if not (args.train_embeddings or args.train_non_linear_layers):
        refuse_unused(args, ["embedding_lr_scale"], "without --train_embeddings")
    number, _ = parse_budget(args.max_instant_params)
    if number == 0:
        unused = ["reshuffle_steps", "churn_percent", "sampler", "optimizer_state", "flush_allocator"]
        refuse_unused(args, unused + ["frozen_dtype"] * (args.frozen_dtype in ("int8", "nf4")), "when all layers train")


def main(argv: list[str] | None = None) -> None:
    with exit_codes():
        args = parse_args(Arguments, argv)
        accelerator = Accelerator(mixed_precision=args.mixed_precision, **launch_options(args))
        with launched(accelerator, args), Checkpoints(args, accelerator) as checkpoints:
            train(args, accelerator, checkpoints)


if __name__ == "__main__":
    main()
