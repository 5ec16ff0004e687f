"""Takes spans that other instrumentation opens inside a rollout into that rollout."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable

from opentelemetry import context as otel_context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider

from otel_rollout._base import semconv
from otel_rollout._base.guard import contain
from otel_rollout._base.jsontext import valid_unicode
from otel_rollout.journal.records import SpanRecord
from otel_rollout.tracing import state
from otel_rollout.tracing.recording import Recording, Scope, recording_of
from otel_rollout.tracing.session import Session
from otel_rollout.tracing.span_details import copy_span_details
from otel_rollout.tracing.tags import TRACE_STATE_KEY, handover

_joined: weakref.WeakSet[TracerProvider] = weakref.WeakSet()


def join_provider(provider: object, active_session: Callable[[], Session | None]) -> None:
    """A processor cannot be removed again, so each provider gets one that serves every session."""
    if isinstance(provider, TracerProvider) and provider not in _joined:
        _joined.add(provider)
        provider.add_span_processor(RolloutSpanProcessor(active_session))


def _scope_name(span: ReadableSpan) -> str:
    return span.instrumentation_scope.name if span.instrumentation_scope else ""


class RolloutSpanProcessor(SpanProcessor):
    """Records another library's span if its parent is in a rollout."""

    def __init__(self, active_session: Callable[[], Session | None]) -> None:
        self._active_session = active_session
        self._open: dict[tuple[int, int], tuple[Recording, SpanRecord]] = {}

    def on_start(self, span: Span, parent_context: otel_context.Context | None = None) -> None:
        if state.off or span.parent is None or _scope_name(span) == semconv.SCOPE:
            return
        try:
            # In a tool server, this span may be the first thing to record, and so starts the session.
            is_from_rollout = TRACE_STATE_KEY in (span.parent.trace_state or ())
            session, scope = self._active_session() if is_from_rollout else state.session, state.current.get()
            if session is None:
                return
            if not (isinstance(scope, Scope) and scope.recording.contents.trace_id == span.parent.trace_id):
                scope = None
            recording = scope.recording if scope else recording_of(session, parent_context)
            if recording is None or recording.session is not session:
                return
            span.set_attributes(recording.shared_attributes())
            start_ns = span.start_time or time.time_ns()
            record = SpanRecord(span.context.span_id, span.parent.span_id, valid_unicode(span.name), None, start_ns)
            if span.parent.is_remote and (times := (scope and scope.handover) or handover(parent_context)):
                record.attributes = {semconv.HANDOVER: times}
            copy_span_details(recording, span, record, _scope_name(span))
            recording.begin(record)
            self._open[span.context.trace_id, span.context.span_id] = (recording, record)
        except Exception as error:
            contain(error, "record another library's span", lost=True)

    def on_end(self, span: ReadableSpan) -> None:
        found = self._open.pop((span.context.trace_id, span.context.span_id), None)
        if found is None or found[0].session.is_inherited:
            return
        recording, record = found
        try:
            try:
                copy_span_details(recording, span, record, _scope_name(span))
            finally:
                recording.finish(record, span.end_time or time.time_ns(), None)
        except Exception as error:
            contain(error, "record another library's span", lost=True)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True
