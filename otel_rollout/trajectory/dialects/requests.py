"""A request's arguments. The clients differ here only in the names that they use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from otel_rollout.trajectory import tokens
from otel_rollout.trajectory.calls import ModelCall
from otel_rollout.trajectory.content import embedded_picture
from otel_rollout.trajectory.dialects.reading import as_dict, as_ids, as_number, as_str, first, is_placeholder
from otel_rollout.trajectory.lazy import Lazy, LazyList, LazyText
from otel_rollout.trajectory.messages import is_message

_HISTORY_KEYS = ("messages", "input", "prompt", "conversation", "history", "raw_prompt")
_TEXT_KEYS = ("prompt", "prompt_text", "prompts", "input", "text")
_ID_KEYS = (*tokens.PROMPT_KEYS, "token_ids", "prompt")
_PICTURE_KEYS = frozenset(("image", "images", "screenshot", "observation"))
_SYSTEM_KEYS = ("system", "instructions", "system_prompt")
_TOOL_KEYS = ("tools", "functions")
# Every name that `_read_beside_ids` goes by. Most requests of a token loop have none of them.
_BESIDE_IDS = _PICTURE_KEYS.union(
    _HISTORY_KEYS,
    _TEXT_KEYS,
    _SYSTEM_KEYS,
    _TOOL_KEYS,
    ("model", "previous_response_id", "continue_final_message", "echo"),
)
_PARAMETERS = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k"} | dict.fromkeys(
    ("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens"), "max_tokens"
)


def read_request(arguments: Mapping[str, Any]) -> ModelCall:
    call = ModelCall(prompt_ids=first(arguments, _ID_KEYS, as_ids))
    if not _BESIDE_IDS.isdisjoint(arguments):
        _read_beside_ids(call, arguments)
    if not call.has_prompt:
        call.history = first(arguments, arguments, as_history)
    for key, name in _PARAMETERS.items():
        if key in arguments and (value := as_number(arguments[key])) is not None:
            call.parameters[name] = value
    return call


def _read_beside_ids(call: ModelCall, arguments: Mapping[str, Any]) -> None:
    call.history = first(arguments, _HISTORY_KEYS, as_history)
    call.system = first(arguments, _SYSTEM_KEYS, _as_content)
    call.tool_definitions = first(arguments, _TOOL_KEYS, _as_content)
    call.model, call.previous_id = as_str(arguments.get("model")), as_str(arguments.get("previous_response_id"))
    call.continues_reply, call.echoes = arguments.get("continue_final_message") is True, arguments.get("echo") is True
    if call.history is None:
        call.prompt_text = first(arguments, _TEXT_KEYS, _as_prompt)
        if call.prompt_ids is None and not _PICTURE_KEYS.isdisjoint(arguments):
            _add_pictures(call, arguments)
    elif call.history and call.history is arguments.get("history") and (asked := _as_prompt(arguments.get("prompt"))):
        call.history = [*arguments["history"], {"role": "user", "content": asked}]
    if "input" in arguments:
        conversation = arguments.get("conversation")
        call.conversation_id = as_str(as_dict(conversation).get("id", conversation))


def _add_pictures(call: ModelCall, arguments: Mapping[str, Any]) -> None:
    """Pictures that are passed beside a prompt make one message with it, unless a template has laid the prompt out."""
    given = (value for key, value in arguments.items() if key in _PICTURE_KEYS)
    items = [item for value in given for item in (value if isinstance(value, (list, LazyList)) else [value])]
    pictures = [item for item in items if _may_be_picture(item)]
    if pictures and "<|" not in (text := as_str(call.prompt_text) or "") and "<start_of_turn>" not in text:
        call.history, call.prompt_text = [{"role": "user", "content": [text, *pictures] if text else pictures}], None


def _may_be_picture(value: object) -> bool:
    """Pixels stay in the journal until the conversation is read."""
    is_binary = isinstance(value, Lazy) and not isinstance(value, (LazyList, LazyText))
    return is_binary or embedded_picture(as_str(value) or value) is not None


def as_history(value: object) -> Sequence[Any] | None:
    """A list of messages, also where it comes as a batch of one."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], (list, LazyList)):
        value = value[0]
    if isinstance(value, LazyList):
        return value if value and not value.numbers() and is_message(value.first()) else None
    return value if isinstance(value, list) and value and is_message(value[0]) else None


def _as_prompt(value: object) -> str | LazyText | None:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value if isinstance(value, (str, LazyText)) and not is_placeholder(value) else None


def _as_content(value: object) -> object:
    return value if isinstance(value, (str, list, LazyList, LazyText)) and value and not is_placeholder(value) else None
