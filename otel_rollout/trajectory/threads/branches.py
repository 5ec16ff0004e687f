"""Cuts the linked calls into chains, one for each thread, and tells which chain is the policy's."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from otel_rollout.trajectory.model import DISCARDED, JUDGE, OTHER, POLICY, SIMULATED_USER, SUB_AGENT
from otel_rollout.trajectory.threads.likeness import asks_for_a_verdict, is_grading, names_a_reference, quotes
from otel_rollout.trajectory.threads.numbering import MessageNumbers
from otel_rollout.trajectory.threads.turn import Turn

_COMPARED_CHAINS = 16


@dataclass(eq=False)
class Chain:
    """Calls that each continue the one before."""

    turns: list[Turn]
    preferred: Chain | None = None
    """The chain that the loop went on with in place of this one."""
    kind: str | None = None
    failed: list[Turn] = field(default_factory=list)
    """Tries that gave no reply. They are turns of the thread, but add nothing to it."""


def find_chains(turns: list[Turn], numbers: MessageNumbers) -> list[Chain]:
    """Each chain comes after the one that it branches from."""
    _name_side_calls(turns, numbers)
    latest = _latest_below(turns)
    tries: dict[object, list[Turn]] = {}
    for turn in (turn for turn in turns if turn.previous is None):
        tries.setdefault((turn.speaker, turn.place, id(turn.aside), turn.keys), []).append(turn)
    chains: list[Chain] = []
    waiting: deque[tuple[list[Turn], Chain | None]] = deque((rivals, None) for rivals in tries.values())
    while waiting:
        rivals, preferred = waiting.popleft()
        chain, before = Chain([], preferred), None
        while rivals:
            own = [turn for turn in rivals if before is None or turn.speaks_as(before)]
            kept = max(own, key=lambda turn: _merit(turn, before, latest), default=None)
            for turn in (turn for turn in rivals if turn is not kept):
                if turn in own and turn.is_failed and not turn.following:
                    chain.failed.append(turn)
                else:
                    is_rival = kept is not None and turn in own and turn.place == kept.place
                    is_discarded = is_rival and kept and (turn.keys == kept.keys or turn.following or turn.resumes)
                    waiting.append(([turn], chain if is_discarded else None))
            chain.turns += [kept] if kept else []
            rivals, before = kept.following if kept else [], kept
        chains.append(chain)
    _name_kinds([chain for chain in chains if chain.preferred is None], numbers)
    for chain in chains:
        if chain.preferred:
            chain.kind = DISCARDED if chain.preferred.kind == POLICY else chain.preferred.kind
    return chains


def _name_side_calls(turns: list[Turn], numbers: MessageNumbers) -> None:
    """Finds the calls that put a question about the policy's history to the policy's own model."""
    passed_over: set[int] = set()
    for turn in turns:
        before = turn.previous
        if before is None or turn.start is None or turn.following or turn.resumes or turn.own_kind:
            continue
        if _grades_the_history(turn, before, numbers):
            turn.speaker = turn.speaker._replace(named_kind=JUDGE)
        elif (first := turn.keys[0]) != before.keys[0] and numbers.gists[first].role == "system":
            # The last call is no turn either, if the loop passed over another with the same instructions.
            if any(rival.keys[:1] == before.keys[:1] and rival.order > turn.order for rival in before.following):
                passed_over.add(first)
            elif first in passed_over:
                turn.speaker = turn.speaker._replace(named_kind=OTHER)


def _grades_the_history(turn: Turn, before: Turn, numbers: MessageNumbers) -> bool:
    opening, asked, earlier = (numbers.gists[key] for key in (turn.keys[0], turn.keys[-1], before.keys[0]))
    if asked.role != "user" or turn.span.call.tool_definitions:
        return False
    if opening.role == "system" and asks_for_a_verdict(opening.text, earlier.text):
        return True
    # An environment's feedback, which comes through the loop's own op, may speak of a grader too.
    if turn.span.name == before.span.name and (turn.actions > before.actions or not names_a_reference(asked.text)):
        return False
    return is_grading(asked.text, "\n".join(numbers.gists[key].text for key in before.keys))


def _latest_below(turns: list[Turn]) -> dict[Turn, int]:
    """The order of the last call that goes back to each call."""
    latest: dict[Turn, int] = {}
    for turn in reversed(turns):
        above: Turn | None = turn
        while above is not None and above not in latest:
            latest[above] = turn.order
            above = above.previous if above.previous and above.previous.speaks_as(above) else None
    return latest


def _merit(turn: Turn, before: Turn | None, latest: dict[Turn, int]) -> tuple[bool, bool, bool, int]:
    """Of the calls that go on from one call, the thread follows that which the loop itself went on with."""
    is_same_code = before is None or (turn.place == before.place and turn.span.name == before.span.name)
    return is_same_code, turn.is_continued, not turn.is_failed, latest[turn]


def _name_kinds(chains: list[Chain], numbers: MessageNumbers) -> None:
    chains.sort(key=lambda chain: chain.turns[0].order)
    for index, chain in enumerate(chains):
        earlier = [other for other in chains[: min(index, _COMPARED_CHAINS)] if not other.turns[0].aside]
        chain.kind = chain.turns[0].own_kind or _kind_beside(chain, earlier, numbers)
    if candidates := [chain for chain in chains if not chain.turns[0].aside]:
        policy = max(candidates, key=_likelihood_of_policy)
        policy.kind = POLICY
        for chain in candidates:
            if chain.kind in (None, OTHER, JUDGE) and not chain.turns[0].own_kind and _converse(chain, policy, numbers):
                chain.kind = SIMULATED_USER
    for chain in chains:
        chain.kind = chain.kind or OTHER


def _kind_beside(chain: Chain, earlier: list[Chain], numbers: MessageNumbers) -> str | None:
    """What the threads that began before it show this one to be."""
    first = chain.turns[0]
    asked = "\n".join(numbers.gists[key].text for key in first.keys[:2] + first.keys[2:][-1:])
    for other in earlier:
        opening = other.turns[0]
        is_below = len(first.place) > len(opening.place) and first.place[: len(opening.place)] == opening.place
        if is_below and (len(other.turns) > 1 or other.turns[-1].order > first.order):
            return SUB_AGENT
        if other.kind is None and is_grading(asked, "\n".join(numbers.gists[key].text for key in opening.keys)):
            return JUDGE
        last = next(filter(None, other.turns[-1].replies), None)
        is_later = other.kind is None and other.turns[-1].order < first.order and not first.span.call.tool_definitions
        if last and is_later and quotes(asked, numbers.gists[numbers.key(last)]):
            return OTHER
    return OTHER if first.previous else None


def _likelihood_of_policy(chain: Chain) -> tuple[object, ...]:
    first, call = chain.turns[0], chain.turns[0].span.call
    return (
        first.own_kind is None,
        any(not turn.is_failed for turn in chain.turns),
        chain.kind not in (JUDGE, SUB_AGENT),
        "policy" in (call.model or "").lower(),
        call.choice.token_ids is not None,
        chain.kind is None,
        bool(call.tool_definitions),
        # A simulated user that speaks first has only its instructions to go by.
        any(message["role"] == "user" for message in first.messages),
        any(turn.start is not None and not turn.resumes for turn in chain.turns[1:]),
        -first.order,
    )


def _converse(chain: Chain, policy: Chain, numbers: MessageNumbers) -> bool:
    """Whether one of a chain's replies comes to the policy as a user's message."""
    heard = {numbers.gists[turn.keys[-1]][:2] for turn in policy.turns if turn.keys}
    said = (numbers.gists[numbers.key(reply)].text for turn in chain.turns for reply in turn.replies if reply)
    return any(text and ("user", text) in heard for text in said)
