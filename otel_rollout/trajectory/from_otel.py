"""OpenTelemetry spans as a `Trajectory`: the way back from `to_otel`, for the receiver and for span processors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from otel_rollout._base import semconv
from otel_rollout._base.jsontext import from_json
from otel_rollout.trajectory.attributes import Identity, read_annotation_fields, read_fields, read_identity
from otel_rollout.trajectory.build import build_trajectory
from otel_rollout.trajectory.model import Annotation, Event, Span, Trajectory
from otel_rollout.trajectory.received_spans import unpack_spans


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
