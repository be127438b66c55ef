"""A notebook runs one job after another, so a model that nothing refers to must be freed."""

import gc
import weakref

import pytest
import torch
from runs import ROOT, run
from tiny_models import tiny_model

from common.freezing import Weights
from common.optim import LeanOptimizer

RECIPE = {"config": ROOT / "configs/recommended.yaml", "learning_rate": "auto"}


@pytest.fixture
def built(monkeypatch):
    """The models that get a `Weights`, while they live."""
    models, build = [], Weights.__init__

    def noting(self, model, *args, **options):
        models.append(weakref.ref(model))
        build(self, model, *args, **options)

    monkeypatch.setattr(Weights, "__init__", noting)
    return models


@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("train_lisa", {"ema_decay": 0.9}),
        ("train_lisa", {"method": "lora"}),
        ("train_random_linear", RECIPE),
        ("train_random_linear", RECIPE | {"frozen_device": "disk", "gradient_checkpointing": True}),
    ],
)
def test_a_script_frees_its_model(flags, tmp_path, built, script, more):
    run(script, **flags | more | {"max_steps": 2}, output_dir=tmp_path)
    gc.collect()
    assert built and not any(model() for model in built)


@pytest.mark.parametrize("frozen_device", [None, "disk"])
def test_the_optimizer_frees_its_model(tmp_path, built, frozen_device):
    model, ids = tiny_model("llama"), torch.arange(8)[None]
    options = {"frozen_device": frozen_device, "offload_dir": tmp_path} if frozen_device else {}
    optimizer = LeanOptimizer(model, lr=1e-3, **options)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    del model, optimizer
    gc.collect()
    assert built[0]() is None
