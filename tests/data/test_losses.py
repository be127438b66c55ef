"""Where the guess would lose part of a row, the data is refused, and the flags that the refusal prints read it."""

import base64
import io
import os
import re
import shutil

import pytest
from data_files import arguments, chat, examples, pairs, selection, write_jsonl
from PIL import Image
from runs import needs_posix, split_command
from tiny_tokenizers import tiny_tokenizer

from common.args import TrainingArguments
from common.base import UsageError
from common.data import load_text_data
from common.data.read.losses import find_loss

QA = {"question": "q", "answer": "a"}
PNG = io.BytesIO()
Image.new("RGB", (8, 8)).save(PNG, "PNG")
BASE64 = base64.b64encode(PNG.getvalue()).decode()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "red.png").write_bytes(PNG.getvalue())
    return tmp_path / "a.jsonl"


def advised(message):
    """The first run of flags with values in a message."""
    words = split_command(re.search(r"""(--\w+ ('[^']*'|"[^"]*"|\w+) ?)+(?=, or| would|$)""", message)[0])
    return {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}


def explained(column, cell, count=4, instruction="Explain."):
    return [{"id": n, "instruction": instruction, column: cell.format(n), "output": f"a{n}"} for n in range(count)]


@pytest.mark.parametrize(
    "rows, first",
    [
        (explained("code", "print({})"), ("Explain.\nprint(0)", "a0")),
        (explained("support", "Tides turn at {}."), ("Explain.\nTides turn at 0.", "a0")),
        (explained("句子", "今天是星期{}"), ("Explain.\n今天是星期0", "a0")),
        (explained("code", "x({})", 1, "Fix this code."), ("Fix this code.\nx(0)", "a0")),
        (explained("review", "It is {}.", 600) * 2, ("Explain.\nIt is 0.", "a0")),
        ([row | {"output": "bad"} for row in explained("review", "It is {}.", 500)], ("Explain.\nIt is 0.", "bad")),
        (explained("code", "", 600) + explained("code", "f({})"), ("Explain.\n", "a0")),
        (explained("topic", "tide {}", 4, "Write a poem."), ("Write a poem.\ntide 0", "a0")),
        (explained("number", "10{}", 4, "Spell the number."), ("Spell the number.\n100", "a0")),
        (explained("language", "L{}", 2, "Greet in this language.") * 2, ("Greet in this language.\nL0", "a0")),
        ([{"first": "It is."} | row for row in explained("second", "Is {}?")], ("Explain.\nIt is.\nIs 0?", "a0")),
        ([{"document": "d", "summary": "s"}], ("d", "s")),
        ([{"text": "Ann sleeps", "ner_tags": ["PER", "O"]}], ("Ann sleeps", '["PER", "O"]')),
        ([{"text": "Me go home.", "fixes": ["I go home.", "I am off."]}], ("Me go home.", "I go home.")),
        ([{"text": "The cat sleeps", "zh": "猫正在睡觉"}], ("The cat sleeps", "猫正在睡觉")),
        ([{"text": "t", "label": 1}], ("t", "1")),
        ([{"text": "t", "code": "c"}], ("t", "c")),
        ([{"content": "The cat sleeps.", "fr": "Le chat dort."}], ("The cat sleeps.", "Le chat dort.")),
        ([{"question": "q", "solution": "a", "r1_reasoning": "t", "r1_attempt": "b"}], ("q", "<think>t</think>b")),
        ([{"question": "q", "solution": "a", "thinking": "t", "attempt": "b"}], ("q", "<think>t</think>b")),
    ],
)
def test_a_column_that_the_rows_need_is_named_with_flags_that_use_it(path, rows, first):
    loss = find_loss(selection(write_jsonl(path, rows)))
    assert pairs(path, **advised(loss))[0] == first
    assert find_loss(selection(path, **advised(loss))) is None


@pytest.mark.parametrize(
    "row, first",
    [
        ({"context": "c", "question": "q", "answers": {"text": ["a"], "answer_start": [0]}}, ("c\nq", "a")),
        ({"question": "q", "answers": {"answer_start": [120], "text": ["1"]}}, ("q", "1")),
        (QA | {"context": {"title": ["t"], "sentences": [["It is."]]}}, ('q\n[["It is."]]', "a")),
        ({"prompt": "q", "text": "a", "audience": "children"}, ("q", "a")),
        ({"query": "q", "label": ["7"], "human_or_machine": 0}, ("q", "7")),
        ({"id": "7", "translation": {"en": "cat", "zh-CN": "猫"}}, ("cat", "猫")),
        ({"question": "q", "answers": ["a", "b"]}, ("q", "a")),
        (
            {"question": "q", "context": {"contexts": ["c", "d"]}, "long_answer": "a", "decision": "no"},
            ("q\nc\nd", "a"),
        ),
        ({"dialogue": "Ann: Tea?", "summary": "s"}, ("Ann: Tea?", "s")),
        ({"problem": "q", "r1_reasoning": "t", "r1_solution": "a", "gold_solution": "b"}, ("q", "<think>t</think>a")),
        (QA | {"choices": ["x", "y"]}, ("q\nx\ny", "a")),
    ],
)
def test_a_row_that_cannot_be_read_is_told_the_flags_that_read_it(path, row, first):
    with pytest.raises(UsageError) as refusal:
        pairs(write_jsonl(path, [row]))
    assert pairs(path, **advised(str(refusal.value))) == [first]


@pytest.mark.parametrize(
    "rows",
    [
        explained("uuid", "f81d4fae-{}"),
        explained("ref", "doc_{}.html"),
        explained("seen", "2024-05-0{} 10:00:00"),
        explained("category", "poem number {}"),
        explained("model", "big model {}"),
        explained("text", "### Explain. ### a{}"),
        [row | {"style": ("very formal", "plain")[row["id"] % 2]} for row in explained("n", "{}")],
        [row | {"instruction": f"q{row['id']}"} for row in explained("explanation", "Since it is {}.")],
        [row | {"output": "a"} for row in explained("remark", "Seen by {} people.")],
        [{"text": "t", "id": "a1", "title": "On the tides", "url": "https://a.b/c", "meta": {"a": "b"}, "lang": "en"}],
        [{"problem": "q", "solution": "It is 7.", "answer": "7", "reasoning": "Think hard."}],
        [{"question": "Route?", "answer": "/users/{id} <title>t</title>", "id": 1, "title": "t"}],
        [QA | {"file_name": "logo.png"}],
        explained("created_by", "Ann Lee {}"),
        explained("source", "notes_{}.pdf"),
        [row | {"instruction": f"In this task, add {row['id']}."} for row in explained("task", "sums")],
        [{"text": "The mill was sold.", "description": "It went for a song.", "url": "https://a.b/c"}],
        [{"text": "The river runs past the old mill. " * 3, "book": "A Tale of Two Mills", "byline": "By Ann Lee"}],
        [{"problem": "End with <answer>.", "solution": r"\text{answer}: 7", "answer": "7"}],
    ],
)
def test_ids_categories_and_the_like_are_merely_unused(path, rows):
    assert find_loss(selection(write_jsonl(path, rows))) is None


@pytest.mark.parametrize("flags", [{}, {"prompt_column": "question", "response_column": "answer"}])
@pytest.mark.parametrize(
    "name, cell",
    [
        ("img_name", "red.png"),
        ("x", ["red.png"]),
        ("img", "gone.JPG"),
        ("decoded", {"path": "red.png"}),
        ("media", {"image": "red.png", "width": 8}),
        ("blob", BASE64),
    ],
)
def test_an_image_in_any_column_trains_or_is_named(path, name, cell, flags):
    loss = find_loss(selection(write_jsonl(path, [QA] * 600 + [QA | {name: cell}]), images=True, **flags))
    assert "line 601" in loss and advised(loss) == {"image_column": name}
    (image,) = examples(path, images=True, image_column=name, **flags)[-1].images
    assert image in (path.parent / "red.png", path.parent / "gone.JPG", PNG.getvalue())


def test_beside_an_image_only_another_image_is_a_loss(path):
    def loss(**columns):
        return find_loss(selection(write_jsonl(path, [QA | columns]), images=True))

    assert loss(image="red.png", image_id=7, origin="https://a.b/c.png", copy="red.png") is None
    assert loss(image="red.png", second=BASE64).endswith("--image_column image --image_column second")
    assert loss(image_1="red.png", image_2=None).endswith("--image_column image_1 --image_column image_2")
    assert loss(img_id=1, img_name="red.png").endswith("as in --image_column img_name")
    assert "`image_id`" in loss(image_id=7) and loss(image=None, image_id=7) is None


@pytest.mark.parametrize("text, columns", [("<bbox>", {"objects": {"bbox": [1]}}), ("Hi, {city}", {"city": "Oslo"})])
def test_a_placeholder_whose_value_is_unused_is_refused(path, text, columns):
    loss = find_loss(selection(write_jsonl(path, [{"messages": chat("q", text), **columns}])))
    assert f"its value in `{next(iter(columns))}`" in loss


def test_skipping_rows_is_no_way_round_but_a_run_that_has_begun_goes_on(path, monkeypatch):
    args = arguments(write_jsonl(path, explained("code", "f({})")), skip_bad_rows=True)
    with pytest.raises(UsageError, match="only `code` tells their answers apart"):
        load_text_data(args, tiny_tokenizer())
    monkeypatch.setattr(TrainingArguments, "resumed", {"step": 1})
    data = load_text_data(arguments(path), tiny_tokenizer())
    assert len(data.train) == 4 and any("`code`" in line for line in data.report)


@pytest.mark.parametrize("has_tokenizer", [True, False])
@pytest.mark.parametrize("content", [None, "{broken", '{"document": "d", "summary": "s"}'])
def test_a_dry_run_refuses_the_data_that_a_run_would(flags, path, refusal, content, has_tokenizer):
    model = path.parent / "model"
    shutil.copytree(
        flags["model_name_or_path"], model, ignore=None if has_tokenizer else shutil.ignore_patterns("tok*")
    )
    if content:
        path.write_text(content)
    message = refusal(
        "train_lisa", model_name_or_path=model, dataset=path, dry_run=True, output_dir=path.parent / "out"
    )
    assert "a.jsonl" in message and not (path.parent / "out/plan.json").exists()


@pytest.mark.parametrize("name", ["june.xlsx", "sub/more.jsonl.zst", "notes.pdf", "wiki_00"])
def test_a_folder_skips_no_data_file(tmp_path, name):
    for month in ("april", "may"):
        write_jsonl(tmp_path / f"{month}.jsonl", [QA])
    for other in ("may.xlsx", "make.py", "cover.jpg", "README", "sub.zip", "sub/photo.png"):
        write_jsonl(tmp_path / other, [])
    assert len(pairs(tmp_path)) == 2
    write_jsonl(tmp_path / name, [])
    with pytest.raises(UsageError, match=re.escape(f"would skip {os.path.normpath(name)}")) as refusal:
        pairs(tmp_path)
    assert len(pairs(split_command(str(refusal.value).rpartition("--dataset")[2])[0])) == 2


@needs_posix
def test_a_folder_skips_no_linked_folder_and_no_table_for_its_name(tmp_path):
    write_jsonl(tmp_path / "data/notice.jsonl", [QA])
    assert len(pairs(tmp_path / "data")) == 1
    (tmp_path / "data/more").symlink_to(write_jsonl(tmp_path / "elsewhere/a.jsonl", [QA]).parent)
    with pytest.raises(UsageError, match="would skip more"):
        pairs(tmp_path / "data")
