import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from common.base import UsageError
from common.data.vision.images import decode_image

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")  # as images.py does, but pytest resets the filters

GREYS = np.array([[0, 60, 120], [180, 240, 255]])
COLOURS = np.array([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[10, 90, 200], [128, 128, 128], [0, 0, 0]]], np.uint8)


def saved(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def shown(image, format="PNG", **options):
    result, _ = decode_image(saved(image, format, **options))
    assert result.mode == "RGB"
    return np.asarray(result).astype(int)


# How the EXIF standard says that the stored pixels are to be shown.
UPRIGHT = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: np.rot90,
}


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", UPRIGHT)
def test_orientation(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = shown(Image.fromarray(COLOURS), format, exif=exif, lossless=True)
    assert np.array_equal(pixels, UPRIGHT[orientation](COLOURS))


def test_damaged_metadata_is_ignored():
    assert np.array_equal(shown(Image.fromarray(COLOURS), exif=b"Exif\0\0junk", icc_profile=b"junk"), COLOURS)


@pytest.mark.parametrize(
    ("mode", "format", "value", "options", "expected"),
    [
        ("RGBA", "PNG", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("RGBA", "PNG", (255, 0, 0, 51), {}, (255, 204, 204)),
        ("LA", "PNG", (0, 51), {}, (204, 204, 204)),
        ("RGB", "PNG", (1, 2, 3), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("L", "PNG", 7, {"transparency": 7}, (255, 255, 255)),
        ("I;16", "PNG", 700, {"transparency": 700}, (255, 255, 255)),
        ("P", "GIF", (10, 90, 200), {"transparency": 0}, (255, 255, 255)),
        ("P", "PNG", (0, 0, 0), {"transparency": bytes([51])}, (204, 204, 204)),
        ("P", "GIF", (10, 90, 200), {}, (10, 90, 200)),
        ("1", "PNG", 1, {}, (255, 255, 255)),
        ("CMYK", "JPEG", (0, 255, 255, 0), {}, (255, 0, 0)),
        ("YCbCr", "JPEG", (76, 85, 255), {}, (255, 0, 0)),
        ("LAB", "TIFF", (137, 128, 128), {}, (128, 128, 128)),
    ],
)
def test_modes(mode, format, value, options, expected):
    assert np.abs(shown(Image.new(mode, (4, 4), value), format, **options) - expected).max() <= 2


@pytest.mark.parametrize(
    ("values", "format"),
    [
        ((GREYS * 257).astype(np.uint16), "PNG"),
        ((GREYS * 257).astype(">u2"), "TIFF"),
        ((GREYS * 257).astype(np.uint16), "PPM"),
        ((GREYS * 257).astype(np.int32), "TIFF"),
        (GREYS.astype(np.int32), "TIFF"),
        ((GREYS / 255).astype(np.float32), "TIFF"),
        (np.where(GREYS, GREYS, np.nan).astype(np.float32), "TIFF"),
        ((GREYS * 8 - 1000).astype(np.float32), "TIFF"),
    ],
)
def test_deep_images_keep_their_greys(values, format):
    assert np.array_equal(shown(Image.fromarray(values), format), np.dstack([GREYS] * 3))


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"####").replace(b"bXYZ", b"rXYZ").replace(b"####", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "BGR!".encode("utf-16-be"))
    assert np.array_equal(shown(Image.fromarray(COLOURS), icc_profile=srgb), COLOURS)
    assert np.abs(shown(Image.fromarray(COLOURS), icc_profile=swapped) - COLOURS[..., ::-1]).max() <= 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_half_a_file_is_named(tmp_path, format):
    content = saved(Image.effect_noise((64, 64), 50), format)
    (tmp_path / "half").write_bytes(content[: len(content) // 2])
    with pytest.raises(UsageError, match="half cannot be decoded"):
        decode_image(str(tmp_path / "half"))


def test_what_is_no_image_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.png does not exist.*--image_folder"):
        decode_image(str(tmp_path / "gone.png"))
    with pytest.raises(UsageError, match="no format that Pillow reads"):
        decode_image(b"<html>404</html>")


@pytest.mark.parametrize("size", [(11_000, 11_000), (100_000, 100_000), (1, 2000)])
def test_too_many_pixels_are_refused_from_the_header(size):
    content = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
    with pytest.raises(UsageError, match="more than 120,000,000 pixels"):
        decode_image(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
