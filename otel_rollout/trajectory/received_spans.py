"""Spans that came over OTLP, with their payloads taken out of their attributes again."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from otel_rollout._base import semconv
from otel_rollout._base.guard import contain
from otel_rollout._base.jsontext import from_json
from otel_rollout.trajectory.decoding import decoder_from_json
from otel_rollout.trajectory.exported_threads import ExportedThreads
from otel_rollout.trajectory.model import Span, StoredValues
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
