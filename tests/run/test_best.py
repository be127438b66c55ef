"""Keeping the best model, stopping early, scoring alone, and what a run shows of itself."""

import math
import re
import shutil

import pytest
import torch
from PIL import Image
from runs import assert_same_run, assert_same_weights, metrics, run, run_ranks, saved_weights, summary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common.args import TrainingArguments
from common.run.best import BestModel


@pytest.fixture(scope="module")
def job(flags):
    """The rate keeps rising, so the held-out loss falls and then climbs."""
    rates = {"learning_rate": 2.0, "lr_scheduler_type": "constant_with_warmup", "warmup_steps": 29}
    return (
        flags
        | rates
        | {
            "max_steps": 14,
            "eval_steps": 2,
            "logging_steps": 4,
            "lisa_step_interval": 20,
            "ema_decay": 0.5,
            "export_worse_model": True,
        }
    )


@pytest.fixture(scope="module")
def plain(job, tmp_path_factory):
    more = {"save_steps": 2, "save_total_limit": 0, "report_to": "tensorboard", "logging_steps": 1}
    return run("train_lisa", **job | more, output_dir=tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def lowest(plain):
    line = min(metrics(plain, "eval_loss"), key=lambda line: line["eval_loss"])
    assert 0 < line["step"] <= 8
    return line


@pytest.fixture(scope="module")
def keeping(job):
    return job | {"load_best_model_at_end": True, "early_stopping_patience": 2, "save_steps": 1, "save_total_limit": 2}


@pytest.fixture(scope="module")
def kept(keeping, tmp_path_factory):
    return run("train_lisa", **keeping, output_dir=tmp_path_factory.mktemp("kept"))


def test_the_best_model_is_exported_and_patience_ends_the_run(plain, lowest, kept):
    best, last = lowest["step"], lowest["step"] + 4
    assert_same_weights(kept, plain / f"checkpoint-{best}")
    assert [summary(kept)[key] for key in ("best_step", "steps", "eval_loss")] == [best, last, lowest["eval_loss"]]
    assert {path.name for path in kept.glob("checkpoint-*")} == {f"checkpoint-{n}" for n in (best, last - 1, last)}
    assert not list(kept.glob("set-aside-*"))  # such as the exports of steps that were best for a time


@pytest.mark.parametrize("after", [0, 3, 4])
def test_resuming_elsewhere_gives_the_same_run(keeping, lowest, kept, tmp_path, after):
    checkpoint = kept / f"checkpoint-{lowest['step'] + after}"
    assert_same_run(kept, run("train_lisa", **keeping, resume_from_checkpoint=checkpoint, output_dir=tmp_path))


def test_the_export_dtype_may_be_added_or_dropped_on_resume(keeping, lowest, kept, tmp_path):
    whole = run("train_lisa", **keeping, export_dtype="bf16", output_dir=tmp_path / "whole")
    resuming = keeping | {"resume_from_checkpoint": kept / f"checkpoint-{lowest['step'] + 3}"}
    out = run("train_lisa", **resuming, export_dtype="bf16", output_dir=tmp_path / "out")
    assert_same_run(whole, out)
    assert (whole / "config.json").read_text() == (out / "config.json").read_text()
    assert {tensor.dtype for tensor in saved_weights(out).values()} == {torch.bfloat16}
    resuming["resume_from_checkpoint"] = whole / resuming["resume_from_checkpoint"].name
    assert_same_run(kept, run("train_lisa", **resuming, output_dir=tmp_path / "fp32"))


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"load_best_model_at_end": True}, "the loss on held-out rows rose"),
        ({}, "the loss on held-out rows rose"),
        ({"eval_dataset": None, "eval_dataset_size": 0}, "the training loss rose"),
    ],
)
def test_a_worse_model_replaces_nothing_and_leaves_its_checkpoint(flags, tmp_path, refusal, more, cause):
    flags = flags | {"max_steps": 3, "save_steps": 0, "output_dir": tmp_path} | more
    good = {name: weight.clone() for name, weight in saved_weights(run("train_lisa", **flags)).items()}
    flags["learning_rate"] = 3
    assert cause in refusal("train_lisa", code=1, **flags, overwrite_output_dir=True)
    torch.testing.assert_close(saved_weights(tmp_path), good, rtol=0, atol=0)
    run("train_lisa", **flags, resume_from_checkpoint="auto", export_worse_model=True)
    assert_same_weights(tmp_path, tmp_path / "checkpoint-3")


@pytest.mark.parametrize(
    ("held_out", "training", "is_worse"),
    [
        ({0: 3.0, 2: 3.4}, [], False),  # a smoke test
        ({0: 3.06, 30: 3.52}, [], True),
        ({0: 0.01, 500: 0.02}, [], False),
        ({0: 3.0, 500: math.nan}, [], True),
        ({}, [(0.3, 2), (5.0, 2)], False),  # one easy word, and one hard one
        ({}, [(6.0, 100), (23.0, 100), (25.0, 60)], True),
        ({}, [(3.0, 500)] + [(4.0, 500)] * 30, True),
        ({}, [(3.0, 500)] + [(9.0, 500)] * 5 + [(2.9, 500)], False),
    ],
)
def test_what_counts_as_clearly_worse(held_out, training, is_worse):
    best = BestModel(TrainingArguments(model_name_or_path="m", dry_run=True), 500, "held-out rows")
    for step, loss in held_out.items():
        best.record(step, {"eval_loss": loss})
    for loss, targets in training:
        best.record_training(loss, targets)
    assert bool(best.why_worse()) == is_worse


def test_without_an_interval_the_best_of_five_evaluations_and_of_all_checkpoints_is_kept(job, plain, tmp_path):
    flags = job | {"eval_steps": None, "load_best_model_at_end": True, "save_steps": 4}
    out = run("train_lisa", **flags, output_dir=tmp_path / "out")
    lines = metrics(out, "eval_loss")
    assert [line["step"] for line in lines] == [0, 4, 5, 8, 10, 12, 14]
    best = min(lines[1:], key=lambda line: line["eval_loss"])
    scoring = {name: job[name] for name in ("eval_dataset", "report_to")} | {"eval_only": True}
    scored = run("train_lisa", **scoring, model_name_or_path=out, output_dir=tmp_path / "scores")
    assert summary(scored)["eval_loss"] == pytest.approx(best["eval_loss"], rel=1e-6) and best["step"] < 14


def test_an_extended_run_remembers_its_last_evaluation(keeping, lowest, kept, tmp_path):
    keeping = keeping | {"output_dir": tmp_path, "resume_from_checkpoint": "auto", "save_steps": 0}
    run("train_lisa", **keeping | {"max_steps": lowest["step"]})
    assert_same_weights(kept, run("train_lisa", **keeping))


@pytest.mark.parametrize("step", [1, 3])
def test_a_run_that_is_ended_at_a_checkpoint_exports_the_step_that_it_names(keeping, tmp_path, step):
    flags = keeping | {"save_total_limit": 0, "max_steps": 4, "learning_rate": 0.1}
    checkpoint = run("train_lisa", **flags, output_dir=tmp_path / "long") / f"checkpoint-{step}"
    flags["max_steps"] = step
    out = run("train_lisa", **flags, resume_from_checkpoint=checkpoint, output_dir=tmp_path / "ended")
    assert_same_weights(out, tmp_path / f"long/checkpoint-{summary(out)['best_step']}")
    assert summary(out)["best_step"] == step


def test_losses_on_other_rows_are_not_compared(job, keeping, lowest, kept, plain, tmp_path, refusal):
    other = {"max_eval_samples": 2, "resume_from_checkpoint": kept / "checkpoint-{step}".format(**lowest)}
    assert "held-out rows are not" in refusal("train_lisa", **keeping | other, output_dir=tmp_path / "refused")
    other["resume_from_checkpoint"] = plain / "checkpoint-12"  # which is past its patience on the first rows
    out = run("train_lisa", **job | other, early_stopping_patience=1, output_dir=tmp_path / "out")
    assert summary(out)["steps"] == 14 and "eval_loss_before" not in summary(out)


def test_a_run_that_stopped_early_can_go_on(job, plain, tmp_path):
    flags = job | {"save_steps": 100, "resume_from_checkpoint": "auto", "output_dir": tmp_path}
    assert summary(run("train_lisa", **flags, early_stopping_patience=1))["steps"] < 14
    assert_same_weights(plain, run("train_lisa", **flags, early_stopping_patience=9))


def test_coverage_is_that_of_the_exported_step(keeping, tmp_path):
    turns = {"lisa_n_layers": 1, "lisa_step_interval": 4, "sampler": "shuffle", "early_stopping_patience": None}
    out = run("train_lisa", **keeping | turns, output_dir=tmp_path)
    before, after = saved_weights(keeping["model_name_or_path"]), saved_weights(out)
    moved = [name for name in before if "down_proj" in name and not before[name].equal(after[name])]
    assert summary(out)["coverage"] == len(moved) / 4 < 1


def test_a_missing_best_checkpoint_is_named(keeping, lowest, kept, tmp_path, refusal):
    last = shutil.copytree(kept / f"checkpoint-{lowest['step'] + 3}", tmp_path / "last")
    flags = keeping | {"resume_from_checkpoint": last, "output_dir": tmp_path / "out"}
    assert f"checkpoint-{lowest['step']}, the best" in refusal("train_lisa", **flags)


def test_sharded_adapters_are_kept_merged(job, tmp_path):
    more = {"method": "lora", "lora_r": 2, "fsdp": True, "max_steps": 4, "load_best_model_at_end": True}
    out = run_ranks("train_lisa", **job | more, output_dir=tmp_path / "out")
    flags = {"model_name_or_path": out, "eval_dataset": job["eval_dataset"], "output_dir": tmp_path / "scores"}
    lowest = min(line["eval_loss"] for line in metrics(out, "eval_loss")[1:])
    assert summary(run("train_random_linear", **flags, eval_only=True))["eval_loss"] == pytest.approx(lowest, 1e-4)


@pytest.mark.parametrize(
    ("losses", "warning"),
    [([3, 2, 1], None), ([3, 1, 2], "from 1.0000 at step 1 to 2.0000"), ([10.8, 14.5], "from 10.8000 before training")],
)
def test_a_rising_loss_gets_a_warning(losses, warning):
    best = BestModel(TrainingArguments(model_name_or_path="m", dry_run=True), len(losses) - 1, "held-out rows")
    for step, loss in enumerate(losses):
        best.record(step, {"eval_loss": loss})
    assert [warning in line for line in best.remarks()] == ([True] if warning else [])


def test_eval_only_scores_an_export_and_writes_only_the_summary(job, plain, tmp_path, capsys, refusal):
    flags = {"model_name_or_path": plain, "eval_dataset": job["eval_dataset"], "eval_only": True}
    run("train_lisa", **flags, learning_rate=0.1, output_dir=tmp_path)
    assert summary(tmp_path)["eval_loss"] == pytest.approx(summary(plain)["eval_loss"], 1e-6)
    assert [path.name for path in tmp_path.iterdir()] == ["summary.json"]
    output = capsys.readouterr().out
    assert "no effect: --learning_rate" in output and "in training" not in output
    assert "already holds" in refusal("train_lisa", **flags, output_dir=plain, overwrite_output_dir=True)


def test_eval_only_with_images(vision_flags, tmp_path):
    flags = vision_flags("clip") | {"max_steps": 1}
    before = summary(run("train_vlm_layerdecay", **flags, output_dir=tmp_path / "run"))["eval_loss_before"]
    flags["dataset"] = None
    scores = summary(run("train_vlm_layerdecay", **flags, eval_only=True, output_dir=tmp_path / "scores"))
    assert scores["eval_loss"] == before


def test_a_line_has_the_mean_loss_since_the_last(job, plain, tmp_path, capsys):
    run("train_lisa", **job | {"max_steps": 8}, output_dir=tmp_path)
    steps = metrics(plain)[4:8]
    expected = (
        f"step 8/8: loss {sum(line['loss'] for line in steps) / 4:.4f}, lr 0.533, "
        f"grad norm {steps[-1]['grad_norm']:.3g}, epoch 1.33"
    )
    assert expected in capsys.readouterr().out


def test_the_card_shows_the_run_and_its_snippet_works(plain, capsys, monkeypatch):
    monkeypatch.chdir(plain)
    card = (plain / "README.md").read_text("utf-8")
    assert "Method: LISA, with 2 block(s)" in card and "Coverage: 50%" in card and "](training.png)" in card
    colours = {colour for _, colour in Image.open(plain / "training.png").getcolors(1 << 16)}
    assert {(0x1F, 0x6F, 0xB4), (0xD9, 0x59, 0x0D)} <= colours
    (snippet,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    exec(snippet.replace("tokens=100", "tokens=3"), {})
    assert capsys.readouterr().out.startswith("Hello!")


def test_layer_curves_are_a_tensorboard_run_of_their_own(plain):
    main, layers = (
        EventAccumulator(str(plain / "runs/train_lisa" / name)).Reload().Tags()["scalars"] for name in ("", "layers")
    )
    assert "train/loss" in main and not any(tag.startswith("weight_") for tag in main)
    assert "weight_distance/model.layers.0" in layers
