"""Chooses a chat template, and learns how it opens and ends an answer by rendering a few sample conversations."""

import bisect
import contextlib
import copy
import datetime
import functools
import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from common.base.errors import UsageError
from common.data.read.messages import THOUGHT_KEYS, message_parts, message_text
from common.data.read.rows import BadRow

from .control_tokens import THOUGHT_END, THOUGHT_START, ControlTokens, any_of, content_tokens

# Only words and the EOS token, so it suits any tokenizer without new embeddings.
_DEFAULT_TEMPLATE = """\
{% if tools %}{{ '### Tools:\\n' + tools | tojson + '\\n\\n' }}{% endif %}
{% for message in messages %}
{{- '### ' + message.role | capitalize + ':\\n' -}}
{% if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
{% if message.content is string %}{{ message.content }}{% else %}
{% for part in message.content %}
{{- part.text if part.type == 'text' else (image_token or '<image>') + '\\n' -}}
{% endfor %}
{% endif %}
{% for call in message.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
{{- (eos_token + '\\n') if message.role == 'assistant' else '\\n\\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"""
OTHER_TEMPLATE = "Pass a --chat_template that does, such as `default`"
OPEN_THOUGHT = rf"({THOUGHT_START})\s*$"

# The samples' texts. Letters and digits pass unchanged through a template's filters.
_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP = "Zq7system", "Zq7question", "Zq7answer", "Zq7follow"
_THOUGHT, _FIRST_ARGUMENT, _ARGUMENT, _RESULT = "Zq7thought", "Zq7first", "Zq7argument", "Zq7result"
_ASKING, _ANSWERING = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": _PARAMETERS}}]


def set_chat_template(owner: Any, template: str) -> None:
    """Give a tokenizer or processor the --chat_template: a file, Jinja text, or `default`."""
    tokenizer = getattr(owner, "tokenizer", owner)
    if template == "default":
        if tokenizer.eos_token is None:
            raise UsageError("The tokenizer has no EOS token to end an answer with. Pass --chat_template.")
        adds_bos = tokenizer.bos_token is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        template = "{{ bos_token }}" * adds_bos + _DEFAULT_TEMPLATE
        if owner is not tokenizer:  # the tokenizer need not know the processor's marker
            template = f"{{% set image_token = {json.dumps(str(owner.image_token))} %}}{template}"
    elif os.path.isfile(os.path.expanduser(template)):
        path = Path(template).expanduser()
        try:
            content = path.read_bytes()
            template = content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
            if path.suffix == ".json":
                template = "" + json.loads(template)["chat_template"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"--chat_template {path} cannot be read ({error!r}). Give Jinja text, or JSON with a `chat_template`."
            ) from None
    elif "{{" not in template:
        raise UsageError(f"--chat_template {template} is neither a file nor a Jinja template. Check the path.")
    owner.chat_template = template


def usable_template(owner: Any, template: str | None = None) -> "ChatTemplate | None":
    """`template`, or else the owner's, which it keeps. Loading the data reports an unusable one, if a row needs it."""
    owner = copy.copy(owner)
    with contextlib.suppress(UsageError):
        if template:
            set_chat_template(owner, template)
        if getattr(owner, "chat_template", None):
            return ChatTemplate(owner)
    return None


def stop_token_ids(owner: Any) -> list[int]:
    """The tokens with which training ends an answer or a call, for a generation config: EOS, and the template's own."""
    tokenizer, template = getattr(owner, "tokenizer", owner), usable_template(owner)
    ids = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(template.stops if template else [])]
    return [token for token in dict.fromkeys(ids) if token is not None]


def shared_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the longest common prefix."""
    return bisect.bisect_left(range(1, min(len(one), len(other)) + 1), True, key=lambda n: one[:n] != other[:n])


class ChatTemplate:
    """The template of a tokenizer or a processor, with a row's `options`. `date` is today."""

    def __init__(self, owner: Any, date: str | None = None, options: dict[str, Any] | None = None) -> None:
        self.owner, self.date, self._options = owner, date, options or {}
        tokenizer = getattr(owner, "tokenizer", owner)
        self.eos: str = tokenizer.eos_token or ""
        added = any_of([token for token in tokenizer.get_added_vocab() if token.strip()])
        self._token = re.compile(added)
        self._landmark = re.compile(f"{added}|{THOUGHT_START}|{THOUGHT_END}")
        self._word = re.compile(rf"{self._landmark.pattern}|\w+|.", re.DOTALL)

        self._takes_parts = owner is not tokenizer
        if not self._takes_parts and _ANSWER not in self._sample(_ASKING, _ANSWERING):
            self._takes_parts = True  # a multimodal model's tokenizer has its processor's template
            self._takes_parts = _ANSWER in self._sample(_ASKING, _ANSWERING)
        try:
            answered = self.apply([_ASKING, _ANSWERING])
            asked, prompt = self.apply([_ASKING]), self.apply([_ASKING], add_generation_prompt=True)
        except BadRow as problem:
            raise UsageError(f"On a plain question and answer, {problem}.") from None
        if _ANSWER not in answered:
            raise UsageError(f"The chat template does not show the assistant's messages. {OTHER_TEMPLATE}.")
        self.shows_system = _SYSTEM in self._sample({"role": "system", "content": _SYSTEM}, _ASKING, _ANSWERING)
        before_question = asked.partition(_QUESTION)[0]
        self._learn_prompt(asked, prompt, answered)
        self._learn_end_of_answer(before_question, tail=_after(answered, _ANSWER))
        self._learn_calls()
        self._learn_thoughts()

        self.stop, self.answer_end = re.compile(any_of(self.stops)), re.compile(any_of(self.answer_ends))
        self.answer_or_call_end = re.compile(any_of([*self.answer_ends, self._call_end]))
        self.last_stop = re.compile(rf"(?<=\S)({any_of([*self.stops, self.eos])})\s*\Z")  # at the end of a row's text
        self.control = ControlTokens(tokenizer, self.turn_tokens.union(self.stops))
        self.markers = ControlTokens(tokenizer, self.turn_tokens.union(self.stops), content_tokens(owner))
        self.bos = tokenizer.bos_token if asked.startswith(tokenizer.bos_token or "\0") else ""
        self.openers = tuple(self.control.pattern.findall(before_question))
        tokens = list(self.control.pattern.finditer(self._header))
        self.prompt_tokens = self._header[tokens[0].start() : tokens[-1].end()] if tokens else ""
        # Words that the template puts before each answer are generated too, and evaluation compares what is generated.
        self.visible_opening = ControlTokens(tokenizer).pattern.sub("", re.split(THOUGHT_END, self.opening)[-1])

    def apply(self, messages: list[dict[str, Any]], tools: list[Any] | None = None, **options: Any) -> str:
        content = message_parts if self._takes_parts else message_text
        messages = [message | {"content": content(message)} for message in messages]
        if tools:
            options["tools"] = tools
        if self.date:
            source = self.owner.chat_template
            if isinstance(source, dict):
                source = source["tool_use" if tools and "tool_use" in source else "default"]
            options["chat_template"] = _fixed_clock(self.date) + source
        try:
            return self.owner.apply_chat_template(messages, tokenize=False, **self._options, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(
                f"the chat template failed: {error}. Correct the row, or pass another --chat_template"
            ) from None

    def call_spellings(self, messages: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
        """The forms in which templates want tool calls, to be tried in order."""
        if not any("tool_calls" in message for message in messages):
            return [messages]
        with_ids = _with_call_ids(messages)
        as_text = [_with_arguments_as_text(messages), _with_arguments_as_text(with_ids)]
        return as_text if self._prints_arguments else [messages, with_ids, *as_text]

    def end_of_prompt(self, text: str, after_role: str, is_next: bool, is_call: bool) -> int:
        """Where the generation prompt ends in `text`, which leads from a message to the first word of an answer.

        Earlier turns may show only a part of the prompt, such as its role without the tag that opens a thought.
        `is_next` says that no message without text lies in between.
        """
        header = self._header_after_result if after_role == "tool" else self._header
        if is_next and self.has_prompt and after_role in ("user", "tool"):
            if header and text.startswith(header):
                return len(header)
            # An empty turn may stand before a call. Its stop token then belongs to the answer.
            stops = list(self.stop.finditer(text))[len(self.stop.findall(header)) :]
            text = text[: stops[-1].start()] if stops and is_call else text
        ends = []
        for landmark in list(self._landmark.finditer(header)) or re.finditer(r"\w+", header):
            if (position := text.rfind(landmark[0])) >= 0:
                words = self._word.findall(header, landmark.start())
                shared = words[: shared_start(words, self._word.findall(text, position))]
                ends.append(position + len("".join(shared)))
        if after_role == "assistant" and text.strip() and not ends and not self.stop.search(text):
            return 0  # the template runs two messages of the assistant together
        opened = re.search(OPEN_THOUGHT, text)
        return max(ends, default=opened.start() if opened else len(text))

    def _sample(self, *messages: dict[str, Any], **options: Any) -> str:
        """Empty if the template refuses the messages."""
        spellings = self.call_spellings(list(messages))
        for spelling in spellings:
            with contextlib.suppress(BadRow):
                return self.apply(spelling, _TOOLS if len(spellings) > 1 else None, **options)
        return ""

    def _learn_prompt(self, asked: str, prompt: str, answered: str) -> None:
        header, lead = _after(prompt, _QUESTION), _between(answered, _QUESTION, _ANSWER)
        self.opening = lead[len(header) :] if lead.startswith(header) else ""  # what the model writes before an answer
        # A template that ignores `add_generation_prompt` may always give the prompt, need none, or simply lack it.
        always_prompts = len(self._token.findall(header[: shared_start(header, lead)])) > 1
        self.has_prompt = prompt != asked or always_prompts or (lead.startswith(header) and not self.opening.strip())
        if not self.has_prompt:
            header, self.opening = lead, ""
        self._header = header  # from the end of a question to the end of the prompt
        opened = re.search(OPEN_THOUGHT, header)
        start = opened[1] if opened else "[THINK]" if self._token.fullmatch("[THINK]") else "<think>"
        self.thought_tags = start, start.replace("START", "END") if "START" in start else f"{start[0]}/{start[1:]}"
        self.turns_thinking_off = not opened and re.search("think|thought", header, re.IGNORECASE) is not None

    def _learn_end_of_answer(self, before_question: str, tail: str) -> None:
        """`tail` follows a conversation's last answer."""
        later = self._sample(_ASKING, _ANSWERING, _ASKING | {"content": _FOLLOW_UP}, _ANSWERING | {"content": "Yes"})
        gap, closers = _between(later, _ANSWER, _FOLLOW_UP), self._token.findall(tail)
        after_question = self._token.findall(self._header)
        opens_question = self._token.findall(before_question)[-1:]
        wraps_text = opens_question and self._token.findall(self.opening)[-1:] == opens_question
        if wraps_text and after_question[1:2] and after_question[1] in closers:
            del after_question[0]  # it closes the text, and the next token the turn
        self._usual_ends = {self.eos, *after_question[:1]}
        thoughtful = self._sample(_ASKING, _ANSWERING | dict.fromkeys(THOUGHT_KEYS, _THOUGHT))
        self._after_thought = _between(thoughtful, _THOUGHT, _ANSWER)
        between_turns = self._end_token(tail, gap)
        if between_turns not in closers and not gap.lstrip().startswith(between_turns):
            between_turns = ""

        self.added_end = ""  # after a last answer that the template leaves open
        self.end_token, self.closing = between_turns, tail.rstrip() or tail
        if closers:
            self.end_token = next(token for token in (between_turns, self.eos, closers[0]) if token in closers)
            self.closing = _through(tail, self.end_token)
        elif between_turns:  # the token that opens the user's turn is what ends the answer
            self.closing = _through(gap, between_turns)
            self.added_end = self.closing.removeprefix(tail)
        self.added_eos = "" if self.end_token else self.eos  # where turns end in plain words
        self.answer_ends = {self.end_token, between_turns} - {""}
        self.turn_tokens = {*self._token.findall(self._header + gap), *self.answer_ends}
        self._usual_ends |= self.answer_ends

    def _learn_calls(self) -> None:
        call, result = _calling(_ARGUMENT), {"role": "tool", "content": _RESULT}
        self._prints_arguments = False
        self._prints_arguments = str({"key": _ARGUMENT}) in self._sample(_ASKING, call)  # it expects JSON text
        called, answered = self._sample(_ASKING, call), self._sample(_ASKING, call, result, _ANSWERING)
        self.shows_calls = _ARGUMENT in called
        if self.has_prompt:
            header = _after(self._sample(_ASKING, call, result, add_generation_prompt=True), _RESULT)
        else:
            header = _between(answered, _RESULT, _ANSWER)
        self._header_after_result = header or self._header
        wrapped = re.search(rf"(<[^<>]+>|\[[^][]+\])\s*{_RESULT}\s*(<[^<>]+>|\[[^][]+\])", answered)
        self.result_tags = wrapped.groups() if wrapped else None  # between which it puts a tool's result

        tail = _after(called, _ARGUMENT)
        gap = _between(answered, _ARGUMENT, _RESULT) or tail
        twice = self._sample(_ASKING, _calling(_FIRST_ARGUMENT, _ARGUMENT))
        self._call_end = self._end_token(tail, gap, self._token.findall(_between(twice, _FIRST_ARGUMENT, _ARGUMENT)))
        self.added_call_end = _through(gap, self._call_end).removeprefix(tail)

    def _learn_thoughts(self) -> None:
        self.thought_key, within_answer = None, ""  # the key under which the template looks for a thought
        for message in (_ANSWERING, _calling(_ARGUMENT)):
            for key in THOUGHT_KEYS:
                if not self.thought_key and _THOUGHT in (text := self._sample(_ASKING, message | {key: _THOUGHT})):
                    self.thought_key, within_answer = key, _between(text, _THOUGHT, _ANSWER)
        tagged = self._sample(_ASKING, _ANSWERING | {"content": f"<think>{_THOUGHT}</think>{_ANSWER}"})
        keyed = self._sample(_ASKING, _ANSWERING | {self.thought_key or "": _THOUGHT})
        # Such a template would take a thought in tags for a part of the answer.
        self.needs_thought_key = _THOUGHT in keyed and "".join(keyed.split()) != "".join(tagged.split())
        others = sorted(token for token in (*self.answer_ends, self._call_end) if token not in within_answer)
        self.stops = list(filter(None, dict.fromkeys([self.end_token, *others])))  # generation must stop at these

    def _end_token(self, tail: str, gap: str, between_calls: Collection[str] = ()) -> str:
        """The token that ends a turn. `tail` follows the turn if it is the last, and `gap` if a message follows."""
        ahead = self._token.findall(gap)
        closers = [token for token in ahead if token in tail]
        own = [token for token in closers if token not in self._header]
        # A token that also closes a thought does not end the turn, if the turn has a closer of its own.
        candidates = [one for one in closers if one in self._usual_ends and not (own and one in self._after_thought)]
        if self.eos in candidates:  # whatever else closes the turn, generation stops here
            return self.eos
        candidates += [token for token in (*reversed(own), *ahead) if token not in between_calls]
        return next(iter(candidates + own[::-1]), "")


@functools.cache
def _fixed_clock(date: str) -> str:
    """Jinja that redefines `strftime_now` to give `date`, and prints nothing. Templates take no Python functions."""
    day = datetime.date.fromisoformat(date)
    values = {f"%{letter}": day.strftime(f"%{letter}") for letter in "aAbBcdDeFHIjmMpSTuUwWxXyYzZ"}
    values |= {"%-d": str(day.day), "%-m": str(day.month)}
    filters = "".join(f" | replace({json.dumps(code)}, {json.dumps(value)})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _calling(*arguments: str) -> dict[str, Any]:
    calls = [{"type": "function", "function": {"name": "find", "arguments": {"key": one}}} for one in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _after(text: str, sample: str) -> str:
    return text.rpartition(sample)[2] if sample in text else ""


def _between(text: str, first: str, second: str) -> str:
    return _after(text.rpartition(second)[0], first)


def _through(text: str, token: str) -> str:
    return text[: text.find(token) + len(token)]


def _with_call_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give calls ids of nine characters, as Mistral demands, and each result the id and name of its call."""
    result, count = [], 0
    pending: list[tuple[Any, dict[str, Any]]] = []  # calls without a result, each with the row's own id
    for message in messages:
        if "tool_calls" in message:
            calls = [call | {"id": f"call{count + n:05}"} for n, call in enumerate(message["tool_calls"])]
            pending = [(old.get("id"), new) for old, new in zip(message["tool_calls"], calls, strict=True)]
            message, count = message | {"tool_calls": calls}, count + len(calls)
        elif message["role"] == "tool" and pending:
            ids = [old for old, _ in pending]
            _, call = pending.pop(ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        result.append(message)
    return result


def _with_arguments_as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [m | {"tool_calls": list(map(as_text, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]
