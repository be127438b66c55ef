"""Under any template, the targets are what the model must generate, and nothing of a row is lost in silence."""

import base64
import datetime
import functools
import itertools
import json
import os
import re
from pathlib import Path

import pytest
from data_files import arguments, chat, examples, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import ROOT, assert_same_weights, run
from template_styles import STYLES, Style
from tiny_tokenizers import CHATML, GEMMA, tiny_tokenizer
from tiny_vlms import tiny_processor
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, MistralConfig, PreTrainedTokenizerFast

from common.base import UsageError
from common.data import load_text_data, load_vision_data
from common.data.read.formats import RowParser
from common.data.read.rows import Row
from common.data.text import run_date
from common.data.text.chat import ChatRenderer
from common.data.text.template import set_chat_template, stop_token_ids
from common.data.text.tokens import encode_chats

CASES = Path(__file__).parents[1] / "cases"
TOOLS = json.loads((CASES / "tool_result.jsonl").read_text())["tools"]
THOUGHT = "Nine and nine make 18."
NOISE = st.lists(st.sampled_from(["assistant", " ", "\n", "é", '"', "</s>", "<|end|>", "<|a|>", "<|t|>"]), max_size=3)


def load(dataset, tokenizer=None, max_length=1024, **flags):
    return load_text_data(arguments(dataset, max_length=max_length, **flags), tokenizer or tiny_tokenizer(), None)


def runs(tokenizer, ids, is_target):
    """The text of each stretch of targets."""
    groups = itertools.groupby(zip(ids, is_target, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in group]) for wanted, group in groups if wanted]


def targets(data, tokenizer, index=0):
    batch = data.train.batch([index])
    return runs(tokenizer, batch["input_ids"][0].tolist(), (batch["labels"][0] != -100).tolist())


def warnings(data):
    return "\n".join(line for line in data.report if line.startswith("warning"))


@st.composite
def conversations(draw):
    """Each text has a word of its own, such as U3U for a user's and T4T for a thought, among awkward characters."""
    numbers = itertools.count()

    def text(letter):
        return "".join([*draw(NOISE), f"{letter}{next(numbers)}{letter}", *draw(NOISE)]).strip()

    def assistant(content, **fields):
        message = {"role": "assistant", "content": content, **fields}
        place = draw(st.sampled_from([None, None, "tags", "reasoning_content", "reasoning", "thinking"]))
        if place == "tags" and content:
            message["content"] = f"<think>\n{text('T')}\n</think>\n\n{content}"
        elif place not in (None, "tags"):
            message[place] = text("T")
        return message

    messages = [{"role": "system", "content": text("S")}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": text("U")})
        for count in draw(st.lists(st.integers(1, 2), max_size=2)):
            calls = [{"name": "tide", "arguments": {"port": text("C")}} for _ in range(count)]
            messages.append(assistant(draw(st.sampled_from(["", "", f"B{next(numbers)}B"])), tool_calls=calls))
            messages += [{"role": "tool", "content": text("R")} for _ in calls]
        messages.append(assistant(text("A")))
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: draw(st.sampled_from([*answers, answers[-1], answers[-1]])) + 1]


def words(letters, value):
    return set(re.findall(rf"([{letters}]\d+[{letters}])", json.dumps(value)))


def parsed(style, messages):
    return RowParser().parse(Row({"messages": messages, "tools": None if "no tools" in style else TOOLS}, ""))


@functools.cache
def prepared(name):
    tokenizer = STYLES[name].tokenizer()
    set_chat_template(tokenizer, STYLES[name].template)
    return tokenizer, ChatRenderer(tokenizer), tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer))


@pytest.mark.parametrize("name", STYLES)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(messages=conversations())
def test_targets_run_from_the_generation_prompt_to_the_token_that_stops_it(name, messages):
    style, (tokenizer, renderer, stops) = STYLES[name], prepared(name)
    rendered = renderer.render(parsed(name, messages))
    row = encode_chats(tokenizer, [rendered])[0].row(10**6, train_on_prompt=False)
    found, said = runs(tokenizer, row.ids, row.is_target), " ".join(rendered.warnings)
    answers = [message for message in messages if message["role"] == "assistant"]

    assert not words("SUR", found)
    assert words("SUR", tokenizer.decode(row.ids)) == words("SUR", messages)
    assert [words("AC", target) for target in found] == [words("AC", answer) for answer in answers]
    lacking = [words("TB", target) != words("TB", answer) for target, answer in zip(found, answers, strict=True)]
    assert [number for number, lacks in enumerate(lacking) if lacks] == list(rendered.lost)

    ends = [style.call_end if "tool_calls" in one else style.earlier_end or style.answer_end for one in answers]
    ends[-1] = style.call_end if "tool_calls" in answers[-1] else style.answer_end
    assert all(target.endswith(end) for target, end in zip(found, ends, strict=True))
    # Generation stops at the end of the last answer, and no sooner, whatever control tokens its text holds.
    generated = tokenizer.convert_ids_to_tokens(row.ids[row.prompt_length :][row.is_target[row.prompt_length :]])
    assert [position for position, token in enumerate(generated) if token in stops] == [len(generated) - 1]

    is_respelt = any(message.keys() != {"role", "content"} for message in messages[:-1])
    is_respelt |= bool(renderer.template.needs_thought_key and words("T", messages[:-1]))
    if not is_respelt and "turns thinking off" not in said:
        prompt = tokenizer.apply_chat_template(messages[:-1], TOOLS, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(row.ids[: row.prompt_length]) == prompt


@pytest.mark.parametrize("name", STYLES)
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(messages=conversations())
def test_all_that_the_assistant_wrote_is_learnt_once_or_the_row_is_refused(name, messages):
    try:
        rows = prepared(name)[1].rows(parsed(name, messages))
    except UsageError as refusal:
        assert "the chat template leaves out" in str(refusal) and words("TB", messages)
    else:
        learnt = [word for row in rows for start, end in row.spans for word in words("ABCT", row.text[start:end])]
        assert sorted(learnt) == sorted(words("ABCT", messages))


def test_a_result_inside_the_turn_is_no_target():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<file_sep>"], special_tokens=True)
    data = load(CASES / "tool_result.jsonl", tokenizer, chat_template=str(CASES / "result_inside_turn.jinja"))
    call = 'CALL {"name": "tide", "arguments": {"port": "Northpier"}}<file_sep>'
    assert targets(data, tokenizer) == [call, "High.<|im_end|>"]
    with pytest.raises(UsageError, match=r"line 1: .*does not show"):
        load(CASES / "two_calls.jsonl", tokenizer)


@pytest.mark.parametrize("rows", ["thought_in_tags", "thought_in_field", "thought_in_reasoning_key", "reasoning_part"])
@pytest.mark.parametrize(
    "template, target",
    [
        (str(CASES / "drops_thoughts.jinja"), f"{THOUGHT}\n</think>\n\n9<|im_end|>"),
        (str(CASES / "turns.jinja"), f"<think>\n{THOUGHT}\n</think>\n\n9<|im_end|>"),
        ("default", f"<think>\n{THOUGHT}\n</think>\n\n9</s>"),
    ],
)
def test_the_last_thought_is_learnt_after_the_prompt_of_inference(rows, template, target):
    tokenizer = tiny_tokenizer()
    data = load(CASES / f"{rows}.jsonl", tokenizer, chat_template=template)
    assert (targets(data, tokenizer), warnings(data)) == ([target], "")
    prompt = tokenizer.apply_chat_template(chat("Half of 18?"), add_generation_prompt=True, return_dict=False)
    assert data.train.prompts([0])[0]["input_ids"].tolist() == [prompt]


def test_an_answer_whose_thought_history_lacks_gets_a_row_of_its_own(tmp_path):
    row = {"messages": chat("q", "<think>early</think>a", "r", "<think>late</think>b", "unanswered")}
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}, row]), tiny_tokenizer()
    data = load(path, tokenizer, chat_template=str(CASES / "drops_thoughts.jinja"))
    assert [targets(data, tokenizer, index) for index in range(len(data.train))] == [
        ["</think>\n\na<|im_end|>"],
        ["early\n</think>\n\na<|im_end|>"],
        ["late\n</think>\n\nb<|im_end|>"],
    ]
    assert "early" not in tokenizer.decode(data.train.batch([2])["input_ids"][0]) and not warnings(data)


def test_rows_with_images_are_split_for_their_thoughts_too(tmp_path):
    processor = tiny_processor("llava")
    processor.chat_template = re.sub(
        r"part(\.text|\['text'\])", "part.text.split('</think>')[-1]", processor.chat_template
    )
    messages = chat("<image>q", "<think>early</think>a", "<image>r", "b")
    data = load_vision(
        write_jsonl(tmp_path / "a.jsonl", [{"image": ["red.png"] * 2, "messages": messages}]), "llava", processor
    )
    assert [targets(data, processor.tokenizer, index) for index in (0, 1)] == [
        ["<think>\nearly\n</think>\n\na<eos>"],
        ["b<eos>"],
    ]
    assert [len(data.train.batch([index])["pixel_values"]) for index in (0, 1)] == [1, 2]


def test_tools_that_the_template_does_not_show_are_refused():
    tokenizer = STYLES["arguments as text, and no tools"].tokenizer()
    with pytest.raises(UsageError, match="line 1: the row has tools, and the chat template does not show them"):
        load(CASES / "tool_result.jsonl", tokenizer)


def test_an_answer_that_repeats_the_prompts_words_is_learnt_from_the_prompt_on(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}<|u|>{{ m.content }}<|end|>{% else %}"
        "<|open|>assistant<|s|><|end|><|open|>assistant<|reply|>{{ m.content }}<|done|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant{% endif %}"
    )
    tokenizer = Style(template, "<|done|>", "<|done|>").tokenizer()
    data = load(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}]), tokenizer)
    assert targets(data, tokenizer) == ["<|s|><|end|><|open|>assistant<|reply|>a<|done|>"]


def test_masked_turns_and_parts_are_no_targets():
    tokenizer = tiny_tokenizer(CHATML)
    data = load(CASES / "masked_turns.jsonl", tokenizer)
    assert [targets(data, tokenizer, index) for index in (0, 1)] == [["9<|im_end|>"], [" 9<|im_end|>"]]
    data = load(CASES / "masked_turns.jsonl", tokenizer, train_on_prompt=True)
    assert ["".join(targets(data, tokenizer, index)).count("8") for index in (0, 1)] == [1, 1]  # of "18"


@pytest.mark.parametrize("template", [CHATML, GEMMA])
def test_training_on_prompts_leaves_out_masked_ones(tmp_path, template):
    system, question, *rest = chat("QQ", "AA", "RR", "BB", system="SS")
    row, tokenizer = {"messages": [system | {"train": False}, question, *rest]}, tiny_tokenizer(template)
    row["messages"][3] |= {"train": False}
    data = load(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer, train_on_prompt=True)
    assert re.findall("[A-Z]{2}", " ".join(targets(data, tokenizer))) == ["QQ", "AA", "BB"]


def test_a_thought_in_tags_goes_where_the_template_keeps_thoughts():
    tokenizer = STYLES["channels"].tokenizer()
    expected = f"<|reply|>aside<|s|>{THOUGHT}<|end|><|open|>assistant<|reply|>main<|s|>9<|done|>"
    assert targets(load(CASES / "thought_in_tags.jsonl", tokenizer), tokenizer) == [expected]


def test_a_thought_gets_the_tags_that_the_tokenizer_has():
    tokenizer = tiny_tokenizer(CHATML)
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    data = load(CASES / "thought_in_field.jsonl", tokenizer)
    assert targets(data, tokenizer) == [f"[THINK]\n{THOUGHT}\n[/THINK]\n\n9<|im_end|>"]


def test_a_tokenizer_may_have_a_template_that_takes_only_parts():
    tokenizer = tiny_tokenizer(CHATML.replace("m.content", "m.content[0].text"))
    data = load(CASES / "thought_in_field.jsonl", tokenizer)
    assert targets(data, tokenizer) == [f"<think>\n{THOUGHT}\n</think>\n\n9<|im_end|>"]


def test_a_template_that_looks_at_a_questions_ending_renders_as_it_does_alone(tmp_path):
    tokenizer = tiny_tokenizer("{% if messages[0].content.endswith('!') %}Hurry{% endif %}" + CHATML)
    data = load(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("Go!", "a")}]), tokenizer)
    assert data.train.batch([0])["input_ids"].tolist() == tokenizer.apply_chat_template(
        [chat("Go!", "a")], return_dict=False
    )
    assert targets(data, tokenizer) == ["a<|im_end|>"]


def sentencepiece_like():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(["Use < s > old / new", "### User: Assistant\nq"], trainers.BpeTrainer(vocab_size=34))
    backend.add_special_tokens([AddedToken("</s>", normalized=True, special=True)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("make", [tiny_tokenizer, sentencepiece_like, ByT5Tokenizer])
def test_inside_a_template_a_rows_text_stays_text(tmp_path, make):
    tokenizer, answer = make(), "Use <s>old</s> new"
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q</s>", "response": answer}])
    data = load(path, tokenizer, chat_template="default")
    text = tokenizer.apply_chat_template(chat("q</s>", answer), tokenize=False).removeprefix("<s>")
    plain = tokenizer(text.removesuffix("</s>\n"), add_special_tokens=False, split_special_tokens=True)["input_ids"]
    ids = data.train.batch([0])["input_ids"][0].tolist()
    assert ids[: ids.index(tokenizer.eos_token_id)][-len(plain) :] == plain
    assert data.train.prompts([0])[1] == [answer]
    assert "1 training row(s) hold control tokens, which are read as plain text" in warnings(data)
    kept = load(path, tokenizer, chat_template="default", split_special_tokens=False)
    assert kept.train.batch([0])["input_ids"][0].tolist().count(tokenizer.eos_token_id) == 3


@pytest.mark.parametrize("row", [{"prompt": "q", "response": "a</s>b"}, {"text": "a</s>b"}])
@pytest.mark.parametrize(
    "split, eos_count, said",
    [(False, 2, "kept as tokens"), (True, 1, "read as plain text"), (None, 1, "read as plain text")],
)
def test_without_a_template_a_rows_text_stays_text(tmp_path, row, split, eos_count, said):
    tokenizer = tiny_tokenizer()
    data = load(write_jsonl(tmp_path / "a.jsonl", [row]), tokenizer, split_special_tokens=split)
    assert data.train.batch([0])["input_ids"][0].tolist().count(tokenizer.eos_token_id) == eos_count
    assert f"1 training row(s) hold control tokens, which are {said}" in warnings(data)
    assert not tokenizer.split_special_tokens


def load_vision(path, model, processor, **flags):
    args = arguments(path, task="chat", max_length=256, image_folder=str(CASES), **flags)
    return load_vision_data(args, processor or tiny_processor(model))


@pytest.mark.parametrize("model", ["llava", "smolvlm", "paligemma"])
def test_text_stays_text_beside_images(tmp_path, model):
    processor = tiny_processor(model)
    path = write_jsonl(tmp_path / "a.jsonl", [{"image": "red.png", "question": "<eos>?", "answer": "a<eos>b"}])
    data = load_vision(path, model, processor)
    labels = data.train.batch([0])["labels"][0]
    assert processor.tokenizer.convert_ids_to_tokens(labels[labels >= 0]) == [*"a<eos>b", "<eos>"]
    assert data.train.prompts([0])[1] == ["a<eos>b"]


def test_thoughts_masks_and_results_beside_images(tmp_path):
    parts = [{"type": "text", "text": "No.", "train": False}, {"type": "text", "text": " Red"}]
    messages = [*chat("Colour?", parts, "Sure?"), {"role": "assistant", "content": "Yes", "reasoning": "Look"}]
    path, processor = (
        write_jsonl(tmp_path / "a.jsonl", [{"image": "red.png", "messages": messages}]),
        tiny_processor("llava"),
    )
    data = load_vision(path, "llava", processor)
    assert targets(data, processor.tokenizer) == [" Red<eos>", "<think>\nLook\n</think>\n\nYes<eos>"]


def test_a_space_that_joins_the_first_word_leaves_the_vision_fingerprint_as_released(tmp_path):
    processor = tiny_processor("llava")
    processor.tokenizer.add_tokens([" red"])
    processor.chat_template = processor.chat_template.replace("}}\n{% for part", "}}: {% for part")
    whole, short = (processor.chat_template.replace("assistant\n", end) for end in ("assistant: ", "assistant:"))
    for answer, is_same in (("red", True), ("blue", False)):
        path = write_jsonl(tmp_path / "a.jsonl", [{"image": "red.png", "question": "?", "answer": answer}])
        one, other = (load_vision(path, "llava", processor, chat_template=t).fingerprint for t in (whole, short))
        assert (one == other) == is_same


@pytest.mark.parametrize("recorded", [True, False])
def test_the_templates_date_is_that_of_the_runs_start(tmp_path, recorded):
    def first_row(**flags):
        data = load(CASES / "plain_pairs.jsonl", chat_template=str(CASES / "dated.jinja"), **flags)
        return data.template_date, tiny_tokenizer().decode(data.train.batch([0])["input_ids"][0])[:10]

    manifest = tmp_path / "checkpoint-3/checkpoint.json"
    write_jsonl(manifest, [{"template_date": "2024-02-29"} if recorded else {}])
    if not recorded:
        os.utime(manifest, (0, datetime.datetime(2024, 2, 29, 12).timestamp()))
    assert first_row(resume_from_checkpoint=str(manifest.parent)) == ("2024-02-29", "2024-02-29")
    assert first_row() == (datetime.date.today().isoformat(),) * 2


def test_a_processors_template_gets_the_runs_date_too():
    processor = tiny_processor("llava")
    processor.chat_template = "{{ strftime_now('%d %b %Y') }}" + processor.chat_template
    (row,) = examples(CASES / "image_part_value.jsonl", images=True)
    assert ChatRenderer(processor, "2024-02-29").render(row).text.startswith("29 Feb 2024")


def test_a_run_whose_template_prints_the_date_resumes_a_day_later_from_an_empty_cache(flags, tmp_path, monkeypatch):
    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return datetime.datetime.now().date() + datetime.timedelta(days=1)

    flags = flags | {"chat_template": CASES / "dated.jinja", "max_steps": 2, "save_steps": 1, "max_length": 128}
    first = run("train_lisa", **flags, output_dir=tmp_path / "first")
    monkeypatch.setattr(run_date.datetime, "date", Tomorrow)
    flags |= {"resume_from_checkpoint": first / "checkpoint-1", "cache_dir": tmp_path / "cache"}
    assert_same_weights(first, run("train_lisa", **flags, output_dir=tmp_path / "later"))


def test_tools_and_tags_that_a_row_has_written_out_stand_once(tmp_path):
    wrapping = "{% if tools %}{{ tools }}{% endif %}" + CHATML.replace(
        "m.content", "('<r>' + m.content + '</r>' if m.role == 'tool' else m.content)"
    )
    result = {"role": "tool", "content": "<r>\n9:00\n</r>"}
    messages = [*chat("q", "call", system=json.dumps(TOOLS)), result, chat("", "a")[1]]
    tokenizer = tiny_tokenizer(wrapping)
    data = load(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "tools": TOOLS}]), tokenizer)
    text = tokenizer.decode(data.train.batch([0])["input_ids"][0])
    assert (text.count(TOOLS[0]["function"]["name"]), text.count("<r>"), "<r>9:00</r>" in text) == (1, 1, True)


@pytest.mark.parametrize("splits, kept", [(None, ["<|box_start|>"]), (True, [])])
def test_a_special_token_that_marks_no_turn_and_no_image_stays_a_token(tmp_path, splits, kept):
    tokens, tokenizer = ["<|box_start|>", "<|video_pad|>", "<|eom_id|>", "<|im_start|>"], tiny_tokenizer(CHATML)
    tokenizer.add_tokens(tokens, special_tokens=True)
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "response": " ".join(tokens) + "."}])
    labels = load(path, tokenizer, split_special_tokens=splits).train.batch([0])["labels"]
    assert [token for token in tokens if tokenizer.convert_tokens_to_ids(token) in labels] == kept


def test_a_tekken_tokenizer_gives_mistrals_own_tokens(tmp_path):
    pytest.importorskip("mistral_common")
    vocab = [{"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None} for i in range(256)]
    config = {"pattern": r"\S+|\s+", "num_vocab_tokens": 256, "default_vocab_size": 356, "version": "v3"}
    tekken = {"config": config | {"default_num_special_tokens": 100}, "vocab": vocab}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    MistralConfig().save_pretrained(tmp_path)
    tokenizer = arguments("a").source(str(tmp_path)).load(AutoTokenizer)
    data = load(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat("2 + 2?", "4")}]), tokenizer)
    own = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat("2 + 2?"), return_dict=False)
    assert (data.train.prompts([0])[0]["input_ids"].tolist(), targets(data, tokenizer)) == ([own], ["4</s>"])


def test_the_alpaca_template_gives_mt_benchs_prompt(tmp_path):
    tokenizer = tiny_tokenizer((ROOT / "configs/alpaca.jinja").read_text())
    rows = [{"instruction": "Add.", "input": "2, 2", "output": "4", "history": [["Hi", "Hello"]]}]
    data = load(write_jsonl(tmp_path / "a.jsonl", rows), tokenizer)
    assert tokenizer.decode(data.train.batch([0])["input_ids"][0]) == (
        "<s>Below is an instruction that describes a task. Write a response that appropriately completes the request."
        "\n\n### Instruction: Hi\n\n### Response: Hello</s>### Instruction: Add.\n2, 2\n\n### Response: 4</s>"
    )
    assert targets(data, tokenizer) == [" Hello</s>", " 4</s>"]
