"""Finished runs in a JSON-lines file, so that a benchmark continues where it stopped."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .rows import read_jsonl

Record = dict[str, Any]


@dataclass
class Ledger:
    path: Path
    setup: dict[str, Any]  # what runs must share to be compared; the file's other runs are ignored

    def find(self, key: Record | None = None) -> list[Record]:
        wanted = {"setup": self.setup, **(key or {})}
        records = read_jsonl(self.path) if self.path.exists() else []
        return [record for record in records if wanted.items() <= record.items()]

    def add(self, record: Record) -> Record:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps({"setup": self.setup, **record}) + "\n")
        return record


def group_by(records: list[Record], *names: str) -> list[list[Record]]:
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(json.dumps([record[name] for name in names], sort_keys=True), []).append(record)
    return list(groups.values())
