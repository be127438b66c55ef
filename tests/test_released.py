"""What was written against a release, or by it, keeps working. See released/README.md."""

import functools
import importlib
import inspect
import json
import shutil

import pytest
from runs import ROOT, assert_same_weights, metrics, run, run_ranks

RELEASE = ROOT / "tests/released/ce89a4c"
SCRIPTS = {
    "text": "train_lisa",
    "lora": "train_lisa",
    "packed": "train_random_linear",
    "sharded": "train_random_linear",
    "vision_chat": "train_vlm_layerdecay",
    "retrieval": "train_vlm_layerdecay",
}


@pytest.fixture(autouse=True)
def in_release(tmp_path, monkeypatch):
    """The release's scripts can be imported as `released_train_lisa` and so on, and its relative paths resolve."""
    for script in RELEASE.glob("train_*.py"):
        shutil.copy(script, tmp_path / f"released_{script.name}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(RELEASE)


def assert_ends_as_released(script, name, tmp_path, **flags):
    released = RELEASE / "runs" / name
    start = run_ranks if name == "sharded" else run
    empty_cache = tmp_path / "cache"
    out = start(
        script, config=released / "run_config.yaml", cache_dir=empty_cache, output_dir=tmp_path / "out", **flags
    )
    # Another CPU rounds differently, and in 16 bits a weight can then land on the neighbouring value.
    tolerance = 4e-3 if name == "packed" else 2e-5
    assert_same_weights(released, out, tolerance)
    if (released / "ema").exists():
        assert_same_weights(released / "ema", out / "ema", tolerance)
    for key in ("loss", "eval_loss"):
        expected = [line[key] for line in metrics(released, key)]
        assert [line[key] for line in metrics(out, key)] == pytest.approx(expected, abs=tolerance)
    assert [line["active"] for line in metrics(out)] == [line["active"] for line in metrics(released)]


@pytest.mark.parametrize("name", SCRIPTS)
def test_released_scripts_run_unchanged(name, tmp_path):
    assert_ends_as_released(f"released_{SCRIPTS[name]}", name, tmp_path)


@pytest.mark.parametrize("prefix", ["", "released_"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_released_checkpoints_resume_to_the_same_result(name, prefix, tmp_path):
    checkpoint = RELEASE / "runs" / name / "checkpoint-3"
    assert_ends_as_released(prefix + SCRIPTS[name], name, tmp_path, resume_from_checkpoint=checkpoint)


@pytest.mark.parametrize("name", ["text", "packed", "retrieval"])
def test_released_scripts_plan_as_todays_do(name, tmp_path):
    flags = {"config": RELEASE / "runs" / name / "run_config.yaml", "dry_run": True}
    old, new = (
        json.loads((run(script, **flags, output_dir=tmp_path / script) / "plan.json").read_text())
        for script in (f"released_{SCRIPTS[name]}", SCRIPTS[name])
    )
    assert old["active_params"] == new["active_params"]
    assert old["peak_memory_bytes"] == pytest.approx(new["peak_memory_bytes"], rel=0.02)


def test_a_released_sharded_checkpoint_is_consolidated(tmp_path):
    from common.consolidate import main

    checkpoint = shutil.copytree(RELEASE / "runs/sharded/checkpoint-3", tmp_path / "checkpoint-3")
    main([str(checkpoint)])
    assert_same_weights(RELEASE / "runs/sharded", checkpoint, tolerance=5e-3)  # three steps short of the end


def arguments_of(thing):
    parameters = inspect.signature(thing).parameters.values()
    return [p for p in parameters if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def test_public_names_import_from_their_old_paths_and_take_their_old_arguments():
    for module, names in json.loads((RELEASE / "public_names.json").read_text()).items():
        for name, released in names.items():
            thing = functools.reduce(getattr, name.split("."), importlib.import_module(module))
            if inspect.isfunction(thing):
                arguments = arguments_of(thing)
                assert [p.name for p in arguments[: len(released)]] == released, name
                assert all(p.default is not p.empty for p in arguments[len(released) :]), name


@pytest.mark.parametrize("script", sorted(set(SCRIPTS.values())))
def test_the_scripts_keep_their_own_functions_and_flags(script):
    released, present = (importlib.import_module(name) for name in (f"released_{script}", script))
    for name, function in inspect.getmembers(released, inspect.isfunction):
        if function.__module__ == released.__name__:
            old, new = ([p.name for p in arguments_of(f)] for f in (function, getattr(present, name)))
            assert new[: len(old)] == old, name
    fields = present.Arguments.__dataclass_fields__
    assert all(fields[name].default == field.default for name, field in released.Arguments.__dataclass_fields__.items())
