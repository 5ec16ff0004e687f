"""Finds the client whose reply a call returned."""

from __future__ import annotations

from typing import Any

from otel_rollout.trajectory.calls import ModelCall
from otel_rollout.trajectory.dialects import anthropic, openai_chat, openai_responses, sglang, vllm
from otel_rollout.trajectory.dialects.reading import as_list
from otel_rollout.trajectory.dialects.requests import as_history
from otel_rollout.trajectory.lazy import LazyList

# Each reader takes a reply's events, fills in the call, and returns False if they are not of its dialect.
_READERS = (
    openai_chat.read_reply,
    openai_responses.read_reply,
    anthropic.read_reply,
    vllm.read_reply,
    sglang.read_reply,
)
_MARKS = frozenset(("choices", "type", "object", "output", "outputs", "meta_info"))


def read_client_reply(outputs: Any, call: ModelCall) -> bool:
    """Whether the outputs are a known client's reply or stream, or hold one directly."""
    if isinstance(outputs, dict):
        if _MARKS.isdisjoint(outputs) and dict not in map(type, outputs.values()):
            return False
        places = [outputs, *(value for value in outputs.values() if isinstance(value, dict))]
    elif isinstance(outputs, LazyList) and (outputs.numbers() or as_history(outputs)):
        return False
    else:
        places = [outputs]
    for place in places:
        events = [place] if isinstance(place, dict) else [item for item in as_list(place) if isinstance(item, dict)]
        if not all(map(_MARKS.isdisjoint, events)) and any(read(events, call) for read in _READERS):
            call.from_client = True
            return True
    return False
