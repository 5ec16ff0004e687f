"""Stores each stretch of a rollout's bytes once.

A tape is an append-only byte string, and a value is a list of ranges on it. Each prompt repeats the previous one
and the loop's result repeats them all, so most values add few bytes or none.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from otel_rollout.journal.records import TapeChunk

_TAPE_COUNT = 5
# One tape for each sort of data: like bytes compress better, and a conversation's ids stay in one range.
INTEGERS, FLOATS, TEXT, BINARY, ITEMS = range(_TAPE_COUNT)

_ANCHOR_BYTES = 32
_GOOD_MATCH_BYTES = 96
_POOR_MATCHES_ALLOWED = 4
_REMEMBERED_ENDS = 1024
_SEARCH_WINDOW_BYTES = 4 << 20
_KEPT_BYTES = 64 << 20
_CHUNK_BYTES = 8 << 20
_EDITS_OFFSET = 1 << 48

Ranges = list[int]
"""Start, length, start, length..."""


class MissingBytesError(Exception):
    """A range lies in a frame that was lost."""


def append_range(ranges: Ranges, start: int, length: int) -> None:
    if ranges and ranges[-2] + ranges[-1] == start:
        ranges[-1] += length
    elif length:
        ranges += (start, length)


def slice_ranges(ranges: Ranges, offset: int, size: int = _EDITS_OFFSET) -> Ranges:
    """The ranges of a value's bytes from `offset` on: all the rest, or up to `size`."""
    found: Ranges = []
    for start, length in zip(ranges[::2], ranges[1::2], strict=True):
        if offset < length and size > 0:
            found += (start + offset, min(length - offset, size))
            if (size := size - found[-1]) == 0:
                break
        offset = max(0, offset - length)
    return found


def longest_match(agrees: Callable[[int, int], bool], limit: int) -> int:
    """How many bytes agree, up to `limit`, by a binary search in which no byte is compared more than a few times."""
    if agrees(0, limit):
        return limit
    low, high = 0, limit
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if agrees(low, middle) else (low, middle)
    return low


class Tape:
    """The bytes of one tape from the offset `base` on, of which the first `written` are in the journal."""

    __slots__ = ("base", "data", "ends", "newest", "number", "written")

    def __init__(self, number: int, base: int = 0) -> None:
        self.number, self.base = number, base
        self.data = bytearray()
        self.written = 0
        self.newest = 0
        """The size of what was appended last."""
        self.ends: list[int] = []
        """Where each of the recent appends ended."""

    def store(self, value: bytes, ranges: Ranges, *, scattered: bool) -> None:
        """Extend `ranges` to cover `value`, adding to the tape what it lacks.

        A `scattered` value may hold old stretches between new ones, as log-probabilities padded with zeros do.
        """
        data, size = self.data, len(value)
        if ranges and not scattered and _ANCHOR_BYTES <= self.newest <= size and data.endswith(value[: self.newest]):
            # A prompt mostly grows by the reply that was just stored, and then by what is new.
            append_range(ranges, self.base + len(data) - self.newest, self.newest)
            self.append(value[self.newest :], ranges)
            return
        window = max(0, len(data) - _SEARCH_WINDOW_BYTES)
        old_end = len(data)
        position = poor_matches = 0
        follows, before_poor_matches = window, None
        while size - position >= _ANCHOR_BYTES and poor_matches < _POOR_MATCHES_ALLOWED:
            resumes = -1
            if scattered and follows + _ANCHOR_BYTES <= old_end:
                resumes = value.find(data[follows : follows + _ANCHOR_BYTES], position)
                scattered = resumes >= 0
            if resumes >= 0:
                self._store_gap(value[position:resumes], ranges)
                position, start = resumes, follows
            elif (start := data.find(value[position : position + _ANCHOR_BYTES], window)) < 0:
                break
            length = self._piece_length(value, position, start) if scattered else 0
            length = length or self._match_length(value, position, start)
            if length >= _GOOD_MATCH_BYTES or resumes >= 0 or start + length == old_end:
                before_poor_matches = None
            elif before_poor_matches is None:
                before_poor_matches = (position, ranges.copy())
            append_range(ranges, self.base + start, length)
            position, follows = position + length, start + length
            if follows == old_end and not scattered:
                break  # It goes on from the newest bytes, so the rest is new.
            poor_matches = poor_matches + 1 if length < _GOOD_MATCH_BYTES else 0
        if before_poor_matches and position < size:
            # They led to no better one. Every later version of the value would repeat their ranges.
            position, ranges[:] = before_poor_matches
        self.append(value[position:], ranges)

    def _store_gap(self, gap: bytes, ranges: Ranges) -> None:
        if self.data.endswith(gap):
            append_range(ranges, self.base + len(self.data) - len(gap), len(gap))
        else:
            self.append(gap, ranges)

    def append(self, new: bytes, ranges: Ranges) -> None:
        start, self.newest = self.base + len(self.data), len(new)
        self.data += new
        self.ends.append(start + self.newest)
        if len(self.ends) > _REMEMBERED_ENDS:
            del self.ends[: _REMEMBERED_ENDS // 2]
        if ranges:
            append_range(ranges, start, self.newest)
        elif new:
            ranges += (start, self.newest)

    def _piece_length(self, value: bytes, position: int, start: int) -> int:
        """The length of the rest of one append, if the value repeats that and then goes another way, or else 0.

        A loop's result mostly repeats whole replies, and this spares the search for where each one ends.
        """
        length = self.ends[bisect_right(self.ends, self.base + start)] - self.base - start
        view, matches = memoryview(value)[position : position + length + _ANCHOR_BYTES], self.data.startswith
        return length if length < len(view) and matches(view[:length], start) and not matches(view, start) else 0

    def _match_length(self, value: bytes, position: int, start: int) -> int:
        view, matches = memoryview(value)[position:], self.data.startswith
        return longest_match(
            lambda low, high: matches(view[low:high], start + low), min(len(view), len(self.data) - start)
        )


class Tapes:
    """One segment's tapes, on the writing side."""

    __slots__ = ("tapes", "was_trimmed")

    def __init__(self) -> None:
        self.tapes = [Tape(INTEGERS), Tape(FLOATS), Tape(TEXT), Tape(BINARY), Tape(ITEMS)]
        self.was_trimmed = False

    def edits(self, number: int) -> Tape:
        """A far region of a tape, for changes in the middle of a value. What the value gains at its end then stays
        in one range, and does not alternate with them.
        """
        if len(self.tapes) == _TAPE_COUNT:
            self.tapes += [Tape(each, _EDITS_OFFSET) for each in range(_TAPE_COUNT)]
        return self.tapes[_TAPE_COUNT + number]

    def size(self) -> int:
        """All the bytes that were ever put on them."""
        return sum([tape.base % _EDITS_OFFSET + len(tape.data) for tape in self.tapes])

    def unwritten(self) -> list[TapeChunk]:
        chunks = []
        for tape in self.tapes:
            start = tape.written
            while start < len(tape.data):
                data: Any = tape.data[start : start + _CHUNK_BYTES]
                chunks.append(TapeChunk(tape.number, tape.base + start, data))
                start += len(data)
        return chunks

    def mark_written(self, chunks: Iterable[TapeChunk], *, trim: bool) -> None:
        """`trim` lets go of old written bytes, so that a scope that never ends does not grow without bound."""
        for chunk in chunks:
            tape = self.tapes[chunk.tape if chunk.offset < _EDITS_OFFSET else _TAPE_COUNT + chunk.tape]
            tape.written = chunk.offset + len(chunk.data) - tape.base
            if trim and tape.written > _KEPT_BYTES:
                dropped = tape.written - _KEPT_BYTES // 2
                del tape.data[:dropped]
                tape.base += dropped
                tape.written -= dropped
                self.was_trimmed = True

    def rewind(self) -> None:
        """Have the next frame carry everything again, for a segment that cannot refer to the earlier ones."""
        for tape in self.tapes:
            tape.written = 0

    def forget(self) -> None:
        for tape in self.tapes:
            tape.base += len(tape.data)
            tape.data, tape.written = bytearray(), 0
        self.was_trimmed = False

    def read(self, tape: int, ranges: Sequence[int]) -> bytes:
        parts = []
        for start, length in zip(ranges[::2], ranges[1::2], strict=True):
            source = self.tapes[tape if start < _EDITS_OFFSET else _TAPE_COUNT + tape]
            if start < source.base:
                raise MissingBytesError
            parts.append(source.data[start - source.base : start - source.base + length])
        return b"".join(parts)
