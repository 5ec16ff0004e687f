"""The result of a function of the user's own: text, a message, or token ids under one of the documented names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from otel_rollout.trajectory import tokens
from otel_rollout.trajectory.calls import Choice, ModelCall
from otel_rollout.trajectory.content import Message
from otel_rollout.trajectory.dialects.reading import (
    as_dict,
    as_ids,
    as_int,
    as_numbers,
    as_str,
    first,
    flattened,
    is_cumulative,
    is_placeholder,
    join_lists,
    join_texts,
)
from otel_rollout.trajectory.lazy import LazyList, LazyText, plain, shared_length
from otel_rollout.trajectory.messages import is_message, read_message

# A model may well begin its reply by repeating a prompt as short as this.
_REPEATABLE_TOKENS = 8
_NOTHING = Choice()
_ENDINGS = ("stop", "length", "tool_calls")
_TEXT_KEYS = ("response_text", "text", "content", "response", "completion", "output")


def read_reply(outputs: Any, call: ModelCall, samples: int) -> None:
    """`samples` is the request's `n`, which tells a list of replies from a stream."""
    if isinstance(outputs, LazyList) and not outputs.numbers():
        # A whole history is returned, of which only the end can be a reply.
        outputs = outputs[-1:] if outputs and is_message(outputs[-1]) else outputs.tail(0)
    items = outputs if isinstance(outputs, list) else []
    if items and all(map(is_message, items)) and len(items) != samples:
        call.choices = [_choice(items[-1], call)]
    elif len(items) == samples > 1 and as_numbers(items) is None:
        call.choices = [_choice(item, call) for item in items]
    elif len(items) > 1 and all(isinstance(item, dict) for item in items):
        pieces = [_choice(item, call) for item in items]
        # Only the last chunk of a stream is finished, so replies that all are finished are several samples.
        call.choices = pieces if all(piece.finish_reason in _ENDINGS for piece in pieces) else [_joined(pieces)]
    elif items and all(isinstance(item, (str, LazyText)) for item in items):
        call.choices = [Choice(text=join_texts(items, cumulative=len(items) > 2 and _grows(items)))]
    else:
        call.choices = [_choice(outputs, call)]
    if _NOTHING in call.choices:
        call.choices = [choice for choice in call.choices if choice != _NOTHING]
    found = flattened(items[-1] if items and isinstance(items[-1], dict) else outputs)
    call.input_tokens = first(found, ("prompt_tokens", "input_tokens"), as_int)
    call.output_tokens = first(found, ("completion_tokens", "output_tokens"), as_int)


def _grows(texts: Sequence[Any]) -> bool:
    return is_cumulative([as_str(text) or "" for text in texts])


def _choice(result: Any, call: ModelCall) -> Choice:
    found = flattened(result)
    # Of a tuple, the first item is the reply.
    head = result[0] if isinstance(result, list) and result else result
    given = first(found, tokens.PROMPT_KEYS[:2] if call.prompt_ids is not None else tokens.PROMPT_KEYS, as_ids)
    ids = first(found, tokens.RESPONSE_KEYS, as_ids)
    is_bare = ids is None
    if is_bare and call.prompt_ids is not None:
        ids = as_ids(result) or as_ids(head)
    if given is not None:
        call.prompt_ids = given
    message = _message(head) or (_message(found["message"]) if "message" in found else None)
    if message is None and ids is None:
        message = _message_without_role(head)
    text = None if message else _text(head) if isinstance(head, (str, LazyText)) else first(found, _TEXT_KEYS, _text)
    reason = found.get("finish_reason") or found.get("stop_reason") or found.get("done_reason")
    choice = Choice(
        message,
        text,
        ids,
        first(found, tokens.LOGPROB_KEYS, as_numbers),
        first(found, tokens.MASK_KEYS, as_numbers),
        as_str(reason.get("type") if isinstance(reason, dict) else reason),
    )
    if call.prompt_ids is not None:
        _drop_prompt(choice, call.prompt_ids, is_bare=is_bare)
    return choice


def _drop_prompt(choice: Choice, prompt: Sequence[int], *, is_bare: bool) -> None:
    """Some engines, such as transformers, return the prompt and the reply as one sequence. So may a mask."""
    ids, length = choice.token_ids, len(prompt)
    if ids is None or not length:
        return
    count = len(ids)
    if count > length and (is_bare or length > _REPEATABLE_TOKENS) and shared_length(ids, prompt) == length:
        choice.token_ids, count = ids[length:], count - length
    if choice.mask is not None and len(choice.mask) == length + count:
        choice.mask = choice.mask[length:]
    if choice.logprobs is not None and len(choice.logprobs) == length + count:
        choice.logprobs = choice.logprobs[length:]


def _message(value: object) -> Message | None:
    said = read_message(plain(value)) if is_message(value) else []
    return said[-1] if said and said[-1]["role"] == "assistant" else None


def _message_without_role(value: object) -> Message | None:
    """A dict whose calls or reasoning stand beside its text."""
    given = as_dict(value)
    if "role" in given or not (given.get("tool_calls") or given.get("reasoning_content")):
        return None
    said = {key: given.get(key) for key in ("tool_calls", "reasoning_content")}
    return _message({"role": "assistant", "content": first(given, _TEXT_KEYS, _text), **said})


def _text(value: object) -> str | None:
    return None if is_placeholder(value) else as_str(value)


def _joined(pieces: list[Choice]) -> Choice:
    """The chunks of a stream, each with either what is new or all so far."""
    ids = [piece.token_ids for piece in pieces if piece.token_ids]
    texts = [text for piece in pieces if (text := piece.message["content"] if piece.message else piece.text)]
    cumulative = is_cumulative(ids or texts)
    text = join_texts(texts, cumulative=cumulative)
    messages = [piece.message for piece in pieces if piece.message]
    message = None
    if messages:
        calls = join_lists((each.get("tool_calls") for each in messages), cumulative=cumulative)
        reasoning = join_texts((each.get("reasoning_content") for each in messages), cumulative=cumulative)
        message = _message({"role": "assistant", "content": text, "tool_calls": calls, "reasoning_content": reasoning})
    return Choice(
        message,
        None if message else text,
        join_lists(ids, cumulative=cumulative),
        join_lists((piece.logprobs for piece in pieces), cumulative=cumulative),
        join_lists((piece.mask for piece in pieces), cumulative=cumulative),
        next((piece.finish_reason for piece in reversed(pieces) if piece.finish_reason), None),
    )
