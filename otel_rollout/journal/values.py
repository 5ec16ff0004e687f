"""The packed forms of captured values, and how they are restored to plain Python."""

from __future__ import annotations

import base64
import enum
import math
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgspec
from msgspec.msgpack import Ext

from otel_rollout._base.semconv import mark
from otel_rollout.journal import records
from otel_rollout.journal.records import Captured
from otel_rollout.journal.tape import MissingBytesError, Ranges

encode = msgspec.msgpack.Encoder().encode
_encode_into = msgspec.msgpack.Encoder().encode_into
_Reference = tuple[int, list[int], Any]
_decode_reference = msgspec.msgpack.Decoder(_Reference).decode
_Numbers = list[int | float | bool | None]
decode_numbers = msgspec.msgpack.Decoder(_Numbers).decode
# msgspec parses a bare type again at each conversion, but remembers a struct's.
_HoldsNumbers = msgspec.defstruct("_HoldsNumbers", [("items", _Numbers)], array_like=True, gc=False)

PNG_COLOUR_TYPES = {"L": 0, "RGB": 2, "RGBA": 6}
_MAX_EMPTY_ROWS = 1 << 20

DAMAGE = (
    *(MissingBytesError, records.UnreadableRecordError, msgspec.DecodeError, struct.error),
    *(ValueError, TypeError, LookupError, OverflowError, RecursionError),
)
"""What reading a damaged value raises. A lack of memory is not among them, since the value is not lost."""


class Code(enum.IntEnum):
    """MessagePack extension codes. All but the first hold `[tape, ranges, detail]`."""

    BIG_INTEGER = 1
    TEXT = 2
    BYTES = 3
    NUMBERS = 4  # Detail: the count. The tape holds the items as MessagePack.
    ARRAY = 5  # Detail: a `struct` format character and the shape. The tape holds little-endian items.
    IMAGE = 6  # Detail: mode, width and height. The tape holds the pixels.
    LIST = 7  # As NUMBERS, but the items are any captured values that hold no LIST.
    PACKED_IMAGE = 8  # As IMAGE, but the tape holds one Zstandard frame of the pixels.


_CODES = {code.value: code for code in Code}


class Reference(msgspec.Struct, frozen=True, gc=False):
    """Where on the tapes a value lies."""

    code: Code
    tape: int
    ranges: Ranges
    detail: Any
    size: int


class Readable(Protocol):
    """A segment's tapes, in the worker or in a reader."""

    def read(self, tape: int, ranges: Sequence[int]) -> bytes: ...


def reference(code: Code, tape: int, ranges: Ranges, detail: object = None) -> Ext:
    return Ext(code._value_, encode((tape, ranges, detail)))


def big_integer(value: int) -> Ext:
    return Ext(Code.BIG_INTEGER.value, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))


def pack_items(items: list[Any]) -> bytes:
    """The items without the list's header, so that two lists can be joined by joining their bytes."""
    return encode(items)[_header_bytes(len(items)) :]


def pack_numbers(items: list[Any]) -> Any:
    """As `pack_items`, but as a `bytearray`. Raises if one is not a plain number, a bool or None."""
    # The encoder would otherwise grow its buffer in some twenty steps.
    data: Any = bytearray(9 * (count := len(items)) + 8)
    _encode_into(items, data)
    del data[: _header_bytes(count)]
    # For a mask or for floats the bytes prove it: each item is one byte below 128, or nine that start with 0xcb.
    if data.isascii() or (len(data) == 9 * count and data[::9].count(0xCB) == count):
        return data
    try:
        if type(sum(items)) is int:
            return data
    except TypeError:
        pass
    msgspec.convert((items,), _HoldsNumbers)
    return data


def _header_bytes(count: int) -> int:
    return 1 if count < 16 else 3 if count < 1 << 16 else 5


def restore(value: Captured, tapes: Readable) -> Any:
    """A captured value as None, bool, int, float, str, bytes, lists and dicts."""
    return restore_with(value, lambda packed: expand(packed, tapes))


def restore_with(value: Captured, expand_one: Callable[[Ext], Any]) -> Any:
    kind = type(value)
    if kind is dict:
        return {str(key): restore_with(item, expand_one) for key, item in value.items()}
    if kind is list:
        return [restore_with(item, expand_one) for item in value]
    return expand_one(value) if kind is Ext else value


def read_reference(packed: Ext) -> Reference:
    tape, ranges, detail = _decode_reference(packed.data)
    if (size := ranges[1] if len(ranges) == 2 else sum(ranges[1::2])) > records.MAX_SECTION_BYTES:
        raise ValueError("larger than any value that is written")
    return Reference(_CODES[packed.code], tape, ranges, detail, size)


def damage_mark(error: Exception) -> str:
    is_lost = isinstance(error, MissingBytesError)
    return mark("lost with a damaged or dropped journal record" if is_lost else "unreadable in the journal")


def expand(packed: Ext, tapes: Readable, *, in_list: bool = False) -> Any:
    """One packed value, or a mark where it cannot be read."""
    try:
        if packed.code == Code.BIG_INTEGER:
            return int.from_bytes(packed.data, "little", signed=True)
        found = read_reference(packed)
        return _unpack(found.code, tapes.read(found.tape, found.ranges), found.detail, None if in_list else tapes)
    except DAMAGE as error:
        return damage_mark(error)


def _unpack(code: Code, data: bytes, detail: Any, tapes: Readable | None) -> Any:
    """`tapes` is None inside a list, which never holds another."""
    if code is Code.TEXT:
        return data.decode(errors="surrogatepass")
    if code in (Code.NUMBERS, Code.LIST):
        if detail > len(data):
            raise ValueError("more items than bytes")
        items = b"\xdd" + struct.pack(">I", detail) + data
        if code is Code.NUMBERS:
            return decode_numbers(items)
        if tapes is None:
            raise ValueError("not a list that is ever written")
        return restore_with(msgspec.msgpack.decode(items), lambda packed: expand(packed, tapes, in_list=True))
    if code is Code.ARRAY:
        return array(data, *detail)
    if code is Code.BYTES:
        return data
    return _image(records.decompress(data) if code is Code.PACKED_IMAGE else data, *detail)


def item_bytes(item_format: str) -> int:
    if len(item_format) != 1 or item_format not in "?bBhHiIqQefd":
        raise ValueError("not a number format")
    return struct.calcsize(f"<{item_format}")


def array(data: bytes, item_format: str, shape: list[int]) -> list[Any]:
    if math.prod(shape) * item_bytes(item_format) != len(data):
        raise ValueError("the shape does not fit the bytes")
    items: list[Any] = list(struct.unpack(f"<{math.prod(shape)}{item_format}", data))
    for axis in range(len(shape) - 1, 0, -1):
        width, rows = shape[axis], math.prod(shape[:axis])
        if rows > len(data) + _MAX_EMPTY_ROWS:
            raise ValueError("more rows than bytes")
        items = [items[row * width : (row + 1) * width] for row in range(rows)]
    return items


def _image(pixels: bytes, mode: str, width: int, height: int) -> dict[str, Any]:
    """Encodes the PNG here, so that the worker does not pay for it and the reader needs no imaging library."""
    stride = width * len(mode)
    if stride * height != len(pixels):
        raise ValueError("the size does not fit the pixels")
    rows = b"".join(b"\0" + pixels[start : start + stride] for start in range(0, len(pixels), stride))
    header = struct.pack(">IIBBBBB", width, height, 8, PNG_COLOUR_TYPES[mode], 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))
        for name, content in ((b"IHDR", header), (b"IDAT", zlib.compress(rows, 3)), (b"IEND", b""))
    )
    url = "data:image/png;base64," + base64.b64encode(png).decode()
    return {"type": "image", "width": width, "height": height, "url": url}
