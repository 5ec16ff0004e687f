"""OpenTelemetry spans as a `Trajectory`: the way back from `to_otel`, for the receiver and for span processors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from otel_rollout._base import semconv
from otel_rollout._base.guard import contain
from otel_rollout._base.jsontext import from_json
from otel_rollout.trajectory.attributes import Identity, read_annotation_fields, read_fields, read_identity
from otel_rollout.trajectory.build import build_trajectory
from otel_rollout.trajectory.decoding import decoder_from_json
from otel_rollout.trajectory.exported_threads import ExportedThreads
from otel_rollout.trajectory.model import Annotation, Event, Span, StoredValues, Trajectory
from otel_rollout.trajectory.repeated_ids import RepeatedIds
from otel_rollout.trajectory.span_text import TextDecoder


def unpack_spans(spans: Sequence[Span]) -> ExportedThreads:
    """Move what the span contract puts in attributes back into the spans' own fields, and return their conversation."""
    for span in spans:
        span.received_attributes = dict(span.attributes)
    threads, numbers = ExportedThreads(spans), RepeatedIds()
    vocabulary = next(filter(None, (span.attributes.get(semconv.VOCABULARY) for span in spans)), None)
    find_decoder = functools.cache(functools.partial(_decoder, vocabulary)) if vocabulary else None
    for span in sorted(spans, key=lambda span: span.start_ns):
        given = span.attributes
        span.kind = given[semconv.KIND] if given.get(semconv.KIND) in semconv.KINDS else ""
        span.outcome = given[semconv.OUTCOME] if given.get(semconv.OUTCOME) in semconv.OUTCOMES else span.outcome
        # `to_otel` puts the outcome where a failed span has no message and no type of error.
        span.error = None if span.error == span.outcome else span.error
        span.error = str(given[semconv.REASON]) if semconv.REASON in given else span.error
        # Another library's tool span keeps its payload in its attributes, where the dialects read it.
        is_our_tool = span.scope is None or semconv.KIND in given
        names = ((semconv.INPUTS, semconv.TOOL_ARGUMENTS), (semconv.OUTPUTS, semconv.TOOL_RESULT))
        inputs, outputs = (from_json(given.get(own, given.get(tool) if is_our_tool else None)) for own, tool in names)
        inputs = inputs if isinstance(inputs, dict) else {} if inputs is None else {"input": inputs}
        if span.kind == semconv.LLM:
            inputs, outputs = numbers.restore(inputs, (span.name, "in")), numbers.restore(outputs, (span.name, "out"))
        span.restore_on_use(StoredValues(inputs, itertools.repeat(outputs).__next__, None, find_decoder))
        moved = (*semconv.TAGS, *((semconv.TOOL_ARGUMENTS, semconv.TOOL_RESULT) if span.scope is None else ()))
        span.attributes = {
            name: value
            for name, value in given.items()
            if name in (semconv.CLOSED_EARLY, semconv.HANDOVER)
            or not (
                name.startswith(semconv.PREFIX) or name in moved or (name, value) == (semconv.ERROR_TYPE, span.outcome)
            )
        }
        threads.keep_attributes(span)
    return threads


def _decoder(vocabulary: object) -> TextDecoder | None:
    try:
        decoder = decoder_from_json(str(vocabulary).encode())
        decoder.redact_patterns = from_json(vocabulary).get("redact") is not False
    except Exception as error:
        contain(error, "read the vocabulary that came with a rollout's token ids")
        return None
    return TextDecoder(decoder)


def is_annotation(span: ReadableSpan) -> bool:
    return bool((span.attributes or {}).get(semconv.ANNOTATION))


def annotation_from_otel(span: ReadableSpan, default_project: str) -> Annotation:
    attributes = _attributes(span.attributes)
    return Annotation(
        rollout_id=f"{span.context.trace_id:032x}",
        span_id=f"{span.context.span_id:016x}",
        time_ns=span.start_time or 0,
        fields=read_annotation_fields(attributes),
        project_name=attributes.get(semconv.PROJECT_NAME, default_project),
        resource=_attributes(span.resource.attributes),
    )


def trajectory_from_otel(spans: Sequence[ReadableSpan], default_project: str) -> Trajectory:
    """`spans` share a trace id. They need not be ours, and the root may be missing."""
    main = next((span for span in spans if span.parent is None), spans[0])
    attributes, resource = _attributes(main.attributes), _attributes(main.resource.attributes)
    identities = (read_identity(span.attributes or {}, resource, default_project) for span in (main, *spans))
    identity = next(filter(None, identities), Identity(default_project, attributes, None))
    context = from_json(attributes.get(semconv.CONTEXT))
    restored = list(map(_span, spans))
    for span in restored:
        span.is_trimmed = semconv.KIND in span.attributes
    return build_trajectory(
        f"{main.context.trace_id:032x}",
        project_name=identity.project_name,
        tags=identity.tags,
        group_id=identity.group_id,
        fields=read_fields(attributes) if main.parent is None else {},
        conversations_of=unpack_spans(restored).read,
        spans=restored,
        resource=resource,
        context=context if isinstance(context, dict) else None,
    )


def _attributes(attributes: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in (attributes or {}).items()}


def _span(span: ReadableSpan) -> Span:
    failed = span.status.status_code is StatusCode.ERROR
    scope = span.instrumentation_scope.name if span.instrumentation_scope else ""
    return Span(
        span_id=f"{span.context.span_id:016x}",
        parent_id=f"{span.parent.span_id:016x}" if span.parent else None,
        name=span.name,
        kind="",
        start_ns=span.start_time or 0,
        end_ns=span.end_time,
        outcome=semconv.ERROR if failed else semconv.OK,
        error=span.status.description if failed else None,
        attributes=_attributes(span.attributes),
        events=[Event(event.name, event.timestamp, _attributes(event.attributes)) for event in span.events],
        links=[(f"{link.context.trace_id:032x}", f"{link.context.span_id:016x}") for link in span.links],
        scope=None if scope == semconv.SCOPE else scope,
        otel_kind=span.kind.name,
    )
