"""A key that changes what a row means is honoured or refused, and only the user's data is read."""

import json
import shutil
from pathlib import Path

import pytest
from data_files import chat, examples, pairs, write_jsonl

from common.args import TrainingArguments
from common.base import UsageError
from common.data.read.data_sets import open_data

CASES = Path(__file__).parents[1] / "cases"
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Northpier"}}}
PAIR = {"prompt": "q", "response": "a"}


@pytest.fixture
def parse(tmp_path):
    return lambda row, **flags: examples(write_jsonl(tmp_path / "a.jsonl", [row]), **flags)[0]


def with_first_answer(**fields):
    first, answer, *rest = chat("q", "a", "r", "b")
    return {"messages": [first, answer | fields, *rest]}


@pytest.mark.parametrize(
    "mask",
    [{"loss": False}, {"loss_scale": 0}, {"loss_weight": 0.0}, {"training": "False"}, {"masked": True}, {"weight": 0}],
)
def test_masks_are_honoured(parse, mask):
    assert parse(with_first_answer(**mask)).answers == [3]
    assert parse(with_first_answer(**dict.fromkeys(mask, "masked" not in mask))).answers == [1, 3]
    assert parse({"messages": chat("q", "a"), **mask}).answers == []


def test_masks_in_less_usual_places_are_honoured(parse):
    assert parse(with_first_answer(label=False)).answers == parse(with_first_answer(ignore=True)).answers == [3]
    assert parse(PAIR | {"train": False}).answers == parse(PAIR | {"weight": 0}).answers == []


@pytest.mark.parametrize(
    "row, message",
    [
        (with_first_answer(weight=0.5), "`weight` is 0.5, a mask or weight"),
        (with_first_answer(loss_scale=2), "`loss_scale` is 2"),
        (with_first_answer(train_detail=[{"begin_offset": 0, "end_offset": 0, "train": False}]), "`train_detail`"),
        (PAIR | {"loss_mask": [0, 1]}, "`loss_mask`"),
        ({"messages": [{"role": "user", "content": "q", "train": True}, *chat("", "a")[1:]]}, "--train_on_prompt"),
        (PAIR | {"audios": ["a.wav"]}, "has audio in `audios`"),
        (PAIR | {"image_url": "a.png"}, "has an image in `image_url`"),
        (PAIR | {"prompt": "<img>https://example.com/a</img> What?"}, "has an image in '<img>"),
        (PAIR | {"prompt": "<audio>a.wav</audio>"}, "has audio"),
        ({"messages": chat([{"type": "video_url", "value": "a.mp4"}], "a")}, "has video"),
        ({"messages": [{"role": "user", "content": "q", "images": ["a.png"]}, *chat("", "a")[1:]]}, "has an image"),
        (with_first_answer(tool_calls=[{"name": "tide", "port": "Northpier"}]), "`port`, and no `arguments`"),
        (with_first_answer(tool_calls=[{"name": "", "arguments": {}}]), "a tool call has no name"),
        (with_first_answer(function_calls=[CALL]), "`function_calls` would be lost"),
        (with_first_answer(tool_responses=[{"response": "High"}]), "`tool_responses` would be lost"),
        (with_first_answer(channel="analysis"), "a thought is a message of its own"),
        (with_first_answer(label=0), "the `label` 0"),
        (PAIR | {"prompt": "<video> What?", "clip": "a.mp4"}, "has video in `clip`"),
        (PAIR | {"image_filepath": "a.png"}, "has an image in `image_filepath`"),
        (PAIR | {"image_1": "a.png"}, "has an image in `image_1`"),
        ({"text": "a b", "loss_mask": [0, 1]}, "`loss_mask`"),
        ({"text": "a b", "train": False}, "marked as not to be learnt, by `train`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(parse, row, message):
    with pytest.raises(UsageError, match=f"line 1: .*{message}"):
        parse(row)


@pytest.mark.parametrize(
    "row",
    [
        PAIR | {"height": 70, "label": "sport", "videos": []},
        PAIR | {"label": True},
        {"messages": chat("q", "a"), "chosen": chat("q", "a"), "rejected": chat("q", "b")},
    ],
)
def test_columns_that_change_nothing_are_passed_over(parse, row):
    conversation = parse(row)
    assert (conversation.messages, conversation.answers) == (chat("q", "a"), [1])


@pytest.mark.parametrize("skip", [False, True])
def test_preference_data_is_refused_as_such(parse, skip):
    for name in ("undesirable_label", "preference_pairs"):
        with pytest.raises(UsageError, match=r"line \d: this is preference data"):
            examples(CASES / f"{name}.jsonl", skip_bad_rows=skip)
    for sign in ({"rejected_response": "b"}, {"non_preferred_output": "b"}, {"kto_tag": False}, {"label": 0.0}):
        with pytest.raises(UsageError, match="this is preference data"):
            parse(PAIR | sign, skip_bad_rows=skip)


def test_the_preferred_answers_can_be_learnt_on_purpose():
    first, second = examples(CASES / "preference_pairs.jsonl", prompt_column="conversations", response_column="chosen")
    assert (first.messages, second.answers) == (chat("Half of 18?", "9"), [3])


def test_a_chosen_column_may_hold_the_whole_conversation(parse):
    row = {"chosen": chat("q", "a"), "rejected": chat("q", "b")}
    assert parse(row, response_column="chosen").messages == chat("q", "a")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_text": "Think."},
        {"thoughts": "Think."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Think."}, {"type": "reasoning.encrypted"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Think."}]},
    ],
)
def test_a_thought_is_found_as_other_interfaces_save_it(parse, fields):
    assert parse(with_first_answer(**fields)).messages[1]["reasoning_content"] == "Think."


def test_a_refusal_is_an_answer(parse):
    assert parse(with_first_answer(content=None, refusal="No.")).messages[1]["content"] == "No."


@pytest.mark.parametrize("result", [[{"type": "harbour", "depth": 3}], [1, 2], []])
def test_a_tools_result_may_be_any_json(parse, result):
    call, answer = {"role": "assistant", "tool_calls": [CALL]}, chat("q", "a")[1]
    messages = parse({"messages": [*chat("q"), call, {"role": "tool", "content": result}, answer]}).messages
    assert json.loads(messages[2]["content"]) == result


def test_a_system_column_is_used_or_refused(parse):
    blank, other = chat("q", "a", system=" "), chat("q", "a", system="Be kind.")
    assert parse({"messages": blank, "system": "Be brief."}).messages[0]["content"] == "Be brief."
    assert parse({"messages": other, "system": "Be kind."}).messages == other
    with pytest.raises(UsageError, match="another one in a column"):
        parse({"messages": other, "system": "Be brief."})


@pytest.mark.parametrize("images", [False, True])
def test_video_is_refused_by_name(images):
    with pytest.raises(UsageError, match="has video in `videos`"):
        examples(CASES / "video_row.jsonl", images)


def test_other_tools_own_shapes_load(parse):
    assert pairs(CASES / "paired_turns.jsonl") == [("Half of 18?", "9")]
    assert examples(CASES / "image_part_value.jsonl", images=True)[0].images == [CASES / "red.png"]
    assert examples(CASES / "call_with_parameters_key.jsonl")[0].messages[1]["tool_calls"] == [CALL]
    call = json.dumps(CALL["function"])
    swift = [*chat("q", "Wait."), *[{"role": "tool_call", "content": call}] * 2]
    factory = chat("q", [{"type": "text", "value": "Wait."}, *[{"type": "tool_call", "value": call}] * 2])
    for messages in (swift, factory):
        assert parse({"messages": messages}).messages[1:] == [
            {"role": "assistant", "content": "Wait.", "tool_calls": [CALL, CALL]}
        ]
    with pytest.raises(UsageError, match="the answer holds <image>"):
        examples(CASES / "image_tag_in_answer.jsonl", images=True)


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("sort_keys", [False, True])
@pytest.mark.parametrize("as_list", [False, True])
def test_nested_rows_keep_their_instruction(tmp_path, copies, sort_keys, as_list):
    task = json.dumps(json.loads((CASES / "nested_instances.jsonl").read_text()), sort_keys=sort_keys)
    (tmp_path / "a.json").write_text(f"[{','.join([task] * copies)}]" if as_list else f"{task}\n" * copies)
    assert pairs(tmp_path / "a.json") == [("Halve the number.\n18", "9")] * copies


def test_a_blank_tool_is_no_tool(parse):
    assert parse({"messages": chat("q", "a"), "tools": [""]}) == parse({"messages": chat("q", "a")})


def test_a_readme_in_another_language_is_left_out():
    assert len(pairs(CASES / "readme_folder")) == 16


@pytest.mark.parametrize("dataset", ["data", "data/**/*.json*"])
@pytest.mark.parametrize("output_dir", ["data/out", "data", "."])
def test_the_files_of_runs_are_not_data(tmp_path, monkeypatch, dataset, output_dir):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("data/rows.jsonl"), [PAIR])
    for name in ("metrics.jsonl", "config.json", "checkpoint-2/checkpoint.json", "generations/step-2.jsonl"):
        write_jsonl(Path(output_dir, name), [{"step": 2}])
    write_jsonl(Path("data/earlier/metrics.jsonl"), [{"step": 2}])
    shutil.copy("data/rows.jsonl", "data/earlier/run_config.yaml")
    (train,), _ = open_data(TrainingArguments(model_name_or_path="model", dataset=dataset, output_dir=output_dir), list)
    assert [example.messages for _, example in train.examples()] == [chat("q", "a")]
