"""--optim adafactor with the recommended recipe's rotation, against transformers' optimizer on the stock model."""

import json

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from runs import ROOT, TRAIN_ROWS, assert_same_run, metrics, run, run_ranks, saved_weights, summary
from tiny_models import SIZES, padded_batch, tiny_model
from tiny_tokenizers import tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.args import RotationArguments
from common.data import Batch
from common.freezing import Weights, reduce_gradients
from common.model import TargetLoss
from common.optim import RotatingOptimizer, Spectral, adafactor, decay_groups, optimizer_from_flags
from common.run.optimizer_checks import _state_bytes_for

SCRIPT = "train_random_linear"
RECIPE = {"config": ROOT / "configs/recommended.yaml", "optim": "adafactor"}
RECIPE |= {"replay_weight": 0, "compare_with_base": False}  # test_replay.py has their references


def stock_adafactor(parameters, **options):
    return hf.optimization.Adafactor(parameters, scale_parameter=False, relative_step=False, **options)


def optimizer_for(values, optim, lr, weight_decay=0.0):
    weight = values.clone()
    return weight, {"adafactor": adafactor.Adafactor, "spectral": Spectral}[optim]([weight], lr, weight_decay)


def step_in_place(values, gradient, optim, lr):
    """One step as a script takes it. Returns the weight, and the sizes of the tensors that the update made."""
    model = torch.nn.ParameterDict({"weight": values.clone()})
    precision = "bf16" if values.dtype == torch.bfloat16 else "no"
    args = RotationArguments(
        model_name_or_path="tiny", dry_run=True, optim=optim, mixed_precision=precision, learning_rate=lr
    )
    accelerator = Accelerator(cpu=True)
    weights = Weights(model, args, accelerator, [])
    optimizer = RotatingOptimizer(optimizer_from_flags(decay_groups(model, "all", ["weight"], 1, 0), args))
    weights.activate(["weight"])
    optimizer.follow(weights)
    model["weight"].backward(gradient.to(values.dtype))
    reduce_gradients(weights, accelerator, torch.zeros(()))
    AcceleratorState._reset_state(True)
    with NewTensors() as made:
        optimizer.step()
    return weights.masters["weight"], made.sizes


def use_pieces_of(size, monkeypatch):
    monkeypatch.setattr(adafactor, "PIECE", size)
    monkeypatch.setattr("common.optim.placement.PIECE", size)


@pytest.mark.parametrize("shape", [(), (7,), (40, 9), (3, 20, 9), (4, 3, 2, 2), "sparse"], ids=str)
def test_it_equals_transformers_own_in_pieces_of_any_size(shape, monkeypatch):
    use_pieces_of(50, monkeypatch)
    torch.manual_seed(0)
    theirs = torch.randn((40, 9) if shape == "sparse" else shape)
    ours, own_optimizer = optimizer_for(theirs, "adafactor", lr=0.01, weight_decay=0.1)
    optimizers = own_optimizer, stock_adafactor([theirs], lr=0.01, weight_decay=0.1)
    for step in range(6):
        theirs.grad = torch.randn_like(ours) * 3 ** (step % 3)  # a jump makes the clipping bite
        if shape == "sparse":
            theirs.grad[torch.rand(40) < 0.7] = 0
        ours.grad = theirs.grad.to_sparse(1) if shape == "sparse" else theirs.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    moments = [value for key, value in own_optimizer.state[ours].items() if key != "step"]
    planned = _state_bytes_for(adafactor.Adafactor([ours], lr=0), ours.shape, is_embedding=False)
    assert planned == sum(moment.nbytes for moment in moments if moment.ndim)


class NewTensors(TorchDispatchMode):
    """The elements of each tensor that an operation allocates."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or op._schema.is_mutable):
            self.sizes += [t.numel() for t in tree_leaves(result) if torch.is_tensor(t) and not t.is_sparse]
        return result


@pytest.mark.parametrize("shape", [(300, 200), (3, 200, 100)])
def test_temporaries_are_bounded(shape, monkeypatch):
    use_pieces_of(1000, monkeypatch)
    weight, sizes = step_in_place(torch.ones(shape, dtype=torch.bfloat16), torch.randn(shape), "adafactor", lr=0.1)
    assert max(sizes) <= 1000 and weight.float().std().item() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("tied", [False, True])
def test_the_recipe_equals_a_plain_loop_on_the_stock_model(flags, tmp_path, tied):
    torch.manual_seed(0)
    stock = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=tied))
    stock.save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    settings = {"per_device_train_batch_size": 7, "gradient_accumulation_steps": 3, "embedding_lr_scale": 2}
    settings |= {"model_name_or_path": tmp_path / "base", "max_steps": 10, "weight_decay": 0.1, "warmup_steps": 0}
    out = run(SCRIPT, **flags | RECIPE | settings, output_dir=tmp_path / "out")

    named = dict(stock.named_parameters())
    optimizer = stock_adafactor([{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in named.values()], lr=1.0)
    linear = sum(p.numel() for name, p in named.items() if "_proj" in name)
    for line in metrics(out):
        assert sum(named[f"{layer}.weight"].numel() for layer in line["active"]) <= 0.15 * linear
        for (name, parameter), group in zip(named.items(), optimizer.param_groups, strict=True):
            parameter.requires_grad_("_proj" not in name or name.removesuffix(".weight") in line["active"])
            group["lr"] = line["learning_rate"] * (1 if "_proj" in name else 2)
        stock(**padded_batch(TRAIN_ROWS)).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(named.values(), 1).item() == pytest.approx(line["grad_norm"], rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    trained, base = saved_weights(out), saved_weights(tmp_path / "base")
    torch.testing.assert_close(trained, {name: named[name] for name in trained}, rtol=0, atol=2e-5)
    assert summary(out)["coverage"] == 1 and not any(trained[name].equal(base[name]) for name in base)


@pytest.mark.parametrize(
    "storage", [{"frozen_dtype": "bf16"}, {"frozen_dtype": "nf4"}, {"bf16": True}, {"fp16": True}], ids=str
)
def test_it_learns_and_resumes_exactly_in_any_storage(flags, tmp_path, storage):
    flags = flags | RECIPE | {"save_steps": 5, "gradient_accumulation_steps": 2, "ema_decay": 0.5}
    exact = summary(run(SCRIPT, **flags, output_dir=tmp_path / "fp32"))
    whole = run(SCRIPT, **flags | storage, output_dir=tmp_path / "whole")
    resume = {"resume_from_checkpoint": whole / "checkpoint-5", "output_dir": tmp_path / "resumed"}
    assert_same_run(whole, run(SCRIPT, **flags | storage | resume))
    gain = exact["eval_loss_before"] - exact["eval_loss"]
    assert summary(whole)["eval_loss"] == pytest.approx(exact["eval_loss"], abs=0.15 * gain)


@pytest.mark.parametrize(("name", "fsdp"), [("llama", False), ("mixture", True), ("llava", False), ("clip", True)])
def test_two_ranks_equal_one_and_hand_back_their_state(flags, vision_flags, model_folder, tmp_path, name, fsdp):
    script, text = SCRIPT, flags | RECIPE | {"max_instant_params": "40%linear"}
    if name in ("llava", "clip"):
        script, flags = "train_vlm_layerdecay", vision_flags(name) | {"optim": "adafactor"}
    else:
        flags = text | {"model_name_or_path": model_folder(name)}
    flags |= {"save_steps": 3, "save_total_limit": 0}
    one = run(script, **flags, output_dir=tmp_path / "one")
    two = run_ranks(script, **flags | {"per_device_train_batch_size": 2}, fsdp=fsdp, output_dir=tmp_path / "two")
    back = run(script, **flags, resume_from_checkpoint=two / "checkpoint-3", output_dir=tmp_path / "back")
    for other in (two, back):
        for key, weight in saved_weights(other).items():
            if not key.endswith("k_proj.bias"):  # its gradient is rounding noise, which Adafactor scales up
                torch.testing.assert_close(weight, saved_weights(one)[key], rtol=0, atol=5e-5, msg=key)


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_and_head_take_one_fp32_gradient_and_nothing_else(tied, precision, monkeypatch):
    monkeypatch.setattr("common.model.head.PIECE", 1000)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"vocab_size": 5000}, tie_word_embeddings=tied))
    args = RotationArguments(model_name_or_path="tiny", dry_run=True, optim="adafactor", mixed_precision=precision)
    accelerator = Accelerator(cpu=True, mixed_precision=precision)
    weights = Weights(model, args, accelerator, [])
    loss, ids = TargetLoss(model, args, accelerator), torch.tensor([[5, 6, 7, 5]])
    batch = Batch({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}, [0])
    with NewTensors() as made:
        weights.activate(name for name in weights.parameters if "layers" not in name)
        for _ in range(3):
            loss(batch).backward()
        reduce_gradients(weights, accelerator, torch.zeros(()))
    AcceleratorState._reset_state(True)
    assert [size for size in made.sizes if size >= 5000 * 32] == [5000 * 32]
    if not tied:
        assert weights.masters["model.embed_tokens.weight"].grad.values().shape == (3, 32)


def test_the_plan_has_adafactors_own_state(flags, tmp_path):
    flags = flags | RECIPE | {"max_steps": 12}
    planned = run(SCRIPT, **flags, dry_run=True, dry_run_device="cpu", output_dir=tmp_path)
    plan = json.loads((planned / "plan.json").read_text())
    sides = sum(sum(parameter.shape) for parameter in tiny_model("llama").parameters())
    assert plan["activations_from"] == "fake tensors" and "masters" not in plan["parts"]
    assert plan["parts"]["optimizer_state"] == 4 * sides
    assert metrics(run(SCRIPT, **flags, output_dir=tmp_path))[-1]["optimizer_state_bytes"] == 4 * sides
