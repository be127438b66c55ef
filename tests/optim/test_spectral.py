"""--optim spectral, against a plain version that decomposes each whole matrix."""

import copy

import pytest
import torch
from runs import TRAIN_ROWS, metrics, run, run_ranks, saved_weights
from test_adafactor import optimizer_for, step_in_place, stock_adafactor, use_pieces_of
from tiny_models import padded_batch, tiny_model

from common.base import UsageError
from common.optim import Spectral, spectral

SCRIPT = "train_random_linear"
SPECTRAL = {"optim": "spectral", "max_instant_params": "40%linear", "reshuffle_steps": 1, "train_embeddings": True}
SPECTRAL |= {"optimizer_state": "keep", "max_steps": 4}


def flattened(update):
    left, values, right = torch.linalg.svd(update.double(), full_matrices=False)
    values = values / (1 + values**2 / (spectral.CEILING * values.square().mean(-1, keepdim=True))).sqrt()
    flat = left @ values.diag_embed() @ right
    return (flat / flat.square().mean((-2, -1), keepdim=True).sqrt()).float()


def ours(weight):
    return optimizer_for(weight, "spectral", lr=1.0)


def theirs(weight):
    return weight, stock_adafactor([weight], lr=1.0)


def updates(build, gradients):
    """The last step's, at a rate of 1."""
    weight, optimizer = build(torch.zeros_like(gradients[0]))
    for gradient in gradients:
        weight.zero_().grad = gradient.clone()
        optimizer.step()
    return -weight


@pytest.mark.parametrize("shape", [(40, 9), (9, 40), (3, 20, 9)], ids=str)
def test_it_is_adafactor_with_a_flattened_spectrum(shape):
    torch.manual_seed(0)
    gradients = [torch.randn(shape) + 2 * torch.randn(shape[-1]) for _ in range(3)]
    torch.testing.assert_close(updates(ours, gradients), flattened(updates(theirs, gradients)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", [(), (7,), (40, 1, 4), (4, 3, 9, 9)], ids=str)
def test_vectors_and_kernels_get_adafactors_own_update(shape):
    gradients = [torch.randn(shape) for _ in range(3)]
    torch.testing.assert_close(updates(ours, gradients), updates(theirs, gradients))


def test_the_sketch_finds_the_leading_directions_of_a_wide_matrix_with_small_temporaries(monkeypatch):
    monkeypatch.setattr(spectral, "DIRECTIONS", 16)
    use_pieces_of(1000, monkeypatch)
    torch.manual_seed(0)
    gradient = torch.randn(300, 200) + 10 * torch.randn(300, 4) @ torch.randn(4, 200)
    weight, sizes = step_in_place(torch.zeros(300, 200), gradient, "spectral", lr=1.0)
    assert max(sizes) <= 300 * 16
    plain = updates(theirs, [gradient])
    assert torch.cosine_similarity(-weight.flatten(), flattened(plain).flatten(), dim=0) > 0.99
    assert torch.cosine_similarity(plain.flatten(), flattened(plain).flatten(), dim=0) < 0.95


def test_an_expert_that_no_token_reached_stays_as_it_was():
    gradient = torch.randn(3, 20, 9)
    gradient[1] = 0
    assert updates(ours, [gradient]).square().mean((1, 2)).tolist() == pytest.approx([1, 0, 1], abs=1e-5)


def test_alone_it_leaves_unused_tokens_almost_still_unless_told_that_a_matrix_is_no_embedding():
    torch.manual_seed(0)
    gradient = torch.randn(5000, 8) * torch.tensor([1.0, 1e-6]).repeat_interleave(2500)[:, None]

    def moved(**group):
        return updates(lambda weight: (weight, Spectral([{"params": [weight], **group}], 1.0)), [gradient])[2500:].std()

    assert moved() == moved(embedding=True) < 1e-5 and moved(embedding=False) > 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_alone_it_trains_any_model_keeps_its_gradients_and_resumes_exactly(dtype):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 2), torch.nn.Flatten(), torch.nn.Linear(16, 8))
    model.to(dtype, memory_format=torch.channels_last)
    images, classes = torch.randn(8, 2, 3, 3, dtype=dtype), torch.arange(8)

    def train(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(images), classes)).backward()
            gradients[:] = [parameter.grad.clone() for parameter in model.parameters()]
            return loss.item()

        gradients = []
        losses = [optimizer.step(closure) for _ in range(8)]
        assert all(map(torch.equal, gradients, (parameter.grad for parameter in model.parameters())))
        return losses

    start, optimizer = copy.deepcopy(model), Spectral(model.parameters(), lr=0.03)
    losses = train(model, optimizer)
    assert losses[-1] < losses[0] / 2 and not any(map(torch.equal, start.parameters(), model.parameters()))
    resumed = copy.deepcopy(model)
    (other := Spectral(resumed.parameters(), lr=1.0)).load_state_dict(optimizer.state_dict())
    assert train(resumed, other) == train(model, optimizer)
    with pytest.raises(UsageError, match="float64"):
        Spectral(model.double().parameters(), lr=1.0)


def test_experts_that_saw_few_tokens_are_flattened_in_batches_even_if_the_solver_fails(monkeypatch):
    torch.manual_seed(0)
    ranks = torch.tensor([1, 2, 3, 5, 20, 100, 160])
    stack = (torch.randn(7, 200, 160) * (torch.arange(160) < ranks[:, None, None])) @ torch.randn(160, 160)
    expected, eigh, batches = flattened(stack[:-1]), torch.linalg.eigh, []

    def fails_in_fp32(matrices):
        if matrices.dtype == torch.float64:
            return eigh(matrices)
        batches.append(len(matrices))
        raise torch.linalg.LinAlgError("The algorithm failed to converge")

    monkeypatch.setattr(spectral, "MATRICES_AT_ONCE", 4)
    for solver in (eigh, fails_in_fp32):
        monkeypatch.setattr(torch.linalg, "eigh", solver)
        spectral.flatten_spectrum(update := stack.clone(), 200, "seed", lambda total: total)
        torch.testing.assert_close(update[:-1], expected, rtol=0, atol=2e-3)
    assert batches == [4, 3]


def test_a_run_equals_a_plain_loop_on_the_stock_model(flags, tmp_path):
    out = run(SCRIPT, **flags | SPECTRAL | {"per_device_train_batch_size": 21}, max_grad_norm=0, output_dir=tmp_path)
    stock, moments = tiny_model("llama"), {}

    def averaged(key, squares):
        count, mean = moments.get(key, (0, 0))
        moments[key] = count + 1, mean + (squares + 1e-30 - mean) * (count + 1) ** -0.8
        return moments[key][1]

    for line in metrics(out):
        stock.zero_grad()
        stock(**padded_batch(TRAIN_ROWS)).loss.backward()
        for name, weight in stock.named_parameters():
            if "_proj" in name and name.removesuffix(".weight") not in line["active"]:
                continue
            squares = weight.grad.square()
            if weight.ndim == 1:
                update = weight.grad / averaged(name, squares).sqrt()
            else:
                rows, columns = averaged((name, 0), squares.mean(1)), averaged((name, 1), squares.mean(0))
                if "_proj" not in name:
                    rows = rows.maximum(squares.mean(1) / 9) + spectral.ROW_FLOOR * columns.mean()
                update = weight.grad / (rows[:, None] / columns.mean() * columns).sqrt()
                update = flattened(update) if "_proj" in name else update
            weight.data -= line["learning_rate"] * update / update.square().mean().sqrt().clamp(min=1)
    trained = saved_weights(out)
    torch.testing.assert_close(trained, {name: stock.get_parameter(name).data for name in trained}, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("name", "fsdp"), [("llama", False), ("llama", True), ("mixture", True)])
def test_two_ranks_equal_one(flags, model_folder, tmp_path, name, fsdp):
    flags = flags | SPECTRAL | {"model_name_or_path": model_folder(name)}
    one = run(SCRIPT, **flags, output_dir=tmp_path / "one")
    two = run_ranks(SCRIPT, **flags | {"per_device_train_batch_size": 2}, fsdp=fsdp, output_dir=tmp_path / "two")
    torch.testing.assert_close(saved_weights(two), saved_weights(one), rtol=0, atol=5e-5)
