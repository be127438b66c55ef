"""Each shape of row becomes the conversation, text or caption that its tool means by it."""

import base64
import json

import pytest
from data_files import chat, examples, pairs, selection, write_jsonl

from common.base import UsageError
from common.data.read.formats import Caption, PlainText

CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOL = {"name": "weather", "parameters": {"type": "object"}}
WITH_CALL = [
    {"role": "user", "content": "q"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "sun"},
    {"role": "assistant", "content": "a"},
]
IMAGE = {"type": "image"}


@pytest.fixture
def parse(tmp_path):
    return lambda row, **flags: examples(write_jsonl(tmp_path / "a.jsonl", [row]), **flags)[0]


def text(words):
    return {"type": "text", "text": words}


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize(
    "row, messages, answers",
    [
        ({"instruction": "do", "input": "this", "output": "a", "text": "all"}, chat("do\nthis", "a"), [1]),
        ({"instruction": "do", "input": None, "output": "a", "system": "", "history": []}, chat("do", "a"), [1]),
        (
            {"instruction": "q2", "output": "a2", "system": "s", "history": [["q1", "a1"]]},
            chat("q1", "a1", "q2", "a2", system="s"),
            [2, 4],
        ),
        ({"instruction": "do", "context": "this", "response": "a"}, chat("do\nthis", "a"), [1]),
        ({"system_prompt": "s", "question": "q", "response": "a"}, chat("q", "a", system="s"), [2]),
        ({"problem": "q", "solution": "long", "answer": "7", "source": "book"}, chat("q", "long"), [1]),
        ({"prompt": "q", "messages": chat("q", "a")}, chat("q", "a"), [1]),
        ({"messages": chat("q"), "answer": "a"}, chat("q", "a"), [1]),
        ({"system": "s", "tools": [], "messages": chat("q", "a")}, chat("q", "a", system="s"), [2]),
        ({"prompt": chat("q1", "a1", "q2"), "completion": chat("", "a2")[1:]}, chat("q1", "a1", "q2", "a2"), [3]),
        ({"Messages ": [{"Role": " USER", "Content": "q"}, {"role": "Model ", "content": "a"}]}, chat("q", "a"), [1]),
        ({"conversations": sharegpt(("system", "s"), ("human", "q"), ("gpt", "a"))}, chat("q", "a", system="s"), [2]),
        ({"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}}, chat("q", "a"), [1]),
        ({"messages": chat([text("q"), text("r")], "a")}, chat("qr", "a"), [1]),
        ({"messages": [*chat("q"), chat("", "a")[1] | {"weight": 0}, *chat("r", "b")]}, chat("q", "a", "r", "b"), [3]),
        ({"texts": [{"user": "q", "assistant": "a", "source": "s"}]}, chat("q", "a"), [1]),
        ({"prompt": "What is <image>?", "response": "A tag"}, chat("What is <image>?", "A tag"), [1]),
    ],
)
def test_shapes(parse, row, messages, answers):
    conversation = parse(row)
    assert (conversation.messages, conversation.answers) == (messages, answers)


def test_tool_calls_of_openai_and_llama_factory_agree(parse):
    as_text = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [WITH_CALL[0], {"role": "assistant", "content": None, "tool_calls": [as_text]}, *WITH_CALL[2:]]
    turns = [("human", "q"), ("function_call", json.dumps(CALL["function"])), ("observation", "sun"), ("gpt", "a")]
    for row in (
        {"messages": messages, "tools": [{"type": "function", "function": TOOL}]},
        {"conversations": sharegpt(*turns), "tools": json.dumps([TOOL])},
    ):
        conversation = parse(row)
        assert (conversation.messages, conversation.answers) == (WITH_CALL, [1, 3])
        assert conversation.tools == [{"type": "function", "function": TOOL}]


def test_a_response_that_only_calls_the_rows_tools_is_learnt_as_calls(parse):
    calls, tools = json.dumps([CALL["function"]]), json.dumps([TOOL])
    assert parse({"query": "q", "answers": calls, "tools": tools}).messages == WITH_CALL[:2]
    assert parse({"query": "q", "answer": calls}).messages == chat("q", calls)
    assert parse({"query": "q", "answer": '{"name": "Ann"}', "tools": tools}).messages == chat("q", '{"name": "Ann"}')


def test_flags_name_the_columns(parse):
    row = {"English": "cat", "French": "chat", "text": "other"}
    assert parse(row, prompt_column="english", response_column="French").messages == chat("cat", "chat")
    assert parse(row, text_column="French") == PlainText("chat")
    assert parse({"question": "q", "best": "a"}, response_column="best").messages == chat("q", "a")


def test_the_summary_names_used_and_unused_columns(tmp_path):
    rows = selection(write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "id": 1, "passage": "p", "answer": "a"}]))
    list(rows.examples())
    assert rows.summary()["report"] == [
        f"{tmp_path / 'a.jsonl'}: prompts and responses (question, answer, passage; not used: id)"
    ]


@pytest.mark.parametrize(
    "row, flags, message",
    [
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, {}, "'prompt', 'chosen', 'rejected'.*--response_column"),
        ({"prompt": "q", "response": "a", "completion": "b"}, {}, "several columns could be the response"),
        ({"instruction": "i", "question": "q", "answer": "a"}, {}, "several columns could be the prompt"),
        ({"text": "q", "output": "a"}, {}, "shape of the row is not known"),
        ({"a": "q"}, {"text_column": "b"}, "no value for --text_column b. The row has the columns 'a'"),
        ({"a": "q"}, {"text_column": "a", "prompt_column": "a"}, "--text_column cannot go with"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, {}, "the role 'narrator' is not known"),
        ({"messages": chat("q")}, {}, "no message of the assistant"),
        ({"messages": str(chat("q", "a"))}, {}, "in the conversation: not valid JSON"),
        ({"messages": chat([{"type": "audio"}], "a")}, {}, "has audio in a content part"),
        ({"image": "a.png", "question": "q", "answer": "a"}, {}, "train_vlm_layerdecay.py"),
        ({"image": "a.png", "caption": "c"}, {}, "train_vlm_layerdecay.py"),
        ({"messages": chat([IMAGE], "a")}, {}, "train_vlm_layerdecay.py"),
        ({"image": "a.png", "prompt": "<image><image>", "response": "a"}, {"images": True}, r"1 image\(s\) but 2"),
        ({"prompt": "<image>", "response": "a"}, {"images": True}, r"0 image\(s\) but 1"),
        ({"image": "https://example.com/a.png", "caption": "c"}, {"images": True}, "Download it"),
    ],
)
def test_what_is_unclear_is_refused(parse, row, flags, message):
    with pytest.raises(UsageError, match=message):
        parse(row, **flags)


def test_a_flat_list_of_messages_starts_anew_at_a_system_message_or_an_id(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps(chat("q", "a", "r", "b", system="s") + chat("x", "y", system="t")))
    assert pairs(path) == [("s", "q", "a", "r", "b"), ("t", "x", "y")]
    (tmp_path / "a.csv").write_text("conversation_id,role,content\n1,user,q\n1,assistant,a\n2,user,r\n2,assistant,b\n")
    assert pairs(tmp_path / "a.csv") == [("q", "a"), ("r", "b")]
    assert pairs(write_jsonl(path, [chat("q", "a"), chat("r", "b")])) == [("q", "a"), ("r", "b")]


@pytest.mark.parametrize(
    "row",
    [
        {"image": "a.png", "question": "q", "answer": "a"},
        {"image": "a.png", "conversations": sharegpt(("human", "<image>\nq"), ("gpt", "a"))},
        {"images": ["a.png"], "messages": chat("<image>q", "a")},
        {"images": ["a.png"], "messages": chat([IMAGE | {"text": None}, text("q")], "a")},
        {"messages": chat([{"type": "image", "path": "a.png"}, text("q")], "a")},
        {"messages": chat([{"type": "image_url", "image_url": {"url": "a.png"}}, text("q")], "a")},
    ],
)
def test_ways_to_give_an_image_agree(parse, tmp_path, row):
    conversation = parse(row, images=True)
    assert conversation.messages == chat([IMAGE, text("q")], [text("a")])
    assert conversation.images == [tmp_path / "a.png"]


def test_images_keep_their_order_and_folder(parse, tmp_path):
    inline = "data:image/png;base64," + base64.b64encode(b"pixels").decode()
    row = {"images": ["sub\\a.png", inline], "messages": chat("x <image> y", "a", "<image>", "b")}
    conversation = parse(row, images=True, image_folder=str(tmp_path / "pictures"))
    assert conversation.messages == chat([text("x "), IMAGE, text(" y")], [text("a")], [IMAGE], [text("b")])
    assert conversation.images == [tmp_path / "pictures/sub/a.png", b"pixels"]


@pytest.mark.parametrize(
    "content",
    [
        'image,caption\na.jpg,"A dog, wet"\nb.jpg,"""Stop"" sign"\n',
        'image,caption\na.jpg,A dog, wet\nb.jpg,"Stop" sign\n',
        'image_name| comment_number| comment\na.jpg| 0| A dog, wet\nb.jpg| 0| "Stop" sign\n',
        'a.jpg#0\tA dog, wet\nb.jpg#0\t"Stop" sign\n',
    ],
)
def test_flickr_lists(tmp_path, content):
    (tmp_path / "captions.txt").write_text(content)
    expected = [Caption([tmp_path / "a.jpg"], ["A dog, wet"]), Caption([tmp_path / "b.jpg"], ['"Stop" sign'])]
    assert examples(tmp_path / "captions.txt", images=True) == expected
