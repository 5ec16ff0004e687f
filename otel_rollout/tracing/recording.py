"""One rollout's spans in one process, from their start until the outputs have them."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace

from otel_rollout._base import semconv
from otel_rollout._base.groups import apply_tags
from otel_rollout._base.guard import contain
from otel_rollout.journal.assembly import assemble, restore_segment
from otel_rollout.journal.records import Captured, SpanRecord, Tag
from otel_rollout.journal.values import restore
from otel_rollout.tracing.interruptions import AbandonedCall
from otel_rollout.tracing.outputs import Contents
from otel_rollout.tracing.session import Session
from otel_rollout.tracing.tags import from_context
from otel_rollout.tracing.tokenizer_store import KnownTokenizer
from otel_rollout.trajectory.attributes import shared_attributes
from otel_rollout.trajectory.decoding import Decoder
from otel_rollout.trajectory.model import merge_fields
from otel_rollout.trajectory.span_text import TextDecoder

_with_open_spans: dict[tuple[Session, int], Recording] = {}


def recording_of(session: Session, context: otel_context.Context | None) -> Recording | None:
    """The rollout that the context's span belongs to, here or in the process that sent the context."""
    span = trace.get_current_span(context).get_span_context()
    recording = _with_open_spans.get((session, span.trace_id))
    if recording is not None or not span.is_remote or (tags := from_context(context)) is None:
        return recording
    group_id, project_name = tags.pop("group_id", None) or session.group_id_for(tags), tags.pop("project_name", None)
    return Recording(session, tags, str(group_id) if group_id else None, span.trace_id, str(project_name or ""))


class Recording:
    """Owns what this process records of one rollout, and tells the session's outputs of each change.

    A segment ends when the root does or, in a process that holds no root, whenever no span is open.
    """

    def __init__(
        self,
        session: Session,
        tags: Mapping[str, Tag],
        group_id: str | None,
        trace_id: int = 0,
        project_name: str = "",
    ) -> None:
        """Without `trace_id`, the root gives it when it begins."""
        settings = session.settings
        self.session, self.store = session, session.new_store()
        tags = {semconv.EXPERIMENT_NAME: settings.experiment_name, **tags}
        project_name = project_name or settings.project_name
        self.contents = Contents(trace_id, project_name, tags, group_id, _trainer_context(session), self.store)
        self.token2text = bool(settings.token2text)
        self.tokenizer: KnownTokenizer | None = None
        self._decoders: dict[int, TextDecoder] = {}
        self._root_is_open = False
        self._calls_starting = 0
        self._watched: dict[int, AbandonedCall] = {}
        self._before_root_ends: dict[int, weakref.WeakMethod[Callable[[], None]]] = {}
        self._finished: list[tuple[SpanRecord, trace.Span | None]] = []

    def shared_attributes(self) -> dict[str, Any]:
        return shared_attributes(self.contents.tags, self.contents.project_name, self.contents.group_id)

    def decoder(self, decoder: Decoder) -> TextDecoder:
        return self._decoders.setdefault(id(decoder), TextDecoder(decoder))

    def restore(self, value: Captured) -> Any:
        return restore(value, self.store.tapes)

    def set_trace_id(self, trace_id: int) -> None:
        """The root calls this as it begins."""
        self._root_is_open, self.contents.trace_id = True, trace_id

    def expect_call(self) -> None:
        """A call is about to capture its inputs, so the tapes must be kept even if the last open span ends."""
        with self.session.lock:
            self._calls_starting += 1

    def begin_call(self, call: object, record: SpanRecord, span: trace.Span) -> AbandonedCall:
        """Follows `expect_call`. If `call` is dropped before it ends, the span is ended for it."""
        watch = AbandonedCall(call, self.session.postponed.append)
        watch.endings = [functools.partial(self._end_abandoned, record, span)]
        with self.session.lock:
            self._calls_starting -= 1
            self._watched[record.span_id] = watch
            self.begin(record)
        return watch

    def begin(self, record: SpanRecord) -> None:
        session, contents = self.session, self.contents
        with session.lock:
            if not contents.open_spans:
                _with_open_spans[session, contents.trace_id] = self
                session.background.start()
            contents.open_spans[record.span_id] = record
            for output in session.outputs:
                output.on_change(contents, record)

    def stop_watching(self, span_id: int) -> None:
        self._watched.pop(span_id, None)

    def before_root_ends(self, span_id: int, action: weakref.WeakMethod[Callable[[], None]]) -> None:
        """Give an open span a last chance to end within the rollout."""
        self._before_root_ends[span_id] = action

    def set_fields(self, fields: Mapping[str, Captured]) -> None:
        """Those that name a tag or the group change that."""
        contents = self.contents
        with self.session.lock:
            tags, group_id, others = apply_tags(contents.project_name, contents.tags, contents.group_id, fields)
            contents.tags, contents.group_id = tags, group_id
            merge_fields(contents.fields, others)
            if contents.open_spans:
                self._report(None)

    def set_returned_reward(self, reward: float) -> None:
        self.contents.returned_reward = reward

    def store_as_finished(self, record: SpanRecord, end_ns: int) -> None:
        """Have the outputs store an open span as if it had ended, so that a crash does not leave it interrupted."""
        with self.session.lock:
            record.end_ns = end_ns
            self._report(record)
            for output in self.session.outputs:
                output.write_open(self.contents)

    def finish(self, record: SpanRecord, end_ns: int, span: trace.Span | None) -> None:
        """`span` is ours to end. If an output takes whole rollouts, that waits for the end of the segment."""
        session, contents = self.session, self.contents
        self._before_root_ends.pop(record.span_id, None)
        if record.parent_id is None:
            for reference in list(self._before_root_ends.values()):
                if (action := reference()) is not None:
                    action()
        if span is not None and not session.builds_rollouts:
            span.end(end_ns)
        with session.lock:
            record.end_ns = end_ns
            for output in session.outputs:
                output.on_change(contents, record)
            contents.open_spans.pop(record.span_id, None)
            self._watched.pop(record.span_id, None)
            if session.builds_rollouts:
                self._finished.append((record, span))
            if record.parent_id is None:
                self._root_is_open = False
            elif self._root_is_open or contents.open_spans:
                return
            finished, self._finished = self._finished, []
            if not contents.open_spans:
                _with_open_spans.pop((session, contents.trace_id), None)
            for output in session.outputs:
                output.on_segment_end(contents)
            if self.store.tapes.was_trimmed:
                # The next segment cannot refer to bytes that only this one holds.
                self.store.forget_places()
        if finished:
            self._build_rollout(finished)
        with session.lock:
            if not (contents.open_spans or self._calls_starting or self._finished):
                # A later segment would otherwise write all this again, and the user may keep the rollout object.
                contents.fields = {}
                self.store.forget_places()
                self.store.tapes.forget()

    def _report(self, record: SpanRecord | None) -> None:
        for output in self.session.outputs:
            output.on_change(self.contents, record)

    def _build_rollout(self, finished: list[tuple[SpanRecord, trace.Span | None]]) -> None:
        session, contents = self.session, self.contents
        try:
            records = [record for record, _ in finished]
            segment = restore_segment(contents.as_record([]), records, self.store.tapes, session.resource)
            rollout = assemble(f"{contents.trace_id:032x}", [segment])
            spans = {f"{record.span_id:016x}": span for record, span in finished if span is not None}
            for output in session.outputs:
                output.on_rollout(rollout, spans)
        finally:
            for record, span in finished:
                if span is not None:
                    span.end(record.end_ns)

    def _end_abandoned(self, record: SpanRecord, span: trace.Span) -> None:
        if self.session.is_inherited or record.span_id not in self._watched:
            return
        if record.end_ns is None and record.outcome is None:
            record.outcome, record.error = semconv.CANCELLED, "the program left this call without ending it"
        try:
            self.finish(record, record.end_ns or time.time_ns(), None if getattr(span, "end_time", None) else span)
        except Exception as error:
            contain(error, "record a span", lost=True)


class Scope:
    """A place in a rollout under which calls can open: one of our spans, or a span in another process."""

    __slots__ = ("context", "handover", "has_children", "recording", "span", "span_id", "tokenizer")

    def __init__(
        self, recording: Recording, span: trace.Span, context: otel_context.Context, handover: list[int] | None
    ) -> None:
        self.recording, self.span, self.context = recording, span, context
        self.handover = handover
        """For a span in another process, what `tags.handover` gave when its headers arrived."""
        self.span_id = span.get_span_context().span_id
        self.tokenizer: KnownTokenizer | None = None
        self.has_children = False


def _trainer_context(session: Session) -> dict[str, str]:
    """What the backends want noted with each rollout, such as the trainer's MLflow run."""
    context: dict[str, str] = {}
    for read in session.route.context_readers:
        try:
            context |= read()
        except Exception as error:
            contain(error, "find the trainer's run")
    return context
