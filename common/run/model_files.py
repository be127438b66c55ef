"""Puts an exported model into its folder, in place of the files that a run wrote there and of no others.

A record in the folder has a checksum of each such file, so a file that the user added or edited is told apart:
an added file is not in the record, and an edited one has another checksum.
"""

import contextlib
import filecmp
import json
import re
from collections.abc import Iterable
from pathlib import Path

from common.base.console import say
from common.base.files import (
    RUN_CONFIG,
    SCRATCH_PREFIX,
    checksums,
    file_checksum,
    files_in,
    matching,
    move_files,
    patiently,
    read_record,
    set_aside,
    settle,
    write_atomically,
)
from common.base.hub import LICENCE_FILE

RECORD = ".written.json"
WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"]
PATTERNS = ["config.json", "README.md", *WEIGHTS, "generation_config.json", "*processor_config.json", "tokenizer.json"]
PATTERNS += ["tokenizer.model", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"]
PATTERNS += ["training.png"]
# `from_pretrained` would let these override a new model that does not have them.
OVERRIDING = ["adapter_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json"]
_WHOLE, _MOVING = ".whole-model", ".moving-model"


def install_model(scratch: Path, folder: Path) -> None:
    """Replace the model in `folder` by the one in `scratch`. If this is cut short, `finish_install` ends it."""
    settle(scratch)
    patiently(scratch.rename, folder / _WHOLE)
    finish_install(folder)


def finish_install(folder: Path) -> None:
    whole, moving = folder / _WHOLE, folder / _MOVING
    if whole.exists():
        edited = _remove_model(folder)
        for path in _in_the_way(folder, [path.relative_to(whole).as_posix() for path in files_in(whole)], edited):
            patiently(set_aside, path)
        for path in files_in(whole):
            patiently(path.rename, path.with_name(_free_place(path, folder / path.relative_to(whole)).name))
        write_record(folder, edited | checksums(whole))
        patiently(whole.rename, moving)
    if moving.exists():
        move_files(moving, folder)


def _in_the_way(folder: Path, new: list[str], edited: Iterable[str]) -> list[Path]:
    """The user's files that would spoil the `new` model. A card or a licence does not, nor an edit to the run's own."""
    weights = [*WEIGHTS, "adapter/adapter_*"] if "adapter/adapter_config.json" in new else WEIGHTS
    harmless = ["README.md", *filter(LICENCE_FILE.fullmatch, new), *edited]
    others = set(matching(folder, [*PATTERNS, *OVERRIDING, *new])) - {folder / name for name in harmless}
    return sorted({*matching(folder, weights), *others})


def add_file(folder: Path, name: str, content: bytes) -> None:
    """Add a file, such as its card, to the model that was just installed."""
    scratch = folder / (SCRATCH_PREFIX + name)
    scratch.write_bytes(content)
    target = _free_place(scratch, folder / name)
    write_record(folder, _recorded(folder) | {target.name: file_checksum(scratch)})
    patiently(scratch.replace, target)


def own_files(folder: Path) -> dict[str, Path]:
    """The model that a run wrote in `folder`, with the user's edits: each file, by its name in the model."""
    names = sorted(_recorded(folder), key=len, reverse=True)  # an edited file wins over the run's own beside it
    return {re.sub(r"(\.new)+$", "", name): folder / name for name in names}


def _remove_model(folder: Path) -> dict[str, str]:
    """Remove the files that are as a run wrote them, and return the record of those that the user has edited."""
    for name in sorted(_unchanged(folder), key=lambda name: name != "config.json"):  # so that half a model never loads
        patiently((folder / name).unlink)
    return {name: checksum for name, checksum in _recorded(folder).items() if (folder / name).exists()}


def remove_model_folder(folder: Path) -> None:
    """Remove a run's model, and then its folder unless the user has files in it."""
    if is_part_of_run(folder) and (folder / RECORD).exists():
        _remove_model(folder)
        (folder / RECORD).unlink()
        with contextlib.suppress(OSError):
            folder.rmdir()


def is_part_of_run(subfolder: Path) -> bool:
    """False if it is the --output_dir of another run."""
    return subfolder.is_dir() and not (subfolder / RUN_CONFIG).exists()


def claim_model(folder: Path, keeps_edits: bool) -> None:
    """Start or renew the record. A new run drops the user's edits from it, since they were meant for the old model."""
    write_record(folder, _recorded(folder) if keeps_edits else _unchanged(folder))


def _free_place(new: Path, wanted: Path) -> Path:
    """`wanted`, or a name beside it if the user has a different file there."""
    place = wanted
    while place.exists() and not filecmp.cmp(new, place, shallow=False):
        place = place.with_name(f"{place.name}.new")
    if place != wanted:
        say(f"warning: no run wrote {wanted} as it is, so it stays. This run's is {place.name}")
    return place


def _recorded(folder: Path) -> dict[str, str]:
    recorded = read_record(folder / RECORD)
    return {name: checksum for name, checksum in recorded.items() if not Path(name).anchor and ".." not in name}


def _unchanged(folder: Path) -> dict[str, str]:
    present = {name: checksum for name, checksum in _recorded(folder).items() if (folder / name).is_file()}
    return {name: checksum for name, checksum in present.items() if file_checksum(folder / name) == checksum}


def write_record(folder: Path, record: dict[str, str]) -> None:
    write_atomically(folder / RECORD, json.dumps(record, indent=2) + "\n")
