"""The lean rotation against each model's own."""

import copy
import sys

import pytest
import torch
import transformers as hf
from tiny_models import SIZES, tiny_model

from common.model import lean_ops

TOKENS = torch.randint(288, (2, 9), generator=torch.Generator().manual_seed(0))


def with_lean_rotary(stock):
    model = copy.deepcopy(stock)
    lean_ops.use_lean_ops(model)
    return model


@pytest.fixture
def rotations(monkeypatch):
    calls, cross_halves = [], lean_ops._cross_halves
    monkeypatch.setattr(lean_ops, "_cross_halves", lambda *a, sign: calls.append(sign) or cross_halves(*a, sign))
    return calls


@pytest.mark.parametrize(
    ("config", "lean"),
    [
        (hf.LlamaConfig(**SIZES), True),
        (hf.Qwen3Config(**SIZES, head_dim=16), True),
        (hf.Phi3Config(**SIZES, original_max_position_embeddings=128), True),
        (hf.Phi3Config(**SIZES, original_max_position_embeddings=128, partial_rotary_factor=0.5), False),
        (hf.CohereConfig(**SIZES), False),  # turns neighbours, not halves
        (hf.Olmo2Config(**SIZES), False),  # rounds the result to the queries' dtype
    ],
    ids=["llama", "qwen3", "phi3", "part of a head", "interleaved", "rounded"],
)
def test_logits_and_gradients_are_the_models_own(config, lean, rotations):
    stock = hf.AutoModelForCausalLM.from_config(config)
    model, results = with_lean_rotary(stock), []
    rotations.clear()
    for each in (model, stock):
        output = each(TOKENS, labels=TOKENS)
        results.append((output.logits, torch.autograd.grad(output.loss, list(each.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert rotations == ([-1] * 8 + [1] * 8 if lean else [])  # queries and keys of four blocks, and none for `stock`


def test_the_gradient_holds_for_tables_whose_halves_differ():
    states, cos, sin = torch.randn(3, 1, 2, 3, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: lean_ops._Rotation.apply(x, cos, sin), states.requires_grad_())


def test_generation_with_a_cache_is_the_models_own():
    stock = tiny_model("llama")
    generated = [
        model.generate(TOKENS, max_new_tokens=6, do_sample=False) for model in (stock, with_lean_rotary(stock))
    ]
    assert torch.equal(*generated)


def test_an_error_leaves_the_models_file_as_it_was():
    attention = with_lean_rotary(tiny_model("llama")).model.layers[0].self_attn
    file = sys.modules[type(attention).__module__]
    own = file.apply_rotary_pos_emb
    with pytest.raises(RuntimeError):
        attention(torch.zeros(1, 2, 5))
    assert file.apply_rotary_pos_emb is own


def test_a_forward_that_is_replaced_later_is_checked_again(monkeypatch):
    stock = tiny_model("llama")
    with_lean_rotary(stock)
    norm, attention = type(stock.model.norm), type(stock.model.layers[0].self_attn)
    own_norm, own_attention = norm.forward, attention.forward
    monkeypatch.setattr(norm, "forward", lambda self, hidden: own_norm(self, hidden) + 1)
    monkeypatch.setattr(attention, "forward", lambda self, **inputs: own_attention(self, **inputs))
    torch.testing.assert_close(with_lean_rotary(stock)(TOKENS).logits, stock(TOKENS).logits)
