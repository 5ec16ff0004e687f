"""A rollout's spans by parent."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from otel_rollout._base import semconv
from otel_rollout._base.properties import on_first_use
from otel_rollout.trajectory.model import Span


class SpanTree:
    """Spans by parent. One whose parent is missing counts as a top."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._by_id = {span.span_id: span for span in spans}
        self.children: dict[str, list[Span]] = defaultdict(list)
        self.spans = sorted(self._by_id.values(), key=lambda span: span.start_ns)
        if len({span.start_ns for span in self.spans}) < len(self.spans):
            # The depth breaks ties, since a coarse clock can give a parent and its child the same start.
            self.spans.sort(key=lambda span: (span.start_ns, len(self.ancestors(span))))
        self.tops = [span for span in self.spans if span.parent_id not in self._by_id]
        for span in self.spans:
            if span.parent_id in self._by_id:
                self.children[span.parent_id].append(span)
        if any(semconv.HANDOVER in span.attributes for span in self.spans):
            self._order_by_callers_clock()

    def _order_by_callers_clock(self) -> None:
        """Puts the work of another process where it was asked for, since that one's clock may differ."""
        shifts, waiting = _clock_shifts(self.spans), [(self.tops, 0)]
        while waiting:
            siblings, inherited = waiting.pop()
            for span in siblings:
                span.clock_shift_ns = inherited + shifts.get(span.span_id, 0)
                waiting.append((self.children.get(span.span_id, []), span.clock_shift_ns))
        for spans in (self.spans, self.tops, *self.children.values()):
            spans.sort(key=lambda span: span.start_ns + span.clock_shift_ns)

    def ancestors(self, span: Span) -> list[Span]:
        """Nearest first."""
        found: dict[str, Span] = {}
        while (parent := self._by_id.get(span.parent_id or "")) and parent.span_id not in found:
            span = found[parent.span_id] = parent
        return list(found.values())

    def walk(self) -> list[tuple[Span, int]]:
        """Depth first, each span with its depth."""
        return list(self._depth_first)

    @on_first_use
    def _depth_first(self) -> list[tuple[Span, int]]:
        order, stack = [], [(top, 0) for top in reversed(self.tops)]
        while stack:
            span, depth = stack.pop()
            order.append((span, depth))
            if children := self.children.get(span.span_id):
                stack += ((child, depth + 1) for child in reversed(children))
        return order


def ends_before(first: Span, second: Span) -> bool:
    return first.end_ns is not None and first.end_ns + first.clock_shift_ns <= second.start_ns + second.clock_shift_ns


def overlap(first: Span, second: Span) -> bool:
    return not (ends_before(first, second) or ends_before(second, first))


def _clock_shifts(spans: list[Span]) -> dict[str, int]:
    """By span id, how far its parent's clock is ahead of its own, where the headers that brought it show that.

    Headers that were made well before their use say nothing of it. They are known by being used twice, or by being
    the only ones of their rollout.
    """
    handovers: dict[str, tuple[int, int]] = {}
    for span in spans:
        match span.attributes.get(semconv.HANDOVER):
            case [int(sent), int(arrived)]:
                handovers[span.span_id] = (sent, arrived)
    uses = Counter(sent for sent, _ in set(handovers.values()))
    return {
        span_id: sent - arrived
        for span_id, (sent, arrived) in handovers.items()
        if uses[sent] == 1 and (len(uses) > 1 or arrived < sent)
    }
