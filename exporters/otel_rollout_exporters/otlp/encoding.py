"""Encodes a rollout as OTLP, which is several times cheaper than going through the SDK's spans.

Protobuf's library writes the values. The frames around them are joined here, since the library would copy and check a
conversation's text twice more.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2

from otel_rollout import Span, Trajectory, __version__
from otel_rollout.backends import (
    Annotation,
    annotation_attributes,
    batch_by_bytes,
    plain_attributes,
    spans_with_attributes,
)
from otel_rollout_exporters._spans import FAILED_OUTCOMES, as_text
from otel_rollout_exporters.otlp.packing import MAX_REQUEST_BYTES, Parcel, SpanKey

_OUR_SCOPE = "otel_rollout"
_KINDS = {name.removeprefix("SPAN_KIND_"): number for name, number in trace_pb2.Span.SpanKind.items()}
# The span is sampled, and its parent is known not to be remote.
_FLAGS = 0x101
_SHORT_CHARACTERS = 100
_AHEAD_BYTES = 256 << 10
# Protobuf takes a string's UTF-8 in place of the string.
_TEXT = frozenset((str, bytes))

# The numbers of the fields in OTLP's messages that are framed here.
_RESOURCE_SPANS = _RESOURCE = _SCOPE = _KEY = _STRING_VALUE = 1
_SCOPE_SPANS = _SPANS = _VALUE = 2
_ATTRIBUTES = 9
# A span's fields 1, 2, 7 and 8, each after its tag: the trace id, the span id, the start and the end.
_pack_identity = struct.Struct("<2s16s2s8sBQBQ").pack
_pack_three_bytes = struct.Struct("BBB").pack


class _Request:
    """A request from one process, to which spans are added under their scopes."""

    def __init__(self, resource: Mapping[str, Any]) -> None:
        described = Resource()
        _fill(described.attributes, plain_attributes(resource))
        self._resource = _framed(_RESOURCE, [described.SerializeToString()])
        self._by_scope: dict[str | None, list[bytes]] = {}
        self.keys: list[SpanKey] = []
        self.size = 0

    def add(self, key: SpanKey, scope: str | None, pieces: list[bytes], size: int) -> None:
        if scope not in self._by_scope:
            self._by_scope[scope] = [_encoded_scope(scope)]
        self._by_scope[scope] += (_header(_SPANS, size), *pieces)
        self.keys.append(key)
        self.size += size

    def take(self) -> Parcel:
        """What has been added, after which the request is empty."""
        pieces = self._resource.copy()
        for spans in self._by_scope.values():
            pieces += _framed(_SCOPE_SPANS, spans)
        parcel = Parcel(self.keys, b"".join(_framed(_RESOURCE_SPANS, pieces)), 0)
        self._by_scope, self.keys, self.size = {}, [], 0
        return parcel


def encode_rollout(rollout: Trajectory, *, token_ids: bool) -> Iterator[Parcel]:
    """One request, or several where the rollout is too large for one. So only a part of it is in memory at a time."""
    request, trace_id = _Request(rollout.resource), bytes.fromhex(rollout.id)
    # These are half of all attributes, and the same on every span.
    names = {"rollout.project_name": rollout.project_name, "rollout.group_id": rollout.group_id}
    shared = plain_attributes(rollout.tags | names)
    encoded_shared = b"".join(_encoded_attributes(shared))
    # A processor is faster at one kind of work at a time, so the attributes are made some way ahead.
    ahead = batch_by_bytes(spans_with_attributes(rollout, token_ids=token_ids, utf8=True), _text_size, _AHEAD_BYTES)
    for span, attributes in itertools.chain.from_iterable(ahead):
        key = (trace_id, bytes.fromhex(span.span_id))
        for name in shared:
            del attributes[name]
        pieces = [
            _identity(key, span.start_ns, span.end_ns or span.start_ns),
            _encoded_place(span.name, span.otel_kind, span.parent_id),
            encoded_shared,
            *_encoded_attributes(attributes),
        ]
        if span.outcome in FAILED_OUTCOMES or span.events or span.links:
            pieces.append(_encoded_details(span))
        size = sum(map(len, pieces))
        if request.size and request.size + size > MAX_REQUEST_BYTES:
            yield request.take()
        request.add(key, span.scope, pieces, size)
    yield request.take()


def encode_annotation(annotation: Annotation) -> Parcel:
    request, key = (
        _Request(annotation.resource),
        (bytes.fromhex(annotation.rollout_id), bytes.fromhex(annotation.span_id)),
    )
    # The root's span id is the low half of the trace id, or 1 where that is zero.
    root_id = max(key[0][8:], (1).to_bytes(8, "big")).hex()
    pieces = [
        _identity(key, annotation.time_ns, annotation.time_ns),
        _encoded_place("annotate", "INTERNAL", root_id),
        *_encoded_attributes(annotation_attributes(annotation)),
    ]
    request.add(key, None, pieces, sum(map(len, pieces)))
    return request.take()


def _text_size(described: tuple[Span, Mapping[str, Any]]) -> int:
    return sum([len(value) for value in described[1].values() if type(value) in _TEXT])


def _identity(key: SpanKey, start_ns: int, end_ns: int) -> bytes:
    return _pack_identity(b"\x0a\x10", key[0], b"\x12\x08", key[1], 0x39, start_ns, 0x41, end_ns)


@functools.lru_cache(maxsize=256)
def _encoded_place(name: str, kind: str, parent_id: str | None) -> bytes:
    """The fields that siblings share. Pieces of a message that are joined end to end are that message."""
    parent, number = bytes.fromhex(parent_id or ""), _KINDS.get(kind, _KINDS["INTERNAL"])
    return trace_pb2.Span(name=as_text(name), kind=number, parent_span_id=parent, flags=_FLAGS).SerializeToString()


@functools.lru_cache(maxsize=64)
def _encoded_scope(name: str | None) -> bytes:
    scope = (
        InstrumentationScope(name=as_text(name)) if name else InstrumentationScope(name=_OUR_SCOPE, version=__version__)
    )
    return b"".join(_framed(_SCOPE, [scope.SerializeToString()]))


def _encoded_details(span: Span) -> bytes:
    message = trace_pb2.Span()
    if span.outcome in FAILED_OUTCOMES:
        message.status.code = trace_pb2.Status.STATUS_CODE_ERROR
        message.status.message = as_text(span.error or span.outcome)
    for event in span.events:
        added = message.events.add(name=as_text(event.name), time_unix_nano=event.time_ns)
        _fill(added.attributes, plain_attributes(event.attributes))
    for linked_trace, linked_span in span.links:
        message.links.add(trace_id=bytes.fromhex(linked_trace), span_id=bytes.fromhex(linked_span), flags=_FLAGS)
    return message.SerializeToString()


def _encoded_attributes(attributes: Mapping[str, Any]) -> list[bytes]:
    """Most are short and recur, so their bytes are remembered."""
    pieces: list[bytes] = []
    for key, value in attributes.items():
        kind = type(value)
        if kind is str or kind is bytes:
            if len(value) > _SHORT_CHARACTERS:
                text = value if kind is bytes else value.encode()
                pieces += (_before_text(key, len(text)), text)
                continue
        elif kind is tuple and not (len(value) == 1 and type(value[0]) is str and len(value[0]) < _SHORT_CHARACTERS):
            # A list may be long, and the cache would take `(1,)` for `(True,)`.
            pieces.append(_encoded.__wrapped__(key, value))
            continue
        pieces.append(_encoded(key, value))
    return pieces


def _before_text(key: str, size: int) -> bytes:
    """All of an attribute but its text."""
    name = _encoded_key(key)
    if size >= 1 << 7 and (whole := len(name) + 6 + size) < 1 << 14:
        # In the usual case the sizes of the attribute, its value and its text take two bytes each.
        value = size + 3
        parts = (whole & 0x7F | 0x80, whole >> 7, name, value & 0x7F | 0x80, value >> 7, size & 0x7F | 0x80, size >> 7)
        return b"\x4a%c%c%b\x12%c%c\x0a%c%c" % parts
    string = _header(_STRING_VALUE, size)
    before = name + _header(_VALUE, len(string) + size) + string
    return _header(_ATTRIBUTES, len(before) + size) + before


@functools.lru_cache(maxsize=256)
def _encoded_key(key: str) -> bytes:
    return b"".join(_framed(_KEY, [key.encode()]))


def _framed(field: int, pieces: list[bytes]) -> list[bytes]:
    return [_header(field, sum(map(len, pieces))), *pieces]


def _header(field: int, size: int) -> bytes:
    """What precedes a text or a message: the field's tag, and the size in groups of seven bits, the lowest first."""
    if 1 << 7 <= size < 1 << 14:
        return _pack_three_bytes(field << 3 | 2, size & 0x7F | 0x80, size >> 7)
    header = [field << 3 | 2]
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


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
