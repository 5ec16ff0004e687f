"""The attributes that carry a rollout's content: inputs, outputs, messages and threads."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from otel_rollout._base import semconv
from otel_rollout._base.jsontext import encode_json, encode_json_utf8, jsonable
from otel_rollout._base.semconv import mark
from otel_rollout.trajectory.content import Message
from otel_rollout.trajectory.message_parts import finish_reason, to_parts
from otel_rollout.trajectory.model import Span, Trajectory
from otel_rollout.trajectory.thread_attribute import describe_threads
from otel_rollout.trajectory.trimming import Trimmer

# A larger picture travels in the messages of the model call that first saw it, and a mark stands for it elsewhere.
_REPEATED_PICTURE_CHARACTERS = 32_000
# The root repeats that many characters of such pictures, since a backend may show the root alone.
_ROOT_PICTURE_CHARACTERS = 1_000_000
_PICTURE_MARK = mark("a picture that the messages of a model call hold")


class ContentAttributes:
    """Writes the content of one rollout: first each span's own, in their order, and then what describes the whole."""

    def __init__(self, rollout: Trajectory, *, token_ids: bool, utf8: bool) -> None:
        self._encode = encode_json_utf8 if utf8 else encode_json
        self._rollout, self._trimmer = rollout, Trimmer(token_ids=token_ids)
        self._turn_ids = {turn.span_id for thread in rollout.threads for turn in thread.turns}
        messages = (message for span in rollout.spans for message in (*span.input_messages, *span.output_messages))
        in_parts = (message["content"] for message in messages if isinstance(message["content"], list))
        self._pictures = {url for parts in in_parts for url in _large_pictures(parts)}
        # A payload may hold a picture's base64 alone. Its length and its end tell it well enough.
        self._picture_ends = {_end(url.partition(",")[2]) for url in self._pictures}
        self._root_budget = _ROOT_PICTURE_CHARACTERS

    def add_own(self, span: Span, attributes: dict[str, Any]) -> None:
        inputs, outputs = self._trimmer.payloads(span)
        # A tool's payload has a conventional name. Sending it under ours too would double the largest values.
        is_tool = span.kind == semconv.TOOL
        if inputs:
            attributes[semconv.TOOL_ARGUMENTS if is_tool else semconv.INPUTS] = self._encode(self._payload(inputs))
        if outputs is not None:
            attributes[semconv.TOOL_RESULT if is_tool else semconv.OUTPUTS] = self._encode(self._payload(outputs))
        if span.span_id in self._turn_ids:
            # Another library's span may have its whole history here.
            attributes.pop(semconv.INPUT_MESSAGES, None)
        if span.input_messages or span.output_messages:
            self._add_messages(attributes, span.input_messages, [(reply, span) for reply in span.output_messages])

    def add_whole(self, attributes: dict[str, Any]) -> None:
        """These go on the root, or on the first span of a part that ran in another process."""
        rollout, root = self._rollout, self._rollout.root
        if root:
            task, response = rollout.task_and_response()
            sources = rollout.threads[0].sources[len(task) :]
            said_by = (source.span if source.sampled else None for source in sources)
            task = list(map(self._abridged, task))
            self._add_messages(attributes, task, zip(map(self._abridged, response), said_by, strict=True))
        if any(thread.messages or thread.turns for thread in rollout.threads):
            spans = [span for span in rollout.spans if span is not root]
            attributes[semconv.THREADS] = describe_threads(rollout.threads, spans, has_root=root is not None)
        decoders = (span.decoder for span in rollout.spans if self._trimmer.exported_ids)
        decoder = next(filter(None, decoders), None)
        if decoder and decoder.decoder.vocabulary_of:
            vocabulary = decoder.decoder.vocabulary_of(self._trimmer.exported_ids)
            attributes[semconv.VOCABULARY] = encode_json(vocabulary | {"redact": decoder.decoder.redact_patterns})

    def _abridged(self, message: Message) -> Message:
        if not self._pictures or not isinstance(message["content"], list):
            return message
        parts = []
        for part in message["content"]:
            if part["type"] != "text" and (url := part["image_url"]["url"]) in self._pictures:
                self._root_budget -= len(url)
                part = part if self._root_budget >= 0 else {"type": "text", "text": _PICTURE_MARK}
            parts.append(part)
        return {**message, "content": parts}

    def _payload(self, value: Any) -> Any:
        """The value with nothing left in it that `encode_json` would write wrongly, and without repeated pictures."""
        kind = type(value)
        if kind is str:
            is_large = len(value) > _REPEATED_PICTURE_CHARACTERS
            return (
                _PICTURE_MARK if is_large and (value in self._pictures or _end(value) in self._picture_ends) else value
            )
        if kind is dict:
            checked = value.copy()
            for key, item in value.items():
                if not (math.isfinite(item) if type(item) is float else type(item) is str and not self._pictures):
                    checked[key] = self._payload(item)
            return checked
        if kind is list:
            return value if _are_finite_numbers(value) else list(map(self._payload, value))
        if kind is float and math.isfinite(value):
            return value
        return self._payload(jsonable(value)) if kind is bytes else jsonable(value)

    def _add_messages(
        self, attributes: dict[str, Any], inputs: list[Message], outputs: Iterable[tuple[Message, Span | None]]
    ) -> None:
        if inputs:
            attributes[semconv.INPUT_MESSAGES] = self._encode(list(map(to_parts, inputs)))
        replies = []
        for reply, span in outputs:
            replies.append(written := to_parts(reply))
            written["finish_reason"] = finish_reason(reply, _reason(span) if span else None)
        if replies:
            attributes[semconv.OUTPUT_MESSAGES] = self._encode(replies)


def _reason(span: Span) -> str | None:
    return span.call.choice.finish_reason or ("error" if span.outcome in semconv.FAILED_OUTCOMES else None)


def _large_pictures(parts: list[dict[str, Any]]) -> list[str]:
    urls = (part["image_url"]["url"] for part in parts if part["type"] != "text")
    return [url for url in urls if len(url) > _REPEATED_PICTURE_CHARACTERS]


def _end(text: str) -> tuple[int, str]:
    return len(text), text[-200:]


def _are_finite_numbers(items: list[Any]) -> bool:
    try:
        return bool(items) and type(items[0]) in (int, float) and math.isfinite(sum(items))
    except (TypeError, OverflowError):
        return False
