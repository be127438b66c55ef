"""The data of the vision-language script: from the flags to checked, cached rows. Images are decoded batch by batch."""

import copy
import functools
import hashlib
import marshal
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

from common.args.flags import EVALUATION_FLAGS, VisionArguments
from common.args.parsing import refuse_unused
from common.data.cache import Records, cached_records
from common.data.read.formats import Caption, Example, ImageSource, PlainText
from common.data.read.rows import BadRow
from common.data.read.selection import Selection, open_data, split_rows
from common.data.splits import Splits
from common.data.text.chat import Rendered
from common.data.text.text_data import nothing_left
from common.data.text.tokens import tokenizer_signature

from .demo_images import demo_image_rows
from .images import decode_image
from .vision_tasks import ChatTask, CheckedImage, RetrievalTask, Tally, content_digest


def load_vision_data(args: VisionArguments, processor: Any) -> Splits:
    """Call on every rank. Gives the processor the template in use, if it is --chat_template or the default.

    A retrieval batch also has `image_id` and `caption_id`: 63-bit hashes, equal where the content is.
    """
    task: ChatTask | RetrievalTask = (
        RetrievalTask(args, processor) if args.task == "retrieval" else ChatTask(args, processor)
    )
    demo = functools.partial(demo_image_rows, args.task or "chat")
    train, held_out = split_rows(args, *open_data(args, demo, images=True))
    train_rows = _VisionRows(task, _prepare(args, task, train))
    eval_rows = _VisionRows(task, _prepare(args, task, held_out)) if held_out else None
    infos = [rows.records.info for rows in (train_rows, eval_rows) if rows is not None]
    if not train_rows:
        raise nothing_left(train, infos[0])
    if not eval_rows:
        if held_out and (args.eval_dataset or args.eval_dataset_split or args.eval_dataset_size):
            raise nothing_left(held_out, infos[1])
        refuse_unused(args, EVALUATION_FLAGS, "with too few rows to hold any out (--eval_dataset_size sets how many)")
    if not any(info["files"] for info in infos):
        refuse_unused(args, ["image_folder"], "on data that names no image file")

    report = task.report + [line for info in infos for line in info["report"]]
    report.append(f"Data: {len(train_rows):,} rows to train on, {len(eval_rows or ()):,} to evaluate on")
    if eval_rows and (shared := _shared_rows(args, train_rows.records, eval_rows.records)):
        what = "show an image that is also" if args.task == "retrieval" else "also occur"
        report.append(f"Warning: {shared:,} evaluation row(s) {what} in training, so the scores will be too good.")
    report.append(task.example(*train_rows.read([0])))
    dropped = infos[0]["skipped"] + infos[0]["dropped"]
    return Splits(train_rows, eval_rows or None, dropped, infos[0]["fingerprint"], list(dict.fromkeys(report)))


@dataclass
class _VisionRows:
    task: "ChatTask | RetrievalTask"
    records: Records

    def __len__(self) -> int:
        return len(self.records)

    def batch(self, indices: list[int]) -> dict[str, Any]:
        return self.task.batch(*self.read(indices))

    def prompts(self, indices: list[int]) -> tuple[dict[str, Any], list[str]]:
        assert isinstance(self.task, ChatTask)
        texts, images = self.read(indices)
        return self.task.encoder.prompts([Rendered(*text) for text in texts], images)

    def read(self, indices: list[int]) -> tuple[list[Any], list[list[Image.Image]]]:
        texts, images = [], []
        for index in indices:
            _, text, sources = marshal.loads(self.records[index])
            if sources and isinstance(sources[0], int):
                _, _, sources = marshal.loads(self.records[index - sources[0]])
            texts.append(text)
            images.append([decode_image(source) for source in sources])
        return texts, images


def _prepare(args: VisionArguments, task: ChatTask | RetrievalTask, selection: Selection) -> Records:
    def build(append: Callable[[bytes], None]) -> dict[str, Any]:
        counts, content = Tally(), hashlib.sha256()
        check = functools.lru_cache(2**14)(_check)  # rows often share a file
        for counts.place, example in selection.examples():
            try:
                images = [check(one) if isinstance(one, Path) else _check(one) for one in _sources(example)]
                records = task.records(example, images, counts)
            except BadRow as problem:
                selection.reject(counts.place, problem)
                continue
            for back, record in enumerate(records):
                # The captions of one embedded image store it once.
                repeats = back and record.images and record.images == records[0].images
                append(marshal.dumps((record.identity, record.text, [back] if repeats else record.images)))
                content.update(repr(record[:2]).encode())
        report = selection.report() + list(counts.notes) + counts.report(selection.label, args.max_length)
        totals = {"dropped": counts.dropped, "skipped": selection.skipped, "files": len(files)}
        return totals | {"report": report, "fingerprint": content.hexdigest()}

    files, processor = _image_files(args, selection), task.processor
    settings = [processor.to_json_string(), processor.image_processor.to_json_string(), transformers.__version__]
    tokens = [tokenizer_signature(processor.tokenizer), processor.tokenizer.model_max_length, args.max_length]
    flags = [args.task, getattr(processor, "chat_template", None), args.train_on_prompt]
    key = ["vision", selection.key, _file_states(files), settings, tokens, flags]
    return cached_records(args.cache_dir, key, build)


def _sources(example: Example) -> list[ImageSource]:
    return [] if isinstance(example, PlainText) else [example.image] if isinstance(example, Caption) else example.images


def _check(image: ImageSource) -> CheckedImage:
    source = str(image.absolute()) if isinstance(image, Path) else image
    size = decode_image(source).size
    return CheckedImage(source, size, content_digest(image.read_bytes() if isinstance(image, Path) else image))


def _image_files(args: VisionArguments, selection: Selection) -> Records:
    """The files that the rows name. Kept apart, so that each start can see quickly whether one has changed."""

    def build(append: Callable[[bytes], None]) -> dict[str, Any]:
        for _, example in copy.copy(selection).examples():  # a copy, or bad rows would count twice
            for source in _sources(example):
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


def _shared_rows(args: VisionArguments, train: Records, held_out: Records) -> int:
    def count(_: Any) -> dict[str, int]:
        wanted = [marshal.loads(record)[0] for record in held_out]
        found = set(wanted).intersection(marshal.loads(record)[0] for record in train)
        return {"shared": sum(one in found for one in wanted)}

    key = ["shared", train.info["fingerprint"], held_out.info["fingerprint"]]
    return cached_records(args.cache_dir, key, count).info["shared"]
