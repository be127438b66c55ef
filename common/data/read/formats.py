"""Recognises the shape of a row by its columns, and turns it into a conversation, a text or a caption."""

import base64
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.args.flags import TrainingArguments
from common.base.errors import UsageError

from .cells import as_list, as_structure, as_text, excerpt, is_list_of_objects
from .messages import (
    has_masked_part,
    is_learnt,
    is_switched_off,
    media,
    message_parts,
    message_text,
    read_history,
    read_messages,
    read_tool,
    require_no_marked_medium,
    unread_medium,
)
from .rows import MAX_MESSAGES, MAX_ROW_CHARACTERS, BadRow, Row, column_name

ImageSource = Path | bytes  # a file, not yet known to exist, or the content of one

_CONVERSATIONS = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "source", "user", "human")
_RESPONSES = ("output", "response", "completion", "answer", "solution", "target", "assistant", "gpt")
_PAIRS = {
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("query", "response"),
    ("problem", "solution"),
    ("input", "output"),
}
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt", "system_message")
_TEXTS = ("text", "content", "document")
_CAPTIONS = ("caption", "captions", "comment", "sentences", "text")
_IMAGES = ("image", "images", "image_path", "image_name", "image_file", "file_name", "filename")
_PREFERENCES = re.compile(
    r"(\w+_)?(reject|rejected|dispreferred|non_preferred)(_(response|answer|output|completion|message)s?)?"
)
_LABELS = ("label", "kto_tag", "desirable", "is_desirable", "preferred", "is_preferred", "is_chosen")
_UNDESIRABLE = ("false", "0", "0.0", "rejected", "undesirable")
_ROW_MASK = re.compile(r"(\w+_)?(loss_(mask|weight|scale)|train_mask|sample_weight)s?")
_NO_IMAGES = "the row has an image, which a text model cannot see. Use train_vlm_layerdecay.py"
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
    warnings: list[str] = field(default_factory=list)  # each completes "3 training row(s) …"


@dataclass(slots=True)
class PlainText:
    text: str
    continues: bool = False  # the same document as the previous text
    images: tuple[()] = ()


@dataclass(slots=True)
class Caption:
    images: list[ImageSource]  # exactly one
    captions: list[str]  # at least one


Example = Conversation | PlainText | Caption


@dataclass(frozen=True)
class _Shape:
    """Which column plays which part."""

    name: str
    parts: dict[str, str]
    unused: dict[str, str]  # the other columns, by their names in the usual spelling


class RowParser:
    """With `images`, the content of every message is a list of typed parts. Without, only where parts are masked."""

    def __init__(self, args: TrainingArguments, images: bool = False) -> None:
        flags = {"prompt": args.prompt_column, "response": args.response_column, "text": args.text_column}
        self._chosen = {part: column_name(name) for part, name in flags.items() if name is not None}
        if "text" in self._chosen and len(self._chosen) > 1:
            raise UsageError("--text_column cannot go with --prompt_column or --response_column. Keep one kind.")
        if len(set(self._chosen.values())) < len(self._chosen):
            raise UsageError("--prompt_column and --response_column name the same column. Use --text_column for it.")
        self._images, self._train_on_prompt = images, args.train_on_prompt
        self._shapes: dict[tuple[tuple[str, ...], ...], _Shape] = {}
        self.shapes_seen: dict[str, None] = {}  # descriptions, in order, for the start-up summary
        self.known_columns = frozenset(
            [*_CONVERSATIONS, *_PROMPTS, *_RESPONSES, *_CONTEXTS, *_SYSTEMS, *_TEXTS, *_CAPTIONS, *_IMAGES]
        ) | {"role", "from", "value", *self._chosen.values()}

    def parse(self, row: Row) -> Example:
        """Raises `BadRow`."""
        value = row.value
        if isinstance(value, BadRow):
            raise value
        if isinstance(value, str | list) and self._chosen:
            raise BadRow(f"--{next(iter(self._chosen))}_column has no effect, as the row has no columns. Remove it")
        if isinstance(value, str):
            self.shapes_seen["plain text"] = None
            return PlainText(as_text(value, "the text"), row.continues)
        if isinstance(value, list):
            self.shapes_seen["lists of messages"] = None
            conversation = self._conversation({"messages": value}, row.image_folder)
            conversation.is_stream = isinstance(value, MessageStream)
            return conversation
        if not isinstance(value, dict):
            raise BadRow(f"the row is {excerpt(value)}, not an object with columns. Remove it")
        layout = (tuple(value), tuple(key for key, cell in value.items() if cell is None))
        if layout not in self._shapes:
            if len(self._shapes) > 1000:  # every row may have keys of its own
                self._shapes.clear()
            self._refuse_preferences(row)
            self._shapes[layout] = self._recognise(value, *layout)
        shape = self._shapes[layout]
        if len(self.shapes_seen) < 4:
            self.shapes_seen[shape.name] = None
        cells = {part: value[key] for part, key in shape.parts.items()}
        unused = {name: value[key] for name, key in shape.unused.items()}
        for name, medium in media(unused).items():
            # Chosen columns leave media out on purpose. Beside an image or a plain text, this says where it came from.
            is_origin = medium == "image" and ("images" in cells or "text" in cells)
            if not self._chosen and not is_origin:
                raise unread_medium(medium, f"`{name}`")
        # Beside a prompt or a text in a table, a column such as `weight` may mean anything.
        masks = {
            name: cell
            for name, cell in unused.items()
            if "messages" in cells or _ROW_MASK.fullmatch(name) or is_switched_off(name, cell)
        }
        if "text" in cells or "caption" in cells:
            if not self._chosen and is_learnt(masks) is False:
                raise BadRow(f"the row is marked as not to be learnt, by `{next(iter(masks))}`. Remove the row")
            if "caption" in cells:
                return _caption(cells, row.image_folder)
            return PlainText(as_text(cells["text"], shape.parts["text"]))
        for name in _LABELS:
            if str(unused.get(name)).strip().lower() in _UNDESIRABLE:
                raise _preference_data(row, f"`{name}` marks this answer as undesirable", "Remove such rows")
        conversation = self._conversation(cells, row.image_folder)
        if not self._chosen:
            require_no_marked_medium(conversation.messages, unused)
        if unused.get("chat_template_kwargs"):
            conversation.warnings.append("have `chat_template_kwargs`, which the chat template does not get")
        if is_learnt(masks) is False:
            conversation.answers = []
        return conversation

    def _refuse_preferences(self, row: Row) -> None:
        """Unless the user chose a column to learn, or the row also has its chosen conversation as `messages`."""
        cells = {column_name(key): cell for key, cell in row.value.items() if cell is not None}
        rejected = next(filter(_PREFERENCES.fullmatch, cells), None)
        if not rejected or self._chosen.keys() & {"response", "text"}:
            return
        if "messages" not in cells or cells["messages"] != cells.get("chosen"):
            columns = ", ".join(repr(name[:40]) for name in list(cells)[:30])
            remedy = "To learn the preferred answers, name their column with --response_column"
            raise _preference_data(row, f"the row has the columns {columns}", remedy)

    def _recognise(self, sample: dict[str, Any], all_keys: tuple[str, ...], null_keys: tuple[str, ...]) -> _Shape:
        keys = [key for key in all_keys if key not in null_keys] if null_keys else all_keys
        columns = {column_name(key): key for key in keys}
        for key in keys:
            if columns[column_name(key)] != key and column_name(key) in self.known_columns:
                raise BadRow(f"the columns {key!r} and {columns[column_name(key)]!r} have one meaning. Remove one")
        found = f"The row has the columns {', '.join(repr(key[:40]) for key in keys[:30])}"
        lacking = [key for key in null_keys if column_name(key) in (*_CONVERSATIONS, *_PROMPTS, *_RESPONSES)]
        found += f", and null for {', '.join(map(repr, lacking))}" if lacking else ""
        for part, name in self._chosen.items():
            if name not in columns:
                raise BadRow(f"there is no value for --{part}_column {name}. {found}")

        def first(part: str, names: tuple[str, ...]) -> dict[str, str]:
            return next(({part: name} for name in names if name in columns and name not in parts.values()), {})

        parts = dict(self._chosen)
        # Beside text, a file name says where the text came from. Chosen columns leave the images out on purpose.
        image = first("images", _IMAGES if self._images else () if parts else _IMAGES[:2])
        prompts = [name for name in _PROMPTS if name in columns and name not in parts.values()]
        responses = [name for name in _RESPONSES if name in columns and name not in parts.values()]
        if "text" in parts:
            parts = {"caption": parts["text"], **image} if image else parts
        elif not parts and (messages := first("messages", _CONVERSATIONS)):
            parts = messages
            # An answer beside the messages would be lost in silence.
            parts |= first("response", ("response", "completion", "output", "answer"))
        elif parts.keys() == {"response"} and not prompts and is_list_of_objects(sample[columns[parts["response"]]]):
            parts = {"messages": parts["response"]}  # as where `chosen` holds a whole conversation
        elif parts or (prompts and responses):
            parts = _pair(parts, prompts, responses, found)
            if "prompt" not in self._chosen:
                parts |= first("context", _CONTEXTS)
            parts |= first("history", ("history",))
        elif image and (caption := first("caption", _CAPTIONS)):
            if not self._images:
                raise BadRow(f"{_NO_IMAGES}, or name the text alone with --text_column")
            parts = caption | image
        elif first("text", _TEXTS) and not (lacking or responses or "role" in columns or set(prompts) - {"source"}):
            parts = first("text", _TEXTS)
        else:
            raise BadRow(
                f"the shape of the row is not known. {found}. Fill in what is missing, "
                "or name the columns with --prompt_column and --response_column, or with --text_column"
            )
        kind = "plain text" if "text" in parts else "captions" if "caption" in parts else "conversations"
        if kind == "conversations":
            parts |= first("system", _SYSTEMS) | first("tools", ("tools", "functions", "available_tools")) | image
            kind = "prompts and responses" if "prompt" in parts else kind
        unused = {name: key for name, key in columns.items() if name and name not in parts.values()}
        shown = ", ".join(name[:40] for name in list(unused)[:10])
        name = f"{kind} ({', '.join(parts.values())}{'; not used: ' + shown if shown else ''})"
        return _Shape(name, {part: columns[name] for part, name in parts.items()}, unused)

    def _conversation(self, cells: dict[str, Any], folder: Path) -> Conversation:
        prompt = cells.get("prompt")
        response: Any = cells.get("response")
        response = [response] if is_message(response) else response
        is_pair = "prompt" in cells and not is_list_of_objects(prompt)
        if is_pair:
            texts = [as_text(prompt, "the prompt"), as_text(cells.get("context", ""), "the input")]
            prompt = "\n".join(text for text in texts if text.strip()) if "context" in cells else texts[0]
            turns = [*read_history(cells.get("history")), {"role": "user", "content": prompt}]
        else:
            turns = as_list(prompt if "prompt" in cells else cells["messages"], "the conversation")
        if len(turns) > MAX_MESSAGES:
            raise BadRow(f"the conversation has more than the limit of {MAX_MESSAGES:,} messages. Split it")
        messages = read_messages(turns, self._train_on_prompt)
        # A prompt made of messages is context only; the answers of a history are learnt.
        first_answer = len(messages) if "prompt" in cells and not is_pair else 0
        if is_list_of_objects(response):
            if "prompt" in cells or not messages or messages[-1]["role"] != "assistant":
                messages += read_messages(response, self._train_on_prompt)
        elif "prompt" in cells or (response is not None and messages and messages[-1]["role"] != "assistant"):
            messages.append({"role": "assistant", "content": as_text(response, "the response")})
        system = as_text(cells.get("system", ""), "the system prompt")
        warnings = []
        if system.strip() and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": system})
            first_answer += 1
        elif system.strip() and not message_text(messages[0]).strip():
            messages[0]["content"] = system
        elif system.strip() and system.strip() not in message_text(messages[0]):
            warnings.append("have a system message and another in a column, which is left out")
        if not any(message["role"] == "assistant" for message in messages):
            raise BadRow("the conversation has no message of the assistant. Add one")
        images = self._place_images(messages, _list_of_images(cells.get("images")), folder)
        if sum(len(message_text(message)) for message in messages) > MAX_ROW_CHARACTERS:
            raise BadRow(f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it")
        if is_pair and not images and not any(message_text(message).strip() for message in messages[:-1]):
            raise BadRow("the prompt is empty. Fill it in")
        answers = []
        for index, message in enumerate(messages):
            if message.pop("train", True):
                if message["role"] == "assistant" and index >= first_answer and _has_targets(message):
                    answers.append(index)
            elif self._train_on_prompt:  # which makes targets of all that is not masked
                message["content"] = [part | {"train": False} for part in message_parts(message)]
        # LMFlow writes [""] for no tools.
        tools = [read_tool(tool) for tool in as_list(cells.get("tools"), "`tools`") if tool != ""] or None
        only_text = all(message.keys().isdisjoint(("tool_calls", "reasoning_content")) for message in messages)
        is_pair = is_pair and len(messages) == 2 and not tools and only_text and not any(map(has_masked_part, messages))
        return Conversation(messages, answers, tools, images, is_pair, warnings=warnings)

    def _place_images(self, messages: list[dict[str, Any]], listed: list[Any], folder: Path) -> list[ImageSource]:
        """Give the content of each message its final form, and return the images in the order of their places."""
        if not self._images:
            for message in messages:
                if listed or any("image" in part for part in message_parts(message)):
                    raise BadRow(_NO_IMAGES)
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


def is_message(value: Any) -> bool:
    """Whether a row is a single message, so that its file is a flat list of them."""
    if not isinstance(value, dict) or not any("role" in key.lower() or "from" in key.lower() for key in value):
        return False
    names = {column_name(key) for key in value}
    is_turn = {"role", "content"} <= names or {"from", "value"} <= names or {"role", "tool_calls"} <= names
    return is_turn and names.isdisjoint(_CONVERSATIONS + _RESPONSES)


def _preference_data(row: Row, sign: str, remedy: str) -> UsageError:
    """Not a `BadRow`: skipping rows would not turn the rest into what the user meant to train on."""
    return UsageError(
        f"{row.place}: this is preference data, which these scripts do not train on: {sign}. {remedy}. "
        "examples/train_dpo.py trains on pairs of a chosen and a rejected answer."
    )


def _has_targets(message: dict[str, Any]) -> bool:
    learnt = (part.get("text", "") for part in message_parts(message) if part.get("train", True))
    return "tool_calls" in message or "reasoning_content" in message or any(map(str.strip, learnt))


def _pair(chosen: dict[str, str], prompts: list[str], responses: list[str], found: str) -> dict[str, str]:
    if len(prompts) > 1:  # beside another prompt, these are its input and its origin
        prompts = [name for name in prompts if name not in ("input", "source")] or ["input"]
    prompts = [chosen["prompt"]] if "prompt" in chosen else prompts
    responses = [chosen["response"]] if "response" in chosen else responses
    pairs = [(prompt, response) for prompt in prompts for response in responses]
    usual = [pair for pair in pairs if pair in _PAIRS]
    # A usual pair settles a choice, unless it would leave an instruction out.
    instructions = {"instruction", "prompt"}.intersection(prompts)
    if usual and (not instructions or any(prompt in instructions for prompt, _ in usual)):
        pairs = usual
    if len(pairs) != 1:
        problem = "several columns could be" if pairs else "no column is known as"
        missing = [part for part, names in (("prompt", prompts), ("response", responses)) if len(names) != 1]
        flags = " and ".join(f"--{part}_column" for part in missing)
        raise BadRow(f"{problem} the {' or the '.join(missing)}. {found}. Choose with {flags}")
    return dict(zip(("prompt", "response"), pairs[0], strict=True))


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
    images = value if isinstance(value, list) else [value]
    return [image for image in images if image is not None and not (isinstance(image, str) and not image.strip())]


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
