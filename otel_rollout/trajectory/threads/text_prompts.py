"""Reads the prompts that came as text or as token ids. Only what one adds to a recent prompt is split into messages."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_rollout.trajectory import templates
from otel_rollout.trajectory.calls import Choice
from otel_rollout.trajectory.content import Message, content_text
from otel_rollout.trajectory.decoding import BROKEN, CONTEXT_TOKENS, Decoder
from otel_rollout.trajectory.lazy import plain, shared_length
from otel_rollout.trajectory.model import Span
from otel_rollout.trajectory.span_text import TextDecoder
from otel_rollout.trajectory.templates import Template
from otel_rollout.trajectory.threads.numbering import MessageNumbers, Numbered
from otel_rollout.trajectory.threads.turn import Turn

RECENT_PROMPTS = 12

_CUT_OFF = ("abort", "aborted", "length", "max_tokens", "max_output_tokens", "pause_turn")
_LONGEST_HEADER = 200
_ANCHOR_CHARACTERS = 16


class _ReplyStart(NamedTuple):
    """A place in a text from which it can be split again: the header of a reply, with the messages before it."""

    offset: int
    before: Numbered
    earlier: _ReplyStart | None


class _Reply(NamedTuple):
    """One reply to a recent prompt."""

    text: str
    message: Message
    choice: Choice
    turn: Turn


@dataclass(slots=True)
class _Prompt:
    """A recent prompt, with every reply that was sampled for it."""

    text: str
    template: Template
    read: Numbered
    prefill: str = ""
    reply_start: _ReplyStart | None = None
    is_rewritten: bool = False
    replies: list[_Reply] = field(default_factory=list)


def is_cut_off(choice: Choice) -> bool:
    return choice.finish_reason in _CUT_OFF


def sampled_text(span: Span, index: int) -> str | None:
    """A choice's ids decoded, which keeps its special tokens, or else its text."""
    choice, text = span.call.choices[index], span.lazy_text
    if index == 0 and text and text.response is not None:
        return str(plain(text.response))
    if text and text.other_choices and 0 < index <= len(text.other_choices):
        return text.other_choices[index - 1] or choice.text
    if span.decoder and choice.token_ids is not None:
        return span.decoder.reply(choice.token_ids, [plain(text and text.prompt) or "", dropped_space(span, index)])
    return choice.text


def dropped_space(span: Span, index: int) -> str:
    """The space that `sampled_text` lacks at its start, which matters where it goes on from a prefill."""
    if (text := span.lazy_text) and text.dropped_spaces:
        return "".join(text.dropped_spaces[index : index + 1])
    call = span.call
    return span.decoder.decoder.dropped_space(call.prompt_ids, call.choices[index].token_ids) if span.decoder else ""


def _as_characters(ids: Sequence[int]) -> str:
    """One character for each id, and none of them a space or markup, so that undecoded ids can be read as a text."""
    return "".join([chr(0x10000 + token % 0x100000) for token in ids])


class TextPrompts:
    """Fills in the turns of one rollout whose prompts are text."""

    def __init__(self, numbers: MessageNumbers) -> None:
        self._numbers = numbers
        self._recent: deque[_Prompt] = deque(maxlen=RECENT_PROMPTS)
        self._undecoded = TextDecoder(Decoder(_as_characters, needs_context=False))

    def read(self, turn: Turn) -> bool:
        """False if the call has no such prompt."""
        span, call, decoded = turn.span, turn.span.call, turn.span.lazy_text
        text = plain(decoded.prompt if decoded and decoded.prompt is not None else call.prompt_text)
        replies = [sampled_text(span, index) for index in range(len(call.choices))]
        if text is None and call.prompt_ids is not None and not any(c.message or c.text for c in call.choices):
            turn.is_readable, text = False, self._undecoded.prompt(call)
            replies = [self._undecoded.reply(choice.token_ids or ()) for choice in call.choices]
        if text is None:
            return False
        prompt = self._prompt(text, turn, decoded and decoded.delimiters)
        turn.messages, turn.keys = self._numbers.with_system(call.system, prompt.read)
        turn.prefill, turn.template, turn.is_rewritten = prompt.prefill, prompt.template, prompt.is_rewritten
        for index, (choice, reply) in enumerate(zip(call.choices, replies, strict=True)):
            # Plain text has no header from which the next prompt could be split, if it resumes this reply.
            is_joined = prompt.prefill or (is_cut_off(choice) and not prompt.template.headers)
            space = dropped_space(span, index) if reply and is_joined else ""
            said = _joined(span, choice, prompt.prefill and prompt.prefill + space, reply) if reply else None
            turn.replies.append(message := choice.message or (prompt.template.reply(said) if said else None))
            if message and (reply := reply or content_text(message)):
                prompt.replies.append(_Reply(space + reply, message, choice, turn))
        return True

    def _prompt(self, text: str, turn: Turn, delimiters: dict[str, object] | None) -> _Prompt:
        for earlier in reversed(self._recent):
            if earlier.text == text:
                return earlier
        prompt = next(self._continuations(text, turn), None)
        if prompt is None:
            template = templates.choose(text, delimiters)
            prompt = self._split(text, 0, _Prompt("", template, Numbered([], ())), "user")
        self._recent.append(prompt)
        return prompt

    def _continuations(self, text: str, turn: Turn) -> Iterator[_Prompt]:
        """Ways to read the text as going on from a recent prompt, the surest first."""
        for earlier in reversed(self._recent):
            if text.startswith(earlier.text):
                yield from self._after_reply(text, turn, earlier)
            # Another template may have changed the replies, as those that drop old reasoning do.
            if earlier.template.headers:
                start = earlier.reply_start
                if start and not text.startswith(earlier.text[: start.offset]):
                    shared = shared_length(text, earlier.text)
                    while start and start.offset > shared:
                        start = start.earlier
                if start:
                    base = _Prompt("", earlier.template, start.before, reply_start=start.earlier)
                    yield self._split(text, start.offset, base, "assistant", after=" ")
                elif changed := self._with_new_beginning(text, earlier):
                    yield from self._after_reply(text, turn, changed)
            else:
                yield from self._around_reply(text, turn, earlier)

    def _with_new_beginning(self, text: str, earlier: _Prompt) -> _Prompt | None:
        """The earlier prompt as it stands in this one, where only what precedes its first reply has changed."""
        first = earlier.reply_start
        while first and first.earlier:
            first = first.earlier
        if first is None or not earlier.replies or not earlier.template.begins(text):
            return None
        rest = earlier.text[first.offset :]
        at = text.find((rest[:_LONGEST_HEADER] + earlier.replies[-1].text)[:_LONGEST_HEADER])
        if at < 0 or not text.startswith(rest, at):
            return None
        head = self._numbers.number(earlier.template.split(text[:at])[0])
        count = len(first.before.keys)
        read = head.then(Numbered(earlier.read.messages[count:], earlier.read.keys[count:]))
        start = _ReplyStart(at, head, None)
        return _Prompt(text[: at + len(rest)], earlier.template, read, earlier.prefill, start, replies=earlier.replies)

    def _after_reply(self, text: str, turn: Turn, earlier: _Prompt) -> Iterator[_Prompt]:
        template, start = earlier.template, len(earlier.text)
        for reply, message, choice, said_in in sorted(earlier.replies, key=lambda each: -len(each.text)):
            is_ended = (unended := template.without_end(reply)) != reply
            form = next((f for f in (reply, unended.rstrip()) if f and text.startswith(f, start)), None)
            if form is None:
                continue
            rest = text[start + len(form) :]
            acted = turn.actions > said_in.actions
            may_go_on = bool(template.headers) and is_cut_off(choice)
            header = template.header.search(rest) if may_go_on else None
            if header and not is_ended and template.without_end(rest[: header.start()].rstrip()).strip():
                # The reply went on after it was cut off, so only the template can tell where it ends.
                continue
            adds_to_reply = may_go_on and not (acted or header)
            if not is_ended and (adds_to_reply or not rest.strip()):
                yield _Prompt(text, template, earlier.read, earlier.prefill + form + rest, earlier.reply_start)
            echo = self._numbers.number([message])
            base = _Prompt("", template, earlier.read.then(echo), reply_start=earlier.reply_start)
            yield self._split(text, start + len(form), base, "tool" if acted else "user", after=form)

    def _around_reply(self, text: str, turn: Turn, earlier: _Prompt) -> Iterator[_Prompt]:
        """Plain text has no headers. What is new in it follows the last reply, wherever that now stands."""
        template, is_extension = earlier.template, bool(earlier.text) and text.startswith(earlier.text)
        for reply in reversed(earlier.replies):
            if not turn.speaks_as(reply.turn) or not (said := template.without_end(reply.text).strip()):
                continue
            if is_extension:
                is_latest = earlier is self._recent[-1] and turn.span.name == reply.turn.span.name
                place = _place_after(text, len(earlier.text), said, may_be_changed=is_latest, turn=turn)
            else:
                place = _place_within(text, earlier, said)
            if place is None:
                continue
            changed = "" if is_extension else _changed_lines(text[: place.start].rstrip(), earlier.text.rstrip())
            added = [reply.message, *template.split(changed, "user", " ")[0]]
            base = _Prompt("", template, earlier.read.then(self._numbers.number(added)))
            prompt = self._split(text, place.stop, base, "tool" if turn.actions > reply.turn.actions else "user", " ")
            prompt.is_rewritten = not is_extension
            yield prompt

    def _split(self, text: str, start: int, base: _Prompt, role: str, after: str = "") -> _Prompt:
        """`base` has the messages of the text before `start`."""
        template = base.template
        messages, prefill = template.split(text[start:], role, after)
        read = base.read.then(self._numbers.number(messages))
        reply_start = None
        if template.headers:
            tail = text[max(0, len(text) - len(prefill) - _LONGEST_HEADER) :]
            if (offset := template.reply_start(tail)) < len(tail):
                reply_start = _ReplyStart(len(text) - len(tail) + offset, read, base.reply_start)
        return _Prompt(text, template, read, prefill, reply_start or base.reply_start)


def _place_after(text: str, start: int, said: str, *, may_be_changed: bool, turn: Turn) -> range | None:
    """Where a reply stands in a text that extends its prompt. A loop may keep only part of it, or encode it anew."""
    if (found := text.find(said, start, start + _ANCHOR_CHARACTERS + len(said))) >= 0:
        return range(found, found + len(said))
    rest = text[start : start + _ANCHOR_CHARACTERS + len(said)]
    found = start + len(rest) - len(rest.lstrip())
    length = shared_length(rest.lstrip(), said)
    return (
        range(found, found + length) if may_be_changed and (length > len(said) // 2 or not turn.is_readable) else None
    )


def _place_within(text: str, earlier: _Prompt, said: str) -> range | None:
    """Where a reply stands in a rewritten text: after the end of its prompt, or in place of the reply before it."""
    ending, shared = earlier.text.rstrip()[-_ANCHOR_CHARACTERS:], shared_length(text, earlier.text)
    keeps_replies, found = len(earlier.read.keys) > 1, text.rfind(said)
    # In a prompt that has never held a reply, words that were there last time too are only a list of actions, say.
    while found >= 0 and (keeps_replies or found + len(said) > shared):
        if text[max(0, found - 64) : found].rstrip().endswith(ending) or (keeps_replies and 0 < found <= shared):
            return range(found, found + len(said))
        found = text.rfind(said, 0, found)
    return None


def _joined(span: Span, choice: Choice, prefill: str, reply: str) -> str:
    """A reply that was cut off and resumed may have been cut inside a character."""
    if prefill.endswith(BROKEN) and span.decoder and span.call.prompt_ids and choice.token_ids:
        before = span.call.prompt_ids[-CONTEXT_TOKENS:]
        whole = span.decoder.reply(before).rstrip(BROKEN)
        return prefill.rstrip(BROKEN) + span.decoder.reply([*before, *choice.token_ids])[len(whole) :]
    return prefill + reply


def _changed_lines(text: str, earlier: str) -> str:
    """The lines of a text that stand where it differs from an earlier one, and that the earlier one lacks."""
    start = text.rfind("\n", 0, shared_length(text, earlier)) + 1
    end = text.find("\n", max(start, len(text) - shared_length(text[::-1], earlier[::-1])))
    lines = text[start : None if end < 0 else end].splitlines(keepends=True)
    return "".join(line for line in lines if line.strip() not in earlier)
