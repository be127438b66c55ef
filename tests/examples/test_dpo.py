"""examples/train_dpo.py, against TRL's trainer."""

import json
import math
from pathlib import Path

import pytest
import torch
from data_files import arguments, chat
from runs import (
    ROOT,
    TRAIN_ROWS,
    assert_ends_as_released,
    assert_same_run,
    assert_same_weights,
    metrics,
    run,
    run_ranks,
    saved_weights,
    summary,
)
from tiny_models import tiny_model, write_rows
from tiny_tokenizers import LLAMA3, tiny_tokenizer

from common.base import UsageError
from examples.preference_pairs import load_pairs

CASES = Path(__file__).parents[1] / "cases"
SCRIPT = "examples.train_dpo"
PAIRS = [
    {"prompt": row["question"], "chosen": row["answer"], "rejected": "no" * (1 + n % 3)}
    for n, row in enumerate(TRAIN_ROWS[:7])
]
EVERYTHING = {"max_instant_params": 0, "train_embeddings": True, "lisa_step_interval": None}
RECIPE = {"config": ROOT / "configs/recommended.yaml", "lisa_step_interval": None, "adam_epsilon": None}


def as_messages(pair):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": role, "content": pair[key]}] for key, role in roles.items()}


@pytest.fixture(scope="module")
def pairs(flags, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", PAIRS)
    more = {"dataset": rows, "eval_dataset": rows, "chat_template": LLAMA3, "adam_epsilon": 1e-4, "max_steps": 4}
    return flags | more | {"lisa_step_interval": 1, "save_steps": 2, "beta": 0.3}


@pytest.fixture(scope="module")
def whole(pairs, tmp_path_factory):
    return run(SCRIPT, **pairs, output_dir=tmp_path_factory.mktemp("dpo"))


@pytest.mark.parametrize("turns", [{"lisa_n_layers": 4}, EVERYTHING], ids=["blocks", "layers and embeddings"])
def test_losses_and_weights_equal_trls(pairs, tmp_path, turns):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    out = run(SCRIPT, **pairs | turns | {"per_device_train_batch_size": 7}, output_dir=tmp_path / "ours")

    model, tokenizer = tiny_model("llama"), tiny_tokenizer(LLAMA3)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".layers." in name or turns is EVERYTHING)
    same = {name: pairs[name] for name in ("beta", "learning_rate", "adam_epsilon", "max_steps", "logging_steps")}
    plain = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
    }
    config = trl.DPOConfig(tmp_path / "trl", per_device_train_batch_size=7, **same, **plain)
    rows = datasets.Dataset.from_list(list(map(as_messages, PAIRS)))
    trainer = trl.DPOTrainer(model, tiny_model("llama"), config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    theirs = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert [line["loss"] for line in metrics(out)] == pytest.approx(theirs, abs=1e-5) and theirs[-1] < 0.5 * theirs[0]
    torch.testing.assert_close(saved_weights(out), model.state_dict(), rtol=0, atol=1e-5)


def test_a_resumed_run_keeps_the_first_models_reference(pairs, whole, tmp_path):
    assert summary(whole)["eval_loss_before"] == pytest.approx(0.693147) and summary(whole)["eval_accuracy"] == 1
    assert_same_run(whole, run(SCRIPT, **pairs, resume_from_checkpoint=whole / "checkpoint-2", output_dir=tmp_path))


def test_the_recipe_gives_the_same_within_a_memory_limit_after_a_resume_and_on_two_ranks(pairs, tmp_path):
    flags = pairs | RECIPE
    whole = run(SCRIPT, **flags, output_dir=tmp_path / "whole")
    assert metrics(whole)[0]["loss"] == pytest.approx(math.log(2)) and summary(whole)["eval_loss"] < 0.5
    before, after = saved_weights(flags["model_name_or_path"]), saved_weights(whole)
    assert not before["lm_head.weight"].equal(after["lm_head.weight"])
    flags |= {"resume_from_checkpoint": whole / "checkpoint-2"}
    assert_same_run(whole, run(SCRIPT, **flags, output_dir=tmp_path / "resumed"))
    small = {"per_device_train_batch_size": 2, "max_memory": "4GB", "frozen_device": "disk", "max_batch_tokens": 1}
    two = run_ranks(SCRIPT, **pairs | RECIPE | small, output_dir=tmp_path / "two")
    assert_same_weights(whole, two, 2e-5)


@pytest.mark.parametrize(
    "change, message",
    [
        (RECIPE | {"learning_rate": None}, "Give a number"),
        (RECIPE | {"lisa_n_layers": 1}, "--lisa_n_layers has no effect"),
        ({"train_embeddings": True}, "--train_embeddings has no effect"),
        ({"frozen_dtype": "nf4"}, "--frozen_device"),
    ],
)
def test_flags_that_cannot_work_are_refused(pairs, tmp_path, refusal, change, message):
    assert message in refusal(SCRIPT, **pairs | change, output_dir=tmp_path)


def test_a_checkpoint_of_version_0_1_resumes_from_its_command(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/released/028660e")
    released = Path("runs/dpo")
    command = {"model_name_or_path": "models/llama", "dataset": "data/pairs.jsonl", "eval_dataset_size": 2}
    command |= {"max_steps": 6, "per_device_train_batch_size": 3, "learning_rate": 1e-3, "adam_epsilon": 1e-4}
    command |= {"lisa_step_interval": 2, "logging_steps": 1, "report_to": "none"}
    for name, flags in {"command": command, "config": {"config": released / "run_config.yaml"}}.items():
        out = run(SCRIPT, **flags, resume_from_checkpoint=released / "checkpoint-3", output_dir=tmp_path / name)
        assert_ends_as_released(released, out, tolerance=2e-5)


@pytest.mark.parametrize("fsdp", [False, True])
def test_two_ranks_equal_one(pairs, whole, tmp_path, fsdp):
    layout = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "fsdp": fsdp}
    assert_same_weights(whole, run_ranks(SCRIPT, **pairs | layout, output_dir=tmp_path / "out"), 2e-5)


def test_whole_conversations_and_skipped_rows_give_the_same_pairs(pairs, whole, tmp_path):
    rows = [{side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")} for pair in map(as_messages, PAIRS)]
    rows[1:1] = [PAIRS[0] | {"chosen": " "}, PAIRS[1] | {"rejected": None}]
    more = {"dataset": write_rows(tmp_path / "rows.jsonl", rows), "skip_bad_rows": True}
    assert_same_weights(whole, run(SCRIPT, **pairs | more, output_dir=tmp_path / "out"))


def test_before_any_update_the_policy_is_the_reference(pairs, model_folder, tmp_path):
    flags = pairs | {"model_name_or_path": model_folder("wide"), "learning_rate": 0}  # it has attention dropout
    assert [line["loss"] for line in metrics(run(SCRIPT, **flags, output_dir=tmp_path / "out"))] == pytest.approx(
        [math.log(2)] * 4, abs=1e-5
    )


def loaded(path, **flags):
    """The data, and the text of each pair's two rows."""
    tokenizer = tiny_tokenizer("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    data = load_pairs(arguments(path, **flags), tokenizer, None)
    batches = (data.train.batch([index]) for index in range(len(data.train)))
    rows = [zip(batch["input_ids"], batch["attention_mask"], strict=True) for batch in batches]
    return data, [[tokenizer.decode(ids[mask == 1]).replace("</s>", "|") for ids, mask in pair] for pair in rows]


def test_a_pair_is_read_as_any_other_row(tmp_path):
    assert loaded(CASES / "dpo_input_column.jsonl")[1] == [
        ["Halve the number.\n18|9|", "Halve the number.\n18|6|"],
        [f"When does it leave?\nThe ferry leaves at nine.|At {time}.|" for time in ("nine", "noon")],
    ]
    assert loaded(CASES / "dpo_conversations_column.jsonl")[1] == [["Half of 18?|9|", "Half of 18?|6|"]]
    whole = {"chosen": chat("h", "i", "q", "a", system="s"), "rejected": chat("h", "i", "q", "b", system="s")}
    rows = [
        {"Instruction": "q", "history": [["h", "i"]], "system_prompt": "s", "Chosen": "a", "Rejected": "b"},
        {"prompt": "q", "messages": whole["chosen"], "score_rejected": 1, "label": 0, **whole},
        {"messages": whole["chosen"], "rejected_response": "b"},
    ]
    assert loaded(write_rows(tmp_path / "a.jsonl", rows))[1] == [["s|h|i|q|a|", "s|h|i|q|b|"]] * 3


@pytest.mark.parametrize(
    "columns, message",
    [({"image": "a.png"}, "has an image"), ({"reasoning": "r"}, "either answer"), ({"weight": 0.5}, "cannot weigh")],
)
def test_what_a_pair_cannot_use_is_refused(tmp_path, columns, message):
    with pytest.raises(UsageError, match=message):
        loaded(write_rows(tmp_path / "a.jsonl", [PAIRS[0] | columns]))


@pytest.mark.parametrize(
    "row, message",
    [
        ({"prompt": "q", "rejected": chat("r", "b")}, "different questions"),
        ({"instruction": "Be brief.", "rejected": chat("q", "b")}, "`instruction` belongs to the prompt"),
    ],
)
def test_conversations_that_would_lose_part_of_their_prompt_are_refused(tmp_path, row, message):
    with pytest.raises(UsageError, match=message):
        loaded(write_rows(tmp_path / "a.jsonl", [row | {"chosen": chat("q", "a")}]))


def test_cut_answers_are_counted_and_equal_ones_dropped(tmp_path):
    long = json.loads((CASES / "dpo_long_rejected.jsonl").read_text())
    rows = [long | {"chosen": long["rejected"][:-1] + "9"}, long]
    data, texts = loaded(write_rows(tmp_path / "a.jsonl", rows), max_length=32)
    assert [chosen for chosen, _ in texts] == ["Half of 18?|9|"] and data.dropped_rows == 1
    report = "\n".join(data.report)
    assert "Rejected answers: Truncated 2" in report and "Dropped 1 training pair(s)" in report


def test_a_pair_with_one_bad_answer_is_skipped_whole(tmp_path):
    broken, good = [{"role": "oracle", "content": "x"}], {"prompt": "q", "chosen": "a", "rejected": "b"}
    rows = [good | {"chosen": broken, "rejected": "c"}, good | {"chosen": "d", "rejected": broken}, good]
    data, texts = loaded(write_rows(tmp_path / "a.jsonl", rows), skip_bad_rows=True)
    assert (texts, data.dropped_rows) == ([["q|a|", "q|b|"]], 2)


def test_the_plan_counts_both_rows_and_the_scripts_point_here(pairs, tmp_path, refusal):
    pairs = pairs | {"chat_template": "default"}  # with a new end token, LISA would also train that token's rows
    ours = json.loads((run(SCRIPT, **pairs, dry_run=True, output_dir=tmp_path / "pairs") / "plan.json").read_text())
    assert ours["longest_row"] < 128  # the data's, and not the model's limit
    flags = {key: value for key, value in pairs.items() if key != "beta"}
    twice = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 16, "freeze_embeddings": True}
    twice |= {"dataset": None, "max_length": ours["longest_row"]}
    rows = run("train_lisa", **flags | twice, dry_run=True, output_dir=tmp_path / "rows")
    assert ours["phases"] == json.loads((rows / "plan.json").read_text())["phases"]
    assert "examples/train_dpo.py" in refusal("train_lisa", **flags, output_dir=tmp_path / "refused")


@pytest.mark.parametrize(("interval", "draws"), [(None, 4), (10, 1)])
def test_only_an_interval_that_is_not_given_is_shortened(pairs, tmp_path, interval, draws):
    job = pairs | {"lisa_step_interval": interval, "lisa_n_layers": 1, "sampler": "shuffle"}
    out = run(SCRIPT, **job, output_dir=tmp_path)
    assert len({tuple(line["active"]) for line in metrics(out)}) == draws
