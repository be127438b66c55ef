"""examples/int8_matmul.py, against exact products. Compiling would take minutes, so it runs uncompiled."""

import pytest
import torch
from runs import ROOT, assert_same_weights, metrics, run, summary

from examples import int8_matmul


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def test_products_and_gradients_stay_close_although_some_channels_are_huge(monkeypatch):
    torch.manual_seed(0)
    layer, inputs, gradient = torch.nn.Linear(128, 40), torch.randn(2, 9, 128), torch.randn(2, 9, 40)
    inputs[..., ::64] *= 100
    layer.weight.data[:, ::64] /= 100
    inputs.requires_grad_()

    def errors():
        outputs = int8_matmul.int8_forward(layer, inputs), layer(inputs)
        own, exact = ([one, *torch.autograd.grad(one, [inputs, *layer.parameters()], gradient)] for one in outputs)
        return [
            float((ours - theirs).detach().norm() / theirs.detach().norm())
            for ours, theirs in zip(own, exact, strict=True)
        ]

    output, of_inputs, *of_parameters = errors()
    assert 0 < of_inputs < 0.02 and max(of_parameters) < 1e-6
    monkeypatch.setattr(int8_matmul, "rotate", lambda rows: rows)
    assert output < 0.5 * errors()[0]


def test_it_learns_as_the_script_does_wherever_the_weights_are(flags, model_folder, tmp_path):
    flags = flags | {"config": ROOT / "configs/recommended.yaml", "model_name_or_path": model_folder("wide")}
    flags |= {
        "learning_rate": 3e-3,
        "max_steps": 3,
        "replay_weight": 0,
        "compare_with_base": False,
        "save_steps": 0,
        "frozen_dtype": "fp32",
    }
    exact = run("train_random_linear", **flags, output_dir=tmp_path / "exact")
    int8 = run("examples.int8_matmul", **flags, output_dir=tmp_path / "int8")
    losses = [[line["loss"] for line in metrics(folder)] for folder in (exact, int8)]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], abs=0.01)
    assert summary(int8)["eval_loss"] == pytest.approx(summary(exact)["eval_loss"], abs=0.01)
    offloaded = {"frozen_device": "disk", "gradient_checkpointing": True, "output_dir": tmp_path / "offloaded"}
    assert_same_weights(int8, run("examples.int8_matmul", **flags | offloaded))
