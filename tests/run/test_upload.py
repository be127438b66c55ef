"""--push_to_hub, against a mock on loopback."""

import json
import os
import re
import shutil
import socket

import pytest
import transformers as hf
import yaml
from mock_hub import serving
from runs import run
from tiny_models import write_rows
from tiny_tokenizers import CHATML


@pytest.fixture
def hub(monkeypatch):
    with serving(monkeypatch) as hub:
        yield hub


@pytest.fixture
def job(flags, tmp_path):
    return flags | {"max_steps": 1, "push_to_hub": True, "output_dir": tmp_path / "tuned"}


def test_the_model_goes_and_nothing_private(hub, flags, tmp_path):
    private = tmp_path / ("private<h1>`" if os.name == "posix" else "private`")  # Windows allows no < in a name
    base = shutil.copytree(flags["model_name_or_path"], private / "private_model")
    (base / "LICENSE").write_text("Terms")
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: own\ndatasets: [private]\n---\nprivate")
    rows = [{"question": f"private {number}?", "answer": "private"} for number in range(8)]
    (private / "chat.jinja").write_text(CHATML)
    settings = {"dataset": [str(write_rows(private / f"private_{name}.jsonl", rows[name::2])) for name in (0, 1)]}
    settings |= {"add_tokens": ["```\n<h1>"], "chat_template": str(private / "chat.jinja"), "eval_dataset_size": 1}
    (private / "job.json").write_text(json.dumps(settings))
    out = private / "tuned"
    out.mkdir()
    for name in ("README.md", "LICENSE", "notes.json"):
        (out / name).write_text("private")
    more = {"method": "lora", "lora_r": 2, "eval_generate": True, "max_new_tokens": 2, "learning_rate": 1e-5}
    more |= {"push_to_hub": True, "overwrite_output_dir": True, "max_steps": 1, "ema_decay": 0.5}
    run("train_lisa", config=private / "job.json", model_name_or_path=base, **more, output_dir=out)

    files = hub.files("me/tuned")
    assert files.keys() == {path.name for path in base.iterdir()} | {"chat_template.jinja", "training.png"}
    for content in files.values():
        assert not any(text.encode() in content for text in ("private", str(tmp_path), f"{socket.gethostname()}."))
    assert hub.private["me/tuned"] and files["LICENSE"] == b"Terms" and (out / "LICENSE").read_text() == "private"
    options = {"pretrained_model_name_or_path": "me/tuned", "cache_dir": tmp_path / "cache"}
    assert hf.AutoTokenizer.from_pretrained(**options).chat_template == CHATML
    assert hf.AutoModelForCausalLM.from_pretrained(**options).generation_config.eos_token_id == [1, 3]
    card = files["README.md"].decode()
    assert yaml.safe_load(card.split("---")[1]).items() >= {"license": "other", "license_name": "own"}.items()
    shown = yaml.safe_load(re.search("```yaml\n(.*?)```", card, re.DOTALL)[1])
    assert (shown["add_tokens"], shown["learning_rate"]) == (["```\n<h1>"], 1e-5) and card.count("```") == 4


@pytest.mark.parametrize("more", [{}, {"overwrite_output_dir": True}], ids=str)
def test_after_a_failed_upload_the_same_command_only_uploads(hub, job, refusal, capsys, more):
    hub.failing["/commit/"] = 500
    assert "The model is safe" in refusal("train_lisa", code=1, **job, **more)
    weights = job["output_dir"] / "model.safetensors"
    written, hub.failing = weights.stat().st_mtime_ns, {}
    run("train_lisa", **job, **more)
    assert hub.files("me/tuned")["model.safetensors"] == weights.read_bytes()
    assert weights.stat().st_mtime_ns == written and "step 1/1" not in capsys.readouterr().out


def test_a_finished_run_replaces_an_earlier_model_and_no_other_file(hub, job, refusal):
    run("train_lisa", **job | {"push_to_hub": None})
    hub.publish("org/old", dict.fromkeys(["model-00001-of-00002.safetensors", "chat_template.json", "paper.pdf"], b""))
    assert "org/old is public" in refusal("train_lisa", **job, hub_model_id="org/old")
    job |= {"hub_model_id": "org/old", "hub_private_repo": False}
    assert "already holds" in refusal("train_lisa", **job, seed=1)
    run("train_lisa", **job)
    assert {"paper.pdf", "model.safetensors"} <= hub.files("org/old").keys()
    assert not {"model-00001-of-00002.safetensors", "chat_template.json"} & hub.files("org/old").keys()


def test_what_would_stop_the_upload_is_found_before_training(hub, job, refusal, monkeypatch):
    hub.publish("me/base", {}, private=True)
    own_base = {"model_name_or_path": "me/base", "hub_model_id": "base"}
    assert "would replace --model_name_or_path" in refusal("train_lisa", **job | own_base)
    hub.failing["auth-check"] = 403
    assert "cannot write to me/base" in refusal("train_lisa", **job, hub_model_id="base")
    monkeypatch.setenv("HF_TOKEN", "hf_unknown")
    assert "hf auth login" in refusal("train_lisa", **job)
    assert "without --push_to_hub" in refusal("train_lisa", **job | {"push_to_hub": None}, hub_model_id="base")
    assert not job["output_dir"].exists()
