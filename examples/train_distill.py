"""Distillation: train a model on a teacher's top log-probabilities, without ever holding both models.

The teacher runs first, and its predictions go to the disk; see teacher.py. What trains, and how, is as in
train_random_linear.py. Held-out loss is the cross-entropy of the rows' own tokens.

    accelerate launch -m examples.train_distill --config configs/recommended.yaml \\
        --teacher HuggingFaceTB/SmolLM2-1.7B-Instruct --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
        --dataset demo --output_dir outputs/distill
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from accelerate import Accelerator

import train_random_linear
from common.args import UsageError, flag, parse_args, refuse_unused
from common.data import count_steps, load_text_data, training_steps
from common.ema import Ema
from common.freezing import Weights, reduce_gradients
from common.model import TargetLoss, load_model, load_tokenizer, tune_blocks, upload
from common.model.predictions import kl_divergence
from common.optim import AutoRate, lr_schedule
from common.run import Checkpoints, Monitor, Outline, dry_run, fit_memory, score_text
from common.run.launch import exit_codes, launch_options, launched
from examples.teacher import Teacher


@dataclass
class Arguments(train_random_linear.Arguments):
    """Train a language model to predict each target token as a teacher with the same tokenizer does."""

    # A resumed run compares the teacher by its content or commit, so these two may change.
    teacher: str = flag("", "Hub id or folder of the teacher (required)", may_change=True)
    teacher_revision: str | None = flag(None, "branch, tag or commit of a Hub teacher", may_change=True)
    top_k: int = flag(32, "the teacher's likeliest tokens that are kept for each target; 0: all", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.teacher:
            raise UsageError("--teacher is required. See --help.")
        refuse_unused(self, ["add_tokens", "dataset_weights", "eval_only"], "in distillation")

    def describe_method(self) -> str:
        return f"distillation, on {super().describe_method()}"


def token_loss(
    read: Callable, logits: torch.Tensor, targets: torch.Tensor, rows: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """The KL divergence from the teacher at each target, with all but the teacher's top tokens counted as one."""
    return kl_divergence(logits, *upload(read(rows, positions), logits.device))


def outline_run(args: Arguments) -> Outline:
    """The plan comes before the teacher's predictions, and needs only their shapes."""
    outline = train_random_linear.outline_run(args)
    kept = args.top_k or outline.model.config.get_text_config().vocab_size

    def read(rows: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.zeros(len(rows), kept, dtype=torch.int32), torch.zeros(len(rows), kept + 1)

    return replace(outline, token_loss=partial(token_loss, read))


def train(args: Arguments, accelerator: Accelerator, checkpoints: Checkpoints) -> None:
    # Plan. On a GPU, or with --max_memory, this also chooses the memory flags that are not set.
    outline = fit_memory(outline_run, args, accelerator)
    blocks, rotation, optimizer = outline.blocks, outline.rotation, outline.optimizer
    if args.dry_run:
        return dry_run(outline, args, accelerator, ["This plan is the student's. A run fits the teacher as it starts"])

    # Read the data. Run the teacher, unless its predictions are stored, and only then load the student.
    tokenizer = load_tokenizer(args)
    data = load_text_data(args, tokenizer, outline.model)
    total_steps = count_steps(args, len(data.train), accelerator.num_processes)
    schedule = lr_schedule(args, total_steps)
    teacher = Teacher(args, data, tokenizer, outline.model.config.get_text_config().vocab_size)
    checkpoint = checkpoints.choose(data, total_steps, {"the teacher (--teacher, --teacher_revision)": teacher.name})
    teacher.predict(accelerator)
    model = load_model(outline.model, args, checkpoint)
    tune_blocks(model, blocks, args)
    weights = Weights(model, args, accelerator, blocks, outline.linear_layers, outline.trained_rows)
    model = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    ema = Ema(weights, rotation.parameters_of(rotation.modules), args)
    target_loss = TargetLoss(model, args, accelerator)
    score = partial(score_text, target_loss, weights, data.eval, tokenizer, args, accelerator)

    # Go on from the checkpoint, if there is one.
    log = Monitor(args, accelerator, outline, data, total_steps, weights, ema, score, target_loss.report)
    done = checkpoints.start(weights, optimizer, ema, log, tokenizer)
    auto_rate = AutoRate(schedule, log.rate_record, target_loss, weights, data.train, args)
    log.begin()

    for step in training_steps(data.train, args, accelerator, done, total_steps, joined=target_loss.joins_rows):
        if log.best.out_of_patience():
            break

        # Switch.
        if rotation.switches_at(step.number):
            weights.activate(rotation.parameters_of(rotation.drawn_at(step.number)))
            optimizer.follow(weights, frozen_state=args.optimizer_state)
            ema.catch_up()

        # Forward and backward. The loss is a mean over the whole step's targets.
        own_loss = torch.zeros((), device=accelerator.device)
        for batch in step.batches:
            batch_loss = target_loss(batch, partial(token_loss, teacher.read)) / step.targets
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


def main(argv: list[str] | None = None) -> None:
    with exit_codes():
        args = parse_args(Arguments, argv)
        accelerator = Accelerator(mixed_precision=args.mixed_precision, **launch_options(args))
        with launched(accelerator, args), Checkpoints(args, accelerator) as checkpoints:
            train(args, accelerator, checkpoints)


if __name__ == "__main__":
    main()
