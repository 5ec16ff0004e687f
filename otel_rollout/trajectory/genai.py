"""What the GenAI conventions ask of a span, worked out from its name, inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from otel_rollout._base import semconv
from otel_rollout.trajectory.calls import ModelCall
from otel_rollout.trajectory.dialects import read_call
from otel_rollout.trajectory.dialects.attributes import read_tool
from otel_rollout.trajectory.dialects.reading import as_dict, as_str, flattened
from otel_rollout.trajectory.model import Span

OPERATIONS = {semconv.AGENT: "invoke_agent", semconv.LLM: "chat", semconv.TOOL: "execute_tool"}


def model_attributes(inputs: Mapping[str, Any], outputs: object) -> dict[str, Any]:
    """Token counts, finish reasons and request parameters: all that is known of a model call without its content."""
    return call_attributes(read_call(inputs, outputs))


def call_attributes(call: ModelCall) -> dict[str, Any]:
    counts, reasons = [], []
    found: dict[str, Any] = {}
    for choice in call.choices:
        if choice.token_ids is not None:
            counts.append(len(choice.token_ids))
        if choice.finish_reason:
            reasons.append(choice.finish_reason)
    for name, value in (
        (semconv.INPUT_TOKENS, call.input_tokens if call.prompt_ids is None else len(call.prompt_ids)),
        (semconv.OUTPUT_TOKENS, sum(counts) if counts else call.output_tokens),
        (semconv.FINISH_REASONS, reasons or None),
        (semconv.REQUEST_MODEL, call.model),
    ):
        if value is not None:
            found[name] = value
    for name, value in call.parameters.items():
        found[semconv.REQUEST_PREFIX + name] = value
    return found


def without_model_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    counts = (semconv.INPUT_TOKENS, semconv.OUTPUT_TOKENS, semconv.FINISH_REASONS, semconv.REQUEST_PREFIX)
    return {name: value for name, value in attributes.items() if not name.startswith(counts)}


def attributes_for(span: Span) -> dict[str, Any]:
    """The GenAI attributes that a span's kind calls for, apart from those that carry content."""
    found: dict[str, Any] = {semconv.OPERATION_NAME: OPERATIONS[span.kind]} if span.kind in OPERATIONS else {}
    if span.kind == semconv.LLM:
        found |= call_attributes(span.call)
    elif span.kind == semconv.TOOL:
        arguments = flattened(span.lazy_inputs)
        call = flattened(as_dict(span.lazy_inputs.get("tool_call"))) if "tool_call" in arguments else {}
        name, call_id = as_str(arguments.get("tool_name") or call.get("name")), arguments.get("tool_call_id")
        if span.scope is not None:
            name, call_id, _, _ = read_tool(span.attributes, span.name)
        found[semconv.TOOL_NAME] = name or span.name.removesuffix(".execute")
        if call_id := as_str(call_id or call.get("id")):
            found[semconv.TOOL_CALL_ID] = call_id
    return found
