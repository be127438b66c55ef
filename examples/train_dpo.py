"""Preference tuning by DPO (Rafailov et al., arXiv 2305.18290), with no second model.

The reference model is needed only for one number a pair. These are computed once, before the first step, and are saved
with each checkpoint. With --max_instant_params, which the recipe sets, what trains is what train_random_linear.py would
train. Without it, whole blocks are drawn as in LISA, and the embeddings stay frozen.

    accelerate launch -m examples.train_dpo --config configs/recommended.yaml --learning_rate 2e-5 \\
        --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset pairs.jsonl --output_dir outputs/dpo
"""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

import train_random_linear
from common.args import RotationArguments, UsageError, flag, parse_args, refuse_unused
from common.base import sum_over_ranks
from common.base.progress import progress_bar
from common.data import Batch, Rows, Splits, count_steps, evaluation_batches, training_steps
from common.data.batches import global_batch
from common.ema import Ema
from common.freezing import Rotation, Weights, find_blocks, find_linear_layers, reduce_gradients
from common.model import TargetLoss, empty_model, load_config, load_model, load_tokenizer, tune_blocks
from common.model.evaluation import evaluating
from common.optim import RotatingOptimizer, decay_groups, lr_schedule, optimizer_from_flags
from common.run import Checkpoints, Monitor, Outline, dry_run, exit_codes, fit_memory, launch_options, launched
from examples.preference_pairs import load_pairs


@dataclass
class Arguments(train_random_linear.Arguments):
    """Tune a language model on pairs of a chosen and a rejected answer. Batch sizes count pairs."""

    beta: float = flag(0.1, "the higher, the closer the model stays to its start", above=0)
    max_instant_params: str | None = flag(  # type: ignore[assignment]
        None, "train random linear layers within this budget, such as 15%linear (default: whole blocks)"
    )
    lisa_n_layers: int = flag(2, "blocks that train at once", at_least=1)
    lisa_step_interval: int = flag(20, "steps between draws of blocks", interval=True)

    def __post_init__(self) -> None:
        RotationArguments.__post_init__(self)
        check_flags(self)

    def describe_method(self) -> str:
        turns = super().describe_method() if self.max_instant_params else f"{self.lisa_n_layers} block(s) at a time"
        return f"DPO with beta {self.beta}, on {turns}"


class Reference(dict[str, torch.Tensor]):
    """By split, each pair's margin under the starting model, in a form that Accelerate can checkpoint."""

    def __init__(self, data: Splits) -> None:
        self._pairs = {"train": len(data.train), "eval": len(data.eval or ())}

    def state_dict(self) -> dict[str, torch.Tensor]:
        return dict(self)

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        if any(len(saved) != self._pairs[split] for split, saved in state.items()):
            raise UsageError(
                "The data now gives other pairs than the checkpoint has reference margins for. Finish the run with the "
                "code that began it, or start a new one."
            )
        self.update(state)


def margins(target_loss: TargetLoss, batch: Batch) -> torch.Tensor:
    """For each pair, the log-probability of the chosen answer minus that of the rejected one."""
    chosen, rejected = (-target_loss.by_row(batch)).chunk(2)
    return (chosen - rejected)[: len(batch.indices)]  # a rank without rows runs a filler


def dpo_loss(margin: torch.Tensor, reference: torch.Tensor, beta: float) -> torch.Tensor:
    """Summed over pairs."""
    return -F.logsigmoid(beta * (margin - reference.to(margin.device))).sum()


def disable_dropout(model: torch.nn.Module) -> None:
    """Or the model would differ from its reference before it has learned anything."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():  # attention keeps its rate as a number
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)


def outline_blocks(args: Arguments) -> Outline:
    model = empty_model(AutoModelForCausalLM, load_config(args), args)
    blocks = find_blocks(model)
    if args.lisa_n_layers > len(blocks):
        raise UsageError(f"--lisa_n_layers {args.lisa_n_layers} is more than the model's {len(blocks)} blocks.")

    def draw(period: int) -> list[str]:
        cycle, turn = divmod(period, math.ceil(len(blocks) / args.lisa_n_layers) if args.sampler == "shuffle" else 1)
        order = random.Random(f"{args.seed}/{cycle}").sample(list(blocks), len(blocks))
        return (order + order)[turn * args.lisa_n_layers :][: args.lisa_n_layers]

    rotation = Rotation(blocks, [], args.lisa_step_interval, draw)
    groups = decay_groups(model, "blocks", rotation.parameters_of(blocks), 1, args.weight_decay)
    optimizer = RotatingOptimizer(optimizer_from_flags(groups, args))
    return Outline(model, list(blocks), find_linear_layers(model, blocks), rotation, optimizer)


def outline_run(args: Arguments) -> Outline:
    """Decide what trains, and tell the planner how the data is read."""
    outline = train_random_linear.outline_run(args) if args.max_instant_params else outline_blocks(args)
    model = outline.model
    return replace(outline, load_data=lambda: load_pairs(args, load_tokenizer(args), model), sequences_per_row=2)


def train(args: Arguments, accelerator: Accelerator, checkpoints: Checkpoints) -> None:
    # Plan. On a GPU, or with --max_memory, this also chooses the memory flags that are not set.
    outline = fit_memory(outline_run, args, accelerator)
    blocks, rotation, optimizer = outline.blocks, outline.rotation, outline.optimizer
    if args.dry_run:
        return dry_run(outline, args, accelerator)

    # Read the data, and then the weights: the base model's, or a checkpoint's.
    tokenizer = load_tokenizer(args)
    data = load_pairs(args, tokenizer, outline.model)
    total_steps = count_steps(args, len(data.train), accelerator.num_processes)
    schedule = lr_schedule(args, total_steps)
    held_out = {"the held-out pairs (--eval_dataset and its flags)": data.eval and data.eval.fingerprint()}
    model = load_model(outline.model, args, checkpoints.choose(data, total_steps, held_out))
    disable_dropout(model)
    tune_blocks(model, blocks, args)
    weights = Weights(model, args, accelerator, blocks, outline.linear_layers, outline.trained_rows)
    model = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    ema = Ema(weights, rotation.parameters_of(rotation.modules), args)
    target_loss = TargetLoss(model, args, accelerator)

    def all_margins(rows: Rows, batches: Iterable[Batch]) -> torch.Tensor:
        found = torch.zeros(len(rows), device=accelerator.device)
        with evaluating(weights):
            for batch in batches:
                found[batch.indices] = margins(target_loss, batch)
        return accelerator.reduce(found, "sum").cpu()

    def score() -> dict[str, float]:
        if not data.eval:
            return {}
        found = all_margins(data.eval, evaluation_batches(data.eval, args, accelerator))
        start = reference.setdefault("eval", found)  # the first score is the starting model's
        loss, wins = dpo_loss(found, start, args.beta), (found > start).sum()
        return {"eval_loss": float(loss) / len(found), "eval_accuracy": int(wins) / len(found)}

    # Go on from the checkpoint, or else compute the reference, in the micro-batches that are known to fit.
    log = Monitor(args, accelerator, outline, data, total_steps, weights, ema, score, target_loss.report)
    reference = Reference(data)
    accelerator.register_for_checkpointing(reference)
    done = checkpoints.start(weights, optimizer, ema, log, tokenizer)
    if not done:
        log.say("Computing the reference model's log-probabilities…")
        count = math.ceil(len(data.train) / global_batch(args, accelerator.num_processes))
        steps = training_steps(data.train, args, accelerator, 0, count, joined=target_loss.joins_rows)
        steps = progress_bar(steps, total=count, shown=accelerator.is_main_process, leave=False)
        reference["train"] = all_margins(data.train, (batch for step in steps for batch in step.batches))
    log.begin()

    for step in training_steps(data.train, args, accelerator, done, total_steps, joined=target_loss.joins_rows):
        if log.best.out_of_patience():
            break

        # Switch.
        if rotation.switches_at(step.number):
            weights.activate(rotation.parameters_of(rotation.drawn_at(step.number)))
            optimizer.follow(weights, frozen_state=args.optimizer_state)
            ema.catch_up()

        # Forward and backward. The loss is a mean over the whole step's pairs.
        (pairs,) = sum_over_ranks(sum(len(batch.indices) for batch in step.batches))
        own_loss = torch.zeros((), device=accelerator.device)
        for batch in step.batches:
            batch_loss = dpo_loss(margins(target_loss, batch), reference["train"][batch.indices], args.beta) / pairs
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

        log.record(step, loss, learning_rate, grad_norm)  # also evaluates, when that is due
        checkpoints.save_if_due(step)

    checkpoints.export()
    log.end()


def check_flags(args: Arguments) -> None:
    """Refuse flags that DPO cannot use, or that would have no effect."""
    if args.learning_rate == "auto":  # its steps are sized by how fast cross-entropy falls, which is not DPO's aim
        raise UsageError("DPO cannot measure its learning rate. Give a number, such as --learning_rate 2e-5.")
    if args.frozen_dtype in ("int8", "nf4"):  # an active layer is not quantised, which would pass for learning
        raise UsageError(f"DPO cannot use --frozen_dtype {args.frozen_dtype}. Use --frozen_device cpu or disk.")
    refuse_unused(args, ["eval_only"], "in DPO, whose scores compare a model with its start")
    if args.max_instant_params:
        refuse_unused(args, ["lisa_n_layers", "lisa_step_interval"], "with --max_instant_params")
        train_random_linear.check_flags(args)
    else:
        for_layers = ["reshuffle_steps", "churn_percent", "train_embeddings", "train_non_linear_layers"]
        refuse_unused(args, [*for_layers, "embedding_lr_scale"], "without --max_instant_params")


def main(argv: list[str] | None = None) -> None:
    with exit_codes():
        args = parse_args(Arguments, argv)
        accelerator = Accelerator(mixed_precision=args.mixed_precision, **launch_options(args))
        with launched(accelerator, args), Checkpoints(args, accelerator) as checkpoints:
            train(args, accelerator, checkpoints)


if __name__ == "__main__":
    main()
