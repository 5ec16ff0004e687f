"""Splits text that one chat template rendered back into messages."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_rollout._base.jsontext import to_json
from otel_rollout._base.properties import on_first_use
from otel_rollout.trajectory.templates.tool_calls import Call, CallSyntax, Untyped, take_calls, typed_arguments
from otel_rollout.trajectory.templates.tool_lists import Tool, ToolList, take_tools

CONTROL_TOKEN = (
    r"<\|[^\s<>|]{1,40}\|?>|<[\w-]{1,40}\|>|</?｜[^<>]{1,40}>|<(?:start|end)_of_\w{1,20}>|<SPECIAL_\d{1,4}>|<seed:\w{1,20}>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|THINK|gMASK)\]|〈\|\w{1,20}\|〉|\]~!?b[\[\]]"
)
"""What the control tokens of most models look like."""
_START_OF_TEXT = re.compile(
    r"\s*(?:<\|(?:begin_?of_?text|startoftext|endoftext|pad)\|>|<(?:s|bos|pad|sop|BOS_TOKEN)>|\[gMASK\]"
    r"|<｜begin▁of▁sentence｜>|〈\|EOS\|〉)*\s*"
)
_ROLES = {"model": "assistant", "chatbot": "assistant", "tool_declare": "system"} | dict.fromkeys(
    ("ipython", "observation", "environment", "functions"), "tool"
)
_LONGEST_HEADER = 80


class TemplateMessage(dict[str, Any]):
    """A message whose content came through a chat template, and may still hold that template's markup."""

    __slots__ = ("template",)

    def __init__(self, template: Template, message: Mapping[str, Any]) -> None:
        super().__init__(message)
        self.template = template

    def copy(self) -> TemplateMessage:
        return TemplateMessage(self.template, self)

    def __reduce__(self) -> tuple[Any, ...]:
        # A template holds functions that cannot be pickled.
        return dict, (dict(self),)


class Reply(NamedTuple):
    """What a reply says, with the markup taken out."""

    content: str
    reasoning: str
    calls: list[Call]


class ResultTags(NamedTuple):
    """The tags around each tool result within one message. `open` is a pattern, which may have a group `name`."""

    open: str
    close: str


class _Segment(NamedTuple):
    """Where one message stands in a text. `header_start` is -1 if it has no header."""

    role: str
    name: str | None
    header_start: int
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Template:
    """The delimiters of one family of chat templates."""

    name: str
    mark: str = ""
    """Text that every prompt of the family holds."""
    headers: Mapping[str, str | None] = field(default_factory=dict)
    """The pattern of each header, with its role. None means that the first group of the pattern gives the role.

    A further group gives a tool's name."""
    ends: tuple[str, ...] = ()
    """What may close a message, longest first."""
    start: str = ""
    """The token that begins a prompt. The usual ones need not be given."""
    closes_prompts: bool = True
    """Whether messages other than replies always have an end marker. A header within one is then only text."""
    first_role: str | None = None
    """The role of a prompt's text before the first header, where the family leaves one header out."""
    reasoning: tuple[tuple[str, str], ...] = (("<think>", "</think>"),)
    calls: tuple[CallSyntax, ...] = ()
    read_parts: Callable[[str], Reply] | None = None
    """Reads a reply, in the families whose replies are made of several parts that each have a header."""
    results: tuple[ResultTags, ...] = ()
    read_result: Callable[[str], str] = str
    """Undoes any quoting of a tool's result."""
    tool_lists: tuple[ToolList, ...] = ()
    boilerplate: str = ""
    """The pattern of what the template itself adds to a system message, or around the text of a reply."""
    first_prompt: str = field(default="", repr=False)
    delimiters: Mapping[str, Any] | None = field(default=None, repr=False)
    """What the tokenizer said of its template and its control tokens."""

    def for_prompt(self, first_prompt: str, delimiters: Mapping[str, Any] | None) -> Template:
        return dataclasses.replace(self, first_prompt=first_prompt, delimiters=delimiters)

    @on_first_use
    def header(self) -> re.Pattern[str]:
        """An empty group ends each alternative, so that `lastgroup` tells which one matched."""
        return re.compile("|".join(f"(?:{pattern})(?P<_{n}>)" for n, pattern in enumerate(self.headers)) or "(?!)")

    @on_first_use
    def tools(self) -> list[Tool]:
        """The tools that the first prompt lists. They give the types of arguments that are written without quotes."""
        text = self.first_prompt
        messages = ((s.role, self.without_end(text[s.start : s.end])) for s in self._segments(text, "user"))
        return next(filter(None, (take_tools(*message, self.tool_lists)[1] for message in messages)), [])

    def begins(self, prompt: str) -> bool:
        """Whether a prompt starts as those of this template do."""
        if self.first_role and self.start and prompt.startswith(self.start):
            return bool(self.header.search(prompt))
        return bool(self.header.match(prompt, self._after_start(prompt)))

    def opens_a_reply(self, prompt: str) -> bool:
        """Whether a prompt ends with this template's header of a reply, and at most the start of its reasoning."""
        tail = prompt[-2 * _LONGEST_HEADER :]
        return self.reply_start(tail) < len(tail) and not self._read_reply(self.split(tail)[1]).content.strip()

    def split(self, text: str, role: str = "user", after: str = "") -> tuple[list[dict[str, Any]], str]:
        """The messages in a prompt, and whatever already stands in the reply that it leaves open.

        The text may be only what a prompt adds `after` a reply. Text before the first header has the given `role`.
        """
        if not self.headers:
            return list(self._messages(text, _Segment(role, None, -1, 0, len(text)))), ""
        # Some models end a reply by sampling the header of the next message.
        tail = after[-_LONGEST_HEADER:]
        carried = next((match[0] for match in self.header.finditer(tail) if match.end() == len(tail)), "")
        if not self.header.match(text):
            text = carried + text
        segments = self._segments(text, role, is_whole=not after)
        opening = ""
        if self._is_open(text, segments):
            opening = text[segments.pop().start :]
        return [message for segment in segments for message in self._messages(text, segment)], opening

    def reply_start(self, prompt: str) -> int:
        """Where the header of the reply that a prompt leaves open begins, or the prompt's length if there is none."""
        segments = self._segments(prompt, "user")
        return segments[-1].header_start if self._is_open(prompt, segments) else len(prompt)

    def reply(self, text: str) -> dict[str, Any]:
        """The model's words exactly, with any reasoning and tool calls in them also given as data."""
        reply = self._read_reply(text)
        message = TemplateMessage(self, {"role": "assistant", "content": text})
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = list(map(self._tool_call, reply.calls))
        return message

    def without_end(self, text: str) -> str:
        if not text[-_LONGEST_HEADER:].rstrip().endswith(self.ends) and not text[-_LONGEST_HEADER // 2 :].isspace():
            return text
        # `</s>` also closes HTML's strikethrough, so only those that nothing opened are end markers.
        end, unopened = len(text), text.count("</s>") - text.count("<s>") if "</s>" in self.ends else 0
        while True:
            stripped = end
            while stripped and text[stripped - 1].isspace():
                stripped -= 1
            marker = next((marker for marker in self.ends if text.endswith(marker, 0, stripped)), "")
            unopened -= marker == "</s>"
            if not marker or (marker == "</s>" and unopened < 0):
                return text[:end]
            end = stripped - len(marker)

    def plain_content(self, role: str, content: str) -> str:
        """A message's content without the markup, which a chat template would write again."""
        if role == "assistant":
            return self._read_reply(content).content
        if role == "tool":
            results = self._results(content)
            return self.read_result(results[0][1] if len(results) == 1 else content)
        content = take_tools(role, content, self.tool_lists)[0]
        return self._without_boilerplate(content) if role != "user" else content

    def _without_boilerplate(self, text: str) -> str:
        shorter = re.sub(self.boilerplate, "", text) if self.boilerplate else text
        return text if shorter == text else shorter.strip()

    def _segments(self, text: str, role: str, is_whole: bool = True) -> list[_Segment]:
        start = self._after_start(text) if is_whole and self.headers else 0
        role = (self.first_role if is_whole and role == "user" else None) or role
        segments, roles = [_Segment(role, None, -1, start, len(text))], list(self.headers.values())
        for match in self.header.finditer(text, start) if self.headers else ():
            last, groups = segments[-1], [group for group in match.groups() if group]
            role = roles[int(str(match.lastgroup)[1:])] or groups.pop(0).lower()
            role = _ROLES.get(role, role)
            if last.role == "assistant" and role == "assistant" and self.read_parts and last.header_start >= 0:
                continue
            is_inside = last.role != "assistant" and last.header_start >= 0 and self.closes_prompts
            if is_inside and not self._is_closed(text, last.start, match.start()):
                continue
            segments[-1] = last._replace(end=match.start())
            segments.append(_Segment(role, groups[0] if groups else None, match.start(), match.end(), len(text)))
        return segments

    def _after_start(self, text: str) -> int:
        """Where the first header or message is, after the token that begins a text and any padding."""
        usual = _START_OF_TEXT.match(text)
        start = max(usual.end() if usual else 0, len(self.start) if text.startswith(self.start) else 0)
        first = self.header.search(text, 0, start + _LONGEST_HEADER)
        return min(start, first.start()) if first else start

    def _is_closed(self, text: str, start: int, end: int) -> bool:
        return text[max(start, end - _LONGEST_HEADER) : end].rstrip().endswith(self.ends)

    def _is_open(self, text: str, segments: list[_Segment]) -> bool:
        last = segments[-1]
        return last.role == "assistant" and last.header_start >= 0 and not self._is_closed(text, last.start, last.end)

    def _messages(self, text: str, segment: _Segment) -> Iterator[dict[str, Any]]:
        role, raw, has_header = segment.role, text[segment.start : segment.end], segment.header_start >= 0
        content = self.without_end(raw)
        # Several families write a header that no message follows, and some sample the user's header to stop.
        may_be_empty = content != raw if role == "assistant" else role in ("user", "tool") and segment.start < len(text)
        if not content.strip() and not (has_header and may_be_empty):
            return
        if role == "assistant":
            yield self.reply(content)
            return
        named = {"name": segment.name} if segment.name and role == "tool" else {}
        for whole, _, found in self._results(content) or [(content if self.headers else raw, "", None)]:
            role = role if found is None else "tool"
            yield TemplateMessage(self, {"role": role, "content": whole, **named, **(found or {})})

    def _results(self, content: str) -> list[tuple[str, str, dict[str, str] | None]]:
        """Where the content is nothing but tool results: each with its tags, without them, and what they name."""
        for tags in self.results:
            if tags.close and not content.rstrip().endswith(tags.close.rstrip()):
                continue
            opening, found, position = re.compile(rf"\s*({tags.open})"), [], 0
            # A closing tag ends a result only before the next result, since a tool may print one.
            closing = re.compile(rf"{re.escape(tags.close)}(?=\s*(?:{tags.open}|\Z))" if tags.close else r"\Z")
            while (start := opening.match(content, position)) and (end := closing.search(content, start.end())):
                inner, position = content[start.end() : end.start()], end.end()
                if start[0].endswith("\n") and tags.close:
                    inner = inner.removesuffix("\n")
                named = {key: value for key, value in start.groupdict().items() if value}
                found.append((content[start.start(1) : position], inner, named))
            if found and not content[position:].strip():
                return list(found)
        return []

    def _read_reply(self, text: str) -> Reply:
        body = self.without_end(text)
        if self.read_parts:
            return self.read_parts(body)
        is_finished = body != text
        # After a tool's result, some templates leave it to the model to write its own header.
        if (
            self.header.match(body)
            and (own := self._segments(body, "assistant", is_whole=False)[1]).role == "assistant"
        ):
            body = body[own.start :]
        content, reasoning = self.take_reasoning(body, is_finished)
        content, calls = take_calls(content, self.calls)
        return Reply(self._without_boilerplate(content), reasoning, calls)

    def take_reasoning(self, text: str, is_finished: bool = True) -> tuple[str, str]:
        """A reply without its reasoning, and the reasoning."""
        for start, end in self.reasoning:
            if start[:1] not in text and end[:1] not in text:
                continue
            before, is_closed, content = text.partition(end)
            if before.lstrip().startswith(start):
                inside = before.lstrip().removeprefix(start).strip()
                # A model may ignore the marker that its template opens each reply with, and simply answer.
                return (inside, "") if is_finished and not is_closed else (content.strip(), inside)
            # The opening marker may have been in the prompt. Otherwise the reply only mentions the closing one.
            if is_closed and start not in before and not any(call.open in before for call in self.calls if call.open):
                return content.strip(), before.strip()
        return text, ""

    def _tool_call(self, call: Call) -> dict[str, Any]:
        needs_tools = isinstance(call.arguments, dict) and any(type(v) is Untyped for v in call.arguments.values())
        arguments = typed_arguments(call, self.tools) if needs_tools else call.arguments
        function = {"name": call.name, "arguments": to_json(arguments)}
        return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}
