"""A conversation as the plain text that a person would look for in it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

from otel_rollout._base import semconv
from otel_rollout._base.jsontext import as_text, from_json
from otel_rollout._base.wording import without_images
from otel_rollout.index import facts
from otel_rollout.trajectory import templates
from otel_rollout.trajectory.lazy import continues, plain
from otel_rollout.trajectory.messages import content_text
from otel_rollout.trajectory.model import Message, Span, Trajectory
from otel_rollout.trajectory.tree import ends_before

_ESCAPE = re.compile(r'\\(?:u([0-9a-fA-F]{4})|(["\\/nt]))')
_ESCAPED = {"n": "\n", "t": "\t"}
# A tool's argument may itself be JSON text, which is then escaped twice.
_ESCAPE_DEPTH = 2
_OPENING_CHARACTERS = 4000


def searchable_text(rollout: Trajectory) -> str:
    """Every thread's messages."""
    if (text := text_of_spans(text_spans(rollout))) is not None:
        return text
    messages = (message for thread in rollout.threads for message in thread.messages[thread.shared :])
    return _with_unescaped("\n".join(text for message in messages for text in _message_texts(message)))


def text_spans(rollout: Trajectory) -> list[Span]:
    """The few spans that hold all the text of a plain token loop, or none for any other rollout.

    The first is the last model call. What came after its reply is in the last tools, or else in the loop's own tokens.
    """
    if not (turns := _one_token_sequence(rollout)):
        return []
    last = turns[-1]
    later = [span for span in rollout.spans if span.kind == semconv.TOOL and not ends_before(span, last)]
    if tools := [span for span in later if span.lazy_result is not None]:
        return [last, *tools]
    return [last, loop] if (loop := facts.whole_sequence(rollout)) else [last]


def text_of_spans(spans: Sequence[Span]) -> str | None:
    """The searchable text from what `text_spans` gave. None if it cannot be had from those alone."""
    if not (spans and (last := spans[0]).decoder and last.call.prompt_ids and last.call.choice.token_ids):
        return None
    decoder, ids, results = last.decoder.decoder, cast("list[int]", last.call.prompt_ids[:]), []
    ids += last.call.choice.token_ids
    for span in spans[1:]:
        if span.kind == semconv.TOOL:
            results.append(without_images(as_text(plain(span.lazy_result))))
        elif (seen := len(ids) - len(span.call.prompt_ids or ())) > 0:
            ids += (span.call.choice.token_ids or ())[seen:]
    text = decoder.decode(ids)
    # The headers go, or a search for "user" would find every rollout.
    template = templates.choose(text[:_OPENING_CHARACTERS], decoder.delimiters)
    return _with_unescaped("\n".join([template.header.sub("\n", text) if template.headers else text, *results]))


def _with_unescaped(text: str) -> str:
    """A line with JSON's escapes in it, as in a tool's arguments, is there again without."""
    texts = [text]
    while "\\" in texts[-1] and len(texts) <= _ESCAPE_DEPTH:
        escaped = _ESCAPE.sub(_unescape, "\n".join(_lines_with_escapes(texts[-1])))
        # An emoji is escaped as two halves, which this joins.
        texts.append(escaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    return "\n".join(texts)


def policy_texts(rollout: Trajectory) -> tuple[list[str], str]:
    """What the policy chose to write, as each reply, tool name and argument; and the task that it was given."""
    if (turns := _one_token_sequence(rollout)) and (decoder := turns[0].decoder):
        task = decoder.prompt(turns[0].call)
        template = templates.choose(task, decoder.decoder.delimiters)
        replies = [template.reply(decoder.reply(turn.call.choice.token_ids or ())) for turn in turns]
    else:
        task = "\n".join(text for message in rollout.task_and_response()[0] for text in _message_texts(message))
        replies = facts.replies(rollout)
    return [text for reply in replies for text in _own_words(templates.without_markup(reply))], task


def _one_token_sequence(rollout: Trajectory) -> list[Span]:
    """The turns, if they are all the model calls and each prompt's ids continue the last prompt and reply.

    The last call then holds the whole conversation, which is several times quicker to read than the threads.
    """
    if rollout.is_worked_out("messages"):
        return []
    turns = rollout.turns
    if len(turns) != [span.kind for span in rollout.spans].count(semconv.LLM):
        return []
    before = None
    for turn in turns:
        call = turn.call
        if call.history or len(call.choices) != 1 or (reply := call.choices[0]).message:
            return []
        if not (call.prompt_ids and reply.token_ids) or (before and not continues(call.prompt_ids, *before)):
            return []
        before = call.prompt_ids, reply.token_ids
    return turns


def _message_texts(message: Message) -> Iterator[str]:
    content = without_images(content_text(message))
    yield from filter(None, (message.get("reasoning_content"), content))
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        # A reply that came as tokens has the call in its content too.
        if not (name in content and arguments in content):
            yield f"{name}({arguments})"


def _lines_with_escapes(text: str) -> Iterator[str]:
    end = 0
    while found := _ESCAPE.search(text, end):
        end = len(text) if (end := text.find("\n", found.end())) < 0 else end
        yield text[text.rfind("\n", 0, found.start()) + 1 : end]


def _unescape(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else _ESCAPED.get(escape[2], escape[2])


def _own_words(message: Message) -> Iterator[str]:
    yield from filter(None, (message.get("reasoning_content"), content_text(message)))
    for call in message.get("tool_calls") or ():
        yield call["function"]["name"]
        yield from _values(from_json(call["function"]["arguments"]))


def _values(value: Any) -> Iterator[str]:
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _values(item)
    else:
        yield as_text(value)
