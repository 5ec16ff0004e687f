"""The five tags: their types, and how they travel in W3C `tracestate` and `baggage`."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from opentelemetry import baggage, trace
from opentelemetry.context import Context
from opentelemetry.trace import TraceState

from otel_rollout._base import semconv
from otel_rollout._base.config import parse_flag
from otel_rollout._base.guard import contain
from otel_rollout._base.jsontext import from_json, valid_unicode
from otel_rollout.journal.records import Tag

TRACE_STATE_KEY = BAGGAGE_KEY = "otel_rollout"
UNSAMPLED = "unsampled"
"""The baggage of a rollout that is not traced."""
_MAX_TRACE_STATE_CHARACTERS = 256
# The run's names stay out, because an instrumented HTTP client sends `tracestate` to whatever service it calls.
_TRAVELLING = (semconv.STEP, semconv.SAMPLE_INDEX, semconv.ROLLOUT_N, semconv.VALIDATE)
_CARRIED = (*semconv.TAGS, "group_id", "project_name")


def native(value: Any) -> Tag:
    """A tag as a type that OpenTelemetry attributes have."""
    try:
        if type(value) not in (int, str, bool, type(None)) and hasattr(value, "item"):
            value = value.item()
        if value is None or type(value) in (bool, float):
            return value  # type: ignore[no-any-return]
        if isinstance(value, int) and -(2**63) <= value < 2**63:
            return int(value)
        return valid_unicode(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value))
    except Exception as error:
        contain(error, f"use a {type(value).__name__} as a tag")
        return None


def coerce_tag(name: str, value: object) -> Tag:
    tag = native(value)
    if name != semconv.VALIDATE:
        return tag
    try:
        return parse_flag(tag) if isinstance(tag, str) else bool(tag)
    except ValueError:
        return bool(tag)


def to_trace_state(tags: Mapping[str, Tag]) -> TraceState:
    values = [tags.get(name) for name in _TRAVELLING]
    if all(type(value) is int for value in values[:-1]):
        text = f"{values[0]};{values[1]};{values[2]};{'true' if values[3] else 'false'}"
    else:
        text = ";".join(quote(json.dumps(value), safe="") for value in values)
    return TraceState([(TRACE_STATE_KEY, text if len(text) <= _MAX_TRACE_STATE_CHARACTERS else "null")])


def to_baggage(tags: Mapping[str, Tag], group_id: str | None, project_name: str, sent_ns: int) -> str:
    facts = {**tags, "group_id": group_id, "project_name": project_name, "sent_ns": sent_ns}
    return json.dumps(facts, separators=(",", ":"))


def handover(context: Context | None) -> list[int] | None:
    """When `inject` made the headers that the context came from, by the sender's clock, and the time now by ours."""
    match from_json(baggage.get_baggage(BAGGAGE_KEY, context)):
        case {"sent_ns": int(sent_ns)} if 0 < sent_ns < 2**62:
            return [sent_ns, time.time_ns()]
    return None


def from_context(context: Context | None) -> dict[str, Tag] | None:
    """What another process sent of its rollout: tags and, from `inject`, `group_id` and `project_name`.

    None unless the context comes from a rollout.
    """
    state = trace.get_current_span(context).get_span_context().trace_state
    text, carried = state.get(TRACE_STATE_KEY) if state else None, baggage.get_baggage(BAGGAGE_KEY, context)
    if text is None and carried in (None, UNSAMPLED):
        return None
    facts: dict[str, object] = {}
    try:
        facts.update(
            zip(_TRAVELLING, (json.loads(unquote(part)) for part in (text or "null").split(";")), strict=False)
        )
        facts.update(json.loads(str(carried or "{}")))
    except (ValueError, TypeError):
        pass  # A damaged header still says which trace the work belongs to.
    return {name: coerce_tag(name, facts[name]) for name in _CARRIED if name in facts}
