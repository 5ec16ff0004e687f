"""Packs encoded spans into requests by their size before compression, which is what receivers limit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_rollout.backends import batch_by_bytes
from otel_rollout_exporters.otlp import cutting

# Under a receiver's 4 MiB, with room for what a collector adds before its own next hop.
MAX_REQUEST_BYTES = (4 << 20) - (64 << 10)

SpanKey = tuple[bytes, bytes]
"""A trace id and a span id."""


class Parcel(NamedTuple):
    """Spans of one trace as a request. Requests joined end to end are one valid request."""

    keys: list[SpanKey]
    data: bytes
    values_cut: int


def span_keys(request: ExportTraceServiceRequest) -> list[SpanKey]:
    scopes = (by_scope for by_resource in request.resource_spans for by_scope in by_resource.scope_spans)
    return [(span.trace_id, span.span_id) for by_scope in scopes for span in by_scope.spans]


def as_parcel(request: ExportTraceServiceRequest) -> Parcel:
    return Parcel(span_keys(request), request.SerializeToString(), 0)


def single_spans(request: ExportTraceServiceRequest) -> Iterator[ExportTraceServiceRequest]:
    """A request for each span of this one."""
    for by_resource in request.resource_spans:
        for by_scope in by_resource.scope_spans:
            for span in by_scope.spans:
                single = ExportTraceServiceRequest()
                added = single.resource_spans.add(resource=by_resource.resource, schema_url=by_resource.schema_url)
                added.scope_spans.add(scope=by_scope.scope, schema_url=by_scope.schema_url, spans=[span])
                yield single


def wrap(request: ExportTraceServiceRequest, attribute_budget: int, max_bytes: int = MAX_REQUEST_BYTES) -> list[Parcel]:
    """One parcel if the spans fit in one, and otherwise a parcel for each span. It may cut values in `request`."""
    keys, cuts = span_keys(request), cutting.apply_budget(request, attribute_budget) if attribute_budget else 0
    if len(data := request.SerializeToString()) <= max_bytes:
        return [Parcel(keys, data, cuts)]
    if len(keys) == 1:
        cuts += cutting.shrink(request, max_bytes)
        return [Parcel(keys, request.SerializeToString(), cuts)]
    return _with_cuts([parcel for single in single_spans(request) for parcel in wrap(single, 0, max_bytes)], cuts)


def fit(parcel: Parcel, attribute_budget: int) -> list[Parcel]:
    """As `wrap`, for spans that are encoded already. Most parcels need no change, and are not parsed."""
    if len(parcel.data) <= min(attribute_budget or MAX_REQUEST_BYTES, MAX_REQUEST_BYTES):
        return [parcel]
    return wrap(ExportTraceServiceRequest.FromString(parcel.data), attribute_budget)


def split(parcel: Parcel, max_bytes: int = MAX_REQUEST_BYTES) -> list[Parcel]:
    """A parcel for each of its spans, cut to `max_bytes`."""
    singles = single_spans(ExportTraceServiceRequest.FromString(parcel.data))
    return _with_cuts([part for single in singles for part in wrap(single, 0, max_bytes)], parcel.values_cut)


def _with_cuts(parcels: list[Parcel], earlier_cuts: int) -> list[Parcel]:
    return [parcels[0]._replace(values_cut=parcels[0].values_cut + earlier_cuts), *parcels[1:]]


def pack(parcels: Iterable[Parcel], max_bytes: int) -> Iterator[list[Parcel]]:
    return batch_by_bytes(parcels, lambda parcel: len(parcel.data), max_bytes)
