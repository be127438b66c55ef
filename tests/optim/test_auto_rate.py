"""--learning_rate auto: what it measures, against the stock model, and that a run stays a function of its step."""

import itertools
import json

import pytest
import torch
import transformers as hf
from runs import TRAIN_ROWS, assert_same_run, assert_same_weights, metrics, run, run_ranks, summary
from tiny_models import arithmetic_rows, padded_batch, tiny_model, write_rows

from common.args import TrainingArguments, UsageError
from common.optim import auto_rate, lr_schedule

SCRIPT = "train_random_linear"


@pytest.fixture(scope="module")
def auto(flags):
    method = {"optim": "spectral", "max_instant_params": "40%linear", "reshuffle_steps": 1, "train_embeddings": True}
    return (
        flags
        | method
        | {"learning_rate": "auto", "warmup_steps": 4, "max_steps": 6, "save_steps": 2, "save_total_limit": 0}
    )


@pytest.fixture(scope="module")
def whole(auto, tmp_path_factory):
    return run(SCRIPT, **auto, output_dir=tmp_path_factory.mktemp("whole"))


def rates(folder):
    return [line["learning_rate"] for line in metrics(folder)]


def record(checkpoint):
    return json.loads((checkpoint / "checkpoint.json").read_text())["history"]["rate"]


def log_probs(model, batch):
    with torch.no_grad():
        return model(**batch).logits[:, :-1][batch["labels"][:, 1:] != -100].double().log_softmax(-1)


@pytest.mark.parametrize("rule", ["floor", "lower floor", "lowest floor", "task", "ceiling"])
def test_it_measures_the_stock_models_divergence_and_sets_the_rate_from_it(auto, tmp_path, monkeypatch, rule):
    scale = {"task": None, "ceiling": 1e6}.get(rule, 1e-6)
    monkeypatch.setattr(auto_rate, "RARE_ROW_LOSS", {"floor": 1e6, "lower floor": 100}.get(rule, 20))
    monkeypatch.setattr(auto_rate, "DIVERGENCE_SCALE", scale or auto_rate.DIVERGENCE_SCALE)
    monkeypatch.setattr(auto_rate, "CEILING", auto_rate.CEILING if scale else 1e3)
    monkeypatch.setattr(auto_rate, "USUAL_STEP_LOSS", 100 if scale else 1)
    rows = TRAIN_ROWS[:5]  # so few that the probe holds them all
    flags = auto | {"dataset": write_rows(tmp_path / "rows.jsonl", rows), "save_steps": 1, "export_worse_model": True}
    out = run(SCRIPT, **flags, output_dir=tmp_path / "out")
    models = [tiny_model("llama")]
    models += [hf.AutoModelForCausalLM.from_pretrained(out / f"checkpoint-{n}") for n in (1, 2, 3, 4)]

    def rate_for(divergence, batch):
        logs = [log_probs(model, batch) for model in models]
        moved = sum(float((a.exp() * (a - b)).sum(-1).mean()) for a, b in itertools.pairwise(logs))
        return (divergence * sum(rate**2 for rate in rates(out)[:4]) / moved) ** 0.5

    batch, samples = padded_batch(rows), torch.tensor(record(out / "checkpoint-4")["samples"]["rows"])
    losses = [model(**batch).loss.item() for model in models]
    probed = int((batch["labels"] != -100).sum())
    targets = 4 / 5 * probed  # in a step of four rows
    target = 4 * (losses[0] - min(losses)) * min(losses) / (4 * 6) ** 0.5 * targets / auto_rate.SMALL_STEP
    usual = rate_for(0.01, {"input_ids": samples, "labels": samples.index_fill(1, torch.arange(5), -100)})
    expected = {
        "floor": 0.6 * usual / min(2, 1 + losses[0] - min(losses)),
        "lower floor": 0.6 * usual * 100 / (probed * min(losses)),
        "lowest floor": 0.12 * usual,
        "task": rate_for(target, batch),
        "ceiling": usual * targets * min(losses) / 100,
    }[rule]

    assert summary(out)["learning_rate"] == pytest.approx(expected, rel=1e-3)
    assert rates(out)[4:] == pytest.approx([expected * 2 / 6, expected / 6], rel=1e-3)  # the linear schedule


@pytest.mark.parametrize(
    ("losses", "targets", "least", "most"),
    [
        pytest.param([0.415, 0.417, 0.405, 0.426, 0.435], 256, 0.05, 0.15, id="SmolLM2-1.7B knows GSM8K"),
        pytest.param([0.004, 0.016, 0.007, 0.003, 0.010], 32, 0.5, 1, id="a rare new label among known ones"),
        pytest.param([0.419, 0.313, 0.403, 0.312, 0.439], 32, 0.5, 1, id="a rare new label among noisy ones"),
    ],
)
def test_the_floor_is_low_for_known_data_and_high_where_a_rare_row_would_matter(losses, targets, least, most):
    """The probes of real runs, with the multiples of the usual rate at which those runs learn."""
    assert least <= auto_rate.floor_share(losses, targets) <= most


def test_a_step_without_a_gradient_leaves_the_rate_as_it_is(auto, tmp_path, monkeypatch):
    monkeypatch.setattr("train_random_linear.token_loss", lambda args, logits, targets: 0 * logits.sum(dim=1))
    out = run(SCRIPT, **auto, lr_scheduler_type="constant", output_dir=tmp_path)
    assert len(set(rates(out))) == 1


@pytest.mark.parametrize("step", [2, 4])
def test_a_resume_in_or_after_the_warm_up_is_exact(auto, whole, tmp_path, step):
    assert_same_run(
        whole, run(SCRIPT, **auto, resume_from_checkpoint=whole / f"checkpoint-{step}", output_dir=tmp_path)
    )


@pytest.mark.parametrize(
    "storage", [{"frozen_dtype": "nf4"}, {"bf16": True, "frozen_device": "disk"}, {"fp16": True}], ids=str
)
def test_it_holds_and_resumes_exactly_in_any_storage(auto, whole, tmp_path, storage):
    first = run(SCRIPT, **auto | storage, output_dir=tmp_path / "first")
    resume = {"resume_from_checkpoint": first / "checkpoint-2", "output_dir": tmp_path / "resumed"}
    assert_same_run(first, run(SCRIPT, **auto | storage | resume))
    assert summary(first)["learning_rate"] == pytest.approx(summary(whole)["learning_rate"], rel=0.2)
    assert (record(first / "checkpoint-2")["noise"] > 0) == ("frozen_dtype" not in storage)


@pytest.mark.parametrize("layout", ["accumulated", "replicas", "shards"])
def test_the_rate_is_the_same_however_a_step_is_split(auto, whole, tmp_path, layout):
    if layout == "accumulated":
        out = run(
            SCRIPT, **auto | {"per_device_train_batch_size": 1}, gradient_accumulation_steps=4, output_dir=tmp_path
        )
    else:
        out = run_ranks(
            SCRIPT, **auto | {"per_device_train_batch_size": 2}, fsdp=layout == "shards", output_dir=tmp_path / "two"
        )
    assert rates(out) == pytest.approx(rates(whole), rel=2e-3)


def test_it_never_looks_at_held_out_rows(auto, whole, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", arithmetic_rows(7, seed=5))
    assert_same_weights(whole, run(SCRIPT, **auto | {"eval_dataset": other}, output_dir=tmp_path / "out"))


@pytest.mark.parametrize("method", ["lisa", "lora"])
def test_it_serves_adam_too(flags, tmp_path, method):
    scores = summary(run("train_lisa", **flags | {"learning_rate": "auto"}, method=method, output_dir=tmp_path))
    assert scores["eval_loss"] < 0.9 * scores["eval_loss_before"]


def test_a_chat_model_with_images_is_measured_and_retrieval_asks_for_a_number(vision_flags, refusal, tmp_path):
    script, flags = "train_vlm_layerdecay", {"learning_rate": "auto", "optim": "spectral", "output_dir": tmp_path}
    assert "Give a number" in refusal(script, **vision_flags("clip") | flags)
    scores = summary(run(script, **vision_flags("llava") | flags | {"max_steps": 12}))
    assert scores["eval_loss"] < 0.9 * scores["eval_loss_before"]


def test_a_fork_that_does_not_measure_asks_for_a_number():
    schedule = lr_schedule(TrainingArguments(model_name_or_path="tiny", dry_run=True, learning_rate="auto"), 10)
    with pytest.raises(UsageError, match="Give a number"):
        schedule(0)
