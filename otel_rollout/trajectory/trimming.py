"""Inputs and outputs as they are exported: without what the text, or an earlier turn, already says."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any

from otel_rollout._base import semconv
from otel_rollout._base.jsontext import to_json
from otel_rollout._base.semconv import mark
from otel_rollout.trajectory.lazy import SCALARS, LazyList, LazyText, plain, shared_length
from otel_rollout.trajectory.messages import is_message
from otel_rollout.trajectory.model import Span, Trajectory
from otel_rollout.trajectory.tokens import PER_TOKEN_KEYS

# A short history is cheap to repeat and handy to have. A long one would make the trace quadratic in its turns.
REPEATED_BYTES_KEPT = 4096
# Token ids that were asked for stay whole on every span, until the trace has repeated this many.
REPEATED_IDS_KEPT = 500_000
# A larger array would fit in no request, and restoring it only to cut it takes minutes and gigabytes.
MAX_ARRAY_NUMBERS = 1_000_000
SEARCH_DEPTH = 3

_ANCHOR_CHARACTERS = 200
Path = tuple[str, ...]
"""An op's name, `in` or `out`, and the keys that lead to a value."""


def trimmed_payloads(trajectory: Trajectory, *, token_ids: bool = False) -> dict[str, tuple[dict[str, Any], Any]]:
    """Each span's inputs and outputs, by span id. `token_ids` keeps ids and log-probabilities."""
    trimmer = Trimmer(token_ids=token_ids)
    return {span.span_id: trimmer.payloads(span) for span in trajectory.spans}


class Trimmer:
    """Trims the spans of one rollout, which it must be given in order. It remembers what each op last showed."""

    def __init__(self, *, token_ids: bool) -> None:
        self._token_ids, self._repeated_ids = token_ids, 0
        self._left_out: Container[str] = ()
        """The keys under which the span at hand has numbers that its text makes needless."""
        self._previous: dict[Path, Any] = {}
        self._previous_texts: dict[Path, tuple[object, str | LazyText]] = {}
        """Each as it was given, and whole if it has been needed so."""
        self._shown_items: dict[Path, dict[int, object]] = {}
        self.exported_ids: set[int] = set()

    def payloads(self, span: Span) -> tuple[dict[str, Any], Any]:
        if span.is_trimmed:
            return span.inputs, span.outputs
        self._left_out = PER_TOKEN_KEYS if not self._token_ids and span.has_text else ()
        inputs = self._trim(span.lazy_inputs, span, (span.name, "in"))
        return inputs, self._trim(span.lazy_outputs, span, (span.name, "out"))

    def _trim(self, value: Any, span: Span, path: Path) -> Any:
        if isinstance(value, dict) and len(path) <= SEARCH_DEPTH:
            trimmed = value.copy()
            for key, item in value.items():
                if type(item) in SCALARS:
                    if type(item) is str and span.kind == semconv.LLM:
                        trimmed[key] = self._text(item, (*path, key))
                elif key in self._left_out and isinstance(item, LazyList) and item.holds_numbers:
                    trimmed[key] = _per_token_mark(count) if (count := len(item)) else []
                else:
                    trimmed[key] = self._trim(item, span, (*path, key))
            return trimmed
        # Only a model call's texts are trimmed.
        if isinstance(value, (str, LazyText)):
            return self._text(value, path) if span.kind == semconv.LLM else plain(value)
        if not isinstance(value, (list, LazyList)) or not value:
            return plain(value)
        if (path[-1] in PER_TOKEN_KEYS or path[-1] == "output") and (numbers := _as_numbers(value)):
            if self._token_ids:
                return self._ids(value, numbers, span, path)
            if span.has_text:
                return _per_token_mark(len(numbers))
        if isinstance(value, LazyList) and (count := value.count_numbers()) > MAX_ARRAY_NUMBERS:
            return mark(f"cut {count:,} numbers, which are in the journal")
        is_chat = (type(value) is list or not _as_numbers(value)) and is_message(_first(value))
        return self._list(value, path, is_chat) if is_chat or span.kind == semconv.LLM else plain(value)

    def _earlier(self, value: Sequence[Any], path: Path) -> Any:
        previous, self._previous[path] = self._previous.get(path), value
        return previous if previous is not None and _may_repeat(value, previous, path) else None

    def _text(self, given: str | LazyText, path: Path) -> str:
        last_given, previous = self._previous_texts.pop(path, (None, ""))
        if type(given) is str and len(given) < REPEATED_BYTES_KEPT:
            return given
        extended = given.after(last_given) if isinstance(given, LazyText) and path[-1] == "prompt_text" else None
        if extended and extended[0] >= REPEATED_BYTES_KEPT:
            self._previous_texts[path] = (given, given)
            return _characters_mark(extended[0]) + extended[1]
        text = given if isinstance(given, str) else given.plain()
        self._previous_texts[path], previous = (given, text), plain(previous)
        if len(previous) < REPEATED_BYTES_KEPT or not _may_repeat(text, previous, path):
            return text
        shared = len(previous) if text.startswith(previous) else shared_length(text, previous)
        start, end = _repeated_stretch(text, previous, shared)
        pieces: list[str] = []
        position = 0
        for first, last in ((0, shared), (start, end)):
            if last - first >= REPEATED_BYTES_KEPT:
                pieces += (text[position:first], _characters_mark(last - first))
                position = last
        return "".join([*pieces, text[position:]])

    def _ids(self, value: Sequence[Any], numbers: Sequence[Any], span: Span, path: Path) -> Any:
        previous = self._earlier(numbers, path) if span.kind == semconv.LLM else None
        shared = 0 if previous is None else shared_length(numbers, previous)
        new = numbers[shared:]
        if type(_first(numbers)) is int:
            self.exported_ids.update(token for token in new if type(token) is int)
        self._repeated_ids += shared
        if self._repeated_ids > REPEATED_IDS_KEPT and shared and numbers is value:
            return [_items_mark(shared), *new]
        return plain(value)

    def _list(self, value: Sequence[Any], path: Path, is_chat: bool) -> Any:
        previous = self._earlier(value, path)
        if previous is None and not is_chat:
            return plain(value)
        shared = 0 if previous is None else shared_length(value, previous)
        if shared < REPEATED_BYTES_KEPT and not _is_long(_each(value, shared)):
            shared = 0
        kept: list[Any] = [_items_mark(shared, is_chat)] if shared else []
        if not is_chat:
            return kept + plain(value[shared:])
        # After a change near its start, such as a turn counter or a window that slides, a history goes on repeating.
        shown, items = self._shown_items.setdefault(path, {}), value[shared:]
        earlier = previous if isinstance(previous, list) else ()
        repeats = [previous is not None and (id(item) in shown or item in earlier) for item in items]
        shown.update(zip(map(id, items), items, strict=True))
        for is_repeat, run in itertools.groupby(zip(repeats, items, strict=True), lambda pair: pair[0]):
            stretch = [item for _, item in run]
            kept += [_items_mark(len(stretch), is_chat)] if is_repeat and _is_long(stretch) else plain(stretch)
        return kept


def _may_repeat(value: Sequence[Any], previous: Sequence[Any], path: Path) -> bool:
    """Whether a value may repeat what stood in its place in the op's previous call. A reply does so only by growing."""
    return path[1] == "in" or path[-1] == "prompt_text" or len(value) > len(previous)


@functools.lru_cache(maxsize=1024)
def _per_token_mark(count: int) -> str:
    return mark(f"{count:,} per-token values, in the journal")


def _characters_mark(count: int) -> str:
    return mark(f"cut {count:,} characters that the previous turn shows")


def _first(value: Sequence[Any]) -> Any:
    return value.first() if isinstance(value, LazyList) and not value.holds_numbers else value[0]


def _each(value: Sequence[Any], count: int) -> Iterator[Any]:
    """The first items. The very first often settles a question, and a lazy list gives it without the others."""
    if count:
        yield _first(value)
        yield from value[1:count]


def _is_long(items: Iterator[Any] | list[Any]) -> bool:
    sizes = itertools.accumulate(len(to_json(plain(item))) + 1 for item in items)
    return any(size >= REPEATED_BYTES_KEPT for size in sizes)


def _as_numbers(value: Sequence[Any]) -> Sequence[Any] | None:
    """A list of numbers, also where it comes as a batch of one."""
    if isinstance(value, LazyList):
        return value.numbers()
    if len(value) == 1 and isinstance(value[0], (list, LazyList)) and value[0]:
        return _as_numbers(value[0])
    return value if isinstance(value[-1], (int, float)) else None


def _items_mark(count: int, is_chat: bool = False) -> object:
    """In a list of messages the mark is a message too, so that the list still renders as a chat."""
    note = mark(f"cut {count:,} items that the previous turn shows")
    return {"role": "system", "content": note} if is_chat else note


def _repeated_stretch(text: str, previous: str, shared: int) -> tuple[int, int]:
    """Where a long stretch of the previous text comes again, after the place at which the two part."""
    best = (shared, shared)
    if len(previous) - shared < REPEATED_BYTES_KEPT:
        return best
    # Text can repeat itself, so the same place in both is tried first, then the previous text's end, then its middle.
    middle, last = (shared + len(previous)) // 2, len(previous) - _ANCHOR_CHARACTERS
    for place, search_from in ((last, last - _ANCHOR_CHARACTERS), (last, shared), (middle, shared)):
        if (found := text.find(previous[place : place + _ANCHOR_CHARACTERS], search_from)) >= 0:
            before = shared_length(text[shared:found][::-1], previous[:place][::-1])
            after = shared_length(text[found:], previous[place:])
            best = max(best, (found - before, found + after), key=lambda stretch: stretch[1] - stretch[0])
        if best[1] - best[0] > len(previous) - shared - REPEATED_BYTES_KEPT:
            break
    return best
