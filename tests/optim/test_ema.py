import pytest
import torch
from runs import assert_same_weights, metrics, run, saved_weights, summary
from safetensors.torch import load_file
from tiny_models import tiny_model

from common.ema import Ema


@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("train_lisa", {"lisa_step_interval": 2, "lisa_n_layers": 1}),
        ("train_random_linear", {"reshuffle_steps": 1, "max_instant_params": "30%", "frozen_dtype": "nf4"}),
    ],
)
def test_it_is_the_textbook_average_of_all_weights(flags, tmp_path, script, more, warmup):
    out = run(
        script, **flags | more, ema_decay=0.7, ema_warmup=warmup, save_steps=1, save_total_limit=0, output_dir=tmp_path
    )
    shadow = saved_weights(flags["model_name_or_path"])
    for step in range(1, 9):
        decay = min(0.7, (1 + step) / (10 + step)) if warmup else 0.7
        weights = saved_weights(out / f"checkpoint-{step}")
        shadow = {name: decay * shadow[name] + (1 - decay) * weights[name] for name in shadow}
    torch.testing.assert_close(saved_weights(out / "ema"), shadow, rtol=0, atol=1e-6)
    assert summary(out)["eval_loss"] < summary(out)["ema_eval_loss"] < summary(out)["eval_loss_before"]


def test_the_shadow_of_a_bf16_model_moves_as_the_closed_form_does(flags, tmp_path):
    flags = flags | {"method": "full", "bf16": True, "learning_rate": 1e-4, "max_steps": 4}
    out = run("train_lisa", **flags, ema_decay=0.99, save_steps=1, save_total_limit=0, output_dir=tmp_path)
    states = [load_file(out / f"checkpoint-{step}/training_state/rank-00000.safetensors") for step in range(1, 5)]
    start = tiny_model("llama").lm_head.weight.detach().bfloat16().double()
    expected = 0.99**4 * start + sum(
        0.01 * 0.99 ** (3 - i) * s["master/lm_head.weight"].double() for i, s in enumerate(states)
    )
    torch.testing.assert_close(states[-1]["ema/lm_head.weight"].double(), expected, rtol=0, atol=1e-7)
    assert (expected - start).abs().max() > 5e-6


@pytest.mark.parametrize("storage", [{}, {"bf16": True}, {"frozen_dtype": "bf16"}, {"frozen_dtype": "int8"}], ids=str)
def test_evaluation_leaves_training_unchanged_even_after_an_exception(
    flags, model_folder, tmp_path, monkeypatch, storage
):
    flags = flags | storage | {"model_name_or_path": model_folder("wide"), "lisa_step_interval": 2, "max_steps": 5}
    plain = run("train_lisa", **flags, output_dir=tmp_path / "plain")
    update = Ema.update

    def update_and_fail_in_evaluation(ema, step):
        update(ema, step)
        with pytest.raises(ZeroDivisionError), ema.applied():
            raise ZeroDivisionError

    monkeypatch.setattr(Ema, "update", update_and_fail_in_evaluation)
    averaged = run("train_lisa", **flags, ema_decay=0.5, eval_steps=1, output_dir=tmp_path / "averaged")
    assert_same_weights(plain, averaged)
    assert len(metrics(averaged, "ema_eval_loss")) == 6


def test_a_step_touches_only_the_shadows_of_active_weights(flags, tmp_path, monkeypatch):
    update, steps = Ema.update, []

    def watched_update(ema, step):
        versions = {name: shadow._version for name, shadow in ema._shadows.items()}
        update(ema, step)
        steps.append(
            {name for name in versions if ema._shadows[name]._version != versions[name]} == set(ema._weights.masters)
        )

    monkeypatch.setattr(Ema, "update", watched_update)
    run("train_random_linear", **flags, ema_decay=0.5, reshuffle_steps=2, output_dir=tmp_path)
    assert steps == [True] * 8
