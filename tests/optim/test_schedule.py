"""Every step learns, under every schedule."""

import pytest
import torch
from runs import run, saved_weights, summary
from transformers import get_scheduler

from common.args import TrainingArguments, UsageError
from common.optim import lr_schedule

OPTIONS = {
    **dict.fromkeys(["linear", "cosine", "cosine_with_restarts", "constant_with_warmup", "inverse_sqrt"]),
    "polynomial": {"power": 0.5},
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 2, "warmup_type": "cosine"},
}


def rates(kind, options, warmup, steps):
    schedule = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": options, "warmup_steps": warmup}
    args = TrainingArguments(model_name_or_path="m", dry_run=True, learning_rate=1.0, **schedule)
    return list(map(lr_schedule(args, steps), range(steps)))


@pytest.mark.parametrize("kind", OPTIONS)
def test_no_rate_is_zero_and_those_after_the_warm_up_are_transformers(kind):
    for warmup, steps in [(0, 1), (0, 8), (1, 1), (1, 8), (3, 8), (5, 2)]:
        ours = rates(kind, OPTIONS[kind], warmup, steps)
        stock = get_scheduler(kind, torch.optim.SGD([torch.zeros(())], lr=1.0), warmup, steps, OPTIONS[kind])
        assert all(0 < rate <= 1 for rate in ours) and ours[:warmup] == sorted(set(ours[:warmup]))
        assert ours[warmup:] == [stock.lr_lambdas[0](done) for done in range(warmup, steps)]


def test_a_warm_up_rises_in_equal_steps():
    assert rates("linear", None, 3, 5) == pytest.approx([0.25, 0.5, 0.75, 1, 0.5])


def test_a_schedule_that_ends_before_the_run_is_refused():
    with pytest.raises(UsageError, match="rate to 0 before step 8"):
        rates("warmup_stable_decay", {"num_stable_steps": 2, "num_decay_steps": 2}, 1, 8)


@pytest.mark.parametrize(("rate", "changed"), [(1e-3, 2), (0, 0)])
def test_coverage_counts_the_blocks_that_changed(flags, tmp_path, rate, changed):
    out = run("train_lisa", **flags | {"max_steps": 1, "learning_rate": rate}, warmup_steps=0.04, output_dir=tmp_path)
    before, after = saved_weights(flags["model_name_or_path"]), saved_weights(out)
    moved = [name for name in before if "down_proj" in name and not before[name].equal(after[name])]
    assert summary(out)["coverage"] * 4 == len(moved) == changed
