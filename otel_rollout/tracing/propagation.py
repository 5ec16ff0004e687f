"""Carries a rollout to another thread or process."""

from __future__ import annotations

import dataclasses
import pickle
import time
from collections.abc import Callable, Mapping
from contextlib import ContextDecorator
from types import CoroutineType
from typing import Any, TypeVar, cast

from opentelemetry import baggage
from opentelemetry import context as otel_context
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_rollout._base.config import Settings
from otel_rollout._base.guard import contain
from otel_rollout.tracing import lifecycle, state, tags
from otel_rollout.tracing.call import Entered, enter, leave, within
from otel_rollout.tracing.joining import current_scope, remote_scope
from otel_rollout.tracing.recording import Scope

F = TypeVar("F", bound=Callable[..., Any])

# These are fixed, because OTEL_PROPAGATORS could choose a format that the other process does not read.
_TRACE_CONTEXT, _BAGGAGE = TraceContextTextMapPropagator(), W3CBaggagePropagator()


def inject() -> dict[str, str]:
    """The current rollout as W3C headers, for `resume` in another process. Empty outside a rollout.

    Call it for each request: the headers hold the time, which orders calls that run where clocks differ.
    """
    try:
        return _headers(None if state.off else current_scope())
    except Exception as error:
        contain(error, "carry a rollout to another process")
        return {}


class resume(ContextDecorator):
    """Make the ops inside this block part of the rollout that `inject` described."""

    def __init__(self, headers: Mapping[str, str] | None) -> None:
        self._headers = headers
        self._entered: Entered | None = None

    def __enter__(self) -> None:
        try:
            scope = _scope_from(self._headers) if self._headers else None
            self._entered = None if scope is None else enter(scope)
        except Exception as error:
            contain(error, "resume a rollout from another process")

    def __exit__(self, *exception: object) -> None:
        if self._entered is not None:
            leave(self._entered)

    def _recreate_cm(self) -> resume:
        return resume(self._headers)


def carry(function: F) -> F:
    """The function, bound to the current rollout, for a thread pool or a process pool."""
    scope = None if state.off else current_scope()
    return function if scope is None else cast("F", _Carried(function, scope))


def _headers(scope: Scope | state.Silenced | None) -> dict[str, str]:
    headers: dict[str, str] = {}
    if scope is None:
        return headers
    facts = tags.UNSAMPLED
    if isinstance(scope, Scope):
        _TRACE_CONTEXT.inject(headers, scope.context)
        contents = scope.recording.contents
        # The time is by the clock of the span that `traceparent` names, which a relay has not recorded itself.
        sent_ns = scope.handover[0] if scope.handover else time.time_ns()
        facts = tags.to_baggage(contents.tags, contents.group_id, contents.project_name, sent_ns)
    _BAGGAGE.inject(headers, baggage.set_baggage(tags.BAGGAGE_KEY, facts, otel_context.Context()))
    return headers


def _scope_from(headers: Mapping[str, str]) -> Scope | state.Silenced | None:
    lowered = {name.lower(): value for name, value in headers.items()}
    context = _BAGGAGE.extract(lowered, otel_context.Context())
    if baggage.get_baggage(tags.BAGGAGE_KEY, context) == tags.UNSAMPLED:
        return state.SILENCED
    return remote_scope(_TRACE_CONTEXT.extract(lowered, context))


class _Carried:
    """A function that runs inside the scope in which `carry` was called, also after pickling."""

    def __init__(self, function: Callable[..., Any], scope: Scope | state.Silenced | None) -> None:
        self.__wrapped__, self._scope = function, scope

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with within(self._scope):
            result = self.__wrapped__(*args, **kwargs)
        return self._awaited(result) if type(result) is CoroutineType else result

    async def _awaited(self, coroutine: Any) -> Any:
        with within(self._scope):
            return await coroutine

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self._scope.recording.session.settings if isinstance(self._scope, Scope) else None
        return _arrive, (self.__wrapped__, _headers(self._scope), settings and _portable(settings))


def _portable(settings: Settings) -> Settings | None:
    """The settings for a spawned process, which never ran the parent's `init`."""
    settings = dataclasses.replace(settings, tokenizer=settings.tokenizer if type(settings.tokenizer) is str else None)
    try:
        pickle.dumps(settings)
    except Exception as error:
        # Recording without the redactor would store what the user wanted hidden.
        contain(error, "send the redactor to another process, which therefore needs its own init")
        return None
    return settings


def _arrive(function: Callable[..., Any], headers: dict[str, str], settings: Settings | None) -> Callable[..., Any]:
    try:
        if settings is not None and lifecycle.active_session() is None:
            lifecycle.start(settings)
        return _Carried(function, _scope_from(headers))
    except Exception as error:
        contain(error, "resume a rollout from another process")
        return function
