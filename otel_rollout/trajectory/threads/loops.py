"""What a loop's own result shows of the conversation, which matters where its model calls were not traced."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from otel_rollout._base import semconv
from otel_rollout.trajectory import templates
from otel_rollout.trajectory.content import Message, embedded_picture, read_content
from otel_rollout.trajectory.dialects.reading import flattened
from otel_rollout.trajectory.dialects.requests import as_history
from otel_rollout.trajectory.lazy import LazyList, plain
from otel_rollout.trajectory.messages import as_messages
from otel_rollout.trajectory.model import Span
from otel_rollout.trajectory.span_text import whole_text
from otel_rollout.trajectory.threads.text_prompts import dropped_space, sampled_text
from otel_rollout.trajectory.threads.turn import Turn
from otel_rollout.trajectory.tokens import mask_runs
from otel_rollout.trajectory.tree import SpanTree


def whole_conversation(loop: Span) -> list[Message]:
    result = loop.lazy_result
    if returned := as_messages(plain(as_history(result) or as_history(flattened(result).get("messages")))):
        return returned
    if (text := whole_text(loop.lazy_text)) is None:
        history = loop.call.history
        return (as_messages(plain(history)) or []) if history and not isinstance(history, str) else []
    template = templates.choose(text.prompt or "", text.delimiters)
    messages, opening = template.split(text.prompt or "", "user")
    reply = " "
    if opening and text.response:
        opening += dropped_space(loop, 0)
    for by_model, stretch in text.stretches or ([(True, text.response)] if text.response else []):
        if not by_model:
            added, opening = template.split(stretch, "tool", reply)
            messages += added
            continue
        # Without a mask, later turns show only by their template's headers.
        reply = opening + stretch
        later, last = ([], "") if text.stretches else template.split(reply, "assistant", " ")
        turns = [*later, *([template.reply(last)] if last else [])]
        messages += turns if len(turns) > 1 else [template.reply(reply)]
    return messages


def after_last_reply(last: Turn, loops: Sequence[Span], role: str) -> list[Message]:
    """The messages that a loop's tokens hold after the last call's reply."""
    prompt, reply = last.span.call.prompt_ids, last.span.call.choice.token_ids
    if last.template is None or not (last.is_readable and prompt and reply):
        return []
    for loop in loops:
        ids, start = loop.call.choice.token_ids or (), len(prompt) - len(loop.call.prompt_ids or ())
        if isinstance(ids, LazyList):
            # This spares the slice below from unpacking all that comes before it.
            ids.begins_with_rest(prompt, loop.call.prompt_ids or ())
        if start < 0 or len(ids) <= start + len(reply):
            continue
        rest = loop.decoder.tail(ids, start) if loop.decoder else ids[start:]
        if rest[: len(reply)] != reply[:]:
            continue
        said = sampled_text(last.span, last.span.call.chosen) or " "
        if loop.decoder:
            added = loop.decoder.added([said], rest[: len(reply)], rest[len(reply) :])
            return last.template.split(added, role, said)[0]
        if (text := whole_text(loop.lazy_text)) and (seen := whole_text(last.span.lazy_text)):
            if text.stretches and (False, start + len(reply), len(ids)) in mask_runs(loop.call.choice.mask or ()):
                return last.template.split(text.stretches[-1][1], role, said)[0]
            whole, before = (text.prompt or "") + (text.response or ""), (seen.prompt or "") + said
            return last.template.split(whole[len(before) :], role, said)[0] if whole.startswith(before) else []
    return []


def last_observation(last: Turn, tree: SpanTree) -> list[Message]:
    """What a gymnasium environment answered to the last action, if it is text or a picture."""
    later = itertools.dropwhile(lambda span: span is not last.span, (span for span, _ in tree.walk()))
    steps = (span for span in later if span.kind == semconv.ENV)
    for step in steps if last.is_readable and last.has_reply else ():
        match plain(step.lazy_result):
            case {"observation": seen, "terminated": bool()} | [seen, _, bool(), bool(), dict()]:
                is_shown = seen and (isinstance(seen, str) or embedded_picture(seen))
                return [{"role": "user", "content": read_content(seen)}] if is_shown else []
    return []
