"""examples/train_distill.py, against two stock models."""

import json
import math
import weakref

import pytest
import torch
import transformers as hf
from runs import ROOT, TRAIN_ROWS, assert_same_run, assert_same_weights, metrics, run, run_ranks, saved_weights
from tiny_models import SIZES, padded_batch, tiny_model
from tiny_tokenizers import tiny_tokenizer

from common.run.plan import hardware
from examples import teacher as teacher_module
from examples import train_distill

SCRIPT = "examples.train_distill"


def small_files():
    teacher_module.ROWS_PER_FILE = 8


@pytest.fixture
def distill(flags, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher_module, "ROWS_PER_FILE", 8)
    return flags | {"teacher": model_folder("wide"), "cache_dir": tmp_path / "cache", "max_steps": 4}


@pytest.fixture
def loads(monkeypatch):
    """The models that were loaded, each checked to be the only one alive."""
    names, alive, load_model = [], weakref.WeakSet(), train_distill.load_model

    def load(empty, args, *rest):
        assert not alive
        model = load_model(empty, args, *rest)
        alive.update(model.modules() if args.eval_only else ())
        names.append("teacher" if args.eval_only else "student")
        return model

    for module in (teacher_module, train_distill):
        monkeypatch.setattr(module, "load_model", load)
    return names


def probabilities(model):
    inputs = padded_batch(TRAIN_ROWS)
    return model(**inputs).logits[:, :-1][inputs["labels"][:, 1:] != -100].softmax(dim=1)


def test_with_the_whole_vocabulary_it_equals_two_stock_models(distill, tmp_path, loads):
    everything = {"max_instant_params": 0, "train_embeddings": True, "per_device_train_batch_size": 22}
    plain = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "adam_epsilon": 1e-4}
    out = run(SCRIPT, **distill | everything | plain, top_k=0, output_dir=tmp_path / "out")
    assert loads == ["teacher", "student"]

    student, wanted, losses = tiny_model("llama"), probabilities(tiny_model("wide").eval()).detach(), []
    optimizer = torch.optim.Adam(student.parameters(), lr=1e-3, eps=1e-4)
    for _ in range(4):
        losses.append((wanted * (wanted / probabilities(student)).log()).sum(dim=1).mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [line["loss"] for line in metrics(out)] == pytest.approx([loss.item() for loss in losses], abs=1e-5)
    torch.testing.assert_close(saved_weights(out), student.state_dict(), rtol=0, atol=1e-5)


def test_a_teacher_that_is_larger_than_the_memory_gives_its_top_tokens(distill, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(hardware._RESERVES, "cpu", (0, 0))
    padded = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"vocab_size": 320, "intermediate_size": 4096}))
    for part in (padded, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "padded")
    change = {"teacher": tmp_path / "padded", "top_k": 5, "max_steps": 1, "per_device_train_batch_size": 22}
    (line,) = metrics(run(SCRIPT, **distill | change, max_memory="5MB", output_dir=tmp_path / "out"))
    student, teacher = capsys.readouterr().out.split("Teacher:")
    assert teacher.count("--frozen_device disk") == 1 and "--frozen_device" not in student
    wanted = probabilities(padded)[:, :288]
    top, ids = (wanted / wanted.sum(dim=1, keepdim=True)).topk(5)
    own = probabilities(tiny_model("llama")).gather(1, ids)
    rest, own_rest = 1 - top.sum(dim=1), 1 - own.sum(dim=1)
    expected = (top * (top / own).log()).sum(dim=1) + rest * (rest / own_rest).log()
    assert line["loss"] == pytest.approx(expected.mean().item(), abs=1e-5)


def test_the_recipe_resumes_on_stored_predictions_and_runs_small_on_two_ranks(distill, tmp_path, loads, refusal):
    flags = distill | {"config": ROOT / "configs/recommended.yaml", "learning_rate": None, "save_steps": 2}
    whole = run(SCRIPT, **flags, output_dir=tmp_path / "whole")
    again = flags | {"resume_from_checkpoint": whole / "checkpoint-2"}
    assert_same_run(whole, run(SCRIPT, **again, output_dir=tmp_path / "resumed"))
    assert loads == ["teacher", "student", "student"]
    other = again | {"teacher": flags["model_name_or_path"], "output_dir": tmp_path / "other"}
    assert "the teacher (--teacher" in refusal(SCRIPT, **other)

    # As after an interruption: the two files that are missing go to a rank each.
    kept, *lost = sorted((tmp_path / "cache").rglob("teacher-*/*"))
    assert len(lost) == math.ceil(len(TRAIN_ROWS) / 8) - 1 == 2
    written = kept.stat().st_mtime_ns
    for path in lost:
        path.unlink()
    small = {"per_device_train_batch_size": 2, "max_memory": "4GB", "frozen_device": "disk", "max_batch_tokens": 1}
    two = run_ranks(SCRIPT, prepare=small_files, **flags | small, output_dir=tmp_path / "two")
    assert_same_weights(whole, two, 2e-4)
    assert kept.stat().st_mtime_ns == written


def test_the_plan_traces_the_loss(distill, tmp_path):
    plan = json.loads((run(SCRIPT, **distill, dry_run=True, output_dir=tmp_path / "plan") / "plan.json").read_text())
    assert plan["activations_from"] == "fake tensors"


def test_a_teacher_with_another_vocabulary_is_refused(distill, tmp_path, refusal):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["so so"])
    for part in (tiny_model("llama"), tokenizer):
        part.save_pretrained(tmp_path / "other")
    flags = distill | {"teacher": tmp_path / "other", "output_dir": tmp_path / "out"}
    assert "has another vocabulary" in refusal(SCRIPT, **flags)


def test_a_teacher_with_too_few_positions_is_named(distill, tmp_path, refusal):
    teacher = tiny_model("llama")
    teacher.config.max_position_embeddings = 8
    for part in (teacher, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "short")
    flags = distill | {"teacher": tmp_path / "short", "output_dir": tmp_path / "out"}
    assert f"--teacher {tmp_path / 'short'} has 8 positions" in refusal(SCRIPT, **flags)
