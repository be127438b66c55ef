"""--max_chunk_tokens, and what a `token_loss` can see, against each model's own forward pass."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from late_device import LateStreams
from runs import TRAIN_ROWS, assert_same_weights, run
from tiny_models import CONFIGS, SIZES, padded_batch, tiny_model

from common.args import TrainingArguments, UsageError
from common.data import Batch
from common.freezing import find_blocks
from common.model import TargetLoss, head, tune_blocks

INDICES = [7, 3, 9, 0, 4]
BATCH = Batch(padded_batch(TRAIN_ROWS[:5]), INDICES)
CHUNKED = {"gradient_checkpointing": True, "offload_activations": True, "frozen_device": "disk", "max_chunk_tokens": 50}


@pytest.fixture
def build(monkeypatch, tmp_path):
    monkeypatch.setattr(head, "rows_per_chunk", lambda weight: 7)
    monkeypatch.setattr(head, "_PIECES", 3)

    def build(model, **flags):
        args = TrainingArguments(model_name_or_path="tiny", dataset="unused", output_dir=str(tmp_path), **flags)
        accelerator = Accelerator(cpu=True)
        tune_blocks(model, find_blocks(model), args)
        return TargetLoss(model, args, accelerator)

    yield build
    AcceleratorState._reset_state(True)


def assert_same_gradients(model, stock):
    own, expected = ({name: p.grad for name, p in one.named_parameters()} for one in (model, stock))
    torch.testing.assert_close(own, expected, rtol=1e-4, atol=1e-5)


def losses_by_position(stock):
    logits, labels = stock(**BATCH.inputs, use_cache=False).logits, BATCH.inputs["labels"]
    return F.pad(F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none"), (1, 0))


@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "soft_capped", "windowed", "scaled", "balanced_mixture", "convolutional"]
)
def test_chunks_give_the_models_own_loss_and_gradients(build, monkeypatch, name):
    LateStreams(monkeypatch)
    stock, model, widths = tiny_model(name), tiny_model(name), []
    expected = stock(**BATCH.inputs, use_cache=False).loss
    expected.backward()
    target_loss = build(model, **CHUNKED)
    linear = next(part for name, part in model.named_modules() if name.endswith(("1.mlp", "1.feed_forward")))
    linear.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[:2].numel()))
    loss = target_loss(BATCH) / BATCH.targets
    assert len(widths) > 2 and max(widths) <= 50
    loss.backward()
    torch.testing.assert_close(loss, expected)
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("name", ["llama", "gpt2", "Qwen3Moe", "GptOss", "convolutional"])
def test_a_long_row_goes_through_the_mlp_and_the_norms_in_stretches(build, name, monkeypatch):
    sizes = SIZES | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    if name not in CONFIGS:
        monkeypatch.setitem(CONFIGS, name, lambda: getattr(hf, f"{name}Config")(**sizes))
    stock, model, widths = tiny_model(name), tiny_model(name), []
    batch = Batch(padded_batch(TRAIN_ROWS[:1]), [0])
    expected = stock(**batch.inputs, use_cache=False).loss
    expected.backward()
    target_loss = build(model, **CHUNKED | {"max_chunk_tokens": 8})
    mlp = next(part for name, part in model.named_modules() if name.endswith(("1.mlp", "1.feed_forward")))
    next(mlp.children()).register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[:-1].numel()))
    loss = target_loss(batch) / batch.targets
    loss.backward()
    assert max(widths) == 8 < batch.tokens / 2
    torch.testing.assert_close(loss, expected)
    assert_same_gradients(model, stock)


def test_held_out_batches_that_share_an_upload_keep_to_the_size_of_a_chunk(build, monkeypatch):
    LateStreams(monkeypatch)
    model, widths = tiny_model("llama"), []
    target_loss = build(model, **CHUNKED)
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    with torch.no_grad():
        ((loss, targets),) = target_loss.evaluate([BATCH, BATCH])
    assert max(widths) <= 50 < BATCH.tokens
    assert loss / targets == pytest.approx(tiny_model("llama")(**BATCH.inputs).loss.item())


@pytest.mark.parametrize("name", ["alibi", "own_logits"])
def test_a_model_that_cannot_be_cut_is_refused(build, name):
    with pytest.raises(UsageError, match="Give --max_batch_tokens 50"):
        build(tiny_model(name), **CHUNKED)


def test_a_model_that_changes_its_hidden_states_in_place_is_refused(build):
    model = tiny_model("llama")
    model.model.layers[1].register_forward_hook(lambda _, __, output: output.add_(1e-9))
    with pytest.raises(UsageError, match="in place"):
        build(model, **CHUNKED)


WAYS = [("llama", {}), ("llama", CHUNKED), ("convolutional", CHUNKED), ("own_logits", {})]


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize(("name", "flags"), WAYS)
def test_weights_multiply_each_targets_loss(build, name, flags, reduction):
    stock, model = tiny_model(name), tiny_model(name)
    weights = torch.rand(BATCH.inputs["labels"].shape)
    expected = (losses_by_position(stock) * weights).sum() / BATCH.targets
    expected.backward()
    target_loss, batch = build(model, **flags), Batch(BATCH.inputs | {"weights": weights}, INDICES)
    loss = target_loss(batch, lambda logits, targets: F.cross_entropy(logits, targets, reduction=reduction))
    (loss / BATCH.targets).backward()
    torch.testing.assert_close(loss / BATCH.targets, expected)
    assert_same_gradients(model, stock)


@pytest.mark.parametrize(("name", "flags"), WAYS)
def test_a_loss_knows_each_targets_row_and_position_and_can_be_summed_by_row(build, name, flags):
    stock, model = tiny_model(name), tiny_model(name)
    table, factors = torch.rand(10, BATCH.inputs["labels"].shape[1]), torch.tensor([0.1, -0.2, 0, 0.05, 0.02])
    expected = (losses_by_position(stock) * table[INDICES]).sum(dim=1)
    (expected @ factors).backward()

    def token_loss(logits, targets, rows, positions):
        return F.cross_entropy(logits, targets, reduction="none") * table[rows, positions]

    losses = build(model, **flags).by_row(BATCH, token_loss)
    (losses @ factors).backward()
    torch.testing.assert_close(losses, expected)
    assert_same_gradients(model, stock)


def test_labels_do_not_cross_joined_rows_under_the_models_own_head(build):
    stock, model = tiny_model("balanced_mixture"), tiny_model("balanced_mixture")
    stock.router_aux_loss_coef = model.router_aux_loss_coef = 2.0
    plain_text = BATCH.inputs["input_ids"].masked_fill(BATCH.inputs["attention_mask"] == 0, -100)
    batch, target_loss = Batch(BATCH.inputs | {"labels": plain_text}, INDICES), build(model)
    assert "falling back" in target_loss.report[0] and target_loss.joins_rows
    torch.testing.assert_close(target_loss(batch) / batch.targets, stock(**batch.inputs).loss)


@pytest.mark.parametrize("more", [{"method": "lora", "lora_r": 2}, {"lisa_step_interval": 1, "optim": "spectral"}])
def test_a_run_in_chunks_equals_a_plain_one(flags, tmp_path, more):
    flags = (
        flags | more | {"max_steps": 2, "frozen_dtype": "fp32"} | ({"adam_epsilon": 1e-4} if "lora_r" in more else {})
    )
    plain = run("train_lisa", **flags, output_dir=tmp_path / "plain")
    assert_same_weights(plain, run("train_lisa", **flags | CHUNKED, output_dir=tmp_path / "chunks"), tolerance=1e-5)
