"""What a release stored opens in every later one. See released/README.md."""

import os
import shutil
from pathlib import Path

import pytest
import yaml
from runs import ROOT, assert_ends_as_released, assert_same_weights, metrics, run, run_ranks, split_command

import train_random_linear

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
    "bc8edad/dpo": "examples.train_dpo",
    "bc8edad/vision": "train_vlm_layerdecay",
}
OTHER_TOKENS = ["ce89a4c/retrieval", "028660e/recommended", "028660e/templates"]  # under today's rules
OTHER_RULES = [*OTHER_TOKENS, "028660e/lora"]  # its end token now trains


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """A copy whose files are all of one age, which those of a checkout need not be."""
    folder = shutil.copytree(ROOT / "tests/released", tmp_path_factory.mktemp("releases"), dirs_exist_ok=True)
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
    return folder


@pytest.fixture
def stored(releases, tmp_path, monkeypatch):
    """A stored run's folder, and the flags that resume it with an empty cache."""

    def stored(key, checkpoint="checkpoint-3"):
        release, name = key.split("/")
        monkeypatch.chdir(releases / release)  # its paths are relative
        folder = releases / release / "runs" / name
        flags = {"config": folder / "run_config.yaml", "resume_from_checkpoint": folder / checkpoint}
        return folder, flags | {"cache_dir": tmp_path / "cache", "output_dir": tmp_path / "out"}

    return stored


@pytest.mark.parametrize("key", [key for key in SCRIPTS if key not in OTHER_RULES])
def test_released_checkpoints_resume_to_the_same_result(key, stored):
    released, flags = stored(key)
    out = (run_ranks if key.endswith("sharded") else run)(SCRIPTS[key], **flags)
    # Another CPU rounds differently, and in 16 bits a weight can then land on the neighbouring value.
    # At the rate of `mixed`, that release's own last loss moves by 4e-4 once it uses the stock rotary embedding.
    tolerance = {"ce89a4c/packed": 4e-3, "028660e/mixed": 5e-4}.get(key, 2e-5)
    assert_ends_as_released(released, out, tolerance)


@pytest.mark.parametrize("key", OTHER_RULES)
def test_under_other_rules_a_run_goes_on_from_its_own_weights_and_step(key, stored, tmp_path, capsys):
    released, flags = stored(key)
    out = run(SCRIPTS[key], **flags)
    assert ("makes other tokens of the same data" in capsys.readouterr().out) == (key in OTHER_TOKENS)
    assert metrics(out)[:3] == metrics(released)[:3]
    assert [line["active"] for line in metrics(out)] == [line["active"] for line in metrics(released)]
    unmoved = run(SCRIPTS[key], **flags | {"max_steps": 3, "output_dir": tmp_path / "unmoved"})
    assert_same_weights(released / "checkpoint-3", unmoved, tolerance=1e-7)


def test_a_measured_rate_is_kept(stored):
    released, flags = stored("bc8edad/recommended", "checkpoint-12")
    assert_ends_as_released(released, run("train_random_linear", **flags), tolerance=2e-5)


def test_a_run_that_was_measuring_its_rate_goes_on_from_that_rate(stored):
    released, flags = stored("bc8edad/recommended")
    now, then = metrics(run("train_random_linear", **flags)), metrics(released)
    assert now[:3] == then[:3] and len(now) == len(then)
    for key in ("loss", "learning_rate"):
        assert now[3][key] == pytest.approx(then[3][key], rel=1e-4)


def test_a_released_run_resumes_twice_from_its_first_command_which_names_no_length(stored, tmp_path, capsys):
    released, _ = stored("028660e/templates")
    shutil.copytree(released / "checkpoint-3", tmp_path / "a/checkpoint-3")
    flags = {"config": released / "command.yaml", "resume_from_checkpoint": "auto", "save_steps": 1}
    first = run("train_lisa", **flags, save_total_limit=0, output_dir=tmp_path / "a")
    shutil.copytree(first / "checkpoint-4", tmp_path / "b/checkpoint-4")
    assert_same_weights(first, run("train_lisa", **flags, output_dir=tmp_path / "b"))
    assert capsys.readouterr().out.count("makes other tokens") == 1


@pytest.mark.parametrize("change", ["edited", "another file", "fewer rows"])
def test_data_that_really_changed_is_refused(change, releases, tmp_path, monkeypatch, refusal):
    monkeypatch.chdir(shutil.copytree(releases, tmp_path / "releases") / "ce89a4c")
    flags = {"config": "runs/text/run_config.yaml", "resume_from_checkpoint": "runs/text/checkpoint-3"}
    data = Path(yaml.safe_load(Path(flags["config"]).read_text())["dataset"])
    if change == "fewer rows":
        flags["max_train_samples"] = 9
    elif change == "edited":
        data.write_text(data.read_text().replace("1", "2"))
    else:
        flags["dataset"] = tmp_path / data.name
        flags["dataset"].write_text(data.read_text().replace("1", "2"))
        os.utime(flags["dataset"], (1e9, 1e9))
    message = refusal("train_lisa", **flags, output_dir=tmp_path / "out")
    assert "The data has changed" in message and "the training rows" in message


def test_a_run_whose_recipe_has_changed_is_told_the_flags_that_resume_it(stored, tmp_path, refusal):
    released, _ = stored("028660e/recommended")
    out = shutil.copytree(released, tmp_path / "out", ignore=lambda *_: ["summary.json"])
    (out / "model.safetensors").unlink()
    first = {"config": ROOT / "configs/recommended.yaml", "model_name_or_path": "models/llama", "max_steps": 6}
    first |= {"dataset": "data/repeated.jsonl", "per_device_train_batch_size": 2, "output_dir": out}
    message = refusal("train_random_linear", **first, resume_from_checkpoint="auto")
    assert "--optim: was adafactor, is now spectral" in message
    train_random_linear.main(split_command(message.partition("these flags: ")[2].splitlines()[0]))
    assert metrics(out)[:3] == metrics(released)[:3] and len(metrics(out)) == 6


def test_a_best_model_that_a_release_saved_is_exported(stored):
    released, flags = stored("028660e/mixed", "checkpoint-5")
    assert_ends_as_released(released, run("train_lisa", **flags), tolerance=2e-5)


def test_a_released_sharded_checkpoint_is_consolidated(tmp_path):
    from common.consolidate import main

    released = ROOT / "tests/released/ce89a4c/runs/sharded"
    checkpoint = shutil.copytree(released / "checkpoint-3", tmp_path / "checkpoint-3")
    main([str(checkpoint)])
    assert_same_weights(released, checkpoint, tolerance=5e-3)  # three steps short of the end
