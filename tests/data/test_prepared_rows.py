"""Length, the automatic hold-out, rows that are already tokens, and what a fork may ask of the data."""

import csv
import functools
import io
import json
import types

import pytest
import torch
from data_files import arguments, chat, write_jsonl
from PIL import Image
from runs import metrics, run
from test_text_data import pair_file, targets, token_rows
from tiny_models import tiny_model
from tiny_tokenizers import CHATML, tiny_tokenizer
from tiny_vlms import tiny_processor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from common.args import TrainingArguments
from common.base import UsageError
from common.data import load_text_data, load_vision_data
from common.data.vision.images import decode_image


def load(dataset, positions=128, tokenizer=None, edit_row=None, keep_columns=None, **flags):
    names = list(map(str, dataset)) if isinstance(dataset, list) else str(dataset)
    model, args = tiny_model("llama"), TrainingArguments(model_name_or_path="m", output_dir="o", dataset=names, **flags)
    model.config.max_position_embeddings = positions
    return load_text_data(args, tokenizer or tiny_tokenizer(), model, edit_row, keep_columns)


def test_a_row_that_the_model_can_hold_is_kept_whole_and_text_keeps_its_blocks(tmp_path):
    answers = pair_file(tmp_path / "a.jsonl", ("q", "x"), ("q", "y" * 5000))
    (tmp_path / "b.txt").write_text("z" * 5000)
    data = load([answers, tmp_path / "b.txt"], positions=32768)
    assert list(map(len, token_rows(data.train))) == [5, 5004, 2048, 2048, 906]
    assert targets(data.train)[1] == "y" * 5000 + "</s>"
    rows, index = data.longest
    assert data.longest_row == rows.batch([index])["input_ids"].shape[1] == 5004


def test_rows_that_the_model_cannot_hold_need_a_flag_unless_the_run_has_begun(tmp_path, monkeypatch):
    path = pair_file(tmp_path / "a.jsonl", ("q", "x"), ("q", "y" * 200), ("q" * 200, "z"))
    with monkeypatch.context() as patch:
        patch.setattr(TrainingArguments, "resumed", {"step": 1})
        assert any("a new one would stop" in line for line in load(path).report)
    with pytest.raises(UsageError, match=r"2 training row.* 128 positions. The first: .*line 2.*--max_length 128"):
        load(path)
    assert targets(load(path, skip_bad_rows=True).train) == ["x</s>"]
    assert targets(load(path, max_length=128).train) == ["x</s>", "y" * 125]
    unanswered = write_jsonl(tmp_path / "b.jsonl", [{"messages": chat("q", "a", "r" * 200)}])
    assert targets(load(unanswered, tokenizer=tiny_tokenizer(CHATML)).train) == ["a<|im_end|>"]


def test_rows_with_images_follow_the_same_rules_of_length_and_weight(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    path = write_jsonl(tmp_path / "a.jsonl", [{"image": "a.png", "question": "?", "answer": "y" * 9000, "weight": 0.5}])

    def load_for(positions):
        model = types.SimpleNamespace(config=PreTrainedConfig(max_position_embeddings=positions))
        return load_vision_data(arguments(path, task="chat"), tiny_processor("llava"), model)

    data = load_for(32768)
    batch = data.train.batch([0])
    assert batch["weights"][batch["labels"] != -100].tolist() == [0.5] * 9001
    assert 0 <= data.longest_row - batch["labels"].shape[1] < 16
    with pytest.raises(UsageError, match=r"1 training row.* longer than the model's 512 positions"):
        load_for(512)


def test_token_rows_without_weight_are_dropped(tmp_path):
    weights = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, -1]]
    rows = [{"input_ids": [5, 6, 7], "labels": [5, -100, 7], "weights": one} for one in weights]
    data = load(write_jsonl(tmp_path / "a.jsonl", rows))
    assert (data.train.batch([0])["weights"].tolist(), data.dropped_rows) == ([[0, 0, -1]], 3)


@pytest.mark.parametrize("weight", [float("nan"), float("inf"), -float("inf"), 1e39, 1e30])
def test_a_weight_that_no_loss_can_take_is_a_bad_row(tmp_path, weight):
    for row in (
        {"prompt": "q", "response": "a", "weight": weight},
        {"messages": [*chat("q"), {"role": "assistant", "content": "a", "weight": weight}]},
        {"input_ids": [5, 6], "weights": [1, weight]},
    ):
        with pytest.raises(UsageError, match=r"line 1: `weights?` .*--skip_bad_rows"):
            load(write_jsonl(tmp_path / "a.jsonl", [row]))


@pytest.mark.parametrize("dataset", ["d/*.jsonl", "d/../d", "all.jsonl"])
def test_an_evaluation_set_inside_the_training_data_does_not_train(tmp_path, dataset):
    (tmp_path / "d").mkdir()
    pair_file(tmp_path / "d/rows.jsonl", ("q", "a"))
    pair_file(tmp_path / "all.jsonl", ("q", "a"), ("r", "b"))
    exam = pair_file(tmp_path / "d/exam.jsonl", ("r", "b"))
    exam.write_text(exam.read_text() + "{broken\n")
    data = load(tmp_path / dataset, eval_dataset=str(exam), skip_bad_rows=True)
    assert (targets(data.train), targets(data.eval), data.scored_on) == (["a</s>"], ["b</s>"], "held-out rows")
    assert load(exam, eval_dataset=str(exam), skip_bad_rows=True).scored_on == "training rows"


def test_the_copies_of_a_held_out_row_do_not_train(tmp_path):
    rows = [
        {"id": number, "question": "q" + " " * (number // 40), "answer": f"a{number % 40}"} for number in range(120)
    ]
    data = load(write_jsonl(tmp_path / "a.jsonl", rows))
    train, held_out = targets(data.train), targets(data.eval)
    assert (len(train), len(set(held_out))) == (114, 2) and not set(held_out) & set(train)
    assert any("40 of the 120 rows are distinct" in line for line in data.report)
    few = load(write_jsonl(tmp_path / "b.jsonl", rows[:10] * 10))
    assert (len(few.train), few.eval) == (100, None)


def test_a_held_out_row_that_trains_in_another_data_set_is_not_scored(tmp_path):
    pairs = [("q", f"a{number}") for number in range(40)]
    data = load([pair_file(tmp_path / "a.jsonl", *pairs), pair_file(tmp_path / "b.jsonl", *pairs[20:39])])
    alone = targets(load(tmp_path / "a.jsonl").eval)
    scored = targets(data.eval) if data.eval else []
    assert scored == [one for one in alone if one not in targets(data.train)] != alone


def test_a_repeated_document_is_held_out_whole(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"document {number % 41} ends"} for number in range(123)])
    data = load(path, max_length=16)
    train, held_out = ("".join(targets(rows)).split("</s>")[:-1] for rows in (data.train, data.eval))
    assert (len(train), len(held_out)) == (117, 2) and not set(held_out) & set(train)


def test_a_document_that_trains_in_another_data_set_is_not_scored(tmp_path):
    documents = [{"text": f"document {number} ends"} for number in range(60)]
    files = [write_jsonl(tmp_path / "a.jsonl", documents), write_jsonl(tmp_path / "b.jsonl", documents[:29:-1])]
    data = load(files, max_length=16, eval_dataset_size=6)
    train, held_out = ("".join(targets(rows)).split("</s>")[:-1] for rows in (data.train, data.eval))
    assert held_out and all(one.startswith("<s>document") for one in held_out) and not set(held_out) & set(train)


def test_a_function_may_edit_the_demos_rows_in_place():
    def edit(row):
        row["messages"][-1]["content"] += "#"
        return row

    assert all(target.count("#") == 1 for target in targets(load("demo", 512, edit_row=edit).train))


def test_a_function_that_reads_a_flag_gets_rows_of_its_own_and_the_same_hold_out(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"q": f"q{n}"[: 2 + n % 2], "a": "same", "b": f"b{n}"} for n in range(60)]
    )

    def edit(column, row):
        return {"prompt": "q", "response": row[column], "row": row["b"]}

    one, other = (load(path, edit_row=functools.partial(edit, name), keep_columns={"row": str}) for name in "ab")
    assert set(targets(one.train)) == {"same</s>"} and targets(other.train)[0] == "b0</s>"
    assert one.train.columns(range(57)) == other.train.columns(range(57))


def test_kept_columns_follow_their_rows_through_a_mix_and_the_hold_out(tmp_path):
    def rows(letter, count):
        return [
            {"prompt": "q", "response": f"{letter}{n}", "label": n, "tag": f"00{n}", "top": [[n, 0.5], [-1, 2]]}
            for n in range(count)
        ]

    files = [write_jsonl(tmp_path / "a.jsonl", rows("a", 40)), write_jsonl(tmp_path / "b.jsonl", rows("b", 20))]
    data = load(files, keep_columns={"label": int, "tag": str, "top": list[float]}, dataset_weights=[1, 3])
    for part, indices in ((data.train, data.train.in_epoch(list(range(57)), 2)), (data.eval, [2, 0, 1])):
        answers = [tiny_tokenizer().decode(line[line != -100][1:-1]) for line in part.batch(indices)["labels"]]
        numbers = list(map(int, answers))
        tops = [[[n, 0.5], [-1, 2]] for n in numbers]
        assert part.columns(indices) == {"label": numbers, "tag": [f"00{n}" for n in numbers], "top": tops}
    with pytest.raises(UsageError, match="line 1: `reward` is None, and must hold only numbers"):
        load(files[0], keep_columns={"label": int, "reward": float})


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_rows_that_are_already_tokens_are_used_as_they_are(tmp_path, suffix):
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 9, 8], "weights": [0, 1, 0.25, 2]},
        {"input_ids": [1, 20, 21], "attention_mask": [0, 1, 1]},
    ]
    path = write_jsonl(tmp_path / f"a.{suffix}", rows)
    if suffix == "csv":
        with path.open("w") as file:
            writer = csv.DictWriter(file, [*rows[0], "attention_mask"])
            writer.writeheader()
            writer.writerows({name: json.dumps(cell) for name, cell in row.items()} for row in rows)
    data = load(path)
    assert {name: tensor.tolist() for name, tensor in data.train.batch([0, 1]).items()} == {
        "input_ids": [[5, 6, 7, 8], [20, 21, 1, 1]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]],
        "labels": [[-100, -100, 9, 8], [20, 21, -100, -100]],
        "weights": [[0, 1, 0.25, 2], [1, 1, 1, 1]],
    }
    assert "weights" not in load(write_jsonl(tmp_path / "b.jsonl", rows[1:])).train.batch([0])


@pytest.mark.parametrize(
    "row, message",
    [
        ({"input_ids": [5, 9999]}, "`input_ids` holds 9999, outside the vocabulary"),
        ({"input_ids": [5, -100]}, "`input_ids` holds -100, outside the vocabulary"),
        ({"input_ids": [5, 6], "labels": [5, -1]}, "`labels` holds -1, outside the vocabulary"),
        ({"input_ids": [5, 6], "labels": [5]}, "`labels` has 1 values for 2 `input_ids`"),
        ({"input_ids": [5, 6], "weights": [1, 1, 1]}, "`weights` has 3 values for 2 `input_ids`"),
        ({"input_ids": [5, 6], "weights": [1, None]}, "`weights` is .* only numbers"),
        ({"input_ids": [5, 6.5]}, "only whole numbers"),
        ({"input_ids": [[5, 6]]}, "not a list of finite numbers"),
        ({"prompt": "q", "response": "a"}, "Keep one kind"),
    ],
)
def test_bad_tokens_are_a_bad_row(tmp_path, row, message):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6]}, row])
    with pytest.raises(UsageError, match=f"line 2: .*{message}"):
        load(path)
    assert token_rows(load(path, skip_bad_rows=True).train) == [[5, 6]]


def test_an_added_token_that_no_row_holds_is_named(tmp_path):
    tokens, tokenizer = ["<plan>,</plan>", "<go>"], tiny_tokenizer()
    tokenizer.add_tokens(tokens)
    data = load(pair_file(tmp_path / "a.jsonl", ("q", "<go><plan>a</plan>")), tokenizer=tokenizer, add_tokens=tokens)
    (warning,) = [line for line in data.report if line.startswith("warning")]
    assert "no training row holds '<plan>,</plan>'" in warning


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_huge_image_is_reduced_before_the_processor_gets_it(tmp_path, kind):
    content = io.BytesIO()
    Image.linear_gradient("L").resize((2400, 2200)).convert("RGB").save(content, kind)
    (tmp_path / "a").write_bytes(content.getvalue())
    assert decode_image(content.getvalue(), 1024)[0].size == (1200, 1100)
    processor, path = tiny_processor("clip"), write_jsonl(tmp_path / "a.jsonl", [{"image": "a", "caption": "grey"}])
    data = load_vision_data(arguments(path, task="retrieval"), processor)
    stock = processor.image_processor(Image.open(content), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(data.train.batch([0])["pixel_values"], stock, rtol=0, atol=0.02)  # one grey level
    assert data.image_bytes == 8 * (1200 * 1100 if kind == "JPEG" else 2400 * 2200)


@pytest.mark.parametrize("options", [{}, {"max_batch_tokens": 8, "gradient_checkpointing": True}])
def test_weights_multiply_each_targets_loss(flags, tmp_path, options):
    rows = [
        {"input_ids": [0, 30, 31, 32, 33], "labels": [-100, -100, 40, 32, 33], "weights": [9, 9, 0.5, 0, 3]},
        {"input_ids": [0, 50, 51], "weights": [1, 2, 0.25]},
        {"input_ids": [0, 60, 61, 62]},
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    flags = flags | {"dataset": path, "eval_dataset": path, "max_steps": 1, "save_steps": 0} | options
    out = run("train_lisa", **flags, method="full", output_dir=tmp_path / "out")

    model, total = AutoModelForCausalLM.from_pretrained(flags["model_name_or_path"]), 0
    for row in rows:
        ids = torch.tensor(row["input_ids"])
        labels, weights = (
            torch.tensor(row.get("labels", ids.tolist())),
            torch.tensor(row.get("weights", [1] * len(ids))),
        )
        losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="none")
        total += (losses * weights[1:]).sum() / 8
    total.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    (step,) = metrics(out)
    assert (step["loss"], step["grad_norm"]) == pytest.approx((total.item(), norm.item()), rel=1e-5)
    assert metrics(out, "eval_loss")[0]["eval_loss"] == pytest.approx(total.item(), rel=1e-5)
