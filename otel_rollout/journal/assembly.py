"""Turns frames back into trajectories."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.msgpack import Ext

from otel_rollout._base import semconv
from otel_rollout._base.guard import describe
from otel_rollout.journal import records
from otel_rollout.journal.chunks import read_body
from otel_rollout.journal.files import JournalFile
from otel_rollout.journal.frames import Frame, FrameType
from otel_rollout.journal.lazy_values import SegmentValues
from otel_rollout.journal.records import AnnotationRecord, Captured, SegmentRecord, SpanRecord, UnreadableRecordError
from otel_rollout.journal.stored_tapes import StoredTapes
from otel_rollout.journal.tape import Tapes
from otel_rollout.journal.tokenizer_files import stored_decoder
from otel_rollout.journal.values import restore, restore_with
from otel_rollout.trajectory.attributes import is_ours
from otel_rollout.trajectory.build import build_trajectory
from otel_rollout.trajectory.lazy import LazyText, plain
from otel_rollout.trajectory.model import Annotation, Event, Span, StoredValues, Text, Trajectory, stored_span
from otel_rollout.trajectory.received_spans import unpack_spans
from otel_rollout.trajectory.span_text import TextDecoder
from otel_rollout.trajectory.threads import Conversations

_FindDecoder = Callable[[str], TextDecoder | None]
_HexId = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]+$")]


class _Details(msgspec.Struct):
    """The `details` of a span's record."""

    events: list[Event] = msgspec.field(default_factory=list)
    links: list[tuple[_HexId, _HexId]] = msgspec.field(default_factory=list)
    scope: str | None = None
    kind: str = "INTERNAL"


_NO_DETAILS = _Details()


@dataclass
class Segment:
    """What one process recorded of one rollout, restored."""

    latest: SegmentRecord
    fields: dict[str, Any]
    spans: list[Span]
    resource: dict[str, Any]
    run_directory: Path | None = None

    @property
    def is_received(self) -> bool:
        return self.latest.sender is not None

    @property
    def names_a_rollout(self) -> bool:
        """False for received spans that have no tags. They only join a rollout that has their trace id."""
        return bool(self.spans) and (bool(self.latest.tags) or not self.is_received)


def read_segment(
    file: JournalFile, frames: Sequence[Frame], *, growing: bool, text: bool = True, only: Container[int] | None = None
) -> Segment:
    """A segment from its frames. Without `text` its token ids are never decoded, and with it only on use.

    `only` takes the ids of the spans that are wanted.
    """
    if not frames:
        raise UnreadableRecordError("none of its frames is intact")
    bodies = [read_body(file.path, frame) for frame in frames]
    parts = [records.decode(record, SegmentRecord) for record, _ in bodies]
    tapes = StoredTapes(chunk for _, chunks in bodies for chunk in chunks)
    latest_spans = {span.span_id: span for part in parts for span in part.spans if only is None or span.span_id in only}
    spans = sorted(latest_spans.values(), key=lambda span: span.start_ns)
    if frames[-1].type == FrameType.FINAL:
        # A span that outlives its rollout's scope goes on in a segment of its own.
        spans = [span for span in spans if span.end_ns is not None]

    @functools.cache
    def decoder(content_hash: str) -> TextDecoder | None:
        stored = stored_decoder(file.path.parent, content_hash)
        return TextDecoder(stored) if stored else None

    try:
        resource = file.writer.resource if file.writer else {}
        segment = _segment(parts[-1], spans, tapes, resource, decoder if text else None)
    except (msgspec.ValidationError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise UnreadableRecordError(describe(error)) from error
    segment.run_directory = file.path.parent
    if segment.is_received and any(
        isinstance(span.attributes.get(semconv.INPUT_MESSAGES), LazyText) for span in segment.spans
    ):
        tapes.stop_keeping()
    for span in segment.spans:
        if span.end_ns is None and not growing:
            span.outcome, span.end_ns = semconv.INTERRUPTED, max(span.start_ns, parts[-1].written_ns)
            span.error = "the process ended while this span was open"
    return segment


def restore_segment(
    latest: SegmentRecord, spans: Iterable[SpanRecord], tapes: Tapes, resource: dict[str, Any]
) -> Segment:
    """A segment in the worker. It gets a copy of the tapes, since the worker goes on to change and empty them."""
    return _segment(latest, spans, copy.deepcopy(tapes), resource, None)


def _segment(
    latest: SegmentRecord,
    spans: Iterable[SpanRecord],
    tapes: Tapes | StoredTapes,
    resource: dict[str, Any],
    decoder: _FindDecoder | None,
) -> Segment:
    values = SegmentValues(tapes)
    fields = _mapping(restore_with(latest.fields, values.whole))
    if is_received := latest.sender is not None:
        resource = _mapping(restore_with(latest.sender, values.whole))
    return Segment(latest, fields, [_span(span, values, decoder, is_received) for span in spans], resource)


def read_annotation(file: JournalFile, frame: Frame) -> Annotation:
    body = records.decode(frame.body, records.Body)
    record = records.decode(records.decompress(body.record), AnnotationRecord)
    return Annotation(
        rollout_id=frame.trace_id.hex(),
        span_id=f"{record.span_id:016x}",
        time_ns=record.written_ns,
        fields=_mapping(restore(record.fields, StoredTapes(body.chunks))),
        project_name=record.project_name,
        resource=file.writer.resource if file.writer else {},
    )


def assemble(rollout_id: str, segments: Sequence[Segment], annotations: Iterable[Annotation] = ()) -> Trajectory:
    """Join a rollout's segments. The one that holds the root speaks for the rollout."""
    ordered = sorted(segments, key=_authority)
    main = ordered[-1]
    # A span may be here several times: sent again, or both in a node's journal and in a receiver's.
    by_origin = sorted(ordered, key=lambda segment: not segment.is_received)
    latest = {span.span_id: span for segment in by_origin for span in segment.spans}
    received = [span for s in by_origin if s.is_received for span in s.spans if latest[span.span_id] is span]
    # Another SDK may have put the tags on one span and the reward on another.
    fields = {name: value for s in ordered if s.is_received and main.is_received for name, value in s.fields.items()}
    trajectory = build_trajectory(
        rollout_id,
        project_name=main.latest.project_name,
        tags=main.latest.tags,
        group_id=main.latest.group_id,
        fields=fields | main.fields,
        spans=latest.values(),
        annotations=annotations,
        resource=main.resource,
        context=main.latest.context,
        conversations_of=unpack_spans(received).read if received else Conversations,
    )
    trajectory.run_directory = main.run_directory
    return trajectory


def _authority(segment: Segment) -> tuple[bool, bool, bool, int]:
    has_root = any(span.parent_id is None for span in segment.spans)
    return segment.names_a_rollout, has_root, not segment.is_received, segment.latest.written_ns


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {} if value is None else {"value": value}


def _span(record: SpanRecord, values: SegmentValues, decoder: _FindDecoder | None, is_received: bool) -> Span:
    details = msgspec.convert(restore(record.details, values.tapes), _Details) if record.details else _NO_DETAILS
    is_received_op = is_received and details.scope is None
    fields = {
        "span_id": record.span_id.to_bytes(8, "big").hex(),
        "parent_id": None if record.parent_id is None else record.parent_id.to_bytes(8, "big").hex(),
        "name": record.name,
        "kind": record.kind or "",
        "start_ns": record.start_ns,
        "end_ns": record.end_ns,
        "outcome": semconv.RUNNING if record.end_ns is None else record.outcome or semconv.OK,
        "error": None if record.error is None else str(restore(record.error, values.tapes)),
        "attributes": {} if record.attributes is None else _attributes(record.attributes, values, is_received_op),
        "input_messages": [],
        "output_messages": [],
        "events": details.events.copy(),
        "links": details.links.copy(),
        "scope": details.scope,
        "otel_kind": details.kind,
        "tokenizer": record.tokenizer,
    }
    stored = StoredValues(
        _mapping(values.lazy(record.inputs)),
        functools.partial(values.lazy, record.outputs),
        _text(record.text, values) if record.text else None,
        functools.partial(decoder, record.tokenizer) if decoder and record.tokenizer else None,
    )
    return stored_span(fields, stored)


def _attributes(captured: Captured, values: SegmentValues, is_received_op: bool) -> dict[str, Any]:
    """Large messages on a received span stay lazy. They are only ever parsed, and their text would double them."""
    packed = _mapping(captured).get(semconv.INPUT_MESSAGES) if is_received_op else None
    if not (isinstance(packed, Ext) and is_ours(captured)):
        return _mapping(restore_with(captured, values.whole))
    others = restore_with(captured | {semconv.INPUT_MESSAGES: None}, values.whole)
    return _mapping(others) | {semconv.INPUT_MESSAGES: values.lazy(packed)}


def _text(captured: Captured, values: SegmentValues) -> Text:
    """What the worker decoded. The prompt stays lazy, since each one repeats the one before."""
    prompt, *rest = values.lazy(captured)
    is_lazy = isinstance(prompt, LazyText)
    text = msgspec.convert([None if is_lazy else prompt, *plain(rest)][: len(Text._fields)], Text)
    return text._replace(prompt=prompt)
