"""A column that belongs to the prompt or the answer is used, or the data is refused."""

import pytest
from data_files import chat

from common.data.read.formats import RowParser, Tokens
from common.data.read.rows import BadRow, Row

QA = {"question": "q?", "answer": "a."}
CHAT = {"messages": chat("q?", "a.")}


def parse(row, **options):
    return RowParser(**options).parse(Row(row, "here"))


@pytest.mark.parametrize("row", [QA, CHAT, {"prompt": chat("q?"), "completion": chat("", "a.")[1:]}])
@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "Thinking", "Complex_CoT", "rationale", "r1_cot"])
def test_a_column_of_thoughts_joins_the_answer(row, name):
    conversation = parse(row | {name: "Think."})
    assert conversation.messages[1] == {"role": "assistant", "content": "a.", "reasoning_content": "Think."}
    assert conversation.answers == [1] and not conversation.is_pair


@pytest.mark.parametrize(
    "columns, prompt",
    [
        ({"passage": "P."}, "q?\nP."),
        ({"text": "P."}, "q?\nP."),
        ({"db_schema": "P.", "retrieved_contexts": ["R."]}, "q?\nP.\nR."),
        ({"contexts": ["P.", "R."]}, "q?\nP.\nR."),
        ({"input": "I.", "context": "C.", "article": "P."}, "q?\nI.\nC.\nP."),
        ({"passage": "Read q? here."}, "q?\nRead q? here."),
    ],
)
def test_a_passage_joins_the_prompt(columns, prompt):
    assert parse(QA | columns).messages == chat(prompt, "a.")


@pytest.mark.parametrize(
    "row",
    [
        QA | {"reasoning": "off", "thinking": True, "rationale": "", "reasoning_type": "sum"},
        QA | {"reasoning": "a.", "passage": "q?", "choices": ["q", "?"], "options": [], "text": "<s>q? a."},
        QA | {"paragraph": 3, "document": "manual.pdf", "query": "q"},
        CHAT | {"article": "https://example.com/a", "context": "q?", "history": "[]"},
    ],
)
def test_settings_and_text_that_the_row_already_holds_add_nothing(row):
    assert parse(row).messages == chat("q?", "a.")


@pytest.mark.parametrize(
    "row, message",
    [
        (QA | {"choices": ["x", "y"]}, "`choices` belongs to the prompt.*--prompt_column question"),
        (QA | {"options": {"text": ["x"], "label": ["A"]}}, "`options` belongs"),
        (QA | {"chat_history": [["x", "y"]]}, "`chat_history` belongs"),
        (QA | {"systemPrompt": "Be brief."}, "`systemprompt` belongs"),
        (QA | {"option_a": "x"}, "`option_a` belongs"),
        (QA | {"answerA": "x"}, "`answera` belongs"),
        (QA | {"A": "x", "B": "y"}, "`a` belongs"),
        ({"instruction": "Answer.", "question": "q?", "output": "a."}, "`question` belongs"),
        (CHAT | {"passage": "P."}, "`passage` belongs to the prompt.*--response_column messages"),
        (CHAT | {"history": [["x", "y"]]}, "`history` belongs"),
        ({"prompt": chat("q?"), "input": "I.", "completion": "a."}, "`input` belongs"),
        (QA | {"reasoning": "One.", "thinking": "Two."}, "`thinking` holds another one"),
        (QA | {"answer": "<think>One.</think>a.", "reasoning": "Two."}, "`reasoning` holds another one"),
        (QA | {"chat_template_kwargs": "[1]"}, "not an object"),
        (QA | {"weight": "70 kg"}, "`weight` is '70 kg'"),
        (QA | {"weight": -1}, "`weight` is -1"),
        ({"text": "t", "weight": 0.5}, "only rows with an answer can have a weight"),
    ],
)
def test_what_cannot_be_used_is_refused(row, message):
    with pytest.raises(BadRow, match=message):
        parse(row)


def test_flags_take_a_column_alone():
    row = QA | {"reasoning": "Think.", "passage": "P.", "choices": ["x"]}
    assert parse(row, chosen={"prompt": "question", "response": "answer"}).messages == chat("q?", "a.")
    assert parse(CHAT | {"passage": "P."}, chosen={"response": "messages"}).messages == chat("q?", "a.")


@pytest.mark.parametrize("row", [{"prompt": "q?"}, {"conversations": chat("q?")}])
@pytest.mark.parametrize("chosen", ["a.", chat("q?", "a.")[1], chat("q?", "a.")])
def test_a_preferred_answer_follows_its_prompt_once(row, chosen):
    assert parse(row | {"chosen": chosen, "rejected": "b"}, chosen={"response": "chosen"}).messages == chat("q?", "a.")


@pytest.mark.parametrize("cell", [{"enable_thinking": False}, '{"enable_thinking": false}'])
def test_arguments_for_the_template_are_handed_on(cell):
    assert parse(CHAT | {"chat_template_kwargs": cell}).template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize("cell, weight, answers", [(0.5, 0.5, [1]), ("2", 2, [1]), ("", 1, [1]), (0, 0, [])])
def test_a_weight_is_used_and_the_summary_says_so(cell, weight, answers):
    parser = RowParser()
    conversation = parser.parse(Row(QA | {"weight": cell}, "here"))
    assert (conversation.weight, conversation.answers) == (weight, answers)
    assert list(parser.shapes_seen) == ["prompts and responses (question, answer, weight)"]


@pytest.mark.parametrize("name, cell", [("weight", 0.5), ("completion_mask", [0, 1]), ("train", False)])
def test_a_weight_or_mask_beside_tokens_is_refused(name, cell):
    with pytest.raises(BadRow, match=name):
        parse({"input_ids": [1, 2], name: cell})


def test_tokens_and_kept_columns_are_handed_on():
    row = QA | {"input_ids": [1, 2], "labels": [-100, 2], "Label": 0}
    cells = {"input_ids": [1, 2], "labels": [-100, 2]}
    assert parse(row, keep=["label", "absent"]) == Tokens(cells, columns={"label": 0, "absent": None})
    assert parse(QA | {"label": 0}, keep=["label"]).columns == {"label": 0}
