"""Models from the Hub: from a local cache in its layout, or from a mock on loopback."""

import json
import shutil

import pytest
import yaml
from mock_hub import serving
from runs import assert_same_weights, run, saved_weights
from safetensors.torch import save_file
from tiny_tokenizers import CHATML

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
        raise OSError(f"Cannot access gated repo for url https://huggingface.co/{source}.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", gated)
    text = refusal("train_lisa", **flags | {"model_name_or_path": "someone/gated"}, output_dir=tmp_path)
    assert "https://huggingface.co/someone/gated" in text and "hf auth login" in text


@pytest.fixture
def served(flags, tmp_path, monkeypatch):
    """The mock, the files of its model, and flags that train it."""
    files = {path.name: path.read_bytes() for path in flags["model_name_or_path"].iterdir()}
    files |= {"chat_template.jinja": CHATML.encode(), "tokenizer.model": b"for converters", "LICENSE.txt": b"Terms"}
    more = {"model_name_or_path": "someone/tiny", "cache_dir": tmp_path / "cache", "max_steps": 1}
    with serving(monkeypatch) as hub:
        hub.publish("someone/tiny", files | {"README.md": b"---\nlicense: mit\n---\n", "results.json": b"{}"})
        yield hub, files, flags | more | {"output_dir": tmp_path / "out"}


@pytest.mark.parametrize(
    ("name", "status"),
    [("chat_template.jinja", 503), ("generation_config.json", 429), ("tokenizer.model", 500), ("LICENSE.txt", 503)],
)
def test_a_file_that_does_not_arrive_ends_the_run(served, refusal, monkeypatch, name, status):
    hub, _, flags = served
    hub.failing[name] = status
    assert f"{name} of --model_name_or_path someone/tiny did not arrive" in refusal("train_lisa", **flags)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # the cache lacks it too
    assert "did not arrive" in refusal("train_lisa", **flags)


def test_the_export_has_the_listed_files_and_the_licence(served, refusal):
    hub, files, flags = served
    hub.failing = {"/tree/": 503}
    assert "did not list the files" in refusal("train_lisa", **flags)
    hub.failing = {"results.json": 503}
    out = run("train_lisa", **flags)
    assert all((out / name).exists() for name in files) and "\nlicense: mit\n" in (out / "README.md").read_text("utf-8")


def test_the_code_of_the_pinned_commit_runs_and_is_exported(served, tmp_path, monkeypatch):
    hub, files, flags = served
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "pinned.PinnedConfig", "AutoModelForCausalLM": "pinned.PinnedForCausalLM"}
    config = json.loads(files["config.json"]) | {"model_type": "pinned", "auto_map": classes}
    code = b"""import transformers as hf
class PinnedConfig(hf.LlamaConfig): model_type = "pinned"
class PinnedForCausalLM(hf.LlamaForCausalLM): config_class = PinnedConfig
"""
    files |= {"config.json": json.dumps(config).encode()}
    old = hub.publish("someone/tiny", files | {"pinned.py": code})
    hub.publish("someone/tiny", files | {"pinned.py": code + b"raise SystemExit('the code of main ran')"})
    out = run("train_lisa", **flags, model_revision=old, trust_remote_code=True)
    assert (out / "pinned.py").read_bytes() == code
