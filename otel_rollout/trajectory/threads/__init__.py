"""Joins a rollout's model calls into threads.

The steps are: one span for each call (`duplicates`), its prompt as messages (`prompts`), the call that it continues
(`linking`, `continuing`), chains of such calls (`branches`), and each chain's messages (`writing`).
A plain token loop skips the middle three (`sequence`).
"""

from __future__ import annotations

from otel_rollout._base import semconv
from otel_rollout._base.properties import on_first_use
from otel_rollout.trajectory.content import Message
from otel_rollout.trajectory.model import POLICY, Source, Span, Thread
from otel_rollout.trajectory.threads import loops, results
from otel_rollout.trajectory.threads.branches import find_chains
from otel_rollout.trajectory.threads.continuing import LooseLinks
from otel_rollout.trajectory.threads.duplicates import demote_tool_twins, distinct_calls
from otel_rollout.trajectory.threads.linking import HistoryLinks
from otel_rollout.trajectory.threads.numbering import MessageNumbers
from otel_rollout.trajectory.threads.prompts import PromptReader
from otel_rollout.trajectory.threads.sequence import is_one_sequence, read_sequence
from otel_rollout.trajectory.threads.turn import Turn, find_turns
from otel_rollout.trajectory.threads.writing import ThreadWriter
from otel_rollout.trajectory.tree import SpanTree


class Conversations:
    """The threads of one rollout, which are worked out when they are first asked for."""

    def __init__(self, tree: SpanTree) -> None:
        self._tree = tree
        demote_tool_twins(tree)
        self._model_spans = distinct_calls(tree)
        self._added: dict[str, tuple[list[Message], list[Message]]] = {}
        self._tools: dict[str, list[Span]] = {}
        for span in (*self._model_spans.calls, *self._model_spans.inner):
            span.defer(input_messages=self._input_messages, output_messages=self._output_messages)

    def policy_turns(self) -> list[Span]:
        if "threads" not in self.__dict__:
            turns = [turn for turn in find_turns(self._tree, *self._model_spans) if turn.aside is None]
            if is_one_sequence(turns):
                return [turn.span for turn in turns]
        return self.threads[0].turns

    @on_first_use
    def threads(self) -> list[Thread]:
        """The policy's first, and then the others in the order in which they began."""
        turns = find_turns(self._tree, *self._model_spans)
        loop_spans = [span for span in self._tree.spans if span.kind in (semconv.AGENT, semconv.FUNCTION)]
        if additions := read_sequence(turns):
            self._tools = results.tools_by_turn(self._tree, turns, lambda turn: True)
            writer = ThreadWriter(MessageNumbers(), self._tools)
            threads = [writer.write_sequence(turns, additions, self._ending(turns[-1], loop_spans))]
        else:
            writer, threads = self._link(turns, loop_spans)
        if not threads or threads[0].kind != POLICY:
            threads.insert(0, Thread())
        if not threads[0].messages:
            threads[0] = self.with_messages(
                threads[0], next(filter(None, map(loops.whole_conversation, loop_spans)), [])
            )
        self._added = writer.added
        for turn in turns:
            added, replied = writer.added.get(turn.span.span_id, ([], []))
            turn.span.settle(input_messages=added, output_messages=replied)
            # Without its links a turn is freed at once, and with it its prompt.
            turn.previous, turn.following = None, []
        return threads

    def _link(self, turns: list[Turn], loop_spans: list[Span]) -> tuple[ThreadWriter, list[Thread]]:
        reader = PromptReader()
        reader.read_all(turns)
        HistoryLinks(turns, reader.numbers).link_all()
        LooseLinks(turns, reader.numbers).link_all()
        chains = find_chains(turns, reader.numbers)
        of_policy = {turn for chain in chains if chain.kind == POLICY for turn in chain.turns}
        self._tools = results.tools_by_turn(self._tree, turns, of_policy.__contains__)
        writer, threads = ThreadWriter(reader.numbers, self._tools), []
        for chain in chains:
            ending = self._ending(chain.turns[-1], loop_spans) if chain.kind == POLICY else []
            threads += writer.write(chain, ending)
        order = {turn.span.span_id: turn.order for turn in turns}
        return writer, sorted(threads, key=lambda thread: (thread.kind != POLICY, order[thread.turns[0].span_id]))

    def _ending(self, last: Turn, loop_spans: list[Span]) -> list[Message]:
        """What followed the policy's last reply, where a loop or an environment shows it and no tool's span does."""
        if self._tools.get(last.span.span_id):
            return loops.after_last_reply(last, loop_spans, "tool")
        return loops.after_last_reply(last, loop_spans, "user") or loops.last_observation(last, self._tree)

    def with_messages(self, policy: Thread, messages: list[Message]) -> Thread:
        """The policy's thread with messages that were given whole, in place of those from its calls."""
        thread, tools = Thread(POLICY, policy.name, messages, policy.turns), self._tools
        thread.defer(tools=lambda _: policy.tools, sources=lambda _: _given_sources(policy, messages, tools))
        return thread

    def _input_messages(self, span: Span) -> list[Message]:
        return self._added.get(span.span_id, ([], []))[0] if self.threads else []

    def _output_messages(self, span: Span) -> list[Message]:
        return self._added.get(span.span_id, ([], []))[1] if self.threads else []


def _given_sources(policy: Thread, messages: list[Message], tools: dict[str, list[Span]]) -> list[Source]:
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    spans = dict(zip(replies, policy.turns, strict=True)) if len(replies) == len(policy.turns) else {}
    sources = [Source(spans.get(index), message["role"] == "assistant") for index, message in enumerate(messages)]
    return results.with_answers(messages, sources, tools)
