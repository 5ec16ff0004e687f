"""Writes out each chain of calls as a thread, in which every call adds only what the thread does not hold yet."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from otel_rollout._base import semconv
from otel_rollout.trajectory.content import Message
from otel_rollout.trajectory.lazy import plain
from otel_rollout.trajectory.messages import read_tools
from otel_rollout.trajectory.model import DISCARDED, POLICY, Rewrite, Source, Span, Thread
from otel_rollout.trajectory.threads import results
from otel_rollout.trajectory.threads.additions import Addition, find_addition
from otel_rollout.trajectory.threads.branches import Chain
from otel_rollout.trajectory.threads.numbering import MessageNumbers
from otel_rollout.trajectory.threads.turn import Turn


@dataclass(slots=True)
class _Place:
    """Where a call's reply stands, or would stand, in its thread."""

    thread: Thread
    sources: list[Source]
    index: int


class ThreadWriter:
    """Writes the threads of one rollout."""

    def __init__(self, numbers: MessageNumbers, tools: dict[str, list[Span]]) -> None:
        self._numbers, self._tools = numbers, tools
        self._places: dict[Turn, _Place] = {}
        self.added: dict[str, tuple[list[Message], list[Message]]] = {}
        """By span id, what each call's prompt added and what it replied."""

    def write(self, chain: Chain, ending: list[Message] | None = None) -> list[Thread]:
        """The chain's thread, then one for each reply that it left out. `ending` is what followed its last reply."""
        first = chain.turns[0]
        thread, sources = self._begin(str(chain.kind), first, first.previous)
        unused: list[tuple[Turn, int]] = []
        seen = set(first.previous.keys if first.previous else ())
        echoes = any(turn.start is not None and _is_reply_at(turn, turn.start) for turn in chain.turns[1:])
        addition = Addition([], [], None)
        for turn, later in zip(chain.turns, [*chain.turns[1:], None], strict=True):
            addition = find_addition(turn, self._numbers, seen, len(addition.messages))
            if turn is first and turn.previous:
                self._add_reply(thread, sources, turn.previous, turn.choice, sampled=turn.speaks_as(turn.previous))
            self._add_prompt(thread, sources, turn, addition)
            self._places[turn] = _Place(thread, sources, len(thread.messages))
            turn.span.call.chosen = chosen = later.choice if later and later.start is not None else self._acted_on(turn)
            is_dropped = echoes and later is not None and self._is_dropped(turn, later)
            if not is_dropped:
                self._add_reply(thread, sources, turn, chosen)
            reply = turn.replies[chosen] if turn.has_reply and turn.is_readable else None
            self.added[turn.span.span_id] = (self.added[turn.span.span_id][0], [reply] if reply else [])
            used = {each.choice for each in turn.following if each is not later} | (set() if is_dropped else {chosen})
            unused += ((turn, index) for index, each in enumerate(turn.replies) if each and index not in used)
        self._add_ending(thread, sources, chain.turns[-1], ending)
        thread.turns = _in_order(chain)
        thread.defer(tools=functools.partial(_tool_definitions, [turn.span for turn in chain.turns]))
        return [thread, *(self._unused(turn, index) for turn, index in unused if turn.is_readable)]

    def write_sequence(self, turns: list[Turn], additions: list[list[Message]], ending: list[Message]) -> Thread:
        """The policy's thread, where each prompt keeps the last one and its only reply."""
        thread, sources = self._begin(POLICY, turns[0], None)
        for turn, added in zip(turns, additions, strict=True):
            replies = list(filter(None, turn.replies))
            thread.messages += added + replies
            sources += [Source(turn.span)] * len(added) + [Source(turn.span, True)]
            self.added[turn.span.span_id] = (added, replies)
        self._add_ending(thread, sources, turns[-1], ending)
        thread.turns, thread.task_length = [turn.span for turn in turns], len(additions[0])
        thread.defer(tools=functools.partial(_tool_definitions, thread.turns.copy()))
        return thread

    def _begin(self, kind: str, turn: Turn, before: Turn | None) -> tuple[Thread, list[Source]]:
        """A thread that holds what came before the reply of the call that it branches from."""
        thread, sources = Thread(kind, turn.span.call.model or turn.span.name), []
        if before is not None:
            place = self._places[before]
            thread.messages, sources = place.thread.messages[: place.index], place.sources[: place.index]
            thread.rewrites = [rewrite for rewrite in place.thread.rewrites if rewrite.index <= place.index]
            thread.task_length, thread.shared = place.thread.task_length, place.index
            if not turn.speaks_as(before):
                sources, thread.task_length = [Source(source.span) for source in sources], None
        thread.defer(sources=functools.partial(_sources, thread.messages, sources, self._tools))
        return thread, sources

    def _add_prompt(self, thread: Thread, sources: list[Source], turn: Turn, addition: Addition) -> None:
        added = [(message, turn.span) for message in addition.messages] if turn.is_readable else []
        if turn.resumes and turn.is_readable and turn.has_reply:
            del thread.messages[-1], sources[-1]
        elif turn.previous and not turn.keys:
            added = self._results(turn.previous)
        if addition.reason and turn.is_readable:
            thread.rewrites.append(Rewrite(len(thread.messages), addition.reason, addition.edits))
        thread.messages += (message for message, _ in added)
        # Where a call's own result shows no reply, the next prompt does.
        is_own = turn.previous is not None and not turn.previous.has_reply
        sources += (Source(span, is_own and message["role"] == "assistant") for message, span in added)
        if thread.task_length is None and added and not any(source.sampled for source in sources):
            thread.task_length = len(thread.messages)
        self.added[turn.span.span_id] = ([message for message, _ in added], [])

    def _add_reply(
        self, thread: Thread, sources: list[Source], turn: Turn, index: int, *, sampled: bool = True
    ) -> None:
        if turn.is_readable and turn.has_reply and (reply := turn.replies[index]):
            place = self._places[turn]
            thread.shared += place.thread is not thread and place.thread.messages[place.index : place.index + 1] == [
                reply
            ]
            thread.messages.append(reply)
            sources.append(Source(turn.span, sampled))

    def _add_ending(self, thread: Thread, sources: list[Source], last: Turn, ending: list[Message] | None) -> None:
        added = [(message, None) for message in ending] if ending else self._results(last) if thread.messages else []
        thread.messages += (message for message, _ in added)
        sources += (Source(span, message["role"] == "assistant") for message, span in added)

    def _results(self, turn: Turn) -> list[tuple[Message, Any]]:
        reply = turn.replies[turn.span.call.chosen] if turn.has_reply else None
        tools = [tool for tool in self._tools.get(turn.span.span_id, ()) if not results.is_final_answer(tool)]
        return results.result_messages(tools, reply) if turn.is_readable and reply else []

    def _acted_on(self, turn: Turn) -> int:
        """The choice whose calls the tools ran, where no later prompt tells which one the loop took."""
        given = [index for index, reply in enumerate(turn.replies) if reply]
        if len(given) > 1 and (tools := self._tools.get(turn.span.span_id)):
            return max(given, key=lambda index: results.count_answered(tools, turn.replies[index]))
        return given[0] if given else 0

    def _is_dropped(self, turn: Turn, later: Turn) -> bool:
        """Whether a loop that keeps its replies has left this one out, without acting on it."""
        if later.start is None or later.resumes or later.start >= len(later.messages) or turn.actions != later.actions:
            return False
        return later.messages[later.start]["role"] not in ("assistant", semconv.TOOL)

    def _unused(self, turn: Turn, index: int) -> Thread:
        thread, sources = self._begin(DISCARDED, turn, turn)
        self._add_reply(thread, sources, turn, index)
        thread.turns, thread.shared = [turn.span], len(thread.messages) - 1
        thread.defer(tools=functools.partial(_tool_definitions, [turn.span]))
        return thread


def _sources(messages: list[Message], sources: list[Source], tools: dict[str, list[Span]], _: Thread) -> list[Source]:
    return results.with_answers(messages[: len(sources)], sources, tools)


def _is_reply_at(turn: Turn, index: int) -> bool:
    return index < len(turn.messages) and turn.messages[index]["role"] == "assistant"


def _in_order(chain: Chain) -> list[Span]:
    """The calls in the order of the conversation, with each failed try before the call that replaced it."""
    failed: dict[Turn | None, list[Turn]] = {}
    for turn in chain.failed:
        failed.setdefault(turn.previous, []).append(turn)
    groups = (sorted([turn, *failed.get(turn.previous, ())], key=lambda each: each.order) for turn in chain.turns)
    return [turn.span for group in groups for turn in group]


def _tool_definitions(spans: list[Span], _: Thread) -> list[dict[str, Any]]:
    """Each tool once, as it was last defined."""
    tools: dict[str, dict[str, Any]] = {}
    last = None
    for span in spans:
        if (given := plain(span.call.tool_definitions)) and given != last:
            last = given
            for tool in read_tools(given):
                function = tool.get("function")
                tools[str(function.get("name") if isinstance(function, dict) else tool)] = tool
    return list(tools.values())
