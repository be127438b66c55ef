"""Finds what `--dataset` names: files, a folder, a glob, a saved or Hub data set, or the demo."""

import copy
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from common.base.errors import UsageError

from .cells import is_blank
from .columns import is_message
from .folders import EVAL_SPLITS, folder_files, glob_files
from .formats import MessageStream
from .messages import role_of
from .readers import is_data_file, read_arrow, read_file
from .request import Request
from .rows import MAX_MESSAGES, MAX_ROW_CHARACTERS, SHARED, Row, column_name, wrapped_rows

Demo = Callable[[], list[dict[str, Any]]]

_HASHED_BYTES = 2**26
_MAX_META_BYTES = 2**22  # a larger file is not parsed only to find that it is no meta file
_CONVERSATION_ID = re.compile(r"(conv|dialog|chat|thread|session)\w*id")
_BUILDERS = {"json", "csv", "text", "parquet", "arrow", "imagefolder"}  # `datasets` would read the working folder


@dataclass
class Source:
    """Rows that can be read any number of times."""

    request: Request
    name: str  # for messages
    signature: Any  # JSON that changes when the rows do
    read: Callable[[], Iterator[Row]]
    uses: set[str]  # which of "split", "config" and "encoding" apply to this kind of data
    files: tuple[Path, ...] = ()  # the local ones that it reads


def open_source(request: Request, demo: Demo) -> Source:
    name, path = request.name, Path(os.path.expanduser(request.name))
    if name == "demo":
        values = demo()
        rows = [Row(value, f"demo, row {number}") for number, value in enumerate(values, 1)]
        # A fork's `edit_row` may change a row in place.
        return Source(request, name, repr(values), lambda: map(copy.deepcopy, rows), uses=set())
    if os.path.isfile(path / "dataset_dict.json") or os.path.isfile(path / "state.json"):
        return _saved(request, path)
    if os.path.isdir(path):
        return _files(request, folder_files(path, request), uses={"encoding", "split"})
    if os.path.exists(path) and not path.is_file():
        raise UsageError(f"--{request.flag} {name} is a pipe or a device, which cannot be read twice. Save it first.")
    if matches := [path] if os.path.isfile(path) else glob_files(str(path), request):
        return _files(request, matches, uses={"encoding"})
    if not is_on_the_hub(name):
        raise UsageError(f"--{request.flag} {name}: no such file or folder (from {Path.cwd()}). Check the path.")
    return _hub(request)


def is_on_the_hub(name: str) -> bool:
    """Whether that is the only place where a data set of this name can be."""
    is_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and name not in ("demo", *_BUILDERS)
    return bool(is_id) and not (is_data_file(Path(name)) or os.path.exists(name))


def _files(request: Request, paths: list[Path], uses: set[str]) -> Source:
    entries = [(path, request.image_folder or path.parent, 1.0) for path in paths]
    if len(paths) == 1 and paths[0].stat().st_size < _MAX_META_BYTES:
        entries = _meta_entries(request, paths[0]) or entries
    if len(entries) > 1:
        shown = ", ".join(path.name for path, _, _ in entries[:5])
        request.note(f"{request.name}: {len(entries)} files ({shown}{', …' if len(entries) > 5 else ''})")

    def read() -> Iterator[Row]:
        for path, folder, repeat in entries:
            share = None
            if repeat < 1:
                share = int(repeat * sum(1 for _ in _tidy(read_file(path, request), request, folder)))
            yield from itertools.islice(_tidy(read_file(path, request), request, folder, max(1, int(repeat))), share)

    signature = [[_file_signature(path), str(folder.absolute()), repeat] for path, folder, repeat in entries]
    files = (*paths, *(path for path, _, _ in entries))
    return Source(request, request.name, [signature, request.encoding], read, uses, files)


def _meta_entries(request: Request, path: Path) -> list[tuple[Path, Path, float]]:
    """(annotation file, image folder, repeats) for each data set of an InternVL meta file."""
    first = next(read_file(path, request), None)
    meta = first.value if first and isinstance(first.value, dict) else {}
    if not any(isinstance(entry, dict) and {"root", "annotation"} <= entry.keys() for entry in meta.values()):
        return []
    entries, image_folder = [], request.image_folder
    for name, entry in meta.items():
        if not isinstance(entry, dict) or not isinstance(entry.get("annotation"), str):
            raise UsageError(f"{path}: {name!r} has no `annotation`. Give the path of its file.")
        repeat = entry.get("repeat_time", 1)
        if not isinstance(repeat, int | float) or not (0 <= repeat <= 1 or repeat in range(10_001)):
            raise UsageError(f"{path}: `repeat_time` of {name!r} must be a share, or a whole number up to 10,000.")
        annotation, root = _beside(path, entry["annotation"]), str(entry.get("root") or "")
        if not annotation.is_file():
            raise UsageError(f"{path}: the annotation of {name!r}, {annotation}, does not exist. Check the path.")
        entries.append((annotation, image_folder / root if image_folder else _beside(path, root), repeat))
    return entries


def _saved(request: Request, path: Path) -> Source:
    import datasets

    try:
        data = datasets.load_from_disk(str(path))
    except Exception as error:  # the library has no common base for these
        raise UsageError(f"--{request.flag} {path} cannot be loaded as a saved data set: {error}") from error
    source = _table(request, data, path, uses={"split"} if isinstance(data, dict) else set())
    source.files = tuple(sorted(path.rglob("*.arrow")))
    source.signature += map(_file_signature, source.files)
    return source


def _hub(request: Request) -> Source:
    import datasets

    flag, name, split = request.flag, request.name, request.split
    try:
        data = datasets.load_dataset(name, request.config, split=split, cache_dir=request.cache_dir)
    except Exception as error:  # the library has no common base for these
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise UsageError(
            f"--{flag} {name} is no file or folder, and did not load from the Hub: {reason}. "
            f"Check the name, --dataset_config and --{flag}_split; for a private data set, run `hf auth login`."
        ) from error
    return _table(request, {split: data} if split else data, Path(), uses={"split", "config"})


def _table(request: Request, data: Any, folder: Path, uses: set[str]) -> Source:
    """`data` is a table of `datasets`, or has one for each split."""
    name, folder = request.name, request.image_folder or folder
    if isinstance(data, dict):
        usual = list(data) if len(data) == 1 else ["train"] if request.flag == "dataset" else EVAL_SPLITS
        split = request.split or next((one for one in usual if one in data), None)
        if split not in data:
            raise UsageError(f"{name} has the splits {', '.join(data)}. Choose one with --{request.flag}_split.")
        name, data = f"{name} ({split})", data[split]
    signature, table = [name, data._fingerprint, str(folder.absolute())], data.with_format("arrow")
    return Source(request, name, signature, lambda: _tidy(read_arrow(table.iter(64), name), request, folder), uses)


def _beside(meta: Path, name: str) -> Path:
    """InternVL starts a meta file's paths from the working folder; a copied data set has them beside the file."""
    return meta.parent / name if os.path.exists(meta.parent / name) or not os.path.exists(name) else Path(name)


def _file_signature(path: Path) -> list[Any]:
    """The content of a small file. For a large one, its start and the times, so that a start stays quick."""
    digest, status = xxhash.xxh3_128(), path.stat()
    try:
        with path.open("rb") as file:
            for block in itertools.islice(iter(lambda: file.read(2**20), b""), _HASHED_BYTES // 2**20):
                digest.update(block)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    times = [status.st_mtime_ns, status.st_ctime_ns] if status.st_size > _HASHED_BYTES else []
    return [str(path), status.st_size, digest.hexdigest(), *times]


def _tidy(rows: Iterable[Row], request: Request, image_folder: Path, repeat: int = 1) -> Iterator[Row]:
    """Unpack nested rows, leave out empty ones, and gather rows that are single messages into conversations."""
    filled = (row for outer in rows for row in _unnested(outer, request) if not _is_empty(row.value))
    for key, group in itertools.groupby(filled, key=_conversation_key):
        for row in group if key is None else _streams(group):
            row.image_folder, row.repeat = image_folder, repeat
            yield row


def _unnested(row: Row, request: Request) -> list[Row]:
    """The rows that a row lists, as Self-Instruct's tasks do, if it has no answer or text of its own."""
    listed = isinstance(row.value, dict) and wrapped_rows(row.value)
    if listed and set(map(column_name, row.value)).intersection(request.known) <= {*SHARED, "source"}:
        return [replace(row, value=inner) for inner in listed]
    return [row]


def _is_empty(value: Any) -> bool:
    return all(map(is_blank, value.values())) if isinstance(value, dict) else value is None or value == []


def _conversation_key(row: Row) -> list[Any] | None:
    """None for a row that is not a single message. Else its conversation's id, if a column gives one."""
    if not is_message(row.value):
        return None
    return [value for key, value in row.value.items() if _CONVERSATION_ID.fullmatch(column_name(key))]


def _streams(rows: Iterable[Row]) -> Iterator[Row]:
    """A system message starts a conversation. A long one is cut before a user's turn, to bound memory."""
    stream: Row | None = None
    size = 0
    for row in rows:
        role = role_of(row.value)
        if stream is None:
            stream = Row(MessageStream(), row.place)
        elif (role == "system" and role_of(stream.value[-1]) != "system") or (
            len(stream.value) > (MAX_MESSAGES // 2 if role == "user" else MAX_MESSAGES)
            or size > (MAX_ROW_CHARACTERS // 16 if role == "user" else MAX_ROW_CHARACTERS)
        ):
            yield stream
            system = [first for first in stream.value[:1] if role_of(first) == "system" and role != "system"]
            stream, size = Row(MessageStream(system), row.place), 0
        stream.value.append(row.value)
        size += len(str(row.value))
    if stream:
        yield stream
