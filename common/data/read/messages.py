"""Turns the messages of other tools into the form that chat templates take."""

import contextlib
import json
import re
from typing import Any

from .cells import as_list, as_structure, as_text, excerpt
from .rows import BadRow, column_name

_SPEAKERS, _SPEECH = ("role", "from", "speaker"), ("content", "value", "text")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_OTHER_THOUGHT = re.compile(r"(reasoning|think|thinking|thought)s?_?((content|text|detail|block|trace|step)s?)?")
_OPENING_THOUGHT = re.compile(r"\s*<think>\s*(.*?)\s*</think>", re.DOTALL)
_PART_KINDS = re.compile(r"((in|out)put_)?(text|image|audio|video)(_url)?")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_PAIRED = (
    ("human", "user", "input", "question", "prompt"),
    ("assistant", "gpt", "bot", "output", "answer", "response"),
)
_MASKS = ("weight", "train", "training", "trainable", "learn", "loss", "loss_weight", "loss_scale", "loss_mask")
_NO, _YES = ("0", "0.0", "false"), ("1", "1.0", "true")
_INVERSE_MASKS = ("masked", "ignore")
MASKS = _MASKS + _INVERSE_MASKS
_OTHER_MASK = re.compile(r"(\w+_)?(loss|masks?|masked|train|training)(_\w+)?")
_MEDIUM = re.compile(r"(image|img|video|audio)s?(_(path|file|file_?path|url|base64|byte)s?|_?\d+)?")
_MEDIA_FILE = re.compile(r"[^\n]{1,500}\.(mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg|m4a)", re.IGNORECASE)
_MEDIUM_MARKER = re.compile(r"<(video|audio|speech|sound)>")
_UNREAD = re.compile(r"(tool|function)_?(call|response|result)s?|tools|functions")
_MEDIUM_TAG = re.compile(r"<(img|video|audio)>(https?://[^<>\s]+|[^<>\n]{1,500}\.\w{2,5})</\1>")


def read_messages(turns: list[Any], train_on_prompt: bool) -> list[dict[str, Any]]:
    """A message, or a part of one, that must not be learnt has `"train": False`."""
    messages: list[dict[str, Any]] = []
    for turn in turns:
        for fields in _single_turns(turn):
            message = _message(fields, train_on_prompt)
            previous = messages[-1] if messages else {}
            # ms-swift gives each call of a turn as a message of its own.
            if _speaker(fields) == "tool_call" and previous.get("role") == "assistant":
                if previous.get("train") != message.get("train"):
                    raise BadRow("only some of a turn's text and tool calls are marked to be learnt. Mark all alike")
                previous["tool_calls"] = previous.get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append(message)
    return messages


def is_learnt(fields: dict[str, Any]) -> bool | None:
    """What the masks of OpenAI, ms-swift, LLaMA-Factory, axolotl and torchtune say. None if there is no mask."""
    verdicts = []
    for key, value in fields.items():
        if key in MASKS or _OTHER_MASK.fullmatch(key):
            spelling = str(value).strip().lower()
            if spelling in ("", "[]"):
                continue
            if key not in MASKS or spelling not in _NO + _YES:
                raise BadRow(
                    f"`{key}` is {excerpt(value)}, a mask or weight that cannot be applied. Remove it, and put "
                    '"train": false on the messages or content parts that must not be learnt'
                )
            verdicts.append((spelling in _YES) != (key in _INVERSE_MASKS))
    return all(verdicts) if verdicts else None


def is_switched_off(key: str, value: Any) -> bool:
    """Whether this is a mask that plainly says no."""
    return key in _MASKS and str(value).strip().lower() in _NO


def media(fields: dict[str, Any]) -> dict[str, str]:
    """The medium of each key that names an image, a video or a sound."""
    found = {key: _MEDIUM.fullmatch(key) for key, value in fields.items() if value not in (None, "", [], "[]")}
    return {key: match[1].replace("img", "image") for key, match in found.items() if match}


def unread_medium(medium: str, where: str) -> BadRow:
    if medium == "image":
        return BadRow(
            f"the row has an image in {where}. Give it a column, for --image_column of train_vlm_layerdecay.py"
        )
    return BadRow(f"the row has {medium} in {where}, and no script here trains on {medium}. Remove it")


def require_no_marked_medium(messages: list[dict[str, Any]], cells: dict[str, Any]) -> None:
    """A marker such as <video> may be HTML. It is not, if one of the row's other `cells` names such a file."""
    for name, cell in cells.items():
        items = cell if isinstance(cell, list) else [cell]
        names_a_file = any(isinstance(item, str) and _MEDIA_FILE.fullmatch(item) for item in items)
        if names_a_file and (marker := _MEDIUM_MARKER.search("\n".join(map(message_text, messages)))):
            raise unread_medium("video" if marker[1] == "video" else "audio", f"`{name}`")


def role_of(message: dict[str, Any]) -> str | None:
    """system, user, assistant or tool, however the message spells it."""
    return _ROLES.get(_speaker(_fields(message)))


def is_turn(value: dict[str, Any]) -> bool:
    """Whether this is a message, or a question with its answer."""
    fields = _fields(value)
    return _speaker(fields) in _ROLES or all(_first(fields, keys) is not None for keys in _PAIRED)


def message_parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def has_masked_part(message: dict[str, Any]) -> bool:
    return any(part.get("train") is False for part in message_parts(message))


def message_text(message: dict[str, Any]) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def read_history(value: Any) -> list[Any]:
    turns: list[Any] = []
    for item in as_list(value, "`history`"):
        if isinstance(item, list) and len(item) == 2:
            turns += [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
        elif isinstance(item, dict):
            turns.append(item)
        else:
            raise BadRow(f"`history` holds {excerpt(item)}. Make each entry [prompt, response]")
    return turns


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    return {column_name(key): item for key, item in value.items() if item is not None}


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """The first of these values that is not empty, or else the first that is there."""
    values = [fields[key] for key in keys if key in fields]
    return next((value for value in values if value not in ("", [], {})), values[0] if values else None)


def _speaker(fields: dict[str, Any]) -> str:
    return column_name(_first(fields, _SPEAKERS) or "")


def _single_turns(turn: Any) -> list[dict[str, Any]]:
    """The fields of a turn's messages: it has several if it is written as {"human": …, "assistant": …}."""
    if isinstance(turn, str) and turn.lstrip().startswith("{"):
        turn = as_structure(turn, "a message")
    if not isinstance(turn, dict):
        raise BadRow(f'a message is {excerpt(turn)}. Write it as {{"role": …, "content": …}}')
    fields = _fields(turn)
    if _speaker(fields):
        return [fields]
    question, answer = (_first(fields, keys) for keys in _PAIRED)
    if question is None or answer is None:
        raise BadRow(f"a message has no role: {excerpt(turn)}. Use system, user, assistant or tool")
    system = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
    return [*system, {"role": "user", "content": question}, fields | {"role": "assistant", "content": answer}]


def _message(fields: dict[str, Any], train_on_prompt: bool) -> dict[str, Any]:
    speaker = _speaker(fields)
    if speaker not in _ROLES:
        raise BadRow(f"the role {speaker[:40]!r} is not known. Use system, user, assistant or tool")
    for key, medium in media(fields).items():
        raise unread_medium(medium, f"a message's `{key}`")
    for key in filter(_UNREAD.fullmatch, fields):
        if fields[key] not in ("", "[]", [], {}) and key not in ("tool_calls", "function_call"):
            raise BadRow(
                f"a message's `{key}` would be lost. Put calls under `tool_calls`, results in messages of the role "
                "`tool`, and the list of tools in the row's `tools`"
            )
    if fields.get("channel") == "analysis":
        raise BadRow("a thought is a message of its own. Put it under the `thinking` of the next one")
    role, content = _ROLES[speaker], _first(fields, (*_SPEECH, "refusal"))
    others = [key for key in filter(_OTHER_THOUGHT.fullmatch, fields) if isinstance(fields[key], str | list)]
    thought = read_thought(_first(fields, (*THOUGHT_KEYS, *others)) or "")
    calls = as_list(fields.get("tool_calls"), "`tool_calls`")
    is_call = speaker in ("function_call", "tool_call")
    if is_call and isinstance(content, str) and (opening := _OPENING_THOUGHT.match(content)):
        thought, content = thought + opening[1], content[opening.end() :]
    if is_call or fields.get("function_call"):
        call = as_structure(fields.get("function_call") or content, "a function call")
        calls, content = call if isinstance(call, list) else [call], None if is_call else content
    if role == "tool" and isinstance(content, dict | list) and not _is_list_of_parts(content):
        content = json.dumps(content, ensure_ascii=False)

    message: dict[str, Any] = {"role": role}
    if isinstance(content, list):
        parts = [_part(part, role, train_on_prompt) for part in content]
        calls = calls + [part["call"] for part in parts if "call" in part]
        thought += "".join(part.get("thought", "") for part in parts)
        message["content"] = [part for part in parts if "type" in part]
    else:
        message["content"] = as_text("" if calls and content is None else content, f"the {speaker}'s message")
    if role == "user" and (tag := _MEDIUM_TAG.search(message_text(message))):
        raise unread_medium(tag[1].replace("img", "image"), excerpt(tag[0]))
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    if thought.strip():
        message["reasoning_content"] = thought
    for key in ("name", "tool_call_id"):
        if fields.get(key):
            message[key] = as_text(fields[key], f"`{key}`")
    return message | _mask(fields, role, train_on_prompt)


def _is_list_of_parts(content: Any) -> bool:
    """A tool's result may be any JSON, a list too."""
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and _PART_KINDS.fullmatch(str(part.get("type"))) for part in content)
    )


def read_thought(value: Any) -> str:
    """Some interfaces give a list of parts, of which the encrypted ones have no text."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(read_thought, value)))
    if isinstance(value, dict):
        return read_thought(_first(_fields(value), ("text", "summary", "content", *THOUGHT_KEYS)) or "")
    return as_text(value, "the thought")


def _mask(fields: dict[str, Any], role: str, train_on_prompt: bool) -> dict[str, bool]:
    if role == "assistant":
        label = str(fields.get("label")).strip().lower()
        if label == "0":  # which may as well be a class
            raise BadRow('an answer has the `label` 0. Remove it, and put "train": false on what must not be learnt')
        return {"train": False} if is_learnt(fields) is False or label == "false" else {}
    # OpenAI's `weight` and ms-swift's `loss` concern only the assistant's messages.
    learnt = is_learnt({key: value for key, value in fields.items() if key not in ("weight", "loss")})
    if learnt and not train_on_prompt:
        raise BadRow(f"a {role} message is marked to be learnt. Remove the mark, or pass --train_on_prompt")
    return {"train": False} if learnt is False and train_on_prompt else {}


def _part(part: Any, role: str, train_on_prompt: bool) -> dict[str, Any]:
    """A part with a `type`, or the `thought` or `call` that belongs to its message."""
    if isinstance(part, str):
        return {"type": "text", "text": as_text(part, "a message")}
    fields = _fields(part) if isinstance(part, dict) else {}
    kind = column_name(fields.get("type") or next((key for key in ("text", "image") if key in fields), ""))
    mask, value = _mask(fields, role, train_on_prompt), _first(fields, ("text", "value", "content", kind))
    if kind in ("text", "input_text", "output_text"):
        return {"type": "text", "text": as_text(value, "the text of a content part"), **mask}
    if kind in ("image", "image_url", "input_image"):
        return {"type": "image", "image": _first(fields, ("image", "image_url", "url", "path", "value")) or None}
    if role == "assistant" and kind in (*THOUGHT_KEYS, "tool_call"):
        if mask:
            raise BadRow(f"a {kind} part is marked as not to be learnt. Mark its whole message, or remove the part")
        return {"call": value} if kind == "tool_call" else {"thought": read_thought(value)}
    if medium := re.search("video|audio", " ".join([kind, *fields])):
        raise unread_medium(medium[0], "a content part")
    raise BadRow(f"a content part is {excerpt(part)}. Only text, image, reasoning and tool_call parts can be read")


def _tool_call(call: Any) -> dict[str, Any]:
    call = as_structure(call, "a tool call")
    function = as_structure(call.get("function", call), "a tool call") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise BadRow(f"a tool call has no name: {excerpt(call)}. Give it `name` and `arguments`")
    fields = _fields(function)
    unknown = fields.keys() - {"name", "id", "call_id", "type", "index", *_ARGUMENTS}
    if unknown and fields.keys().isdisjoint(_ARGUMENTS):
        raise BadRow(f"a tool call has `{min(unknown)}`, and no `arguments`. Put its arguments under that key")
    # OpenAI stores the arguments as JSON text, and templates expect an object.
    arguments = as_structure(_first(fields, _ARGUMENTS), "the arguments of a tool call") or {}
    identifier = {"id": call["id"]} if call.get("id") else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def as_calls(response: Any, tools: list[dict[str, Any]]) -> Any:
    """A response that is nothing but calls of these tools, perhaps as JSON text, becomes a message that makes them."""
    names = [_tool_name(tool) for tool in tools]
    with contextlib.suppress(BadRow):
        value = as_structure(response, "the response")
        calls = [_tool_call(call) for call in (value if isinstance(value, list) else [value])]
        if calls and all(call["function"]["name"] in names for call in calls):
            return {"role": "assistant", "tool_calls": calls}
    return response


def lists_tools(text: str, tools: list[dict[str, Any]]) -> bool:
    """Whether a system message has the schemas of all these tools written out already."""
    names = (re.escape(str(_tool_name(tool))) for tool in tools)
    return all(re.search(rf"""["']name["']:\s*["']{name}["']""", text) for name in names)


def _tool_name(tool: dict[str, Any]) -> Any:
    return tool["function"].get("name") if isinstance(tool["function"], dict) else None


def read_tool(tool: Any) -> dict[str, Any]:
    if isinstance(tool, str):  # LMFlow describes a tool in JSON text, or in words
        tool = as_structure(tool, "`tools`") if tool.lstrip().startswith("{") else {"description": tool}
    if not isinstance(tool, dict):
        raise BadRow(f"`tools` holds {excerpt(tool)}. Describe each tool by a JSON schema")
    return tool if "function" in tool else {"type": "function", "function": tool}
