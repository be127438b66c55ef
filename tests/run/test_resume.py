import json
import os
import pickle
import re
import shutil
import time

import pytest
from runs import TRAIN_ROWS, assert_same_run, metrics, run
from tiny_models import write_rows

LISA = {"lisa_step_interval": 2}
LINEAR = {"reshuffle_steps": 2, "churn_percent": 50, "max_instant_params": "30%", "adam8bit": True}


@pytest.mark.parametrize(
    ("script", "more", "steps"),
    [
        ("train_lisa", LISA, range(1, 9)),
        ("train_lisa", LISA | {"optimizer_state": "keep", "ema_decay": 0.8, "ema_warmup": True}, [3, 4]),
        ("train_lisa", LISA | {"optimizer_state": "offload", "adam8bit": True, "bf16": True, "ema_decay": 0.8}, [5]),
        ("train_lisa", LISA | {"fp16": True, "sampler": "shuffle"}, [3]),
        ("train_lisa", {"method": "lora", "lora_r": 4, "frozen_dtype": "nf4", "ema_decay": 0.8}, [3]),
        *(
            ("train_random_linear", LINEAR | {"frozen_dtype": kind, "ema_decay": 0.8}, [3, 4])
            for kind in ("fp32", "bf16", "fp16", "int8", "nf4")
        ),
        ("train_random_linear", LINEAR | {"frozen_dtype": "nf4", "bf16": True}, [3]),
    ],
    ids=str,
)
def test_resume_is_bit_exact_with_dropout(flags, model_folder, tmp_path, script, more, steps):
    flags = flags | more | {"model_name_or_path": model_folder("wide"), "eval_steps": 3, "warmup_steps": 0.25}
    whole = run(script, **flags, save_steps=1, save_total_limit=0, output_dir=tmp_path / "whole")
    for step in steps:
        resumed = run(
            script, **flags, resume_from_checkpoint=whole / f"checkpoint-{step}", output_dir=tmp_path / str(step)
        )
        assert_same_run(whole, resumed)


@pytest.fixture(scope="module")
def finished_run(flags, tmp_path_factory):
    return run(
        "train_lisa", **flags | LISA, save_steps=2, save_total_limit=3, output_dir=tmp_path_factory.mktemp("run")
    )


@pytest.fixture
def again(flags, finished_run, tmp_path):
    """Flags that resume a private copy of the finished run."""
    folder = shutil.copytree(finished_run, tmp_path / "out")
    return flags | LISA | {"save_steps": 2, "output_dir": folder, "resume_from_checkpoint": "auto"}


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def test_only_the_newest_checkpoints_are_kept(finished_run):
    assert checkpoints(finished_run) == ["checkpoint-4", "checkpoint-6", "checkpoint-8"]


def test_raising_the_number_of_steps_continues(again):
    out = run("train_lisa", **again | {"max_steps": 12})
    assert [line["step"] for line in metrics(out)] == list(range(1, 13))
    assert metrics(out)[8]["learning_rate"] == pytest.approx(1e-3 * 4 / 12)


def test_going_back_sets_later_checkpoints_aside(again):
    out = again["output_dir"]
    run("train_lisa", **again | {"resume_from_checkpoint": out / "checkpoint-4", "max_steps": 5, "save_total_limit": 1})
    assert checkpoints(out) == ["checkpoint-5"] and len(list(out.glob("set-aside-*"))) == 2


@pytest.mark.parametrize("victim", ["model.safetensors", "training_state/rank-00000.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_named_and_passed_over(again, finished_run, refusal, capsys, victim):
    newest = again["output_dir"] / "checkpoint-8"
    content = bytearray((newest / victim).read_bytes())
    content[-5] ^= 1
    (newest / victim).write_bytes(content)
    assert f"{newest} is damaged: {victim}" in refusal("train_lisa", **again | {"resume_from_checkpoint": newest})
    assert_same_run(finished_run, run("train_lisa", **again))
    assert "Falling back to the one before" in capsys.readouterr().out


def test_with_every_checkpoint_damaged_nothing_is_replaced(again, refusal):
    for path in again["output_dir"].glob("checkpoint-*/model.safetensors"):
        path.unlink()
    assert "no earlier one" in refusal("train_lisa", **again)
    assert (again["output_dir"] / "summary.json").exists()


def test_what_changed_is_named(again, model_folder, refusal, tmp_path):
    changes = {
        "--lisa_n_layers: was 2, is now 3": {"lisa_n_layers": 3},
        "--learning_rate": {"learning_rate": 0.5},
        "--chat_template): --dataset was ": {"dataset": write_rows(tmp_path / "other.jsonl", TRAIN_ROWS[::-1])},
        f"(--model_name_or_path): was {again['model_name_or_path']}": {"model_name_or_path": model_folder("windowed")},
        "rows a step": {"gradient_accumulation_steps": 2},
        "past the run's 4 steps": {"max_steps": 4},
    }
    for message, change in changes.items():
        assert message in refusal("train_lisa", **again | change)


def test_a_file_that_was_edited_in_place_is_named_and_no_checksum_is(flags, refusal, tmp_path):
    rows, model = write_rows(tmp_path / "rows.jsonl", TRAIN_ROWS), tmp_path / "model"
    shutil.copytree(flags["model_name_or_path"], model)
    job = flags | {"dataset": rows, "model_name_or_path": model, "max_steps": 1, "output_dir": tmp_path / "out"}
    run("train_lisa", **job)
    os.utime(write_rows(rows, TRAIN_ROWS[::-1]), (time.time() + 60,) * 2)
    (model / "config.json").write_text((model / "config.json").read_text() + " ")
    message = refusal("train_lisa", **job, resume_from_checkpoint="auto")
    assert f"{rows} was modified after" in message and f"the files in {model} have changed" in message
    assert not re.search("[0-9a-f]{12}", message.replace(str(tmp_path), ""))


def test_moved_files_are_no_change(again, finished_run, tmp_path):
    moved = {
        "dataset": shutil.copy(again["dataset"], tmp_path / "moved.jsonl"),
        "model_name_or_path": shutil.copytree(again["model_name_or_path"], tmp_path / "moved"),
    }
    assert_same_run(finished_run, run("train_lisa", **again | moved))


def test_a_newer_format_is_refused(again, refusal):
    path = again["output_dir"] / "checkpoint-8/checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "format version 99" in refusal("train_lisa", **again)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code(again, refusal, tmp_path):
    newest = again["output_dir"] / "checkpoint-8"
    (newest / "custom_checkpoint_0.pkl").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran"), protocol=2))
    assert "custom_checkpoint_0.pkl" in refusal("train_lisa", **again | {"resume_from_checkpoint": newest})
    assert not (tmp_path / "ran").exists()


def test_a_run_is_replaced_only_when_asked(again, refusal):
    fresh, out = again | {"resume_from_checkpoint": None, "max_steps": 1}, again["output_dir"]
    (out / "notes.txt").write_text("mine")
    assert "--overwrite_output_dir" in refusal("train_lisa", **fresh)
    assert "would delete" in refusal("train_lisa", **fresh | {"model_name_or_path": out}, overwrite_output_dir=True)
    assert "nowhere" in refusal("train_lisa", **fresh | {"dataset": out / "nowhere.jsonl"}, overwrite_output_dir=True)
    assert len(checkpoints(out)) == 3
    run("train_lisa", **fresh, overwrite_output_dir=True)
    assert checkpoints(out) == ["checkpoint-1"] and len(metrics(out)) == 1 and (out / "notes.txt").exists()


def test_auto_leaves_a_finished_run_without_checkpoints_alone(flags, tmp_path, refusal, capsys):
    flags = flags | {"save_steps": 0, "resume_from_checkpoint": "auto", "output_dir": tmp_path}
    written = (run("train_lisa", **flags) / "model.safetensors").stat().st_mtime_ns
    run("train_lisa", **flags)
    assert "nothing to do" in capsys.readouterr().out
    assert "already holds" in refusal("train_lisa", **flags, seed=1)
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == written


def test_auto_does_not_take_a_run_on_other_rows_for_finished(flags, tmp_path, refusal):
    rows = write_rows(tmp_path / "rows.jsonl", TRAIN_ROWS)
    flags = flags | {"dataset": rows, "save_steps": 0, "resume_from_checkpoint": "auto", "output_dir": tmp_path / "out"}
    run("train_lisa", **flags)
    write_rows(rows, TRAIN_ROWS[::-1])
    assert "already holds" in refusal("train_lisa", **flags)


def test_an_export_without_its_summary_is_kept_from_another_run(flags, tmp_path, refusal):
    flags = flags | {"save_steps": 0, "resume_from_checkpoint": "auto", "output_dir": tmp_path}
    (run("train_lisa", **flags) / "summary.json").unlink()
    assert "already holds" in refusal("train_lisa", **flags, seed=1)
    assert (run("train_lisa", **flags) / "summary.json").exists()


@pytest.mark.parametrize("name", ["README.md", "tokenizer.json", "chat_template.jinja"])
def test_a_users_own_file_is_not_replaced(flags, tmp_path, refusal, name):
    (tmp_path / name).write_text("mine")
    assert name in refusal("train_lisa", **flags, resume_from_checkpoint="auto", output_dir=tmp_path)
    assert (tmp_path / name).read_text() == "mine"
