"""The plain token loop, in which each prompt is the last one, its reply, and an observation.

Its ids prove the order of its calls, so it needs none of the search for the call that each one continues.
"""

from __future__ import annotations

import itertools

from otel_rollout.trajectory import templates
from otel_rollout.trajectory.content import Message
from otel_rollout.trajectory.decoding import BROKEN
from otel_rollout.trajectory.lazy import LazyText, continues, plain, shared_length
from otel_rollout.trajectory.messages import joined_replies
from otel_rollout.trajectory.threads.likeness import names_a_reference
from otel_rollout.trajectory.threads.text_prompts import dropped_space, is_cut_off
from otel_rollout.trajectory.threads.turn import Turn


def is_one_sequence(turns: list[Turn]) -> bool:
    """Whether each prompt's ids extend the last one's. There is then one thread, known with little decoding."""
    is_extended = all(itertools.starmap(_extends, itertools.pairwise(turns)))
    return is_extended and not (len(turns) > 1 and _may_be_a_judge(*turns[-2:]))


def read_sequence(turns: list[Turn]) -> list[list[Message]] | None:
    """Fills in each turn's reply, and returns what each prompt adds. None for anything but a plain token loop."""
    if not (turns and all(map(_is_plain, turns)) and is_one_sequence(turns)):
        return None
    # All the decoding comes first, which keeps its tables in the processor's cache.
    if not ((texts := _texts(turns)) and (first := turns[0].span.lazy_text)):
        return None
    additions: list[list[Message]] = []
    replies: list[Message] = []
    said, template = "", templates.choose(texts[0][0], first.delimiters)
    for earlier, turn, (rest, reply) in zip([None, *turns], turns, texts, strict=False):
        if earlier is None:
            added, prefill = template.split(rest, "user")
            added = joined_replies(added)
        else:
            if not rest.startswith(said) or is_cut_off(earlier.span.call.choice):
                return None
            role = "tool" if turn.actions > earlier.actions else "user"
            added, prefill = template.split(rest[len(said) :], role, said)
            if any(message["role"] == "assistant" for message in added):
                return None
        if not (added and reply.strip()) or prefill.endswith(BROKEN):
            return None
        said = dropped_space(turn.span, 0) + reply if prefill else reply
        additions.append(added)
        replies.append(template.reply(prefill + said))
    for turn, message in zip(turns, replies, strict=True):
        turn.template, turn.replies = template, [message]
    return additions


def _texts(turns: list[Turn]) -> list[tuple[str, str]] | None:
    """What each prompt adds to the one before, and its reply. None unless that is quick to see."""
    texts: list[tuple[str, str]] = []
    prompt = None
    for turn in turns:
        text = turn.span.lazy_text
        if text is None or not isinstance(text.prompt, LazyText):
            return None
        _, added = (0, text.prompt.plain()) if prompt is None else text.prompt.after(prompt) or (0, "")
        texts.append((added, plain(text.response)))
        prompt = text.prompt
    return texts


def _is_plain(turn: Turn) -> bool:
    call = turn.span.call
    if call.prompt_ids is None or call.history or call.system or turn.aside or len(call.choices) != 1:
        return False
    return call.choices[0].message is None and call.choices[0].token_ids is not None


def _extends(earlier: Turn, turn: Turn) -> bool:
    before, now = earlier.span.call, turn.span.call
    is_same_code = earlier.speaker == turn.speaker and earlier.span.name == turn.span.name
    if not (before.prompt_ids and now.prompt_ids and is_same_code and earlier.place == turn.place) or now.history:
        return False
    if len(now.prompt_ids) <= (length := len(before.prompt_ids)):
        return False
    is_echoed = continues(now.prompt_ids, before.prompt_ids, before.choice.token_ids or ())
    return is_echoed or shared_length(now.prompt_ids, before.prompt_ids) == length


def _may_be_a_judge(earlier: Turn, turn: Turn) -> bool:
    """Whether the ids that a prompt adds name a reference answer, with no tool or environment to have given them."""
    if turn.actions > earlier.actions:
        return False
    if not (decoder := turn.span.decoder):
        text = turn.span.lazy_text
        return bool(text) and names_a_reference(str(plain(text and text.prompt)))
    start = len(earlier.span.call.prompt_ids or ())
    return names_a_reference(decoder.reply((turn.span.call.prompt_ids or ())[start:]))
