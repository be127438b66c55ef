"""Renders a conversation by a chat template, and finds the targets in the result.

The targets of an answer run from the generation prompt to the token that stops generation. To find them under any
template, each text of the row is rendered between two numbered marks, which also show what the template leaves out.
"""

import contextlib
import functools
import inspect
import itertools
import json
import re
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from common.args.flags import TrainingArguments
from common.base.errors import UsageError
from common.data.mix import Encoder
from common.data.read.formats import Conversation
from common.data.read.messages import has_masked_part, message_parts, message_text
from common.data.read.rows import BadRow

from .control_tokens import AS_TOKENS, FILLER, THOUGHT_END, THOUGHT_START
from .run_date import template_date
from .template import OPEN_THOUGHT, OTHER_TEMPLATE, ChatTemplate, set_chat_template

_MARK = re.compile(r"zq7x(\d{7})x7qz", re.IGNORECASE)
_MARK_LENGTH = 15
_THOUGHT = re.compile(rf"(\s*(?:{THOUGHT_START})?)(.*)({THOUGHT_END})(.*)", re.DOTALL)
_TAGGED_THOUGHT = re.compile(rf"\s*(?:{THOUGHT_START})\s*(.*?)\s*(?:{THOUGHT_END})\s*(.*)", re.DOTALL)
_LOST = {
    "thought": "the chat template leaves out an answer's thought. If the template has a switch for thinking, set it "
    'in the column `chat_template_kwargs`, as in {"enable_thinking": true}. Or remove the thought',
    "text": "the chat template leaves out some text of the assistant, as it may beside a call. Remove that text",
}
_THINKING_OFF = "have thoughts, but the template's generation prompt turns thinking off: turn it on when you generate"


@dataclass(slots=True)
class Rendered:
    text: str
    spans: list[tuple[int, int]]  # the characters of each answer, with its end-of-turn token
    answers: list[str]  # what a generated answer is compared with
    masked: list[tuple[int, int]] = field(default_factory=list)  # characters that are no targets after all
    weight: float = 1.0
    warnings: list[str] = field(default_factory=list)  # each completes "3 training row(s) …"
    lost: dict[int, str] = field(default_factory=dict)  # by an answer's number: "thought" or "text", if it is left out

    def halves(self) -> tuple[str, str]:
        """The prompt and the answer of a row that has no template."""
        start = self.spans[0][0] if self.spans else len(self.text)
        return self.text[:start], self.text[start:]

    def stored(self) -> tuple[Any, ...]:
        """This and `identity` are hashed into a data fingerprint, so their spelling is part of checkpoints' format."""
        optional = [self.masked, self.weight] if self.weight != 1 else [self.masked] if self.masked else []
        return (self.text, self.spans, self.answers, *optional)

    def identity(self) -> str:
        return f"_Rendered(text={self.text!r}, spans={self.spans!r}, answers={self.answers!r})"


class ChatRenderer:
    """Uses the template of a tokenizer or a processor, which needs no generation markers and may rewrite earlier turns.

    In a row, tokens that mark a turn or an image stay text. `split_special_tokens` decides for all special tokens.
    """

    def __init__(self, owner: Any, date: str | None = None, split_special_tokens: bool | None = None) -> None:
        self.template = ChatTemplate(owner, date)
        self._splits = split_special_tokens is not False
        self._takes_rendered = not split_special_tokens
        self.notes: dict[str, None] = {}  # lines for the start-up summary; rendering adds to them
        if eos := self.template.added_eos:
            self.notes[f"The chat template ends no answer with a special token, so {eos} is added."] = None

    def rows(self, conversation: Conversation) -> list[Rendered]:
        """Many templates drop the thoughts of earlier turns. Such answers get further rows, which end with them."""
        rows = []
        while (rendered := self.render(conversation)).lost:
            answers = conversation.answers
            lost = [answers[number] for number in rendered.lost]
            if lost[-1] == answers[-1] or conversation.columns:  # a fork's columns describe a single row
                raise BadRow(f"{_LOST[rendered.lost[max(rendered.lost)]]}, or pass --chat_template default")
            rows.append(self.render(replace(conversation, answers=[one for one in answers if one not in lost])))
            conversation = replace(conversation, messages=conversation.messages[: lost[-1] + 1], answers=lost)
        return [rendered, *reversed(rows)]

    def render(self, conversation: Conversation) -> Rendered:
        """Raises `BadRow` if the template refuses the conversation, or leaves out a message or a call."""
        template = self.template
        if conversation.template_kwargs:
            template = _with_options(template, json.dumps(conversation.template_kwargs, default=str))
        messages, answers, tools = conversation.messages, conversation.answers, conversation.tools
        if self._takes_rendered:
            if any(_is_rendered(template, message) for message in messages if message["role"] == "user"):
                return _as_it_is(template, conversation)
            messages = [*messages[:-1], _without_stop_token(template, messages[-1])]
        if not template.shows_system and messages[0]["role"] == "system" and messages[1]["role"] == "user":
            self.notes["The chat template takes no system message, so it opens the first user message."] = None
            mask = {"train": False} if has_masked_part(messages[0]) else {}
            opening = {"type": "text", "text": message_text(messages[0]) + "\n\n", **mask}
            messages = [_opened_with(messages[1], opening), *messages[2:]]
            answers = [index - 1 for index in answers]
        messages = [_without_result_tags(template, message) for message in messages]
        control = template.markers if self._takes_rendered and self._splits else template.control
        (messages, tools), warnings = control.escaped([messages, tools], self._splits)
        problems = []
        for spelling in template.call_spellings([_with_thought_in_place(template, one) for one in messages]):
            try:
                return _MarkedChat(template, spelling, tools, warnings).rendered(answers)
            except BadRow as problem:
                problems.append(problem)
        # If one spelling got past the template, its problem is the row's real one.
        raise min(problems, key=lambda problem: "template failed" in str(problem))


def use_template(encoder: Encoder, args: TrainingArguments, owner: Any) -> ChatRenderer:
    """The run's renderer. The tokenizer or processor gets the template in use, so that it is saved with the model."""
    if args.chat_template:
        set_chat_template(owner, args.chat_template)
    elif not owner.chat_template:
        set_chat_template(owner, "default")
        encoder.report.append("The model has no chat template, so the default one is used, and saved with it.")
    renderer = ChatRenderer(owner, template_date(args, owner), args.split_special_tokens)
    encoder.template_date, encoder.end_token = renderer.template.date, renderer.template.end_token
    return renderer


@functools.lru_cache(maxsize=16)  # every row may have its own
def _with_options(template: ChatTemplate, options_json: str) -> ChatTemplate:
    """Options such as `enable_thinking` change how turns open and end, so the template is learnt again."""
    options, parameters = json.loads(options_json), inspect.signature(template.owner.apply_chat_template).parameters
    if taken := options.keys() & ({"messages", *parameters} - {"documents"}):
        raise BadRow(f"`chat_template_kwargs` cannot set `{min(taken)}`. Remove it")
    try:
        return ChatTemplate(template.owner, template.date, options)
    except UsageError as problem:
        raise BadRow(f"the chat template does not take these `chat_template_kwargs`. {problem}") from None


def _is_rendered(template: ChatTemplate, question: dict[str, Any]) -> bool:
    """Whether the text opens as the template opens a turn, and then ends it or has the generation prompt."""
    text = message_text(question).strip()
    is_closed = template.prompt_tokens in text[1:] or text.endswith(tuple(template.answer_ends))
    return bool(template.prompt_tokens) and text.startswith(template.openers) and is_closed


def _as_it_is(template: ChatTemplate, conversation: Conversation) -> Rendered:
    """A prompt that the template has rendered before, its answer, and the end of the turn if that is missing."""
    messages = conversation.messages
    if len(messages) != 2 or conversation.tools or conversation.images or messages[1].keys() != {"role", "content"}:
        raise BadRow("a message is already rendered by the chat template. Give its plain text")
    prompt, answer = map(message_text, messages)
    if template.prompt_tokens not in prompt:
        raise BadRow("the prompt is already rendered, but lacks the generation prompt. Give its plain text")
    prompt = template.bos + prompt.removeprefix(template.bos)
    stop = template.answer_end.search(answer)
    if stop and answer[stop.end() :].strip().removesuffix(template.eos):
        raise BadRow("the row is already rendered, and its answer goes on after the end of the turn. Split it")
    text = prompt + (answer[: stop.end()] if stop else answer + template.closing + template.added_eos)
    spans = [(len(prompt), len(text))] * len(conversation.answers)
    warning = "are already rendered by the chat template, so it is not applied again"
    return Rendered(text, spans, [answer[: stop.start()] if stop else answer], warnings=[warning])


def _without_stop_token(template: ChatTemplate, message: dict[str, Any]) -> dict[str, Any]:
    """People end answers with one, for tools that add none. After a space it is a word, and after <s> HTML."""
    if not template.last_stop.search(text := message_text(message)) or "<s>" in text:
        return message
    *parts, last = message_parts(message)
    return message | {"content": [*parts, last | {"text": template.last_stop.sub("", last.get("text", ""))}]}


def _without_result_tags(template: ChatTemplate, message: dict[str, Any]) -> dict[str, Any]:
    """A tool's result may be stored in the very tags that the template adds."""
    if message["role"] != "tool" or not template.result_tags or len(parts := message_parts(message)) != 1:
        return message
    start, end = map(re.escape, template.result_tags)
    inner = re.fullmatch(rf"{start}(.*){end}", message_text(message).strip(), re.DOTALL)
    return message | {"content": [parts[0] | {"text": inner[1].strip()}]} if inner else message


def _with_thought_in_place(template: ChatTemplate, message: dict[str, Any]) -> dict[str, Any]:
    """Put a thought under the key that the template reads. If it reads none, the thought opens the answer."""
    if message["role"] != "assistant":
        return message
    message, parts = dict(message), message_parts(message)
    thought = message.pop("reasoning_content", None)
    may_be_tagged = thought is None and template.needs_thought_key and parts and parts[0].get("train", True)
    if may_be_tagged and (tagged := _TAGGED_THOUGHT.match(parts[0].get("text", ""))):
        thought, message["content"] = tagged[1], [parts[0] | {"text": tagged[2]}, *parts[1:]]
    if thought is None:
        return message
    if template.thought_key or template.turns_thinking_off:
        return message | {template.thought_key or "reasoning_content": thought}
    start, end = template.thought_tags
    return _opened_with(message, {"type": "text", "text": f"{start}\n{thought.strip()}\n{end}\n\n"})


def _opened_with(message: dict[str, Any], part: dict[str, Any]) -> dict[str, Any]:
    """An answer's texts become one part where they can, since some templates show only the first."""
    parts = message_parts(message)
    if message["role"] == "assistant" and parts and parts[0].keys() == part.keys():
        part, parts = part | {"text": part["text"] + parts[0]["text"]}, parts[1:]
    return message | {"content": [part, *parts]}


class _Piece(NamedTuple):
    """A text of the row. Piece n stands between the marks 2n and 2n + 1."""

    message: int
    kind: str  # text, masked, thought or call
    marked: str


class _MarkedChat:
    """A conversation that is rendered with marks. But for them, its text is what the template gives anyone."""

    def __init__(self, template: ChatTemplate, messages: list[dict[str, Any]], tools: Any, warnings: list[str]) -> None:
        self._template, self._tools, self._warnings = template, tools, list(warnings)
        stock = template.apply(messages, tools)
        if not stock.isascii() and re.search("[\ud800-\udfff]", stock):
            raise BadRow("a tool or a tool call has a broken character. Correct it")
        without_tools = None
        with contextlib.suppress(BadRow):  # another template may serve rows without tools, and refuse calls
            without_tools = template.apply(messages) if tools else None
        if without_tools == stock:
            remedy = f"{OTHER_TEMPLATE}, or move them from `tools` into the system message"
            raise BadRow(f"the row has tools, and the chat template does not show them. {remedy}")

        self._pieces: list[_Piece] = []
        marked = [self._marked(message, index) for index, message in enumerate(messages)]
        text = template.apply(marked, tools)
        self._require_shown(messages, text)
        if _MARK.sub("", text) != stock:  # the template looks at how a question starts or ends
            marked = [one if one["role"] == "assistant" else old for one, old in zip(marked, messages, strict=True)]
            text = template.apply(marked, tools)
        if _MARK.sub("", text) != stock:
            raise BadRow("the chat template rewrites an answer, so it cannot be found. Pass another --chat_template")
        self._messages = marked
        self._set_text(text)

    def rendered(self, answers: list[int]) -> Rendered:
        template, prompt = self._template, ""  # of the last answer
        if answers and answers[-1] and template.has_prompt:
            with contextlib.suppress(BadRow):
                prompt = template.apply(self._messages[: answers[-1]], self._tools, add_generation_prompt=True)
        if prompt:
            self._follow_prompt(prompt, answers[-1])

        text, spans, references = self._text, {}, []
        for index in answers:
            start = self._start(index)
            end, added = self._end(index)
            if index == answers[-1] and prompt and text.startswith(prompt):
                start = min(start, len(prompt))  # the answer may repeat the prompt's words, after an empty thought
            stop = template.stop.search(text, start, end)
            if stop and stop.end() < end and AS_TOKENS not in self._warnings:
                raise BadRow(
                    f"the chat template puts {stop[0]} inside message {index + 1}, so generation would stop before "
                    "the rest of it. Pass another --chat_template, such as `default`"
                )
            references.append(self._reference(index, start, end))
            if added:
                text = text[:end] + added
            spans[index] = start, end + len(added)

        masked = []
        lost: dict[int, str] = {}
        for number, (index, kind, _) in enumerate(self._pieces):
            first, last = self._places.get(2 * number, -1), self._places.get(2 * number + 1, -1)
            if kind == "masked":
                if last >= 0:  # without its first mark, the template has cut the piece's start, such as a thought
                    masked.append((first if first >= 0 else self._around[index][0], last))
            elif index in spans and not all(spans[index][0] <= place < spans[index][1] for place in (first, last)):
                if kind == "call":
                    raise BadRow(
                        "the chat template puts other text between the calls of one message. Give each its own message"
                    )
                lost.setdefault(answers.index(index), kind)
        text, targets = _MARK.sub("", text), self._unmarked(spans.values())
        return Rendered(text, targets, references, self._unmarked(masked), warnings=self._warnings, lost=lost)

    def _marked(self, message: dict[str, Any], index: int) -> dict[str, Any]:
        """The message with its texts between marks, which stand inside any spaces that a template might trim."""

        def mark(text: str, kind: str) -> str:
            if not text.strip():
                return text
            marked = f"zq7x{2 * len(self._pieces):07}x7qz{text.strip()}zq7x{2 * len(self._pieces) + 1:07}x7qz"
            self._pieces.append(_Piece(index, kind, marked))
            return text[: len(text) - len(text.lstrip())] + marked + text[len(text.rstrip()) :]

        def mark_part(part: dict[str, Any]) -> dict[str, Any]:
            if "text" not in part:
                return part
            if part.get("train") is False:
                return part | {"text": mark(part["text"], "masked")}
            if message["role"] == "assistant" and (found := _THOUGHT.match(part["text"])):
                return part | {"text": found[1] + mark(found[2], "thought") + found[3] + mark(found[4], "text")}
            return part | {"text": mark(part["text"], "text")}

        result, thought_key = dict(message), self._template.thought_key or "reasoning_content"
        if message["role"] == "assistant" and thought_key in message:
            result[thought_key] = mark(message[thought_key], "thought")
        result["content"] = list(map(mark_part, message_parts(message)))
        if "tool_calls" in message:
            result["tool_calls"] = [
                call | {"function": call["function"] | {"name": mark(call["function"]["name"], "call")}}
                for call in message["tool_calls"]
            ]
        return result

    def _require_shown(self, messages: list[dict[str, Any]], text: str) -> None:
        """Templates skip what they do not know, which would train on half a conversation."""
        shown = {int(number) // 2 for number in _MARK.findall(text)}
        missing = [piece for number, piece in enumerate(self._pieces) if number not in shown]
        for role in (messages[piece.message]["role"] for piece in missing):
            if role != "assistant":
                raise BadRow(f"the chat template does not show a {role} message. {OTHER_TEMPLATE}")
        arguments = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ())]
        words = [max(re.findall(r"(?<![\\\w])[A-Za-z]+", json.dumps(one)), key=len, default="") for one in arguments]
        hides_arguments = not self._template.shows_calls and any(word not in text for word in words)
        if hides_arguments or any(piece.kind == "call" for piece in missing):
            raise BadRow(f"the row has tool calls, and the chat template does not show them all. {OTHER_TEMPLATE}")

    def _set_text(self, text: str) -> None:
        """Find where each mark and message stands. A template may repeat a text, and then its first place counts."""
        self._text = text
        self._places: dict[int, int] = {}
        for mark in _MARK.finditer(text):
            self._places.setdefault(int(mark[1]), mark.start())
        groups = itertools.groupby(self._places, key=lambda number: self._pieces[number // 2].message)
        runs = [(message, [self._places[number] for number in numbers]) for message, numbers in groups]
        starts = [*(run[0] for _, run in runs), len(text)]
        ends = [0, *(run[-1] + _MARK_LENGTH for _, run in runs)]
        # The end of the mark before a message, the start and end of its own run of marks, and the next one's start.
        self._around: dict[int, tuple[int, int, int, int]] = {}
        for n, (message, _) in enumerate(runs):
            self._around.setdefault(message, (ends[n], starts[n], ends[n + 1], starts[n + 1]))

    def _unmarked(self, spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        """Where the spans lie once the marks are removed."""
        marks = [mark.start() for mark in _MARK.finditer(self._text)]
        return [
            (start - _MARK_LENGTH * bisect_left(marks, start), end - _MARK_LENGTH * bisect_left(marks, end))
            for start, end in spans
        ]

    def _follow_prompt(self, prompt: str, index: int) -> None:
        """Make the last answer follow the very prompt that inference uses, and keep its thought where that can be.

        Many templates render a finished answer as history: without its thought, or after a shorter prompt.
        """
        template = self._template
        thoughts = [piece.marked for piece in self._pieces if (piece.message, piece.kind) == (index, "thought")]
        if self._text.startswith(prompt) and all(one[-_MARK_LENGTH:] in self._text for one in thoughts):
            return
        if index < len(self._messages) - 1:
            self._set_text(template.apply(self._messages[: index + 1], self._tools))
        lost = "\n".join(one for one in thoughts if one[-_MARK_LENGTH:] not in self._text)
        answer = self._text[self._start(index) :]
        start, end = template.thought_tags
        if re.search(OPEN_THOUGHT, prompt[-100:]):
            answer = answer.lstrip().removeprefix(start).lstrip()
            if lost or end not in answer:
                thought = f"{lost}\n" if lost else ""  # a second line break would merge with the prompt's last token
                answer = f"{thought}{end}\n\n{answer.removeprefix(end).lstrip()}"
        elif template.turns_thinking_off:
            if thoughts and not lost:
                self._warnings.append(_THINKING_OFF)
                return
        elif lost and not template.thought_key:
            answer = f"{start}\n{lost}\n{end}\n\n{answer.lstrip()}"
        self._set_text(prompt + answer)

    def _start(self, index: int) -> int:
        """Where the prompt of an answer ends."""
        if index not in self._around:
            raise BadRow(f"the chat template does not show message {index + 1}. {OTHER_TEMPLATE}")
        previous, first, _, _ = self._around[index]
        after_role = self._messages[index - 1]["role"] if index else "user"
        is_next, is_call = index - 1 in self._around, "tool_calls" in self._messages[index]
        return previous + self._template.end_of_prompt(self._text[previous:first], after_role, is_next, is_call)

    def _end(self, index: int) -> tuple[int, str]:
        """Where an answer ends, and what must be added there because the template leaves a last answer open."""
        template, text, messages = self._template, self._text, self._messages
        is_call, (_, _, last, limit) = "tool_calls" in messages[index], self._around[index]
        if stop := (template.answer_or_call_end if is_call else template.answer_end).search(text, last, limit):
            return stop.end(), ""
        is_final = not _MARK.search(text, last)
        added = template.added_call_end if is_call else template.added_end
        if added and is_final:
            return len(text), added
        if is_call:  # no token ends it, so it ends where the conversation would without the later messages
            turn = text.rstrip() if is_final else template.apply(messages[: index + 1], self._tools).rstrip()
            if not text.startswith(turn) or not last <= len(turn) <= limit:
                raise BadRow("the end of a tool call cannot be told from what follows it. Pass another --chat_template")
            end = len(turn)
        else:
            content = message_text(messages[index])
            spaces = content[len(content.rstrip()) :]
            endings = (spaces + template.closing, template.closing, spaces, "")
            end = last + len(next(ending for ending in endings if text.startswith(ending, last)))
        return end, template.added_eos if is_final else ""

    def _reference(self, index: int, start: int, end: int) -> str:
        """An answer as evaluation expects it."""
        template, message, first_word = self._template, self._messages[index], self._around[index][1]
        opening, rest = self._text[start:first_word], self._text[first_word:end]
        is_plain = message.keys() <= {"role", "content", "name"} and not re.search(THOUGHT_END, message_text(message))
        if is_plain or not template.opening.strip():
            opening = opening.removeprefix(template.opening)
        if is_plain:
            opening = template.visible_opening.lstrip() + ("" if opening.strip() else opening)
        endings = [template.closing, *(() if "tool_calls" in message else template.answer_ends)]
        rest = rest.removesuffix(next((ending for ending in endings if rest.endswith(ending)), ""))
        return _MARK.sub("", opening + rest).replace(FILLER, "")
