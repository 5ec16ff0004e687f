"""Writes recordings to the journal, and keeps the shipper running."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from otel_rollout._base import IMPORTED_AT
from otel_rollout._base.config import Settings
from otel_rollout._base.guard import describe, reraise_interrupt, warn_once
from otel_rollout._base.redaction import scrub
from otel_rollout._base.semconv import mark
from otel_rollout.delivery.annotating import OtherRuns
from otel_rollout.delivery.launch import Launcher
from otel_rollout.delivery.route import Route
from otel_rollout.delivery.waiting import wait_for_delivery
from otel_rollout.journal import liveness
from otel_rollout.journal.counters import CounterFile, Counters
from otel_rollout.journal.frames import FrameType
from otel_rollout.journal.records import AnnotationRecord, SpanRecord, WriterRecord
from otel_rollout.journal.space import Space
from otel_rollout.journal.tape import Tapes
from otel_rollout.journal.values import restore
from otel_rollout.journal.writer import JournalWriter, OpenFile
from otel_rollout.tracing.outputs import Contents, Output
from otel_rollout.tracing.tokenizer_store import TokenizerStore
from otel_rollout.trajectory.genai import model_attributes

_PROGRESS, _FINAL = FrameType.PROGRESS, FrameType.FINAL
DROPPED_PAYLOAD = mark("payload dropped, no room in the journal")
UNWRITTEN_SECONDS = 0.8
QUIET_SECONDS = 10.0
_QUIET_SHARE = 0.1
_REMEMBERED_NAMES = 64


@dataclass(slots=True)
class _Segment:
    """Where an open recording is in the journal, and what of it is not there yet."""

    unwritten: dict[int, SpanRecord] = field(default_factory=dict)
    unwritten_since: float | None = None
    changed_at: float = 0.0
    written_at: float = 0.0
    file: OpenFile | None = None
    number: int = 0
    has_dropped_payload: bool = False
    shown_open: set[int] = field(default_factory=set)
    """The spans that a reader of the journal takes to be running."""
    returned: SpanRecord | None = None
    """One of those that has ended since the last write."""
    slow_names: set[str] = field(default_factory=set)

    def due_at(self) -> float:
        """When to write the next progress frame.

        Idle rollouts get one too, at growing intervals, so that after a kill we know how long a call had hung.
        """
        if self.unwritten_since is not None:
            return self.unwritten_since + UNWRITTEN_SECONDS
        return self.written_at + max(QUIET_SECONDS, (self.written_at - self.changed_at) * _QUIET_SHARE)


class JournalOutput(Output):
    """Buffers each recording's spans, so that a short rollout costs one write and a long one shows while it runs."""

    def __init__(
        self, settings: Settings, route: Route, resource: dict[str, Any], counters: Counters, lock: Any
    ) -> None:
        self._settings, self._counters, self._lock = settings, counters, lock
        record = WriterRecord(
            process=liveness.this_process(),
            project_name=settings.project_name,
            experiment_name=settings.experiment_name,
            created_ns=time.time_ns(),
            resource=resource,
            backends=list(settings.destinations),
            route=route.id,
            shipper=settings.shipper,
            variables=route.remembered,
            launch=counters.launch,
        )
        counters.route, counters.shipper = route.id, settings.shipper
        space = Space(settings.dir, settings.min_free_bytes, settings.max_journal_bytes)
        self.writer = JournalWriter(settings.dir, record, space, self._on_new_file, self._on_removed)
        self.launcher = Launcher(settings, self.writer.run, route)
        self.other_runs = OtherRuns(settings, route, self.writer, self._on_removed)
        self.tokenizers = TokenizerStore(self._save_tokenizer, redact_patterns=settings.redact_patterns)
        """Stores tokenizers in the journal, so that readers decode in the worker's place."""
        self.may_trim = True
        """Whether written bytes may leave the tapes. They must stay if another output reads them at the end."""
        self._counter_file = CounterFile(settings.dir, self.writer.run)
        self._segments: dict[Contents, _Segment] = {}
        self._last_heartbeat = time.monotonic()
        self._is_closed = False

    @property
    def writers(self) -> list[JournalWriter]:
        return [self.writer, *self.other_runs.writers]

    @property
    def is_shipping(self) -> bool:
        return bool(self._settings.destinations and self.launcher.is_needed) or bool(self.other_runs.writers)

    def on_change(self, contents: Contents, span: SpanRecord | None) -> None:
        segment = self._segments.get(contents) or self._segments.setdefault(contents, _Segment())
        if span is not None and span.end_ns is None and segment.returned is not None:
            self._replace_returned(contents, segment, span)
            return
        if segment.unwritten_since is None:
            segment.changed_at = segment.unwritten_since = time.monotonic()
        if span is not None:
            segment.unwritten[span.span_id] = span
            if span.span_id in segment.shown_open:
                segment.returned = span

    def _replace_returned(self, contents: Contents, segment: _Segment, starting: SpanRecord) -> None:
        """A call is starting while the journal still shows an earlier one as running.

        If the new one hangs while holding the GIL, the background thread cannot run, so we write now. The new call is
        included only where it may be slow too, or else every quick call from here on would cost a write.
        """
        returned, segment.returned = segment.returned, None
        was_slow = returned is not None and (returned.end_ns or 0) - returned.start_ns > UNWRITTEN_SECONDS * 1e9
        if returned is not None and was_slow and len(segment.slow_names) < _REMEMBERED_NAMES:
            segment.slow_names.add(returned.name)
        if is_included := was_slow or starting.name in segment.slow_names:
            segment.unwritten[starting.span_id] = starting
        self._write(contents, segment, _PROGRESS)
        if not is_included:
            self.on_change(contents, starting)

    def on_segment_end(self, contents: Contents) -> None:
        if (segment := self._segments.get(contents)) is None:
            return
        try:
            self._end_segment(contents, segment)
        except BaseException:
            # This is most likely a signal handler's exception. It must pass, but need not cost the rollout.
            if segment.unwritten:
                self._end_segment(contents, segment)
            raise
        finally:
            del self._segments[contents]
            for span in list(contents.open_spans.values()):
                self.on_change(contents, span)
        self.write_open(contents)
        if self._is_closed:
            self.writer.seal_idle_files()

    def on_annotation(self, rollout_id: str, record: AnnotationRecord, tapes: Tapes) -> None:
        with self._lock:
            try:
                trace_id = int(rollout_id, 16)
                is_open_here = any(contents.trace_id == trace_id for contents in list(self._segments))
                writer = self.writer if is_open_here else self.other_runs.writer_for(rollout_id)
                record = msgspec.structs.replace(record, project_name=writer.record.project_name)
                file, chunks = writer.current_file(), tapes.unwritten()
                writer.write(file, FrameType.ANNOTATION, trace_id, 0, record, chunks, payload=False)
                file.annotations += 1
            except OSError as error:
                self._report_failure(error)
                self._counters.annotations_dropped += 1
                self.save_counters()

    def write_open(self, only: Contents | None = None) -> None:
        for contents in [only] if only else list(self._segments):
            with self._lock:
                if (segment := self._segments.get(contents)) and segment.unwritten_since is not None:
                    self._write(contents, segment, _PROGRESS)

    def keep_up(self) -> float | None:
        now, next_due = time.monotonic(), math.inf
        for contents, segment in self._segments.copy().items():
            if segment.unwritten_since is None and now - segment.written_at < QUIET_SECONDS - UNWRITTEN_SECONDS:
                continue  # Nothing of it falls due before the next turn.
            if (due_at := segment.due_at()) > now:
                next_due = min(next_due, due_at)
                continue
            with self._lock:
                if self._segments.get(contents) is segment:
                    self._write(contents, segment, _PROGRESS)
        if self._is_closed and not self._segments:
            return None
        self.save_counters()
        if now - self._last_heartbeat > liveness.HEARTBEAT_SECONDS:
            self._last_heartbeat = now
            with self._lock:
                for writer in self.writers:
                    writer.heartbeat()
            self.launcher.ensure_running()
            self.other_runs.ensure_running()
            self.launcher.relay_errors(self.writer.paths[-1:])
        return min(next_due - now, UNWRITTEN_SECONDS)

    def flush(self, deadline: float) -> str | None:
        problem = wait_for_delivery(self.launcher, list(self.writer.paths), IMPORTED_AT, deadline)
        return self.other_runs.wait_for_delivery(deadline) or problem

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            for writer in self.writers:
                writer.seal_idle_files()
        self.launcher.ensure_running()
        self.other_runs.ensure_running()

    def save_counters(self) -> None:
        """A process that has neither written nor counted anything leaves no file."""
        if self.writer.paths or self._counters.sampled_out or self._counters.losses:
            with self._lock:
                self._counter_file.save(self._counters)

    def _save_tokenizer(self, content_hash: str, content: bytes) -> bool:
        try:
            with self._lock:
                self.writer.store_tokenizer(content_hash, content)
        except OSError as error:
            self._report_failure(error)
            return False
        return True

    def _end_segment(self, contents: Contents, segment: _Segment) -> None:
        written = self._write(contents, segment, _FINAL)
        if segment.file:
            segment.file.rollouts += written
            self.writer.end_segment(segment.file, segment.number)
        if not written:
            self._counters.rollouts_dropped += 1
            self.save_counters()

    def _write(self, contents: Contents, segment: _Segment, frame_type: FrameType) -> bool:
        writer, tapes = self.writer, contents.store.tapes
        spans, segment.unwritten, segment.unwritten_since = segment.unwritten, {}, None
        segment.written_at, segment.returned = time.monotonic(), None
        written = False
        try:
            # Only the last write asks whether the file still exists. Until then the heartbeat notices that.
            if (
                segment.file is None
                or segment.file.closed
                or (frame_type is _FINAL and not writer.is_usable(segment.file))
            ):
                segment.file, segment.number = writer.begin_segment()
                spans = contents.open_spans | spans
                tapes.rewind()
            place = (segment.file, frame_type, contents.trace_id, segment.number)
            chunks = tapes.unwritten()
            try:
                writer.write(*place, contents.as_record(list(spans.values())), chunks, payload=True)
                written = True
                tapes.mark_written(chunks, trim=self.may_trim and frame_type is _PROGRESS)
            except (OSError, MemoryError) as error:
                self._report_failure(error)
                bare_spans = [_without_payload(span, tapes) for span in spans.values()]
                writer.write(*place, contents.as_record(bare_spans), [], payload=False)
                written = True
                self._counters.payloads_dropped += not segment.has_dropped_payload
                segment.has_dropped_payload = True
                self.save_counters()
        except OSError as error:
            self._report_failure(error)
        finally:
            if not written:
                segment.unwritten = spans | segment.unwritten
                segment.unwritten_since = segment.written_at
        for span_id, span in spans.items():
            (segment.shown_open.add if span.end_ns is None else segment.shown_open.discard)(span_id)
        return written

    def _report_failure(self, error: BaseException) -> None:
        reraise_interrupt(error)
        cause = error.strerror if isinstance(error, OSError) and error.strerror else describe(error)
        self._counters.problem = scrub(cause)[:500]
        warn_once(
            f"journal {self._settings.dir}",
            f"cannot record in full to {self._settings.dir}: {cause}. Training goes on, and `otel-rollout status` "
            "counts what is dropped. Make room there, or set OTEL_ROLLOUT_DIR.",
        )

    def _on_new_file(self) -> None:
        self.save_counters()
        self.launcher.request()

    def _on_removed(self, file: OpenFile) -> None:
        self._counters.rollouts_dropped += file.rollouts
        self._counters.payloads_dropped += len(file.open_segments)
        self._counters.annotations_dropped += file.annotations
        self.tokenizers.forget()
        self._counter_file.forget()
        self._report_failure(OSError(0, f"{file.path.name} was removed while it was being written"))


def _without_payload(span: SpanRecord, tapes: Tapes) -> SpanRecord:
    counts = model_attributes(restore(span.inputs, tapes) or {}, restore(span.outputs, tapes))
    return msgspec.structs.replace(
        span,
        inputs=span.inputs and dict.fromkeys(span.inputs, DROPPED_PAYLOAD),
        outputs=None if span.outputs is None else DROPPED_PAYLOAD,
        attributes=counts | (span.attributes or {}),
        text=None,
    )
