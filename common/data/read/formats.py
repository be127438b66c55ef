"""Recognises the shape of a row by its columns, and turns it into a conversation, a text or a caption."""

import base64
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.args.flags import TrainingArguments
from common.base.errors import UsageError

from .json_rows import parse_json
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
_SYSTEMS = ("system", "system_prompt")
_TEXTS = ("text", "content", "document")
_CAPTIONS = ("caption", "captions", "comment", "sentences", "text")
_IMAGES = ("image", "images", "image_path", "image_name", "image_file", "file_name", "filename")
_SPEAKERS, _SPEECH = ("role", "from", "speaker"), ("content", "value", "text")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_NO_IMAGES = "the row has an image, which a text model cannot see. Use train_vlm_layerdecay.py"
_IMAGE_MARKER = re.compile(r"\n?<image>\n?")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class Conversation:
    """Messages as chat templates take them. Each {"type": "image"} part stands for the next of `images`."""

    messages: list[dict[str, Any]]
    answers: list[int]  # indices of the assistant's messages to learn; may be empty
    tools: list[Any] | None = None
    images: list[ImageSource] = field(default_factory=list)
    is_pair: bool = False  # a prompt and a response, which need no template
    is_stream: bool = False  # a flat list of messages, which may be cut into several rows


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


class RowParser:
    """With `images`, the content of every message is a list of typed parts. Without, it is a string."""

    def __init__(self, args: TrainingArguments, images: bool = False) -> None:
        flags = {"prompt": args.prompt_column, "response": args.response_column, "text": args.text_column}
        self._chosen = {part: column_name(name) for part, name in flags.items() if name is not None}
        if "text" in self._chosen and len(self._chosen) > 1:
            raise UsageError("--text_column cannot go with --prompt_column or --response_column. Keep one kind.")
        if len(set(self._chosen.values())) < len(self._chosen):
            raise UsageError("--prompt_column and --response_column name the same column. Use --text_column for it.")
        self._images = images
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
            return PlainText(_text(value, "the text"), row.continues)
        if isinstance(value, list):
            self.shapes_seen["lists of messages"] = None
            conversation = self._conversation({"messages": value}, row.image_folder)
            conversation.is_stream = isinstance(value, MessageStream)
            return conversation
        if not isinstance(value, dict):
            raise BadRow(f"the row is {_excerpt(value)}, not an object with columns. Remove it")
        layout = (tuple(value), tuple(key for key, cell in value.items() if cell is None))
        if layout not in self._shapes:
            if len(self._shapes) > 1000:  # every row may have keys of its own
                self._shapes.clear()
            self._shapes[layout] = self._recognise(*layout)
        shape = self._shapes[layout]
        if len(self.shapes_seen) < 4:
            self.shapes_seen[shape.name] = None
        cells = {part: value[key] for part, key in shape.parts.items()}
        if "text" in cells:
            return PlainText(_text(cells["text"], shape.parts["text"]))
        if "caption" in cells:
            return _caption(cells, row.image_folder)
        return self._conversation(cells, row.image_folder)

    def _recognise(self, all_keys: tuple[str, ...], null_keys: tuple[str, ...]) -> _Shape:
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
            parts |= first("system", _SYSTEMS) | first("tools", ("tools", "functions")) | image
            kind = "prompts and responses" if "prompt" in parts else kind
        unused = ", ".join([name[:40] for name in columns if name and name not in parts.values()][:10])
        name = f"{kind} ({', '.join(parts.values())}{'; not used: ' + unused if unused else ''})"
        return _Shape(name, {part: columns[name] for part, name in parts.items()})

    def _conversation(self, cells: dict[str, Any], folder: Path) -> Conversation:
        prompt, response = cells.get("prompt"), cells.get("response")
        is_pair = "prompt" in cells and not _is_list_of_objects(prompt)
        if is_pair:
            texts = [_text(prompt, "the prompt"), _text(cells.get("context", ""), "the input")]
            prompt = "\n".join(text for text in texts if text.strip()) if "context" in cells else texts[0]
            turns = [*_history(cells.get("history")), {"role": "user", "content": prompt}]
        else:
            turns = _list(prompt if "prompt" in cells else cells["messages"], "the conversation")
        if len(turns) > MAX_MESSAGES:
            raise BadRow(f"the conversation has more than the limit of {MAX_MESSAGES:,} messages. Split it")
        messages = [_message(turn) for turn in turns]
        # A prompt made of messages is context only; the answers of a history are learnt.
        first_answer = len(messages) if "prompt" in cells and not is_pair else 0
        if _is_list_of_objects(response):
            if "prompt" in cells or not messages or messages[-1]["role"] != "assistant":
                messages += [_message(turn) for turn in cells["response"]]
        elif "prompt" in cells or (response is not None and messages and messages[-1]["role"] != "assistant"):
            messages.append({"role": "assistant", "content": _text(response, "the response")})
        system = _text(cells.get("system", ""), "the system prompt")
        if system.strip() and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": system})
            first_answer += 1
        if not any(message["role"] == "assistant" for message in messages):
            raise BadRow("the conversation has no message of the assistant. Add one")
        images = self._place_images(messages, _list_of_images(cells.get("images")), folder)
        if sum(len(message_text(message)) for message in messages) > MAX_ROW_CHARACTERS:
            raise BadRow(f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it")
        if is_pair and not images and not any(message_text(message).strip() for message in messages[:-1]):
            raise BadRow("the prompt is empty. Fill it in")
        answers = [
            index
            for index, message in enumerate(messages)
            if message.pop("weight", 1) and message["role"] == "assistant" and index >= first_answer
            if message_text(message).strip() or message.get("tool_calls")
        ]
        tools = [_tool(tool) for tool in _list(cells.get("tools"), "`tools`")] or None
        return Conversation(messages, answers, tools, images, is_pair and len(messages) == 2 and not tools)

    def _place_images(self, messages: list[dict[str, Any]], listed: list[Any], folder: Path) -> list[ImageSource]:
        """Give the content of each message its final form, and return the images in the order of their places."""
        if not self._images:
            for message in messages:
                if listed or (isinstance(message["content"], list) and any("image" in p for p in message["content"])):
                    raise BadRow(_NO_IMAGES)
                message["content"] = message_text(message)
            return []
        for message in messages:
            content = message["content"]
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            message["content"] = [piece for part in parts for piece in _split_at_markers(part)]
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


def role_of(message: dict[str, Any]) -> str | None:
    """system, user, assistant or tool, however the message spells it."""
    fields = {column_name(key): value for key, value in message.items()}
    return _ROLES.get(column_name(next((fields[key] for key in _SPEAKERS if key in fields), "")))


def message_text(message: dict[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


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


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _excerpt(value: Any) -> str:
    shown = repr(value[:60] if isinstance(value, str | list | bytes) else value)
    return shown if len(shown) <= 60 else shown[:60] + "…"


def _text(value: Any, what: str) -> str:
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise BadRow(f"{what} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it")
        if not value.isascii() and (broken := _SURROGATE.search(value)):
            near = value[max(0, broken.start() - 20) : broken.end() + 20]
            raise BadRow(f"{what} has a broken character, in {near!r}. Correct it, or name the file's --encoding")
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise BadRow(f"{what} is missing. Fill it in")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return _text(value[0], what)
    if isinstance(value, list | dict | bytes):
        raise BadRow(f"{what} is {_excerpt(value)}, not text. Make it one string")
    return str(value)


def _structure(value: Any, what: str) -> Any:
    """Tables hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(_text(value, what)) if value.strip() else None
    except BadRow as problem:
        raise BadRow(f"in {what}: {problem}") from None


def _list(value: Any, what: str) -> list[Any]:
    value = _structure(value, what)
    columns = list(value.values()) if isinstance(value, dict) else []
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        # How `datasets` stores a sequence of objects.
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    if value is not None and not isinstance(value, list):
        raise BadRow(f"{what} is {_excerpt(value)}, not a list. Make it one")
    return value or []


def _history(value: Any) -> list[Any]:
    turns: list[Any] = []
    for item in _list(value, "`history`"):
        if isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        elif isinstance(item, dict):
            turns.append(item)
        else:
            raise BadRow(f"`history` holds {_excerpt(item)}. Make each entry [prompt, response]")
    return turns


def _message(turn: Any) -> dict[str, Any]:
    if isinstance(turn, str) and turn.lstrip().startswith("{"):
        turn = _structure(turn, "a message")
    if not isinstance(turn, dict):
        raise BadRow(f'a message is {_excerpt(turn)}. Write it as {{"role": …, "content": …}}')
    fields = {column_name(key): value for key, value in turn.items() if value is not None}
    speaker = column_name(next((fields[key] for key in _SPEAKERS if key in fields), ""))
    if speaker not in _ROLES:
        problem = f"the role {speaker[:40]!r} is not known" if speaker else f"a message has no role: {_excerpt(turn)}"
        raise BadRow(f"{problem}. Use system, user, assistant or tool")
    content = next((fields[key] for key in _SPEECH if key in fields), None)
    calls = _list(fields.get("tool_calls"), "`tool_calls`")
    if speaker == "function_call" or fields.get("function_call"):
        call = _structure(fields.get("function_call") or content, "a function call")
        calls, content = call if isinstance(call, list) else [call], None if speaker == "function_call" else content
    message: dict[str, Any] = {"role": _ROLES[speaker]}
    if isinstance(content, list):
        message["content"] = [_part(part) for part in content]
    else:
        message["content"] = _text("" if calls and content is None else content, f"the {speaker}'s message")
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    for key in ("name", "tool_call_id", "reasoning_content", "thinking"):
        if fields.get(key):
            message[key] = _text(fields[key], f"`{key}`")
    if any(str(fields[key]).lower() in ("0", "0.0", "false") for key in ("weight", "train") if key in fields):
        message["weight"] = 0
    return message


def _part(part: Any) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": _text(part, "a message")}
    fields = {column_name(key): value for key, value in part.items()} if isinstance(part, dict) else {}
    kind = column_name(fields.get("type") or ("text" if "text" in fields else "image" if "image" in fields else ""))
    if kind in ("text", "input_text", "output_text"):
        texts = (fields[key] for key in ("text", "value", "content") if fields.get(key) is not None)
        return {"type": "text", "text": _text(next(texts, None), "the text of a content part")}
    if kind in ("image", "image_url", "input_image"):
        sources = (fields[key] for key in ("image", "image_url", "url", "path") if fields.get(key))
        return {"type": "image", "image": next(sources, None)}
    raise BadRow(f"a content part is {_excerpt(part)}. Only text and image parts can be read")


def _tool_call(call: Any) -> dict[str, Any]:
    call = _structure(call, "a tool call")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call has no name: {_excerpt(call)}. Give it `name` and `arguments`")
    # OpenAI stores the arguments as JSON text, and templates expect an object.
    arguments = _structure(function.get("arguments"), "the arguments of a tool call") or {}
    identifier = {"id": call["id"]} if call.get("id") else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool(tool: Any) -> dict[str, Any]:
    if isinstance(tool, str):  # LMFlow describes a tool in JSON text, or in words
        tool = _structure(tool, "`tools`") if tool.lstrip().startswith("{") else {"description": tool}
    if not isinstance(tool, dict):
        raise BadRow(f"`tools` holds {_excerpt(tool)}. Describe each tool by a JSON schema")
    return tool if "function" in tool else {"type": "function", "function": tool}


def _split_at_markers(part: dict[str, Any]) -> list[dict[str, Any]]:
    if "<image>" not in part.get("text", ""):
        return [part]
    pieces: list[dict[str, Any]] = []
    for text in _IMAGE_MARKER.split(part["text"]):
        pieces += [{"type": "text", "text": text}] * bool(text) + [{"type": "image", "image": None}]
    return pieces[:-1]


def _list_of_images(value: Any) -> list[Any]:
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):
        value = _structure(value, "the list of images")
    images = value if isinstance(value, list) else [value]
    return [image for image in images if image is not None and not (isinstance(image, str) and not image.strip())]


def _image(value: Any, folder: Path) -> ImageSource:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or "\0" in value:
        raise BadRow(f"an image is {_excerpt(value)}. Give the path of a file")
    value = value.strip()
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(",")[2])
        except ValueError:
            raise BadRow("an image's data URL is not valid base64. Correct it") from None
    if re.match("https?://", value, re.IGNORECASE):
        raise BadRow(f"the image {_excerpt(value)} is a web address. Download it and give its path")
    path = folder / value.removeprefix("file://")
    return folder / value.replace("\\", "/") if "\\" in value and not path.exists() else path


def _caption(cells: dict[str, Any], folder: Path) -> Caption:
    images = _list_of_images(cells["images"])
    if len(images) != 1:
        raise BadRow(f"a caption needs one image, and the row has {len(images)}. Give it one")
    listed = cells["caption"] if isinstance(cells["caption"], list) else [cells["caption"]]
    texts = [_text(item.get("raw") if isinstance(item, dict) else item, "the caption") for item in listed]
    if not any(text.strip() for text in texts):
        raise BadRow("the caption is empty. Fill it in")
    return Caption([_image(images[0], folder)], [text for text in texts if text.strip()])
