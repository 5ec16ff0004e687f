"""One open span of ours: the recording core that every wrapper and the rollout scope share."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import re
import time
import traceback
from collections.abc import Mapping
from contextvars import Token
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan

from otel_rollout._base import semconv
from otel_rollout._base.guard import contain, describe, warn_once
from otel_rollout._base.jsontext import valid_unicode
from otel_rollout.capture.copying import ValueStore
from otel_rollout.capture.repeats import GATHERED, NEW
from otel_rollout.journal.counters import Counters
from otel_rollout.journal.records import SpanRecord
from otel_rollout.journal.values import restore
from otel_rollout.tracing import state
from otel_rollout.tracing.interruptions import AbandonedCall
from otel_rollout.tracing.lazy_span import LazySpan
from otel_rollout.tracing.provider import ROOT_TRACE_STATE, SPAN_KEY
from otel_rollout.tracing.recording import Recording, Scope
from otel_rollout.tracing.span_details import copy_span_details, error_text
from otel_rollout.tracing.tags import to_trace_state
from otel_rollout.tracing.tokenizer_store import KnownTokenizer
from otel_rollout.trajectory.genai import model_attributes
from otel_rollout.trajectory.span_text import decode_text, has_token_ids

_CANCELLATIONS = (
    asyncio.CancelledError,
    concurrent.futures.CancelledError,
    GeneratorExit,
    KeyboardInterrupt,
    SystemExit,
)
# Timeouts are known by name, since each HTTP client, `subprocess` and Ray has its own, with no base in common.
_TIMEOUT_NAME = re.compile(r"Timed?[Oo]ut")
_MAX_STACK_FRAMES = 50

Entered = tuple[Token[Any], Any]
"""What `leave` needs to undo an `enter`."""


class Call(Scope):
    """A traced call, or a rollout's root, from its start until `end`."""

    __slots__ = ("__weakref__", "_ended", "_plain_inputs", "_watch", "record")

    def __init__(
        self,
        recording: Recording,
        parent: Scope | None,
        name: str,
        kind: str | None,
        inputs: Mapping[str, object] | None = None,
        *,
        owner: object = None,
        start_ns: int | None = None,
    ) -> None:
        """Opens a span under `parent`, or with None the root. `owner` may have a `.tokenizer`."""
        session = recording.session
        settings = session.settings
        self.recording, self.has_children, self._ended = recording, False, False
        self.tokenizer = self.handover = None
        if recording.token2text:
            self.tokenizer = session.tokenizer_for(owner) or (parent.tokenizer if parent else None)
            recording.tokenizer = self.tokenizer or recording.tokenizer
        captured = self._plain_inputs = None
        recording.expect_call()
        if inputs and settings.capture_content:
            captured = recording.store.capture(inputs)
        elif inputs:
            self._plain_inputs = self._plain(inputs)
        self.record = record = SpanRecord(0, None, name, kind, start_ns or time.time_ns(), captured)
        self._start_span(parent)
        if captured and self.tokenizer is not None:
            record.tokenizer = self.tokenizer.content_hash
            if record.tokenizer is None:
                self._decode(self.tokenizer)
        self._watch: AbandonedCall | None = recording.begin_call(self, record, self.span)

    def disown(self) -> None:
        """Say that something else will end this call even if the program drops it."""
        self._watch = None
        self.recording.stop_watching(self.record.span_id)

    @property
    def is_over(self) -> bool:
        """Whether the span has ended, by `end` or because the call was dropped."""
        return self._ended or self.record.span_id not in self.recording.contents.open_spans

    def hold(self) -> None:
        """Store the span as finished now. It stays open for fields and tags until `end`, which keeps this end time."""
        if not self.is_over and not self.recording.session.is_inherited:
            self.recording.store_as_finished(self.record, self.record.end_ns or time.time_ns())

    def set_attributes(self, attributes: Mapping[str, object]) -> None:
        """Cheaper than the SDK span's own method, and takes any value."""
        self.record.attributes = (self.record.attributes or {}) | self.recording.store.capture(attributes)

    def set_outcome(self, outcome: str, reason: object = None) -> None:
        self.record.outcome = outcome
        if reason is not None and self.recording.session.settings.capture_content:
            text = describe(reason) if isinstance(reason, BaseException) else str(reason)
            self.record.error = error_text(self.recording, text)

    def capture(self, value: object) -> Any:
        """A snapshot for `end(captured=True)`, of something that may change before the call ends."""
        return (
            self.recording.store.capture(value)
            if self.recording.session.settings.capture_content
            else self._plain(value)
        )

    def end(
        self,
        result: object = None,
        error: BaseException | None = None,
        *,
        end_ns: int | None = None,
        captured: bool = False,
    ) -> None:
        recording = self.recording
        if self._ended or self.span_id not in recording.contents.open_spans or recording.session.is_inherited:
            return
        end_ns, postponed = end_ns or self.record.end_ns or time.time_ns(), recording.session.postponed
        if postponed.must_wait():
            postponed.append(functools.partial(self.end, result, error, end_ns=end_ns, captured=captured))
            return
        self._ended = True
        if self._watch is not None and self._watch.is_released() and not self._watch.claim():
            return
        try:
            try:
                if error is not None:
                    self._note_error(error)
                self._note_result(result, captured)
                span = self.span
                if (type(span) is not LazySpan or span.is_built) and isinstance(span, ReadableSpan):
                    copy_span_details(recording, span, self.record)
            finally:
                recording.finish(self.record, end_ns, self.span)
        except Exception as failure:
            contain(failure, "record a span", lost=True)
        self._watch = None
        if postponed:
            postponed.run()

    def _start_span(self, parent: Scope | None) -> None:
        """Gives the record its ids, and the root gives the recording its trace id."""
        recording, session, record = self.recording, self.recording.session, self.record
        ambient = context = otel_context.get_current()
        enclosing: Any = ambient.get(SPAN_KEY)
        links = None
        if parent is not None:
            parent.has_children, record.parent_id = True, parent.span_id
            if enclosing is not parent.span and self._is_foreign_parent(enclosing):
                record.parent_id = enclosing.get_span_context().span_id
            else:
                context = parent.context
                if parent.handover:
                    record.attributes = {semconv.HANDOVER: parent.handover}
        elif enclosing is not None and enclosing.get_span_context().is_valid:
            links = [trace.Link(enclosing.get_span_context())]
        if session.user_provider or links:
            if parent is None:
                context = otel_context.Context({ROOT_TRACE_STATE: to_trace_state(recording.contents.tags)})
            # The journal stores the tags once for the whole rollout, but the user's processors see each span alone.
            attributes = recording.shared_attributes() if session.user_provider else None
            self.span = session.tracer.start_span(
                record.name, context, attributes=attributes, links=links, start_time=record.start_ns
            )
            trace_id, record.span_id = self.span.get_span_context()[:2]
        else:
            ids = session.tracer.id_generator
            trace_id, record.span_id = 0 if parent else ids.generate_trace_id(), ids.generate_span_id()
            self.span = LazySpan(session.tracer, recording.contents, record)
        if parent is None:
            recording.set_trace_id(trace_id)
        self.span_id, self.context = record.span_id, otel_context.Context(ambient | {SPAN_KEY: self.span})

    def _is_foreign_parent(self, enclosing: trace.Span | None) -> bool:
        """Whether another library opened a span between our parent and us."""
        if enclosing is None or type(enclosing) is LazySpan:
            return False
        record = self.recording.contents.open_spans.get(enclosing.get_span_context().span_id)
        return record is not None and record.details is not None and "scope" in record.details

    def _note_error(self, error: BaseException) -> None:
        recording, error_type = self.recording, valid_unicode(type(error).__qualname__)
        self.record.error = error_type
        timed_out = any(_TIMEOUT_NAME.search(base.__name__) for base in type(error).__mro__)
        self.set_outcome(semconv.CANCELLED if timed_out or isinstance(error, _CANCELLATIONS) else semconv.ERROR, error)
        self.record.attributes = (self.record.attributes or {}) | {semconv.ERROR_TYPE: error_type}
        event = {"exception.type": error_type}
        if recording.session.settings.capture_content:
            stack = "".join(traceback.format_exception(type(error), error, error.__traceback__, -_MAX_STACK_FRAMES))
            event["exception.message"] = error_text(recording, describe(error).partition(": ")[2])
            event["exception.stacktrace"] = valid_unicode(recording.session.rules.clean(stack))
        self.span.add_event("exception", event)

    def _note_result(self, result: object, captured: bool) -> None:
        recording, record = self.recording, self.record
        if not recording.session.settings.capture_content:
            outputs = self._plain(result)
            record.attributes = model_attributes(self._plain_inputs or {}, outputs) | (record.attributes or {})
        elif result is None:
            return
        else:
            origin = GATHERED if self.has_children else NEW
            record.outputs = outputs = result if captured else recording.store.capture(result, origin)
            if recording.token2text:
                tokenizer = self.tokenizer or recording.tokenizer
                record.tokenizer = tokenizer.content_hash if tokenizer else None
                if record.tokenizer is None:
                    self._decode(tokenizer)
        # verl's loops return their score.
        if type(outputs) is dict and type(outputs.get("reward_score")) in (int, float):
            recording.set_returned_reward(outputs["reward_score"])

    def _plain(self, value: object) -> Any:
        """A plain copy that is never stored, to count tokens in while content capture is off."""
        session = self.recording.session
        scratch = ValueStore(session.rules, Counters(), session.lock, keeps_bulk=False)
        return restore(scratch.capture(value), scratch.tapes)

    def _decode(self, tokenizer: KnownTokenizer | None) -> None:
        """Decode the call's ids now, since no reader will have the tokenizer."""
        recording, record = self.recording, self.record
        if tokenizer is None and (recording.session.lacks_tokenizer or not recording.session.settings.token2text):
            return
        inputs, outputs = recording.restore(record.inputs) or {}, recording.restore(record.outputs)
        if tokenizer is not None and tokenizer.decoder is not None:
            text = decode_text(inputs, outputs, recording.decoder(tokenizer.decoder))
            record.text = text and [recording.store.capture(part) for part in text]
        elif has_token_ids(inputs, outputs):
            recording.session.lacks_tokenizer = True
            warn_once(
                "no tokenizer",
                f"token2text is on, but {record.name} has token ids and no tokenizer, so they stay undecoded. "
                "Pass tokenizer= to init, set OTEL_ROLLOUT_TOKENIZER, or give the traced object a .tokenizer.",
            )


def enter(scope: Scope | state.Silenced | None) -> Entered:
    attached = otel_context.attach(scope.context) if isinstance(scope, Scope) else None
    return state.current.set(scope), attached


def leave(entered: Entered) -> None:
    try:
        state.current.reset(entered[0])
    except ValueError:
        return  # Closed from another task or by the garbage collector, whose context we never changed.
    if type(attached := entered[1]) is Token:
        attached.var.reset(attached)  # `detach` would swallow what a signal handler raises meanwhile.
    elif attached is not None:
        otel_context.detach(attached)


class within:
    """Makes a scope current in a `with` block. Not a `contextmanager`, which cannot pass on a frozen exception."""

    def __init__(self, scope: Scope | state.Silenced | None) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._entered = enter(self._scope)

    def __exit__(self, *exception: object) -> None:
        leave(self._entered)
