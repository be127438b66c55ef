"""What chat and retrieval share: images are checked once, stored by path or content, and decoded batch by batch."""

import hashlib
import marshal
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from PIL import Image

from common.args.flags import VisionArguments
from common.data.cache import Records, cached_records
from common.data.lengths import LengthLimit
from common.data.mix import Encoder, Record
from common.data.read.formats import Example
from common.data.read.rows import BadRow
from common.data.read.selection import Selection
from common.data.text.tokens import tokenizer_signature

from .image_check import CheckedImage, check_ahead
from .images import decode_image

_SMALLEST_SIDE, _LARGEST_SIDE = 1024, 4096
_TILING = ("image_grid_pinpoints", "crop_to_patches", "max_patches", "max_image_tiles", "do_pan_and_scan")
DecodedRow = tuple[Any, list[Image.Image]]  # a row's `text`, and its images


class ImageRow(NamedTuple):
    hash: int
    text: Any  # in the task's own form
    images: list[CheckedImage]
    tokens: int  # at most


class ImageEncoder(Encoder):
    def __init__(self, args: VisionArguments, processor: Any, limit: LengthLimit) -> None:
        super().__init__(limit)
        self.processor, self.tokenizer, self.names_files = processor, processor.tokenizer, False
        self._cache_dir, self._splits_tokens = args.cache_dir, args.split_special_tokens
        self._side = _decoded_side(processor.image_processor, args.image_size)

    @abstractmethod
    def rows(self, example: Example, images: list[CheckedImage], selection: Selection, place: str) -> list[ImageRow]:
        """Raises `BadRow`."""

    def key(self, selection: Selection) -> Any:
        processor, states = self.processor, hashlib.sha256()
        for path in self._image_files(selection):
            status = os.stat(path) if os.path.exists(path) else None
            states.update(repr(status and (status.st_size, status.st_mtime_ns)).encode())
            self.names_files = True
        settings = [processor.to_json_string(), processor.image_processor.to_json_string(), transformers.__version__]
        text = [tokenizer_signature(self.tokenizer), getattr(processor, "chat_template", None), self._splits_tokens]
        return [type(self).__name__, states.hexdigest(), settings, text, self.template_date, self._side]

    def records(self, selection: Selection, info: dict[str, Any]) -> Iterator[Record]:
        content, image_bytes = hashlib.sha256(), 0
        for place, example, checks in check_ahead(selection.examples(), self._side):
            try:
                images = [check.result() for check in checks]
                rows = self.rows(example, images, selection, place)
            except BadRow as problem:
                selection.reject(place, problem)
                continue
            image_bytes = max([image_bytes, *(image.decoding_bytes for image in images)])
            for back, row in enumerate(rows):
                # The captions of one embedded image store it once, and say how many records back it is.
                sources = back if back and row.images == rows[0].images else [image.source for image in row.images]
                content.update(repr((row.hash, row.text)).encode())
                yield marshal.dumps((row.text, sources)), row.hash, row.tokens
        info.update(fingerprint=content.hexdigest(), image_bytes=image_bytes)

    def read(self, records: Records, position: int) -> DecodedRow:
        text, sources = self.stored(records, position)
        return text, [decode_image(source, self._side)[0] for source in sources]

    def stored(self, records: Records, position: int) -> tuple[Any, list[str | bytes]]:
        text, sources = marshal.loads(records[position])
        if isinstance(sources, int):
            _, sources = marshal.loads(records[position - sources])
        return text, sources

    def _image_files(self, selection: Selection) -> Records:
        """The files that the rows name. Kept apart, so that each start can see quickly whether one has changed."""

        def build(append: Callable[..., None]) -> dict[str, Any]:
            for _, example in replace(selection).examples():  # a copy, or bad rows would count twice
                for source in example.images:
                    if isinstance(source, Path):
                        append(os.fsencode(source.absolute()))
            return {}

        return cached_records(self._cache_dir, ["image files", selection.key], build)


def _decoded_side(images: Any, image_size: int | None) -> int:
    """The short side to which a huge image may be reduced: well above what the image processor makes of it."""
    makes_tiles = any(getattr(images, name, None) for name in _TILING)
    sides = [side for side in dict(getattr(images, "size", None) or {}).values() if side]
    side = image_size or (max(sides) if sides and not makes_tiles else _LARGEST_SIDE)
    return max(min(2 * side, _LARGEST_SIDE), _SMALLEST_SIDE, image_size or 0)
