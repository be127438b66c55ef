"""Models that bring their own code, or configs that transformers loads but would not save."""

import json
import shutil

import torch
from runs import assert_same_weights, run, run_ranks
from torch._dynamo.testing import CompileCounter
from transformers import AutoModelForCausalLM, GenerationConfig

from common import consolidate

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def with_changed_json(source, folder, name, changes):
    path = shutil.copytree(source, folder) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_a_sharded_run_saves_the_models_own_code(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    changes = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    model = with_changed_json(flags["model_name_or_path"], tmp_path / "model", "config.json", changes)
    (model / "own.py").write_text(OWN_CODE)
    flags = flags | {"model_name_or_path": model, "trust_remote_code": True, "max_steps": 2, "save_steps": 2}
    environment = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    out = run_ranks("train_lisa", environment=environment, **flags, fsdp=True, output_dir=tmp_path / "out")
    consolidate.main([str(out / "checkpoint-2"), "--trust_remote_code"])
    assert_same_weights(out, out / "checkpoint-2")
    for folder in (out, out / "checkpoint-2"):
        assert [path.name for path in folder.glob("*.py")] == ["own.py"]
        assert type(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)).__name__ == "OwnForCausalLM"


def test_sampling_options_without_sampling_do_not_stop_a_save(flags, tmp_path):
    changes = {"temperature": 0.6, "do_sample": False, "_from_model_config": False}
    model = with_changed_json(flags["model_name_or_path"], tmp_path / "model", "generation_config.json", changes)
    out = run("train_lisa", **flags | {"model_name_or_path": model, "max_steps": 1}, output_dir=tmp_path / "out")
    assert not GenerationConfig.from_pretrained(out).do_sample


def test_tokens_beyond_the_embeddings_are_refused(flags, tmp_path, refusal):
    model = with_changed_json(flags["model_name_or_path"], tmp_path / "model", "config.json", {"vocab_size": 10})
    text = refusal("train_lisa", **flags | {"model_name_or_path": model}, output_dir=tmp_path / "out")
    assert "10 embeddings" in text


def test_switches_compile_nothing_new(flags, tmp_path, monkeypatch):
    flags = flags | {"lisa_step_interval": 1, "lisa_n_layers": 1}
    compile_module, graphs = torch.nn.Module.compile, {}
    for steps in (2, 12):
        torch.compiler.reset()
        counter = CompileCounter()
        monkeypatch.setattr(
            torch.nn.Module, "compile", lambda module, c=counter, **how: compile_module(module, backend=c, **how)
        )
        run("train_lisa", **flags | {"max_steps": steps}, torch_compile=True, output_dir=tmp_path / str(steps))
        graphs[steps] = counter.frame_count
    assert graphs[12] == graphs[2] > 0
    eager = run("train_lisa", **flags | {"max_steps": 12}, output_dir=tmp_path / "eager")
    assert_same_weights(eager, tmp_path / "12", tolerance=1e-4)
