"""A run tells its own files from the user's also where folders were copied, mixed or continued twice."""

import os
import shutil

import pytest
from runs import assert_same_weights, run


@pytest.fixture(scope="module")
def job(flags):
    return flags | {"max_steps": 1, "save_total_limit": 1, "resume_from_checkpoint": "auto", "log_layer_norms": False}


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory):
    return run("train_lisa", **job, output_dir=tmp_path_factory.mktemp("finished"))


def test_a_copied_checkpoint_and_config_do_not_make_a_model_the_runs(job, finished, tmp_path):
    shutil.copytree(finished / "checkpoint-1", tmp_path / "checkpoint-1")
    shutil.copy(finished / "run_config.yaml", tmp_path)
    names = ["model.safetensors", "config.json", "metrics.jsonl"]
    for name in names:
        (tmp_path / name).write_text("mine")
    run("train_lisa", **job, output_dir=tmp_path)
    assert {(tmp_path / f"set-aside-1-{name}").read_text() for name in names} == {"mine"}
    assert_same_weights(finished, tmp_path)


def test_the_averaged_model_does_not_replace_a_run_in_the_folder_ema(job, finished, tmp_path, refusal):
    other = shutil.copytree(finished, tmp_path / "ema")
    assert f"would replace the run in {other}" in refusal("train_lisa", **job, ema_decay=0.5, output_dir=tmp_path)
    assert_same_weights(finished, other)


def test_edits_outlast_a_copy_and_two_extensions(job, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "out")
    for folder in (out, out / "checkpoint-1"):
        (folder / "generation_config.json").write_text("{}")
    os.utime(out / "checkpoint-1/checkpoint.json")  # as `cp -r` may leave it
    run("train_lisa", **job | {"max_steps": 2}, output_dir=tmp_path / "longer")
    shutil.copytree(tmp_path / "longer/checkpoint-2", out / "checkpoint-2")
    for steps in (3, 4):
        run("train_lisa", **job | {"max_steps": steps}, output_dir=out)
    assert {(folder / "generation_config.json").read_text() for folder in (out, out / "set-aside-1-checkpoint-1")} == {
        "{}"
    }
    assert [path.name for path in out.glob("*.new")] == ["generation_config.json.new"]
