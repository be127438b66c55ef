"""On any card, attention gives the stock result, and never goes to the kernel that keeps all scores."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import yaml
from emulator import on_emulator
from runs import run, summary
from transformers import AutoModelForCausalLM, MistralConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from common.model import attention
from common.model.attention import join_rows_of, joined_attention, use_fused_attention


def _errors_and_unfused_calls(dtype, head_size):
    import emulated_device

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": head_size}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    ids, errors = torch.randint(64, (2, 13)), []
    for window in (None, 4):  # with 4, the mask's strides are aligned, and a slice of it is not
        config = MistralConfig(vocab_size=64, sliding_window=window, **sizes, **heads)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        expected = model(ids).logits.flatten(0, 1)
        joined = join_rows_of({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, "sdpa")
        model.cuda()
        model.set_attn_implementation("sdpa")
        use_fused_attention(model)
        for scope, inputs in ((contextlib.nullcontext(), {"input_ids": ids}), (joined_attention(model.config), joined)):
            with scope, torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                output = model(**{key: v.cuda() if torch.is_tensor(v) else v for key, v in inputs.items()})
            errors.append(float((output.logits.flatten(0, 1).cpu() - expected).norm().detach() / expected.norm()))
    return errors, [shape for shape in emulated_device.unfused_attention if shape[2] != 12]  # but for the self-test


@pytest.mark.parametrize(
    ("card", "dtype", "head_size", "tolerance"),
    [
        ("RTX 3060", torch.bfloat16, 8, 0.03),
        ("RTX 3060", torch.float32, 6, 1e-5),
        ("Windows", torch.bfloat16, 8, 0.03),
        ("T4", torch.float16, 8, 0.005),
        ("T4", torch.float16, 12, 0.005),
        ("T4", torch.bfloat16, 8, 0.03),
    ],
    ids=str,
)
def test_padded_and_joined_rows_get_a_fused_kernel(card, dtype, head_size, tolerance):
    errors, unfused = on_emulator(_errors_and_unfused_calls, dtype, head_size, card=card)
    assert max(errors) < tolerance and not unfused


@pytest.mark.parametrize("card", ["Intel", "Apple"])
def test_padded_and_joined_rows_need_no_fused_kernel(card):
    assert max(on_emulator(_errors_and_unfused_calls, torch.bfloat16, 8, card=card)[0]) < 0.03


def _errors_and_kept_without_a_kernel():
    attention._SCORES_AT_ONCE, attention._FEWEST_QUERIES = 0, 16
    torch.manual_seed(0)
    query, key, value = states = [torch.randn(2, heads, 70, 6, device="cuda").requires_grad_() for heads in (4, 2, 2)]
    padding, bias = torch.rand(2, 1, 70, 70, device="cuda") < 0.8, torch.randn(1, 4, 70, 70, device="cuda")
    errors, kept = [], []
    for mask, options in ((None, {}), (None, {"is_causal": False}), (padding, {}), (None, {"position_bias": bias})):
        module = SimpleNamespace(num_key_value_groups=2)
        with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one.numel()) or one, lambda one: one):
            own = attention._fused_attention(module, query, key, value, mask, **options)[0]
        stock = sdpa_attention_forward(module, query, key, value, mask, **options)[0]
        results = ([output, *torch.autograd.grad(output.square().sum(), states)] for output in (own, stock))
        errors += [float((first - second).abs().max().detach()) for first, second in zip(*results, strict=True)]
    return errors, kept


def test_a_gpu_without_any_fused_kernel_keeps_no_scores():
    errors, kept = on_emulator(_errors_and_kept_without_a_kernel, card="AMD")
    assert max(errors) < 1e-4 and max(kept) == 2 * 4 * 70 * 8  # the padded heads


def _run_and_list_unfused_calls(script, flags):
    import emulated_device

    run(script, **flags)
    return [shape for shape in emulated_device.unfused_attention if shape[2] > 12]  # but for the self-test


@pytest.mark.parametrize(
    ("script", "card", "precision"),
    [("train_vlm_layerdecay", "T4", "fp16"), ("train_random_linear", "Windows", "bf16")],
)
def test_a_card_without_flash_attention_trains_as_the_cpu_does(flags, vision_flags, tmp_path, script, card, precision):
    flags = (vision_flags("llava") if "vlm" in script else flags) | {"max_steps": 2, "adam_epsilon": 1e-4}
    on_cpu = run(script, **flags, mixed_precision=precision, output_dir=tmp_path / "cpu")
    assert not on_emulator(_run_and_list_unfused_calls, script, flags | {"output_dir": tmp_path / "gpu"}, card=card)
    assert yaml.safe_load((tmp_path / "gpu/run_config.yaml").read_text())["mixed_precision"] == precision
    assert summary(tmp_path / "gpu")["eval_loss"] == pytest.approx(summary(on_cpu)["eval_loss"], abs=0.01)
