"""A run says beforehand what it will leave untrained."""

import itertools
import json
import re

import pytest
from runs import assert_same_run, metrics, run, summary
from tiny_tokenizers import CHATML
from transformers import LlamaConfig, LlamaForCausalLM

from common.args import RotationArguments
from common.freezing import Rotation
from common.run.log import describe_run
from common.run.outline import forecast

SHORT = {"lisa_n_layers": 1, "max_steps": 2, "lisa_step_interval": 20}


@pytest.mark.parametrize("more", [{}, {"dry_run": True}, {"dry_run": True, "max_steps": None}], ids=str)
def test_untrained_blocks_are_counted_and_warned_of(flags, tmp_path, capsys, more):
    run("train_lisa", **flags | SHORT | more, output_dir=tmp_path)
    output = capsys.readouterr().out
    trained, total = map(float, re.search(r"Trains: ([\d.]+)k of ([\d.]+)k parameters\n", output).groups())
    assert total - trained == pytest.approx(27.8, abs=0.11)  # three blocks
    assert "warning: 3 of 4 layers will never train. Use --sampler shuffle" in output


@pytest.mark.parametrize(("steps", "covered"), [(1100, 1100), (1200, 1200), (10**9, 1200)])
def test_coverage_is_true_past_a_thousand_periods(steps, covered):
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, hidden_size=8, num_attention_heads=1, num_hidden_layers=0))
    rotation = Rotation({str(number): [] for number in range(1200)}, [], 1, lambda period: [str(period % 1200)])
    args = RotationArguments(model_name_or_path="m", dry_run=True, sampler="shuffle")
    text = "\n".join(describe_run(model, rotation, steps, args))
    warning = f"{1200 - covered} of 1200 layers will never train. Train more at once, or take at least 1,200 steps."
    assert text.endswith(warning) if covered < 1200 else "never train" not in text


def test_the_share_of_the_rows_that_a_short_run_sees_is_said(flags, tmp_path, capsys):
    run("train_lisa", **flags | SHORT, output_dir=tmp_path)
    assert "2 steps of 4 rows, or 38.1% of the 21 rows, since --max_steps" in capsys.readouterr().out


def test_a_plan_without_a_length_says_how_long_a_run_must_be(flags, tmp_path, capsys):
    run(
        "train_lisa",
        **flags | {"max_steps": None, "dataset": None},
        sampler="shuffle",
        dry_run=True,
        output_dir=tmp_path,
    )
    output = capsys.readouterr().out
    assert "Every layer has trained by step 21" in output and "warning" not in output


def test_a_second_run_with_the_same_seed_is_warned_of(flags, tmp_path, capsys):
    first = run("train_lisa", **flags | SHORT, output_dir=tmp_path / "first")
    for base, seed in ((first, 42), (first / "checkpoint-2", 42), (first, 1)):
        capsys.readouterr()
        run("train_lisa", **flags | SHORT | {"model_name_or_path": base}, seed=seed, dry_run=True, output_dir=tmp_path)
        assert ("Give another --seed" in capsys.readouterr().out) == (seed == 42)


def test_a_fork_that_leaves_the_end_token_frozen_is_warned(flags, tmp_path, capsys, monkeypatch):
    flags = flags | SHORT | {"chat_template": CHATML, "freeze_embeddings": True}
    run("train_lisa", **flags, output_dir=tmp_path / "script")
    assert "never learn to stop" not in capsys.readouterr().out
    monkeypatch.setattr("train_lisa.added_rows", lambda *_: {})
    run("train_lisa", **flags, output_dir=tmp_path / "fork")
    assert "warning: answers end with <|im_end|>" in capsys.readouterr().out


def test_draws_are_made_only_when_needed():
    made = []

    def draws():
        for period in itertools.count():
            made.append(period)
            yield [f"layer {period % 3}"]

    rotation = Rotation.from_sequence({}, [], 1, draws)
    assert len(forecast(rotation, 10_000_000)) == len(made) == 1000
    assert [rotation.drawn_at(step) for step in (5, 1)] == [["layer 1"], ["layer 0"]]


def test_the_record_of_turns_is_bounded_and_keeps_the_coverage(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("common.run.log.turns._KEPT", 2)
    settings = {"lisa_n_layers": 1, "lisa_step_interval": 1, "sampler": "shuffle", "max_steps": 4}
    out = run("train_lisa", **flags | settings, output_dir=tmp_path)
    turns = json.loads((out / "checkpoint-4/checkpoint.json").read_text())["history"]["turns"]
    assert [(step, len(blocks)) for step, blocks in turns] == [(1, 2), (3, 2)] and summary(out)["coverage"] == 1


@pytest.mark.parametrize(("rate", "warns"), [(0.04, True), (0.03, False)])
def test_a_rate_too_high_for_the_width_is_warned_of(flags, tmp_path, capsys, rate, warns):
    run("train_lisa", **flags | {"learning_rate": rate}, optim="adafactor", dry_run=True, output_dir=tmp_path)
    assert ("in a model 32 wide, and may ruin it" in capsys.readouterr().out) == warns


@pytest.mark.parametrize(
    ("script", "more", "turns"),
    [
        ("train_lisa", {"lisa_n_layers": 1}, [3, 3, 3, 3]),
        ("train_lisa", {"lisa_n_layers": 1, "max_steps": None, "min_steps": 9}, [2, 2, 2, 2, 1]),
        ("train_lisa", {"lisa_n_layers": 1, "max_steps": None, "min_steps": 9, "num_train_epochs": 0.5}, [1, 1, 1]),
        ("train_lisa", {"lisa_n_layers": 1, "lisa_step_interval": 20}, [12]),
        ("train_random_linear", {"max_instant_params": "50%linear"}, None),
        ("train_vlm_layerdecay", {"max_instant_params": "60%linear"}, None),
    ],
)
def test_an_interval_that_is_not_given_suits_the_run(flags, vision_flags, tmp_path, script, more, turns):
    job = (vision_flags("clip") if "vlm" in script else flags) | {"sampler": "shuffle", "max_steps": 12} | more
    out = run(script, **job, output_dir=tmp_path)
    if turns:
        assert [len(list(steps)) for _, steps in itertools.groupby(line["active"] for line in metrics(out))] == turns
    else:
        assert summary(out)["coverage"] == 1


def test_a_run_that_is_made_longer_keeps_its_interval(flags, tmp_path):
    job = flags | {"lisa_n_layers": 1, "sampler": "shuffle", "lr_scheduler_type": "constant"}
    run("train_lisa", **job | {"max_steps": 4}, output_dir=tmp_path / "longer")
    longer = run("train_lisa", **job, resume_from_checkpoint="auto", output_dir=tmp_path / "longer")
    assert_same_run(longer, run("train_lisa", **job, lisa_step_interval=1, eval_steps=4, output_dir=tmp_path / "whole"))


def test_a_forks_own_interval_is_not_taken_for_the_flag_with_that_default(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("train_lisa.Rotation", lambda blocks, always, _, draw: Rotation(blocks, always, 20, draw))
    out = run("train_lisa", **flags, lisa_n_layers=1, sampler="shuffle", output_dir=tmp_path)
    assert len({tuple(line["active"]) for line in metrics(out)}) == 1
