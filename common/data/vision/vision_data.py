"""The data of the vision-language script: from the flags to checked, cached rows. Images are decoded batch by batch."""

import functools
import hashlib
import marshal
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from common.args.flags import VisionArguments
from common.args.parsing import refuse_unused
from common.data.cache import Records, cached_records
from common.data.demo import demo_image_rows
from common.data.read.data_sets import open_data
from common.data.read.formats import Caption, Example
from common.data.read.rows import BadRow
from common.data.read.selection import Selection, first_rows, split_rows
from common.data.splits import Splits, checked_splits, count_shared_rows
from common.data.text.tokens import character_limit, tokenizer_signature

from .image_chat import ChatTask, PaliGemmaTask
from .image_check import check_ahead
from .images import CheckedImage, DecodedRow, Record, content_digest, decode_image


def load_vision_data(args: VisionArguments, processor: Any) -> Splits:
    """Call on every rank. Gives the processor the template in use, if it is --chat_template or the default.

    A retrieval batch also has `image_id` and `caption_id`: 63-bit hashes, equal where the content is.
    """
    chat_task = PaliGemmaTask if type(processor).__name__ == "PaliGemmaProcessor" else ChatTask
    task = _RetrievalTask(args, processor) if args.task == "retrieval" else chat_task(args, processor)
    demo = functools.partial(demo_image_rows, args.task or "chat")
    train_sets, eval_sets = open_data(args, demo, images=True)
    pairs = list(map(split_rows, train_sets))
    train = [_VisionRows(kept.name, _prepare(args, task, kept)) for kept, _ in pairs]
    eval_sets = [*(one for _, one in pairs if one), *map(first_rows, eval_sets)]
    held_out = [_VisionRows(one.name, _prepare(args, task, one)) for one in eval_sets]
    if all(train) and not any(rows.records.info["files"] for rows in train + held_out):
        refuse_unused(args, ["image_folder"], "on data that names no image file")
    shared = sum(count_shared_rows(args, [*train], rows) for rows in held_out)
    return checked_splits(args, [*train], [*held_out], task, task.report, shared)


class _RetrievalTask:
    def __init__(self, args: VisionArguments, processor: Any) -> None:
        flags = ["chat_template", "train_on_prompt", "eval_generate", "prompt_column", "response_column"]
        refuse_unused(args, [*flags, "split_special_tokens"], "in retrieval")
        self.processor = processor
        self.report: list[str] = []
        self.facts: dict[str, str | None] = {}
        self._max_length = min(args.max_length or 0, processor.tokenizer.model_max_length)
        # SigLIP reads the last position, and was trained to attend to the padding before it.
        self._attends_to_padding = type(processor).__name__.startswith("Siglip")

    def records(self, example: Example, images: list[CheckedImage], selection: Selection, place: str) -> list[Record]:
        if not isinstance(example, Caption):
            raise BadRow("retrieval needs an image and a caption. Name the caption's column with --text_column")
        (image,), tokenizer = images, self.processor.tokenizer
        records = []
        for caption in map(str.strip, example.captions):
            text = caption[: character_limit(self._max_length)]
            ids = tokenizer(text, truncation=True, max_length=self._max_length)["input_ids"]  # keeps the EOS
            # This call comes last, because a tokenizer is saved with the truncation of its last call.
            selection.truncated += len(tokenizer(text, verbose=False)["input_ids"]) > len(ids)
            records.append(Record(image.digest, (ids, image.digest, content_digest(caption.encode())), [image.source]))
        return records

    def batch(self, rows: list[DecodedRow]) -> dict[str, Any]:
        ids, image_ids, caption_ids = map(list, zip(*(row.text for row in rows), strict=True))
        inputs = self.processor.tokenizer.pad(
            {"input_ids": ids},
            padding="max_length" if self._attends_to_padding else "longest",
            padding_side="right",
            return_attention_mask=True,
            return_tensors="pt",
        )
        if self._attends_to_padding:
            inputs["attention_mask"].fill_(1)
        pixels = self.processor.image_processor([row.images[0] for row in rows], return_tensors="pt")
        return {**inputs, **pixels, "image_id": torch.tensor(image_ids), "caption_id": torch.tensor(caption_ids)}

    def example(self, row: DecodedRow) -> str:
        return f"Example caption: {self.processor.tokenizer.decode(row.text[0])!r}"


@dataclass
class _VisionRows:
    name: str
    records: Records
    has_answers: bool = True

    def __len__(self) -> int:
        return len(self.records)

    def read(self, index: int) -> DecodedRow:
        _, text, sources = marshal.loads(self.records[index])
        if sources and isinstance(sources[0], int):
            _, _, sources = marshal.loads(self.records[index - sources[0]])
        return DecodedRow(text, [decode_image(source) for source in sources])

    def hashes(self) -> Iterator[int]:
        return (marshal.loads(record)[0] for record in self.records)

    def fingerprint(self) -> str:
        return self.records.info["fingerprint"]


def _prepare(args: VisionArguments, task: ChatTask | _RetrievalTask, selection: Selection) -> Records:
    def build(append: Callable[[bytes], None]) -> dict[str, Any]:
        content = hashlib.sha256()
        for place, example, checks in check_ahead(selection.examples()):
            try:
                images = [check.result() for check in checks]
                records = task.records(example, images, selection, place)
            except BadRow as problem:
                selection.reject(place, problem)
                continue
            for back, record in enumerate(records):
                # The captions of one embedded image store it once.
                repeats = back and record.images and record.images == records[0].images
                append(marshal.dumps((record.identity, record.text, [back] if repeats else record.images)))
                content.update(repr(record[:2]).encode())
        return selection.summary() | {"files": len(files), "fingerprint": content.hexdigest(), "template": task.facts}

    files, processor = _image_files(args, selection), task.processor
    settings = [processor.to_json_string(), processor.image_processor.to_json_string(), transformers.__version__]
    tokens = [tokenizer_signature(processor.tokenizer), processor.tokenizer.model_max_length, args.max_length]
    flags = [args.task, getattr(processor, "chat_template", None), task.facts]
    key = ["vision", selection.key, _file_states(files), settings, tokens, flags]
    return cached_records(args.cache_dir, key, build)


def _image_files(args: VisionArguments, selection: Selection) -> Records:
    """The files that the rows name. Kept apart, so that each start can see quickly whether one has changed."""

    def build(append: Callable[[bytes], None]) -> dict[str, Any]:
        for _, example in replace(selection).examples():  # a copy, or bad rows would count twice
            for source in example.images:
                if isinstance(source, Path):
                    append(os.fsencode(source.absolute()))
        return {}

    return cached_records(args.cache_dir, ["image files", selection.key], build)


def _file_states(files: Records) -> str:
    states = hashlib.sha256()
    for path in files:
        try:
            status = os.stat(path)
            states.update(f"{status.st_size} {status.st_mtime_ns},".encode())
        except OSError:
            states.update(b"missing,")
    return states.hexdigest()
