"""Lists that stay on the tapes, and can be compared there without being unpacked."""

from __future__ import annotations

import itertools
import math
import re
import struct
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from otel_rollout.journal import tape, values
from otel_rollout.journal.values import Reference
from otel_rollout.trajectory.lazy import LazyList, plain, shared_length

_NEAR_BYTES = 512
_split_items = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


class Source(Protocol):
    """What a list needs of its segment's `SegmentValues`."""

    first_items: dict[int, bytes]

    @property
    def tapes(self) -> values.Readable: ...

    def item(self, packed: bytes) -> Any: ...

    def items(self, packed: list[bytes]) -> list[Any]: ...


class _StoredList(LazyList):
    """A list whose items lie one after another on a tape, so that equal beginnings are equal bytes."""

    _layout: object
    """Lists can be compared by their bytes where this is equal."""
    _continued: tuple[object, object] = (None, None)
    """Two lists that this one is known to begin with. Several readers of a rollout ask that."""

    def __init__(self, source: Source, reference: Reference, count: object) -> None:
        if type(count) is not int or not 0 <= count <= reference.size:
            raise ValueError("not a list that is ever written")
        self._values, self._reference, self._count = source, reference, count

    def __len__(self) -> int:
        return self._count

    def _read(self, start: int, size: int | None = None) -> bytes:
        ranges = self._reference.ranges
        if len(ranges) == 2:
            ranges = [ranges[0] + start, ranges[1] - start] if start < ranges[1] else [ranges[0], 0]
        elif start:
            ends = list(itertools.accumulate(ranges[1::2]))
            if (index := bisect_right(ends, start)) == len(ends):
                return b""
            left = ends[index] - start
            ranges = [ranges[2 * index] + ranges[2 * index + 1] - left, left, *ranges[2 * index + 2 :]]
        return self._values.tapes.read(
            self._reference.tape, ranges if size is None else tape.slice_ranges(ranges, 0, size)
        )

    def _tail(self, start: int) -> list[Any]:
        raise NotImplementedError

    def tail(self, start: int) -> list[Any]:
        try:
            return self._tail(start) if start < self._count else []
        except values.DAMAGE as error:
            return [values.damage_mark(error)] * (self._count - start)

    def plain(self) -> Any:
        try:
            return self._tail(0)
        except values.DAMAGE as error:
            return values.damage_mark(error)

    def shared_length(self, other: LazyList) -> int:
        if not isinstance(other, _StoredList) or self._layout != other._layout:
            return super().shared_length(other)
        try:
            return self._items_within(self._shared_bytes(other), other)
        except values.DAMAGE:
            return 0

    def surely_continues(self, first: LazyList, second: LazyList) -> bool:
        if self._continued[0] is first and self._continued[1] is second:
            return True
        if not (isinstance(first, _StoredList) and isinstance(second, _StoredList)):
            return False
        if not (self._layout == first._layout == second._layout and self._values is first._values is second._values):
            return False
        ours, head, rest = self._reference, first._reference, second._reference
        size = head.size + rest.size
        # The usual case needs no bytes: the two lie side by side on the tape, where this list begins too.
        is_adjacent = (
            ours.tape == head.tape == rest.tape
            and len(head.ranges) == len(rest.ranges) == 2
            and ours.ranges[0] == head.ranges[0] == rest.ranges[0] - head.size
            and ours.ranges[1] >= size
        )
        try:
            if not is_adjacent and (self._shared_bytes(first) != head.size or not self._holds_at(head.size, second)):
                return False
        except values.DAMAGE:
            return False
        self._continued = (first, second)
        self._note_boundary(first._count, head.size)
        self._note_boundary(first._count + second._count, size)
        return True

    def _holds_at(self, offset: int, other: _StoredList) -> bool:
        ours, theirs = self._reference, other._reference
        if ours.tape == theirs.tape and tape.slice_ranges(ours.ranges, offset, theirs.size) == theirs.ranges:
            return True
        return self._read(offset, theirs.size) == other._read(0)

    def _note_boundary(self, items: int, size: int) -> None:
        """The first `items` take `size` bytes."""

    def _items_within(self, size: int, other: Any) -> int:
        raise NotImplementedError

    def _shared_bytes(self, other: _StoredList) -> int:
        ours, theirs, same = self._reference, other._reference, 0
        if self._values is other._values and ours.tape == theirs.tape:
            if len(ours.ranges) == len(theirs.ranges) == 2 and ours.ranges[0] == theirs.ranges[0]:
                return min(ours.size, theirs.size)
            equal = shared_length(ours.ranges, theirs.ranges)
            same = sum(ours.ranges[1:equal:2]) + (min(ours.ranges[equal], theirs.ranges[equal]) if equal % 2 else 0)
        if same == min(ours.size, theirs.size):
            return same
        # Lists that differ mostly do so at once, and then the rest need not be read.
        if (near := shared_length(self._read(same, _NEAR_BYTES), other._read(same, _NEAR_BYTES))) < _NEAR_BYTES:
            return same + near
        return same + shared_length(self._read(same), other._read(same))


class StoredArray(_StoredList):
    """An array, as a list of its rows."""

    def __init__(self, source: Source, reference: Reference) -> None:
        self._format, self._shape = reference.detail
        super().__init__(source, reference, self._shape[0])
        self._layout = (self._format, self._shape[1:])
        self._row_bytes = values.item_bytes(self._format) * math.prod(self._shape[1:])
        if not reference.size or self._row_bytes * self._count != reference.size:
            raise ValueError("the shape does not fit the bytes")
        self.holds_numbers = len(self._shape) == 1
        self.holds_integers = self.holds_numbers and self._format not in "?efd"

    def count_numbers(self) -> int:
        return int(math.prod(self._shape))

    def numbers(self) -> LazyList | None:
        if len(self._shape) == 2 and self._count == 1:
            return StoredArray(self._values, replace(self._reference, detail=(self._format, self._shape[1:])))
        return super().numbers()

    def first(self) -> Any:
        return self.head(1)[0]

    def _tail(self, start: int) -> list[Any]:
        shape = [self._count - start, *self._shape[1:]]
        return values.array(self._read(start * self._row_bytes), self._format, shape)

    def _items_within(self, size: int, other: Any) -> int:
        return int(size // self._row_bytes)

    def head(self, stop: int) -> list[Any]:
        if not stop:
            return []
        size = stop * self._row_bytes
        ranges, detail = tape.slice_ranges(self._reference.ranges, 0, size), (self._format, [stop, *self._shape[1:]])
        return StoredArray(self._values, replace(self._reference, ranges=ranges, size=size, detail=detail)).tail(0)

    def find_tail(self, other: LazyList, start: int) -> int | None:
        if not isinstance(other, StoredArray) or self._layout != other._layout:
            return None
        try:
            at, within_row = divmod(_find(self._read(0), other._read(start * self._row_bytes)), self._row_bytes)
        except values.DAMAGE:
            return None
        return None if at < 0 or within_row else int(at)


class _Boundary(msgspec.Struct, frozen=True):
    """Where an item starts in a list's bytes. MessagePack can be read only forwards, from such a place."""

    items: int
    size: int
    earlier: Any


_START = _Boundary(0, 0, None)
# One number in MessagePack, whose first byte gives its length.
_INTEGER = re.compile(rb"[\xcc\xd0].|[\xcd\xd1]..|[\xca\xce\xd2].{4}|[\xcb\xcf\xd3].{8}|.", re.DOTALL)
_LONGEST_INTEGER = 9


class _PackedList(_StoredList):
    """Items of varying size. Comparing two lists teaches both of them where their shared items end."""

    _boundary = _START

    def _note_boundary(self, items: int, size: int) -> None:
        if self._boundary.items < items <= self._count:
            self._boundary = _Boundary(items, size, self._boundary)

    def _packed_from(self, boundary: _Boundary) -> bytes:
        return b"\xdd" + struct.pack(">I", self._count - boundary.items) + self._read(boundary.size)

    def _packed_tail(self, start: int) -> tuple[bytes, int]:
        """A MessagePack array that ends as this list does, and how many of its items come before `start`."""
        boundary = self._boundary
        while boundary.items > start:
            boundary = boundary.earlier
        return self._packed_from(boundary), start - boundary.items

    def _items_from(self, boundary: _Boundary, size: int) -> list[Any]:
        """The packed items from a boundary on, at least as far as the list's first `size` bytes."""
        return _split_items(self._packed_from(boundary))

    def _items_within(self, size: int, other: _PackedList) -> int:
        known = []
        for boundary in (self._boundary, other._boundary):
            while boundary.size > size:
                boundary = boundary.earlier
            known.append(boundary)
        boundary = max(known, key=lambda boundary: boundary.size)
        shorter = self if self._reference.size <= other._reference.size else other
        items = shorter._count
        if size < shorter._reference.size:
            sizes = map(len, shorter._items_from(boundary, size))
            ends = list(itertools.takewhile(size.__ge__, itertools.accumulate(sizes, initial=boundary.size)))
            items, size = boundary.items + len(ends) - 1, ends[-1]
        if items > min(self._count, other._count):
            raise ValueError("the count does not fit the bytes")
        if items > boundary.items:
            boundary = _Boundary(items, size, boundary)
        for each in (self, other):
            each._boundary = boundary if boundary.items > each._boundary.items else each._boundary
        return items


class StoredNumbers(_PackedList):
    """A stored list of numbers, such as token ids or log-probabilities."""

    _layout = values.Code.NUMBERS
    holds_numbers = True
    _rest_of: tuple[object, object] = (None, None)
    """The lists for which `begins_with_rest` is known to hold."""

    def __init__(self, source: Source, reference: Reference) -> None:
        _StoredList.__init__(self, source, reference, reference.detail)
        self.holds_integers = reference.tape == tape.INTEGERS

    def numbers(self) -> LazyList:
        return self

    def begins_with_rest(self, whole: Sequence[Any], head: Sequence[Any]) -> bool:
        if self._rest_of[0] is whole and self._rest_of[1] is head:
            return True
        if not (
            isinstance(whole, StoredNumbers)
            and isinstance(head, StoredNumbers)
            and 0 < len(whole) - len(head) <= len(self)
        ):
            return False
        try:
            skipped = head._reference.size
            if whole._shared_bytes(head) != skipped or not self._read(0).startswith(rest := whole._read(skipped)):
                return False
        except values.DAMAGE:
            return False
        self._boundary, self._rest_of = _Boundary(len(whole) - len(head), len(rest), _START), (whole, head)
        return True

    def key(self) -> bytes | None:
        try:
            return self._packed_from(_START)
        except values.DAMAGE:
            return None

    def flags(self) -> Sequence[Any]:
        # MessagePack writes a number under 128 as that one byte.
        with suppress(*values.DAMAGE):
            if self._reference.size == self._count and (packed := self._read(0)).isascii():
                return packed
        return super().flags()

    def _tail(self, start: int) -> list[Any]:
        packed, before = self._packed_tail(start)
        numbers = values.decode_numbers(packed)
        return numbers[before:] if before else numbers

    def _items_from(self, boundary: _Boundary, size: int) -> list[Any]:
        # Unpacking needs the whole list, so a pattern is quicker for a small part of it.
        wanted = size - boundary.size + _LONGEST_INTEGER
        if not self.holds_integers or wanted > (self._reference.size - boundary.size) // 2:
            return super()._items_from(boundary, size)
        ranges = tape.slice_ranges(self._reference.ranges, boundary.size, wanted)
        return _INTEGER.findall(self._values.tapes.read(self._reference.tape, ranges))

    def _packed_head(self, count: int) -> bytes:
        return b"".join(self._items_from(_START, count * _LONGEST_INTEGER)[:count])

    def head(self, stop: int) -> list[Any]:
        if stop * _LONGEST_INTEGER > self._reference.size // 2:
            return super().head(stop)
        try:
            return values.decode_numbers(b"\xdd" + struct.pack(">I", stop) + self._packed_head(stop))
        except values.DAMAGE:
            return super().head(stop)

    def find_tail(self, other: LazyList, start: int) -> int | None:
        if not (isinstance(other, StoredNumbers) and self.holds_integers and other.holds_integers):
            return None
        try:
            wanted = other._read(len(other._packed_head(start)))
            offset = _find(self._read(0), wanted)
            ends = itertools.accumulate(map(len, self._items_from(_START, max(0, offset))), initial=0)
            ends_before = list(itertools.takewhile(offset.__ge__, ends))
        except values.DAMAGE:
            return None
        if ends_before[-1:] != [offset]:
            return None
        at = len(ends_before) - 1
        self._boundary = _Boundary(at + len(other) - start, offset + len(wanted), _START)
        return at


class StoredItems(_PackedList):
    """A list of any values, such as a history. Its items are shared with the other lists that hold them."""

    _layout = values.Code.LIST

    def __init__(self, source: Source, reference: Reference) -> None:
        super().__init__(source, reference, reference.detail)

    def first(self) -> Any:
        ranges, known = self._reference.ranges, self._values.first_items
        try:
            packed = known.get(ranges[0])
            if (
                not packed
                or self._values.tapes.read(self._reference.tape, tape.slice_ranges(ranges, 0, len(packed))) != packed
            ):
                packed = known[ranges[0]] = bytes(_split_items(self._packed_from(_START))[0])
            return self._values.item(packed)
        except values.DAMAGE as error:
            return values.damage_mark(error)

    def _tail(self, start: int) -> list[Any]:
        packed, before = self._packed_tail(start)
        return self._values.items(list(map(bytes, _split_items(packed)[before:])))

    def plain(self) -> Any:
        # A copy, since the caller may change it.
        return plain(super().plain())


def _find(packed: bytes, wanted: bytes) -> int:
    """Preparing to search for a long text costs far more than comparing it, so only its beginning is searched for."""
    offset = packed.find(wanted[:256])
    return offset if offset >= 0 and packed.startswith(wanted, offset) else -1
