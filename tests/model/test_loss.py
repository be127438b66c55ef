"""The tuned path against each model's own forward pass."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from runs import TRAIN_ROWS
from tiny_models import padded_batch, tiny_model

from common.args import TrainingArguments
from common.data import Batch
from common.freezing import find_blocks
from common.model import TargetLoss, head, tune_blocks

BATCH = Batch(padded_batch(TRAIN_ROWS[:5]), list(range(5)))


@pytest.fixture
def build(monkeypatch):
    monkeypatch.setattr(head, "rows_per_chunk", lambda weight: 7)  # several chunks, and a short last one
    monkeypatch.setattr(head, "_PIECES", 3)

    def build(model, **flags):
        args = TrainingArguments(model_name_or_path="tiny", dry_run=True, dry_run_device="cpu", max_length=64, **flags)
        tune_blocks(model, find_blocks(model), args)
        return TargetLoss(model, args, Accelerator(cpu=True))

    yield build
    AcceleratorState._reset_state(True)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("name", "chunks", "joins"),
    [
        ("llama", True, True),
        ("gpt2", True, True),
        ("soft_capped", True, True),
        ("windowed", True, True),
        ("scaled", True, True),
        ("mixture", True, True),
        ("balanced_mixture", True, True),
        ("convolutional", True, False),
        ("alibi", True, False),
        ("own_logits", False, False),
    ],
)
def test_loss_and_gradients_are_the_models_own(build, name, chunks, joins, checkpointing):
    stock, model = tiny_model(name), tiny_model(name)
    for own, other in zip(stock.parameters(), model.parameters(), strict=True):
        other.data = own.data.add_(0.05 * torch.randn_like(own)).clone()  # or norms are all 1, and biases 0
    expected = stock(**BATCH.inputs, use_cache=False).loss
    expected.backward()
    target_loss = build(model, gradient_checkpointing=checkpointing)
    loss = target_loss(BATCH) / BATCH.targets
    loss.backward()
    assert ["falling back" not in line for line in target_loss.report[:2]] == [chunks, joins], target_loss.report
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model), gradients(stock), rtol=1e-4, atol=1e-5)


def test_the_loss_gets_each_target_once_and_a_piece_of_a_chunk_at_a_time(build):
    given = []

    def token_loss(logits, targets):
        given.append(targets)
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    build(tiny_model("llama"))(BATCH, token_loss)
    labels = BATCH.inputs["labels"][:, 1:]
    assert torch.cat(given).equal(labels[labels != -100])
    assert [len(targets) for targets in given[:3]] == [3, 3, 1]


def test_lean_ops_replace_only_what_they_equal(build):
    llama, gemma = tiny_model("llama"), tiny_model("soft_capped")
    for model in (llama, gemma):
        build(model)
    changed = [
        {name for name, part in m.model.layers[0].named_modules() if "forward" in vars(part)} for m in (llama, gemma)
    ]
    assert changed == [{"mlp", "input_layernorm", "post_attention_layernorm"}, set()]


def test_an_auxiliary_loss_that_is_weighed_otherwise_is_kept(build):
    stock, model = tiny_model("balanced_mixture"), tiny_model("balanced_mixture")
    stock.router_aux_loss_coef = model.router_aux_loss_coef = 2.0
    target_loss = build(model)
    assert "auxiliary" in target_loss.report[0]
    torch.testing.assert_close(target_loss(BATCH) / BATCH.targets, stock(**BATCH.inputs).loss)


def test_changing_a_row_leaves_its_neighbour_alone(build):
    target_loss, losses = build(tiny_model("llama")), []
    for first in TRAIN_ROWS[1:3]:
        inputs = padded_batch([first, TRAIN_ROWS[0]])
        inputs["labels"][0] = -100
        losses.append(target_loss(Batch(inputs, [0, 1])))
    torch.testing.assert_close(*losses)


def test_no_work_goes_into_padding(build):
    model, seen = tiny_model("llama"), []
    target_loss = build(model)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2].numel()))
    target_loss(BATCH)
    assert seen == [BATCH.tokens] and BATCH.inputs["input_ids"].numel() > BATCH.tokens


@pytest.mark.parametrize("checkpointing", [False, True])
def test_backward_stops_at_the_lowest_active_block(build, checkpointing):
    model, needs_gradient = tiny_model("llama").requires_grad_(False), []
    target_loss = build(model, gradient_checkpointing=checkpointing)
    model.model.layers[2].requires_grad_(True)
    for block in model.model.layers:
        block.register_forward_hook(lambda _, __, output: needs_gradient.append(output.requires_grad))
    loss = target_loss(BATCH)
    assert needs_gradient == [False, False, True, True]
    loss.backward()
    assert gradients(model).keys() == {name for name, _ in model.named_parameters() if ".2." in name}
