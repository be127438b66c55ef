"""Reads --config. A flag's value stays text, so that it means what it would on the command line."""

import json
from collections.abc import Collection, Iterable
from typing import Any

import yaml

from common.base import UsageError

_MOST_BYTES = 1 << 20
_MOST_VALUES = 20_000
_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "timestamp", "value")}


def read_config(path: str, text_lists: Collection[str] = ()) -> dict[str, Any]:
    """Each key, with underscores for dashes, and its value: text, None, a list or a dict.

    The items of a list stay text too, under the keys `text_lists`.
    """
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise ValueError("it is over 1 MB")
        try:
            values = _from_json(content, path, text_lists)
        except (json.JSONDecodeError, UnicodeDecodeError):
            values = _from_yaml(content, path, text_lists)
    except RecursionError:
        raise UsageError(f"--config {path} is nested too deeply.") from None
    except (OSError, ValueError, LookupError, yaml.YAMLError) as error:
        raise UsageError(f"--config {path} cannot be read as YAML or JSON: {error}") from error
    if not isinstance(values, dict):
        raise UsageError(f"--config {path} must hold `flag: value` pairs.")
    keys = [str(key).replace("-", "_") for key in values]
    _require_unique(keys, path)
    return dict(zip(keys, values.values(), strict=True))


def _from_json(content: bytes, path: str, text_lists: Collection[str]) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _require_unique((key for key, _ in pairs), path)
        return dict(pairs)

    values = json.loads(content, object_pairs_hook=mapping)
    if not isinstance(values, dict):
        return values
    texts = json.loads(content, parse_int=str, parse_float=str, parse_constant=str)
    typed = {key for key, value in values.items() if isinstance(value, list | dict)}
    return texts | {key: values[key] for key in typed if key.replace("-", "_") not in text_lists}


def _from_yaml(content: bytes, path: str, text_lists: Collection[str]) -> Any:
    loader = _Loader(content)
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        return None
    _check_nodes(root, path)
    loader.flatten_mapping(root)
    root.value = [(_as_text(key), _as_text(value)) for key, value in root.value]
    for key, value in root.value:
        if isinstance(value, yaml.SequenceNode) and str(key.value).replace("-", "_") in text_lists:
            value.value = list(map(_as_text, value.value))
    return loader.construct_document(root)


def _as_text(node: yaml.Node) -> yaml.Node:
    return yaml.ScalarNode(_TAG + "str", node.value) if node.tag in _TEXT_TAGS else node


def _check_nodes(root: yaml.Node, path: str) -> None:
    """Walk the document as if its aliases were written out, since a few lines of them can stand for any size."""
    waiting, values, size = [root], 1, 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.ScalarNode):
            size += len(node.value)
            children = []
        elif isinstance(node, yaml.MappingNode):
            _require_unique((key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)), path)
            children = [child for pair in node.value for child in pair]
        else:
            children = node.value
        waiting += children
        values += len(children)
        if values > _MOST_VALUES or size > _MOST_BYTES:
            raise UsageError(f"--config {path} holds too much, once its aliases are written out.")


def _require_unique(keys: Iterable[str], path: str) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise UsageError(f"--config {path} sets {key} twice. Keep one.")
        seen.add(key)


class _Loader(yaml.SafeLoader):
    """Within a list or a dict, numbers are decimal and dates are text, as in the JSON of the command line."""

    def construct_decimal(self, node: Any) -> int | float | str:
        text = self.construct_scalar(node)
        for kind in (int, float):
            try:
                return kind(text)
            except ValueError:
                continue
        return text


for _name in ("int", "float", "timestamp"):
    _Loader.add_constructor(_TAG + _name, _Loader.construct_decimal)
