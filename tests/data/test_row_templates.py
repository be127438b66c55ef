"""--prompt_template, --response_template and --image_column reach any layout."""

import csv
import json

import pytest
from data_files import arguments, chat, examples, pairs, write_jsonl
from tiny_tokenizers import tiny_tokenizer

from common.base import UsageError
from common.data import load_text_data
from examples.preference_pairs import load_pairs

SQUAD = {"Context": "Ann built it.", "question": "Who?", "answers": {"text": ["Ann", "She"], "items": "keyed"}}


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **flags: pairs(write_jsonl(tmp_path / "a.jsonl", rows), **flags)


@pytest.mark.parametrize(
    "template, cell, text",
    [
        ("{{ x.text[0] }}|{{ x.items }}", SQUAD["answers"], "Ann|keyed"),
        ("{{ x }}", {"b": "<é>", "a": [1, None]}, '{"b": "<é>", "a": [1, null]}'),
        ("{{ x | tojson }}", {"b": "<é>", "a": True}, '{"b": "<é>", "a": true}'),
        ("{{ x }}", '{"as":  "typed"}', '{"as":  "typed"}'),
        ("{{ x }} {{ x }}", "{{ 7 * 7 }}{% if %}\\n", "{{ 7 * 7 }}{% if %}\\n {{ 7 * 7 }}{% if %}\\n"),
        (r"\boxed\n{{ x | join('\n') }}\\n", ["a", "b"], "\\boxed\na\nb\\n"),
        ("{{ row['X'] }}{{ X }}", 0, "00"),
        ("{{ q }}{% if x %}{{ x }}{% endif %}{{ x if x is not none }}", None, "q"),
    ],
)
def test_what_a_template_prints(read, template, cell, text):
    assert read({"q": "q", "x": cell}, prompt_column="q", response_template=template) == [("q", text)]


def test_a_table_holds_its_nested_cells_as_json(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([SQUAD, ["Ann built it.", "Who?", json.dumps(SQUAD["answers"])]])
    flags = {"prompt_template": r"{{ Context }}\n{{ question }}", "response_template": "{{ answers.text[-1] }}"}
    assert pairs(tmp_path / "a.csv", **flags) == [("Ann built it.\nWho?", "She")]


def test_the_other_parts_are_still_recognised(read):
    row = {"system": "s", "question": "q", "passage": "p", "answer": "a"}
    assert read(row, prompt_template="Q: {{ question }}") == [("s", "Q: q", "a")]
    assert read(row, prompt_template="{{ system }} {{ question }}") == [("s q", "a")]
    assert read(row, response_template="{{ answer }}!") == [("s", "q\np", "a!")]
    assert read({"log": {"turns": chat("q", "a")}}, response_template="{{ log.turns }}") == [("q", "a")]


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"response_template": "{{ answers.text[5] }}"}, "line 1: --response_template failed"),
        ({"response_template": "{{ answers.text[0] ~ hint }}"}, "line 1: .*'hint' is undefined"),
        ({"response_template": "{{ answers.values }}"}, "line 1: .*a function"),
        ({"response_template": "{{ printed[0] }}"}, "line 1: .*is not JSON"),
        ({"response_template": "{{ question.__class__.__mro__ }}"}, "unsafe"),
        ({"response_template": "{{ answers.text.pop() }}"}, "unsafe"),
        ({"response_template": "{{ answers.text | random }}"}, "not valid Jinja"),
        ({"response_template": "{{ context[:3] }}"}, "`context`, which would also join the prompt"),
        ({"prompt_template": "{% if qestion %}?{% endif %}"}, "no row of .* has `qestion`"),
        ({"prompt_template": "Translate: {{ blank }}", "response_column": "question"}, "the prompt is empty"),
        ({"prompt_template": "{{ question"}, "not valid Jinja"),
        ({"prompt_template": "Answer {question}"}, "reads no column"),
        ({"prompt_template": "question"}, "reads no column"),
        ({"prompt_template": "{{ question }}", "prompt_column": "question"}, "Keep one"),
        ({"image_column": "pictur"}, "no row of .* has `pictur`"),
    ],
)
def test_what_a_template_cannot_print_is_refused(read, flags, message):
    with pytest.raises(UsageError, match=message):
        read(SQUAD | {"hint": None, "blank": " ", "printed": "['a', 'b']"}, **flags)


def test_images_come_from_the_named_columns_in_order(tmp_path):
    rows = [{"C": "a.png", "b": second, "image": "x.png", "question": "q", "answer": "a"} for second in ("b.png", None)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    for columns, names in (("b", [["b.png"], []]), (["b", "c"], [["b.png", "a.png"], ["a.png"]])):
        found = examples(path, images=True, image_column=columns)
        assert [[image.name for image in one.images] for one in found] == names


def test_in_a_mix_a_template_applies_where_its_columns_are(tmp_path):
    files = [
        write_jsonl(tmp_path / "a.jsonl", [SQUAD]),
        write_jsonl(tmp_path / "b.jsonl", [{"input": "i", "output": "o"}]),
    ]
    args = arguments(files[0], response_template="{{ answers.text[0] }}")
    args.dataset = list(map(str, files))
    assert load_text_data(args, tiny_tokenizer()).train.prompts([0, 1])[1] == ["Ann", "o"]


def test_rows_that_a_template_makes_alike_are_held_out_together(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"pair": {"en": n % 20, "fr": n % 20, "id": n}} for n in range(60)])
    flags = {"prompt_template": "{{ pair.en }}", "response_template": "{{ pair.fr }}"}
    data = load_text_data(arguments(path, **flags), tiny_tokenizer())
    assert (len(data.train), len(data.eval)) == (57, 1)


def test_preference_pairs_take_templates(tmp_path):
    row = {"post": {"body": "q"}, "chosen": {"summary": "a"}, "rejected": {"summary": "b"}}
    flags = {"prompt_template": "{{ post.body }}?", "response_template": "{{ response.summary }}!"}
    tokenizer = tiny_tokenizer()
    data = load_pairs(arguments(write_jsonl(tmp_path / "a.jsonl", [row]), **flags), tokenizer, None)
    assert tokenizer.batch_decode(data.train.batch([0])["input_ids"]) == ["<s>q?\na!</s>", "<s>q?\nb!</s>"]
