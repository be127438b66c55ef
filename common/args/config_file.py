"""Reads --config. A value stays text until its flag is known, so that it means what it would on the command line."""

import json
from pathlib import Path
from typing import Any

import yaml

from common.base import UsageError

from .values import Unquoted

# configs/ lies beside common/, both in the checkout and once installed.
SHIPPED_CONFIGS = {
    name: str(path)
    for path in Path(__file__).parents[2].glob("configs/*.yaml")
    for name in (f"configs/{path.name}", path.name, path.stem)
}


def read_config(path: str) -> dict[str, Any]:
    """Each key, with underscores for dashes, and its value: text, a boolean, None, a list or a dict."""
    try:
        if Path(path).stat().st_size > 2**20:
            raise ValueError("it is over 1 MB")
        values = _load(Path(path).read_bytes())
        if not isinstance(values, dict):
            raise UsageError(f"--config {path} must hold `flag: value` pairs.")
        return _unique([(str(key).replace("-", "_"), value) for key, value in values.items()])
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"--config {path} cannot be read as YAML or JSON: {error}") from error


def _load(content: bytes) -> Any:
    try:  # PyYAML does not read all JSON: it refuses tabs, and splits escaped emoji
        return json.loads(content, object_pairs_hook=_unique, parse_int=Unquoted, parse_float=Unquoted)
    except (json.JSONDecodeError, UnicodeDecodeError):
        if sum(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content, _Loader)) > 24:
            raise ValueError("it has over 24 aliases, and each can double its size.") from None
        return yaml.load(content, _Loader)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"it sets {key} twice. Keep one.")
        values[key] = value
    return values


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        _unique([(str(key.value), value) for key, value in node.value])
        return node


for _kind in ("int", "float", "bool", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda loader, node: Unquoted(node.value))
