"""Decodes every image once before training, on all cores."""

import collections
import functools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from common.data.read.formats import Example
from common.data.read.image_cells import ImageSource

from .images import content_digest, decode_image

_MOST_THREADS = 32  # each may hold a decoded image


class CheckedImage(NamedTuple):
    source: str | bytes
    size: tuple[int, int]
    digest: int
    decoding_bytes: int


_Row = tuple[str, Example, list[Future[CheckedImage]]]


def check_ahead(examples: Iterable[tuple[str, Example]], side: int | None = None) -> Iterator[_Row]:
    """Each place and example in order, with its images' checks, which began some rows earlier.

    A check's result raises `BadRow`. Threads suffice, since Pillow and hashlib work without Python's lock.
    """
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    ahead: collections.deque[_Row] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:

        def start(image: ImageSource) -> Future[CheckedImage]:
            return pool.submit(_check, image, side)

        start_once = functools.lru_cache(2**14)(start)  # rows often share a file
        for place, example in examples:
            checks = [start_once(image) if isinstance(image, Path) else start(image) for image in example.images]
            ahead.append((place, example, checks))
            if len(ahead) > 8 * threads:
                yield ahead.popleft()
        yield from ahead


def _check(image: ImageSource, side: int | None) -> CheckedImage:
    source = str(image.absolute()) if isinstance(image, Path) else image
    decoded, needed = decode_image(source, side)
    digest = content_digest(image.read_bytes() if isinstance(image, Path) else image)
    return CheckedImage(source, decoded.size, digest, needed)
