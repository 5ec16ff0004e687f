"""Messages in the `parts` form of the GenAI conventions, written so that reading them back changes nothing."""

from __future__ import annotations

from typing import Any

from otel_rollout._base.jsontext import as_text, from_json, to_json
from otel_rollout.trajectory.content import Message
from otel_rollout.trajectory.messages import read_message

_FINISH_REASONS = {
    **dict.fromkeys(("end_turn", "stop_sequence", "eos", "completed"), "stop"),
    **dict.fromkeys(("max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), "tool_call"),
}


def to_parts(message: Message) -> dict[str, Any]:
    written = {**message}
    content, calls = written.pop("content"), written.pop("tool_calls", None)
    parts = written["parts"] = []
    if "reasoning_content" in written:
        parts.append({"type": "reasoning", "content": written.pop("reasoning_content")})
    if isinstance(content, list):
        parts += map(_content_part, content)
    elif message["role"] == "tool":
        parts.append({"type": "tool_call_response", "id": written.pop("tool_call_id", None), "response": content})
    elif content or not calls:
        parts.append({"type": "text", "content": content})
    if calls:
        parts += map(_call_part, calls)
    return written


def finish_reason(message: Message, reported: str | None) -> str:
    """The conventions require one of every output message, also where the model's server reported none."""
    if reported:
        return _FINISH_REASONS.get(reported, reported)
    return "tool_call" if message.get("tool_calls") else "stop"


def _content_part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return {"type": "text", "content": part["text"]}
    url = part["image_url"]["url"]
    header, is_inline, data = url.partition(";base64,")
    if is_inline and header.startswith("data:"):
        return {"type": "blob", "modality": "image", "mime_type": header.removeprefix("data:"), "content": data}
    return {"type": "uri", "modality": "image", "uri": url}


def _call_part(call: dict[str, Any]) -> dict[str, Any]:
    text = call["function"]["arguments"]
    arguments = from_json(text)
    part = {"type": "tool_call", "id": call.get("id"), "name": call["function"]["name"], "arguments": arguments}
    # The spacing is the model's own, and parsing loses it.
    return part if as_text(arguments) == text else part | {"arguments_text": text}


def from_parts(written: object) -> Message:
    """The message that `to_parts` wrote. One that was cut or changed on the way is read as well as it can be."""
    try:
        return _exactly(written)
    except (KeyError, TypeError, AttributeError):
        return next(iter(read_message(written)), {"role": "user", "content": to_json(written)})


def _exactly(written: Any) -> Message:
    message: Message = {"role": _text(written["role"]), "content": ""}
    said: list[dict[str, Any]] = []
    for part in written["parts"]:
        if part["type"] == "reasoning":
            message["reasoning_content"] = _text(part["content"])
        elif part["type"] == "tool_call":
            function = {
                "name": _text(part["name"]),
                "arguments": as_text(part.get("arguments_text", part["arguments"])),
            }
            call_id = {} if part["id"] is None else {"id": _text(part["id"])}
            message.setdefault("tool_calls", []).append({**call_id, "type": "function", "function": function})
        elif part["type"] == "tool_call_response":
            message |= {} if part["id"] is None else {"tool_call_id": _text(part["id"])}
            said.append({"type": "text", "text": _text(part["response"])})
        elif part["type"] == "text":
            said.append({"type": "text", "text": _text(part["content"])})
        else:
            url = _text(part["uri"]) if part["type"] == "uri" else f"data:{part['mime_type']};base64,{part['content']}"
            said.append({"type": "image_url", "image_url": {"url": url}})
    is_text = all(part["type"] == "text" for part in said)
    message["content"] = "".join(part["text"] for part in said) if is_text else said
    return message | {key: _text(written[key]) for key in ("name", "tool_call_id") if key in written}


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value
