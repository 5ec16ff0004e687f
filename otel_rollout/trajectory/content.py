"""What a message says: text and pictures, from the parts and blocks of any client."""

from __future__ import annotations

import base64
from typing import Any

from otel_rollout._base.jsontext import as_text

Message = dict[str, Any]
"""OpenAI style: `role`, `content` and, where they apply, `reasoning_content`, `tool_calls`, `tool_call_id`, `name`."""

Content = str | list[dict[str, Any]]
"""A string, or where there are pictures a list of `text` and `image_url` parts."""

PICTURE = "[image]"
"""Stands for a picture in text."""

_TEXT_KEY_OF_TYPE = {"text": "text", "input_text": "text", "output_text": "text", "summary_text": "text"} | {
    "reasoning_text": "text",
    "refusal": "refusal",
}
_PICTURE_TYPES = ("image", "image_url", "input_image", "image_pil", "computer_screenshot", "image-url")
_SIGNATURES = {b"\x89PNG\r\n\x1a\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}
BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")
_PICTURE_DEPTH = 4


def read_content(raw: object) -> Content:
    if raw is None or (isinstance(raw, str) and not _is_data_url(raw)):
        return raw or ""
    parts = [_part(part) for part in (raw if isinstance(raw, list) else [raw])]
    return parts if any(part["type"] != "text" for part in parts) else "".join(part["text"] for part in parts)


def result_content(result: object) -> Content:
    """What a tool returned, whole: as JSON unless it is text, and with its pictures as pictures."""
    if is_blocks(result):
        return read_content(result)
    urls: list[str] = []
    text = as_text(_take_pictures(result, urls, _PICTURE_DEPTH))
    if not urls:
        return text
    return [*([{"type": "text", "text": text}] if text != PICTURE else []), *map(_picture_part, urls)]


def is_blocks(value: object) -> bool:
    """Whether this is a list of content blocks, as opposed to a list of records that happen to have a `type`."""
    return isinstance(value, list) and bool(value) and all(map(_is_block, value))


def _is_block(block: object) -> bool:
    if not isinstance(block, dict):
        return False
    if block.get("type") in ("text", "input_text", "output_text"):
        extras = {key for key, value in block.items() if value is not None} - {"type", "text", "id"}
        return isinstance(block.get("text"), str) and extras <= {"annotations", "cache_control", "meta", "_meta"}
    return embedded_picture(block) is not None or (block.get("type") == "image_url" and bool(_address(block)))


def content_text(message: Message) -> str:
    """The content as one string, with a placeholder for each picture."""
    content = message.get("content")
    if not isinstance(content, list):
        return "" if content is None else as_text(content)
    return "\n".join(part["text"] if part["type"] == "text" else PICTURE for part in content)


def join_content(first: Content, second: Content) -> Content:
    if isinstance(first, str) and isinstance(second, str):
        return first + second
    return [part for content in (first, second) if content for part in _as_parts(content)]


def _as_parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def embedded_picture(value: object) -> str | None:
    """The data URL of a value that is itself a picture. An address alone does not make a value one."""
    if isinstance(value, str):
        return value if _is_data_url(value) else None
    if isinstance(value, bytes):
        kind = next((name for start, name in _SIGNATURES.items() if value.startswith(start)), None)
        kind = "webp" if value[:4] == b"RIFF" and value[8:12] == b"WEBP" else kind
        return kind and f"data:image/{kind};base64,{base64.b64encode(value).decode()}"
    if not isinstance(value, dict) or value.get("type") not in (*_PICTURE_TYPES, "blob", "binary"):
        return None
    # Anthropic has the data in `source`. MCP, LangChain and the GenAI conventions have it in the block itself.
    holder = value["source"] if isinstance(value.get("source"), dict) else value
    media_type = holder.get("media_type") or holder.get("mimeType") or holder.get("mime_type")
    data = holder.get("data") or holder.get("base64") or holder.get("content")
    if isinstance(data, str) and str(media_type).startswith("image/"):
        return data if _is_data_url(data) else f"data:{media_type};base64,{data}"
    inner = data if isinstance(data, bytes) else _address(value)
    return embedded_picture(inner) if isinstance(inner, (str, bytes)) else None


def is_bare_picture(value: str | bytes) -> bool:
    """Whether this begins as a picture's file does, or as the base64 of one."""
    return value.startswith(tuple(_SIGNATURES)) if isinstance(value, bytes) else value.startswith(BASE64_STARTS)


def _is_data_url(text: str) -> bool:
    return text.startswith("data:image/") and ";base64," in text[:40] and " " not in text


def _address(part: dict[str, Any]) -> object:
    """What a picture's part points to, which clients nest under one of these keys or two."""
    found: Any = part
    for _ in range(3):
        if isinstance(found, dict):
            keys = ("image_url", "image", "image_pil", "source", "url", "uri", "path")
            found = next((found[key] for key in keys if found.get(key)), None)
    return found


def _picture_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def _part(part: object) -> dict[str, Any]:
    if url := embedded_picture(part):
        return _picture_part(url)
    if not isinstance(part, dict):
        return {"type": "text", "text": as_text(part)}
    kind = part.get("type")
    is_picture = kind in _PICTURE_TYPES or part.get("modality") == "image" or (kind is None and "image" in part)
    if is_picture and isinstance(address := _address(part), (str, bytes)):
        if isinstance(address, bytes):
            address = embedded_picture(address) or as_text(address)
        return _picture_part(address)
    key = _TEXT_KEY_OF_TYPE.get(str(kind)) or ("text" if part.keys() == {"text"} else None)
    text = key and part.get(key, part.get("content"))
    return {"type": "text", "text": text if isinstance(text, str) else as_text(part)}


def _take_pictures(value: Any, urls: list[str], depth: int) -> Any:
    """The value with a placeholder for each picture in it, whose URL goes to `urls`."""
    if url := embedded_picture(value):
        urls.append(url)
        return PICTURE
    if depth and isinstance(value, dict):
        return {key: _take_pictures(item, urls, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list):
        return [_take_pictures(item, urls, depth - 1) for item in value]
    return value
