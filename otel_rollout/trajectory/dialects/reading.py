"""What the dialects share: reading values that may be lazy or of the wrong type, and joining streams."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from otel_rollout._base.semconv import MARK_PREFIX
from otel_rollout.trajectory.lazy import LazyList, LazyText, plain, shared_length

T = TypeVar("T")

_PLACEHOLDER = re.compile(
    re.escape(MARK_PREFIX) + r"[^\]]{0,300}\]|NOT_GIVEN"
    r"|<(?:\w{0,60}(?:Response|Stream|Iterator|Generator|Manager|Wrapper|Future|Task|Omit)(?: \[[^\]]{0,60}\])?"
    r"|(?:async_)?generator|coroutine|object|[^\n]{1,300} at 0x[0-9a-f]{1,16})>"
)


def is_placeholder(value: object) -> bool:
    """Whether capture wrote this text for something that it could not read, such as a stream or an omitted argument."""
    return isinstance(value, str) and _PLACEHOLDER.fullmatch(value) is not None


def as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else plain(value.tail(0)) if isinstance(value, LazyList) else []


def dicts_in(value: object) -> list[dict[str, Any]]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def as_str(value: object) -> str | None:
    return value if isinstance(value, str) else value.plain() if isinstance(value, LazyText) else None


def as_int(value: object) -> int | None:
    return value if type(value) is int else None


def as_number(value: object) -> float | None:
    return value if isinstance(value, (int, float)) else None


def as_numbers(value: object) -> Sequence[Any] | None:
    """A list of numbers, also where it comes as a batch of one."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], (list, LazyList)):
        value = value[0]
    if isinstance(value, LazyList):
        return value.numbers()
    return value if isinstance(value, list) and (not value or isinstance(value[-1], (int, float))) else None


def holds_numbers(value: object) -> bool:
    """Whether a list that begins with a whole number may lie anywhere in the value."""
    waiting = [value]
    for each in waiting:
        if isinstance(each, dict):
            waiting += each.values()
        elif isinstance(each, list) and each and type(each[0]) is not int:
            waiting += each
        elif isinstance(each, LazyList) or (isinstance(each, list) and each):
            return True
    return False


def as_ids(value: object) -> Sequence[int] | None:
    numbers = value if isinstance(value, LazyList) and value.holds_numbers else as_numbers(value)
    if isinstance(numbers, LazyList):
        return numbers if numbers.holds_integers else None
    return numbers if numbers is not None and (not numbers or type(numbers[0]) is int) else None


def first(holder: Mapping[str, Any], keys: Iterable[str], convert: Callable[[object], T | None]) -> T | None:
    """The value of the first of `keys` that converts."""
    for key in keys:
        if key in holder and (found := convert(holder[key])) is not None:
            return found
    return None


def flattened(value: object) -> dict[str, Any]:
    """A dict's keys with those of the dicts directly in it, or the keys of the dicts in a tuple. The outer ones win."""
    if isinstance(value, dict):
        places = []
        for item in value.values():
            if type(item) is dict:
                places.append(item)
        if not places:
            return value
        places = [*places[::-1], value]
    else:
        places = value[7::-1] if isinstance(value, list) else []
    found: dict[str, Any] = {}
    for place in places:
        if isinstance(place, dict):
            has_none = None in place.values()
            found |= {key: item for key, item in place.items() if item is not None} if has_none else place
    return found


def last_given(chunks: Sequence[Mapping[str, Any]], key: str) -> Any:
    return next((chunk[key] for chunk in reversed(chunks) if chunk.get(key)), None)


def grouped(chunks: Iterable[dict[str, Any]], key: str) -> list[list[dict[str, Any]]]:
    """The chunks of each choice or call, which arrive interleaved, in the order of their numbers."""
    groups: dict[int, list[dict[str, Any]]] = {}
    for chunk in chunks:
        groups.setdefault(as_int(chunk.get(key)) or 0, []).append(chunk)
    return [groups[number] for number in sorted(groups)]


def is_cumulative(pieces: Sequence[Any]) -> bool:
    """Whether each piece of a stream repeats the one before it, instead of holding only what is new."""
    if len(pieces) < 2 or len(pieces[-1]) <= len(pieces[0]):
        return False
    return all(shared_length(later, earlier) == len(earlier) for earlier, later in itertools.pairwise(pieces))


def join_lists(pieces: Iterable[Sequence[T] | None], *, cumulative: bool = False) -> Sequence[T] | None:
    given = [piece for piece in pieces if piece is not None]
    if len(given) > 1 and not cumulative:
        return list(itertools.chain.from_iterable(given))
    return given[-1] if given else None


def join_texts(pieces: Iterable[object], *, cumulative: bool = False) -> str | None:
    given = [piece for piece in pieces if isinstance(piece, (str, LazyText))]
    return "".join(as_str(piece) or "" for piece in (given[-1:] if cumulative else given)) if given else None
