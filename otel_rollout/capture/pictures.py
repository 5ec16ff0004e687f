"""Recognises encoded pictures, and reads PIL images without changing them."""

from __future__ import annotations

import io
import os
import re
import string
import sys
import weakref
from typing import Any

from otel_rollout.journal.records import Captured
from otel_rollout.trajectory.content import BASE64_STARTS

FILE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")
# A data URL, or the same file starts in bare base64, as Anthropic's and MCP's blocks have them.
_BASE64_START = re.compile(r"data:image/[\w.+-]{1,20};base64,|(?=" + "|".join(BASE64_STARTS) + ")")
_BASE64_ALPHABET = (string.ascii_letters + string.digits + "+/=").encode()
_SAMPLE_GRID = (64, 36)
_FEW_IMAGES = 4


def as_base64_picture(text: str) -> bytes | None:
    """The text as bytes, if it is nothing but a picture. It then cannot hold a secret's text."""
    start = _BASE64_START.match(text)
    if start is None or not text.isascii():
        return None
    data = text.encode()
    return None if data[start.end() :].translate(None, _BASE64_ALPHABET) else data


class SeenImages:
    """The PIL images that one rollout has stored, so that a history of screenshots is not read again each turn.

    An image can be drawn on, and reading all its pixels takes milliseconds. So the newest is always read, and so
    are all while there are few. The others count as unchanged if a grid of their pixels is.
    """

    def __init__(self) -> None:
        self._seen: dict[int, tuple[weakref.ref[Any], object, Captured]] = {}
        self._newest = 0

    def find(self, image: Any) -> Captured | None:
        reference, sample, captured = self._seen.get(id(image), (None, None, None))
        if reference is None or reference() is not image:
            return None
        is_old = len(self._seen) > _FEW_IMAGES and id(image) != self._newest
        return captured if (is_old or is_lazy(image)) and sample == _sample(image) else None

    def add(self, image: Any, captured: Captured) -> None:
        if id(image) not in self._seen or self._seen[id(image)][0]() is not image:
            self._seen = {key: entry for key, entry in self._seen.copy().items() if entry[0]() is not None}
            self._newest = id(image)
        self._seen[id(image)] = (weakref.ref(image), _sample(image), captured)


def _sample(image: Any) -> object:
    nearest = 0  # PIL's name for it depends on the version.
    return image.mode, image.size, image.tell() if is_lazy(image) else image.resize(_SAMPLE_GRID, nearest).tobytes()


def is_lazy(image: Any) -> bool:
    """Whether PIL has yet to decode it. Decoding changes what `verify`, `draft` and `thumbnail` do afterwards."""
    stored = vars(image)
    return "fp" in stored and (bool(stored.get("tile")) or stored.get("_im", stored.get("im")) is None)


def decoded_copy(image: Any, max_bytes: int) -> Any:
    """A lazy image, decoded from a copy of its file, so that it is recorded alike before and after PIL loads it.

    The file's position does not move. Raises `OSError` if the file is closed, too large or of an unknown sort.
    """
    file = vars(image)["fp"] or vars(image).get("_fp")
    if type(file) is io.BytesIO:
        content = file.getvalue()
    elif type(file) in (io.BufferedReader, io.BufferedRandom, io.FileIO):
        content = os.pread(file.fileno(), min(os.fstat(file.fileno()).st_size, max_bytes + 1), 0)
    else:
        raise OSError("the image's file cannot be read without moving in it")
    if len(content) > max_bytes:
        raise OSError("the image's file is too large")
    copy = sys.modules["PIL.Image"].open(io.BytesIO(content))
    copy.seek(image.tell())
    return copy
