"""A loop that skips a call, or makes it at the wrong time, raises and names the call."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from common.ema import Ema
from common.freezing import Settings, Weights, reduce_gradients
from common.optim import RotatingOptimizer, Spectral, decay_groups

STEP = "activate follow catch_up backward reduce clip step write_back update"


def train(calls):
    """Two steps, each on another layer. Returns the model's weights and the optimizer."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 8, bias=False))
    settings, accelerator = Settings(ema_decay=0.5), Accelerator(cpu=True)
    weights = Weights(model, settings, accelerator, [])
    groups = decay_groups(model, "first", ["0.weight"], 1, 0) + decay_groups(model, "second", ["1.weight"], 0.5, 0)
    optimizer, ema = RotatingOptimizer(Spectral(groups, lr=0.1)), Ema(weights, weights.parameters, settings)
    actions = {
        "activate": lambda step: weights.activate([f"{step - 1}.weight"]),
        "follow": lambda step: optimizer.follow(weights),
        "catch_up": lambda step: ema.catch_up(),
        "backward": lambda step: model(torch.randn(4, 8, requires_grad=True)).square().sum().backward(),
        "reduce": lambda step: reduce_gradients(weights, accelerator, torch.zeros(())),
        "clip": lambda step: weights.scale_gradients(0.5),
        "torch_clip": lambda step: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0),
        "zero_grad": lambda step: optimizer.zero_grad(),
        "step": lambda step: optimizer.step(),
        "write_back": weights.write_back,
        "update": ema.update,
    }
    try:
        for step in (1, 2):
            for call in calls.split():
                actions[call](step)
    finally:
        AcceleratorState._reset_state(True)
    return model.state_dict(), optimizer


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("activate", "", "where weights.activate is due"),
        ("follow", "", "No optimizer.follow"),
        ("catch_up", "", "No ema.catch_up"),
        ("backward", "", "No gradient has reached"),
        ("reduce clip", "", "optimizer.step was called with no reduce_gradients"),
        ("reduce clip step", "", "write_back was called with no reduce_gradients"),
        ("step", "", "No optimizer.step"),
        ("write_back", "", "where weights.write_back is due"),
        ("update", "", "no ema.update"),
        ("activate follow", "follow activate", "No optimizer.follow"),
        ("activate follow catch_up", "catch_up activate follow", "No ema.catch_up"),
        ("backward reduce", "backward reduce backward reduce", "gradients are in weights.masters"),
        ("reduce clip", "clip reduce", "scale_gradients was called where reduce_gradients is due"),
        ("clip step", "step clip", "scale_gradients was called where weights.write_back is due"),
        ("clip", "torch_clip", "gradients are in weights.masters"),
        ("step", "step step", "optimizer.step was called where weights.write_back is due"),
        ("step", "zero_grad step", "optimizer.step was called where reduce_gradients is due"),
        ("step write_back", "write_back step", "No optimizer.step"),
        ("step write_back update", "update step write_back", "no ema.update"),
        ("update", "update backward", "would drop its gradients"),
    ],
)
def test_a_skipped_or_misplaced_call_raises(right, wrong, message):
    with pytest.raises(RuntimeError, match=message):
        train(STEP.replace(right, wrong))


def test_zero_grad_is_harmless_where_torch_loops_have_it_and_can_give_up_a_step():
    expected, optimizer = train(STEP)
    for call in ("backward", "write_back", "update"):
        torch.testing.assert_close(train(STEP.replace(call, f"zero_grad {call}"))[0], expected, rtol=0, atol=0)
    untouched = train("")[0]
    torch.testing.assert_close(train(STEP.replace("step", "zero_grad"))[0], untouched, rtol=0, atol=0)
    assert not any(expected[name].equal(untouched[name]) for name in expected)
    assert torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 2).get_last_lr() == [0.2, 0.1]
