"""What a release stored opens in every later one. See released/README.md."""

import shlex
import shutil

import pytest
from runs import ROOT, assert_ends_as_released, assert_same_weights, run, run_ranks

import train_random_linear

RELEASED = ROOT / "tests/released"
SCRIPTS = {
    "ce89a4c/text": "train_lisa",
    "ce89a4c/lora": "train_lisa",
    "ce89a4c/packed": "train_random_linear",
    "ce89a4c/sharded": "train_random_linear",
    "ce89a4c/vision_chat": "train_vlm_layerdecay",
    "ce89a4c/retrieval": "train_vlm_layerdecay",
    "028660e/recommended": "train_random_linear",
    "028660e/lora": "train_lisa",
    "028660e/mixed": "train_lisa",
    "028660e/templates": "train_lisa",
    "028660e/vision": "train_vlm_layerdecay",
}


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Resumes a stored run with an empty cache, and checks that it ends as it did in its release."""

    def resume(key, checkpoint, folder="out", **flags):
        release, name = key.split("/")
        monkeypatch.chdir(RELEASED / release)  # its paths are relative
        released, start = RELEASED / release / "runs" / name, run_ranks if name == "sharded" else run
        flags |= {"cache_dir": tmp_path / "cache", "resume_from_checkpoint": released / checkpoint}
        out = start(SCRIPTS[key], config=released / "run_config.yaml", output_dir=tmp_path / folder, **flags)
        # Another CPU rounds differently, and in 16 bits a weight can then land on the neighbouring value.
        assert_ends_as_released(released, out, tolerance=4e-3 if name == "packed" else 2e-5)
        return out

    return resume


@pytest.mark.parametrize("key", SCRIPTS)
def test_released_checkpoints_resume_to_the_same_result(key, resume):
    resume(key, "checkpoint-3")


def test_a_released_run_keeps_its_rows_and_rates_when_it_is_saved_and_resumed_again(resume):
    first = resume("028660e/recommended", "checkpoint-3", "first", save_steps=1, save_total_limit=0)
    resume("028660e/recommended", first / "checkpoint-4", "second")  # still in the warm-up


def test_a_released_run_resumes_from_its_first_command_which_names_no_length(tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASED / "028660e")
    released = RELEASED / "028660e/runs/templates"
    shutil.copytree(released / "checkpoint-3", tmp_path / "checkpoint-3")
    out = run("train_lisa", config=released / "command.yaml", resume_from_checkpoint="auto", output_dir=tmp_path)
    assert_ends_as_released(released, out, tolerance=2e-5)


def test_a_run_whose_recipe_has_changed_is_told_the_flags_that_resume_it(tmp_path, monkeypatch, refusal):
    monkeypatch.chdir(RELEASED / "028660e")
    released = RELEASED / "028660e/runs/recommended"
    out = shutil.copytree(released, tmp_path / "out", ignore=lambda *_: ["summary.json"])
    (out / "model.safetensors").unlink()
    first = {"config": ROOT / "configs/recommended.yaml", "model_name_or_path": "models/llama", "max_steps": 6}
    first |= {"dataset": "data/repeated.jsonl", "per_device_train_batch_size": 2, "output_dir": out}
    message = refusal("train_random_linear", **first, resume_from_checkpoint="auto")
    assert "--optim: was adafactor, is now spectral" in message
    train_random_linear.main(shlex.split(message.partition("these flags: ")[2].splitlines()[0]))
    assert_ends_as_released(released, out, tolerance=2e-5)


def test_a_best_model_that_a_release_saved_is_exported(resume):
    resume("028660e/mixed", "checkpoint-5")


def test_a_released_sharded_checkpoint_is_consolidated(tmp_path):
    from common.consolidate import main

    released = RELEASED / "ce89a4c/runs/sharded"
    checkpoint = shutil.copytree(released / "checkpoint-3", tmp_path / "checkpoint-3")
    main([str(checkpoint)])
    assert_same_weights(released, checkpoint, tolerance=5e-3)  # three steps short of the end
