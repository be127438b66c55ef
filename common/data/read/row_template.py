"""--prompt_template and --response_template: Jinja over a row's columns. The cells are values, and never templates."""

import functools
import json
import re
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from common.base.errors import UsageError

from .cells import as_text, is_blank, is_list_of_objects
from .json_rows import parse_json
from .messages import is_turn
from .rows import BadRow, column_name

_ESCAPE = re.compile(r"\\(\\?)n")
_MEANT_A_COLUMN = re.compile(r"\A[\w./~-]*\Z|\{\w+\}", re.ASCII)


class RowTemplate:
    def __init__(self, part: str, source: str) -> None:
        self._flag = f"--{part}_template"
        try:
            tree = _SANDBOX.parse(source)
            variables = meta.find_undeclared_variables(tree)
            for text in tree.find_all(nodes.TemplateData):  # a shell hands \n on as two characters
                text.data = _ESCAPE.sub(lambda escape: "\\n" if escape[1] else "\n", text.data)
            self._template = _SANDBOX.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"{self._flag} is not valid Jinja: {error.message}") from None
        self._names = {node.name for node in tree.find_all(nodes.Name)}
        by_key = [node.arg for node in tree.find_all(nodes.Getitem) if getattr(node.node, "name", "") == "row"]
        keys = [key.value for key in by_key if isinstance(key, nodes.Const)]
        self.columns = frozenset(map(column_name, [*(variables - {"row"} if by_key else variables), *keys]))
        self._reads_row = bool(by_key)
        self._needs_text = bool(self.columns) and not any(tree.find_all((nodes.If, nodes.CondExpr, nodes.Filter)))
        if not (self.columns or by_key) and (part == "response" or _MEANT_A_COLUMN.search(source)):
            raise UsageError(f"{self._flag} reads no column. Write each in double braces, as in '{{{{ {part} }}}}'.")

    def render(self, row: dict[str, Any]) -> str | list[dict[str, Any]]:
        """Text, or the messages that are all that the template prints. Raises `BadRow`."""
        cells = _Columns({column_name(key): cell for key, cell in row.items() if cell is not None})
        if self._needs_text and all(cells.get(name) is not None and is_blank(cells.get(name)) for name in self.columns):
            return ""  # an empty part, and not one of the template's own words alone
        values = {name: cells[name] for name in self._names if column_name(name) in cells}
        try:
            pieces = list(self._template.generate(values | {"row": cells} if self._reads_row else values))
        except Exception as error:  # a template is a program, and may raise anything
            columns = ", ".join(repr(name[:40]) for name in list(cells)[:30])
            raise BadRow(f"{self._flag} failed: {str(error).rstrip('.')}. The row has the columns {columns}") from None
        return pieces[0].messages if len(pieces) == 1 and isinstance(pieces[0], _Messages) else "".join(pieces)


row_template = functools.cache(RowTemplate)


class _Columns(dict):
    """A row's cells, under any spelling of their names. Tables hold lists and objects as text."""

    def __getitem__(self, name: str) -> Any:
        cell = super().__getitem__(column_name(name))
        if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
            return cell
        try:
            value = parse_json(cell)
        except BadRow:
            return _PrintedList(cell) if re.fullmatch(r"\['.*'\]", cell, re.DOTALL) else cell
        parsed = _JsonList(value) if isinstance(value, list) else _JsonObject(value)
        parsed.text = cell
        return parsed


class _Json:
    """JSON text that a template can reach into, and that prints as it was typed."""

    text: str

    def __str__(self) -> str:
        return self.text


class _JsonList(_Json, list): ...


class _JsonObject(_Json, dict): ...


class _PrintedList(str):
    """As pandas saves a list in a CSV file. Its items would be single characters."""

    def __getitem__(self, index: Any = None) -> Any:
        raise BadRow(f"the list {str(self)[:60]} is not JSON. Save the data as JSON Lines or Parquet")

    __iter__ = __getitem__


class _Messages(str):
    """A list of messages as JSON text. It is still a conversation if nothing else is printed."""

    messages: list[dict[str, Any]]

    def __str__(self) -> str:
        return self


class _Missing(jinja2.StrictUndefined):
    """`if` may test a missing value, but it is never printed as a gap or as None."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, value: Any, name: str) -> Any:
        """A key such as `items` or `values` comes before the method."""
        return self.getitem(value, name) if isinstance(value, dict) and name in value else super().getattr(value, name)

    def getitem(self, value: Any, key: Any) -> Any:
        item = super().getitem(value, key)
        return self.undefined(obj=value, name=key) if item is None else item


def _json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter sorts keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=False, indent=indent, allow_nan=False, default=str)


def _printed(value: Any) -> str:
    if callable(value) and not isinstance(value, jinja2.Undefined):
        raise BadRow("it prints a function, where a column or a key is missing")
    if isinstance(value, _Json):
        return as_text(value.text, "a value")
    if not isinstance(value, list | dict):
        return as_text(value, "a value")
    if not (is_list_of_objects(value) and all(map(is_turn, value))):
        return _json(value)
    text = _Messages(_json(value))
    text.messages = value  # type: ignore[assignment]
    return text


_SANDBOX = _Sandbox(undefined=_Missing, finalize=_printed)
_SANDBOX.filters["tojson"] = _json
_SANDBOX.tests["none"] = lambda value: value is None or isinstance(value, jinja2.Undefined)
del _SANDBOX.filters["random"], _SANDBOX.globals["lipsum"]  # every rank and every resume must get the same rows
