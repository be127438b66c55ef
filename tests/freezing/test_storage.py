"""Small storage loses nothing that was learned, and is as small as promised."""

import gc

import psutil
import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from runs import TRAIN_ROWS, assert_same_weights, metrics, run, run_ranks, saved_weights, summary
from safetensors.torch import load_file
from tiny_models import SIZES, padded_batch, tiny_model
from tiny_tokenizers import tiny_tokenizer

from common.args import RotationArguments
from common.freezing import Weights, find_blocks, find_linear_layers
from common.freezing.storage import lazy_weight, round_into

UNSCORED = {"eval_dataset": None, "eval_dataset_size": 0, "log_layer_norms": False}  # where only the weights matter


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.0001, -0.99999, 0.0312345, 3e-6, -777.7])
def test_rounding_is_unbiased_and_goes_to_a_neighbour(dtype, value):
    exact = torch.full((100_000,), value)
    rounded = round_into(torch.empty_like(exact, dtype=dtype), exact, "seed")
    low, high = rounded.unique()
    assert low.item() < value < high.item() and torch.nextafter(low, high) == high
    assert rounded.double().mean().item() == pytest.approx(value, abs=0.005 * (high.item() - low.item()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_leaves_representable_values_alone(dtype):
    values = torch.cat([torch.randn(100_000), torch.tensor([0, 1, -2, 1e-7, 60_000])]).to(dtype)
    assert round_into(torch.empty_like(values), values.float(), "seed").equal(values)


def save(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gain(flags, tmp_path_factory):
    """The stock model's loss, less that of the export of 50 one-step turns at a rate of 1e-5."""
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"num_hidden_layers": 2}))
    base = save(model.bfloat16().float(), tmp_path_factory.mktemp("base"))
    settings = {"model_name_or_path": base, "learning_rate": 1e-5, "lr_scheduler_type": "constant", "max_steps": 50}
    settings |= {
        "reshuffle_steps": 1,
        "max_instant_params": "45%linear",
        "save_steps": 0,
        "logging_steps": 50,
        **UNSCORED,
    }

    def loss(folder):
        model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model(**padded_batch(TRAIN_ROWS)).loss.item()

    before = loss(base)

    def gain(**more):
        out = run("train_random_linear", **flags | settings | more, output_dir=tmp_path_factory.mktemp("out"))
        return before - loss(out)

    gain.fp32 = gain()
    return gain


@pytest.mark.parametrize(
    "storage",
    [*({"frozen_dtype": kind} for kind in ("bf16", "fp16", "int8", "nf4")), {"bf16": True}, {"fp16": True}],
    ids=str,
)
def test_small_updates_survive_every_storage(gain, storage):
    kept = gain(**storage) / gain.fp32
    print(f"{storage} keeps {kept:.1%} of {gain.fp32:.4f}")
    assert gain.fp32 > 0.01 and kept >= 0.9


def test_rounding_to_nearest_would_lose_most_of_them(gain, monkeypatch):
    monkeypatch.setattr("common.freezing.weights.round_into", lambda target, source, *_: target.copy_(source))
    assert gain(frozen_dtype="bf16") < 0.5 * gain.fp32


@pytest.mark.parametrize(
    ("kind", "limit", "error"), [("bf16", 2.0, 0.01), ("fp16", 2.0, 0.002), ("int8", 1.1, 0.03), ("nf4", 0.6, 0.4)]
)
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixture"])
def test_frozen_weights_stay_small_through_forward_and_backward(name, kind, limit, error):
    stock, model = tiny_model(name), tiny_model(name)
    layers = find_linear_layers(model, find_blocks(model))
    args = RotationArguments(model_name_or_path="tiny", dry_run=True, dry_run_device="cpu", frozen_dtype=kind)
    weights = Weights(model, args, Accelerator(cpu=True), [], layers)
    AcceleratorState._reset_state(True)
    homes, codes = weights.stored_weights.values(), weights.codes.values()
    assert len(homes) == len(layers)
    per_parameter = sum(part.nbytes for part in codes or homes) / sum(home.numel() for home in homes)
    print(f"{kind}: {per_parameter:.3f} bytes a parameter")
    assert per_parameter <= limit

    embedding = next(iter(weights.parameters))
    weights.activate([embedding])
    saved, inputs = [], padded_batch(TRAIN_ROWS[:3])
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        loss = model(**inputs).loss
    assert sum(type(tensor).__name__ == "LazyWeight" for tensor in saved) == len(layers)
    loss.backward()
    stock(**inputs).loss.backward()
    expected = stock.get_parameter(embedding).grad
    if name != "mixture":  # there, a small change can send a token to another expert
        assert (weights.gradients[embedding].dense - expected).norm() < error * expected.norm()


@pytest.mark.parametrize("file_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("file_name", ["model.safetensors", "pytorch_model.bin"])
def test_a_loaded_weight_is_copied_once_and_lets_go_of_its_file(tmp_path, file_name, file_dtype):
    save(tiny_model("llama").to(file_dtype), tmp_path)
    if file_name.endswith(".bin"):
        torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / file_name)
        (tmp_path / "model.safetensors").unlink()
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    loaded = [parameter.data_ptr() for parameter in model.parameters()]
    Weights(
        model,
        RotationArguments(model_name_or_path="tiny", dry_run=True, dry_run_device="cpu"),
        Accelerator(cpu=True),
        [],
    )
    AcceleratorState._reset_state(True)
    assert str(tmp_path / file_name) not in [mapping.path for mapping in psutil.Process().memory_maps()]
    if file_dtype != torch.float32:  # the conversion was the copy
        assert [parameter.data_ptr() for parameter in model.parameters()] == loaded


def test_untied_weights_that_were_loaded_into_one_tensor_are_separated():
    model = tiny_model("llama")
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    head.data = embeddings.data
    Weights(
        model,
        RotationArguments(model_name_or_path="tiny", dry_run=True, dry_run_device="cpu"),
        Accelerator(cpu=True),
        [],
    )
    AcceleratorState._reset_state(True)
    assert head.equal(embeddings) and head.data_ptr() != embeddings.data_ptr()


@pytest.mark.parametrize("storage", [{"frozen_dtype": "fp16"}, {"fp16": True}], ids=str)
def test_weights_that_overflow_fp16_are_named(flags, tmp_path, refusal, storage):
    model = tiny_model("llama")
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = 1e5
    flags = flags | storage | {"model_name_or_path": save(model, tmp_path / "base"), "output_dir": tmp_path / "out"}
    assert "model.layers.1.mlp.up_proj.weight overflows fp16" in refusal("train_lisa", **flags)


@pytest.fixture(scope="module")
def full(flags, tmp_path_factory):
    return run("train_lisa", **flags, lisa_step_interval=2, save_steps=0, output_dir=tmp_path_factory.mktemp("full"))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_updates_fp32_masters_of_16_bit_weights(flags, full, tmp_path, precision):
    flags = flags | {"lisa_step_interval": 2}
    out = run(
        "train_lisa", **flags, mixed_precision=precision, gradient_checkpointing=True, output_dir=tmp_path / "half"
    )
    state = load_file(out / "checkpoint-8/training_state/rank-00000.safetensors")
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    assert {tensor.dtype for tensor in saved_weights(out).values()} == {
        {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    }
    assert summary(out)["eval_loss"] == pytest.approx(summary(full)["eval_loss"], abs=0.02)
    assert metrics(out)[0]["grad_norm"] == pytest.approx(metrics(full)[0]["grad_norm"], rel=0.03)


def test_8_bit_adam_keeps_32_bit_state_for_embeddings_alone(flags, model_folder, tmp_path):
    flags = flags | {
        "model_name_or_path": model_folder("wide"),
        "adam8bit": True,
        "lisa_step_interval": 1,
        "output_dir": tmp_path,
        **UNSCORED,
    }
    run("train_lisa", **flags | {"max_steps": 3})
    run("train_lisa", **flags, resume_from_checkpoint="auto")
    state = load_file(tmp_path / "checkpoint-8/training_state/rank-00000.safetensors")
    moments = {key: tensor for key, tensor in state.items() if key.endswith("state1")}
    for key, tensor in moments.items():
        assert tensor.dtype == (torch.float32 if "embed" in key or tensor.numel() < 4096 else torch.uint8), key
    assert {tensor.dtype for tensor in moments.values()} == {torch.float32, torch.uint8}


@pytest.mark.parametrize("storage", ["fp32", "nf4"])
def test_live_tensors_do_not_grow_over_switches(flags, tmp_path, monkeypatch, storage):
    sizes, write_back = [], Weights.write_back

    def measure(weights, step):
        write_back(weights, step)
        if step in (2, 20):
            gc.collect()
            tensors = [
                obj for obj in gc.get_objects() if type(obj) in (torch.Tensor, torch.nn.Parameter) and not obj.is_meta
            ]
            dense = [tensor._values() if tensor.is_sparse else tensor for tensor in tensors]
            storages = [tensor.untyped_storage() for tensor in dense if tensor.is_floating_point()]
            sizes.append(sum({storage._cdata: storage.nbytes() for storage in storages}.values()))  # views count once

    monkeypatch.setattr(Weights, "write_back", measure)
    flags = flags | UNSCORED | {"max_steps": 20, "save_steps": 0}
    run("train_lisa", **flags, lisa_step_interval=1, frozen_dtype=storage, output_dir=tmp_path)
    assert sizes[0] == sizes[1]


def use_lazy_device():
    import torch._lazy.ts_backend

    from common.optim import RotatingOptimizer

    torch._lazy.ts_backend.init()
    follow = RotatingOptimizer.follow

    def check_devices(optimizer, weights, **more):
        torch._lazy.mark_step()
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        assert {tensor.device.type for tensor in [*weights.masters.values(), *moments]} == {"lazy"}
        assert {parameter.device.type for parameter in weights.model.parameters()} == {"cpu"}
        follow(optimizer, weights, **more)

    RotatingOptimizer.follow = check_devices


@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("train_lisa", {"lisa_step_interval": 2, "lisa_n_layers": 1, "optimizer_state": "offload"}),
        ("train_random_linear", {"reshuffle_steps": 2, "frozen_dtype": "int8", "ema_decay": 0.5}),
    ],
)
def test_a_secondary_device_gives_the_same_training(flags, tmp_path, script, more):
    flags = flags | more | UNSCORED | {"max_steps": 4, "adam_epsilon": 1e-5, "lr_scheduler_type": "constant"}
    second = flags | {"secondary_device": "lazy", "output_dir": tmp_path / "second", "resume_from_checkpoint": "auto"}
    for steps in (3, 4):
        run_ranks(script, ranks=1, prepare=use_lazy_device, **second | {"max_steps": steps})
    assert_same_weights(run(script, **flags, output_dir=tmp_path / "plain"), tmp_path / "second", tolerance=2e-5)


def test_a_large_weight_expands_exactly_and_aligned():
    source = torch.randn(2048, 2049).bfloat16()
    first, second = (lazy_weight(source, torch.float32, source.device).expand_fully() for _ in range(2))
    assert first.equal(source.float()) and first.data_ptr() % 64 == 0 and first.data_ptr() != second.data_ptr()
