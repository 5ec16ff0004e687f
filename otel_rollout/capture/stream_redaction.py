"""Takes out the secrets that a stream has split, so that no single item showed them."""

from __future__ import annotations

import bisect
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.msgpack import Ext

from otel_rollout._base.redaction import rest_of_secret, secret_ranges
from otel_rollout._base.semconv import REDACTED
from otel_rollout.journal.records import Captured
from otel_rollout.journal.values import Code

_Place = tuple[Any, Any]
"""A dict or list, and the key or index of a text in it."""

_TEXT_CODES = (Code.TEXT.value, Code.BYTES.value)
# A stream that repeats all it has said is recognised by this many items that each extend the one before.
_GROWING_ITEMS = 4


def redact_stream(
    items: list[Captured], restore: Callable[[Captured], Any], capture: Callable[[Any], Captured], patterns: bool
) -> None:
    """Edit a finished stream's captured items in place.

    Texts at the same place in successive items, such as `choices[0].delta.content`, are read as one. The item in
    which a secret starts gets the mark, and the later ones lose their part of it.
    """
    places: dict[object, list[_Place]] = defaultdict(list)
    _collect(items, (), places)

    def read(place: _Place) -> str:
        text = place[0][place[1]]
        text = restore(text) if type(text) is Ext else text
        return text if type(text) is str else text.decode("latin-1")

    for series in places.values():
        if len(series) < 2:
            continue
        grows = _is_cumulative([read(place) for place in series[:_GROWING_ITEMS]])
        for (container, key), text in (_cut_growing if grows else _cut_joined)(series, read, patterns):
            was_text = type(restore(container[key])) is str
            container[key] = capture(text if was_text else text.encode("latin-1"))


def _collect(container: Any, path: tuple[object, ...], places: dict[object, list[_Place]]) -> None:
    """Note where each text is, by the keys that lead to it. An `index` tells choices and tool calls apart."""
    is_dict = type(container) is dict
    if is_dict and type(index := container.get("index")) is int:
        path = (*path, index)
    for key, value in container.items() if is_dict else enumerate(container):
        if not value:
            continue
        kind = type(value)
        if kind is str or kind is bytes or (kind is Ext and value.code in _TEXT_CODES):
            places[path, key if is_dict or path else None].append((container, key))
        elif kind is dict or kind is list:
            _collect(value, (*path, key if is_dict else None), places)


def _is_cumulative(texts: list[str]) -> bool:
    """Whether each text repeats the one before. That includes a constant, such as a model's name."""
    pairs = list(itertools.pairwise(texts))
    repeats = all(later.startswith(earlier) or REDACTED in later for earlier, later in pairs)
    return repeats and texts[1].startswith(texts[0]) and (len(texts[-1]) > len(texts[0]) or len(texts[0]) > 3)


def _cut_growing(series: list[_Place], read: Callable[[_Place], str], patterns: bool) -> Iterator[tuple[_Place, str]]:
    """The last item shows each secret whole, and is clean. An earlier one may end in the start of a secret."""
    whole = read(series[-1])
    if not whole.startswith(read(series[0])) and REDACTED not in whole:
        yield from _cut_joined(series, read, patterns)
    for place in series[:-1] if REDACTED in whole else ():
        if not whole.startswith(text := read(place)):
            shared = os.path.commonprefix([whole, text])  # noqa: RUF071
            if whole.startswith(REDACTED, len(shared)):
                yield place, shared + REDACTED


def _cut_joined(series: list[_Place], read: Callable[[_Place], str], patterns: bool) -> Iterator[tuple[_Place, str]]:
    texts = [read(place) for place in series]
    whole = "".join(texts)
    ranges = secret_ranges(whole, patterns)
    if not ranges and REDACTED not in whole:
        return
    ends = list(itertools.accumulate(map(len, texts)))
    for text, end in zip(texts, ends, strict=True):
        # An item that held enough of a secret has the mark already, and the next one may hold the rest.
        if patterns and text.endswith(REDACTED) and (rest_end := rest_of_secret(whole, end)):
            ranges.append((end - len(REDACTED), rest_end))
    edited: dict[int, list[str]] = {}
    for start, end in ranges:
        for number in range(bisect.bisect_right(ends, start), bisect.bisect_left(ends, end) + 1):
            characters = edited.get(number) or edited.setdefault(number, list(texts[number]))
            offset = ends[number] - len(characters)
            first, last = max(start - offset, 0), min(end - offset, len(characters))
            characters[first:last] = [REDACTED if start >= offset else "", *[""] * (last - first - 1)]
    for number, characters in edited.items():
        yield series[number], "".join(characters)
