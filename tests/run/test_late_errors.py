"""No log, picture or late error costs a trained model."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from runs import assert_same_weights, run, saved_weights, summary
from test_faults import at_step

from common.base.console import say
from common.ema import Ema


@pytest.fixture(scope="module")
def job(flags):
    return flags | {"max_steps": 4, "eval_steps": 2, "save_steps": 0, "load_best_model_at_end": True}


@pytest.fixture(scope="module")
def undisturbed(job, tmp_path_factory):
    return run("train_lisa", **job, output_dir=tmp_path_factory.mktemp("undisturbed"))


def fail(*args, **kwargs):
    raise MemoryError


def test_the_base_may_go_away_after_the_start(job, undisturbed, tmp_path, monkeypatch):
    base = shutil.copytree(job["model_name_or_path"], tmp_path / "base")
    monkeypatch.setattr(Ema, "update", at_step(1, lambda: shutil.rmtree(base)))
    out = run("train_lisa", **job | {"model_name_or_path": base}, output_dir=tmp_path / "out")
    assert_same_weights(undisturbed, out)
    assert (out / "layer_norms.jsonl").read_text() == (undisturbed / "layer_norms.jsonl").read_text()


def test_distances_survive_a_resume(job, undisturbed, tmp_path):
    first = run("train_lisa", **job | {"save_steps": 2}, output_dir=tmp_path / "first")
    out = run("train_lisa", **job, resume_from_checkpoint=first / "checkpoint-2", output_dir=tmp_path / "out")
    assert (out / "layer_norms.jsonl").read_text() == (undisturbed / "layer_norms.jsonl").read_text()


def test_the_distance_of_a_layer_that_is_larger_than_its_sketch(flags, tmp_path):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer, base = AutoTokenizer.from_pretrained(flags["model_name_or_path"]), tmp_path / "base"
    shape = {"hidden_size": 256, "intermediate_size": 4608, "num_hidden_layers": 1, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(base)
    tokenizer.save_pretrained(base)
    flags = flags | {"model_name_or_path": base, "max_steps": 1, "save_steps": 0, "method": "lora", "lora_r": 1}
    out = run("train_lisa", **flags, output_dir=tmp_path / "out")  # an update of rank 1 is the least like noise
    before, after = saved_weights(base), saved_weights(out)
    exact = torch.cat([(after[name] - before[name]).flatten().double() for name in before]).norm().item()
    layers = json.loads((out / "layer_norms.jsonl").read_text().splitlines()[-1])["layers"]
    assert layers["model.layers.0"]["distance"] == pytest.approx(exact, rel=0.015)
    assert layers["lm_head"]["distance"] == 0


def test_logs_and_pictures_that_fail_are_warnings(job, undisturbed, tmp_path, monkeypatch, capsys):
    for name in ("run_picture", "model_card", "journals.write_answers", "Trackers.turns"):
        monkeypatch.setattr(f"common.run.monitor.{name}", fail)
    monkeypatch.setattr("common.run.monitor.layer_norms", fail)
    monkeypatch.setattr("common.base.files._WAITS", [])  # Windows refuses a folder as it does a file that is in use
    journal = tmp_path / "metrics.jsonl"
    monkeypatch.setattr(Ema, "update", at_step(1, lambda: (journal.unlink(), journal.mkdir())))
    run("train_lisa", **job, eval_generate=True, max_new_tokens=1, output_dir=tmp_path)
    assert_same_weights(undisturbed, tmp_path)
    assert capsys.readouterr().out.count("failed, and the run goes on") == 6 and summary(tmp_path)["steps"] == 4


@pytest.mark.parametrize(
    ("victim", "step", "keeps_best"),
    [("common.run.monitor.score_with_ema", 2, True), ("common.run.export.install_model", 4, False)],
)
def test_an_error_between_steps_leaves_a_checkpoint(
    job, undisturbed, tmp_path, monkeypatch, refusal, victim, step, keeps_best
):
    job = job | {"load_best_model_at_end": keeps_best, "resume_from_checkpoint": "auto", "output_dir": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(Ema, "update", at_step(step, lambda: patch.setattr(victim, fail)))
        assert f"checkpoint is {tmp_path / 'checkpoint'}-{step}" in refusal("train_lisa", code=1, **job)
    assert_same_weights(undisturbed, run("train_lisa", **job))


@pytest.mark.parametrize(("save_steps", "expected"), [(None, [2, 4, 5]), (4, [4, 5])])
def test_by_default_no_hour_passes_without_a_checkpoint(flags, tmp_path, monkeypatch, save_steps, expected):
    steps = []  # of 25 minutes each
    monkeypatch.setattr(Ema, "update", lambda ema, step: steps.append(step))
    monkeypatch.setattr("common.run.checkpoint.checkpoints.time", SimpleNamespace(monotonic=lambda: 1500 * len(steps)))
    run("train_lisa", **flags | {"max_steps": 5}, save_steps=save_steps, save_total_limit=0, output_dir=tmp_path)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [f"checkpoint-{step}" for step in expected]


def test_a_files_name_forges_no_line_and_no_row_is_in_an_event_file(flags, tmp_path, capsys):
    rows = tmp_path / ("a\nforged.jsonl" if os.name == "posix" else "a\u2028forged.jsonl")  # Windows allows no \n
    rows.write_text(json.dumps({"question": "\f![x](http://host/secret)", "answer": "secret"}))
    flags = flags | {"dataset": rows, "eval_dataset": rows, "max_steps": 1, "report_to": "tensorboard"}
    out = run("train_lisa", **flags, eval_generate=True, max_new_tokens=1, output_dir=tmp_path / "out")
    printed = capsys.readouterr().out
    assert "forged" in printed and not any(line.startswith("forged") for line in printed.splitlines())
    events = [path.read_bytes() for path in out.rglob("events.out.*")]
    assert events and not any(b"secret" in content for content in events)


def test_a_terminal_gets_no_control_character_from_a_row(flags, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "a\x1b[2J\x9b", "answer": "b\x07"}))
    flags = flags | dict.fromkeys(["dataset", "eval_dataset"], tmp_path / "rows.jsonl") | {"max_steps": 1}
    run("train_lisa", **flags, eval_generate=True, max_new_tokens=2, output_dir=tmp_path / "out")
    printed = capsys.readouterr().out
    assert r"prompt: a\x1b[2J\x9b" in printed and not {*"\x1b\x9b\x07"} & {*printed}
    say("żółć\t1\n2")
    assert capsys.readouterr().out == "żółć\t1\n  2\n"
