"""Reads the messages of any client into OpenAI's form."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from otel_rollout._base.jsontext import as_text, from_json
from otel_rollout.trajectory.content import Message, join_content, read_content, result_content
from otel_rollout.trajectory.content import content_text as content_text

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "function": "tool", "tool-response": "tool"} | {
    "tool-call": "assistant"
}
_LANGCHAIN_TYPES = ("system", "human", "ai", "tool")
_CALL_BLOCKS = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call")
_REASONING_BLOCKS = ("thinking", "redacted_thinking", "reasoning")
_CALL_ITEM_ARGUMENTS = ("arguments", "input", "action", "actions", "operation", "code", "queries")


class FailedResult(dict[str, Any]):
    """A tool's message that its client marked as an error. OpenAI's form has no key for that."""


def as_messages(value: object) -> list[Message] | None:
    """The value as messages, if it is a list of them in any client's form."""
    return read_messages(value) if isinstance(value, list) and value and all(map(is_message, value)) else None


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return "role" in value or _is_item(value) or (value.get("type") in _LANGCHAIN_TYPES and "content" in value)


def read_messages(items: Iterable[object]) -> list[Message]:
    return joined_replies(message for item in items for message in read_message(item))


def joined_replies(messages: Iterable[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        append_message(joined, message)
    return joined


def append_message(messages: list[Message], message: Message) -> None:
    """Some APIs give one reply's reasoning, its text and each of its calls apart. These join into one message."""
    if messages and messages[-1]["role"] == message["role"] == "assistant":
        last = messages[-1]
        only_calls = not message["content"] and bool(message.get("tool_calls") or message.get("reasoning_content"))
        if only_calls or not (last["content"] or last.get("tool_calls")):
            messages[-1] = join_replies(last, message)
            return
    messages.append(message)


def join_replies(first: Message, second: Message) -> Message:
    joined = {**first, **second, "content": join_content(first["content"], second["content"])}
    for key in ("reasoning_content", "tool_calls"):
        if key in first and key in second:
            joined[key] = first[key] + second[key]
    return joined


def read_message(raw: object) -> list[Message]:
    """One entry of a history. It may be several messages, since some clients put tool results in a user's."""
    if not isinstance(raw, dict) or not is_message(raw):
        return [{"role": "user", "content": read_content(raw)}]
    if "role" not in raw and _is_item(raw):
        return _from_item(raw)
    role = as_text(raw.get("role") or raw.get("type") or "assistant")
    role = _ROLES.get(role, role)
    content = raw["parts"] if "parts" in raw else raw.get("content")
    if not isinstance(content, list):
        return [_message(role, raw, content)]
    messages: list[Message] = []
    said: list[Any] = []
    reasoning, calls = [], []
    for block in content:
        kind = str(block.get("type")) if isinstance(block, dict) else ""
        if kind in ("tool_result", "tool_call_response"):
            messages.append(_result(block, raw))
        elif kind in _CALL_BLOCKS:
            calls.append(block)
        elif kind in _REASONING_BLOCKS:
            thought = block.get("thinking") or block.get("content") or block.get("reasoning") or block.get("text")
            reasoning.append(read_content(thought) if isinstance(thought, list) else thought)
        else:
            said.append(block)
    if said or calls or reasoning or not messages:
        apart = {"reasoning_content": "\n\n".join(map(as_text, filter(None, reasoning))), "tool_calls": calls}
        messages.append(_message(role, raw | {key: raw.get(key) or value for key, value in apart.items()}, said))
    return messages


def _message(role: str, raw: dict[str, Any], content: object) -> Message:
    audio = raw.get("audio")
    content = content or raw.get("refusal") or (isinstance(audio, dict) and audio.get("transcript")) or content
    message: Message = {"role": role, "content": _content(role, content)}
    message |= {key: as_text(raw[key]) for key in ("name", "tool_call_id") if raw.get(key) is not None}
    reasoning = raw.get("reasoning_content") or raw.get("reasoning") or raw.get("thinking")
    if reasoning and isinstance(reasoning, str):
        message["reasoning_content"] = reasoning
    calls = raw.get("tool_calls") or (raw.get("function_call") and [raw["function_call"]])
    if calls and isinstance(calls, list):
        message["tool_calls"] = list(map(_tool_call, calls))
    return (
        FailedResult(message) if role == "tool" and (raw.get("is_error") or raw.get("status") == "error") else message
    )


def _content(role: str, content: object) -> Any:
    """A tool's message may hold any value, such as a list of search hits, and that is kept whole."""
    if role != "tool" or content is None or content == []:
        return read_content(content)
    is_parts = isinstance(content, list) and all(
        isinstance(p, dict) and p.keys() == {"type", "content"} for p in content
    )
    return read_content(content) if is_parts else result_content(content)


def _result(block: dict[str, Any], holder: dict[str, Any]) -> Message:
    """Anthropic's `tool_result`, or the GenAI conventions' `tool_call_response`, where pydantic-ai says `result`."""
    content = next((block[key] for key in ("content", "response", "result") if block.get(key) is not None), None)
    call_id, name = block.get("tool_use_id") or block.get("id"), block.get("name") or holder.get("name")
    return _message("tool", {"tool_call_id": call_id, "name": name, "is_error": block.get("is_error")}, content)


def _tool_call(raw: object) -> dict[str, Any]:
    call: dict[str, Any] = raw if isinstance(raw, dict) else {"arguments": raw}
    function: dict[str, Any] = next(
        (call[key] for key in ("function", "custom") if isinstance(call.get(key), dict)), call
    )
    arguments: object = next(
        (function[key] for key in ("arguments", "input", "args") if function.get(key) is not None), {}
    )
    described = {"name": as_text(function.get("name") or ""), "arguments": as_text(arguments)}
    return {**({"id": as_text(call["id"])} if call.get("id") else {}), "type": "function", "function": described}


def _is_item(raw: dict[str, Any]) -> bool:
    """Whether this is one of the Responses API's items that have no role."""
    kind = raw.get("type")
    return isinstance(kind, str) and (
        kind in ("reasoning", "item_reference") or kind.endswith(("_call", "_call_output"))
    )


def _from_item(item: dict[str, Any]) -> list[Message]:
    kind, call_id = item["type"], item.get("call_id") or item.get("id")
    if kind == "item_reference":
        return []
    if kind == "reasoning":
        parts = item.get("content") or item.get("summary")
        texts = [as_text(read_content([part])) for part in parts] if isinstance(parts, list) else []
        return [_message("assistant", {"reasoning_content": "\n\n".join(texts)}, "")] if any(texts) else []
    if kind.endswith("_output"):
        return [_message("tool", {"tool_call_id": call_id}, item.get("output"))]
    arguments: object = next((item[key] for key in _CALL_ITEM_ARGUMENTS if item.get(key) is not None), {})
    call = {"id": call_id, "name": item.get("name") or kind.removesuffix("_call"), "arguments": arguments}
    return [_message("assistant", {"tool_calls": [call]}, "")]


def read_tools(definitions: object) -> list[dict[str, Any]]:
    """Tool definitions in OpenAI's chat form. A provider's built-in tool, which has no schema, stays as it is."""
    listed, tools = from_json(definitions), []
    for tool in map(from_json, listed if isinstance(listed, list) else ()):
        if not isinstance(tool, dict):
            continue
        is_flat = "name" in tool and tool.get("type") in (None, "function", "custom") and "function" not in tool
        if is_flat:
            schema = tool.get("parameters") or tool.get("input_schema") or tool.get("inputSchema")
            function = {"name": tool["name"], "description": tool.get("description"), "parameters": from_json(schema)}
            tool = {"type": "function", "function": {key: part for key, part in function.items() if part is not None}}
        tools.append(tool)
    return tools
