"""Targets are exactly the assistant's turns, under any template."""

import json

import pytest
from data_files import chat
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_tokenizers import CHATML, GEMMA, LLAMA3, MISTRAL, REWRITING, tiny_tokenizer
from transformers import ByT5Tokenizer

from common.base import UsageError
from common.data.read.formats import Conversation
from common.data.text.chat import ChatRenderer
from common.data.text.template import set_chat_template, stop_token_ids
from common.data.text.tokens import encode_chats

CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks outside"}}]
WITH_CALL = [
    *chat("q"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "sunny"},
    {"role": "assistant", "content": "a"},
]
# The tokenizer merges runs of spaces and line breaks, so an answer's own must not touch the template's.
WORDS = st.lists(st.sampled_from(["assistant", "user", "the", "a", "\n", " ", "é", "😀", "{{ x }}", "#", "Zq7"]))
ANSWERS = WORDS.map("".join).map(str.strip).filter(bool)


def encoded(tokenizer, messages, tools=None):
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    rendered = ChatRenderer(tokenizer).render(Conversation(messages, answers, tools))
    (row,) = encode_chats(tokenizer, [rendered])
    return row.ids, [tokenizer.decode(row.ids[start:end]) for start, end in row.ranges]


def with_default_template():
    tokenizer = tiny_tokenizer()
    set_chat_template(tokenizer, "default")
    return tokenizer


STYLES = {
    "chatml": (tiny_tokenizer(CHATML), "<|im_end|>"),
    "llama3": (tiny_tokenizer(LLAMA3), "<|eot_id|>"),
    "mistral": (tiny_tokenizer(MISTRAL), "</s>"),
    "gemma": (tiny_tokenizer(GEMMA), "<end_of_turn>"),
    "rewriting": (tiny_tokenizer(REWRITING), "<|im_end|>"),
    "default": (with_default_template(), "</s>"),
}


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(exchanges=st.lists(st.tuples(WORDS.map("".join), ANSWERS), min_size=1, max_size=3))
def test_targets_decode_to_the_assistants_text(style, exchanges):
    tokenizer, closing = STYLES[style]
    messages = chat(*(text for exchange in exchanges for text in exchange))
    ids, targets = encoded(tokenizer, messages)
    assert ids == tokenizer.apply_chat_template(messages, return_dict=False)
    if style == "rewriting":  # the model must generate the empty thought too
        assert targets[-1].startswith("<think>\n\n</think>\n\n")
        targets[-1] = targets[-1].removeprefix("<think>\n\n</think>\n\n")
    if style == "mistral":  # its space before an answer joins the first word's token
        targets = [target.removeprefix(" ") for target in targets]
    assert targets == [answer + closing for _, answer in exchanges]


def test_a_template_that_trims_or_rewrites_decides_what_is_learnt():
    assert encoded(tiny_tokenizer(LLAMA3), chat("q", " a \n"))[1] == ["a<|eot_id|>"]
    messages = chat("q", "<think>one</think>\n\na", "r", "<think>\ntwo</think>\n\nb")
    assert encoded(tiny_tokenizer(REWRITING), messages)[1] == ["a<|im_end|>", "<think>\ntwo</think>\n\nb<|im_end|>"]


@pytest.mark.parametrize("template", [GEMMA, MISTRAL])
def test_a_system_message_that_the_template_refuses_or_drops_opens_the_first_question(template):
    tokenizer = tiny_tokenizer(template)
    assert encoded(tokenizer, chat("q", "x", system="Be brief")) == encoded(tokenizer, chat("Be brief\n\nq", "x"))


def test_tool_calls_are_targets_and_their_results_are_not():
    tokenizer = with_default_template()
    ids, targets = encoded(tokenizer, WITH_CALL, TOOLS)
    assert targets == ['<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call></s>', "a</s>"]
    assert "Looks outside" in tokenizer.decode(ids) and "sunny" in tokenizer.decode(ids)


@pytest.mark.parametrize(
    "template, tools, message",
    [(CHATML, TOOLS, "has tools"), (CHATML, None, "has tool calls"), (MISTRAL, None, "does not show a tool message")],
)
def test_a_template_may_not_lose_part_of_a_conversation(template, tools, message):
    with pytest.raises(UsageError, match=f"{message}.*--chat_template"):
        encoded(tiny_tokenizer(template), WITH_CALL, tools)


def test_a_template_of_plain_words_still_teaches_the_model_to_stop():
    tokenizer = tiny_tokenizer("{% for m in messages %}{{ m.role + ':\n' + m.content + '\n' }}{% endfor %}")
    assert encoded(tokenizer, chat("q", "x", "r", "y"))[1] == ["x\n", "y\n</s>"]


def test_a_tokenizer_without_offsets():
    tokenizer = ByT5Tokenizer()
    set_chat_template(tokenizer, "default")
    assert not tokenizer.is_fast
    assert encoded(tokenizer, chat("q", "é", "r", "two words"))[1] == ["é</s>", "two words</s>"]


def test_the_default_template_is_as_documented():
    rendered = with_default_template().apply_chat_template(
        chat("q", "a", "r", system="s"), tokenize=False, add_generation_prompt=True
    )
    assert rendered == "<s>### System:\ns\n\n### User:\nq\n\n### Assistant:\na</s>\n### User:\nr\n\n### Assistant:\n"


def test_the_template_flag_takes_text_or_a_file(tmp_path):
    (tmp_path / "t.jinja").write_bytes(CHATML.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": CHATML}))
    for given_as in (CHATML, tmp_path / "t.jinja", tmp_path / "t.json"):
        tokenizer = tiny_tokenizer(GEMMA)
        set_chat_template(tokenizer, str(given_as))
        assert tokenizer.chat_template == CHATML


@pytest.mark.parametrize(
    "template, message",
    [("chatml.jinja", "neither a file nor"), ("{{ messages", "template failed"), ("{{ 1 }}", "does not show")],
)
def test_a_wrong_template_is_named(template, message):
    tokenizer = tiny_tokenizer()
    with pytest.raises(UsageError, match=message):
        set_chat_template(tokenizer, template)
        ChatRenderer(tokenizer)


@pytest.mark.parametrize("template, stops", [(None, ["</s>"]), (MISTRAL, ["</s>"]), (CHATML, ["</s>", "<|im_end|>"])])
def test_generation_stops_where_training_ends_an_answer(template, stops):
    tokenizer = tiny_tokenizer(template)
    assert tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer)) == stops
