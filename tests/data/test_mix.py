"""Several data sets train together, and each has its own rows and held-out loss."""

import json
import pickle
import re
from collections import Counter

import datasets
import pytest
import torch
from accelerate import Accelerator
from data_files import chat, write_jsonl
from runs import assert_same_weights, run
from tiny_tokenizers import tiny_tokenizer
from tiny_vlms import tiny_processor
from transformers import AutoModelForCausalLM, AutoTokenizer

import train_vlm_layerdecay
from common.args import parse_args
from common.base import UsageError
from common.data import load_text_data, load_vision_data, training_steps


def parse(*words, **flags):
    for name, values in flags.items():
        for value in values if isinstance(values, list) else [values]:
            words += (f"--{name}", value)
    words = ["--model_name_or_path", "model", "--output_dir", "out", "--max_length", "128", *map(str, words)]
    return parse_args(train_vlm_layerdecay.Arguments, words)


def pair_file(path, letter, count):
    return write_jsonl(path, [{"prompt": "q", "response": f"{letter}{number}"} for number in range(count)])


def targets(batch, tokenizer=None):
    return [(tokenizer or tiny_tokenizer()).decode(line[line != -100]) for line in batch["labels"]]


def every_target(rows):
    return targets(rows.batch(list(range(len(rows)))))


def test_a_flag_given_twice_drops_nothing_in_silence(tmp_path, capsys):
    assert parse(dataset="a").dataset == "a"
    rules = [{"pattern": "a", "tower": "vision"}, {"pattern": "b", "tower": "language"}]
    args = parse(
        "--dataset_path=c",
        dataset=["a", "b"],
        dataset_weights=["1,2", 3],
        report_to=["tensorboard", "wandb"],
        layer_rules=[json.dumps([rule]) for rule in rules],
        lr_scheduler_kwargs=['{"a": 1}', '{"b": 2}'],
        seed=[1, 2],
    )
    assert (args.dataset, args.dataset_weights, args.report_to) == (["c", "a", "b"], [1, 2, 3], "tensorboard,wandb")
    assert (args.layer_rules, args.lr_scheduler_kwargs, args.seed) == (rules, {"a": 1, "b": 2}, 2)
    assert "--seed is given 2 times, and only the last value, 2, is used" in capsys.readouterr().err
    (tmp_path / "c.yaml").write_text("dataset: [a, b]\ndataset_weights: [0.9, 0.1]\neval_dataset: [c]")
    args = parse(config=tmp_path / "c.yaml")
    assert (args.dataset, args.dataset_weights, args.eval_dataset) == (["a", "b"], [0.9, 0.1], "c")


@pytest.mark.parametrize(
    "words, message",
    [
        (["--dataset_weights", 1, 2, 3], "--dataset_weights has 3 values for 2 data sets"),
        (["--dataset_weights", 1, 0], "--dataset_weights must be above 0"),
        (["--text_column", "body"], "--text_column body applies to none"),
        (["--dataset_split", "train"], "--dataset_split has no effect"),
        (["--dataset_split", "a", "--dataset_split", "b", "--dataset_split", "c"], "3 values for 2 data set"),
    ],
)
def test_flags_that_cannot_apply_are_refused(tmp_path, words, message):
    files = [pair_file(tmp_path / f"{letter}.jsonl", letter, 2) for letter in "ab"]
    with pytest.raises(UsageError, match=message):
        load_text_data(parse(*words, dataset=files), tiny_tokenizer())


def test_chat_rows_train_beside_plain_text_each_as_it_would_alone(tmp_path):
    table = write_jsonl(tmp_path / "table.jsonl", [{"en": "cat", "fr": "chat"}])
    talk = write_jsonl(tmp_path / "talk.jsonl", [{"messages": chat("q", "a", "r", "b")}])
    (tmp_path / "book.txt").write_text("Once upon a time")
    args = parse(dataset=[table, tmp_path / "book.txt", talk], prompt_column="en", response_column="fr")
    tokenizer = tiny_tokenizer()
    data = load_text_data(args, tokenizer)
    rows = pickle.loads(pickle.dumps(data.train))
    assert every_target(rows) == ["chat</s>", "<s>Once upon a time</s>", "a</s>b</s>"]
    # One data set needs the default template, so the other's pair gets it too.
    assert rows.batch([0])["input_ids"].tolist() == tokenizer.apply_chat_template([chat("cat", "chat")])["input_ids"]
    assert data.sources == {name: {"train_rows": 1, "rows_per_epoch": 1} for name in ("table", "book", "talk")}


def test_a_config_and_a_split_reach_the_data_sets_that_have_them(tmp_path, monkeypatch):
    calls, table = [], datasets.Dataset.from_list([{"prompt": "q", "response": "hub"}])
    monkeypatch.setattr(datasets, "load_dataset", lambda *given, split, **_: calls.append((*given, split)) or table)
    own = pair_file(tmp_path / "own.jsonl", "a", 1)
    flags = {"dataset_config": "main", "dataset_split": "train", "eval_dataset_split": "test"}
    data = load_text_data(parse(dataset=["org/one", own], **flags), tiny_tokenizer())
    assert (every_target(data.train), every_target(data.eval)) == (["hub</s>", "a0</s>"], ["hub</s>"])
    load_text_data(parse(dataset=["org/one", "org/two"], dataset_config=["none", "b"]), tiny_tokenizer())
    assert calls == [
        ("org/one", "main", "train"),
        ("org/one", "main", "test"),
        ("org/one", None, None),
        ("org/two", "b", None),
    ]


def test_a_data_set_without_the_named_split_holds_out_rows_of_its_own(tmp_path):
    for name in ("train", "test"):
        write_jsonl(tmp_path / f"book/{name}.jsonl", [{"text": name}])
    files = [tmp_path / "book", pair_file(tmp_path / "own.jsonl", "a", 20)]
    data = load_text_data(parse(dataset=files, eval_dataset_split="test"), tiny_tokenizer())
    counts = {name: (rows["train_rows"], rows["eval_rows"]) for name, rows in data.sources.items()}
    assert counts == {"book": (1, 1), "own": (19, 1)}


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    files = [pair_file(tmp_path / name, "a", 1) for name in ("sums/train.jsonl", "chat/train.jsonl", "own.jsonl")]
    assert list(load_text_data(parse(dataset=files), tiny_tokenizer()).sources) == ["sums_train", "chat_train", "own"]


def test_a_mixed_run_overwrites_its_folder_but_none_of_its_data(flags, tmp_path, refusal):
    flags = flags | {"max_steps": 1, "overwrite_output_dir": True, "output_dir": tmp_path / "out", "dataset": None}
    inside = pair_file(tmp_path / "out/checkpoint-7/b.jsonl", "b", 1)
    (tmp_path / "mix.json").write_text(json.dumps({"dataset": ["demo", str(inside)]}))
    assert "would delete --dataset" in refusal("train_lisa", **flags, config=tmp_path / "mix.json")
    (tmp_path / "mix.json").write_text(json.dumps({"dataset": ["demo", str(inside.rename(tmp_path / "b.jsonl"))]}))
    assert not (run("train_lisa", **flags, config=tmp_path / "mix.json", max_length=128) / "checkpoint-7").exists()


def test_scoring_alone_speaks_of_no_training_rows(tmp_path):
    files = [pair_file(tmp_path / f"{letter}.jsonl", letter, 2) for letter in "ab"]
    report = "\n".join(load_text_data(parse("--eval_only", eval_dataset=files), tiny_tokenizer()).report)
    assert "Data: 4 to evaluate on" in report and not re.search("to train on|in training", report)


def test_weights_set_the_shares_and_every_row_gets_its_turn(tmp_path):
    files = [pair_file(tmp_path / "a.jsonl", "a", 3), pair_file(tmp_path / "b.jsonl", "b", 9)]

    def epochs(*weights):
        args = parse(*weights, dataset=files, per_device_train_batch_size=12)
        data, tokenizer = load_text_data(args, tiny_tokenizer()), tiny_tokenizer()
        steps = training_steps(data.train, args, Accelerator(), 0, 3)
        return data.fingerprint, [Counter(targets(step.batches[0].inputs, tokenizer)) for step in steps]

    even, plain = epochs()
    assert all(len(epoch) == 12 for epoch in plain)
    uneven, weighted = epochs("--dataset_weights", 3, 1)
    assert all([epoch[f"a{number}</s>"] for number in range(3)] == [3, 3, 3] for epoch in weighted)
    assert [sum(epoch[f"b{number}</s>"] for epoch in weighted) for number in range(9)] == [1] * 9
    assert even != uneven


def test_each_source_has_its_own_held_out_loss_and_the_run_resumes(flags, tmp_path):
    text = tmp_path / "book.txt"
    text.write_text("so so 12 + 7 is 19. " * 3)
    flags = flags | {"max_steps": 2, "save_steps": 1, "eval_generate": True, "max_new_tokens": 1}
    lists = {
        "dataset": [str(flags.pop("dataset")), str(text)],
        "eval_dataset": [str(flags.pop("eval_dataset")), str(text)],
    }
    (tmp_path / "mix.json").write_text(json.dumps(lists | {"dataset_weights": [1, 1]}))
    out = run("train_lisa", **flags, config=tmp_path / "mix.json", output_dir=tmp_path / "out")
    summary = json.loads((out / "summary.json").read_text())
    assert summary["sources"]["book"] == {"train_rows": 1, "rows_per_epoch": 11, "eval_rows": 1}

    tokenizer = AutoTokenizer.from_pretrained(out)
    ids = torch.tensor([[*tokenizer(text.read_text())["input_ids"], tokenizer.eos_token_id]])
    expected = AutoModelForCausalLM.from_pretrained(out)(ids, labels=ids).loss.item()
    assert summary["eval_book_loss"] == pytest.approx(expected, rel=1e-4)
    low, high = sorted([summary["eval_book_loss"], summary["eval_eval_loss"]])
    assert low < summary["eval_loss"] < high and "eval_book_loss_before" in summary

    again = {"config": out / "run_config.yaml", "resume_from_checkpoint": out / "checkpoint-1"}
    assert_same_weights(out, run("train_lisa", **again, output_dir=tmp_path / "again"))


def test_images_of_two_data_sets_share_a_batch(vision_flags):
    args = parse(dataset=[vision_flags("llava")["dataset"], vision_flags("clip")["dataset"]], task="chat")
    processor = tiny_processor("llava")
    batch = load_vision_data(args, processor).train.batch([0, 10])
    assert (targets(batch, processor), len(batch["pixel_values"])) == (["red<eos>", "green x<eos>"], 2)


def test_retrieval_scores_each_source(vision_flags, tmp_path):
    flags = vision_flags("clip") | {"max_steps": 1, "save_steps": 0}
    rows = str(flags.pop("eval_dataset"))
    (tmp_path / "mix.json").write_text(json.dumps({"eval_dataset": [rows, "demo"], "max_eval_samples": 9}))
    mixed = run("train_vlm_layerdecay", **flags, config=tmp_path / "mix.json", output_dir=tmp_path / "mixed")
    alone = run("train_vlm_layerdecay", **flags, eval_dataset=rows, output_dir=tmp_path / "alone")
    mixed, alone = (json.loads((out / "summary.json").read_text()) for out in (mixed, alone))
    assert mixed["eval_clip_loss"] == pytest.approx(alone["eval_loss"])
