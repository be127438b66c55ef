"""Finds the encoding of a text file."""

import codecs
import json
import re
from pathlib import Path

import chardet

from common.base.errors import UsageError

from .request import Request

_ASCII = bytes(range(128))
_LONG_ASCII = re.compile(rb"([\0-\x7f]{20})[\0-\x7f]+([\0-\x7f]{20})")
_CLOSE = 0.9  # of the best guess's confidence. Closer guesses are often the right ones
_ENOUGH = 5  # different accented bytes. With fewer, chardet often takes English or French for another language


def find_encoding(start: bytes, path: Path, request: Request) -> str:
    """From a file's `start`. Two likely readings are refused: the wrong one would train on wrong letters unnoticed."""
    if (unicode_form := json.detect_encoding(start)) != "utf-8":  # by the byte-order mark or the zero bytes
        return unicode_form
    if request.encoding:
        return codecs.lookup(request.encoding).name
    # A damaged byte would make chardet name a code page. Read as UTF-8, it spoils only its row, which is named.
    first = start.lstrip(_ASCII)[: 2**20]
    as_utf8 = first.decode("utf-8", "replace")
    damaged = as_utf8.count("\ufffd") - first.count("\ufffd".encode())  # valid text may hold that character too
    if 2 * damaged <= len(as_utf8) - len(as_utf8.encode("ascii", "ignore")):
        return "utf-8"

    # Much ASCII around the accents makes any text look English, and none makes Italian look Russian.
    sample = _LONG_ASCII.sub(rb"\1 \2", start)
    era = chardet.EncodingEra.MODERN_WEB
    guesses = chardet.detect_all(sample, True, encoding_era=era, prefer_superset=True, max_bytes=len(sample))
    likely = [guess["encoding"] for guess in guesses if guess["confidence"] >= _CLOSE * guesses[0]["confidence"]]
    best, *rivals = (codecs.lookup(name or "utf-8").name for name in likely)
    if len(set(sample) - set(_ASCII)) < _ENOUGH:
        rivals.append("cp1252")
    text = sample.decode(best, "replace")
    for rival in rivals:
        for ours, other in zip(text.split(), sample.decode(rival, "replace").split(), strict=False):
            if ours != other:
                shown = f"{best} gives {ours[:80]!r}, and {rival} {other[:80]!r}"
                raise UsageError(f"{path} is not UTF-8, and its encoding is unclear: {shown}. Pass --encoding.")
    request.note(f"{path} is not UTF-8 and was read as {best}: {text[:80]!r}. If that is wrong, pass --encoding.")
    return best
