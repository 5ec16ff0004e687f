"""Finds the spans that describe one and the same call, as when a trainer's hook wraps a client's."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from otel_rollout._base import semconv
from otel_rollout.trajectory import genai
from otel_rollout.trajectory.calls import ModelCall
from otel_rollout.trajectory.content import content_text
from otel_rollout.trajectory.model import Span
from otel_rollout.trajectory.tree import SpanTree, overlap

_COUNTS = (semconv.INPUT_TOKENS, semconv.OUTPUT_TOKENS)
_TOOL_KEYS = (semconv.TOOL_NAME, semconv.TOOL_CALL_ID)
_NEIGHBOURS = 16


class ModelSpans(NamedTuple):
    """One span for each model call of a rollout."""

    calls: list[Span]
    inner: list[Span]
    """The calls that one of those made in turn, where it made several and gave one reply for them."""


def distinct_calls(tree: SpanTree) -> ModelSpans:
    """Also leaves each call's token counts on one span alone, so that any sum over spans counts them once."""
    spans = [span for span, _ in tree.walk() if span.kind == semconv.LLM]
    found = ModelSpans([], [])
    if not any(span.span_id in tree.children for span in spans):
        found.calls.extend(_without_twins(spans))
        return found
    below: dict[str | None, list[Span]] = defaultdict(list)
    for span in spans:
        outer = next((above for above in tree.ancestors(span) if above.kind == semconv.LLM), None)
        below[outer.span_id if outer else None].append(span)
    # Inner spans come first here, so that each is settled before the one around it.
    standing: dict[str, list[Span]] = {}
    for span in reversed(spans):
        inner = _without_twins([call for child in below[span.span_id] for call in standing[child.span_id]])
        if len(inner) == 1:
            standing[span.span_id] = [_merge(span, inner[0])]
        elif inner and not all(_readable(span)):
            standing[span.span_id] = inner
            _drop_counts(span if any(call.output_tokens is not None for call in inner) else None)
        else:
            standing[span.span_id] = [span]
            found.inner.extend(inner)
            _gather_counts(span, inner)
    found.calls.extend(_without_twins([call for top in below[None] for call in standing[top.span_id]]))
    return found


def demote_tool_twins(tree: SpanTree) -> None:
    """Where another instrumentation has recorded a tool call too, its span is made a plain function's."""
    tools = [span for span in tree.spans if span.kind == semconv.TOOL]
    if all(span.scope is None for span in tools):
        return
    scopes = {span.span_id: {span.scope} for span in tools}
    for index, span in enumerate(tools):
        for other in tools[max(0, index - _NEIGHBOURS) : index] if span.kind == semconv.TOOL else ():
            if other.kind == semconv.TOOL and span.scope not in scopes[other.span_id] and _is_one_call(other, span):
                kept, twin = (span, other) if span.scope is None else (other, span)
                twin.kind, scopes[kept.span_id] = semconv.FUNCTION, scopes[other.span_id] | {span.scope}
                break


def _is_one_call(first: Span, second: Span) -> bool:
    names, ids = ({str(s.attributes[key]) for s in (first, second) if key in s.attributes} for key in _TOOL_KEYS)
    return len(names) == 1 and len(ids) < 2 and overlap(first, second)


def _without_twins(spans: list[Span]) -> list[Span]:
    """A library's callback opens a span that is not current, so its twin from a client's hook is no child of it."""
    if len(set(map(_maker, spans))) < 2:
        return spans
    kept: list[Span] = []
    merged: dict[str, set[object]] = {}
    for span in spans:
        maker = _maker(span)
        for index in range(len(kept) - 1, max(-1, len(kept) - 1 - _NEIGHBOURS), -1):
            if maker not in (makers := merged[kept[index].span_id]) and _are_twins(kept[index], span):
                kept[index] = _merge(kept[index], span)
                merged[kept[index].span_id] = makers | {maker}
                break
        else:
            kept.append(span)
            merged[span.span_id] = {maker}
    return kept


def _maker(span: Span) -> object:
    """Spans from one piece of code are never twins. A client's hook knows the response's id, unlike a library's."""
    return span.scope, span.name, span.call.response_id is None


def _are_twins(first: Span, second: Span) -> bool:
    ids = {span.call.response_id for span in (first, second)}
    if len(ids) == 1 and None not in ids:
        return overlap(first, second) or first.scope != second.scope
    said = [_said(span.call) for span in (first, second)]
    if not overlap(first, second) or (all(said) and said[0] != said[1]):
        return False
    if first.scope == second.scope:
        return all(said) and len(ids) == 2 and None in ids and first.call.model == second.call.model
    return all(said) or len({span.output_tokens for span in (first, second)} - {None}) < 2


def _said(call: ModelCall) -> tuple[str, list[str]] | None:
    if (message := call.choice.message) is None:
        return None
    return content_text(message).strip(), [each["function"]["name"] for each in message.get("tool_calls", ())]


def _readable(span: Span) -> tuple[bool, bool]:
    """Whether the reply and the prompt can be shown."""
    call, decodes = span.call, span.may_have_text
    reply = any(choice.message or choice.text or (decodes and choice.token_ids) for choice in call.choices)
    return reply, bool(call.history or call.prompt_text is not None or (decodes and call.prompt_ids))


def _merge(outer: Span, inner: Span) -> Span:
    """The span that shows the call best, which takes over what only the other one knows."""
    ranks = [(*_readable(span), span.scope is None) for span in (outer, inner)]
    kept, other = (inner, outer) if ranks[1] > ranks[0] else (outer, inner)
    ours, theirs = kept.call, other.call
    for name in ("prompt_ids", "tool_definitions", "model", "previous_id", "response_id"):
        if getattr(ours, name) is None:
            setattr(ours, name, getattr(theirs, name))
    if len(theirs.choices) > len(ours.choices) == 1 and not ours.choice.token_ids:
        # The wrapper returned one of the client's choices.
        said = ours.choice.text or content_text(ours.choice.message or {})
        if any(said == (choice.text or content_text(choice.message or {})) for choice in theirs.choices):
            ours.choices = sorted(theirs.choices, key=lambda c: said != (c.text or content_text(c.message or {})))
    for choice, same in zip(ours.choices, theirs.choices, strict=False):
        if choice.token_ids is None:
            choice.token_ids, choice.logprobs = same.token_ids, same.logprobs or choice.logprobs
        choice.finish_reason = choice.finish_reason or same.finish_reason
    facts = {name: other.attributes[name] for name in (*_COUNTS, semconv.FINISH_REASONS) if name in other.attributes}
    kept.attributes = genai.call_attributes(ours) | facts | kept.attributes
    _drop_counts(other)
    return kept


def _gather_counts(outer: Span, inner: list[Span]) -> None:
    for name in _COUNTS:
        if counts := [count for span in inner if type(count := span.attributes.get(name)) is int]:
            outer.attributes.setdefault(name, sum(counts))
    for span in inner:
        _drop_counts(span)


def _drop_counts(span: Span | None) -> None:
    if span is not None:
        span.attributes = {name: value for name, value in span.attributes.items() if name not in _COUNTS}
