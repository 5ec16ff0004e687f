"""What the index keeps of a rollout, so that listings, checks and charts never read its payloads again."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from otel_rollout._base import semconv
from otel_rollout._base.jsontext import as_text, cut_text, fit, valid_unicode
from otel_rollout.journal.records import Process
from otel_rollout.trajectory.lazy import LazyList, continues, shared_length
from otel_rollout.trajectory.messages import content_text
from otel_rollout.trajectory.model import Message, Span, Trajectory, finite_number
from otel_rollout.trajectory.tree import SpanTree, ends_before

ACTIVITIES = {semconv.LLM: "model", semconv.TOOL: "tools", semconv.ENV: "tools", semconv.REWARD_KIND: "reward"}

_CUT_SHORT = re.compile(r"length|(?<![a-z])max(?:imum)?(?![a-z])|truncat|limit|budget|overflow|exceed|too.?long", re.I)
_EXCEPTION_NAME = re.compile(r"[A-Za-z_][\w.]*(?=: |$)")
_TIMEOUT = re.compile(r"timed?.?out", re.I)
# A message may only mention the word, as in "unexpected keyword argument 'timeout'".
_SAYS_TIMEOUT = re.compile(
    r"\btimed out\b|^\W*time.?out\b|\btime.?out (after|exceeded|expired|reached|error|of|waiting|while)\b", re.I
)
_ARGUMENT_BYTES = 1000


class Drift(NamedTuple):
    """The first token at which a turn's prompt differs from what came before it."""

    turn: int
    offset: int


def token_drifts(rollout: Trajectory) -> Iterator[Drift]:
    """Each turn whose prompt does not continue the prompt and reply of the previous call under the same parent."""
    previous: dict[str | None, Span] = {}
    last: Span | None = None
    for number, turn in enumerate(rollout.turns):
        if (prompt := turn.call.prompt_ids) is None:
            previous.pop(turn.parent_id, None)
            last = None
            continue
        before = previous.get(turn.parent_id, last)
        previous[turn.parent_id] = last = turn
        # Calls that overlap are branches, and neither continues the other.
        if before is None or not ends_before(before, turn):
            continue
        asked = before.call.prompt_ids or []
        if continues(prompt, asked, before.call.choice.token_ids or []):
            continue
        if (offset := shared_length(prompt, asked)) < len(asked):
            # Under another parent, as when a loop traces each turn's function, it may be another conversation.
            if before.parent_id == turn.parent_id:
                yield Drift(number, offset)
        elif len(prompt) > offset:  # The same prompt again is a retry.
            replied = sampled_ids(before, asked)
            if (kept := shared_length(prompt[offset : offset + len(replied)], replied)) < len(replied):
                yield Drift(number, offset + kept)


def sampled_ids(turn: Span, prompt: Sequence[int]) -> list[int]:
    reply = turn.call.choice.token_ids or []
    # Some engines return the prompt and the reply as one sequence.
    is_whole = len(reply) > len(prompt) > 0 and shared_length(reply, prompt) == len(prompt)
    return list(reply[len(prompt) if is_whole else 0 :])


def whole_sequence(rollout: Trajectory) -> Span | None:
    """The span that returned the rollout's tokens as the trainer gets them."""
    loops = (span for span in rollout.spans if span.kind in (semconv.AGENT, semconv.FUNCTION))
    return next((span for span in loops if span.call.choice.token_ids), None)


def response_tokens(rollout: Trajectory) -> int | None:
    """How many tokens the policy sampled."""
    if counts := [turn.output_tokens for turn in rollout.turns if turn.output_tokens is not None]:
        return max(0, min(sum(counts), 2**62))
    if loop := whole_sequence(rollout):
        choice = loop.call.choice
        return sum(map(bool, choice.mask)) if choice.mask else len(choice.token_ids or ())
    return None


def replies(rollout: Trajectory) -> list[Message]:
    """What the policy said, without the worked examples of its prompt."""
    return [message for message in rollout.task_and_response()[1] if message["role"] == "assistant"]


def turn_count(rollout: Trajectory) -> int:
    return len(rollout.turns) or len(replies(rollout))


def response_characters(rollout: Trajectory) -> int:
    return sum(len(content_text(message)) for message in replies(rollout))


def seconds_by_activity(tree: SpanTree) -> dict[str, float]:
    """A model call inside a tool or a grader is that tool's or grader's time. Overlapping calls count once."""
    intervals: dict[str, list[tuple[int, int]]] = {activity: [] for activity in ACTIVITIES.values()}
    pending = list(tree.tops)
    while pending:
        span = pending.pop()
        if span.kind not in ACTIVITIES:
            pending += tree.children.get(span.span_id, ())
        elif span.end_ns is not None:
            intervals[ACTIVITIES[span.kind]].append((span.start_ns, span.end_ns))
    return {name: sum(end - start for start, end in merged(found)) / 1e9 for name, found in intervals.items()}


def merged(intervals: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    union: list[tuple[int, int]] = []
    for start, end in sorted(intervals):
        if union and start <= union[-1][1]:
            union[-1] = (union[-1][0], max(end, union[-1][1]))
        else:
            union.append((start, end))
    return union


def call_name(span: Span) -> str:
    return as_text(span.attributes.get(semconv.TOOL_NAME, span.name))


def tool_calls(rollout: Trajectory, tree: SpanTree) -> dict[str, list[int]]:
    """Calls and failed calls by tool. For a tool that has no span, the calls are those that the replies asked for."""
    found: dict[str, list[int]] = {}
    # A dispatcher and the tool inside it are one call where they go by one name.
    calls: dict[tuple[str, str], bool] = {}
    spans = [span for span in rollout.spans if span.kind == semconv.TOOL]
    may_nest = any(span.span_id in tree.children for span in spans)
    for span in spans:
        name = call_name(span)
        same = [
            above
            for above in (tree.ancestors(span) if may_nest else ())
            if above.kind == semconv.TOOL and call_name(above) == name
        ]
        key = (name, (same[-1] if same else span).span_id)
        calls[key] = calls.get(key, False) or span.outcome in semconv.FAILED_OUTCOMES
    for (name, _), failed in calls.items():
        counts = found.setdefault(name, [0, 0])
        counts[0] += 1
        counts[1] += failed
    # Working out the conversation is costly, and the turns have the same calls unless their replies are plain text.
    choices = [turn.call.choice for turn in rollout.turns]
    is_plain = not choices or (not calls and any(choice.message is None for choice in choices))
    said = replies(rollout) if is_plain else [choice.message for choice in choices if choice.message]
    asked = Counter(call["function"]["name"] for message in said for call in message.get("tool_calls") or ())
    return {valid_unicode(str(name)): [count, 0] for name, count in asked.items()} | found


def truncation(rollout: Trajectory) -> str | None:
    """The stop reason, if it or any turn's finish reason says that a limit was hit."""
    reasons = [rollout.fields.get("stop_reason")]
    for turn in rollout.turns:
        given = turn.attributes.get(semconv.FINISH_REASONS)
        reasons += given if isinstance(given, (list, tuple)) else [given]
    found = next((reason for reason in reasons if isinstance(reason, str) and _is_limit(reason)), None)
    if found:
        return valid_unicode(found[:100])
    steps = (span.lazy_result for span in rollout.spans if span.kind == semconv.ENV)
    return "truncated" if any(map(_says_truncated, (rollout.fields, *steps))) else None


@functools.lru_cache(maxsize=64)
def _is_limit(reason: str) -> bool:
    return _CUT_SHORT.search(reason) is not None


def _says_truncated(result: object) -> bool:
    """Of a rollout's fields, or what an environment's step returned: a dict, or gymnasium's five values."""
    if isinstance(result, (list, LazyList)) and len(result) == 5 and isinstance(result[2], bool):
        return result[3] is True
    return isinstance(result, dict) and result.get("truncated") is True


def failure_origin(rollout: Trajectory, tree: SpanTree) -> Span | None:
    """The span in which a failure began. Of several it is the last, which is what ended the rollout if any did."""
    failed = [span for span in tree.spans if span.outcome in semconv.FAILED_OUTCOMES]
    above_failure = {above.span_id for span in failed for above in tree.ancestors(span)}
    origins = [span for span in failed if span.span_id not in above_failure] or failed
    return max(origins, key=lambda span: (span.outcome == rollout.outcome, span.end_ns or 0), default=None)


def failure(rollout: Trajectory, tree: SpanTree) -> dict[str, Any] | None:
    """What went wrong apart from the policy's answer: the call where it began, and a cause to count it under."""
    if (origin := failure_origin(rollout, tree)) is None:
        reason = as_text(rollout.fields.get("stop_reason") or "")[:100]
        if rollout.outcome not in semconv.FAILED_OUTCOMES and not _TIMEOUT.search(reason):
            return None
        return {"cause": f"stopped by {reason}" if reason else f"marked {rollout.outcome}", "call": None, "error": None}
    owner = next((span for span in reversed([origin, *tree.ancestors(origin)]) if span.kind in ACTIVITIES), origin)
    if owner.kind == origin.kind:
        owner = origin
    place = {semconv.REWARD_KIND: "grader", semconv.LLM: "model call", semconv.TOOL: "tool", semconv.ENV: "environment"}
    where = f"{place.get(owner.kind, '')} {call_name(owner)}".strip()
    return {"cause": f"{_failure_type(origin)} in {where}", "call": call_name(owner), "error": _clip(origin.error)}


def _failure_type(span: Span) -> str:
    if span.outcome == semconv.INTERRUPTED:
        return "process died"
    named = _EXCEPTION_NAME.match(span.error or "")
    name = as_text(span.attributes.get(semconv.ERROR_TYPE) or (named[0] if named else span.outcome))[:80]
    is_named = semconv.ERROR_TYPE in span.attributes
    if _TIMEOUT.search(name) or (not is_named and _SAYS_TIMEOUT.search((span.error or "")[:1000])):
        return "timeout"
    return "timeout or cancellation" if span.outcome == semconv.CANCELLED else name


def _clip(text: str | None) -> str | None:
    return None if text is None else cut_text(text, 300)


def open_call(tree: SpanTree, processes: dict[str, Process]) -> dict[str, Any] | None:
    """The innermost call that has been open longest."""
    still_open = [span for span in tree.spans if span.end_ns is None]
    parents = {span.parent_id for span in still_open}
    span = next((span for span in still_open if span.span_id not in parents), None)
    if span is None:
        return None
    process = processes.get(span.span_id)
    return {
        "call": call_name(span),
        "kind": span.kind,
        "arguments": fit(span.inputs, _ARGUMENT_BYTES),
        "start_ns": span.start_ns,
        "host": process and process.host,
        "pid": process and process.pid,
    }


def worker(rollout: Trajectory) -> str | None:
    host, pid = (rollout.resource.get(name) for name in ("host.name", "process.pid"))
    return f"{host}, pid {pid}" if host else None


def version_number(value: object) -> float | None:
    """Inference engines report weight versions as text."""
    return finite_number(int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value) else value)
