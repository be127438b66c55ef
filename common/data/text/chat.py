"""Renders a conversation by a chat template, and finds the assistant's turns in the result."""

import bisect
import contextlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.base.errors import UsageError
from common.data.read.formats import Conversation, message_text
from common.data.read.rows import BadRow

# Only words and the EOS token, so it suits any tokenizer without new embeddings.
_DEFAULT_TEMPLATE = """\
{% if tools %}{{ '### Tools:\\n' + tools | tojson + '\\n\\n' }}{% endif %}
{% for message in messages %}
{{- '### ' + message.role | capitalize + ':\\n' -}}
{% if message.content is string %}{{ message.content }}{% else %}
{% for part in message.content %}
{{- part.text if part.type == 'text' else (image_token or '<image>') + '\\n' -}}
{% endfor %}
{% endif %}
{% for call in message.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
{{- (eos_token + '\\n') if message.role == 'assistant' else '\\n\\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"""
DEFAULT_TEMPLATE_NOTE = "The {} has no chat template, so the default one is used, and saved with the model."
_STAND_IN = "Zq7x0Answer0x7qZ"  # letters and digits pass unchanged through a template's filters
_OTHER_TEMPLATE = "Pass a --chat_template that does, such as `default`"


@dataclass(slots=True)
class Rendered:
    text: str
    spans: list[tuple[int, int]]  # the characters of each answer, with its end-of-turn token
    answers: list[str]  # the same text, without that token

    def identity(self) -> str:
        """Hashed into the data fingerprint that checkpoints hold, so this spelling is part of their format."""
        return f"_Rendered(text={self.text!r}, spans={self.spans!r}, answers={self.answers!r})"


def set_chat_template(owner: Any, template: str) -> None:
    """Give a tokenizer or processor the --chat_template: a file, Jinja text, or `default`."""
    tokenizer = getattr(owner, "tokenizer", owner)
    if template == "default":
        if tokenizer.eos_token is None:
            raise UsageError("The tokenizer has no EOS token to end an answer with. Pass --chat_template.")
        adds_bos = tokenizer.bos_token is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        template = "{{ bos_token }}" * adds_bos + _DEFAULT_TEMPLATE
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


def stop_token_ids(owner: Any) -> list[int]:
    """The tokens with which training ends an answer, for a generation config: EOS, and the template's own."""
    ids = [getattr(owner, "tokenizer", owner).eos_token_id]
    with contextlib.suppress(UsageError):  # a run on plain text needs no usable template
        if getattr(owner, "chat_template", None):
            ids.append(ChatRenderer(owner, typed=hasattr(owner, "tokenizer")).end_of_turn_id)
    return [token for token in dict.fromkeys(ids) if token is not None]


class ChatRenderer:
    """Uses the template of a tokenizer or a processor. `typed`: the content of messages is lists of parts.

    Answers are found by rendering stand-ins in their place, so the template needs no generation markers and may
    rewrite earlier turns.
    """

    def __init__(self, owner: Any, typed: bool = False) -> None:
        self._owner, self._typed = owner, typed
        tokenizer = getattr(owner, "tokenizer", owner)
        self.notes: dict[str, None] = {}  # lines for the start-up summary; rendering adds to them
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._added_tokens = tuple(added)
        self._special = re.compile(r"\s*(" + ("|".join(map(re.escape, added)) or "(?!)") + ")")
        question, answer = self._message("user", "Hello"), self._message("assistant", _STAND_IN)
        try:
            _, found, tail = self._apply([question, answer]).partition(_STAND_IN)
            asked, prompt = self._apply([question]), self._apply([question], add_generation_prompt=True)
        except BadRow as problem:
            raise UsageError(f"On a plain question and answer, {problem}.") from None
        if not found:
            raise UsageError(f"The chat template does not show the assistant's messages. {_OTHER_TEMPLATE}.")
        self._header = prompt[shared_start(asked, prompt) :]
        end = self._special.search(tail)
        self._closing = tail[: end.end()] if end else tail.rstrip() or tail
        # Where turns end in plain words, only an EOS after the last one can teach the model to stop.
        self._added_eos = "" if end else tokenizer.eos_token or ""
        if self._added_eos:
            self.notes[f"The chat template ends no answer with a special token, so {self._added_eos} is added."] = None
        # Generation must stop here. A base model that is given a template knows only its EOS.
        self.end_of_turn_id: int | None = tokenizer.convert_tokens_to_ids(end[1]) if end else tokenizer.eos_token_id
        try:
            self._shows_system = "Zq7System" in self._apply([self._message("system", "Zq7System"), question, answer])
        except BadRow:
            self._shows_system = False

    def render(self, conversation: Conversation) -> Rendered:
        """Raises `BadRow` if the template refuses the conversation, or would leave part of it out."""
        messages, answers, tools = conversation.messages, conversation.answers, conversation.tools
        if not self._shows_system and messages[0]["role"] == "system" and messages[1]["role"] == "user":
            self.notes["The chat template takes no system message, so it opens the first user message."] = None
            opening = self._message("user", message_text(messages[0]) + "\n\n")["content"]
            messages = [{**messages[1], "content": opening + messages[1]["content"]}, *messages[2:]]
            answers = [index - 1 for index in answers]
        text = self._apply(messages, tools)
        self._check_complete(messages, tools, text)
        bodies = self._verbatim(messages, answers, tools, text)
        if bodies is None:
            bodies = [self._locate(messages, index, tools, text) for index in answers]
        spans = [(start, self._end_of_turn(text, end)) for start, end in bodies]
        if self._added_eos and answers and answers[-1] == len(messages) - 1:
            text = text[: spans[-1][1]] + self._added_eos
            spans[-1] = (spans[-1][0], len(text))
        return Rendered(text, spans, [text[start:end] for start, end in bodies])

    def _message(self, role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": [{"type": "text", "text": text}] if self._typed else text}

    def _apply(self, messages: list[dict[str, Any]], tools: list[Any] | None = None, **options: Any) -> str:
        try:
            return self._owner.apply_chat_template(
                messages, tokenize=False, **options, **({"tools": tools} if tools else {})
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(
                f"the chat template failed: {error}. Correct the row, or pass another --chat_template"
            ) from None

    def _check_complete(self, messages: list[dict[str, Any]], tools: list[Any] | None, text: str) -> None:
        """Templates pass over what they do not know, which would train on half a conversation."""
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise BadRow("a tool or a tool call has a broken character. Correct it")
        if tools and self._apply(messages) == text:
            raise BadRow(f"the row has tools, and the chat template does not show them. {_OTHER_TEMPLATE}")
        for message in messages:
            if message["role"] in ("tool", "system"):
                words = re.findall("[A-Za-z0-9]+", message_text(message)[:200])
                if max(words, key=len, default="") not in text:
                    raise BadRow(f"the chat template does not show a {message['role']} message. {_OTHER_TEMPLATE}")

    def _verbatim(
        self, messages: list[dict[str, Any]], answers: list[int], tools: list[Any] | None, text: str
    ) -> list[tuple[int, int]] | None:
        """The usual case, in one more rendering: the template copies each answer, perhaps trimmed."""
        if any(messages[index].keys() - {"role", "content", "name"} for index in answers):
            return None
        probe = list(messages)
        for index in answers:
            probe[index] = messages[index] | self._message("assistant", _STAND_IN)
        frames = self._apply(probe, tools).split(_STAND_IN)
        if len(frames) != len(answers) + 1:
            return None
        for trim in (str, str.strip):
            rebuilt, spans = frames[0], []
            for index, frame in zip(answers, frames[1:], strict=True):
                body = trim(message_text(messages[index]))
                spans.append((len(rebuilt), len(rebuilt) + len(body)))
                rebuilt += body + frame
            if rebuilt == text:
                return spans
        return None

    def _locate(self, messages: list[dict[str, Any]], index: int, tools: Any, text: str) -> tuple[int, int]:
        """One answer that the template reshapes: it has tool calls, or thoughts that are moved or removed."""
        message = messages[index]
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        span = self._by_prefixes(messages, index, tools, text) if names and index else None
        if span is None:
            probe = [*messages[:index], self._message("assistant", _STAND_IN), *messages[index + 1 :]]
            before, found, after = self._apply(probe, tools).rpartition(_STAND_IN)
            if not found:
                raise BadRow(f"the chat template does not show message {index + 1}. {_OTHER_TEMPLATE}")
            start = len(before)
            if not text.startswith(before):  # the stand-in got an empty thought where this answer has a real one
                start = before.rfind(self._header) + len(self._header)
                if not self._header or self._header not in before or not text.startswith(before[:start]):
                    start = shared_start(before, text)
            span = start, len(text) - shared_start(after[::-1], text[start:][::-1])
        body = text[span[0] : span[1]]
        if not all(name in body for name in names):
            raise BadRow(f"the row has tool calls, and the chat template does not show them. {_OTHER_TEMPLATE}")
        if not body.strip():
            raise BadRow(f"the chat template leaves nothing of message {index + 1}. Pass another --chat_template")
        return span

    def _by_prefixes(self, messages: list[dict[str, Any]], index: int, tools: Any, text: str) -> tuple[int, int] | None:
        prompt = self._apply(messages[:index], tools, add_generation_prompt=True)
        turn = self._apply(messages[: index + 1], tools).rstrip()
        if not (turn.startswith(prompt) and text.startswith(turn)):
            return None
        return len(prompt), len(turn.removesuffix(self._closing))

    def _end_of_turn(self, text: str, end: int) -> int:
        if self._closing and text.startswith(self._closing, end):
            return end + len(self._closing)
        # Templates may close a tool call or the last turn with another token, or only by opening the next turn.
        other = None if text.endswith(self._added_tokens, 0, end) else self._special.match(text, end)
        return other.end() if other else end


def shared_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the longest common prefix."""
    return bisect.bisect_left(range(1, min(len(one), len(other)) + 1), True, key=lambda n: one[:n] != other[:n])
