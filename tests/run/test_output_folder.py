"""A run replaces only what it wrote itself, and only once the replacement is whole."""

import json
import os
import pathlib
import shutil

import pytest
import yaml
from runs import assert_same_weights, metrics, needs_posix, run

from common.ema import Ema
from common.run.model_files import RECORD


@pytest.fixture(scope="module")
def job(flags):
    return flags | {"max_steps": 2, "save_steps": 1, "ema_decay": 0.5, "resume_from_checkpoint": "auto"}


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory):
    return run("train_lisa", **job, output_dir=tmp_path_factory.mktemp("finished"))


@pytest.fixture(params=["today's", "the release's"])
def out(request, finished, tmp_path):
    """A finished run. The release kept no record of its files, and had fewer flags."""
    out = shutil.copytree(finished, tmp_path / "out")
    if request.param == "the release's":
        for record in [*out.rglob(RECORD), out / ".flags.json"]:
            record.unlink()
        config = yaml.safe_load((out / "run_config.yaml").read_text())
        del config["max_batch_tokens"]
        (out / "run_config.yaml").write_text(yaml.safe_dump(config))
    return out


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def model_in(folder):
    logs = ("checkpoint-", ".", "ema/.", "metrics", "layer_norms", "summary", "run_config")
    return {name: content for name, content in contents(folder).items() if not name.startswith(logs)}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def interrupted(monkeypatch, owner, method, when, **flags):
    original = getattr(owner, method)

    def stop(self, argument):
        if when(argument):
            raise KeyboardInterrupt
        return original(self, argument)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(owner, method, stop)
        run("train_lisa", **flags)


def test_a_copied_config_does_not_make_a_folder_a_runs(job, finished, tmp_path, refusal):
    shutil.copy(finished / "run_config.yaml", tmp_path)
    put(tmp_path, "README.md", "runs/notes.txt", "metrics.jsonl")
    before = contents(tmp_path)
    assert "README.md" in refusal("train_lisa", **job, output_dir=tmp_path)
    assert contents(tmp_path) == before


def test_a_dry_run_replaces_only_a_plan_that_a_run_wrote(flags, tmp_path, refusal):
    put(tmp_path, "plan.json")
    assert "No run wrote" in refusal("train_lisa", **flags, dry_run=True, output_dir=tmp_path)
    assert contents(tmp_path) == {"plan.json": b"mine"}
    for overwrite in (True, False):
        run("train_lisa", **flags, dry_run=True, overwrite_output_dir=overwrite, output_dir=tmp_path)


def test_a_restart_keeps_what_the_user_added(job, tmp_path, monkeypatch):
    job = job | {"output_dir": tmp_path}
    interrupted(monkeypatch, Ema, "update", lambda step: True, **job)
    mine = ["README.md", "runs/other/events.out.tfevents.1", "generations/notes.txt", "ema/notes.txt"]
    put(tmp_path, *mine)
    run("train_lisa", **job)
    assert {(tmp_path / name).read_text() for name in mine} == {"mine"}
    assert "fine-tuned" in (tmp_path / "README.md.new").read_text("utf-8")


def test_repeating_a_finished_run_writes_nothing(job, out, capsys):
    put(out, "README.md", "generation_config.json")
    before = contents(out)
    run("train_lisa", **job, output_dir=out)
    assert contents(out) == before and "nothing to do" in capsys.readouterr().out


@pytest.mark.parametrize("overwrite", [False, True])
def test_extending_keeps_edits_other_checkpoints_and_the_last_evaluation(job, out, finished, capsys, overwrite):
    mine = ["README.md", "generation_config.json", "checkpoint-0/trainer_state.json"]
    put(out, *mine)
    run("train_lisa", **job | {"max_steps": 4}, overwrite_output_dir=overwrite, output_dir=out)
    assert {(out / name).read_text() for name in mine} == {"mine"}
    assert sorted(path.name for path in out.rglob("*.new")) == ["README.md.new", "generation_config.json.new"]
    assert "README.md as it is, so it stays" in capsys.readouterr().out
    assert "for 4 steps" in (out / "ema/README.md").read_text("utf-8") and not list(out.glob("set-aside*"))
    assert_same_weights(out, out / "checkpoint-4")
    assert [line["step"] for line in metrics(out, "eval_loss")] == [0, 2, 4]
    assert metrics(out, "eval_loss")[1] == metrics(finished, "eval_loss")[1]
    assert [json.loads(line)["step"] for line in (out / "layer_norms.jsonl").read_text().splitlines()] == [0, 2, 4]


def test_a_finished_model_stays_until_its_successor_is_whole(job, out, monkeypatch):
    before, longer = model_in(out), job | {"max_steps": 4, "output_dir": out}
    interrupted(monkeypatch, Ema, "update", lambda step: step == 4, **longer)
    for checkpoint in out.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    interrupted(monkeypatch, Ema, "update", lambda step: step == 1, **longer)
    other = longer | {"resume_from_checkpoint": None, "overwrite_output_dir": True, "seed": 1}
    interrupted(monkeypatch, Ema, "update", lambda step: step == 1, **other)
    assert model_in(out) == before


def test_overwriting_leaves_nothing_of_the_old_model_and_all_of_the_users(job, out):
    stay = ["README.md", "runs/notes.txt", "generations/step-2-notes.jsonl"]
    moved = ["checkpoint-1/model.gguf", "checkpoint-2/config.json", "checkpoint-9/trainer_state.json"]
    if (out / RECORD).exists():  # without a record, these cannot be told from the run's own
        moved += ["model-00001-of-00002.safetensors", "chat_template.jinja", "tokenizer_config.json"]
    put(out, *stay, *moved)
    fresh = job | {"resume_from_checkpoint": None, "ema_decay": None, "max_steps": 1}
    run("train_lisa", **fresh, overwrite_output_dir=True, output_dir=out)
    mine = {name for name, content in contents(out).items() if content == b"mine"}
    assert mine == {*stay, *(f"set-aside-1-{name}" for name in moved)}
    assert {name for name in contents(out) if name.startswith("set-aside")} <= mine
    assert not (out / "ema").exists() and [path.name for path in out.rglob("*.new")] == ["README.md.new"]


def test_overwriting_deletes_nothing_of_another_tool(job, tmp_path):
    names = ["config.json", "model.safetensors", "metrics.jsonl", "summary.json", "run_config.yaml"]
    put(tmp_path, *names)
    run("train_lisa", **job, overwrite_output_dir=True, output_dir=tmp_path)
    assert {(tmp_path / f"set-aside-1-{name}").read_text() for name in names} == {"mine"}
    assert_same_weights(tmp_path, tmp_path / "checkpoint-2")


@pytest.mark.parametrize("place", ["", "adapter", "ema", "checkpoint-0", pytest.param("linked", marks=needs_posix)])
def test_a_run_never_replaces_its_base(job, finished, tmp_path, refusal, place):
    out = tmp_path / "out"
    base = shutil.copytree(job["model_name_or_path"], out / place.removeprefix("linked"))
    if place == "linked":
        base = shutil.copytree(base, tmp_path / place, copy_function=os.symlink)
    shutil.copytree(finished / "checkpoint-1", out / "checkpoint-1")
    before = contents(out)
    message = refusal("train_lisa", **job | {"model_name_or_path": base}, overwrite_output_dir=True, output_dir=out)
    assert "would delete --model_name_or_path" in message and contents(out) == before


def test_weights_that_no_run_wrote_are_set_aside(job, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    put(out, "model.safetensors")
    run("train_lisa", **job | {"max_steps": 3}, output_dir=out)
    assert (out / "set-aside-1-model.safetensors").read_text() == "mine"
    assert_same_weights(out, out / "checkpoint-3")


@pytest.mark.parametrize(("method", "target"), [("rename", "out/.moving-model"), ("replace", "out/config.json")])
def test_a_model_that_was_being_moved_in_is_not_lost(job, finished, tmp_path, monkeypatch, refusal, method, target):
    job = job | {"save_steps": 0, "output_dir": tmp_path / "out"}
    interrupted(monkeypatch, pathlib.Path, method, lambda path: path.as_posix().endswith(target), **job)
    assert "already holds" in refusal("train_lisa", **job, seed=1)
    assert_same_weights(finished, tmp_path / "out")
    assert (tmp_path / "out/config.json").exists()


def test_files_get_the_users_usual_permissions(finished, tmp_path):
    put(tmp_path, "usual")
    assert {os.stat(finished / name).st_mode for name in contents(finished)} == {os.stat(tmp_path / "usual").st_mode}


def test_a_checkpoint_that_is_rotated_away_leaves_the_users_files(job, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    put(out, "checkpoint-1/model.gguf")
    run("train_lisa", **job | {"max_steps": 3}, save_total_limit=1, output_dir=out)
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-3"]
    assert contents(out / "set-aside-1-checkpoint-1") == {"model.gguf": b"mine"}


@needs_posix
def test_a_checkpoint_that_was_moved_and_linked_is_still_the_runs_own(job, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    (out / "checkpoint-2").rename(tmp_path / "other disk")
    (out / "checkpoint-2").symlink_to(tmp_path / "other disk")
    before = contents(tmp_path / "other disk")
    run("train_lisa", **job | {"max_steps": 3}, save_total_limit=1, output_dir=out)
    assert [line["step"] for line in metrics(out, "eval_loss")] == [0, 2, 3]
    assert contents(tmp_path / "other disk") == before


def test_another_run_in_the_folder_ema_is_left_alone(job, finished, tmp_path):
    other = shutil.copytree(finished, tmp_path / "ema")
    before = contents(other)
    run("train_lisa", **job | {"ema_decay": None}, overwrite_output_dir=True, output_dir=tmp_path)
    assert contents(other) == before and (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("name", ["adapter_config.json", "special_tokens_map.json"])
def test_files_that_would_override_the_new_model_are_set_aside(job, tmp_path, name):
    put(tmp_path, name)
    run("train_lisa", **job, output_dir=tmp_path)
    assert not (tmp_path / name).exists() and (tmp_path / f"set-aside-1-{name}").read_text() == "mine"


def test_a_trainers_checkpoint_is_named_as_such(job, tmp_path, refusal):
    put(tmp_path, "checkpoint-5/trainer_state.json")
    resuming = job | {"resume_from_checkpoint": tmp_path / "checkpoint-5"}
    assert "Trainer wrote" in refusal("train_lisa", **resuming, output_dir=tmp_path / "out")


def test_lora_does_not_replace_an_adapter_that_it_did_not_write(flags, tmp_path, refusal):
    put(tmp_path, "adapter/adapter_model.safetensors")
    assert "adapter_model" in refusal("train_lisa", **flags, method="lora", output_dir=tmp_path)
    assert contents(tmp_path) == {"adapter/adapter_model.safetensors": b"mine"}


@pytest.mark.parametrize("edit", [{"max_steps": 3}, {"export_dtype": "bf16"}], ids=str)
def test_a_run_goes_on_once_its_own_config_is_edited(job, tmp_path, edit):
    config = run("train_lisa", **job, eval_steps=1, early_stopping_patience=5, output_dir=tmp_path) / "run_config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | edit))
    run("train_lisa", config=config, resume_from_checkpoint="auto", output_dir=tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["steps"] == edit.get("max_steps", 2)
    assert ("bfloat16" in (tmp_path / "config.json").read_text()) == ("export_dtype" in edit)


def test_an_edited_config_is_kept(job, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    config, fresh = out / "run_config.yaml", job | {"resume_from_checkpoint": None, "overwrite_output_dir": True}
    run("train_lisa", **fresh | {"max_steps": 1}, output_dir=out)
    edited = config.read_text().replace("max_steps: 1", "max_steps: 2  # mine")
    config.write_text(edited)
    run("train_lisa", config=config, resume_from_checkpoint="auto", output_dir=out)
    assert config.read_text() == edited and not list(out.glob("set-aside*"))
    run("train_lisa", **fresh | {"max_steps": 1}, output_dir=out)
    assert (out / "set-aside-1-run_config.yaml").read_text() == edited and "# mine" not in config.read_text()


@pytest.mark.parametrize("place", ["", "ema", "checkpoint-2"])
def test_a_run_never_replaces_what_a_forks_own_flag_names(job, finished, tmp_path, refusal, place):
    out = shutil.copytree(finished, tmp_path / "out")
    before, flags = contents(out), job | {"resume_from_checkpoint": None, "overwrite_output_dir": True}
    message = refusal("examples.train_distill", **flags, teacher=out / place, output_dir=out)
    assert "would delete --teacher" in message and contents(out) == before


@needs_posix
def test_a_run_never_replaces_a_data_file_that_a_link_leads_to(job, finished, tmp_path, refusal):
    out = shutil.copytree(finished, tmp_path / "out")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.jsonl").symlink_to(shutil.copy(job["dataset"], out / "checkpoint-2"))
    flags = job | {"dataset": tmp_path / "data", "resume_from_checkpoint": None, "overwrite_output_dir": True}
    assert "would delete the data file" in refusal("train_lisa", **flags, output_dir=out)
