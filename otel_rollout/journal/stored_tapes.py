"""One segment's tapes, on the reading side. Nothing is decompressed until it is read."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import add, attrgetter, getitem, gt, sub
from typing import Any

import zstandard

from otel_rollout.journal import records
from otel_rollout.journal.chunks import Chunk, decompressed_size
from otel_rollout.journal.tape import MissingBytesError

# A tape of screenshots can be many times larger than a reader should hold.
_KEPT_BYTES = 32 << 20


class StoredTapes:
    """The tapes that a segment's frames carry, with holes where frames were lost."""

    def __init__(self, compressed: Iterable[Chunk]) -> None:
        self._tapes: dict[int, list[_Stretch]] = defaultdict(list)
        for chunk in sorted(compressed, key=lambda chunk: chunk.offset):
            stretches = self._tapes[chunk.tape]
            if not stretches or stretches[-1].end < chunk.offset:
                stretches.append(_Stretch(chunk.offset))
            stretches[-1].add(chunk)
        self._unbroken = {tape: each[0] for tape, each in self._tapes.items() if len(each) == 1}
        self._starts = {tape: [stretch.start for stretch in stretches] for tape, stretches in self._tapes.items()}

    def stop_keeping(self) -> None:
        """For when only a few large values are left to read."""
        for stretches in self._tapes.values():
            for stretch in stretches:
                stretch.stop_keeping()

    def check(self, tape: int, ranges: Sequence[int]) -> None:
        """Raises `MissingBytesError` where `read` would."""
        if len(ranges) != 2:
            self._stretches(tape, ranges)
            return
        (start, length), whole = ranges, self._unbroken.get(tape)
        if whole is None or not whole.start <= start <= start + length <= whole.end:
            self._stretch(tape, start, length)

    def read(self, tape: int, ranges: Sequence[int]) -> bytes:
        if len(ranges) == 2:
            start, length = ranges
            return bytes(self._stretch(tape, start, length).read(start, start + length))
        stretches, starts, lengths = self._stretches(tape, ranges), ranges[::2], ranges[1::2]
        kept = {stretch: stretch.kept() for stretch in set(stretches)}
        if any(view is None for view in kept.values()):
            return b"".join(map(_Stretch.read, stretches, starts, map(add, starts, lengths)))
        starts = list(map(sub, starts, map(attrgetter("start"), stretches)))
        slices = map(slice, starts, map(add, starts, lengths))
        return b"".join(map(getitem, map(kept.__getitem__, stretches), slices))  # type: ignore[arg-type]

    def _stretches(self, tape: int, ranges: Sequence[int]) -> list[_Stretch]:
        """The stretch of each range. An edited history has a range for each turn, so the loops run in C."""
        starts, lengths = ranges[::2], ranges[1::2]
        places = list(map(bisect_right, repeat(self._starts.get(tape, ())), starts))
        if len(starts) != len(lengths) or 0 in places or min(lengths, default=0) < 0:
            raise MissingBytesError
        stretches = list(map(self._tapes[tape].__getitem__, map(sub, places, repeat(1))))
        if any(map(gt, map(add, starts, lengths), map(attrgetter("end"), stretches))):
            raise MissingBytesError
        return stretches

    def _stretch(self, tape: int, start: int, length: int) -> _Stretch:
        stretch = self._unbroken.get(tape)
        if stretch is None and (index := bisect_right(self._starts.get(tape, ()), start)):
            stretch = self._tapes[tape][index - 1]
        if stretch is None or not stretch.start <= start <= start + length <= stretch.end:
            raise MissingBytesError
        return stretch


class _Stretch:
    """Chunks that follow one another without a hole. A chunk may repeat bytes of those before it."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self._chunks: list[Chunk] = []
        self._ends: list[int] = []
        self._keeps = True
        self._kept: memoryview | None = None
        self._stream: tuple[Chunk, Any] | None = None

    def add(self, chunk: Chunk) -> None:
        if (end := chunk.offset + decompressed_size(chunk)) > self.end:
            self._chunks.append(chunk)
            self._ends.append(end)
            self.end = end

    def stop_keeping(self) -> None:
        self._keeps, self._kept, self._stream = False, None, None

    def kept(self) -> memoryview | None:
        """All its bytes, unless they are too many to hold."""
        if self._kept is None and self._keeps and self.end - self.start <= _KEPT_BYTES:
            whole = bytearray()
            for chunk in self._chunks:
                whole += memoryview(records.decompress(chunk.data))[self.start + len(whole) - chunk.offset :]
            self._kept = memoryview(whole)
        return self._kept

    def read(self, start: int, end: int) -> bytes | memoryview:
        kept = self._kept or self.kept()
        return self._read_through(start, end) if kept is None else kept[start - self.start : end - self.start]

    def _read_through(self, start: int, end: int) -> bytes:
        """Decompresses as far as needed and keeps its place, since values are mostly read in the order of writing."""
        parts = []
        while start < end:
            index = bisect_right(self._ends, start)
            chunk, length = self._chunks[index], min(end, self._ends[index]) - start
            stream, self._stream = self._stream, None
            if stream is None or stream[0] is not chunk or stream[1].tell() > start - chunk.offset:
                stream = (chunk, zstandard.ZstdDecompressor().stream_reader(chunk.data))
            try:
                stream[1].seek(start - chunk.offset)
                parts.append(stream[1].read(length))
            except zstandard.ZstdError as error:
                raise records.explained(error) from error
            if len(parts[-1]) != length:
                raise MissingBytesError
            start, self._stream = start + length, stream if self._keeps else None
        return b"".join(parts)
