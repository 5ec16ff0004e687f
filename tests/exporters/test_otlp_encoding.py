"""The frames that we put around OTLP's values, held against the SDK's own encoder."""

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from otel_rollout_exporters.otlp.encoding import encode_rollout
from otel_rollout_exporters.otlp.sdk_spans import encode_traces

import otel_rollout
from otel_rollout.trajectory.to_otel import to_otel_spans


def spans_of(request):
    """By id, each span with its resource and its scope."""
    found = {}
    for by_resource in request.resource_spans:
        for by_scope in by_resource.scope_spans:
            for span in by_scope.spans:
                span.attributes.sort(key=lambda attribute: attribute.key)
                # The SDK does not say that a span is sampled, and writes a status even where it is empty.
                span.status.SetInParent()
                span.flags |= 1
                found[span.span_id] = (by_resource.resource, by_scope.scope, span)
    return found


# A size takes one more byte from each of these on, and the frames around a text reach that a little before it does.
@pytest.mark.parametrize("limit", [1 << 7, 1 << 14, 1 << 21])
def test_a_text_of_any_size_is_encoded_as_the_sdk_does(limit):
    otel_rollout.init(backend="local")
    sizes = range(limit - 60, limit + 3) if limit < 1 << 21 else (limit - 30, limit)
    for size in sizes:
        with otel_rollout.rollout_trace_attr(size, 1, scores=[1, 2], flags=[True], note="é" * 101):
            otel_rollout.rollout_trace_op(lambda size: "é" + "x" * (size - 4), kind="tool")(size)
            with pytest.raises(ZeroDivisionError):
                otel_rollout.rollout_trace_op(lambda: 1 / 0)()
    rollouts = list(otel_rollout.load())
    assert len(rollouts) == len(sizes)
    for rollout in rollouts:
        (parcel,) = encode_rollout(rollout, token_ids=False)
        ours = spans_of(ExportTraceServiceRequest.FromString(parcel.data))
        assert ours == spans_of(encode_traces(to_otel_spans(rollout))[rollout.id])
        assert sorted(parcel.keys) == sorted((bytes.fromhex(rollout.id), span_id) for span_id in ours)
