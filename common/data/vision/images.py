"""Decodes an image to what a viewer shows."""

import contextlib
import hashlib
import io
import os
import threading
import warnings

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from common.data.read.rows import BadRow

_MAX_PIXELS = 120_000_000  # admits a 108-megapixel photo, which takes 0.4 GB decoded
_MAX_ASPECT = 1000  # processors scale the short side up, so a thinner strip would pass the pixel limit there
_LARGE_PIXELS = 2**24
_DECODING_LARGE = threading.Lock()  # so that memory does not grow with the number of cores

# Pillow warns about sizes below our limit, and about damaged metadata, which viewers ignore.
warnings.filterwarnings("ignore", module="PIL")


def content_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "big") >> 1


def decode_image(source: str | bytes, side: int | None = None) -> tuple[Image.Image, int]:
    """A file's path or content as upright 8-bit sRGB, on white, and about how many bytes decoding it took.

    An animation gives its first frame. An image whose short side is several times `side` is reduced by a whole
    factor, to no less than that. Raises `BadRow`.
    """
    label = f"The image {source}" if isinstance(source, str) else "The embedded image"
    if isinstance(source, str) and not os.path.isfile(source):
        raise BadRow(f"{label} does not exist. Paths start from the data file's folder, or from --image_folder.")
    try:
        with Image.open(source if isinstance(source, str) else io.BytesIO(source)) as image:
            if image.width * image.height > _MAX_PIXELS or max(image.size) > _MAX_ASPECT * min(image.size):
                raise Image.DecompressionBombError
            return _load(image, side)
    except Image.DecompressionBombError:
        limits = f"more than {_MAX_PIXELS:,} pixels, or a side over {_MAX_ASPECT:,} times the other"
        raise BadRow(f"{label} has {limits}. Resize it.") from None
    except UnidentifiedImageError:
        raise BadRow(f"{label} is in no format that Pillow reads. Save it as PNG or JPEG.") from None
    except MemoryError:
        raise
    except Exception as error:  # the decoders raise many kinds
        raise BadRow(f"{label} cannot be decoded ({error}). Replace it.") from error


def _load(image: Image.Image, side: int | None) -> tuple[Image.Image, int]:
    stored = image.width * image.height
    if side:
        image.draft(None, (side, side))  # a JPEG then decodes at a half, a quarter or an eighth of its size
    # Pillow keeps 4 bytes a pixel. Turning the image makes a copy, and other colours up to three more.
    is_plain = image.mode == "RGB" and not image.has_transparency_data and "icc_profile" not in image.info
    needed = image.width * image.height * (8 if is_plain else 20)
    needed += stored * 2 * len(image.getbands()) if image.info.get("progressive") else 0  # all its coefficients
    with _DECODING_LARGE if needed > 8 * _LARGE_PIXELS else contextlib.nullcontext():
        image.load()
        shown = _as_shown(image)
        factor = min(shown.size) // side if side else 1
        return shown.reduce(max(factor, 1)), needed  # a new image, which outlives the file


def _as_shown(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    with contextlib.suppress(Exception):  # damaged EXIF
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        image = _to_8_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colour_model = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    image = _to_srgb(image if image.mode == colour_model else image.convert(colour_model), profile)
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info = {}  # or a processor might apply the orientation again
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns most 16-bit images white."""
    values = np.array(image, dtype=np.float32)
    transparent = values == image.info["transparency"] if "transparency" in image.info else None
    np.nan_to_num(values, copy=False, nan=0, posinf=0, neginf=0)
    black, white = float(values.min()), float(values.max())
    # 32-bit and float files state no range: take the usual one that fits, or else stretch.
    ranges = [65535] if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM") else [1, 255, 65535]
    if black >= 0 and white <= ranges[-1]:
        black, white = 0, next(top for top in ranges if white <= top)
    values -= black
    values *= 255 / (white - black or 1)
    if transparent is not None:
        values[transparent] = 255
    return Image.fromarray(np.rint(values, out=values).astype(np.uint8))


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with contextlib.suppress(OSError, ImageCms.PyCMSError):  # viewers ignore a profile that does not fit
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if not ImageCms.getProfileDescription(source).startswith("sRGB"):
                return (
                    ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
                )
    return image if image.mode == "RGB" else image.convert("RGB")
