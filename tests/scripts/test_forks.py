"""Applies the edits of docs/forking.md to copies of the scripts, and runs them."""

import json
import re

import pytest
import torch
from runs import (
    EVAL_ROWS,
    ROOT,
    TRAIN_ROWS,
    assert_same_run,
    assert_same_weights,
    metrics,
    run,
    run_ranks,
    saved_weights,
    summary,
)
from tiny_models import padded_batch, tiny_model, write_rows
from tiny_tokenizers import tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

EDITS = {
    title: (script, edit)
    for title, script, edit in re.findall(
        r"^## ([^\n]*)\n[^#]*?```diff\n--- (\w+)\.py\n(.*?)```",
        (ROOT / "docs/forking.md").read_text("utf-8"),
        re.S | re.M,
    )
}


@pytest.fixture
def make_fork(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def make_fork(word, most_lines=15):
        ((script, edit),) = [value for title, value in EDITS.items() if word in title]
        source = (ROOT / f"{script}.py").read_text("utf-8")
        for hunk in edit.split("@@\n"):
            old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] == sign) for sign in "-+")
            assert source.count(old) == 1
            source = source.replace(old, new)
        assert sum(line[0] in "+-" for line in edit.splitlines()) <= most_lines
        (tmp_path / f"fork_{word}.py").write_text(source, "utf-8")
        return f"fork_{word}"

    return make_fork


@pytest.fixture
def run_fork(make_fork, tmp_path):
    """Runs the fork in one process, and checks that resuming it, also on two, replicated or sharded, gives the same."""

    def run_fork(word, flags, most_lines=15, shards=True, tolerance=2e-5):
        fork = make_fork(word, most_lines)
        flags = flags | {"save_steps": 3, "save_total_limit": 0, "adam_epsilon": 1e-4}
        whole = run(fork, **flags, output_dir=tmp_path / "whole")
        plan = run(fork, **flags, dry_run=True, output_dir=tmp_path / "plan") / "plan.json"
        assert json.loads(plan.read_text())["active_params"] >= metrics(whole)[0]["active_params"]
        flags["resume_from_checkpoint"] = whole / "checkpoint-3"
        assert_same_run(whole, run(fork, **flags, output_dir=tmp_path / "resumed"))
        flags["per_device_train_batch_size"] //= 2
        assert_same_weights(whole, run_ranks(fork, **flags, output_dir=tmp_path / "two"), tolerance)
        if shards:
            assert_same_weights(whole, run_ranks(fork, **flags, fsdp=True, output_dir=tmp_path / "sharded"), tolerance)
        return whole

    return run_fork


def planned_state(tmp_path):
    return json.loads((tmp_path / "plan/plan.json").read_text())["parts"]["optimizer_state"]


def test_sgd(run_fork, flags, tmp_path):
    settings = {"max_instant_params": 0, "per_device_train_batch_size": 22, "lr_scheduler_type": "constant"}
    out = run_fork("SGD", flags | settings | {"train_non_linear_layers": True, "max_grad_norm": 0}, most_lines=6)
    stock = tiny_model("llama")
    optimizer = torch.optim.SGD(stock.parameters(), lr=1e-3, momentum=0.9)
    for _ in range(8):
        stock(**padded_batch(TRAIN_ROWS)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(saved_weights(out), stock.state_dict(), rtol=0, atol=1e-6)
    assert planned_state(tmp_path) == metrics(out)[0]["optimizer_state_bytes"] == 4 * stock.num_parameters()


def test_muon(run_fork, flags, tmp_path, refusal):
    flags = flags | {"lisa_step_interval": 2}
    out = run_fork("Muon", flags, most_lines=6, shards=False, tolerance=2e-4)  # Muon computes in bf16
    matrices = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64)
    assert planned_state(tmp_path) == 4 * matrices + 8 * (metrics(out)[0]["active_params"] - matrices)
    assert metrics(out)[0]["optimizer_state_bytes"] == pytest.approx(planned_state(tmp_path), rel=1e-3)
    assert "Muon needs whole matrices" in refusal("fork_Muon", **flags, fsdp=True, dry_run=True, dry_run_processes=2)
    only_matrices = flags | {"method": "lora", "lora_r": 2, "lisa_step_interval": None, "max_steps": 1}
    (line,) = metrics(run("fork_Muon", **only_matrices, output_dir=tmp_path / "lora"))
    assert line["optimizer_state_bytes"] == 4 * line["active_params"]


def test_draws_by_gradient(run_fork, flags, capsys):
    out = run_fork("gradients", flags | {"lisa_n_layers": 1, "lisa_step_interval": 2, "max_steps": 6})
    before, after = saved_weights(flags["model_name_or_path"]), saved_weights(out)
    moved = {
        name[: len("model.layers.0")] for name in before if ".mlp." in name and not before[name].equal(after[name])
    }
    assert {block for line in metrics(out) for block in line["active"]} == moved
    assert summary(out)["coverage"] == len(moved) / 4 == 0.75
    assert "Coverage" not in capsys.readouterr().out


def test_badam(run_fork, flags):
    out = run_fork("BAdam", flags | {"lisa_step_interval": 1})
    assert [line["active"] for line in metrics(out)] == [[f"model.layers.{step % 4}"] for step in range(8)]


def test_label_smoothing(run_fork, flags):
    out = run_fork(
        "smoothing", flags | {"reshuffle_steps": 2, "label_smoothing": 0.5, "per_device_train_batch_size": 22}
    )
    inputs = padded_batch(TRAIN_ROWS)
    logits = tiny_model("llama")(**inputs).logits[:, :-1].flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, inputs["labels"][:, 1:].flatten(), label_smoothing=0.5)
    assert metrics(out)[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_weighted_tokens(run_fork, flags, tmp_path):
    rewards = torch.linspace(0.1, 2, len(TRAIN_ROWS))
    rows = [row | {"reward": reward} for row, reward in zip(TRAIN_ROWS, rewards.tolist(), strict=True)]
    rows = dict.fromkeys(["dataset", "eval_dataset"], write_rows(tmp_path / "rows.jsonl", rows))
    settings = {"per_device_train_batch_size": 22, "max_batch_tokens": 300, "max_memory": "4GB", "max_steps": 4}
    out = run_fork("weighted", flags | rows | settings, shards=False)
    inputs = padded_batch(TRAIN_ROWS)
    logits, labels = tiny_model("llama")(**inputs).logits[:, :-1], inputs["labels"][:, 1:]
    losses = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
    weights = rewards[:, None] * 0.99 ** torch.arange(1, labels.shape[1] + 1)
    expected = (losses * weights)[labels != -100].mean()
    assert metrics(out)[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_accuracy(run_fork, flags, tmp_path):
    out = run_fork("accuracy", flags | {"learning_rate": 1e-2, "max_steps": 4}, most_lines=20, shards=False)
    inputs = padded_batch(EVAL_ROWS)
    guesses = AutoModelForCausalLM.from_pretrained(out)(**inputs).logits[:, :-1].argmax(dim=-1)
    labels = inputs["labels"][:, 1:]
    expected = (guesses == labels)[labels != -100].float().mean().item()
    assert expected > 0
    assert [summary(folder)["eval_accuracy"] for folder in (out, tmp_path / "two")] == pytest.approx([expected] * 2)


def test_classifier(run_fork, flags, tmp_path):
    rows = [{"text": row["question"], "label": row["question"].count("+") % 3} for row in TRAIN_ROWS]
    data = dict.fromkeys(["dataset", "eval_dataset"], write_rows(tmp_path / "rows.jsonl", rows))
    settings = {"num_labels": 3, "train_embeddings": True, "reshuffle_steps": 1, "max_memory": "4GB"}
    out = run_fork("classifier", flags | data | settings, most_lines=70, shards=False)
    stock, tokenizer = AutoModelForSequenceClassification.from_pretrained(out), tiny_tokenizer()
    logits = torch.cat([stock(torch.tensor([tokenizer(row["text"]).input_ids])).logits for row in rows])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([row["label"] for row in rows]))
    assert summary(out)["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert summary(out)["eval_loss"] < summary(out)["eval_loss_before"]


def test_linear_decay(run_fork, vision_flags):
    groups = json.loads((run_fork("depth", vision_flags("clip")) / "param_groups.json").read_text())
    scales = [group["lr_scale"] for group in groups if re.fullmatch(r"language\..*\.no_decay", group["name"])]
    assert scales == pytest.approx([0.85, 0.9, 0.95, 1])
