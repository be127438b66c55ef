"""Reads a cell as images: paths, embedded files or base64."""

import base64
import re
from pathlib import Path
from typing import Any

from .cells import as_structure, excerpt, is_blank
from .rows import BadRow

ImageSource = Path | bytes  # a file, not yet known to exist, or the content of one

IMAGE_SUFFIX = r"\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|heic|p[bgp]m|jp2)"
_FILE = re.compile(rf"[^\n]{{1,500}}{IMAGE_SUFFIX}(\?\S*)?\s*", re.IGNORECASE)
# How PNG, JPEG, GIF, WebP, BMP and TIFF files start, as they are and in base64.
_CONTENT = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*")
_BASE64 = re.compile(r"\s*(iVBORw0KGg|/9j/|R0lGOD|UklGR|Qk[0-3]|SUkqA|TU0AK)[A-Za-z0-9+/\r\n]{40,}=*\s*")


def list_of_images(value: Any) -> list[Any]:
    if isinstance(value, str) and re.match(r'\s*\[\s*["\]]', value):
        value = as_structure(value, "the list of images")
    return [image for image in (value if isinstance(value, list) else [value]) if not is_blank(image)]


def read_image(value: Any, folder: Path) -> ImageSource:
    value = _source(value)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or "\0" in value:
        raise BadRow(f"an image is {excerpt(value)}. Give the path of a file")
    value = value.strip()
    if value.startswith("data:") or _BASE64.fullmatch(value):
        try:
            return base64.b64decode(value.rpartition(",")[2] + "==")
        except ValueError:
            raise BadRow("an image is not valid base64. Correct it") from None
    if re.match("https?://", value, re.IGNORECASE):
        raise BadRow(f"the image {excerpt(value)} is a web address. Download it and give its path")
    if len(value) > 1000:
        raise BadRow(f"the image {excerpt(value)} is too long for a path. Start base64 with `data:image/png;base64,`")
    path = folder / value.removeprefix("file://")
    return folder / value.replace("\\", "/") if "\\" in value and not path.exists() else path


def image_like(cell: Any) -> list[Any]:
    """What a cell of unknown meaning holds of images, or of names of image files."""

    def is_image(value: Any) -> bool:
        if not isinstance(value, str):
            return isinstance(value, bytes) and value.startswith(_CONTENT) and value[8:12] != b"WAVE"
        return value.startswith("data:image/") or bool(_FILE.fullmatch(value) or _BASE64.fullmatch(value))

    try:
        return [item for item in list_of_images(cell) if is_image(_source(item))]
    except BadRow:
        return []


def _source(value: Any) -> Any:
    """An object gives its image under a usual key, or else as the only file name that it holds."""
    if not isinstance(value, dict):
        return value
    files = [one for one in value.values() if isinstance(one, str) and _FILE.fullmatch(one)]
    return value.get("bytes") or value.get("path") or value.get("url") or (files[0] if len(files) == 1 else None)
