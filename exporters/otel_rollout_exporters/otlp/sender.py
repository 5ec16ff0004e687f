"""Delivers a batch in as many requests as it takes, and knows which of them a retry can leave out."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import ReadableSpan

from otel_rollout import Trajectory
from otel_rollout.backends import Annotation, Receipt, UnavailableError
from otel_rollout_exporters.otlp import packing
from otel_rollout_exporters.otlp.answers import Answer, Transport, Verdict
from otel_rollout_exporters.otlp.encoding import encode_annotation, encode_rollout
from otel_rollout_exporters.otlp.packing import Parcel, SpanKey
from otel_rollout_exporters.otlp.sdk_spans import encode_traces
from otel_rollout_exporters.otlp.settings import GRPC, Connection

REMEMBERED_SPANS = 100_000
# A receiver that finds a request of this size too large has some other trouble.
_SMALLEST_SPLIT_BYTES = 16 << 10
_SMALLEST_PACKING_BYTES = 256 << 10
_ENCODED_AHEAD_BYTES = 8 << 20

Item = tuple[str, Iterable[Parcel]]
"""The name that a receipt knows it by, and its spans."""


class ShutOutError(UnavailableError):
    """The key or the address is wrong, so that waiting a moment will not help."""


class _Result(NamedTuple):
    """What became of one span."""

    answer: Answer
    values_cut: int


_Results = dict[SpanKey, _Result]


class Sender:
    """Sends batches to one receiver. Several threads may send at once, and each may get `UnavailableError`."""

    def __init__(self, connection: Connection, attribute_budget: int) -> None:
        self._timeout, self._budget = connection.timeout, attribute_budget
        self._transport = _open_transport(connection)
        self._packing_bytes = packing.MAX_REQUEST_BYTES
        self._is_shut_out = False
        self._lock = threading.Lock()
        # A batch that fails halfway is offered again. These are its spans that the receiver has already answered for.
        self._answered: OrderedDict[SpanKey, _Result] = OrderedDict()

    def send_rollouts(self, rollouts: Sequence[Trajectory], *, token_ids: bool) -> Receipt:
        # A processor is faster at one kind of work at a time. Spans that are only passed on need no threads.
        for rollout in rollouts:
            if rollout.spans[0].received_attributes is None:
                _ = rollout.threads
        return self._send((rollout.id, encode_rollout(rollout, token_ids=token_ids)) for rollout in rollouts)

    def send_annotations(self, annotations: Iterable[Annotation]) -> Receipt:
        return self._send((annotation.span_id, [encode_annotation(annotation)]) for annotation in annotations)

    def send_spans(self, spans: Iterable[ReadableSpan], deadline: float | None) -> Receipt:
        traces = encode_traces(spans).items()
        return self._send(((trace_id, [packing.as_parcel(request)]) for trace_id, request in traces), deadline)

    def size(self, rollout: Trajectory, *, token_ids: bool) -> int:
        parcels = encode_rollout(rollout, token_ids=token_ids)
        return sum(len(part.data) for parcel in parcels for part in packing.fit(parcel, self._budget))

    def _send(self, items: Iterable[Item], deadline: float | None = None) -> Receipt:
        if self._is_shut_out:
            self._check_access(deadline)
        names: dict[SpanKey, str] = {}
        results: _Results = {}
        try:
            # Encoding runs ahead of sending, because a shipper that dies between two requests sends both again.
            for parcels in packing.pack(self._encode(items, names, results), _ENCODED_AHEAD_BYTES):
                for request in packing.pack(parcels, self._packing_bytes):
                    # An earlier request may have shown that the receiver's limit is lower.
                    for part in packing.pack(request, self._packing_bytes):
                        self._send_request(part, results, deadline)
                        part.clear()
                    request.clear()
                # Otherwise these would stay in memory while the next are encoded.
                parcels.clear()
        except BaseException:
            with self._lock:
                self._answered.update(results)
                while len(self._answered) > REMEMBERED_SPANS:
                    self._answered.popitem(last=False)
            raise
        return _receipt(names, results)

    def close(self) -> None:
        self._transport.close()

    def _encode(self, items: Iterable[Item], names: dict[SpanKey, str], results: _Results) -> Iterator[Parcel]:
        """Encodes the spans that still need sending. It fills `names`, and `results` for the other spans."""
        for name, parcels in items:
            for parcel in parcels:
                with self._lock:
                    results |= {key: self._answered.pop(key) for key in parcel.keys if key in self._answered}
                new = {key for key in parcel.keys if key not in results and key not in names}
                names.update(dict.fromkeys(parcel.keys, name))
                if len(new) == len(parcel.keys):
                    yield from packing.fit(parcel, self._budget)
                    continue
                for single in packing.single_spans(ExportTraceServiceRequest.FromString(parcel.data)):
                    if packing.span_keys(single)[0] in new:
                        yield from packing.wrap(single, self._budget)

    def _send_request(self, request: list[Parcel], results: _Results, deadline: float | None) -> None:
        data = b"".join(parcel.data for parcel in request)
        answer = self._post(data, deadline)
        if answer.verdict is Verdict.TOO_LARGE and len(data) > _SMALLEST_SPLIT_BYTES:
            parts = self._split(request, len(data) // 2)
            if all(sum(len(parcel.data) for parcel in part) < len(data) for part in parts):
                for part in parts:
                    self._send_request(part, results, deadline)
                return
        if answer.verdict is Verdict.SHUT_OUT:
            self._check_access(deadline)
        for parcel in request:
            for position, key in enumerate(parcel.keys):
                results[key] = _Result(answer, 0 if position else parcel.values_cut)

    def _split(self, request: list[Parcel], half: int) -> list[list[Parcel]]:
        """Splits a request that was too large. A span is cut only once it has been refused alone."""
        if len(request) == 1 and len(request[0].keys) == 1:
            return [packing.split(request[0], half)]
        self._packing_bytes = min(self._packing_bytes, max(half, _SMALLEST_PACKING_BYTES))
        if len(request) == 1:
            request = packing.split(request[0])
        return list(packing.pack(request, half))

    def _check_access(self, deadline: float | None) -> None:
        """Sends an empty request, which tells a wrong key from a gateway that objects to one batch."""
        answer = self._post(b"", deadline)
        self._is_shut_out = answer.verdict is Verdict.SHUT_OUT
        if answer.verdict is Verdict.SHUT_OUT:
            raise ShutOutError(answer.message)

    def _post(self, data: bytes, deadline: float | None) -> Answer:
        left = self._timeout if deadline is None else deadline - time.monotonic()
        answer = self._transport.send(data, max(left, min(self._timeout, 1.0)))
        if answer.verdict is Verdict.TRY_LATER:
            raise UnavailableError(answer.message, answer.retry_after)
        return answer


def _receipt(names: dict[SpanKey, str], results: _Results) -> Receipt:
    receipt, counted = Receipt(), set()
    for key, name in names.items():
        answer, values_cut = results[key]
        if answer.verdict is not Verdict.ACCEPTED:
            receipt.refused[name] = answer.message
            continue
        receipt.values_cut += values_cut
        if answer not in counted:
            counted.add(answer)
            receipt.rejected_spans += answer.rejected_spans
            receipt.warning = answer.message if answer.rejected_spans else receipt.warning or answer.message or None
    return receipt


def _open_transport(connection: Connection) -> Transport:
    if connection.protocol == GRPC:
        from otel_rollout_exporters.otlp.over_grpc import GrpcTransport

        return GrpcTransport(connection)
    from otel_rollout_exporters.otlp.over_http import HttpTransport

    return HttpTransport(connection)
