"""A model call while the threads are being worked out: who made it, what it saw, and which call it continues."""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_rollout._base import semconv
from otel_rollout.trajectory.content import Message
from otel_rollout.trajectory.kinds import SIDE_KINDS, words
from otel_rollout.trajectory.model import JUDGE, OTHER, SIMULATED_USER, SUB_AGENT, Span
from otel_rollout.trajectory.templates import Template
from otel_rollout.trajectory.tree import SpanTree, overlap

_KIND_UNDER = {semconv.REWARD_KIND: JUDGE, semconv.TOOL: SUB_AGENT, semconv.ENV: SIMULATED_USER, semconv.LLM: OTHER}
_KIND_OF_WORD = dict.fromkeys(("judge", "grader", "evaluator", "verifier", "critic"), JUDGE) | {
    "simulator": SIMULATED_USER,
    "simulated": SIMULATED_USER,
    "user": SIMULATED_USER,
}
_NUMBER = re.compile(r"\d+")
_WEIGHTS_VERSION = re.compile(r"(?:[-_/](?:v|version|step|ckpt|checkpoint|lora|iter)[-_]?|[@:]v?)\d{1,18}(?=/|\Z)")
# In a name such as `reply_to_user`, what follows one of these words is not who speaks.
_PREPOSITIONS = frozenset(("to", "without", "for", "from"))


class Speaker(NamedTuple):
    """Calls belong to one thread only if they agree in this."""

    aside: tuple[str, str] | None
    """The kind and name of the tool, environment or reward function that made the call."""
    named_kind: str | None
    """The kind of thread that the name of the model or of the op gives away, such as `judge`."""
    model: str | None
    """Without the version of its weights, which changes during an asynchronous rollout."""


@dataclass(eq=False, slots=True)
class Turn:
    """One model call, with what the steps that join calls into threads have found out about it."""

    span: Span
    order: int
    """Its place in a walk of the span tree, which follows parentage before clocks."""
    speaker: Speaker
    aside: Span | None
    owner: Span | None
    """The nearest agent's span."""
    place: tuple[str, ...]
    """The names of the agents' spans above it, without any numbers in them."""
    actions: int
    """How many tool and environment calls its own loop had made before it."""
    path: tuple[Span, ...]
    """Its span and those above it, the topmost first."""

    is_acted_on: bool = False
    """Whether its loop called a tool or an environment before the next model call."""
    messages: list[Message] = field(default_factory=list)
    keys: tuple[int, ...] = ()
    """A number for each message of the prompt. Messages that say the same have the same number."""
    prefill: str = ""
    """What already stood in the reply when the model began."""
    replies: list[Message | None] = field(default_factory=list)
    """One for each choice, with the prefill."""
    template: Template | None = None
    """Set where the prompt came as text."""
    is_readable: bool = True
    """False for token ids that cannot be decoded. They link calls, but give no messages."""
    is_rewritten: bool = False
    """Whether a prompt of plain text changed what came before, which its messages cannot show."""

    previous: Turn | None = None
    start: int | None = None
    """Where in the prompt the previous call's reply stands, or would. None if the prompt keeps no history."""
    choice: int = 0
    """Which of the previous call's choices it goes on with."""
    resumes: bool = False
    """Whether it goes on with the previous call's unfinished reply."""
    following: list[Turn] = field(default_factory=list)

    @property
    def has_reply(self) -> bool:
        return any(self.replies)

    @property
    def is_failed(self) -> bool:
        """Whether it ended with nothing that a later call could go on from."""
        choice = self.span.call.choice
        return not self.has_reply and (self.span.outcome != semconv.OK or choice.finish_reason is not None)

    @property
    def own_kind(self) -> str | None:
        """The kind of its thread, where the call itself shows that it is not the policy's."""
        kind = self.speaker.named_kind
        return kind or (_KIND_UNDER[self.aside.kind] if self.aside else None)

    @property
    def opening(self) -> Turn:
        """The call in which its reply began, which is an earlier one if it resumes a reply."""
        turn = self
        while turn.resumes and turn.previous:
            turn = turn.previous
        return turn

    @property
    def is_continued(self) -> bool:
        """Whether a later prompt of its own model goes on from its reply, once that is finished."""
        waiting = [self]
        while waiting:
            later = [turn for turn in waiting.pop().following if turn.speaks_as(self)]
            if not all(turn.resumes for turn in later):
                return True
            waiting += later
        return False

    def overlaps(self, other: Turn) -> bool:
        """Whether the calls ran at once. The spans at which their paths part must agree, by the caller's clock."""
        parted = (pair for pair in zip(self.path, other.path, strict=False) if pair[0] is not pair[1])
        return overlap(self.span, other.span) and overlap(*next(parted, (self.span, other.span)))

    def speaks_as(self, other: Turn) -> bool:
        ours, theirs = self.speaker, other.speaker
        return ours == theirs or (ours[:2] == theirs[:2] and None in (ours.model, theirs.model))


def find_turns(tree: SpanTree, calls: list[Span], inner: list[Span]) -> list[Turn]:
    wanted, inner_ids = {span.span_id for span in (*calls, *inner)}, {span.span_id for span in inner}
    turns = []
    actions: dict[str | None, int] = {}
    # For each depth: the nearest tool, environment or reward above, the nearest agent, and the agents' names.
    above: list[tuple[Span | None, Span | None, tuple[str, ...]]] = [(None, None, ())]
    path: list[Span] = []
    latest: dict[str | None, Turn] = {}
    for order, (span, depth) in enumerate(tree.walk()):
        path[depth:] = [span]
        aside, owner, place = above[depth]
        loop = aside.span_id if aside else None
        if span.span_id in wanted:
            if span.span_id in inner_ids:
                aside = next((outer for outer in tree.ancestors(span) if outer.kind == semconv.LLM), aside)
            speaker = _speaker(aside and (aside.kind, aside.name), span.name, span.call.model)
            turns.append(Turn(span, order, speaker, aside, owner, place, actions.get(loop, 0), tuple(path)))
            latest[loop] = turns[-1]
        elif span.kind in SIDE_KINDS:
            actions[loop] = actions.get(loop, 0) + (span.kind != semconv.REWARD_KIND)
            if loop in latest and span.kind != semconv.REWARD_KIND:
                latest[loop].is_acted_on = True
            aside = span
        elif span.kind == semconv.AGENT:
            owner, place = span, (*place, _NUMBER.sub("", str(span.attributes.get("gen_ai.agent.name", span.name))))
        above[depth + 1 :] = [(aside, owner, place)]
    return turns


@functools.lru_cache(maxsize=256)
def _speaker(aside: tuple[str, str] | None, name: str, model: str | None) -> Speaker:
    said = itertools.takewhile(lambda word: word not in _PREPOSITIONS, words(name))
    named = next(filter(None, map(_KIND_OF_WORD.get, [*said, *words((model or "").rpartition("/")[2])])), None)
    return Speaker(aside, named, model and _WEIGHTS_VERSION.sub("", model))
