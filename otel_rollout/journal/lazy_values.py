"""Captured values as trees whose long parts stay references into the tapes."""

from __future__ import annotations

import itertools
from typing import Any

import msgspec
from msgspec.msgpack import Ext

from otel_rollout.journal import tape, values
from otel_rollout.journal.records import Captured
from otel_rollout.journal.stored_lists import StoredArray, StoredItems, StoredNumbers
from otel_rollout.journal.stored_tapes import StoredTapes
from otel_rollout.journal.values import Code, Reference
from otel_rollout.trajectory.content import is_bare_picture
from otel_rollout.trajectory.lazy import SCALARS, Lazy, LazyText, plain

_LAZY_TEXT_BYTES, _LAZY_PICTURE_BYTES = 1024, 32 << 10
# The first bytes of MessagePack's numbers, booleans and nil.
_NUMBER_STARTS = frozenset((*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xCA, 0xD4), *range(0xE0, 0x100)))
# Python is slow to look up an enum's member, and these are needed for every value.
_BIG_INTEGER, _NUMBERS, _TEXT = Code.BIG_INTEGER, Code.NUMBERS, Code.TEXT


class SegmentValues:
    """Reads one segment's values. A message or a picture that many of them repeat is restored once."""

    def __init__(self, tapes: tape.Tapes | StoredTapes) -> None:
        self.tapes = tapes
        self._items: dict[bytes, Any] = {}
        self._leaves: dict[tuple[int, bytes], Any] = {}
        self.first_items: dict[int, bytes] = {}
        """The packed item at each place on the tape where a list starts."""

    def lazy(self, value: Captured) -> Any:
        """As `values.restore`, but with a `Lazy` for each long part."""
        kind = type(value)
        if kind is dict:
            found = value.copy()
            for key, item in value.items():
                if type(key) is not str:
                    return self.lazy({str(key): item for key, item in value.items()})
                if type(item) not in SCALARS:
                    found[key] = self.lazy(item)
            return found
        if kind is list:
            return [item if type(item) in SCALARS else self.lazy(item) for item in value]
        if kind is not Ext:
            return value
        try:
            if value.code == _BIG_INTEGER:
                return self.leaf(value)
            reference = values.read_reference(value)
            if type(self.tapes) is StoredTapes:
                self.tapes.check(reference.tape, reference.ranges)
            return StoredNumbers(self, reference) if reference.code is _NUMBERS else self._refer(value, reference)
        except values.DAMAGE as error:
            return values.damage_mark(error)

    def _refer(self, packed: Ext, reference: Reference) -> Any:
        if reference.code is _TEXT:
            return _Text(self, reference) if reference.size >= _LAZY_TEXT_BYTES else self.leaf(packed)
        if reference.code is Code.ARRAY:
            return StoredArray(self, reference)
        if reference.code is Code.LIST:
            # A few numbers are stored as any other list is, and are too short to be worth a reference.
            is_numbers = self.tapes.read(reference.tape, tape.slice_ranges(reference.ranges, 0, 1))[0] in _NUMBER_STARTS
            return values.expand(packed, self.tapes) if is_numbers else StoredItems(self, reference)
        return _Binary(self, packed)

    def whole(self, packed: Ext) -> Any:
        return plain(self.lazy(packed))

    def items(self, packed: list[bytes]) -> list[Any]:
        for new in itertools.filterfalse(self._items.__contains__, packed):
            self.item(new)
        return list(map(self._items.__getitem__, packed))

    def item(self, packed: bytes) -> Any:
        if packed not in self._items:
            self._items[packed] = values.restore_with(msgspec.msgpack.decode(packed), self._in_item)
        return self._items[packed]

    def _in_item(self, packed: Ext) -> Any:
        """A message shows a picture as a data URL. One in another form stays lazy, or a reader would hold it twice."""
        value = self.leaf(packed)
        if type(value) in (str, bytes) and len(value) >= _LAZY_PICTURE_BYTES and is_bare_picture(value):
            del self._leaves[packed.code, bytes(packed.data)]
            return _Picture(self.tapes, packed, value)
        return value

    def leaf(self, packed: Ext) -> Any:
        key = (packed.code, bytes(packed.data))
        if key not in self._leaves:
            self._leaves[key] = values.expand(packed, self.tapes, in_list=True)
        return self._leaves[key]


class _Binary(Lazy):
    """Bytes, or a picture."""

    __slots__ = ("_packed", "_values")

    def __init__(self, source: SegmentValues, packed: Ext) -> None:
        self._values, self._packed = source, packed

    def plain(self) -> Any:
        return plain(self._values.leaf(self._packed))


class _Picture(Lazy):
    """A picture's file or its base64, which is kept only until it is first asked for."""

    __slots__ = ("_packed", "_tapes", "_value")

    def __init__(self, tapes: values.Readable, packed: Ext, value: str | bytes) -> None:
        # The segment's values hold this picture. If it held them too, only the collector could free their tapes.
        self._tapes, self._packed = tapes, packed
        self._value: str | bytes | None = value

    def plain(self) -> Any:
        value, self._value = self._value, None
        return value or values.expand(self._packed, self._tapes, in_list=True)


class _Text(LazyText):
    """It is not kept once read, since each prompt of a rollout may be a text that repeats the one before."""

    __slots__ = ("_reference", "_values")

    def __init__(self, source: SegmentValues, reference: Reference) -> None:
        self._values, self._reference = source, reference

    def plain(self) -> str:
        try:
            return self._values.tapes.read(self._reference.tape, self._reference.ranges).decode(errors="surrogatepass")
        except values.DAMAGE as error:
            return values.damage_mark(error)
