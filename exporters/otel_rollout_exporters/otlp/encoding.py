"""Fills OTLP's messages straight from a rollout, which is several times cheaper than going through the SDK's spans."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2

from otel_rollout import Span, Trajectory, __version__
from otel_rollout.backends import Annotation, annotation_attributes, plain_attributes, spans_with_attributes
from otel_rollout_exporters._spans import FAILED_OUTCOMES, as_text
from otel_rollout_exporters.otlp.packing import MAX_REQUEST_BYTES

_OUR_SCOPE = "otel_rollout"
_KINDS = {name.removeprefix("SPAN_KIND_"): number for name, number in trace_pb2.Span.SpanKind.items()}
# The span is sampled, and its parent is known not to be remote.
_FLAGS = 0x101
_SHORT_CHARACTERS = 100
# Protobuf takes a string's UTF-8 in place of the string.
_TEXT = (str, bytes)
_SIZED = frozenset((*_TEXT, tuple))


class _Attributes:
    """A span's attributes. Most are short and recur, and parsing their bytes is cheaper than setting them."""

    __slots__ = ("characters", "others", "short")

    def __init__(self, attributes: dict[str, Any]) -> None:
        """Takes the long ones out of `attributes`."""
        self.others = {
            key: value
            for key, value in attributes.items()
            if type(value) in _SIZED and (len(value) > _SHORT_CHARACTERS or type(value) is tuple)
        }
        for key in self.others:
            del attributes[key]
        self.short = b"".join(itertools.starmap(_encoded, attributes.items()))
        self.characters = len(self.short) + sum(map(len, self.others.values()))


class _Request:
    """A request from one process, to which spans are added under their scopes."""

    def __init__(self, resource: Mapping[str, Any]) -> None:
        self.message, self.characters = ExportTraceServiceRequest(), 0
        self._by_resource = self.message.resource_spans.add()
        self._scopes: dict[str | None, Any] = {}
        _fill(self._by_resource.resource.attributes, plain_attributes(resource))

    def add_span(self, scope: str | None, attributes: _Attributes, **fields: Any) -> Any:
        if scope not in self._scopes:
            described = {"name": as_text(scope)} if scope else {"name": _OUR_SCOPE, "version": __version__}
            self._scopes[scope] = self._by_resource.scope_spans.add(scope=described).spans
        span = self._scopes[scope].add(flags=_FLAGS, **fields)
        span.MergeFromString(attributes.short)
        _fill(span.attributes, attributes.others)
        self.characters += attributes.characters
        return span


def encode_rollout(rollout: Trajectory, *, token_ids: bool) -> Iterator[ExportTraceServiceRequest]:
    """One request, or several where the rollout is too large for one. So only a part of it is in memory at a time."""
    request, trace_id = _Request(rollout.resource), bytes.fromhex(rollout.id)
    for span, given in spans_with_attributes(rollout, token_ids=token_ids, utf8=True):
        attributes = _Attributes(given)
        if request.characters and request.characters + attributes.characters > MAX_REQUEST_BYTES:
            yield request.message
            request = _Request(rollout.resource)
        _add_span(request, trace_id, span, attributes)
    yield request.message


def encode_annotation(annotation: Annotation) -> ExportTraceServiceRequest:
    request, trace_id = _Request(annotation.resource), bytes.fromhex(annotation.rollout_id)
    request.add_span(
        None,
        _Attributes(annotation_attributes(annotation)),
        name="annotate",
        trace_id=trace_id,
        span_id=bytes.fromhex(annotation.span_id),
        # The root's span id is the low half of the trace id, or 1 where that is zero.
        parent_span_id=max(trace_id[8:], (1).to_bytes(8, "big")),
        kind=_KINDS["INTERNAL"],
        start_time_unix_nano=annotation.time_ns,
        end_time_unix_nano=annotation.time_ns,
    )
    return request.message


def _add_span(request: _Request, trace_id: bytes, span: Span, attributes: _Attributes) -> None:
    message = request.add_span(
        span.scope,
        attributes,
        name=as_text(span.name),
        trace_id=trace_id,
        span_id=bytes.fromhex(span.span_id),
        parent_span_id=bytes.fromhex(span.parent_id or ""),
        kind=_KINDS.get(span.otel_kind, _KINDS["INTERNAL"]),
        start_time_unix_nano=span.start_ns,
        end_time_unix_nano=span.end_ns or span.start_ns,
    )
    if span.outcome in FAILED_OUTCOMES:
        message.status.code, message.status.message = (
            trace_pb2.Status.STATUS_CODE_ERROR,
            as_text(span.error or span.outcome),
        )
    for event in span.events:
        added = message.events.add(name=as_text(event.name), time_unix_nano=event.time_ns)
        _fill(added.attributes, plain_attributes(event.attributes))
    for linked_trace, linked_span in span.links:
        message.links.add(trace_id=bytes.fromhex(linked_trace), span_id=bytes.fromhex(linked_span), flags=_FLAGS)


@functools.lru_cache(maxsize=4096, typed=True)
def _encoded(key: str, value: object) -> bytes:
    """A span that has this one attribute and nothing else."""
    span = trace_pb2.Span()
    _fill(span.attributes, {key: value})
    return span.SerializeToString()


def _fill(pairs: Any, attributes: Mapping[str, Any]) -> None:
    add = pairs.add
    for key, value in attributes.items():
        if type(value) in _TEXT:
            add(key=key).value.string_value = value
        else:
            _set(add(key=key).value, value)


def _set(target: Any, value: Any) -> None:
    if isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int):
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, str):
        target.string_value = value
    else:
        target.array_value.SetInParent()
        for item in value:
            _set(target.array_value.values.add(), item)
