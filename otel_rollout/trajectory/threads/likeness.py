"""When two messages say the same, and when one is a changed form of the other."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import msgspec

from otel_rollout.trajectory import templates
from otel_rollout.trajectory.content import Message
from otel_rollout.trajectory.lazy import shared_length

_NUMBER = re.compile(r"\d+")
_GRADING = re.compile(
    r"\b(?:grade[rs]?|grading|judge|evaluator|rubric|ground truth|(?:reference|gold|correct|expected) (?:answer|is))\b",
    re.I,
)
_VERDICT = re.compile(r"\b(?:rate|rating|score|evaluate|assess|verdict|reference|solution)\b", re.I)
_REFERENCE = re.compile(r"\b(?:ground truth|(?:reference|gold) answer)\b", re.I)
_ANSWER = re.compile(r"\b(?:ground truth|rubric|reference|gold|correct|expected|answer|solution)\b", re.I)
_SUMMARY = re.compile(r"\b(?:summar|recap|compact|condens)", re.I)
_SHARED_CHARACTERS = 24
_in_key_order = msgspec.json.Encoder(order="deterministic").encode


class Gist(NamedTuple):
    """What a message says, without what a loop or a template drops when it repeats one: reasoning, markup and ids."""

    role: str
    text: str
    pictures: tuple[str, ...]
    calls: tuple[tuple[str, Any], ...]


def gist(message: Message) -> Gist:
    content = (templates.without_markup(message) if message["role"] == "assistant" else message)["content"]
    pictures: tuple[str, ...] = ()
    if not isinstance(content, str):
        pictures = tuple(part["image_url"]["url"] for part in content if part["type"] != "text")
        content = "".join(part["text"] for part in content if part["type"] == "text")
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = tuple((function["name"], normal_arguments(function["arguments"])) for function in functions)
    return Gist(message["role"], content.strip(), pictures, calls)


def normal_arguments(arguments: str) -> object:
    try:
        return _in_key_order(msgspec.json.decode(arguments))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return arguments


def is_form_of(echo: Gist, said: Gist) -> bool:
    """Whether a message of a history is the other one, perhaps cut, added to, or with its calls parsed or spelt out."""
    if echo.calls and said.calls:
        return set(echo.calls) <= set(said.calls)
    if echo.calls:
        return echo.text in said.text and all(name in said.text for name, _ in echo.calls)
    if said.calls and all(name in echo.text for name, _ in said.calls):
        return True
    if not (echo.text and said.text):
        return echo.text == said.text
    return echo.text in said.text or said.text in echo.text


def resemble(first: str, second: str) -> bool:
    """Whether two texts look made from one pattern, such as a system prompt with a turn counter."""
    if first == second:
        return True
    shorter = min(len(first), len(second))
    shared = shared_length(first, second) + shared_length(first[::-1], second[::-1])
    return shared >= max(_SHARED_CHARACTERS, shorter // 2) or _NUMBER.sub("", first) == _NUMBER.sub("", second)


def is_grading(text: str, earlier: str) -> bool:
    """Whether a text speaks of grading where the earlier one did not. Its call is then taken for a judge's."""
    return bool(_GRADING.search(text)) and not _GRADING.search(earlier)


def asks_for_a_verdict(text: str, earlier: str) -> bool:
    """As `is_grading`, with words too common to go by unless the text has replaced the whole system prompt."""
    return not resemble(text, earlier) and bool(_VERDICT.search(text)) and not _VERDICT.search(earlier)


def names_a_reference(text: str) -> bool:
    return bool(_REFERENCE.search(text))


def may_give_the_answer(text: str) -> bool:
    return bool(_ANSWER.search(text))


def is_about_summary(text: str) -> bool:
    return bool(_SUMMARY.search(text))


def quotes(text: str, reply: Gist) -> bool:
    """Whether a text holds a reply as whole words."""
    found = text.find(reply.text) if reply.text else -1
    while found >= 0:
        around = text[max(0, found - 1) : found] + text[found + len(reply.text) :][:1]
        if not any(map(str.isalnum, around)):
            return True
        found = text.find(reply.text, found + len(reply.text))
    return False


def after_reply(text: str, earlier: str, reply: str) -> str | None:
    """What follows the reply, where a loop keeps its whole transcript in one message and appends to that."""
    if not (earlier and reply and text.startswith(earlier)):
        return None
    rest = text[len(earlier) :].lstrip()
    return rest[len(reply) :] if rest.startswith(reply) else None
