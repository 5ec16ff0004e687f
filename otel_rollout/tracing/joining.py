"""Finds the rollout that a new span belongs to."""

from __future__ import annotations

from collections.abc import Mapping

from opentelemetry import context as otel_context
from opentelemetry import trace

from otel_rollout._base import semconv
from otel_rollout._base.guard import contain
from otel_rollout.tracing import lifecycle, state, tags
from otel_rollout.tracing.call import Call
from otel_rollout.tracing.recording import Recording, Scope, recording_of


def start_call(
    name: str,
    kind: str | None,
    inputs: Mapping[str, object] | None = None,
    *,
    owner: object = None,
    parent: Scope | None = None,
    start_ns: int | None = None,
    may_start_trace: bool = True,
) -> Call | None:
    """Open a span under `parent`, by default the current one. None where nothing is to be recorded."""
    try:
        scope = parent or current_scope()
        if scope is state.SILENCED or is_suppressed():
            return None
        if scope is not None:
            return Call(scope.recording, scope, name, kind, inputs, owner=owner, start_ns=start_ns)
        session = lifecycle.active_session()
        if session is None or not may_start_trace or not session.admits_lone_call():
            return None
        lifecycle.join_providers(session)
        recording = Recording(session, {semconv.VALIDATE: False}, None)
        return Call(recording, None, name, kind, inputs, owner=owner, start_ns=start_ns)
    except Exception as error:
        contain(error, "start a span", lost=True)
        return None


def is_suppressed() -> bool:
    """True inside OpenTelemetry's `suppress_instrumentation()`, which sets this key."""
    return bool(otel_context.get_current().get(otel_context._SUPPRESS_INSTRUMENTATION_KEY))


def current_scope() -> Scope | state.Silenced | None:
    scope = state.current.get()
    if scope is state.SILENCED or (scope is not None and not scope.recording.session.is_inherited):
        return scope
    # The program may have carried the OpenTelemetry context alone, to a thread or from another process.
    context = otel_context.get_current()
    span = trace.get_current_span(context)
    session = lifecycle.active_session() if span.get_span_context().is_valid else None
    recording = recording_of(session, context) if session else None
    if recording is None:
        return None
    return Scope(recording, span, context, tags.handover(context) if span.get_span_context().is_remote else None)


def remote_scope(context: otel_context.Context) -> Scope | None:
    """The scope for headers that the program has asked us to resume. A bare `traceparent` is enough."""
    session, span = lifecycle.active_session(), trace.get_current_span(context)
    if session is None or not span.get_span_context().is_valid:
        return None
    lifecycle.join_providers(session)
    recording = recording_of(session, context) or Recording(session, {}, None, span.get_span_context().trace_id)
    # The baggage stays behind: an instrumented HTTP client would send it on to whatever it calls.
    return Scope(recording, span, trace.set_span_in_context(span, otel_context.Context()), tags.handover(context))
