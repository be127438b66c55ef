"""Recognises the shape of a row by the names of its columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from .cells import is_list_of_objects
from .messages import MASKS, is_turn, role_of
from .rows import WEIGHT, BadRow, column_name

CONVERSATIONS = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat")
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "source", "user", "human")
RESPONSES = ("output", "response", "completion", "answer", "solution", "target", "assistant", "gpt")
TEXTS = ("text", "content", "document")
_USUAL_PAIRS = {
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
_CAPTIONS = ("caption", "captions", "comment", "sentences", "text")
_IMAGES = ("image", "images", "image_path", "image_name", "image_file", "file_name", "filename")
_TOKENS = ("input_ids", "labels", "weights", "attention_mask")
PASSAGE = re.compile(
    r"((retrieved|supporting|gold|sql)_)?(context|passage|paragraph|article|document|evidence)s?(_?\d+|_text)?"
    r"|story|background|abstract|premise|table|(db_|table_)?schema|inputs|input_text"
)
_REQUIRED = re.compile(
    r"(answer_)?(choice|option|ending)s?(_?\d+|_?[a-e])?|(op|answer_?)[a-e]|candidates"
    r"|instructions|((chat|conversation|dialog|dialogue|message)_?)?history|system_?(prompt|message|instructions?)"
)
THOUGHT = re.compile(
    r"((answer|response|assistant|model|teacher|deepseek|r1|complex|long)_)?"
    r"(reasoning|think|thinking|thoughts?|rationale|scratchpad|cot|chain_of_thought)"
    r"(_(content|text|details?|blocks?|traces?|steps?|process|chain|trajectory))?"
)
KNOWN_COLUMNS = frozenset(
    [*CONVERSATIONS, *PROMPTS, *RESPONSES, *_CONTEXTS, *_SYSTEMS, *TEXTS, *_CAPTIONS, *_IMAGES]
) | {"role", "from", "value", "input_ids"}
NO_IMAGES = "the row has an image, which a text model cannot see. Use train_vlm_layerdecay.py"


@dataclass(frozen=True)
class Shape:
    """Which column plays which part. Columns are named as `column_name` spells them."""

    kind: str
    parts: dict[str, str]  # prompt, response, messages, text, system and so on, with the column of each
    # Further columns, each a "passage", "thought", "weight" or "mask", or "required" to occur in the prompt already.
    extras: dict[str, str]
    unused: list[str]

    @property
    def description(self) -> str:
        not_used = "; not used: " + ", ".join(name[:40] for name in self.unused[:10]) if self.unused else ""
        return f"{self.kind} ({', '.join([*self.parts.values(), *self.extras])}{not_used})"

    def extra(self, cells: dict[str, Any], part: str) -> dict[str, Any]:
        return {name: cells[name] for name, its_part in self.extras.items() if its_part == part}


def recognise(
    cells: dict[str, Any],
    nulls: list[str],
    chosen: dict[str, str],
    kept: list[str],
    images: bool,
    image_column: str,
    in_prompt: Collection[str],
) -> Shape:
    """The shape of a row that has these `cells`, and null in the columns `nulls`.

    Flags have `chosen` some parts and perhaps the `image_column`. A template has put some columns `in_prompt`.
    """
    found = f"The row has the columns {', '.join(repr(name[:40]) for name in list(cells)[:30])}"
    lacking = [name for name in nulls if name in (*CONVERSATIONS, *PROMPTS, *RESPONSES)]
    found += f", and null for {', '.join(map(repr, lacking))}" if lacking else ""
    for part, name in chosen.items():
        if name not in cells:
            raise BadRow(f"there is no value for --{part}_column {name}. {found}")
    parts = dict(chosen)

    def free(names: tuple[str, ...]) -> list[str]:
        return [name for name in names if name in cells and name not in parts.values() and name not in in_prompt]

    def first(part: str, names: tuple[str, ...]) -> dict[str, str]:
        return {part: free(names)[0]} if free(names) else {}

    # Beside text, a file name says where the text came from. Chosen columns leave the images out on purpose.
    candidates = ([image_column] if image_column else _IMAGES) if images else () if chosen else _IMAGES[:2]
    image = next(({"images": name} for name in candidates if name in cells and name not in parts.values()), {})
    prompts, responses = free(PROMPTS), free(RESPONSES) or free(("answers",))
    chats = [name for name in free(tuple(cells)) if is_list_of_objects(cells[name]) and is_turn(cells[name][0])]
    if "text" in chosen:
        parts = {"caption": chosen["text"], **image} if image else parts
    elif "input_ids" in cells and not (chosen or images):
        parts = {name: name for name in _TOKENS if name in cells}
    elif not chosen and free(CONVERSATIONS):
        parts = first("messages", CONVERSATIONS) | first("response", ("response", "completion", "output", "answer"))
    elif chosen.keys() == {"response"} and not prompts and is_list_of_objects(cells[chosen["response"]]):
        parts = {"messages": chosen["response"]}  # as where `chosen` holds a whole conversation
    elif chosen or (prompts and responses):
        open_chats = [name for name in free(CONVERSATIONS) if _awaits_answer(cells[name])]
        parts = _prompt_and_response(chosen, prompts or open_chats, responses, found)
        parts |= {} if "prompt" in chosen else first("context", _CONTEXTS)
        parts |= first("history", ("history",))
    elif image and free(_CAPTIONS):
        if not images:
            raise BadRow(f"{NO_IMAGES}, or name the text alone with --text_column")
        parts = first("caption", _CAPTIONS) | image
    elif free(TEXTS) and not (lacking or responses or "role" in cells or set(prompts) - {"source"}):
        parts = first("text", TEXTS)
    elif len(chats) == 1 and not (lacking or responses or "role" in cells):
        parts = {"messages": chats[0]}
    else:
        raise BadRow(
            f"the shape of the row is not known. {found}. Fill in what is missing, "
            "or name the columns with --prompt_column and --response_column, or with --text_column"
        )

    kinds = {"text": "plain text", "caption": "captions", "input_ids": "tokens", "prompt": "prompts and responses"}
    kind = next((kinds[part] for part in kinds if part in parts), "conversations")
    extras = {}
    if "prompt" in parts or "messages" in parts:
        parts |= first("system", _SYSTEMS) | first("tools", ("tools", "functions", "available_tools")) | image
        parts |= first("template_kwargs", ("chat_template_kwargs",))
        others = (name for name in free(tuple(cells)) if name not in kept)
        extras = {name: role for name in others if (role := _extra_part(name, cells, parts, chosen))}
    unused = [name for name in free(tuple(cells)) if name and name not in extras and name not in kept]
    return Shape(kind, parts, extras, unused)


def is_message(value: Any) -> bool:
    """Whether this is a single message. A file of such rows is a flat list of messages."""
    if not isinstance(value, dict) or not any("role" in key.lower() or "from" in key.lower() for key in value):
        return False
    names = {column_name(key) for key in value}
    speaks = {"role", "content"} <= names or {"from", "value"} <= names or {"role", "tool_calls"} <= names
    return speaks and names.isdisjoint(CONVERSATIONS + RESPONSES)


def _awaits_answer(cell: Any) -> bool:
    return is_list_of_objects(cell) and role_of(cell[-1]) != "assistant"


def _extra_part(name: str, cells: dict[str, Any], parts: dict[str, str], chosen: dict[str, str]) -> str | None:
    """What a further column is to a conversation. A prompt or a response that a flag names is taken alone."""
    if name in WEIGHT:
        return "weight"
    if name in MASKS:
        return "mask"
    if THOUGHT.fullmatch(name):
        return None if "response" in chosen else "thought"
    if "prompt" in chosen or (chosen and "messages" in parts):
        return None
    if PASSAGE.fullmatch(name) or (name in TEXTS and parts.get("prompt") == "question"):
        return "passage"
    if _REQUIRED.fullmatch(name) or (name in ("a", "b") and {"a", "b"} <= cells.keys()):
        return "required"
    second_prompt = "prompt" in parts and name in ("instruction", "prompt", "question", "query", "problem")
    return "required" if second_prompt else None


def _prompt_and_response(
    chosen: dict[str, str], prompts: list[str], responses: list[str], found: str
) -> dict[str, str]:
    if len(prompts) > 1:  # beside another prompt, these are its input and its origin
        prompts = [name for name in prompts if name not in ("input", "source")] or ["input"]
    prompts = [chosen["prompt"]] if "prompt" in chosen else prompts
    responses = [chosen["response"]] if "response" in chosen else responses
    pairs = [(prompt, response) for prompt in prompts for response in responses]
    usual = [pair for pair in pairs if pair in _USUAL_PAIRS]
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
