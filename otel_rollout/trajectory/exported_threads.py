"""The threads of a rollout whose spans have been exported, and so hold only what each call added."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from otel_rollout._base import semconv
from otel_rollout._base.jsontext import from_json
from otel_rollout._base.properties import on_first_use
from otel_rollout.trajectory.attributes import is_ours
from otel_rollout.trajectory.calls import Choice
from otel_rollout.trajectory.content import Message
from otel_rollout.trajectory.kinds import SIDE_KINDS
from otel_rollout.trajectory.lazy import plain
from otel_rollout.trajectory.message_parts import from_parts
from otel_rollout.trajectory.model import Source, Span, Thread
from otel_rollout.trajectory.thread_attribute import read_descriptions, restore_threads
from otel_rollout.trajectory.threads import Conversations
from otel_rollout.trajectory.tree import SpanTree

_Sides = tuple[list[Message], list[Message]]


class ExportedThreads:
    """What the senders of some spans said of the conversation. It takes that out of the attributes of our own ops."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._written: dict[str, list[object]] = {}
        self._attributes: list[tuple[Span, dict[str, object]]] = []
        self._described = {
            span.span_id: span.attributes[semconv.THREADS] for span in spans if semconv.THREADS in span.attributes
        }
        for span in spans:
            if is_ours(span.attributes):
                take = span.attributes.pop if span.scope is None else span.attributes.get
                self._written[span.span_id] = [take(semconv.INPUT_MESSAGES, None), take(semconv.OUTPUT_MESSAGES, None)]

    def keep_attributes(self, span: Span) -> None:
        """The sender worked these out from whole inputs and outputs, so they are not worked out again."""
        if span.span_id in self._written:
            self._attributes.append((span, dict(span.attributes)))

    def read(self, tree: SpanTree) -> Conversations:
        if not self._written:
            return Conversations(tree)
        conversations = _ExportedConversations(tree, self._written, self._described)
        for span, attributes in self._attributes:
            span.attributes = attributes
        return conversations


class _ExportedConversations(Conversations):
    """Gives the threads exactly as the root's process worked them out.

    That process does not know of model calls made in another. Where there are such, the threads are worked out anew.
    """

    def __init__(self, tree: SpanTree, written: dict[str, list[object]], described: dict[str, object]) -> None:
        super().__init__(tree)
        self._written, self._described = written, described
        self._spans = {span.span_id: span for span in tree.spans}
        self._root = next((span for span in tree.spans if span.parent_id is None), None)
        for span in tree.spans:
            if span.kind == semconv.LLM:
                span.defer(input_messages=self._input_messages, output_messages=self._output_messages)

    def policy_turns(self) -> list[Span]:
        return self.threads[0].turns

    @on_first_use
    def threads(self) -> list[Thread]:
        sides = {span_id: (_messages(given), _messages(said)) for span_id, (given, said) in self._written.items()}
        parts = self._parts(sides)
        main = parts.get(self._root.span_id) if self._root else next(iter(parts.values()), None)
        if main is None and self._root and self._root.span_id in sides:
            elsewhere = {turn.span_id for part in parts.values() for thread in part for turn in thread.turns}
            main = self._from_root({span_id: sides[span_id] for span_id in sides.keys() - elsewhere})
        added = {span_id: sides[span_id] for span_id in sides if self._spans[span_id].scope is None}
        known = [thread for part in (main or [], *parts.values()) for thread in part]
        added |= {turn.span_id: sides[turn.span_id] for t in known for turn in t.turns if turn.span_id in sides}
        if main and not self._has_other_calls(main, known, sides):
            self._added = added
            return main
        for thread in known:
            _give_whole_prompts(thread, sides)
        anew = Conversations(self._tree)
        # A thread that comes out with the same turns keeps what only its sender knew, such as its rewrites.
        by_turns = {_turn_ids(t): t for t in known if t.turns and all(turn.span_id in sides for turn in t.turns)}
        if main and (main[0].messages or main[0].turns):
            by_turns[_turn_ids(main[0])] = main[0]
        self._added = added
        return [
            same if (same := by_turns.get(_turn_ids(thread))) and same.kind == thread.kind else thread
            for thread in anew.threads
        ]

    def _parts(self, sides: dict[str, _Sides]) -> dict[str, list[Thread]]:
        """The threads of each process, by the span that describes them."""
        together = {span_id: [*given, *said] for span_id, (given, said) in sides.items()}
        parts = {}
        for span_id, attribute in self._described.items():
            if descriptions := read_descriptions(attribute):
                on_root = together.get(span_id, []) if self._spans[span_id] is self._root else []
                parts[span_id] = restore_threads(descriptions, self._spans, together, on_root)
        return parts

    def _from_root(self, sides: dict[str, _Sides]) -> list[Thread]:
        """For an earlier release, and where the description was cut: the root still has the policy's messages."""
        task, response = sides[self._root.span_id] if self._root else ([], [])
        turns = [
            span
            for span in self._tree.spans
            if span.kind == semconv.LLM
            and span.span_id in sides
            and not any(above.kind in (semconv.LLM, *SIDE_KINDS) for above in self._tree.ancestors(span))
        ]
        sources = [Source() for _ in task] + [Source(sampled=message["role"] == "assistant") for message in response]
        return [Thread(messages=task + response, turns=turns, sources=sources, task_length=len(task) or None)]

    def _has_other_calls(self, main: list[Thread], known: list[Thread], sides: dict[str, _Sides]) -> bool:
        own = {turn.span_id for thread in main for turn in thread.turns if turn.span_id in sides}
        answered = {span_id for span_id in own if sides[span_id][1]}
        others = {turn.span_id for thread in known for turn in thread.turns} - own
        others |= {span.span_id for span in self._tree.spans if span.kind == semconv.LLM} - sides.keys()
        # A model server's own span lies under the call that it served, and says nothing new.
        return any(
            answered.isdisjoint(above.span_id for above in self._tree.ancestors(self._spans[span_id]))
            for span_id in others
        )


def _messages(written: object) -> list[Message]:
    parsed = from_json(plain(written))
    return list(map(from_parts, parsed)) if isinstance(parsed, list) else []


def _turn_ids(thread: Thread) -> tuple[str, ...]:
    return tuple(turn.span_id for turn in thread.turns)


def _give_whole_prompts(thread: Thread, sides: dict[str, _Sides]) -> None:
    """Make each turn read as a chat call whose prompt is all of the thread before its reply."""
    for index, source in enumerate(thread.sources[thread.shared :], thread.shared):
        if source.sampled and (turn := source.span) and turn.span_id in sides and turn.kind == semconv.LLM:
            reply = Choice(thread.messages[index], finish_reason=turn.call.choice.finish_reason)
            whole = {"history": thread.messages[:index], "system": None, "prompt_text": None, "previous_id": None}
            turn.call = dataclasses.replace(turn.call, **whole, prompt_ids=None, choices=[reply], chosen=0)  # type: ignore[arg-type]
