"""--mixed_precision auto tries the model in each 16-bit type before it takes one."""

import pytest
import torch
import yaml
from emulator import on_emulator
from runs import assert_same_run, assert_same_weights, run
from tiny_models import tiny_model
from tiny_tokenizers import tiny_tokenizer


@pytest.fixture(scope="module")
def job(flags):
    return flags | {"mixed_precision": "auto", "max_steps": 2, "save_steps": 1, "reshuffle_steps": 1}


def altered(folder, kind):
    model = tiny_model("llama")
    with torch.no_grad():
        if kind == "offset":  # as in pythia, all logits share a large part, and bf16 rounds their differences away
            model.lm_head.weight += 40 * torch.randn(32, generator=torch.Generator().manual_seed(0))
        if kind == "large":  # as in Gemma 3
            model.model.layers[1].mlp.up_proj.weight *= 1e3
            model.model.layers[1].mlp.down_proj.weight *= 1e3
    model.to(torch.bfloat16 if kind == "large" else torch.float16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def types(folder):
    flags = yaml.safe_load((folder / "run_config.yaml").read_text())
    return flags["mixed_precision"], flags["frozen_dtype"]


@pytest.mark.parametrize(
    ("card", "kind", "expected"),
    [
        ("RTX 3060", "plain", ("bf16", "bf16")),
        ("RTX 3060", "offset", ("fp16", "fp16")),
        ("T4", "large", ("no", "bf16")),
    ],
)
def test_on_an_emulated_gpu_it_is_the_run_with_those_flags(job, tmp_path, card, kind, expected):
    job = job | {"model_name_or_path": altered(tmp_path / "model", kind)}
    out = on_emulator(run, "train_random_linear", card=card, **job, output_dir=tmp_path / "auto")
    assert types(out) == expected
    if kind != "plain":
        job |= {"mixed_precision": expected[0], "frozen_dtype": expected[1], "output_dir": tmp_path / "given"}
        assert_same_weights(out, on_emulator(run, "train_random_linear", card=card, **job))


def test_a_cpu_with_bf16_falls_back_to_fp32_and_resumes_in_it(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert types(run("train_random_linear", **job, output_dir=tmp_path / "plain")) == ("bf16", "bf16")
    job = job | {"model_name_or_path": altered(tmp_path / "model", "offset")}
    out = run("train_random_linear", **job, output_dir=tmp_path / "out")
    assert types(out) == ("no", "fp16") and "Precision: fp32, since in bf16 rounding" in capsys.readouterr().out
    resume = {"resume_from_checkpoint": out / "checkpoint-1", "output_dir": tmp_path / "resumed"}
    assert_same_run(out, run("train_random_linear", **job | resume))
