"""From flags to batches: tokens, targets, counts, and when the cache is rebuilt."""

import json
import os
import pickle
import random
import re
from pathlib import Path

import pytest
import torch
from data_files import arguments, chat, write_jsonl
from tiny_tokenizers import CHATML, LLAMA3, tiny_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from common.base import UsageError
from common.data import load_text_data

BOS, EOS = 0, 1


def load(dataset, tokenizer=None, max_length=128, **flags):
    return load_text_data(arguments(dataset, max_length=max_length, **flags), tokenizer or tiny_tokenizer())


def pair_file(path, *pairs):
    return write_jsonl(path, [{"question": question, "answer": answer} for question, answer in pairs])


def token_rows(rows):
    return [rows.batch([index])["input_ids"][0].tolist() for index in range(len(rows))]


def targets(rows):
    labels = rows.batch(list(range(len(rows))))["labels"]
    return [tiny_tokenizer().decode(line[line != -100]) for line in labels]


def plain(text):
    return tiny_tokenizer()(text, add_special_tokens=False)["input_ids"]


def test_a_pair_without_a_template_ends_in_an_eos_target_though_eos_pads(tmp_path):
    tokenizer = tiny_tokenizer()
    data = load(pair_file(tmp_path / "a.jsonl", ("q", "x"), ("why", "yz")), tokenizer)
    batch = pickle.loads(pickle.dumps(data.train)).batch([0, 1])
    assert batch["input_ids"].tolist() == [[BOS, *plain("q\nx"), EOS, EOS, EOS, EOS], [BOS, *plain("why\nyz"), EOS]]
    assert batch["attention_mask"].tolist() == [[1] * 5 + [0] * 3, [1] * 8]
    assert batch["labels"].tolist() == [[-100] * 3 + [*plain("x"), EOS] + [-100] * 3, [-100] * 5 + [*plain("yz"), EOS]]
    assert {tensor.dtype for tensor in batch.values()} == {torch.int64}
    assert tokenizer.chat_template is None and data.eval is None
    assert data.report[-1].endswith("<s>q\\n⟦x</s>⟧")


@pytest.mark.parametrize(
    "row, template",
    [
        ({"prompt": "q", "response": "a"}, LLAMA3),
        ({"prompt": "<s>q", "response": "a</s>"}, None),
        ({"text": "<s>a</s>"}, None),
    ],
)
def test_one_bos_and_no_second_eos(tmp_path, row, template):
    (ids,) = token_rows(load(write_jsonl(tmp_path / "a.jsonl", [row]), tiny_tokenizer(template)).train)
    assert ids[0] == BOS and ids.count(BOS) == 1 and ids.count(EOS) == (0 if template else 1)


def test_train_on_prompt_makes_every_token_a_target(tmp_path):
    data = load(pair_file(tmp_path / "a.jsonl", ("q", "a")), tiny_tokenizer(CHATML), train_on_prompt=True)
    assert targets(data.train) == ["<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n"]


def test_one_conversation_gives_all_rows_the_default_template_which_is_saved(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "response": "a"}, {"messages": chat("r", "b")}])
    for _ in ("built", "cached"):
        tokenizer = tiny_tokenizer()
        rows = token_rows(load(path, tokenizer).train)
        tokenizer.save_pretrained(tmp_path / "export")
        exported = AutoTokenizer.from_pretrained(tmp_path / "export")
        assert rows == exported.apply_chat_template([chat("q", "a"), chat("r", "b")], return_dict=False)


def test_long_rows_are_truncated_or_dropped_and_counted(tmp_path):
    path = pair_file(tmp_path / "a.jsonl", ("q", "x"), ("q" * 50_000, "x"), ("q", "y" * 50_000), ("q", ""))
    data = load(path, max_length=8, eval_dataset=str(path))
    assert targets(data.train) == ["x</s>", "yyyyy"]
    assert data.dropped_rows == 2
    report = "\n".join(data.report)
    assert "Truncated 1 training row" in report and f"{path}, line 2: its prompt fills --max_length 8" in report
    assert data.eval.prompts([1])[1] == ["y" * 50_000]
    with pytest.raises(UsageError, match=r"No training row is left.*Raise --max_length"):
        load(path, max_length=3)


def test_prompts_end_before_the_last_answer_and_are_padded_on_the_left(tmp_path):
    tokenizer, conversations = tiny_tokenizer(CHATML), [chat("q", "a"), chat("q", "a", "r", "b")]
    rows = load(write_jsonl(tmp_path / "a.jsonl", [{"messages": one} for one in conversations]), tokenizer).train
    inputs, references = rows.prompts([0, 1])
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    expected = tokenizer.apply_chat_template(
        [one[:-1] for one in conversations], add_generation_prompt=True, padding=True
    )
    assert {key: value.tolist() for key, value in inputs.items()} == dict(expected)
    assert references == ["a", "b"]


def test_documents_are_joined_by_eos_and_cut_into_blocks(tmp_path):
    documents = ["the first one", "", "and the second one"]
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"type": "text_only", "instances": [{"text": text} for text in documents]}))
    rows = load(path, max_length=8).train
    stream = [BOS, *plain(documents[0]), EOS, BOS, *plain(documents[2]), EOS]
    assert token_rows(rows) == [stream[start : start + 8] for start in range(0, len(stream), 8)]
    assert "".join(targets(rows)) == "<s>the first one</s><s>and the second one</s>"


@pytest.mark.parametrize("style", [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.Metaspace()])
def test_a_long_text_gets_the_tokens_of_one_call(tmp_path, style):
    text = "".join(random.Random(0).choices(["the", "a", "band", " ", " ", ".", "\n", "\n\n", "é", "12"], k=70_000))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = style
    backend.train_from_iterator([text[:9000]], trainers.BpeTrainer(vocab_size=200, special_tokens=["</s>"]))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    rows = token_rows(load(tmp_path / "a.txt", tokenizer, 100_000, eval_dataset_size=0).train)
    assert rows == [[*backend.encode(text).ids, tokenizer.eos_token_id]]


def test_blocks_are_held_out_from_a_single_text(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text(" ".join(map(str, range(1000, 1200))))
    blocks, data = token_rows(load(path, max_length=10, eval_dataset_size=0).train), load(path, max_length=10)
    train, held_out = token_rows(data.train), token_rows(data.eval)
    assert len(held_out) == 5 and train == [block for block in blocks if block not in held_out]
    limited = load(path, max_length=10, max_train_samples=70, max_eval_samples=2, seed=1)
    assert (token_rows(limited.train), token_rows(limited.eval)) == (train[:70], held_out[:2])
    assert limited.fingerprint != data.fingerprint


def test_a_flat_list_of_messages_is_cut_into_rows_that_fit(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps(chat(*map(str, range(1200)), system="sys")))
    tokenizer = tiny_tokenizer(CHATML)
    rows = load(path, tokenizer, max_length=400, eval_dataset_size=0).train
    assert "".join(targets(rows)) == "".join(f"{number}<|im_end|>" for number in range(1, 1200, 2))
    assert all(tokenizer.decode(ids).startswith("<|im_start|>system\nsys") for ids in token_rows(rows))


@pytest.mark.parametrize("shape, end", [({"prompt": "q"}, "response"), ({}, "text")])
def test_named_evaluation_rows_that_train_are_not_scored_unless_all_do(tmp_path, shape, end):
    def scored(*words):
        files = {"train": ["one", "two"], "eval": words}
        train, named = (write_jsonl(tmp_path / name, [shape | {end: one} for one in files[name]]) for name in files)
        data = load(train, eval_dataset=str(named))
        return re.findall(r"\w\w+", " ".join(targets(data.eval))), [one for one in data.report if "also train" in one]

    assert scored("three") == (["three"], [])
    assert scored("three", "two") == (["three"], ["eval: 1 evaluation row(s) also train, and are not scored"])
    assert scored("two") == (["two"], [])
    assert "also train, so scores are too good" in scored("two", "one")[1][0]


def test_the_cache_follows_the_file_the_tokenizer_the_template_and_the_flags(tmp_path):
    path, cache = pair_file(tmp_path / "a.jsonl", ("question", "a")), tmp_path / "cache"

    def fingerprint(dataset=path, tokenizer=None, **flags):
        return load(dataset, tokenizer, cache_dir=str(cache), **flags).fingerprint

    first = fingerprint()
    written = {file: file.stat().st_mtime_ns for file in cache.rglob("*")}
    assert fingerprint(seed=1) == first
    assert {file: file.stat().st_mtime_ns for file in cache.rglob("*")} == written
    assert fingerprint(pair_file(tmp_path / "moved/b.jsonl", ("question", "a"))) == first

    extended = tiny_tokenizer()
    extended.add_tokens(["question"])
    others = [
        fingerprint(tokenizer=extended),
        fingerprint(chat_template=CHATML),
        fingerprint(chat_template=LLAMA3),
        fingerprint(train_on_prompt=True),
        fingerprint(max_length=11),
        fingerprint(prompt_column="answer", response_column="question"),
    ]
    status = path.stat()
    pair_file(path, ("question", "b"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len({first, *others, fingerprint()}) == 8


def test_skipped_rows_are_counted_and_a_stray_first_row_does_not_decide_the_kind(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "title"}, *[{"prompt": "q", "response": "a"}] * 2, {"x": 1}])
    for _ in ("built", "cached"):
        data = load(path, skip_bad_rows=True)
        assert (targets(data.train), data.dropped_rows) == (["a</s>"] * 2, 2)
        assert any(line.startswith("Skipped 2 bad training row(s)") for line in data.report)


@pytest.mark.parametrize(
    "rows, flags, message",
    [
        ([{"text": "words"}], {"eval_generate": True}, "--eval_generate has no effect on plain text"),
        ([{"text": "words"}], {"train_on_prompt": True}, "--train_on_prompt has no effect on plain text"),
        ([{"text": "words"}], {"chat_template": CHATML}, "--chat_template has no effect on plain text"),
        ([{"input": "q", "output": "a"}], {"eval_steps": 5}, "--eval_steps has no effect with too few rows"),
        ([{"input": "q", "output": "a"}, {"text": "words"}], {}, "line 2: the row is plain text"),
        ([{"x": 1}, {"x": 2}], {"skip_bad_rows": True}, "All the training rows were skipped.*columns 'x'"),
        ([], {}, "has no training rows"),
    ],
)
def test_what_cannot_apply_is_refused(tmp_path, rows, flags, message):
    with pytest.raises(UsageError, match=message):
        load(write_jsonl(tmp_path / "a.jsonl", rows), **flags)


def test_the_demo_holds_out_questions_whose_answers_it_teaches_and_prints_nothing(capfd):
    data = load("demo", max_length=256)
    assert (len(data.train), len(data.eval), data.dropped_rows) == (152, 8, 0)
    assert set(targets(data.eval)) <= set(targets(data.train))
    assert not any(line.startswith("warning") for line in data.report)
    assert capfd.readouterr() == ("", "")


def test_each_example_in_the_docs_loads(tmp_path):
    page = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
    shapes = re.findall(r"^\| [^|]+ \| `([\[{].*)` \|$", page, re.MULTILINE)
    assert len(shapes) == 9
    for shape in shapes:
        (tmp_path / "a.json").write_text(shape)
        assert targets(load(tmp_path / "a.json", max_length=512).train)[0].endswith(("4</s>", ".</s>"))
