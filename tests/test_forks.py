"""Applies the edits of docs/forking.md to copies of the scripts, and runs them."""

import json
import re

import pytest
import torch
from runs import ROOT, TRAIN_ROWS, assert_same_run, assert_same_weights, metrics, run, run_ranks
from tiny_models import padded_batch, tiny_model

EDITS = dict(re.findall(r"```diff\n--- (\w+)\.py\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.DOTALL))


@pytest.fixture
def run_fork(tmp_path, monkeypatch):
    """Runs the fork in one process, and checks that resuming it, also on two, replicated or sharded, gives the same."""
    monkeypatch.syspath_prepend(tmp_path)

    def run_fork(script, flags):
        source = (ROOT / f"{script}.py").read_text()
        for hunk in EDITS[script].split("@@\n"):
            old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] == sign) for sign in "-+")
            assert source.count(old) == 1
            source = source.replace(old, new)
        assert sum(line[0] in "+-" for line in EDITS[script].splitlines()) <= 15
        fork = f"fork_of_{script}"
        (tmp_path / f"{fork}.py").write_text(source)

        flags = flags | {"save_steps": 3, "save_total_limit": 0, "adam_epsilon": 1e-4}
        whole = run(fork, **flags, output_dir=tmp_path / "whole")
        plan = run(fork, **flags, dry_run=True, output_dir=tmp_path / "plan") / "plan.json"
        assert json.loads(plan.read_text())["active_params"] >= metrics(whole)[0]["active_params"]
        flags["resume_from_checkpoint"] = whole / "checkpoint-3"
        assert_same_run(whole, run(fork, **flags, output_dir=tmp_path / "resumed"))
        flags["per_device_train_batch_size"] //= 2
        assert_same_weights(whole, run_ranks(fork, **flags, output_dir=tmp_path / "two"), tolerance=2e-5)
        sharded = run_ranks(fork, **flags, fsdp=True, output_dir=tmp_path / "sharded")
        assert_same_weights(whole, sharded, tolerance=2e-5)
        return whole

    return run_fork


def test_badam(run_fork, flags):
    out = run_fork("train_lisa", flags | {"lisa_step_interval": 1})
    assert [line["active"] for line in metrics(out)] == [[f"model.layers.{step % 4}"] for step in range(8)]


def test_label_smoothing(run_fork, flags):
    out = run_fork(
        "train_random_linear", flags | {"reshuffle_steps": 2, "label_smoothing": 0.5, "per_device_train_batch_size": 22}
    )
    inputs = padded_batch(TRAIN_ROWS)
    logits = tiny_model("llama")(**inputs).logits[:, :-1].flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, inputs["labels"][:, 1:].flatten(), label_smoothing=0.5)
    assert metrics(out)[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_linear_decay(run_fork, vision_flags):
    groups = json.loads((run_fork("train_vlm_layerdecay", vision_flags("clip")) / "param_groups.json").read_text())
    scales = [group["lr_scale"] for group in groups if re.fullmatch(r"language\..*\.no_decay", group["name"])]
    assert scales == pytest.approx([0.85, 0.9, 0.95, 1])
