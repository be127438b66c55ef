"""The files to which a run adds as it goes: `metrics.jsonl`, `layer_norms.jsonl` and `generations/`."""

import json
import shutil
from pathlib import Path
from typing import Any

from common.base.files import patiently, remove_path, write_atomically

METRICS, LAYER_NORMS = _JOURNALS = "metrics.jsonl", "layer_norms.jsonl"


def append(path: Path, record: dict[str, Any]) -> None:
    with patiently(lambda: path.open("a", encoding="utf-8")) as file:
        file.write(json.dumps(record) + "\n")


def read(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []


def save(folder: Path, checkpoint: Path) -> None:
    """A checkpoint's copies end at its step, whatever a killed run wrote afterwards."""
    for name in _JOURNALS:
        if (folder / name).is_file():
            shutil.copyfile(folder / name, checkpoint / name)


def restore(folder: Path, checkpoint: Path | None) -> None:
    for name in _JOURNALS:
        if checkpoint and (checkpoint / name).exists():
            write_atomically(folder / name, (checkpoint / name).read_text(encoding="utf-8"))
        else:
            patiently(remove_path, folder / name)


def list_scores(scores: dict[str, float]) -> str:
    return ", ".join(f"{key} {value:.4f}" for key, value in scores.items())


def write_answers(folder: Path, step: int, key: str, rows: list[dict[str, Any]]) -> None:
    path = folder / "generations" / f"{key.removesuffix('answers')}step-{step}.jsonl"
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
