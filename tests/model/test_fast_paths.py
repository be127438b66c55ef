"""The short cuts are in effect during a real step, hold at lengths past the probe's, and step aside where not."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from runs import ROOT, TRAIN_ROWS, assert_same_weights, run
from tiny_models import EXPERTS, SIZES, padded_batch, tiny_model

from common.args import TrainingArguments
from common.data import Batch
from common.freezing import find_blocks
from common.model import TargetLoss, attention, lean_ops, tune_blocks

SMALL = SIZES | {"num_hidden_layers": 2, "head_dim": 8}
LLAMA4 = SMALL | {"num_local_experts": 2, "intermediate_size_mlp": 32, "no_rope_layers": [1, 0]}
SLIDING = {"sliding_window": 13, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture
def build():
    def build(model, **flags):
        args = TrainingArguments(model_name_or_path="tiny", dry_run=True, dry_run_device="cpu", max_length=64, **flags)
        tune_blocks(model, find_blocks(model), args)
        return TargetLoss(model, args, Accelerator(cpu=True))

    yield build
    AcceleratorState._reset_state(True)


@pytest.mark.parametrize(
    ("config", "rows", "checkpointing"),
    [
        (lambda: hf.Llama4TextConfig(**LLAMA4, floor_scale=40), "counts positions", False),
        (lambda: hf.Llama4TextConfig(**LLAMA4, attn_temperature_tuning=False), "joined,", False),
        (lambda: hf.Llama4TextConfig(**LLAMA4, attention_chunk_size=13), "limits attention", False),
        (lambda: hf.GptOssConfig(**SMALL, **EXPERTS, **SLIDING), "joined,", True),  # eager, with sinks
        (lambda: hf.MistralConfig(**SMALL, sliding_window=13), "joined,", False),
        (lambda: hf.Gemma3TextConfig(**SMALL, **SLIDING), "joined,", True),
        (lambda: hf.MixtralConfig(**SMALL, num_local_experts=2, num_experts_per_tok=1), "joined,", False),
    ],
    ids=["temperature", "no temperature", "chunks", "gpt-oss", "mistral", "gemma3", "one expert a token"],
)
def test_what_begins_past_the_probes_length_is_as_in_the_stock_model(config, rows, checkpointing, build, monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 5)
    stock = hf.AutoModelForCausalLM.from_config(config())
    model, batch = copy.deepcopy(stock), Batch(padded_batch(TRAIN_ROWS[:5]), list(range(5)))
    target_loss = build(model, gradient_checkpointing=checkpointing)
    assert rows in target_loss.report[1]
    (target_loss(batch) / batch.targets).backward()
    stock(**batch.inputs, use_cache=False).loss.backward()
    gradients = [[weight.grad for weight in each.parameters()] for each in (model, stock)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_model_works_as_ever_before_within_and_after_a_backward_pass(implementation, build):
    stock = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**SMALL), attn_implementation=implementation)
    model, batch = copy.deepcopy(stock), Batch(padded_batch(TRAIN_ROWS[:3]), [0, 1, 2])
    target_loss = build(model, gradient_checkpointing=True)
    joined = target_loss(batch) / batch.targets
    (joined + model(**batch.inputs, use_cache=False).loss).backward()
    (2 * stock(**batch.inputs).loss).backward()
    torch.testing.assert_close(*[[weight.grad for weight in each.parameters()] for each in (model, stock)])
    prompt = batch.inputs["input_ids"][:1, :4]
    assert target_loss.joins_rows and torch.equal(*[m.eval().generate(prompt, max_length=9) for m in (model, stock)])
    assert hf.AttentionInterface()["sdpa"].__module__.startswith("transformers")


def test_stock_forward_gives_the_models_own_gradients_to_the_bit(build):
    stock, model, batch = tiny_model("llama"), tiny_model("llama"), Batch(padded_batch(TRAIN_ROWS[:3]), [0, 1, 2])
    (build(model, stock_forward=True)(batch) / batch.targets).backward()
    stock(**batch.inputs).loss.backward()
    assert all(
        torch.equal(own.grad, other.grad) for own, other in zip(model.parameters(), stock.parameters(), strict=True)
    )
    assert model.config._attn_implementation == "sdpa"


def test_stock_forward_trains_offloaded_weights_as_the_short_cuts_do(flags, tmp_path):
    flags = flags | {"optim": "spectral", "train_embeddings": True, "frozen_device": "disk", "max_steps": 2}
    stock = run("train_random_linear", **flags, stock_forward=True, output_dir=tmp_path / "stock")
    assert_same_weights(stock, run("train_random_linear", **flags, output_dir=tmp_path / "lean"), tolerance=2e-5)


def test_a_sliding_window_keeps_no_more_for_backward_than_full_attention(build):
    def kept_bytes(window):
        target_loss = build(hf.AutoModelForCausalLM.from_config(hf.MistralConfig(**SMALL, sliding_window=window)))
        tokens, kept = torch.randint(288, (1, 2000)), {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = target_loss(Batch({"input_ids": tokens, "attention_mask": tokens >= 0, "labels": tokens}, [0]))
        loss.backward()
        return sum(storage.nbytes() for storage in kept.values())

    assert kept_bytes(64) <= kept_bytes(None)


@pytest.mark.parametrize("fused", [False, True])
def test_the_norms_that_the_summary_names_run_in_a_real_step(fused, flags, tmp_path, monkeypatch, capsys):
    flags, ran = flags | {"max_steps": 2, "eval_steps": 1, "method": "full", "verbose": True}, []
    expected = run("train_lisa", **flags, stock_forward=True, output_dir=tmp_path / "stock")
    assert "Blocks: the model's own code" in capsys.readouterr().out

    def watch(module, inputs, output):
        if "RMSNorm" in type(module).__name__ and module.training:
            ran.append(type(output.grad_fn).__name__ == "_RmsNormBackward")

    monkeypatch.setattr(lean_ops, "_FUSED_NORM_DEVICES", ("cpu",) if fused else ())
    monkeypatch.setattr("transformers.modeling_utils.kernelize", None, raising=False)  # it would download
    with torch.nn.modules.module.register_module_forward_hook(watch):
        out = run("train_lisa", **flags, output_dir=tmp_path / "lean")
    assert ("8 RMS norms in torch's fused kernel" if fused else "8 lean RMS norms") in capsys.readouterr().out
    assert ran == ([not fused] * 8 + [False]) * 2  # the final norm is in no block
    assert_same_weights(expected, out, tolerance=1e-4)


def test_a_module_with_an_optional_setting_keeps_its_own_code():
    mlp = tiny_model("llama").model.layers[0].mlp

    class ScaledMLP(type(mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) * getattr(self, "scale", 1)

    mlp.__class__ = ScaledMLP
    lean_ops.use_lean_ops(mlp)
    assert "forward" not in vars(mlp)


def test_importing_bitsandbytes_asks_the_hub_for_nothing():
    code = "import sys; from common.base.kernels import bitsandbytes; bitsandbytes(); print('kernels' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "False\n" and "kernels-community" not in done.stderr
