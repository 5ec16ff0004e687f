"""Reads each call's prompt and replies as messages, at the cost of what the prompt adds to a recent one."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from otel_rollout._base.jsontext import from_json
from otel_rollout.trajectory import templates
from otel_rollout.trajectory.calls import Choice
from otel_rollout.trajectory.content import Message, content_text, join_content
from otel_rollout.trajectory.lazy import LazyList, plain, shared_length
from otel_rollout.trajectory.messages import read_message
from otel_rollout.trajectory.threads.numbering import MessageNumbers, Numbered
from otel_rollout.trajectory.threads.text_prompts import (
    RECENT_PROMPTS,
    TextPrompts,
    dropped_space,
    is_cut_off,
    sampled_text,
)
from otel_rollout.trajectory.threads.turn import Turn


class _History(NamedTuple):
    """A recent prompt that came as messages."""

    items: Sequence[Any]
    first: Any
    read: Numbered


class PromptReader:
    """Fills in the prompt and the replies of one rollout's turns."""

    def __init__(self) -> None:
        self.numbers = MessageNumbers()
        self._texts = TextPrompts(self.numbers)
        self._recent: deque[_History] = deque(maxlen=RECENT_PROMPTS)
        self._recent_turns: deque[Turn] = deque(maxlen=RECENT_PROMPTS)
        self._items: dict[int, Numbered] = {}
        self._kept_by_server: dict[str, Turn] = {}
        self._open_ended: dict[Turn, Numbered] = {}

    def read_all(self, turns: list[Turn]) -> None:
        # A call that names an earlier response is read after it, whatever the clocks say.
        by_id = {turn.span.call.response_id: turn for turn in turns if turn.span.call.response_id}
        done: set[Turn] = set()
        for turn in _shortest_first(turns):
            waiting: list[Turn] = []
            needed: Turn | None = turn
            while needed is not None and needed not in done:
                done.add(needed)
                waiting.append(needed)
                needed = by_id.get(needed.span.call.previous_id or "")
            for each in reversed(waiting):
                self._read(each)
        self._settle_prefills(turns)

    def _settle_prefills(self, turns: list[Turn]) -> None:
        """The call that gave a prompt's last message shows whether that is finished, wherever its clock puts it."""
        if not self._open_ended:
            return
        choices: dict[tuple[tuple[int, ...], int], Choice] = {}
        # A reply that is resumed twice grows, so the shorter prefill is settled first.
        waiting = sorted(self._open_ended, key=lambda turn: len(self._open_ended[turn].messages[-1]["content"]))
        for turn in (*(turn for turn in turns if turn not in self._open_ended), *waiting):
            prompt = self._open_ended.get(turn)
            if prompt and (choice := choices.get((prompt.keys[:-1], prompt.keys[-1]))):
                _fill_in(turn, prompt, ends_in_prefill=turn.span.call.continues_reply or _may_go_on(choice))
            for reply, choice in zip(turn.replies, turn.span.call.choices, strict=True):
                if reply:
                    choices[turn.keys, self.numbers.key(reply)] = choice

    def _read(self, turn: Turn) -> None:
        call = turn.span.call
        if not call.history and self._texts.read(turn):
            return
        prompt = self._history(call.history) if call.history else Numbered([], ())
        if earlier := self._kept_by_server.get(call.previous_id or call.conversation_id or ""):
            prompt = self._kept_history(earlier, keeps_system=call.system is None).then(prompt)
        prompt = self.numbers.with_system(call.system, prompt)
        if is_open_ended := _ends_in_assistant_text(prompt.messages):
            self._open_ended[turn] = prompt
        _fill_in(turn, prompt, ends_in_prefill=is_open_ended and self._ends_in_prefill(turn, prompt.keys))
        self._recent_turns.append(turn)
        self._kept_by_server |= dict.fromkeys(filter(None, (call.response_id, call.conversation_id)), turn)

    def _kept_history(self, earlier: Turn, *, keeps_system: bool) -> Numbered:
        skipped = int(not keeps_system and earlier.span.call.system is not None)
        replies = [reply for reply in earlier.replies[:1] if reply]
        return Numbered(earlier.messages[skipped:], earlier.keys[skipped:]).then(self.numbers.number(replies))

    def _history(self, items: Sequence[Any]) -> Numbered:
        read: Numbered
        candidates = list(reversed(self._recent))
        if isinstance(items, LazyList):
            # Finding where two lists part costs their length, so only the last that begins alike is tried.
            first = items.first()
            candidates = [each for each in candidates if each.first == first][:1]
        for earlier in candidates:
            if (added := _added_items(items, earlier.items)) is not None:
                read = earlier.read.then(self._messages(added, shared=isinstance(items, LazyList)))
                break
        else:
            listed = from_json(items) if isinstance(items, str) else items[:]
            read = self._messages(listed if isinstance(listed, list) else [], shared=isinstance(items, LazyList))
        self._recent.append(_History(items, items.first() if isinstance(items, LazyList) else items[0], read))
        return read

    def _messages(self, items: Sequence[Any], *, shared: bool) -> Numbered:
        """The items of a lazy list are `shared`: each is one object for as long as the rollout is read."""
        if not shared:
            return self.numbers.number([message for item in items for message in read_message(plain(item))])
        known = list(map(self._items.get, map(id, items)))
        for index in itertools.compress(itertools.count(), map(operator.not_, known)):
            known[index] = self._items[id(items[index])] = self.numbers.number(read_message(plain(items[index])))
        messages, keys = zip(*known, strict=True) if known else ((), ())
        return Numbered(list(itertools.chain.from_iterable(messages)), tuple(itertools.chain.from_iterable(keys)))

    def _ends_in_prefill(self, turn: Turn, keys: tuple[int, ...]) -> bool:
        """A last message from the assistant is one for the model to go on with, unless it is a finished reply."""
        if turn.span.call.continues_reply:
            return True
        for earlier in reversed(self._recent_turns):
            for reply, choice in zip(earlier.replies, earlier.span.call.choices, strict=True):
                if reply and self.numbers.key(reply) == keys[-1]:
                    return earlier.keys == keys[:-1] and _may_go_on(choice)
        return turn.span.call.previous_id is None


def _ends_in_assistant_text(messages: list[Message]) -> bool:
    last = messages[-1] if messages else {}
    return last.get("role") == "assistant" and "tool_calls" not in last and isinstance(last["content"], str)


def _may_go_on(choice: Choice) -> bool:
    return choice.finish_reason is None or is_cut_off(choice)


def _fill_in(turn: Turn, prompt: Numbered, *, ends_in_prefill: bool) -> None:
    turn.prefill = prompt.messages[-1]["content"] if ends_in_prefill else ""
    turn.messages, turn.keys = (prompt.messages[:-1], prompt.keys[:-1]) if ends_in_prefill else prompt
    turn.replies = [_reply(turn, index, choice) for index, choice in enumerate(turn.span.call.choices)]


def _shortest_first(turns: list[Turn]) -> list[Turn]:
    """Plain text can be split only after the prompts that it extends, which clocks that differ may put later."""

    def prompt(turn: Turn) -> Any:
        call = turn.span.call
        return () if call.history else call.prompt_ids or plain(call.prompt_text) or ()

    for earlier, later in itertools.pairwise(map(prompt, turns)):
        is_shorter = isinstance(earlier, str) == isinstance(later, str) and 0 < len(later) < len(earlier)
        if is_shorter and shared_length(later, earlier) == len(later):
            return sorted(turns, key=lambda turn: len(prompt(turn)))
    return turns


def _added_items(items: Sequence[Any], earlier: Sequence[Any]) -> Sequence[Any] | None:
    """What a history has after an earlier one. None if it does not begin with that one."""
    if len(items) < len(earlier) or isinstance(items, str) != isinstance(earlier, str):
        return None
    if isinstance(items, str) and isinstance(earlier, str):
        # Both are JSON, and the longer one has a comma where the earlier one ends.
        added = from_json("[" + items[len(earlier) :]) if items.startswith(earlier[:-1] + ",") else None
        return added if isinstance(added, list) else None
    return items[len(earlier) :] if shared_length(items, earlier) == len(earlier) else None


def _reply(turn: Turn, index: int, choice: Choice) -> Message | None:
    if turn.prefill and is_cut_off(choice) and choice.message == {"role": "assistant", "content": ""}:
        return None
    # A client returns only what is new, unless it is asked to echo. A user's own function may return the whole reply.
    may_be_whole = turn.span.call.echoes or not turn.span.call.from_client
    if choice.message is not None:
        if not turn.prefill or (may_be_whole and content_text(choice.message).startswith(turn.prefill)):
            return choice.message
        return choice.message | {"content": join_content(turn.prefill, choice.message["content"])}
    if (text := sampled_text(turn.span, index)) is None:
        return None
    decoded = turn.span.lazy_text
    if turn.prefill and not (may_be_whole and text.startswith(turn.prefill)):
        text = turn.prefill + dropped_space(turn.span, index) + text
    return templates.choose("", decoded and decoded.delimiters).reply(text)
