"""What --dataset may name, and which of its rows train and evaluate."""

import json
import os
import re
from dataclasses import replace

import datasets
import pytest
from data_files import arguments, chat, examples, pairs, write_jsonl
from runs import run

from common.base import UsageError
from common.data.prepare import row_hashes, split_rows
from common.data.read.data_sets import open_data


def selections(args, images=False):
    (train,), named = open_data(args, list, images)
    held_out = named[0] if named else None
    if train.holds_out:
        train, held_out = split_rows(train, row_hashes(train, None), args.eval_dataset_size)
    return replace(train, limit=args.max_train_samples), held_out and replace(held_out, limit=args.max_eval_samples)


def rows(*names):
    return [{"prompt": str(name), "response": "a"} for name in names]


def split(dataset, **flags):
    args = arguments(dataset, **flags)
    parts = selections(args)
    return [part and [one.messages[0]["content"] for _, one in part.examples()] for part in parts]


def test_a_folder_gives_its_data_files_in_natural_order(tmp_path):
    (tmp_path / "part10.json").write_text(json.dumps({"type": "text2text", "instances": [{"input": 10, "output": 1}]}))
    write_jsonl(tmp_path / "part2.jsonl", rows(2))
    write_jsonl(tmp_path / "sub/more.jsonl", rows("sub"))
    for other in ("README.md", "LICENSE.txt", "._part2.jsonl", "dataset_info.json", "picture.png"):
        (tmp_path / other).write_text("not data")
    assert split(tmp_path, eval_dataset_size=0) == [["2", "10", "sub"], None]


def test_a_folder_does_not_train_on_its_test_files(tmp_path):
    folder = tmp_path / "set [1]"
    for name in ("train-0", "train-1", "test", "contest"):
        write_jsonl(folder / f"{name}.jsonl", rows(name))
    assert split(folder, eval_dataset=str(folder)) == [["contest", "train-0", "train-1"], ["test"]]
    assert split(folder, dataset_split="test", eval_dataset_split="train") == [["test"], ["train-0", "train-1"]]
    assert split(folder, eval_dataset_split="contest") == [["train-0", "train-1"], ["contest"]]
    assert split(folder / "t*.jsonl", eval_dataset_size=0)[0] == ["test", "train-0", "train-1"]
    with pytest.raises(UsageError, match="--dataset_split dev: no file"):
        split(folder, dataset_split="dev")


@pytest.mark.parametrize(
    "held_out",
    [
        *("test.jsonl", "Dev_Set-2.jsonl", "val/blood.jsonl", "faq_test.jsonl", "test-00000-of-00001-a09b74b3.jsonl"),
        *("testing.jsonl", "held-out.jsonl", "faq_holdout.jsonl", "Evaluation/blood.jsonl"),
    ],
)
def test_a_name_that_plainly_is_a_split_is_left_out(tmp_path, held_out):
    for name in ("faq_train.jsonl", held_out):
        write_jsonl(tmp_path / name, rows(name))
    assert split(tmp_path, eval_dataset=str(tmp_path)) == [["faq_train.jsonl"], [held_out]]


@pytest.mark.parametrize("doubtful", ["blood_test_faq.jsonl", "dev_tools.jsonl", "eval harness/notes.jsonl"])
@pytest.mark.parametrize("other", ["rows.jsonl", "test.jsonl"])
def test_a_doubtful_name_is_refused_unless_it_is_alone(tmp_path, doubtful, other):
    write_jsonl(tmp_path / doubtful, rows(1))
    assert split(tmp_path)[0] == ["1"]
    write_jsonl(tmp_path / other, rows(1))
    with pytest.raises(
        UsageError, match=re.escape(f"unclear from its name whether {os.path.normpath(doubtful)} is held out")
    ):
        split(tmp_path)
    assert len(pairs(tmp_path / "**/*.jsonl")) == 2


def test_scores_and_plans_inside_the_data_folder_are_not_data(flags, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", rows(1))
    write_jsonl(tmp_path / "plans/summary.json", rows(2))  # the user's own
    scoring = {"eval_only": True, "eval_generate": True, "max_eval_samples": 2}
    run("train_lisa", **flags | scoring, output_dir=tmp_path / "scores")
    run("train_lisa", **flags, dry_run=True, output_dir=tmp_path / "plans")
    assert (tmp_path / "scores/generations/step-0.jsonl").exists() and (tmp_path / "plans/plan.json").exists()
    assert pairs(tmp_path) == pairs(tmp_path / "**/*.json*") == [("2", "a"), ("1", "a")]


def test_saved_data_sets(tmp_path):
    parts = {"train": datasets.Dataset.from_list(rows(1, 2)), "test": datasets.Dataset.from_list(rows(3))}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    assert split(tmp_path, eval_dataset=str(tmp_path)) == [["1", "2"], ["3"]]
    assert split(tmp_path / "test", eval_dataset_size=0)[0] == ["3"]
    with pytest.raises(UsageError, match=r"has the splits train, test. Choose one with --eval_dataset_split"):
        split(tmp_path, eval_dataset_split="dev")


def test_hub_ids_pass_their_config_and_split_and_leave_images_undecoded(monkeypatch):
    features = datasets.Features({"image": datasets.Image(), "caption": datasets.List(datasets.Value("string"))})
    data = datasets.Dataset.from_dict({"image": [{"bytes": b"raw", "path": None}], "caption": [["x", "y"]]}, features)
    calls = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *given, split, **_: calls.append((*given, split)) or data)
    (caption,) = examples("org/name", images=True, dataset_config="main", dataset_split="train[:5]")
    assert (caption.images, caption.captions) == ([b"raw"], ["x", "y"])
    assert calls == [("org/name", "main", "train[:5]")]


def test_arrow_does_not_add_one_tool_calls_arguments_to_another(tmp_path):
    def row(**given):
        return {"messages": [*chat("q"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": given}]}]}

    datasets.Dataset.from_list([row(a=1), row(b="x")]).to_parquet(tmp_path / "a.parquet")
    calls = [one.messages[1]["tool_calls"][0]["function"]["arguments"] for one in examples(tmp_path / "a.parquet")]
    assert calls == [{"a": 1}, {"b": "x"}]


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="older releases refuse such a file")
def test_columns_that_datasets_stored_as_json_are_decoded(tmp_path):
    mixed = [{"messages": chat("q", "1.50")}, {"messages": chat([{"type": "text", "text": "r"}], "b")}]
    features = datasets.Features({"messages": [{"role": datasets.Value("string"), "content": datasets.Json()}]})
    data = datasets.Dataset.from_list(mixed, features)
    data.save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "a.parquet")
    assert pairs(tmp_path / "saved") == pairs(tmp_path / "a.parquet") == [("q", "1.50"), ("r", "b")]


def test_an_internvl_meta_file_gives_roots_and_repeats(tmp_path):
    write_jsonl(tmp_path / "one.jsonl", [row | {"image": "i.png"} for row in rows(1, 2, 3)])
    write_jsonl(tmp_path / "two.jsonl", rows(4, 5, 6, 7))
    meta = {
        "one": {"root": "pictures/", "annotation": "one.jsonl", "repeat_time": 2, "length": 3},
        "two": {"root": "", "annotation": str(tmp_path / "two.jsonl"), "repeat_time": 0.5},
    }
    (tmp_path / "meta.json").write_text(json.dumps(meta, indent=2))

    def read(**flags):
        args = arguments(tmp_path / "meta.json", **flags)
        parts = selections(args, images=True)
        return [[(one.messages[0]["content"][-1]["text"], one.images) for _, one in p.examples()] for p in parts if p]

    (train,) = read(eval_dataset_size=0)
    assert train == [(name, [tmp_path / "pictures/i.png"]) for name in "112233"] + [("4", []), ("5", [])]
    train, held_out = read(eval_dataset_size=3)
    assert len(held_out) == 3 and not any(row in train for row in held_out)


def test_repeats_that_cannot_be_honoured_are_refused(tmp_path):
    (tmp_path / "book.txt").write_text("Once upon a time.")
    (tmp_path / "meta.json").write_text(json.dumps({"book": {"root": "", "annotation": "book.txt", "repeat_time": 2}}))
    (train,), _ = open_data(arguments(tmp_path / "meta.json"), list)
    with pytest.raises(UsageError, match="repeat_time"):
        list(train.examples())


@pytest.mark.parametrize(
    "name, flags, message",
    [
        ("missing.jsonl", {}, "no such file or folder"),
        ("./missing", {}, "no such file or folder"),
        ("*.csv", {}, "no such file or folder"),
        ("json", {}, "no such file or folder"),
        ("org/missing", {}, "did not load from the Hub"),
        ("empty", {}, "holds no .json"),
        ("a.jsonl", {"dataset_config": "main"}, "--dataset_config has no effect"),
        ("a.jsonl", {"dataset_split": "train"}, "--dataset_split has no effect"),
        ("a.jsonl", {"eval_dataset_split": "test"}, "--eval_dataset_split has no effect"),
        ("a.jsonl", {"eval_dataset_size": 2}, "leaves none of the 2 rows"),
        ("demo", {"encoding": "cp1252"}, "--encoding has no effect"),
    ],
)
def test_wrong_names_and_flags(tmp_path, monkeypatch, name, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_jsonl(tmp_path / "a.jsonl", rows(1, 2))
    with pytest.raises(UsageError, match=message):
        split(name, **flags)


@pytest.mark.parametrize(
    "total, size, held", [(19, None, 0), (100, None, 5), (6000, None, 256), (50, 0.1, 5), (9, 1, 1)]
)
def test_held_out_rows_are_a_fixed_part_of_the_file(tmp_path, total, size, held):
    path = write_jsonl(tmp_path / "a.jsonl", rows(*range(total)))
    train, held_out = split(path, eval_dataset_size=size)
    assert len(held_out) == held
    assert sorted(map(int, train + held_out)) == list(range(total))
    limited = split(path, eval_dataset_size=size, seed=7, max_train_samples=6, max_eval_samples=2)
    assert limited == [train[:6], held_out[:2]]


def test_rows_past_the_limit_are_not_parsed(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*rows(1, 2), {"bad": 1}])
    assert split(path, max_train_samples=2)[0] == ["1", "2"]
    with pytest.raises(UsageError, match="line 3"):
        pairs(path)
