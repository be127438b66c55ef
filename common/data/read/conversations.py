"""Makes one conversation of a row's prompt, response, messages, passages, tools and images."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .cells import as_list, as_structure, as_text, excerpt, is_list_of_objects
from .columns import NO_IMAGES, TEXTS, is_message
from .image_cells import ImageSource, list_of_images, read_image
from .messages import (
    as_calls,
    has_masked_part,
    lists_tools,
    message_parts,
    message_text,
    read_history,
    read_messages,
    read_tool,
)
from .rows import MAX_MESSAGES, MAX_ROW_CHARACTERS, TOO_LONG, BadRow

REFERENCE = re.compile(r"\d+|https?://\S+|\S+\.(pdf|txt|md|html?|docx?)")  # where a passage came from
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


def read_conversation(
    cells: dict[str, Any], passages: dict[str, Any], folder: Path | None, train_on_prompt: bool
) -> Conversation:
    """From the cell of each part of a row. Images lie in `folder`, which is None for a model that takes none."""
    prompt = cells.get("prompt")
    # LMFlow writes [""] for no tools.
    tools = [read_tool(tool) for tool in as_list(cells.get("tools"), "`tools`") if tool != ""] or None
    response: Any = as_calls(cells.get("response"), tools) if tools else cells.get("response")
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
    messages = read_messages(turns, train_on_prompt)
    # A prompt made of messages is context only; the answers of a history are learnt.
    first_answer = len(messages) if "prompt" in cells and not is_pair else 0
    if is_list_of_objects(response):
        answer = read_messages(response, train_on_prompt)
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
    images = _place_images(messages, list_of_images(cells.get("images")), folder)
    if sum(len(message_text(message)) for message in messages) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LONG)
    if is_pair and not images and not any(message_text(message).strip() for message in messages[:-1]):
        raise BadRow("the prompt is empty. Fill it in")
    answers = []
    for index, message in enumerate(messages):
        if message.pop("train", True):
            if message["role"] == "assistant" and index >= first_answer and _has_targets(message):
                answers.append(index)
        elif train_on_prompt:  # which makes targets of all that is not masked
            message["content"] = [part | {"train": False} for part in message_parts(message)]
    if tools and messages[0]["role"] == "system" and lists_tools(message_text(messages[0]), tools):
        tools = None  # or the chat template would list them again
    only_text = all(message.keys().isdisjoint(("tool_calls", "reasoning_content")) for message in messages)
    is_pair = is_pair and len(messages) == 2 and not tools and only_text and not any(map(has_masked_part, messages))
    template_kwargs = as_structure(cells.get("template_kwargs"), "`chat_template_kwargs`") or {}
    if not isinstance(template_kwargs, dict):
        raise BadRow(f"`chat_template_kwargs` is {excerpt(template_kwargs)}, not an object. Make it one")
    return Conversation(messages, answers, tools, images, is_pair, template_kwargs=template_kwargs)


def _place_images(messages: list[dict[str, Any]], listed: list[Any], folder: Path | None) -> list[ImageSource]:
    """Give the content of each message its final form, and return the images in the order of their places."""
    if folder is None:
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
    return [read_image(part.pop("image"), folder) for part in places]


def _with_passages(prompt: str, passages: dict[str, Any]) -> str:
    question = prompt
    for name, cell in passages.items():
        text = "\n".join(as_text(item, f"`{name}`") for item in (cell if isinstance(cell, list) else [cell]))
        is_rendered_row = name in TEXTS and question in text
        if text.strip() not in prompt and not is_rendered_row and not REFERENCE.fullmatch(text):
            prompt += "\n" + text
    return prompt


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
