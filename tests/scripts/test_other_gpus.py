"""On the emulator: a run keeps to its share of a GPU, and trains without the kernels that other makers' GPUs lack."""

from unittest.mock import patch

import pytest
from emulator import on_emulator, run_emulated
from runs import ROOT, assert_same_weights, run

from benchmarks.plan_check import GPU_CASES, planned_and_measured
from common.run import Checkpoints

RECIPE = {"config": ROOT / "configs/recommended.yaml", "max_steps": 2, "mixed_precision": "no"}
RECIPE |= {"export_worse_model": True, "load_best_model_at_end": False, "compare_with_base": False}


def _limits_in_and_after_a_run(flags, used_by_others):
    import emulated_device

    limit, live, seen = emulated_device.counter("limit"), emulated_device.counter("live"), []
    emulated_device.card.memory, live.value = 6 * 10**9, used_by_others
    emulated_device.torch.cuda.memory_reserved = lambda: live.value - used_by_others
    with patch.object(Checkpoints, "export", lambda _: seen.append(limit.value)):
        run("train_lisa", **flags)
    return seen[0], limit.value


@pytest.mark.parametrize(("given", "used_by_others", "share"), [("4GB", 0, 3.5e9), ("6GB", 2 * 10**9, 3.8e9)])
def test_the_allocator_gets_its_share_and_no_more(flags, tmp_path, given, used_by_others, share):
    flags = flags | {"max_steps": 1, "max_memory": given, "output_dir": tmp_path}
    assert on_emulator(_limits_in_and_after_a_run, flags, used_by_others) == pytest.approx((share, 6e9))


@pytest.mark.parametrize("more", [{}, {"frozen_device": "disk", "offload_activations": True}], ids=["resident", "disk"])
def test_the_recipe_gives_the_cpus_weights_without_what_apples_gpus_lack(flags, tmp_path, more):
    flags = flags | RECIPE | {"replay_weight": 0, "gradient_checkpointing": True, "gradient_accumulation_steps": 2}
    on_cpu = run("train_random_linear", **flags, output_dir=tmp_path / "cpu")
    on_apple = run_emulated("train_random_linear", **flags | more, card="Apple", output_dir=tmp_path / "apple")
    assert_same_weights(on_cpu, on_apple, tolerance=1e-4)


def test_the_plan_knows_of_missing_attention_kernels(tmp_path):
    recipe = GPU_CASES["recipe_resident"]  # without sampling, which would set a tiny model's peak
    case = recipe._replace(flags=recipe.flags | {"replay_weight": 0, "compare_with_base": False})
    planned, measured = on_emulator(planned_and_measured, case, width=64, steps=2, folder=tmp_path, card="AMD")
    assert measured <= planned < 1.15 * measured
