"""Templates that need more than the usual rules, and rows that are rendered before they are read."""

from pathlib import Path

import pytest
from data_files import chat, write_jsonl
from test_targets import load, targets
from tiny_tokenizers import CHATML, LLAMA3, MISTRAL, tiny_tokenizer
from transformers import ByT5Tokenizer

from common.base import UsageError
from common.data.text.template import stop_token_ids

CASES = Path(__file__).parents[1] / "cases"
CALL = '{"name": "tide", "arguments": {"at": "pier"}}'
SWITCHED = CHATML + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"


def ids(data, index=0):
    return data.train.batch([index])["input_ids"][0].tolist()


def test_a_row_with_tools_gets_the_template_that_is_named_for_them():
    tokenizer = tiny_tokenizer({name: (CASES / f"named_{name}.jinja").read_text() for name in ("default", "tool_use")})
    data = load(CASES / "call_with_tools.jsonl", tokenizer)
    assert tokenizer.decode(ids(data)).startswith("tide<|im_start|>user")
    assert targets(data, tokenizer) == [CALL + "<|im_end|>", "High.<|im_end|>"]


@pytest.mark.parametrize("end", ["</s>", "<|eot_id|>"])
def test_a_token_that_closes_the_text_does_not_end_the_turn(tmp_path, end):
    tokenizer = tiny_tokenizer((CASES / "closes_text_then_turn.jinja").read_text().replace("{{ eos_token }}", end))
    data = load(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", "a", "r", "b")}]), tokenizer)
    assert targets(data, tokenizer) == [f"[INST]a[/INST]{end}", f"[INST]b[/INST]{end}"]
    assert set(tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer))) == {"</s>", end}


def test_the_way_into_a_call_is_learnt_or_the_row_is_refused():
    template = (CASES / "call_in_own_turn.jinja").read_text()
    for ending in ("", "{% if add_generation_prompt %}<think>{% endif %}"):
        with pytest.raises(UsageError, match=r"line 1: .*<\|im_end\|> inside message 2, so generation would stop"):
            load(CASES / "call_then_answer.jsonl", tiny_tokenizer(template + ending))
    tokenizer = tiny_tokenizer(template.replace("<|im_end|>{% for", "{{ '' if m.tool_calls else '<|im_end|>' }}{% for"))
    data = load(CASES / "call_then_answer.jsonl", tokenizer)
    assert targets(data, tokenizer) == [f"<|im_start|>call\n{CALL}<|im_end|>", "High.<|im_end|>"]


@pytest.mark.parametrize("template, end", [(LLAMA3, "<|eot_id|>"), (CHATML, "<|im_end|>"), (MISTRAL, "</s>")])
@pytest.mark.parametrize("has_end", [True, False])
def test_a_rendered_prompt_is_not_wrapped_again(tmp_path, template, end, has_end):
    tokenizer = tiny_tokenizer(template)
    prompt = tokenizer.apply_chat_template(chat("2+2?"), add_generation_prompt=True, tokenize=False)
    rows = [{"prompt": text, "completion": "4" + end * has_end} for text in (prompt, prompt.removeprefix("<s>"))]
    data = load(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer)
    assert ids(data, 0) == ids(data, 1) == tokenizer(prompt + "4" + end, add_special_tokens=False)["input_ids"]
    assert (targets(data, tokenizer), data.train.prompts([0])[1]) == (["4" + end], ["4"])
    with pytest.raises(UsageError, match="already rendered"):
        load(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat(prompt, "4", "Sure?", "Yes")}]), tokenizer)


def test_a_rendered_question_without_the_generation_prompt_is_refused(tmp_path):
    row = {"prompt": "<|im_start|>user\nq<|im_end|>\n", "response": "<|im_start|>assistant\na<|im_end|>"}
    with pytest.raises(UsageError, match="already rendered, but lacks the generation prompt"):
        load(write_jsonl(tmp_path / "a.jsonl", [row]), tiny_tokenizer(CHATML))


@pytest.mark.parametrize(
    "answer, learnt", [("a.<|im_end|>\n", "a."), ("a.</s>", "a."), ("Use </s>", "Use </s>"), ("<s>a</s>", "<s>a</s>")]
)
def test_a_stop_token_that_was_added_to_an_answer_is_not_learnt_as_text(tmp_path, answer, learnt):
    tokenizer = tiny_tokenizer(CHATML)
    data = load(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "response": answer}]), tokenizer)
    assert targets(data, tokenizer) == [learnt + "<|im_end|>"]


def test_a_rendered_prompt_without_a_template_is_trained_as_it_is():
    tokenizer = tiny_tokenizer()
    data = load(CASES / "already_rendered.jsonl", tokenizer)
    prompt = tiny_tokenizer(LLAMA3).apply_chat_template(chat("2+2?"), add_generation_prompt=True, return_dict=False)
    assert ids(data) == prompt + tokenizer.convert_tokens_to_ids(["4", "<|eot_id|>", "</s>"])


@pytest.mark.parametrize("make", [tiny_tokenizer, ByT5Tokenizer])
@pytest.mark.parametrize(
    "row, ends",
    [
        ({"prompt": "Strike it", "response": "<s>old</s>"}, 1),
        ({"prompt": "<s>old</s> means?", "response": "Not </s> alone"}, 1),
        ({"prompt": "</s> means?", "response": "```\n</s>\n```"}, 1),
        ({"prompt": "<s>q</s><s>r", "response": "a</s>"}, 2),
        ({"text": "One story.\n</s>\nAnother."}, 2),
        ({"text": "Write <s>old</s> to strike it."}, 1),
    ],
)
def test_control_tokens_without_a_template_count_only_in_rendered_rows(tmp_path, make, row, ends):
    tokenizer = make()
    found = ids(load(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer))
    assert found.count(tokenizer.eos_token_id) == ends
    assert all(text.removesuffix("</s>").split("\n")[0] in tokenizer.decode(found) for text in row.values())


def test_each_row_is_rendered_with_its_own_template_arguments(tmp_path):
    tokenizer, options = (
        tiny_tokenizer("{{ persona or '' }}" + SWITCHED),
        [{}, {"enable_thinking": False, "persona": "P"}],
    )
    rows = [{"messages": chat("q", "a"), "chat_template_kwargs": one} for one in options]
    data = load(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer)
    for index, one in enumerate(options):
        prompt = tokenizer.apply_chat_template(chat("q"), add_generation_prompt=True, return_dict=False, **one)
        assert data.train.prompts([index])[0]["input_ids"].tolist() == [prompt]
        assert targets(data, tokenizer, index) == ["a<|im_end|>"]
    rows[0]["chat_template_kwargs"] = {"add_generation_prompt": True}
    with pytest.raises(UsageError, match="line 1: `chat_template_kwargs` cannot set `add_generation_prompt`"):
        load(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer)


def test_a_column_of_thoughts_is_learnt(tmp_path):
    tokenizer = tiny_tokenizer()
    data = load(write_jsonl(tmp_path / "a.jsonl", [{"question": "q", "reasoning": "Add.", "answer": "4"}]), tokenizer)
    assert targets(data, tokenizer) == ["<think>\nAdd.\n</think>\n\n4</s>"]
