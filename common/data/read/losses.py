"""Finds an unused column without which the rows would not say what they mean, and the flags that would use it.

Ids, categories and the like are no such columns. A part that a flag names is what the user wants it to be.
"""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from common.base.console import quoted

from .advice import ANSWER, is_identifier, is_metadata, prompt_flag, response_flag
from .cells import excerpt, texts_in
from .columns import TEXTS, THOUGHT, Shape
from .formats import Caption, Conversation, Example, PlainText, RowParser
from .image_cells import image_like, read_image
from .messages import media, message_text
from .rows import BadRow, Row, column_name
from .selection import Selection

_SAMPLE, _MOST_COLUMNS = 500, 200  # each column is judged by the first rows that fill it
_OUTCOME = re.compile(
    r"(\w+_)?(label|sentiment|intent|emotion|summary|summaries|highlights|tldr|translation)s?(_text|_name)?"
    r"|class|abstract|code|sql|(\w+_)?(entities|spans|polarity)|(ner|pos)_tags|(is_)?(spam|toxic)"
)
_ABOUT = re.compile(r"(\w+_)?(title|name|source|topic|subject|heading|headline|section|note|comment)s?")
_REFERENCE = re.compile("reference|ground_?truth|gold|expected|correct")
_CATEGORY = re.compile(r"[\w&/-]{1,30}( [\w&/-]{1,30}){0,2}", re.ASCII)
_IMAGE_NAME = re.compile(r"(\w+_)?(image|img|picture|pic|photo|figure)s?(_?(id|name|path|file|filename|url)s?|_?\d+)?")
_PLACEHOLDER = re.compile(r"<([\w -]{1,40})>|(?<![A-Za-z{}^_])\{\{? ?(\w{1,40}) ?\}\}?|\[([A-Z_]{3,40})\]")  # no LaTeX
_LONGEST_NAME = 60  # bytes, of a book or an artist
_SENTENCE_END = re.compile(r"[.!?。！？।؟]\W?\s*\Z")


def find_loss(selection: Selection) -> str | None:
    """The refusal, if there is cause for one. Bad rows are left to those who prepare the rows."""
    samples: dict[str, list[_Evidence]] = defaultdict(list)
    for raw in itertools.islice(selection.source.read(), selection.limit):
        try:
            shape, cells = selection.parser.columns(raw)
            names = [name for name in shape.unused if len(samples[name]) < _SAMPLE and cells[name] not in ("", [], {})]
            if not names:
                continue
            row = _Reading(selection.parser, raw, shape, cells, selection.parser.parse(raw))
        except BadRow:
            continue
        if loss := _lost_image(row, names) or _thought_of_another(row, names):
            return f"{raw.place}: {loss}"
        for name in names:
            samples[name].append(_evidence(row, name))
        if len(samples) > _MOST_COLUMNS:  # every row has keys of its own
            break
    return next(filter(None, map(_judged, filter(None, samples.values()))), None)


@dataclass
class _Reading:
    """A row, and what the parser made of it."""

    parser: RowParser
    row: Row
    shape: Shape
    cells: dict[str, Any]
    example: Example

    @cached_property
    def halves(self) -> tuple[str, str]:
        """All that the model is given, and all that it learns to say."""
        if not isinstance(self.example, Conversation):
            return "\n".join(texts_in(self.cells.get(self.shape.parts.get("text", "")))), ""
        given: list[str] = []
        said: list[str] = []
        for message in self.example.messages:
            (said if message["role"] == "assistant" else given).append(message_text(message))
            said += map(str, message.get("tool_calls", ()))
        return "\n".join(given), "\n".join(said)

    def is_guessed(self, part: str) -> bool:
        named = self.parser.named
        return part not in named and not (named and "messages" in self.shape.parts)


def _lost_image(row: _Reading, names: list[str]) -> str | None:
    parser, folder = row.parser, row.row.image_folder
    if parser.image_columns or (not parser.images and (parser.named or isinstance(row.example, PlainText))):
        return None  # left out on purpose, or the page that a text came from
    keys = list(map(column_name, row.row.value))
    shown = {image if isinstance(image, bytes) else os.path.abspath(image) for image in row.example.images}

    def is_there(item: Any) -> bool:
        try:
            image = read_image(item, folder)
        except BadRow:
            return False
        path = None if isinstance(image, bytes) else os.path.abspath(image)
        return (path or image) not in shown and (path is None or os.path.isfile(path))

    def is_lost(name: str) -> bool:
        images, is_named = image_like(row.cells[name]), bool(_IMAGE_NAME.fullmatch(name))
        if any(map(is_there, images)):
            return True
        if shown:  # another name says where the image came from
            return False
        if not parser.images:
            return bool(images) and is_named
        return bool(images) or "image" in media({name: row.cells[name]}).values() or (is_named and "image" not in keys)

    if not (lost := list(filter(is_lost, names))):
        return None
    lost = [name for name in lost if image_like(row.cells[name])] or lost  # `img_name` rather than `img_id`
    found = f"`{lost[0]}` holds an image that nothing would use: {excerpt(row.cells[lost[0]])}."
    if not parser.images:
        part = "prompt" if "prompt" in row.shape.parts else "response"
        column = quoted(row.shape.parts.get("prompt") or row.shape.parts.get("messages", ""))
        return f"{found} Use train_vlm_layerdecay.py, or leave it out on purpose with --{part}_column {column}"
    used = [row.shape.parts["images"]] if shown and "images" in row.shape.parts else []
    stems = {name.rstrip("0123456789") for name in lost}  # image_2 may be null in this row
    columns = used + [key for key in keys if key.rstrip("0123456789") in stems and key not in used]
    flags = " ".join(f"--image_column {quoted(name)}" for name in columns)
    return f"{found} Name each column of images or their paths that is to train, as in {flags}"


def _thought_of_another(row: _Reading, names: list[str]) -> str | None:
    """A column of thoughts joins the response, but may have led to the answer in another column."""
    if not any("reasoning_content" in message for message in getattr(row.example, "messages", ())):
        return None
    response = row.shape.parts.get("response", "")
    for thought in row.shape.extra(row.cells, "thought") if response else ():
        author = thought.partition("_")[0] + "_"
        if response.startswith(author):
            continue
        texts = [name for name in names if isinstance(row.cells[name], str) and not is_metadata(name)]
        others = [name for name in texts if row.cells[name].strip() not in row.halves[1]]
        answers = [name for name in others if ANSWER.fullmatch(name) and not _REFERENCE.search(name)]
        siblings = [name for name in others if name.startswith(author) and " " in row.cells[name]]
        if other := min(answers + siblings, key=lambda name: not name.startswith(author), default=None):
            return (
                f"the thought in `{thought}` would join the answer in `{response}`, but may belong to `{other}`. Name "
                f"the pair, as in {response_flag(row.cells, other, thought)}, or learn no thought, with "
                f"{response_flag(row.cells, response)}"
            )
    return None


class _Evidence(NamedTuple):
    """What one row tells of one of its unused columns. Texts are hashed, to keep a sample small."""

    prompt: int
    answer: int
    value: int
    is_category: bool  # if the value recurs
    is_content: bool  # it might belong to the prompt
    is_mentioned: bool  # by the prompt
    signs: dict[str, str]  # the refusal for each sign that the row shows, if most rows show it too
    if_alike: str


def _evidence(row: _Reading, name: str) -> _Evidence:
    cell, (prompt, answer) = row.cells[name], row.halves
    texts, place = texts_in(cell), row.row.place
    value = "\n".join(texts)
    is_absent = not all(text.strip() in prompt for text in texts)
    is_new = is_absent and not is_metadata(name)
    signs, is_content, is_mentioned, if_alike = {}, False, False, ""
    if isinstance(row.example, PlainText | Caption) and not row.parser.named:
        part = row.shape.parts.get("text") or row.shape.parts["caption"]
        is_outcome = _OUTCOME.fullmatch(name) or (is_new and _may_answer(row, name))
        if ANSWER.fullmatch(name) or (is_outcome and isinstance(row.example, PlainText)):
            signs["answer"] = (
                f"{place}: `{part}` would train alone, and `{name}` not at all. To learn one from the other, pass "
                f"{prompt_flag(row.cells, [part])} {response_flag(row.cells, name)}, or else --text_column {part}"
            )
    elif (
        isinstance(row.example, Conversation)
        and not row.parser.templates
        # A prompt may ask for a format, as in "End with: <answer>".
        and (mark := _placeholder(answer if ANSWER.fullmatch(name) else prompt + answer, name, cell))
    ):
        signs["placeholder"] = (
            f"{place}: {mark} would be learnt as it stands, and its value in `{name}` not at all. "
            "Fill it in, in the data or with --prompt_template and --response_template, or remove the column"
        )
    if isinstance(row.example, Conversation) and row.is_guessed("prompt") and not THOUGHT.fullmatch(name):
        words = re.escape(name).replace("_", "[_ ]")
        is_rendered = all(half.strip().partition("\n")[0] in value for half in (prompt, answer))
        is_copy = is_rendered or value.strip() == answer.strip() or (ANSWER.fullmatch(name) and value in answer)
        # As in "Spell the number", which makes content of what would pass for an id or a category.
        is_mentioned = is_absent and not is_copy and bool(re.search(rf"\b(the|this) {words}\b", prompt.lower()))
        is_content = is_mentioned or (is_new and not (is_copy or is_identifier(cell)))
        remedy = _into_prompt(row, name)
        if_alike = f"{place}: many rows have the same prompt, and only `{name}` tells their answers apart. {remedy}"
        is_cited = re.search(rf"\b(this|these|following|given) {words}s?\b|\b{words} (above|below)", prompt.lower())
        if is_new and not is_copy and (is_cited or name in TEXTS):
            signs["cited"] = f"{place}: the prompt seems to be about `{name}`, which it does not hold. {remedy}"
    given = hash((prompt, *row.example.images))
    is_category = bool(_CATEGORY.fullmatch(value))
    return _Evidence(given, hash(answer), hash(value), is_category, is_content, is_mentioned, signs, if_alike)


def _may_answer(row: _Reading, name: str) -> bool:
    """Whether a column beside plain text is prose of its own: a sentence, a translation, or too long for a name."""
    cell = row.cells[name]
    if _ABOUT.fullmatch(name) or "url" in row.cells:  # a crawled page comes with its description
        return False
    return any(
        isinstance(text, str)
        and (len(text.split()) > 2 or (len(text) > 4 and not text.isascii()))
        and (_SENTENCE_END.search(text) or _size(text) >= min(_LONGEST_NAME, _size(row.halves[0]) / 2))
        for text in (cell if isinstance(cell, list) else [cell])
    )


def _size(text: str) -> int:
    """In bytes, by which Chinese is about as long as its English."""
    return len(text.encode(errors="replace"))


def _placeholder(text: str, name: str, cell: Any) -> str | None:
    """A mark such as <bbox> or {city} that is named after the column or one of its keys, and is no HTML."""
    if is_metadata(name):  # as in the route /users/{id}
        return None
    first = cell[0] if isinstance(cell, list) else cell
    names = {name.removesuffix("s"), name, *(map(column_name, first) if isinstance(first, dict) else ())}
    for mark in _PLACEHOLDER.finditer(text):
        word = mark[mark.lastindex or 0]
        if names & {column_name(word), *column_name(word).split("_")} and f"</{word}>" not in text:
            return mark[0]
    return None


def _into_prompt(row: _Reading, name: str) -> str:
    parts = row.shape.parts
    if "prompt" not in parts or not isinstance(row.cells[parts["prompt"]], str):
        flag = f"--prompt_column {parts['prompt']}" if "prompt" in parts else f"--response_column {parts['messages']}"
        return f"Write it into the messages, or leave it out on purpose with {flag}"
    used = [parts[part] for part in ("prompt", "context") if part in parts] + [*row.shape.extra(row.cells, "passage")]
    # A named prompt is not checked again, so the flag takes in all that may belong to it.
    before = list(itertools.takewhile(lambda one: one != parts["response"], row.cells))
    others = [one for one in before if one in row.shape.unused and not (is_metadata(one) or ANSWER.fullmatch(one))]
    added = [one for one in row.cells if one == name or (one in others and " " in "".join(texts_in(row.cells[one])))]
    return (
        f"Pass {prompt_flag(row.cells, used + added)}, or leave it out on purpose with {prompt_flag(row.cells, used)}"
    )


def _judged(sample: list[_Evidence]) -> str | None:
    half = len(sample) / 2
    is_category = all(row.is_category for row in sample) and len({row.value for row in sample}) <= half
    for sign, count in Counter(sign for row in sample for sign in row.signs).items():
        if count >= half and not (is_category and sign == "cited"):  # "In this task", beside the task's name
            return next(row.signs[sign] for row in sample if sign in row.signs)
    rows = [row for row in sample if (row.is_mentioned if is_category else row.is_content)]
    if len(sample) == _SAMPLE and len({row.answer for row in sample}) == 1:  # the data is sorted by its answers
        alike, still_alike = _with_several(rows, lambda row: row.prompt, lambda row: row.value), []
    else:
        alike = _with_several(rows, lambda row: row.prompt, lambda row: row.answer)
        still_alike = _with_several(alike, lambda row: (row.prompt, row.value), lambda row: row.answer)
    return alike[0].if_alike if len(alike) - len(still_alike) >= half else None


def _with_several(
    rows: list[_Evidence], key: Callable[[_Evidence], Hashable], other: Callable[[_Evidence], Hashable]
) -> list[_Evidence]:
    """The rows whose `key` occurs with several values of `other`."""
    counts = Counter(first for first, _ in {(key(row), other(row)) for row in rows})
    return [row for row in rows if counts[key(row)] > 1]
