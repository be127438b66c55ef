"""Models from the Hub, here a local cache in the Hub's layout."""

import json
import shutil

import pytest
import yaml
from runs import assert_same_weights, run, saved_weights
from safetensors.torch import save_file

from common.base import hub
from common.run.checkpoint import manifest

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def published(flags, tmp_path):
    """Flags for a model with two commits, and the file that says which of them is `main`."""
    repository = tmp_path / "cache/models--someone--tiny"
    for commit in (OLD, NEW):
        shutil.copytree(flags["model_name_or_path"], repository / "snapshots" / commit)
    halved = {name: weight / 2 for name, weight in saved_weights(flags["model_name_or_path"]).items()}
    save_file(halved, repository / "snapshots" / NEW / "model.safetensors", {"format": "pt"})
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(OLD)
    more = {"model_name_or_path": "someone/tiny", "cache_dir": tmp_path / "cache", "max_steps": 2, "save_steps": 1}
    return flags | more | {"method": "lora", "lora_r": 2}, repository / "refs/main"  # adapters resume from the base


def test_a_run_keeps_its_commit_when_the_hub_moves_on(published, tmp_path, refusal, capsys):
    flags, main = published
    first = run("train_lisa", **flags, output_dir=tmp_path / "first")
    assert yaml.safe_load((first / "run_config.yaml").read_text())["model_revision"] == OLD
    main.write_text(NEW)
    resume = {"resume_from_checkpoint": first / "checkpoint-1"}
    assert_same_weights(first, run("train_lisa", **flags, **resume, output_dir=tmp_path / "resumed"))
    text = refusal("train_lisa", **flags, **resume, model_revision="main", output_dir=tmp_path / "other")
    assert OLD in text and NEW in text

    for checkpoint in first.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    run("train_lisa", **flags, resume_from_checkpoint="auto", output_dir=first)
    assert "nothing to do" in capsys.readouterr().out


def test_a_checkpoint_without_a_commit_resumes(published, tmp_path):
    flags, _ = published
    first = run("train_lisa", **flags, output_dir=tmp_path / "first")
    path = first / "checkpoint-1/checkpoint.json"
    content = json.loads(path.read_text())
    for key in ("model_revision", "format_version", "checksum", "files"):
        del content[key]
    path.unlink()
    manifest.write_manifest(path.parent, content)
    assert_same_weights(
        first, run("train_lisa", **flags, resume_from_checkpoint=path.parent, output_dir=tmp_path / "b")
    )


def test_a_revision_of_a_folder_is_refused(flags, tmp_path, refusal):
    assert "--model_revision has no effect" in refusal("train_lisa", **flags, model_revision="v2", output_dir=tmp_path)


def test_a_gated_model_gets_its_address_and_the_way_to_log_in(flags, tmp_path, refusal, monkeypatch):
    def gated(source, *args, **options):
        raise OSError(f"You are trying to access a gated repo.\nAsk at https://huggingface.co/{source}.\n401")

    monkeypatch.setattr(hub, "cached_file", gated)
    text = refusal("train_lisa", **flags | {"model_name_or_path": "someone/gated"}, output_dir=tmp_path)
    assert "https://huggingface.co/someone/gated" in text and "hf auth login" in text
