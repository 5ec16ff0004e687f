"""What one prompt adds to its thread, and what it changes of the history before that."""

from __future__ import annotations

import itertools
import operator
from typing import NamedTuple

from otel_rollout._base.wording import counted
from otel_rollout.trajectory.content import Message
from otel_rollout.trajectory.lazy import shared_length
from otel_rollout.trajectory.messages import joined_replies
from otel_rollout.trajectory.threads.likeness import Gist, after_reply, is_form_of
from otel_rollout.trajectory.threads.linking import reply_at
from otel_rollout.trajectory.threads.numbering import MessageNumbers
from otel_rollout.trajectory.threads.turn import Turn

_SYSTEM_ROLES = ("system", "developer")


class Addition(NamedTuple):
    """The messages that a prompt brings to its thread."""

    messages: list[Message]
    edits: list[Message]
    """Changed forms of messages that the thread already holds."""
    reason: str | None
    """How the history was rewritten, if it was."""


def find_addition(turn: Turn, numbers: MessageNumbers, seen: set[int], last_count: int) -> Addition:
    """`seen` has the numbers of the thread's messages, and gains the new ones. The last call added `last_count`."""
    previous, start = turn.previous, turn.start
    if previous is None:
        seen.update(turn.keys)
        return Addition(joined_replies(turn.messages), [], None)
    if start is None:
        seen.update(turn.keys)
        return _without_history(turn, previous, numbers, last_count)
    inserted, edits, reasons = _changes(turn, previous, start, numbers, seen)
    end, reply = start, previous.replies[turn.choice] if previous.has_reply else None
    if reply and not turn.resumes:
        said = numbers.gists[numbers.key(reply)]
        while end < len(turn.keys) and turn.messages[end]["role"] == "assistant":
            echo, stop = reply_at(turn.messages, end)
            if not is_form_of(numbers.gists[numbers.key(echo)], said):
                if end > start:
                    break
                edits.append(echo)
                reasons.append("the last reply stands in other words")
            end = stop
        if end == start:
            reasons.append("the last reply is left out")
    seen.update(turn.keys[start:])
    reasons += ["the earlier text is changed"] if turn.is_rewritten else []
    return Addition(joined_replies([*inserted, *turn.messages[end:]]), edits, _sentence(reasons))


def _changes(
    turn: Turn, previous: Turn, start: int, numbers: MessageNumbers, seen: set[int]
) -> tuple[list[Message], list[Message], list[str]]:
    """The messages that are new before the last reply, those that are edited there, and all that in words."""
    keys, before = turn.keys[:start], previous.keys
    if keys == before:
        return [], [], []
    if len(keys) == len(before):
        places = list(itertools.compress(itertools.count(), map(operator.ne, keys, before)))
    else:
        places = list(range(shared_length(keys, before), start))
    task_end = next((index for index, message in enumerate(turn.messages) if message["role"] == "assistant"), start)
    inserted: list[Message] = []
    edits: list[Message] = []
    reasons = []
    for index in places:
        said, old = numbers.gists[keys[index]], _replaced(keys, before, index)
        if said.role in _SYSTEM_ROLES and index == 0:
            inserted.append(turn.messages[index])
            reasons.append("the system prompt is changed")
        elif keys[index] in seen and (old is None or len(keys) != len(before) or index < task_end):
            continue
        elif old is not None and _is_edit(said, numbers.gists[old], is_in_task=index < task_end):
            edits.append(turn.messages[index])
        elif keys[index] not in seen:
            inserted.append(turn.messages[index])
        seen.add(keys[index])
    new_count = len(inserted) - len(reasons)
    if (dropped := len(before) - (len(keys) - new_count)) > 0:
        reasons.append(f"{counted(dropped, 'earlier message')} left out")
    reasons += [f"{counted(new_count, 'message')} put into the history"] if new_count else []
    reasons += [f"{counted(len(edits), 'earlier message')} changed"] if edits else []
    return inserted, edits, reasons or ["earlier messages are moved"]


def _replaced(keys: tuple[int, ...], before: tuple[int, ...], index: int) -> int | None:
    """The message that stood in this one's place in the last prompt, where its neighbours show which that is."""
    for old in dict.fromkeys((index + len(before) - len(keys), index)):
        if 0 <= old < len(before) and before[old] != keys[index]:
            is_last = index + 1 == len(keys) and old + 1 == len(before)
            same_after = is_last or (index + 1 < len(keys) and keys[index + 1 : index + 2] == before[old + 1 : old + 2])
            same_before = index == old == 0 or (min(index, old) > 0 and keys[index - 1] == before[old - 1])
            if (same_before and same_after) or len(keys) == len(before):
                return before[old]
    return None


def _is_edit(said: Gist, old: Gist, *, is_in_task: bool) -> bool:
    """An old observation is shortened or masked. A changed task or a running summary says something new."""
    if said.role != old.role:
        return False
    return not is_in_task or said.text in old.text or len(said.pictures) < len(old.pictures)


def _without_history(turn: Turn, previous: Turn, numbers: MessageNumbers, last_count: int) -> Addition:
    if not turn.keys:
        return Addition([], [], None)
    known = set(previous.keys)
    # What is the same as last time, such as the task, is not repeated. The observation is, even if it has not changed.
    places = [index for index, key in enumerate(turn.keys) if key not in known]
    last = len(turn.keys) - 1
    if not any(turn.messages[index]["role"] not in _SYSTEM_ROLES for index in places):
        fixed = sum(message["role"] in _SYSTEM_ROLES for message in turn.messages)
        count = max(1, last_count if previous.previous and previous.start is None and not places else 1)
        places += range(max(min(fixed, last), last + 1 - count), last + 1)
    messages = [turn.messages[index] for index in sorted({*places, last})]
    if previous.keys and isinstance(text := messages[-1]["content"], str):
        earlier = numbers.gists[previous.keys[-1]].text
        for reply in filter(None, previous.replies):
            if rest := after_reply(text.lstrip(), earlier, numbers.gists[numbers.key(reply)].text):
                messages[-1] = messages[-1].copy()
                messages[-1]["content"] = rest
                return Addition(messages, [], "The prompt holds the earlier turns within its last message.")
    return Addition(messages, [], "The prompt holds none of the earlier turns.")


def _sentence(reasons: list[str]) -> str | None:
    text = ", and ".join(reasons)
    return f"{text[0].upper()}{text[1:]}." if text else None
