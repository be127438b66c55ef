"""Brings what an earlier release stored up to date. No other code knows of those releases.

Such a run goes on from its own weights, state, step and flags, under today's rules.
"""

import copy
from pathlib import Path
from typing import Any

import torch

from common.base.files import (
    RUN_FLAGS,
    file_checksum,
    matching,
    read_record,
    saved_manifest,
)
from common.run import model_files, output_dir


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """A manifest with today's records. Its `run_version` still says which one wrote it."""
    manifest = copy.deepcopy(manifest)
    if "settings" in manifest and manifest.setdefault("run_version", 1) < 3:  # 0.1 and 0.2
        manifest.setdefault("model_revision", None)
        manifest["skips_bad_rows"] = True  # today's rules refuse some rows that trained then
        settings = manifest["settings"]
        settings.setdefault("--frozen_dtype", settings.get("--mixed_precision", "no").replace("no", "fp32"))
        settings.setdefault("--load_best_model_at_end", False)
        history = manifest["history"]
        if "best" in history:
            last_step, last_scores = history["best"]["last"]
            history["best"]["training"], history["scores"] = [], last_scores if last_step else {}
    return manifest


def only_rows(state: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Where only some `rows` of an embedding train, 0.1 and 0.2 kept a master, state and average of all."""
    return state if len(state) == len(rows) else state[rows]


def is_in_8_bits(name: str, keys: set[str]) -> bool:
    """Such state shares its scales between rows, so the moments of the rows that train start again."""
    return f"optimizer/{name}/qmap1" in keys


def was_lengthened(folder: Path, steps: int) -> bool:
    """0.1 kept a run's flags only in the file in which the user may have raised the length since."""
    return not (folder / RUN_FLAGS).exists() and read_record(folder / "summary.json").get("steps") != steps


def record_model(folder: Path, checkpoint: Path | None) -> None:
    """0.1 kept no record of its files. A checkpoint shows what the small ones held, and the card's end is known."""
    if not output_dir.holds_run(folder) or (folder / model_files.RECORD).exists():
        return
    saved = saved_manifest(checkpoint).get("files", {}) if checkpoint else {}
    for place in reversed(output_dir.model_folders(folder)):  # the folder's own record goes last
        record = {}
        for path in matching(place, model_files.PATTERNS):
            name = path.relative_to(place).as_posix()
            if name in saved and name != "config.json" and not any(map(path.match, model_files.WEIGHTS)):
                record[name] = saved[name]
            elif name != "README.md" or path.read_bytes().rstrip().rpartition(b"\n")[2].startswith(b"Library versions"):
                record[name] = file_checksum(path)
        model_files.write_record(place, record)
