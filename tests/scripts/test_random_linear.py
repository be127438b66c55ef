import collections
import copy
import itertools
import json
import math
import random
import re

import pytest
from runs import metrics, run, saved_weights, summary
from tiny_models import tiny_model
from torch import nn

from common.freezing import find_blocks, find_linear_layers
from common.freezing.budget import take_turns
from train_random_linear import Arguments, endless_draws

SCRIPT = "train_random_linear"
SIZES = {f"layer {number}": size for number, size in enumerate([1, 1, 3, 3, 8] * 6 + [30])}


def draws(sizes=SIZES, budget=30, periods=1000, **flags):
    args = Arguments(model_name_or_path="tiny", dry_run=True, **flags)
    return list(itertools.islice(endless_draws(sizes, budget, args), periods))


@pytest.mark.parametrize("sampler", ["uniform", "shuffle"])
@pytest.mark.parametrize("churn", [100, 50, 10])
def test_the_budget_holds_and_every_layer_gets_turns(sampler, churn):
    drawn = draws(sampler=sampler, churn_percent=churn)
    assert all(0 < sum(SIZES[name] for name in draw) <= 30 and len(set(draw)) == len(draw) for draw in drawn)
    turns = collections.Counter(itertools.chain(*drawn))
    assert all(turns[name] >= 3 for name in SIZES)
    for before, after in itertools.pairwise(drawn):
        staying = before[math.ceil(len(before) * churn / 100) :]
        assert after[: len(staying)] == staying


@pytest.mark.parametrize("sampler", ["uniform", "shuffle"])
@pytest.mark.parametrize("churn", [100, 10])
def test_the_vision_scripts_layers_take_turns_by_the_same_rule(sampler, churn):
    args = Arguments(model_name_or_path="tiny", dry_run=True, sampler=sampler, churn_percent=churn)

    def shuffled(period):
        return random.Random(f"{args.seed}/{period}").sample(list(SIZES), len(SIZES))

    turns = take_turns(SIZES, 30, shuffled, churn, keep_queue=sampler == "shuffle")
    assert list(itertools.islice(turns, 200)) == draws(periods=200, sampler=sampler, churn_percent=churn)


def test_a_full_redraw_fills_the_budget():
    for draw in draws():
        room = 30 - sum(SIZES[name] for name in draw)
        assert all(size > room for name, size in SIZES.items() if name not in draw)


def test_shuffle_gives_every_layer_a_turn_before_any_gets_a_third():
    turns = collections.Counter(dict.fromkeys(SIZES, 0))
    for draw in draws(sampler="shuffle"):
        turns.update(draw)
        assert max(turns.values()) - min(turns.values()) <= 2
    equal = dict.fromkeys("abcdefgh", 1)
    assert sorted(itertools.chain(*draws(equal, budget=2, periods=4, sampler="shuffle"))) == list(equal)


@pytest.mark.parametrize(("name", "per_block"), [("llama", 7), ("gpt2", 4), ("mixture", 4 + 2)])
def test_linear_layers_are_found(name, per_block):
    model = tiny_model(name)
    assert len(find_linear_layers(model, find_blocks(model))) == 4 * per_block


def test_blocks_are_found_beside_a_pruned_one_and_not_among_their_experts():
    model = tiny_model("llama")
    model.model.layers[0].mlp = nn.ModuleList(copy.deepcopy(model.model.layers[0].mlp) for _ in range(40))
    model.model.layers[2] = nn.Identity()
    assert list(find_blocks(model)) == [f"model.layers.{number}" for number in range(4)]


def test_exactly_the_logged_layers_change_on_one_schedule(flags, model_folder, tmp_path):
    flags = flags | {"model_name_or_path": model_folder("gpt2"), "reshuffle_steps": 2, "max_instant_params": 0.012}
    out = run(SCRIPT, **flags, churn_percent=50, save_steps=2, save_total_limit=0, output_dir=tmp_path)
    before = saved_weights(model_folder("gpt2"))
    for line in metrics(out)[1::2]:
        after = saved_weights(out / f"checkpoint-{line['step']}")
        changed = {name for name in after if not after[name].equal(before[name])}
        assert changed == {f"{layer}.{key}" for layer in line["active"] for key in ("weight", "bias")}
        assert line["active_params"] == sum(after[name].numel() for name in changed) <= 12_000
        before = after
    assert [line["learning_rate"] for line in metrics(out)] == pytest.approx([1e-3 * (1 - s / 8) for s in range(8)])


def test_layers_that_stay_keep_their_state(flags, tmp_path):
    from safetensors.torch import load_file

    out = run(SCRIPT, **flags, max_instant_params="30%", reshuffle_steps=2, churn_percent=25, output_dir=tmp_path)
    state = load_file(out / "checkpoint-8/training_state/rank-00000.safetensors")
    history = [line["active"] for line in reversed(metrics(out))]
    ages = {
        layer: len(list(itertools.takewhile(lambda active, layer=layer: layer in active, history)))
        for layer in history[0]
    }
    assert {layer: state[f"optimizer/{layer}.weight/step"].item() for layer in ages} == ages
    assert len(set(ages.values())) > 1


def test_non_linear_layers_train_at_the_scaled_rate_within_the_budget(flags, tmp_path):
    out = run(
        SCRIPT,
        **flags,
        max_instant_params=0.025,
        train_non_linear_layers=True,
        flush_allocator=True,
        output_dir=tmp_path,
    )
    start, end = saved_weights(flags["model_name_or_path"]), saved_weights(out)
    linear = {name: start[name].numel() for name in start if "_proj" in name}
    first = sum(linear[f"{layer}.weight"] for layer in metrics(out)[0]["active"])
    scales = {
        name: group["lr_scale"]
        for group in json.loads((out / "param_groups.json").read_text())
        for name in group["param_names"]
    }
    assert scales == {name: 1 if name in linear else 1 / math.ceil(sum(linear.values()) / first) for name in start}
    assert not any(end[name].equal(start[name]) for name in start.keys() - linear.keys())
    assert all(line["active_params"] <= 25_000 for line in metrics(out))


def test_too_small_a_budget_names_the_smallest_that_works(flags, model_folder, tmp_path, refusal):
    flags = flags | {"model_name_or_path": model_folder("mixture"), "output_dir": tmp_path, "reshuffle_steps": 1}
    smallest = re.search(r"works is --max_instant_params (\S+)", refusal(SCRIPT, **flags, max_instant_params=0.001))[1]
    assert "experts.gate_up_proj" in refusal(SCRIPT, **flags, max_instant_params=float(smallest) - 1e-6)
    out = run(SCRIPT, **flags | {"max_steps": 12}, max_instant_params=smallest, sampler="shuffle")
    assert summary(out)["coverage"] == 1


def test_a_budget_of_zero_trains_all_linear_layers(flags, tmp_path):
    assert len(metrics(run(SCRIPT, **flags, max_instant_params=0, output_dir=tmp_path))[0]["active"]) == 28
