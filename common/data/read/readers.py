"""Turns one file, or a `datasets` table, into rows."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from common.base.errors import UsageError

from .encoding import find_encoding
from .json_rows import json_rows, parse_json
from .request import Request
from .rows import MAX_ROW_CHARACTERS, BadRow, Row
from .table_rows import TableLayout, find_layout, table_rows

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
_TEXT_SUFFIXES = {".txt", ".text", ".md"}
_EXAMINED_BYTES = 2**25  # for the encoding: the first accent may come late
_MAX_PARQUET_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # known from the metadata, before anything is unpacked
_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_UNDECODED = re.compile("[\udc80-\udcff]")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or plain text",
    b"%PDF-": "a PDF. Extract its text",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it",
    b"\xfd7zXZ": "compressed with xz. Unpack it",
    b"BZh91AY": "compressed with bzip2. Unpack it",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def is_data_file(path: Path) -> bool:
    """Whether a file in a folder is, by its extension, one to read."""
    return _suffix(path) in {*_JSON_SUFFIXES, *_TABLE_SUFFIXES, *_TEXT_SUFFIXES, ".parquet", ".arrow"}


def read_file(path: Path, request: Request) -> Iterator[Row]:
    try:
        with path.open("rb") as stored:
            packed = stored.peek(2)[:2] == b"\x1f\x8b"
            file: IO[bytes] = gzip.GzipFile(fileobj=stored) if packed else stored  # type: ignore[assignment]
            start = file.read(32)
            file.seek(0)
            for signature, what in _OTHER_FORMATS.items():
                if start.startswith(signature):
                    raise UsageError(f"{path} is {what}.")
            if start.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")):
                yield from _arrow_file_rows(file, path, start)
            else:
                encoding = find_encoding(file.read(_EXAMINED_BYTES), path, request)
                file.seek(0)
                # A stray byte spoils only its own row, which `formats` then names.
                errors = "strict" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
                with io.TextIOWrapper(file, encoding, errors) as text:
                    yield from _text_file_rows(text, path, request)
    except UnicodeError as error:
        raise UsageError(f"{path} is not valid {encoding}: {error}. Pass --encoding, or save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {error}. Check that it is complete and readable.") from None


def read_arrow(batches: Iterable[Any], name: str) -> Iterator[Row]:
    """The rows of Arrow tables or record batches. Images stay as they are stored: {"bytes": …, "path": …}."""
    number = 0
    for batch in batches:
        columns = [(field.name, _cell_reader(field.type)) for field in batch.schema]
        for cells in batch.to_pylist():
            number += 1
            value = {key: None if cells[key] is None else read(cells[key]) for key, read in columns}
            yield Row(value, f"{name}, row {number}")


def _cell_reader(kind: Any) -> Callable[[Any], Any]:
    """Undoes what Arrow did to fit cells of this type into one column."""
    import pyarrow

    if getattr(kind, "extension_name", None) == "arrow.json":  # how `datasets` stores cells of mixed type
        return _json_or_text
    if pyarrow.types.is_struct(kind):  # each object has the keys of all the others, which a template would print
        fields = [(field.name, _cell_reader(field.type)) for field in kind]
        return lambda cell: {key: read(cell[key]) for key, read in fields if cell[key] is not None}
    if pyarrow.types.is_map(kind):
        return dict
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        read_item = _cell_reader(kind.value_type)
        return lambda cell: [None if item is None else read_item(item) for item in cell]
    return lambda cell: cell


def _json_or_text(cell: str) -> Any:
    try:
        return parse_json(cell)
    except BadRow:
        return cell


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _arrow_file_rows(file: IO[bytes], path: Path, start: bytes) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        if start.startswith(b"PAR1"):
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20)
            for group in map(table.metadata.row_group, range(table.num_row_groups)):
                if group.total_byte_size > max(1, group.num_rows) * _MAX_PARQUET_ROW_BYTES:
                    raise UsageError(f"{path} has rows over the limit of {_MAX_PARQUET_ROW_BYTES:,} bytes. Split them.")
            batches = table.iter_batches(64, use_threads=False)
        elif start.startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        yield from read_arrow(batches, str(path))
    except (pyarrow.ArrowException, OverflowError) as error:
        raise UsageError(f"{path} cannot be read as Parquet or Arrow: {error} Check that it is complete.") from None


def _text_file_rows(file: io.TextIOWrapper, path: Path, request: Request) -> Iterable[Row]:
    head, suffix = file.read(2**16), _suffix(path)
    file.seek(0)
    if not head.strip() and len(head) < 2**16:
        return []
    if head.count("\0") > 4 + len(head) // 100:
        raise UsageError(f"{path} is not text. Give JSON, JSON Lines, CSV, TSV, Parquet or plain text.")
    # Excel and Flickr save tables as .txt, so that extension names no format.
    by_content = suffix not in (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".md")
    if by_content and _holds_json(head):
        return json_rows(file, str(path))
    if suffix in _TABLE_SUFFIXES and _JSON_START.match(head):
        raise UsageError(f"{path} holds JSON, not a table. Name it .jsonl or .json.")
    if suffix in _TABLE_SUFFIXES or (by_content and suffix != ".md" and _is_header(find_layout(head, request.known))):
        return table_rows(file, str(path), find_layout(head, request.known), request)
    if suffix in _JSON_SUFFIXES:
        return json_rows(file, str(path))
    if suffix in _TEXT_SUFFIXES or not suffix:
        return _plain_text_rows(file, path)
    raise UsageError(f"{path} has an unknown extension. For plain text, name it .txt; for a table, .csv.")


def _holds_json(head: str) -> bool:
    # Rows may stand below a title or a broken first line. That line is then named, and they do not pass for prose.
    below = [line.strip() for line in head.split("\n") if line.strip()][1:3]
    is_row = [bool(_JSON_START.match(line)) and line.endswith(("}", "},")) for line in below]
    return bool(_JSON_START.match(head)) or is_row == [True, True]


def _is_header(layout: TableLayout) -> bool:
    # Prose, too, may open with the word "Text", or list "question, answer" further down.
    if layout.known_columns > 1:
        return layout.header_line <= 10 and all(len(cell.split()) < 4 for cell in layout.header)
    only_names = len(layout.header) > 1 and all(re.fullmatch(r"\w*", cell) for cell in layout.header)
    return layout.known_columns == 1 and layout.header_line == 1 and only_names and not layout.padded


def _plain_text_rows(file: io.TextIOWrapper, path: Path) -> Iterator[Row]:
    """The file is one document, in pieces. A line with a stray byte is a bad row of its own."""
    line, started = 1, False
    while piece := file.read(2**16) + file.readline(2**16):
        for part in io.StringIO(piece) if _UNDECODED.search(piece) else [piece]:
            problem = BadRow(f"a byte is not valid {file.encoding}. Pass --encoding, or save the file as UTF-8")
            value = problem if _UNDECODED.search(part) else part
            yield Row(value, f"{path}, line {line}", continues=started)
            line, started = line + part.count("\n"), started or value is not problem
