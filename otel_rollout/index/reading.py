"""The tasks that read rollouts for the index, in this process or another.

The code that restores a rollout takes longer to import than most queries take to run, so this module is imported
only when there is something to read.
"""

from __future__ import annotations

import gc
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from otel_rollout._base import semconv
from otel_rollout._base.guard import describe
from otel_rollout._base.jsontext import as_text, encode_json, jsonable, to_json, valid_unicode
from otel_rollout.index import facts, values
from otel_rollout.index.schema import Entry
from otel_rollout.index.text import searchable_text, text_of_spans, text_spans
from otel_rollout.index.text_blocks import Block, build_block
from otel_rollout.journal.files import Place
from otel_rollout.journal.reader import Restored, read_rollout, read_spans
from otel_rollout.trajectory.model import Trajectory
from otel_rollout.trajectory.tree import SpanTree

T = TypeVar("T")
_LARGE_ROLLOUT_BYTES = 4 << 20
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


def apply(function: Callable[[Trajectory], T], task: dict[str, list[Place]]) -> list[tuple[str, T]]:
    found: list[tuple[str, T]] = []
    for rollout_id, places in task.items():
        found += _using(lambda read: (read.rollout.id, function(read.rollout)), rollout_id, places)
    return found


def _using(function: Callable[[Restored], T], rollout_id: str, places: list[Place], **options: Any) -> list[T]:
    """What the function makes of the rollout, if that can be read. The result must hold none of its spans."""
    if (restored := read_rollout(rollout_id, places, **options)) is None:
        return []
    result = function(restored)
    # A rollout's spans and its threads refer to each other. Parted, they are freed at once, without the collector.
    for span in restored.rollout.spans:
        vars(span).clear()
    if restored.stored_bytes > _LARGE_ROLLOUT_BYTES:
        # Its threads may still hold a cycle, and the collector goes by the number of objects, not by their size.
        del restored
        gc.collect()
    return [result]


def valid_text(rollout: Trajectory) -> str:
    return valid_unicode(searchable_text(rollout))


def text_block(task: tuple[dict[str, list[Place]], dict[str, str]]) -> tuple[list[str], Block]:
    """Takes each rollout's places and its entry's `text_spans`. Returns the ids in the block, and the block."""
    texts, (places_by_id, spans_by_id) = {}, task
    for rollout_id, places in places_by_id.items():
        text = _text_from_spans(rollout_id, places, json.loads(spans_by_id.get(rollout_id, "{}")))
        for found in _using(_text_to_keep, rollout_id, places) if text is None else [text]:
            if found is not None:
                texts[rollout_id] = found
    return list(texts), build_block(list(texts.values()))


def _text_from_spans(rollout_id: str, places: list[Place], kinds: dict[str, str]) -> str | None:
    if not kinds or (spans := read_spans(rollout_id, places, kinds)) is None:
        return None
    for span in spans:
        # Inferring a kind takes the whole tree.
        span.kind = kinds[span.span_id]
    return text_of_spans(spans)


def _text_to_keep(restored: Restored) -> str | None:
    """None where the tokenizer's file may only be missing for now, so that the next search tries again."""
    text = searchable_text(restored.rollout)
    return None if not text and any(span.tokenizer for span in restored.rollout.spans) else text


def entries(task: dict[str, list[Place]]) -> tuple[dict[str, Entry | None], list[tuple[Path, str]]]:
    """Each rollout's entry, and the damage met. One whose values make no sense must not hide the others."""
    found: dict[str, Entry | None] = dict.fromkeys(task)
    damage: list[tuple[Path, str]] = []
    for rollout_id, places in task.items():
        try:
            for entry in _using(_entry, rollout_id, places, text=False, on_damage=lambda *met: damage.append(met)):
                found[rollout_id] = entry
        except (ArithmeticError, AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
            damage.append((places[0].file.path, f"rollout {rollout_id}: {describe(error)}"))
    return found, damage


def _entry(restored: Restored) -> Entry:
    rollout = restored.rollout
    tree, top, fields = SpanTree(rollout.spans), rollout.root or rollout.spans[0], rollout.fields
    # This comes first, as working out some of the facts would look like messages that were given whole.
    with_text = {span.span_id: span.kind for span in text_spans(rollout)}
    drift = None if with_text else next(facts.token_drifts(rollout), None)
    details = {"failure": facts.failure(rollout, tree), "open_call": facts.open_call(tree, restored.processes)}
    versions = ("policy_version", "policy_version_max", "trained_at_step")
    row = {
        "id": rollout.id,
        "project_name": rollout.project_name,
        **{name: rollout.tags[name] for name in semconv.TAGS},
        **{name: _as_number(rollout.tags[name]) for name in (semconv.STEP, semconv.ROLLOUT_N)},
        "group_id": rollout.group_id,
        "host": None if (host := rollout.resource.get("host.name")) is None else as_text(host),
        "outcome": rollout.outcome,
        "reward": rollout.reward,
        "start_ns": top.start_ns,
        "end_ns": top.end_ns,
        "span_count": len(rollout.spans),
        "turns": facts.turn_count(rollout),
        "tokens": (tokens := facts.response_tokens(rollout)),
        "characters": facts.response_characters(rollout) if tokens is None else None,
        **{f"{activity}_s": seconds for activity, seconds in facts.seconds_by_activity(tree).items()},
        "stop_reason": None if fields.get("stop_reason") is None else as_text(fields["stop_reason"])[:100],
        "truncation": facts.truncation(rollout),
        "drift_turn": drift and drift.turn,
        "drift_offset": drift and drift.offset,
        **{name: facts.version_number(fields.get(name)) for name in versions},
        **{name: to_json(value) if value else None for name, value in details.items()},
    }
    named = [(values.FIELD, name, values.stored(value)) for name, value in values.flatten(fields) if name != "reward"]
    for tool, (calls, failed) in facts.tool_calls(rollout, tree).items():
        named += [(values.TOOL_CALLS, tool, calls), *[(values.TOOL_FAILURES, tool, failed)] * bool(failed)]
    return Entry(row, json.dumps(jsonable(rollout.summary())), named, encode_json(with_text))


def _as_number(tag: object) -> object:
    """A step given as "10" comes after 9."""
    return int(tag) if isinstance(tag, str) and _WHOLE_NUMBER.fullmatch(tag) else tag
