"""The planner builds on torch's private fake tensors, so a run that makes no plan must not need it."""

import sys

import pytest
from runs import metrics, run_ranks


def forbid_the_planner():
    assert "common.run.plan" not in sys.modules  # the fork server has imported the scripts
    sys.modules["common.run.plan"] = None


@pytest.mark.parametrize("script", ["train_lisa", "train_random_linear", "train_vlm_layerdecay"])
def test_a_script_trains_without_importing_the_planner(script, flags, vision_flags, tmp_path):
    flags = (vision_flags("llava") if "vlm" in script else flags) | {"max_steps": 2, "save_steps": 1}
    out = run_ranks(script, ranks=1, prepare=forbid_the_planner, **flags, output_dir=tmp_path / "out")
    assert len(metrics(out)) == 2
