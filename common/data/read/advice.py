"""Tells a row's content from what only describes it, and writes the flags that would read given columns."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from common.base.console import quoted

from .cells import is_list_of_objects, texts_in
from .columns import PASSAGE, PROMPTS, TEXTS, THOUGHT
from .image_cells import image_like
from .messages import is_turn

# These match the last word of a column's name.
ANSWER = re.compile(
    r"(\w+_)?(answer|response|output|completion|solution|attempt|generation|reply|target)s?(_?\d+|_text)?"
)
_METADATA = re.compile(
    r"(\w+_)?(id|idx|index|uuid|guid|hash|key|url|uri|link|path|file|filename|date|time|timestamp|at|year|version"
    r"|dataset|split|subset|origin|category|categories|type|tag|domain|lang|language|level|difficulty|score|rating"
    r"|rank|model|model_name|generator|author|annotator|by|user_?name|licen[cs]e|meta|metadata|count|length)s?"
    r"|(meta|num|is|has)_\w+"
)
_IDENTIFIER = re.compile(
    r"https?://\S+|\d{4}-\d\d-\d\d.{0,25}|(?=\D*\d)[\w.:/@#-]+|\S+\.(pdf|txt|md|html?|docx?)|true|false",
    re.ASCII | re.IGNORECASE,
)


def is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(name))


def is_identifier(cell: Any) -> bool:
    """Whether this holds nothing but numbers, dates, addresses and the like."""
    return all(map(_IDENTIFIER.fullmatch, texts_in(cell)))


def is_nested(cell: Any) -> bool:
    """Whether this is a list or an object that is neither one text nor messages."""
    items = cell if isinstance(cell, list) else [cell]
    is_text = len(items) == 1 and not isinstance(items[0], list | dict)
    return not (is_text or (is_list_of_objects(items) and is_turn(items[0])))


def prompt_flag(cells: dict[str, Any], names: list[str]) -> str:
    """For a prompt that holds these columns, each on a line."""
    return _prompt_flag([_longest_part(cells, name) for name in names])


def response_flag(cells: dict[str, Any], name: str, thought: str | None = None) -> str:
    return _response_flag(*_first_words(cells, name), thought)


def example_flags(cells: dict[str, Any], chosen: dict[str, str], images: bool) -> str:
    """Flags that would read a row of any layout, for the user to correct. Empty if there is too little in the row."""
    pictures = [name for name, cell in cells.items() if image_like(cell)]
    flags = [f"--image_column {quoted(name)}" for name in pictures if images]
    thought = next(filter(THOUGHT.fullmatch, cells), None)
    names = [name for name in cells if not (is_metadata(name) or name in (*pictures, thought, "title", "tools"))]
    answers = [name for name in cells if name == chosen.get("response")] + list(filter(ANSWER.fullmatch, names))
    if set(names).intersection(PROMPTS) - {"source"}:
        answers += [name for name in ("label", *TEXTS) if name in names]
    if answer := next(iter(answers), None):
        before = list(cells)[: list(cells).index(answer)]
        asked = [name for name in names if name in before or name in PROMPTS or PASSAGE.fullmatch(name)]
        asked = [name for name in asked if name != answer and not is_identifier(cells[name])]
        asked = [chosen["prompt"]] if chosen.get("prompt") in cells else asked
        texts = [*(_longest_part(cells, name) for name in asked), _first_words(cells, answer)]
    else:
        texts = [text for name in names for text in _texts(_variable(name), cells[name])]
    if 2 <= len(texts) <= 8:
        flags += [_prompt_flag(texts[:-1]), _response_flag(*texts[-1], thought)]
    elif flags and len(names) == 1 and names[0] not in PROMPTS:  # a caption
        flags.append(f"--text_column {quoted(names[0])}")
    return " ".join(flags)


def _longest_part(cells: dict[str, Any], name: str) -> tuple[str, Any]:
    return max(_texts(_variable(name), cells[name]), key=lambda part: sum(map(len, texts_in(part[1]))))


def _quoted_template(template: str) -> str:
    """Windows PowerShell drops double quotes inside a word, and Jinja takes single ones too."""
    swaps = sys.platform == "win32" and not any(mark in template for mark in ("'", '\\"'))
    return quoted(template.replace('"', "'") if swaps else template)


def _first_words(cells: dict[str, Any], name: str) -> tuple[str, Any]:
    """The first part of a cell that is more than a number, such as an offset, if there is one."""
    return min(_texts(_variable(name), cells[name]), key=lambda part: not isinstance(_first(part[1]), str))


def _first(cell: Any) -> Any:
    return cell[0] if isinstance(cell, list) and cell else cell


def _variable(name: str) -> str:
    is_plain = name.isidentifier() and name not in ("self", "row", "none", "true", "false", "not")
    return name if is_plain else f"row[{json.dumps(name, ensure_ascii=False)}]"


def _texts(expression: str, cell: Any) -> Iterator[tuple[str, Any]]:
    """The Jinja expression and the value of each part of a cell that is no object. There is at least one."""
    keys = [key for key in cell if not is_metadata(str(key))] if isinstance(cell, dict) else []
    for key in keys:
        step = f".{key}" if str(key).isidentifier() else f"[{json.dumps(key, ensure_ascii=False)}]"
        yield from _texts(expression + step, cell[key])
    if not keys:
        yield expression, cell


def _prompt_flag(texts: list[tuple[str, Any]]) -> str:
    if len(texts) == 1 and texts[0][0].isidentifier() and not is_nested(texts[0][1]):
        return f"--prompt_column {quoted(texts[0][0])}"
    joined = (f'{one} | join("\\n")' if _is_list_of_values(cell) else one for one, cell in texts)
    return "--prompt_template " + _quoted_template("\\n".join(f"{{{{ {one} }}}}" for one in joined))


def _response_flag(expression: str, cell: Any, thought: str | None) -> str:
    if expression.isidentifier() and not (thought or is_nested(cell)):
        return f"--response_column {quoted(expression)}"
    takes_first = _is_list_of_values(cell) and not expression.endswith(("tags", "labels"))  # of several valid answers
    opening = f"<think>{{{{ {_variable(thought)} }}}}</think>" if thought else ""
    return "--response_template " + _quoted_template(f"{opening}{{{{ {expression}{'[0]' * takes_first} }}}}")


def _is_list_of_values(cell: Any) -> bool:
    return isinstance(cell, list) and not isinstance(_first(cell), list | dict)
