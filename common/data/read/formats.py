"""Turns a row into a conversation, a text, a caption or tokens."""

import base64
import contextlib
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common.base.errors import UsageError

from .cells import as_list, as_structure, as_text, excerpt, is_blank, is_list_of_objects, texts_in
from .columns import KNOWN_COLUMNS, NO_IMAGES, TEXTS, Shape, is_message, recognise
from .messages import (
    has_masked_part,
    is_learnt,
    is_switched_off,
    media,
    message_parts,
    message_text,
    read_history,
    read_messages,
    read_thought,
    read_tool,
    require_no_marked_medium,
    unread_medium,
)
from .rows import MAX_MESSAGES, MAX_ROW_CHARACTERS, MAX_WEIGHT, TOO_LONG, WEIGHT, BadRow, Row, column_name

ImageSource = Path | bytes  # a file, not yet known to exist, or the content of one

PREFERENCES = re.compile(
    r"(\w+_)?(reject|rejected|dispreferred|non_preferred)(_(response|answer|output|completion|message)s?)?"
)
LABELS = ("label", "kto_tag", "desirable", "is_desirable", "preferred", "is_preferred", "is_chosen")
_UNDESIRABLE = ("false", "0", "0.0", "rejected", "undesirable")
_ROW_MASK = re.compile(r"(\w+_)?(loss_(mask|weight|scale)|train_mask)s?")
_REFERENCE = re.compile(r"\d+|https?://\S+|\S+\.(pdf|txt|md|html?|docx?)")  # where a passage came from
_SETTING = re.compile(r"\s*(on|off|true|false|yes|no|none|low|medium|high|\d*)\s*", re.IGNORECASE)
_IMAGE_MARKER = re.compile(r"\n?<image>\n?")


@dataclass(slots=True)
class Conversation:
    """Messages as chat templates take them. Each {"type": "image"} part stands for the next of `images`."""

    messages: list[dict[str, Any]]
    answers: list[int]  # indices of the assistant's messages to learn; may be empty
    tools: list[Any] | None = None
    images: list[ImageSource] = field(default_factory=list)
    is_pair: bool = False  # a prompt and a response, which need no template
    is_stream: bool = False  # a flat list of messages, which may be cut into several rows
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0  # multiplies the row's loss
    columns: dict[str, Any] = field(default_factory=dict)  # the cells that a fork asked to keep


@dataclass(slots=True)
class PlainText:
    text: str
    continues: bool = False  # the same document as the previous text
    images: tuple[()] = ()


@dataclass(slots=True)
class Caption:
    images: list[ImageSource]  # exactly one
    captions: list[str]  # at least one


@dataclass(slots=True)
class Tokens:
    cells: dict[str, Any]  # `input_ids` and the like, as they were read and not yet checked
    columns: dict[str, Any] = field(default_factory=dict)
    images: tuple[()] = ()


Example = Conversation | PlainText | Caption | Tokens


def is_cut(example: Example | None) -> bool:
    """Whether rows are made of such an example by cutting it to length."""
    return isinstance(example, PlainText) or (isinstance(example, Conversation) and example.is_stream)


@dataclass
class RowParser:
    """With `images`, the content of every message is a list of typed parts. Without, only where parts are masked."""

    chosen: dict[str, str] = field(default_factory=dict)  # the column that a flag names as prompt, response or text
    images: bool = False
    train_on_prompt: bool = False
    keep: Collection[str] = ()  # columns to hand on as they are
    edit_row: Callable[[Any], Any] | None = field(default=None, repr=False)  # a fork's, applied first

    def __post_init__(self) -> None:
        if "text" in self.chosen and len(self.chosen) > 1:
            raise UsageError("--text_column cannot go with --prompt_column or --response_column. Keep one kind.")
        if len(set(self.chosen.values())) < len(self.chosen):
            raise UsageError("--prompt_column and --response_column name the same column. Use --text_column for it.")
        self.shapes_seen: dict[str, None] = {}  # descriptions, in order, for the start-up summary
        self._shapes: dict[tuple[tuple[str, ...], ...], tuple[Shape, dict[str, str]]] = {}

    def parse(self, row: Row) -> Example:
        """Raises `BadRow`."""
        if isinstance(row.value, BadRow):
            raise row.value
        row = replace(row, value=self.edit_row(row.value)) if self.edit_row else row
        value = row.value
        if isinstance(value, dict):
            return self._from_columns(row)
        if not isinstance(value, str | list):
            raise BadRow(f"the row is {excerpt(value)}, not an object with columns. Remove it")
        if self.chosen:
            raise BadRow(f"--{next(iter(self.chosen))}_column has no effect, as the row has no columns. Remove it")
        if isinstance(value, str):
            self.shapes_seen["plain text"] = None
            return PlainText(as_text(value, "the text"), row.continues)
        self.shapes_seen["lists of messages"] = None
        conversation = self._conversation({"messages": value}, row.image_folder)
        conversation.is_stream, conversation.columns = isinstance(value, MessageStream), dict.fromkeys(self.keep)
        return conversation

    def content(self, row: Row) -> Any:
        """What makes two rows the same, whatever their spacing and their other columns. Far quicker than `parse`."""
        cells = row.value  # as they were read, so that every `edit_row` holds out the same rows
        if isinstance(cells, dict) and not self.edit_row:
            with contextlib.suppress(BadRow):
                shape, keys = self._shape(row)
                names = [*shape.parts.values(), *(name for name, part in shape.extras.items() if part == "passage")]
                if "caption" in shape.parts:  # another caption of a training image is no fair test
                    return row.image_folder.absolute(), cells[keys[shape.parts["images"]]]
                cells = [cells[keys[name]] for name in names]
        return row.place if isinstance(cells, BadRow) else " ".join(texts_in(cells)).split()

    def _from_columns(self, row: Row) -> Example:
        shape, keys = self._shape(row)
        columns = {name: row.value[key] for name, key in keys.items()}
        cells = {part: columns[name] for part, name in shape.parts.items()}
        unused = {name: columns[name] for name in shape.unused}
        kept = {name: columns.get(column_name(name)) for name in self.keep}
        for name, medium in media(unused).items():
            # Chosen columns leave media out on purpose. Beside an image or a plain text, this says where it came from.
            is_origin = medium == "image" and ("images" in cells or "text" in cells)
            if not self.chosen and not is_origin:
                raise unread_medium(medium, f"`{name}`")
        # Beside a prompt or a text, a column such as `training_set` may mean anything.
        masks = shape.extra(columns, "mask") | {
            name: cell
            for name, cell in unused.items()
            if "messages" in cells or "input_ids" in cells or _ROW_MASK.fullmatch(name) or is_switched_off(name, cell)
        }
        if "prompt" not in cells and "messages" not in cells:
            if not self.chosen and _weight({k: v for k, v in unused.items() if k in WEIGHT}) != 1:
                remedy = (
                    "Give each token one, in `weights`" if "input_ids" in cells else "Remove it, or pass --text_column"
                )
                raise BadRow(f"only rows with an answer can have a weight. {remedy}")
            if not self.chosen and is_learnt(masks) is False:
                raise BadRow(f"the row is marked as not to be learnt, by `{next(iter(masks))}`. Remove the row")
            if "input_ids" in cells:
                return Tokens(cells, kept)
            if "caption" in cells:
                return _caption(cells, row.image_folder)
            return PlainText(as_text(cells["text"], shape.parts["text"]))
        for name in LABELS:
            if str(unused.get(name)).strip().lower() in _UNDESIRABLE:
                raise _preference_data(row, f"`{name}` marks this answer as undesirable", "Remove such rows")

        conversation = self._conversation(cells, row.image_folder, shape.extra(columns, "passage"))
        if not self.chosen:
            require_no_marked_medium(conversation.messages, unused)
        _require_in_messages(conversation, shape, columns)
        _add_thoughts(conversation, shape.extra(columns, "thought"))
        conversation.columns, conversation.weight = kept, _weight(shape.extra(columns, "weight"))
        if is_learnt(masks) is False or not conversation.weight:
            conversation.answers = []
        return conversation

    def _shape(self, row: Row) -> tuple[Shape, dict[str, str]]:
        """The row's shape, and the key under which each of its columns stands."""
        nulls = tuple(key for key, cell in row.value.items() if cell is None)
        layout = (tuple(row.value), nulls)
        if layout not in self._shapes:
            if len(self._shapes) > 1000:  # every row may have keys of its own
                self._shapes.clear()
            keys: dict[str, str] = {}
            for key in (key for key in row.value if key not in nulls):
                name = column_name(key)
                if name in keys and (name in KNOWN_COLUMNS or name in self.chosen.values()):
                    raise BadRow(f"the columns {keys[name]!r} and {key!r} have one meaning. Remove one")
                keys[name] = key
            cells = {name: row.value[key] for name, key in keys.items()}
            self._refuse_preferences(row, cells)
            kept, lacking = (list(map(column_name, names)) for names in (self.keep, nulls))
            self._shapes[layout] = recognise(cells, lacking, self.chosen, kept, self.images), keys
        if len(self.shapes_seen) < 4:
            self.shapes_seen[self._shapes[layout][0].description] = None
        return self._shapes[layout]

    def _refuse_preferences(self, row: Row, cells: dict[str, Any]) -> None:
        """Unless the user chose a column to learn, or the row also has its chosen conversation as `messages`."""
        if not any(map(PREFERENCES.fullmatch, cells)) or self.chosen.keys() & {"response", "text"}:
            return
        if "messages" not in cells or cells["messages"] != cells.get("chosen"):
            columns = ", ".join(repr(name[:40]) for name in list(cells)[:30])
            remedy = "To learn the preferred answers, name their column with --response_column"
            raise _preference_data(row, f"the row has the columns {columns}", remedy)

    def _conversation(self, cells: dict[str, Any], folder: Path, passages: Any = None) -> Conversation:
        prompt = cells.get("prompt")
        response: Any = cells.get("response")
        response = [response] if is_message(response) else response
        is_pair = "prompt" in cells and not is_list_of_objects(prompt)
        if is_pair:
            texts = [as_text(prompt, "the prompt"), as_text(cells.get("context", ""), "the input")]
            prompt = "\n".join(text for text in texts if text.strip()) if "context" in cells else texts[0]
            prompt = _with_passages(prompt, passages) if passages else prompt
            turns = [*read_history(cells.get("history")), {"role": "user", "content": prompt}]
        else:
            turns = as_list(prompt if "prompt" in cells else cells["messages"], "the conversation")
        if len(turns) > MAX_MESSAGES:
            raise BadRow(f"the conversation has more than the limit of {MAX_MESSAGES:,} messages. Split it")
        messages = read_messages(turns, self.train_on_prompt)
        # A prompt made of messages is context only; the answers of a history are learnt.
        first_answer = len(messages) if "prompt" in cells and not is_pair else 0
        if is_list_of_objects(response):
            answer = read_messages(response, self.train_on_prompt)
            repeats_prompt = answer[0]["role"] != "assistant" and all(message in answer for message in messages)
            if repeats_prompt:
                messages = answer
            elif "prompt" in cells or not messages or messages[-1]["role"] != "assistant":
                messages += answer
        elif "prompt" in cells or (response is not None and messages and messages[-1]["role"] != "assistant"):
            messages.append({"role": "assistant", "content": as_text(response, "the response")})
        system = as_text(cells.get("system", ""), "the system prompt")
        if system.strip() and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": system})
            first_answer += 1
        elif system.strip() and not message_text(messages[0]).strip():
            messages[0]["content"] = system
        elif system.strip() and system.strip() not in message_text(messages[0]):
            raise BadRow("the row has a system message, and another one in a column. Keep one")
        if not any(message["role"] == "assistant" for message in messages):
            raise BadRow("the conversation has no message of the assistant. Add one")
        images = self._place_images(messages, _list_of_images(cells.get("images")), folder)
        if sum(len(message_text(message)) for message in messages) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LONG)
        if is_pair and not images and not any(message_text(message).strip() for message in messages[:-1]):
            raise BadRow("the prompt is empty. Fill it in")
        answers = []
        for index, message in enumerate(messages):
            if message.pop("train", True):
                if message["role"] == "assistant" and index >= first_answer and _has_targets(message):
                    answers.append(index)
            elif self.train_on_prompt:  # which makes targets of all that is not masked
                message["content"] = [part | {"train": False} for part in message_parts(message)]
        # LMFlow writes [""] for no tools.
        tools = [read_tool(tool) for tool in as_list(cells.get("tools"), "`tools`") if tool != ""] or None
        only_text = all(message.keys().isdisjoint(("tool_calls", "reasoning_content")) for message in messages)
        is_pair = is_pair and len(messages) == 2 and not tools and only_text and not any(map(has_masked_part, messages))
        template_kwargs = as_structure(cells.get("template_kwargs"), "`chat_template_kwargs`") or {}
        if not isinstance(template_kwargs, dict):
            raise BadRow(f"`chat_template_kwargs` is {excerpt(template_kwargs)}, not an object. Make it one")
        return Conversation(messages, answers, tools, images, is_pair, template_kwargs=template_kwargs)

    def _place_images(self, messages: list[dict[str, Any]], listed: list[Any], folder: Path) -> list[ImageSource]:
        """Give the content of each message its final form, and return the images in the order of their places."""
        if not self.images:
            for message in messages:
                if listed or any("image" in part for part in message_parts(message)):
                    raise BadRow(NO_IMAGES)
                if not has_masked_part(message):
                    message["content"] = message_text(message)
            return []
        for message in messages:
            if message["role"] == "assistant" and "<image>" in message_text(message):
                raise BadRow("the answer holds <image>, so an image stands in an answer. Move it, or remove the tag")
            message["content"] = [piece for part in message_parts(message) for piece in _split_at_markers(part)]
        places = [part for message in messages for part in message["content"] if part["type"] == "image"]
        empty = [part for part in places if part["image"] is None]
        if listed and not places:
            empty = places = [{"type": "image"} for _ in listed]
            asker = next((message for message in messages if message["role"] == "user"), None)
            if asker is None:
                raise BadRow("the row has an image but no message of the user to show it in. Add one")
            asker["content"][:0] = places
        if len(empty) != len(listed) and (empty or len(places) != len(listed)):
            raise BadRow(f"the row has {len(listed)} image(s) but {len(empty)} <image> marker(s). Give each image one")
        for part, image in zip(empty, listed, strict=False):
            part["image"] = image
        return [_image(part.pop("image"), folder) for part in places]


class MessageStream(list):
    """Messages that a file lists one to a row."""


def _with_passages(prompt: str, passages: dict[str, Any]) -> str:
    question = prompt
    for name, cell in passages.items():
        text = "\n".join(as_text(item, f"`{name}`") for item in (cell if isinstance(cell, list) else [cell]))
        is_rendered_row = name in TEXTS and question in text
        if text.strip() not in prompt and not is_rendered_row and not _REFERENCE.fullmatch(text):
            prompt += "\n" + text
    return prompt


def _require_in_messages(conversation: Conversation, shape: Shape, columns: dict[str, Any]) -> None:
    """Refuse a column that belongs to the prompt and has not found its way there."""
    names = [name for name, part in shape.extras.items() if part in ("passage", "required")]
    names += [shape.parts[part] for part in ("context", "history") if part in shape.parts]
    if "prompt" in shape.parts and not is_list_of_objects(columns[shape.parts["prompt"]]):
        names = list(shape.extra(columns, "required"))  # the others have joined the prompt
    if not names:
        return
    shown = "\n".join(map(message_text, conversation.messages))
    for name in names:
        is_reference = shape.extras.get(name) == "passage" and _REFERENCE.fullmatch(str(columns[name]))
        if not is_reference and not all(text.strip() in shown for text in texts_in(columns[name])):
            part = "prompt" if "prompt" in shape.parts else "messages"
            flag = f"--{'prompt' if part == 'prompt' else 'response'}_column {shape.parts[part]}"
            raise BadRow(
                f"`{name}` belongs to the prompt, which does not hold it. "
                f"Write it into `{shape.parts[part]}`, or leave it out on purpose with {flag}"
            )


def _add_thoughts(conversation: Conversation, columns: dict[str, Any]) -> None:
    """A column of thoughts belongs to the last answer."""
    for name, cell in columns.items():
        answer = next(message for message in reversed(conversation.messages) if message["role"] == "assistant")
        thought, written = read_thought(cell), answer.get("reasoning_content", "") + message_text(answer)
        if _SETTING.fullmatch(thought) or thought.strip() in written:  # as in "reasoning": "off"
            continue
        if "reasoning_content" in answer or "</think>" in written:
            raise BadRow(f"the answer has a thought, and `{name}` holds another one. Keep one")
        answer["reasoning_content"], conversation.is_pair = thought, False


def _weight(columns: dict[str, Any]) -> float:
    weight = 1.0
    for name, cell in columns.items():
        spelling = str(cell).strip().lower()
        try:
            weight *= float({"": "1", "true": "1", "false": "0"}.get(spelling, spelling))
        except ValueError:
            weight = math.nan
        if not 0 <= weight <= MAX_WEIGHT:
            expected = f"a number from 0 to {MAX_WEIGHT:g}"
            raise BadRow(f"`{name}` is {excerpt(cell)}, not {expected}. Correct it, or rename the column")
    return weight


def _preference_data(row: Row, sign: str, remedy: str) -> UsageError:
    """Not a `BadRow`: skipping rows would not turn the rest into what the user meant to train on."""
    return UsageError(
        f"{row.place}: this is preference data, which these scripts do not train on: {sign}. {remedy}. "
        "examples/train_dpo.py trains on pairs of a chosen and a rejected answer."
    )


def _has_targets(message: dict[str, Any]) -> bool:
    learnt = (part.get("text", "") for part in message_parts(message) if part.get("train", True))
    return "tool_calls" in message or "reasoning_content" in message or any(map(str.strip, learnt))


def _split_at_markers(part: dict[str, Any]) -> list[dict[str, Any]]:
    if "<image>" not in part.get("text", ""):
        return [part]
    pieces: list[dict[str, Any]] = []
    for text in _IMAGE_MARKER.split(part["text"]):
        pieces += [{"type": "text", "text": text}] * bool(text) + [{"type": "image", "image": None}]
    return pieces[:-1]


def _list_of_images(value: Any) -> list[Any]:
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):
        value = as_structure(value, "the list of images")
    return [image for image in (value if isinstance(value, list) else [value]) if not is_blank(image)]


def _image(value: Any, folder: Path) -> ImageSource:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or "\0" in value:
        raise BadRow(f"an image is {excerpt(value)}. Give the path of a file")
    value = value.strip()
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except ValueError:
            raise BadRow("an image's data URL is not valid base64. Correct it") from None
    if re.match("https?://", value, re.IGNORECASE):
        raise BadRow(f"the image {excerpt(value)} is a web address. Download it and give its path")
    path = folder / value.removeprefix("file://")
    return folder / value.replace("\\", "/") if "\\" in value and not path.exists() else path


def _caption(cells: dict[str, Any], folder: Path) -> Caption:
    images = _list_of_images(cells["images"])
    if len(images) != 1:
        raise BadRow(f"a caption needs one image, and the row has {len(images)}. Give it one")
    listed = cells["caption"] if isinstance(cells["caption"], list) else [cells["caption"]]
    texts = [as_text(item.get("raw") if isinstance(item, dict) else item, "the caption") for item in listed]
    if not any(text.strip() for text in texts):
        raise BadRow("the caption is empty. Fill it in")
    return Caption([_image(images[0], folder)], [text for text in texts if text.strip()])
