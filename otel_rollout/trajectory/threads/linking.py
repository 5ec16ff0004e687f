"""Finds the call that each call continues, by the history in its prompt."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from otel_rollout._base.properties import on_first_use
from otel_rollout.trajectory.content import Message, content_text
from otel_rollout.trajectory.decoding import BROKEN
from otel_rollout.trajectory.lazy import shared_length
from otel_rollout.trajectory.messages import append_message
from otel_rollout.trajectory.threads.likeness import is_form_of, is_grading, resemble
from otel_rollout.trajectory.threads.numbering import MessageNumbers
from otel_rollout.trajectory.threads.turn import Turn

NEARBY_CALLS = 64
"""How far back a call is looked for, where its content does not lead straight to it."""
_RECENT_CALLS = 4


class _Echo(NamedTuple):
    """The last message of a prompt that is from the assistant."""

    start: int
    key: int


def attach(turn: Turn, previous: Turn, start: int | None, choice: int = 0) -> None:
    turn.previous, turn.start, turn.choice = previous, start, choice
    previous.following.append(turn)


def reply_at(messages: list[Message], start: int) -> tuple[Message, int]:
    """The reply that begins at `start`, with any parts of it that a client lists apart, and where it ends."""
    joined, end = [messages[start]], start + 1
    while end < len(messages):
        append_message(joined, messages[end])
        if len(joined) > 1:
            break
        end += 1
    return joined[0], end


class HistoryLinks:
    """Links the turns of one rollout whose prompts hold an earlier prompt or reply."""

    def __init__(self, turns: list[Turn], numbers: MessageNumbers) -> None:
        self._turns, self._numbers = turns, numbers
        self._has_actions = any(turn.actions for turn in turns)
        self._is_reordered = False
        self._tasks: set[Turn] = set()
        self._by_prompt: dict[tuple[int, ...], list[Turn]] = defaultdict(list)
        self._by_reply: dict[int, list[Turn]] = defaultdict(list)
        self._reply_keys = {turn: [numbers.key(reply) if reply else None for reply in turn.replies] for turn in turns}
        self._ends = {(len(turn.keys), turn.keys[-1]) for turn in turns if turn.keys}
        self._longest = max((len(turn.keys) for turn in turns), default=0)
        for turn in (turn for turn in turns if turn.keys and not turn.is_failed):
            self._by_prompt[turn.keys].append(turn)
            for key in set(self._reply_keys[turn]):
                if key is not None:
                    self._by_reply[key].append(turn)

    def link_all(self) -> None:
        """Also sorts the turns, where their content and their clocks disagree."""
        for turn in self._turns:
            if turn.prefill and (resumed := self._resumed(turn)):
                self._is_reordered |= resumed[0].order > turn.order
                attach(turn, resumed[0], len(turn.keys), resumed[1])
                turn.resumes = True
        for position, turn in enumerate(self._turns):
            for previous, start, choice in () if turn.resumes else self._candidates(turn, position):
                if self._may_follow(turn, previous):
                    attach(turn, previous, start, choice)
                    break
        if self._is_reordered:
            _put_in_order(self._turns)

    def _resumed(self, turn: Turn) -> tuple[Turn, int] | None:
        found = [
            ((other.order < turn.order, len(said), other.order), other, index)
            for other in _nearest(self._by_prompt.get(turn.keys, []), turn)
            for index, reply in enumerate(other.replies)
            if reply and len(other.prefill) < len(turn.prefill) and other.speaks_as(turn)
            if turn.prefill.startswith(said := content_text(reply).rstrip(BROKEN).rstrip())
        ]
        return max(found, key=lambda each: each[0])[1:] if found else None

    def _candidates(self, turn: Turn, position: int) -> Iterator[tuple[Turn, int, int]]:
        """Each call that the turn may continue, the likeliest first, with the place of its reply and its choice."""
        echo, length = self._last_echo(turn), len(turn.keys)
        # A prompt that adds to another without repeating its reply.
        for found in self._extended(turn, range(length - 1, echo.start if echo else 0, -1)):
            if found[0] in self._tasks or self._keeps_only_the_task(turn, found[0]):
                self._tasks.add(found[0])
                return
            yield found
        if echo is None:
            return
        recent = self._recent(turn, position)
        same = self._with_prompt(turn, echo.start)
        exact = list(self._echoed([other for other in same if other.speaks_as(turn)], echo))
        for latest, choice in self._echoed(recent[:1], echo):
            if self._is_window(turn, latest, echo, has_rival=any(other is not latest for other, _ in exact)):
                yield latest, echo.start, choice
        if recent and (twin := recent[0].opening).keys == turn.keys and twin.previous and twin.start is not None:
            is_windowed = twin.start < len(twin.previous.keys)
            # The same prompt again is a second try, unless a loop with a window has acted on the first one.
            if is_windowed and turn.actions > twin.actions:
                yield recent[0], echo.start, 0
            yield twin.previous, twin.start, twin.choice
        yield from ((other, echo.start, choice) for other, choice in exact)
        if echo.key not in self._by_reply:
            # The loop may have made several messages of one reply.
            yield from self._extended(turn, range(echo.start - 1, _run_start(turn.messages, echo.start) - 1, -1))
        repliers = _nearest(self._by_reply.get(echo.key, []), turn)
        for other, choice in self._echoed([*_overlapped(turn, echo, repliers), *repliers, *recent], echo):
            if self._is_rewrite(turn, other, echo):
                yield other, echo.start, choice
        # The last reply is another model's. This one goes on from its own last call, or else branches from there.
        if others := list(self._echoed(same, echo)):
            own = next(self._extended(turn, range(echo.start - 1, 0, -1)), None)
            if own and (others[0][0].previous is own[0] or own[0] in recent[:1]) and not own[0].following[1:]:
                yield own
            yield from ((other, echo.start, choice) for other, choice in others)
        # The loop has reworded the reply.
        if recent and recent[0] not in same and self._is_reworded(turn, recent[0], echo):
            yield recent[0], echo.start, 0
        # After a longer prompt, a message that is nobody's reply is a summary, and no other wording of an old reply.
        shortest = (
            len(recent[0].keys) if recent and recent[0].order < turn.order and echo.key not in self._by_reply else 1
        )
        yield from self._extended(turn, range(echo.start, max(shortest, 1) - 1, -1))

    def _keeps_only_the_task(self, turn: Turn, first: Turn) -> bool:
        """Whether the first prompt comes again, with a summary or an observation, after the loop has gone beyond it."""
        if first.previous is not None or not first.following or not turn.is_readable:
            return False
        after = [other for other in first.following if other.speaks_as(first) and not other.resumes]
        return any(
            any(message["role"] == "assistant" for message in other.messages[len(first.keys) :])
            or turn.actions > other.actions
            or (other.keys != turn.keys and not self._keeps_replies)
            for other in after
            if not other.is_failed
        )

    @on_first_use
    def _keeps_replies(self) -> bool:
        """Whether any prompt repeats a reply."""
        return any(echo.key in self._by_reply for echo in map(self._last_echo, self._turns) if echo)

    def _recent(self, turn: Turn, position: int) -> list[Turn]:
        """The last few calls of the same model. A sub-agent's count only if the turn's own code has made none."""
        own: list[Turn] = []
        others: list[Turn] = []
        for other in reversed(self._turns[max(0, position - NEARBY_CALLS) : position]):
            if other.speaks_as(turn) and not other.is_failed:
                (own if (other.place, other.span.name) == (turn.place, turn.span.name) else others).append(other)
                if len(own) == _RECENT_CALLS:
                    break
        return own or others[:_RECENT_CALLS]

    def _last_echo(self, turn: Turn) -> _Echo | None:
        messages = turn.messages
        end = next(
            (index + 1 for index in range(len(messages) - 1, -1, -1) if messages[index]["role"] == "assistant"), 0
        )
        start = _run_start(messages, end)
        while start < end:
            reply, stop = reply_at(messages, start)
            if stop == end:
                return _Echo(start, turn.keys[start] if stop == start + 1 else self._numbers.key(reply))
            start = stop
        return None

    def _with_prompt(self, turn: Turn, length: int) -> list[Turn]:
        """The calls whose whole prompt is the beginning of this one."""
        if not length or (length, turn.keys[length - 1]) not in self._ends:
            return []
        return _nearest(self._by_prompt.get(turn.keys[:length], []), turn)

    def _extended(self, turn: Turn, lengths: range) -> Iterator[tuple[Turn, int, int]]:
        for length in lengths:
            if found := [other for other in self._with_prompt(turn, length) if other.speaks_as(turn)]:
                echoed = next(self._echoed(found, _Echo(length, turn.keys[length])), (found[0], 0))
                yield echoed[0], length, echoed[1]

    def _echoed(self, turns: list[Turn], echo: _Echo) -> Iterator[tuple[Turn, int]]:
        """The choices that the echo repeats exactly, and then those of which it is a changed form."""
        gists = self._numbers.gists
        for turn in turns:
            if echo.key in (keys := self._reply_keys[turn]):
                yield turn, keys.index(echo.key)
        said = gists[echo.key]
        forms = [
            (abs(len(gists[key].text) - len(said.text)), turn, index)
            for turn in (turns if said.role == "assistant" else ())
            # A reply that was resumed is only a beginning, which a call's exact reply may share by chance.
            if not (echo.key in self._by_reply and any(later.resumes for later in turn.following))
            for index, key in enumerate(self._reply_keys[turn])
            if key is not None and key != echo.key and is_form_of(said, gists[key])
        ]
        if len({turn.keys for _, turn, _ in forms}) == 1:
            forms.sort(key=lambda each: each[0])
        yield from (each[1:] for each in forms)

    def _is_window(self, turn: Turn, latest: Turn, echo: _Echo, *, has_rival: bool) -> bool:
        """Whether the prompt is the latest one moved on by a turn. It may equal an older one, or the latest."""
        head = min(shared_length(turn.keys, latest.keys), _first_reply(turn.messages))
        kept = turn.keys[head : echo.start]
        if echo.start >= len(latest.keys) or kept != latest.keys[len(latest.keys) - len(kept) :]:
            return False
        if not self._is_rewrite(turn, latest, echo):
            return False
        if not has_rival and turn.keys != latest.keys:
            return True
        # The same prompt may be a second try. A loop acts on a reply that it keeps, and a full window never grows.
        if self._has_actions:
            return turn.actions > latest.actions and not turn.overlaps(latest)
        if echo.key in self._by_reply and echo.key not in self._reply_keys[latest]:
            return False
        grows = len(turn.keys) < self._longest and any(
            len(other.keys) > len(turn.keys) and other.keys[: len(turn.keys)] == turn.keys for other in self._turns
        )
        return not grows and not turn.overlaps(latest)

    def _is_rewrite(self, turn: Turn, other: Turn, echo: _Echo) -> bool:
        """Whether a prompt that repeats a call's reply is that call's history, changed."""
        if other is turn or other.speaker != turn.speaker or not other.keys:
            return False
        is_anchored = echo.start > 0 and turn.keys[echo.start - 1] == other.keys[-1]
        keeps_all = is_anchored and echo.start >= len(other.keys) - 1
        if other.span.name != turn.span.name or (other.place != turn.place and not keeps_all):
            return False
        if other.order > turn.order and not is_anchored and echo.key in other.keys:
            return False
        first, second = (self._numbers.gists[each.keys[0]] for each in (turn, other))
        if first.role == "system" and not resemble(first.text, second.text):
            return is_anchored and not is_grading(first.text, second.text)
        return True

    def _is_reworded(self, turn: Turn, latest: Turn, echo: _Echo) -> bool:
        if not (latest.has_reply and self._is_rewrite(turn, latest, echo)) or turn.keys == latest.keys:
            return False
        is_anchored = echo.start > 0 and turn.keys[echo.start - 1] == latest.keys[-1]
        last_echo = self._last_echo(latest)
        is_faithful = last_echo is not None and last_echo.key in self._by_reply
        return is_anchored or not (is_faithful or echo.key in latest.keys or len(turn.keys) < len(latest.keys))

    def _may_follow(self, turn: Turn, previous: Turn) -> bool:
        """Content may put a call after one that started later, which must not close a circle."""
        self._is_reordered |= previous.order >= turn.order
        above: Turn | None = previous if self._is_reordered else None
        while above is not None and above is not turn:
            above = above.previous
        return above is None


def _overlapped(turn: Turn, echo: _Echo, repliers: list[Turn]) -> list[Turn]:
    """Of the calls that gave one reply, those whose prompt ends as a window goes on before that reply."""
    if not echo.start:
        return []
    found = [other for other in repliers if other.keys[-1] == turn.keys[echo.start - 1]]
    return found if len({other.keys for other in found}) == 1 else []


def _put_in_order(turns: list[Turn]) -> None:
    """Sorts the turns so that each comes after the one that it continues, and otherwise as they were."""
    places, ordered = [turn.order for turn in turns], dict[Turn, None]()
    for turn in turns:
        waiting: list[Turn] = []
        above: Turn | None = turn
        while above is not None and above not in ordered:
            waiting.append(above)
            above = above.previous
        ordered |= dict.fromkeys(reversed(waiting))
    turns[:] = ordered
    for turn, place in zip(turns, places, strict=True):
        turn.order = place


def _nearest(turns: list[Turn], turn: Turn) -> list[Turn]:
    """Those before the turn, the latest first, and then those after it."""
    position = bisect_left(turns, turn.order, key=lambda other: other.order)
    before = turns[max(0, position - NEARBY_CALLS) : position]
    return [*reversed(before), *(other for other in turns[position : position + NEARBY_CALLS] if other is not turn)]


def _run_start(messages: list[Message], end: int) -> int:
    """Where the assistant's messages begin that stand right before `end`."""
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return end


def _first_reply(messages: list[Message]) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] == "assistant"), len(messages))
