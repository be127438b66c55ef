"""Mixtures of experts: adapters on fused experts, and routers whose weights need fp32."""

import peft
import pytest
import torch
import transformers as hf
from runs import EVAL_ROWS, assert_same_weights, run, run_ranks, saved_weights, summary
from tiny_models import EXPERTS, SIZES, padded_batch
from tiny_tokenizers import tiny_tokenizer

from common import consolidate

TEXT = SIZES | {"num_hidden_layers": 2, "head_dim": 8}
CONFIGS = {
    "mixtral": lambda: hf.MixtralConfig(**TEXT, **EXPERTS),
    "gpt_oss": lambda: hf.GptOssConfig(**TEXT, **EXPERTS),  # its experts are transposed, and have biases
    "ernie": lambda: hf.Ernie4_5_MoeConfig(**TEXT, moe_intermediate_size=16, moe_k=2, moe_num_experts=4),
}


@pytest.fixture
def job(flags, tmp_path):
    def job(name):
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).save_pretrained(tmp_path / name)
        tiny_tokenizer().save_pretrained(tmp_path / name)
        more = {"model_name_or_path": tmp_path / name, "max_steps": 3, "output_dir": tmp_path / "out"}
        return flags | more | {"method": "lora", "lora_r": 4, "lora_alpha": 6, "adam_epsilon": 1e-4}

    return job


@pytest.mark.parametrize(
    ("name", "more"), [("mixtral", {"frozen_dtype": "nf4"}), ("gpt_oss", {"frozen_device": "cpu"})]
)
def test_experts_get_adapters_that_peft_reads_alike(job, name, more):
    flags = job(name) | more | {"learning_rate": 1e-2}
    base, out = flags["model_name_or_path"], run("train_lisa", **flags)
    before, merged = (hf.AutoModelForCausalLM.from_pretrained(folder) for folder in (base, out))
    for key in ("gate_up_proj", "down_proj"):
        key = f"model.layers.0.mlp.experts.{key}"
        assert torch.linalg.matrix_rank((merged.get_parameter(key) - before.get_parameter(key))[0], atol=1e-6) == 2
    batch, adapted = padded_batch(EVAL_ROWS), peft.PeftModel.from_pretrained(before, out / "adapter")
    torch.testing.assert_close(adapted(**batch).logits, merged(**batch).logits, atol=1e-5, rtol=0)
    assert merged(**batch).loss.item() == pytest.approx(summary(out)["eval_loss"], abs=1e-5)


def test_sharded_adapters_of_experts_train_and_merge_alike(job, tmp_path):
    flags = job("ernie")
    halves = {"per_device_train_batch_size": 2, "output_dir": tmp_path / "two"}
    one, two = run("train_lisa", **flags), run_ranks("train_lisa", **flags | halves, fsdp=True)
    consolidate.main([str(two / "checkpoint-3")])
    assert_same_weights(one, two, 2e-5)
    assert_same_weights(two, two / "checkpoint-3")


@pytest.mark.parametrize("more", [{"mixed_precision": "bf16"}, {"export_dtype": "bf16"}], ids=str)
def test_a_frozen_router_keeps_its_fp32_bits(job, more):
    flags = job("ernie") | more | {"max_steps": 1}
    base = hf.AutoModelForCausalLM.from_pretrained(flags["model_name_or_path"])
    base.model.layers[1].mlp.gate.moe_statics.e_score_correction_bias.data.uniform_(7, 7.1)
    base.model.layers[1].mlp.gate.weight.data.normal_(std=0.1)  # transformers 5.17 starts it at 0, which bf16 holds
    base.save_pretrained(flags["model_name_or_path"])
    before, after = saved_weights(flags["model_name_or_path"]), saved_weights(run("train_lisa", **flags))
    exact = [key for key in before if after[key].dtype == torch.float32 and after[key].equal(before[key])]
    assert exact == [key for key in before if key.endswith(("mlp.gate.weight", "correction_bias"))]
    assert len(exact) == 2 and '"bfloat16"' in (flags["output_dir"] / "config.json").read_text()
