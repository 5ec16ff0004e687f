"""One journal file, on the reading side."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from otel_rollout._base.properties import on_first_use
from otel_rollout.journal import frames, liveness
from otel_rollout.journal.frames import Damage, Frame, FrameType
from otel_rollout.journal.records import UnreadableRecordError, WriterRecord, decode

_SEAL = frames.pack_frame(FrameType.SEAL, b"")


class JournalFile:
    """Holds no descriptor between calls, so a reader can keep thousands."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @on_first_use
    def writer(self) -> WriterRecord | None:
        """None where both copies of the writer's record are damaged, or not written yet."""
        for frame in itertools.islice(self.scan(), 2):
            if isinstance(frame, Frame) and frame.type == FrameType.WRITER:
                try:
                    return decode(frame.body, WriterRecord)
                except UnreadableRecordError:
                    continue
        return None

    def is_shipped_elsewhere(self) -> bool:
        """Whether its writer started a shipper of its own, on another machine."""
        writer = self.writer
        return writer is not None and writer.shipper == "auto" and writer.process.machine != liveness.this_machine()

    def is_growing(self, max_silence: float = liveness.PRESUMED_DEAD_SECONDS) -> bool:
        """Ask before scanning: once this is False, a scan sees everything that the file will ever hold.

        For a writer on another machine that is a presumption, made after `max_silence` seconds.
        """
        with open(self.path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if os.pread(file.fileno(), len(_SEAL), max(0, status.st_size - len(_SEAL))) == _SEAL:
                return False
        return self.writer is not None and liveness.is_alive(self.writer.process, self.path, max_silence)

    def may_still_grow(self) -> bool:
        """As `is_growing`, but gives a silent writer on another machine the benefit of the doubt."""
        return self.is_growing(liveness.SURELY_DEAD_SECONDS)

    def scan(self, offset: int = 0, *, growing: bool = False, bodies: bool = True) -> Iterator[Frame | Damage]:
        with open(self.path, "rb", buffering=0) as file:
            yield from frames.scan(file, offset, growing=growing, bodies=bodies)

    def frames_at(self, offsets: Iterable[int]) -> list[Frame]:
        """The frames that are intact among those named."""
        with open(self.path, "rb", buffering=0) as file:
            return [frame for offset in offsets if (frame := frames.read_frame(file, offset))]


class Place(NamedTuple):
    """Where one frame is."""

    file: JournalFile
    growing: bool
    type: int
    segment: int
    offset: int
