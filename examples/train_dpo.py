"""Preference tuning by DPO (Rafailov et al., arXiv 2305.18290), with LISA's turns and no second model.

The reference model is needed only for two numbers a pair. They are computed once, before the first step, and are
saved with each checkpoint. Embeddings and head stay frozen, and dropout is off.

    accelerate launch -m examples.train_dpo --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
        --dataset pairs.jsonl --output_dir outputs/dpo --learning_rate 1e-5
"""

import copy
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

from common.args import RotationArguments, UsageError, flag, parse_args
from common.base import sum_over_ranks
from common.data import Batch, Rows, count_steps, evaluation_batches, training_steps
from common.ema import Ema
from common.freezing import Rotation, Weights, find_blocks, find_linear_layers, reduce_gradients
from common.model import TargetLoss, empty_model, load_config, load_model, load_tokenizer, tune_blocks
from common.model.evaluation import evaluating, score_with_ema
from common.optim import RotatingOptimizer, decay_groups, lr_schedule, optimizer_from_flags
from common.run import Checkpoints, Outline, exit_codes, export_model, launch_options, launched
from common.run.log import RunLog, describe_run, layer_norms

from .preference_pairs import load_pairs


@dataclass
class Arguments(RotationArguments):
    """Tune a language model on pairs of a chosen and a rejected answer. Batch sizes count pairs."""

    beta: float = flag(0.1, "the higher, the closer the model stays to its start", above=0)
    lisa_n_layers: int = flag(2, "blocks that train at once", at_least=1)
    lisa_step_interval: int = flag(20, "steps between draws", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frozen_dtype in ("int8", "nf4"):  # an active block is not quantised, which would pass for learning
            raise UsageError(f"DPO cannot use --frozen_dtype {self.frozen_dtype}. Use --frozen_device cpu or disk.")

    def describe_method(self) -> str:
        return f"DPO with beta {self.beta}, on {self.lisa_n_layers} block(s) at a time"


class Reference(dict[str, torch.Tensor]):
    """By split, each pair's margin under the starting model, in a form that Accelerate can checkpoint."""

    def state_dict(self) -> dict[str, torch.Tensor]:
        return dict(self)

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.update(state)


def margins(target_loss: TargetLoss, batch: Batch) -> torch.Tensor:
    """For each pair, the log-probability of the chosen answer minus that of the rejected one."""
    chosen, rejected = (-target_loss.by_row(batch)).chunk(2)
    return (chosen - rejected)[: len(batch.indices)]  # a process without rows runs a filler


def dpo_loss(margin: torch.Tensor, reference: torch.Tensor, beta: float) -> torch.Tensor:
    """Summed over pairs."""
    return -F.logsigmoid(beta * (margin - reference.to(margin.device))).sum()


def outline_run(args: Arguments) -> Outline:
    model = empty_model(AutoModelForCausalLM, load_config(args), args)
    blocks = find_blocks(model)
    if args.lisa_n_layers > len(blocks):
        raise UsageError(f"--lisa_n_layers {args.lisa_n_layers} is more than the model's {len(blocks)} blocks.")

    def draw(period: int) -> list[str]:
        cycle, turn = divmod(period, -(-len(blocks) // args.lisa_n_layers) if args.sampler == "shuffle" else 1)
        order = random.Random(f"{args.seed}/{cycle}").sample(list(blocks), len(blocks))
        return (order + order)[turn * args.lisa_n_layers :][: args.lisa_n_layers]

    rotation = Rotation(blocks, [], args.lisa_step_interval, draw)
    groups = decay_groups(model, "blocks", rotation.parameters_of(blocks), 1, args.weight_decay)
    optimizer = RotatingOptimizer(optimizer_from_flags(groups, args))
    return Outline(model, list(blocks), find_linear_layers(model, blocks), rotation, optimizer)


def train(args: Arguments, accelerator: Accelerator, checkpoints: Checkpoints) -> None:
    outline = outline_run(args)
    blocks, rotation, optimizer = outline.blocks, outline.rotation, outline.optimizer
    if args.dry_run:
        in_rows = copy.copy(args)  # a pair is two rows
        in_rows.per_device_train_batch_size *= 2
        in_rows.per_device_eval_batch_size *= 2
        report = describe_run(outline.model, rotation, args.max_steps, args)
        return outline.plan(in_rows, accelerator, report, args.max_steps)

    tokenizer = load_tokenizer(args)
    data = load_pairs(args, tokenizer, outline.model)
    total_steps = count_steps(args, len(data.train), accelerator.num_processes)
    schedule = lr_schedule(args, total_steps)
    held_out = {"the held-out pairs (--eval_dataset and its flags)": data.eval and data.eval.fingerprint()}
    model = load_model(outline.model, args, checkpoints.choose(data, total_steps, held_out))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():  # attention keeps its rate as a number
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)
    tune_blocks(model, blocks, args)
    weights = Weights(model, args, accelerator, blocks, outline.linear_layers)
    model = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    ema = Ema(weights, rotation.parameters_of(rotation.modules), args)
    target_loss = TargetLoss(model, args, accelerator)
    report = describe_run(outline.model, rotation, total_steps, args) + target_loss.report
    log = RunLog(args, accelerator, data, total_steps, report, rotating=rotation.modules)

    def all_margins(rows: Rows) -> torch.Tensor:
        found = torch.zeros(len(rows), device=accelerator.device)
        with evaluating(weights):
            for batch in evaluation_batches(rows, args, accelerator):
                found[batch.indices] = margins(target_loss, batch)
        return accelerator.reduce(found, "sum").cpu()

    def score() -> dict[str, float]:
        if not data.eval:
            return {}
        found = all_margins(data.eval)
        loss, wins = dpo_loss(found, reference["eval"], args.beta), (found > reference["eval"]).sum()
        return {"eval_loss": float(loss) / len(found), "eval_accuracy": int(wins) / len(found)}

    def evaluate(step: int) -> None:
        scores = score_with_ema(score, ema)
        log.evaluation(step, scores, layer_norms(weights, blocks, args, step) if args.log_layer_norms else None)

    reference = Reference()
    accelerator.register_for_checkpointing(reference)
    done = checkpoints.start(weights, optimizer, ema, log, tokenizer)
    if not done:
        log.say("Computing the reference model's log-probabilities…")
        reference.update(train=all_margins(data.train), **({"eval": all_margins(data.eval)} if data.eval else {}))
        evaluate(0)
    for step in training_steps(data.train, args, accelerator, done, total_steps, joined=target_loss.joins_rows):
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

        learning_rate = schedule(step.number - 1)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_scale"]
        if grad_norm.isfinite():
            if 0 < args.max_grad_norm < grad_norm:
                torch.nn.utils.clip_grads_with_norm_(weights.masters.values(), args.max_grad_norm, grad_norm)
            optimizer.step()
        weights.write_back(step.number)
        ema.update(step.number)

        log.advance(step, loss, rotation.active(weights, step.number))
        if step.is_due(args.logging_steps):
            log.training(step.number, learning_rate, grad_norm, weights, optimizer)
        if step.is_due(args.eval_steps) and not step.is_last:
            evaluate(step.number)
        if checkpoints.stop_requested() or step.is_due(args.save_steps):
            checkpoints.save(step.number)

    export_model(weights, ema, tokenizer, args)
    evaluate(total_steps)
    log.finish(weights, optimizer, ema)


def main(argv: list[str] | None = None) -> None:
    with exit_codes():
        args = parse_args(Arguments, argv)
        accelerator = Accelerator(mixed_precision=args.mixed_precision, **launch_options(args))
        with launched(accelerator, args), Checkpoints(args, accelerator) as checkpoints:
            train(args, accelerator, checkpoints)


if __name__ == "__main__":
    main()
