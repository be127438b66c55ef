"""Turns a row into a conversation, a text, a caption or tokens."""

import contextlib
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from common.base.errors import UsageError

from .advice import example_flags, is_nested, prompt_flag
from .cells import as_text, excerpt, is_list_of_objects, texts_in
from .columns import KNOWN_COLUMNS, Shape, recognise
from .conversations import REFERENCE, Conversation, read_conversation
from .image_cells import ImageSource, list_of_images, read_image
from .messages import (
    is_learnt,
    is_switched_off,
    media,
    message_text,
    read_thought,
    require_no_marked_medium,
    unread_medium,
)
from .row_template import row_template
from .rows import MAX_WEIGHT, WEIGHT, BadRow, Row, column_name

PREFERENCES = re.compile(
    r"(\w+_)?(reject|rejected|dispreferred|non_preferred)(_(response|answer|output|completion|message)s?)?"
)
LABELS = ("label", "kto_tag", "desirable", "is_desirable", "preferred", "is_preferred", "is_chosen")
_UNDESIRABLE = ("false", "0", "0.0", "rejected", "undesirable")
_ROW_MASK = re.compile(r"(\w+_)?(loss_(mask|weight|scale)|train_mask)s?")
_MAY_BE_MESSAGES = re.compile(r"[\s\[]*(\{|\]|$)")
_SETTING = re.compile(r"\s*(on|off|true|false|yes|no|none|low|medium|high|\d*)\s*", re.IGNORECASE)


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
    templates: dict[str, str] = field(default_factory=dict)  # the Jinja that a flag gives as prompt or response
    image_columns: tuple[str, ...] = ()
    edit_row: Callable[[Any], Any] | None = field(default=None, repr=False)  # a fork's, applied first

    def __post_init__(self) -> None:
        if both := self.chosen.keys() & self.templates:
            raise UsageError(f"--{min(both)}_column and --{min(both)}_template both apply to one data set. Keep one.")
        self.named = self.chosen | {part: f"{part}_template" for part in self.templates}  # what a template makes too
        if "text" in self.named and len(self.named) > 1:
            raise UsageError("--text_column cannot go with a column or template for the prompt or response. Keep one.")
        if len(set(self.named.values())) < len(self.named):
            raise UsageError("--prompt_column and --response_column name the same column. Use --text_column for it.")
        self.shapes_seen: dict[str, None] = {}  # descriptions, in order, for the start-up summary
        self._shapes: dict[tuple[tuple[str, ...], ...], tuple[Shape, dict[str, str]]] = {}
        self._read = {part: row_template(part, source).columns for part, source in self.templates.items()}

    def parse(self, row: Row) -> Example:
        """Raises `BadRow`."""
        row = self._edited(row)
        value = row.value
        if isinstance(value, dict):
            return self._from_columns(row)
        if not isinstance(value, str | list):
            raise BadRow(f"the row is {excerpt(value)}, not an object with columns. Remove it")
        if self.named:
            flag = f"{next(iter(self.chosen))}_column" if self.chosen else next(iter(self.named.values()))
            raise BadRow(f"--{flag} has no effect, as the row has no columns. Remove it")
        if isinstance(value, str):
            self.shapes_seen["plain text"] = None
            return PlainText(as_text(value, "the text"), row.continues)
        self.shapes_seen["lists of messages"] = None
        conversation = self._conversation(row, {"messages": value}, {})
        conversation.is_stream, conversation.columns = isinstance(value, MessageStream), dict.fromkeys(self.keep)
        return conversation

    def columns(self, row: Row) -> tuple[Shape, dict[str, Any]]:
        """The row's shape, and its cells that are not null. Raises `BadRow`, also if it has no columns."""
        row = self._edited(row)
        if not isinstance(row.value, dict):
            raise BadRow("the row has no columns")
        return self._shape(row)

    def content(self, row: Row) -> Any:
        """What makes two rows the same, whatever their spacing and their other columns. Far quicker than `parse`."""
        cells = row.value  # as they were read, so that every `edit_row` holds out the same rows
        if not self.edit_row:
            with contextlib.suppress(BadRow):
                shape, columns = self.columns(row)
                names = [*shape.parts.values(), *(name for name, part in shape.extras.items() if part == "passage")]
                if "caption" in shape.parts:  # another caption of a training image is no fair test
                    return row.image_folder.absolute(), columns[shape.parts["images"]]
                cells = [columns[name] for name in names]
        return row.place if isinstance(cells, BadRow) else " ".join(texts_in(cells)).split()

    def _edited(self, row: Row) -> Row:
        """The row after `edit_row`, with a column for what each template makes, and one for all of its images."""
        if isinstance(row.value, BadRow):
            raise row.value
        value = self.edit_row(row.value) if self.edit_row else row.value
        if isinstance(value, dict) and self.templates:
            value = value | {
                self.named[part]: row_template(part, one).render(value) for part, one in self.templates.items()
            }
        if isinstance(value, dict) and len(self.image_columns) > 1:
            cells = {column_name(key): cell for key, cell in value.items()}
            images = [image for name in self.image_columns for image in list_of_images(cells.get(name))]
            value = {key: cell for key, cell in value.items() if column_name(key) not in self.image_columns}
            value["+".join(self.image_columns)] = images
        return row if value is row.value else replace(row, value=value)

    def _from_columns(self, row: Row) -> Example:
        shape, columns = self._shape(row)
        cells = {part: columns[name] for part, name in shape.parts.items()}
        unused = {name: columns[name] for name in shape.unused}
        kept = {name: columns.get(column_name(name)) for name in self.keep}
        for name, medium in media(unused).items():
            # Chosen columns leave media out on purpose. Images that could train are a matter for `find_loss`.
            if not self.named and not (medium == "image" and (self.images or "images" in cells or "text" in cells)):
                raise unread_medium(medium, f"`{name}`")
        # Beside a prompt or a text, a column such as `training_set` may mean anything.
        masks = shape.extra(columns, "mask") | {
            name: cell
            for name, cell in unused.items()
            if "messages" in cells or "input_ids" in cells or _ROW_MASK.fullmatch(name) or is_switched_off(name, cell)
        }
        if "prompt" not in cells and "messages" not in cells:
            if not self.named and _weight({k: v for k, v in unused.items() if k in WEIGHT}) != 1:
                remedy = (
                    "Give each token one, in `weights`" if "input_ids" in cells else "Remove it, or pass --text_column"
                )
                raise BadRow(f"only rows with an answer can have a weight. {remedy}")
            if not self.named and is_learnt(masks) is False:
                raise BadRow(f"the row is marked as not to be learnt, by `{next(iter(masks))}`. Remove the row")
            if "input_ids" in cells:
                return Tokens(cells, kept)
            if "caption" in cells:
                return _caption(cells, row.image_folder)
            return PlainText(as_text(cells["text"], shape.parts["text"]))
        for name in LABELS:
            if str(unused.get(name)).strip().lower() in _UNDESIRABLE:
                raise _preference_data(row, f"`{name}` marks this answer as undesirable", "Remove such rows")

        passages = shape.extra(columns, "passage")
        try:
            conversation = self._conversation(row, cells, passages)
        except BadRow as problem:
            if isinstance(cells.get("messages"), str) and not _MAY_BE_MESSAGES.match(cells["messages"]):
                prose = f"`{shape.parts['messages']}` is text, not a list of messages"
                raise self._with_advice(BadRow(prose), columns) from None
            if any(map(is_nested, [*map(cells.get, ("prompt", "context", "response")), *passages.values()])):
                raise self._with_advice(problem, columns) from None
            raise
        if not self.named:
            require_no_marked_medium(conversation.messages, unused)
        _require_in_messages(conversation, shape, columns)
        _add_thoughts(conversation, shape.extra(columns, "thought"))
        conversation.columns, conversation.weight = kept, _weight(shape.extra(columns, "weight"))
        if is_learnt(masks) is False or not conversation.weight:
            conversation.answers = []
        return conversation

    def _conversation(self, row: Row, cells: dict[str, Any], passages: dict[str, Any]) -> Conversation:
        return read_conversation(cells, passages, row.image_folder if self.images else None, self.train_on_prompt)

    def _shape(self, row: Row) -> tuple[Shape, dict[str, Any]]:
        nulls = tuple(key for key, cell in row.value.items() if cell is None)
        layout = (tuple(row.value), nulls)
        if layout not in self._shapes:
            if len(self._shapes) > 1000:  # every row may have keys of its own
                self._shapes.clear()
            keys: dict[str, str] = {}  # under which each column stands
            for key in (key for key in row.value if key not in nulls):
                name = column_name(key)
                is_used = name in KNOWN_COLUMNS.union(self.named.values(), self.image_columns, *self._read.values())
                if name in keys and is_used:
                    raise BadRow(f"the columns {keys[name]!r} and {key!r} have one meaning. Remove one")
                keys[name] = key
            cells = {name: row.value[key] for name, key in keys.items()}
            self._refuse_preferences(row, cells)
            self._shapes[layout] = self._recognised(cells, list(map(column_name, nulls))), keys
        shape, keys = self._shapes[layout]
        if len(self.shapes_seen) < 4:
            self.shapes_seen[shape.description] = None
        return shape, {name: row.value[key] for name, key in keys.items()}

    def _recognised(self, cells: dict[str, Any], nulls: list[str]) -> Shape:
        kept, image_column = list(map(column_name, self.keep)), "+".join(self.image_columns)
        try:
            shape = recognise(cells, nulls, self.named, kept, self.images, image_column, self._read.get("prompt", ()))
        except BadRow as problem:
            raise self._with_advice(problem, cells) from None
        in_response = self._read.get("response", frozenset())
        if both := in_response & {shape.parts.get("context"), *shape.extra(cells, "passage")}:
            raise BadRow(
                f"--response_template reads `{min(both)}`, which would also join the prompt. "
                "Name the prompt too, with --prompt_column or --prompt_template"
            )
        return replace(shape, unused=[name for name in shape.unused if name not in in_response])

    def _with_advice(self, problem: BadRow, cells: dict[str, Any]) -> BadRow:
        flags = "" if self.templates else example_flags(cells, self.chosen, self.images)
        return BadRow(f"{problem}. For example, {flags} would read the row") if flags else problem

    def _refuse_preferences(self, row: Row, cells: dict[str, Any]) -> None:
        """Unless the user chose a column to learn, or the row also has its chosen conversation as `messages`."""
        if not any(map(PREFERENCES.fullmatch, cells)) or self.named.keys() & {"response", "text"}:
            return
        if "messages" not in cells or cells["messages"] != cells.get("chosen"):
            columns = ", ".join(repr(name[:40]) for name in list(cells)[:30])
            remedy = "To learn the preferred answers, name their column with --response_column"
            raise _preference_data(row, f"the row has the columns {columns}", remedy)


class MessageStream(list):
    """Messages that a file lists one to a row."""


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
        is_reference = shape.extras.get(name) == "passage" and REFERENCE.fullmatch(str(columns[name]))
        if not is_reference and not all(text.strip() in shown for text in texts_in(columns[name])):
            part = "prompt" if "prompt" in shape.parts else "messages"
            flag = f"--{'prompt' if part == 'prompt' else 'response'}_column {shape.parts[part]}"
            remedy = f"Write it into `{shape.parts[part]}`"
            if part == "prompt" and isinstance(columns[shape.parts[part]], str):
                joined = [shape.parts[one] for one in ("prompt", "context") if one in shape.parts]
                remedy = "Pass " + prompt_flag(columns, [*joined, *shape.extra(columns, "passage"), *names])
            raise BadRow(
                f"`{name}` belongs to the prompt, which does not hold it. "
                f"{remedy}, or leave it out on purpose with {flag}"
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


def _caption(cells: dict[str, Any], folder: Path) -> Caption:
    images = list_of_images(cells["images"])
    if len(images) != 1:
        raise BadRow(f"a caption needs one image, and the row has {len(images)}. Give it one")
    listed = cells["caption"] if isinstance(cells["caption"], list) else [cells["caption"]]
    texts = [as_text(item.get("raw") if isinstance(item, dict) else item, "the caption") for item in listed]
    if not any(text.strip() for text in texts):
        raise BadRow("the caption is empty. Fill it in")
    return Caption([read_image(images[0], folder)], [text for text in texts if text.strip()])
