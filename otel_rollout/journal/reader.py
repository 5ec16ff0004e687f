"""Restores one rollout from its frames, which may lie in many files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from otel_rollout._base.guard import describe, warn_once
from otel_rollout.journal.assembly import assemble, read_annotation, read_segment
from otel_rollout.journal.files import JournalFile, Place
from otel_rollout.journal.frames import FrameType
from otel_rollout.journal.records import Process, UnreadableRecordError
from otel_rollout.trajectory.model import Annotation, Span, Trajectory


class Restored(NamedTuple):
    """A rollout as read from the journal, with the processes that recorded it."""

    rollout: Trajectory
    processes: dict[str, Process]
    """Which process ran each span, by span id."""
    stored_bytes: int


def _warn(path: Path, reason: str) -> None:
    warn_once(str(path), f"skipped an unreadable record in {path}: {reason}")


def read_rollout(
    rollout_id: str, places: Iterable[Place], *, text: bool = True, on_damage: Callable[[Path, str], None] = _warn
) -> Restored | None:
    """None if no span of it can be read, or if it is a received trace without tags."""
    segments, stored_bytes = [], 0
    annotations: dict[str, Annotation] = {}
    processes: dict[str, Process] = {}
    for (file, growing, segment), offsets in _parts(places).items():
        try:
            frames = [frame for frame in file.frames_at(offsets) if frame.trace_id.hex() == rollout_id]
            if len(frames) < len(offsets):
                on_damage(file.path, "it has changed since it was written")
            if segment is None:
                # These are kept by span id, so that a copy of a file adds nothing.
                annotations |= {found.span_id: found for found in (read_annotation(file, frame) for frame in frames)}
                continue
            stored_bytes += sum(len(frame.body) for frame in frames)
            segments.append(read_segment(file, frames, growing=growing, text=text))
            if file.writer and not segments[-1].is_received:
                processes |= {span.span_id: file.writer.process for span in segments[-1].spans}
        except (OSError, UnreadableRecordError) as error:
            on_damage(file.path, describe(error))
    if not any(segment.names_a_rollout for segment in segments):
        return None
    return Restored(assemble(rollout_id, segments, annotations.values()), processes, stored_bytes)


def read_spans(rollout_id: str, places: Iterable[Place], span_ids: Collection[str]) -> list[Span] | None:
    """These spans as they were stored, which is far quicker than the whole rollout. None if any is lost."""
    segments, wanted = [], {int(span_id, 16) for span_id in span_ids}
    try:
        for (file, growing, segment), offsets in _parts(places).items():
            if segment is not None:
                frames = [frame for frame in file.frames_at(offsets) if frame.trace_id.hex() == rollout_id]
                if len(frames) < len(offsets):
                    return None
                segments.append(read_segment(file, frames, growing=growing, only=wanted))
    except (OSError, UnreadableRecordError):
        return None
    segments.sort(key=lambda segment: segment.latest.written_ns)
    found = {span.span_id: span for segment in segments if not segment.is_received for span in segment.spans}
    return [found[span_id] for span_id in span_ids] if len(found) == len(wanted) else None


def _parts(places: Iterable[Place]) -> dict[tuple[JournalFile, bool, int | None], list[int]]:
    """The offsets by file, whether that grows, and segment. Annotations have None for their segment."""
    parts: dict[tuple[JournalFile, bool, int | None], list[int]] = defaultdict(list)
    for place in places:
        is_annotation = place.type == FrameType.ANNOTATION
        parts[place.file, place.growing, None if is_annotation else place.segment].append(place.offset)
    return parts
