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
    additions: list[list[Message]] = []
    replies: list[Message] = []
    said, prompt = "", None
    template: templates.Template
    for earlier, turn in zip([None, *turns], turns, strict=False):
        text = turn.span.lazy_text
        if text is None or not isinstance(text.prompt, LazyText):
            return None
        if earlier is None:
            task = text.prompt.plain()
            template = templates.choose(task, text.delimiters)
            added, prefill = template.split(task, "user")
            added = joined_replies(added)
        else:
            _, rest = text.prompt.after(prompt) or (0, "")
            if not rest.startswith(said) or is_cut_off(earlier.span.call.choice):
                return None
            role = "tool" if turn.actions > earlier.actions else "user"
            added, prefill = template.split(rest[len(said) :], role, said)
            if any(message["role"] == "assistant" for message in added):
                return None
        said, prompt = plain(text.response), text.prompt
        if not (added and said.strip()) or prefill.endswith(BROKEN):
            return None
        said = dropped_space(turn.span, 0) + said if prefill else said
        additions.append(added)
        replies.append(template.reply(prefill + said))
    for turn, reply in zip(turns, replies, strict=True):
        turn.template, turn.replies = template, [reply]
    return additions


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
