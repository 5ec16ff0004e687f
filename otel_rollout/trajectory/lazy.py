"""Values that are worked out only when someone asks for them.

Each prompt repeats the whole history, so restoring every prompt would cost turns times tokens. A reader holds these
in their place, and asks only for what one adds to another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")


class Lazy:
    """A value that has not been restored, such as a picture that is still pixels in the journal."""

    __slots__ = ()

    def plain(self) -> Any:
        """The whole value."""
        raise NotImplementedError


class LazyText(Lazy):
    """A long text, or token ids that have not been decoded."""

    __slots__ = ()

    def plain(self) -> str:
        raise NotImplementedError

    def after(self, earlier: object) -> tuple[int, str] | None:
        """The length of an earlier text and what follows it in this one, if it is quick to see that this extends it."""
        return None


# `isinstance` is ten times slower on an abstract base class, and readers ask it of every value.
if TYPE_CHECKING:
    _Sequence = Sequence[Any]
else:
    _Sequence = object


class LazyList(Lazy, _Sequence):
    """A list whose length is known, and whose end can be read without its beginning."""

    __slots__ = ()
    holds_numbers = False
    """Whether it is a flat list of numbers."""
    holds_integers = False
    """Whether those are whole numbers, such as token ids."""

    def tail(self, start: int) -> list[Any]:
        """The items from `start` on."""
        raise NotImplementedError

    def first(self) -> Any:
        return self.tail(0)[0]

    def count_numbers(self) -> int:
        """How many numbers it holds at any depth, where that is known without reading it, or else 0."""
        return len(self) if self.holds_numbers else 0

    def numbers(self) -> LazyList | None:
        """This list if it holds numbers, or its only row if it is a batch of one."""
        return self if self.holds_numbers else None

    def shared_length(self, other: LazyList) -> int:
        """How many items the two lists begin with alike."""
        return shared_length(self.tail(0), other.tail(0))

    def surely_continues(self, first: LazyList, second: LazyList) -> bool:
        """True if it is quick to see that this list begins with the items of `first`, and then those of `second`."""
        return False

    def begins_with_rest(self, whole: Sequence[Any], head: Sequence[Any]) -> bool:
        """Whether it is known at little cost that this list begins with what `whole` has after `head`.

        So does a loop's response, with all that its last prompt added to its first. What follows is then cheap to read.
        """
        return False

    def head(self, stop: int) -> list[Any]:
        """The items before `stop`."""
        return self.tail(0)[:stop]

    def flags(self) -> Sequence[Any]:
        """The items of a mask, as bytes where they are stored so."""
        return self.tail(0)

    def key(self) -> bytes | None:
        """Bytes that only an equal list has, if they can be had without unpacking it."""
        return None

    def find_tail(self, other: LazyList, start: int) -> int | None:
        """Where this list repeats all of `other[start:]`. None if it does not, or if that is not quick to see."""
        return None

    def plain(self) -> Any:
        return self.tail(0)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.tail(range(len(self))[index])[0]
        start, stop, step = index.indices(length := len(self))
        if step == 1 and stop == length:
            return self.tail(start)
        if step == 1 and stop < length // 2:
            return self.head(stop)[start:]
        return self.tail(start)[: max(0, stop - start)] if step == 1 else self.tail(0)[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tail(0))

    def __reversed__(self) -> Iterator[Any]:
        return iter(self.tail(0)[::-1])


_FIRST_STRETCH = 1024
SCALARS = frozenset((str, int, float, bool, type(None)))


def plain(value: Any) -> Any:
    """The value with every lazy part of it restored."""
    kind = type(value)
    if kind is dict:
        return {key: item if type(item) in SCALARS else plain(item) for key, item in value.items()} if value else {}
    if kind is list:
        return [item if type(item) in SCALARS else plain(item) for item in value]
    return value.plain() if isinstance(value, Lazy) else value


def shared_length(first: Any, second: Any) -> int:
    """The length of the common beginning of two texts or two lists, whether or not they are lazy."""
    if isinstance(first, LazyList) and isinstance(second, LazyList):
        return first.shared_length(second)
    first, second = (value.plain() if isinstance(value, Lazy) else value for value in (first, second))
    # Stretches are compared in C: ever longer ones, and then halves. So the cost follows what the two share.
    low, limit = 0, min(len(first), len(second))
    while first[low : (high := min(limit, 4 * low + _FIRST_STRETCH))] == second[low:high]:
        if (low := high) == limit:
            return limit
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle)
    return low


def find_tail(items: Sequence[Any], other: Sequence[Any], start: int) -> int | None:
    """Where a list repeats the end of another, as a prompt does after a changed system text. It may miss that."""
    are_lazy = isinstance(items, LazyList) and isinstance(other, LazyList)
    fits = 0 < len(other) - start <= len(items)
    return items.find_tail(other, start) if are_lazy and fits else None  # type: ignore[attr-defined]


def continues(whole: Sequence[Any], first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether a list begins with two others, one after the other, as a prompt does with the last prompt and reply."""
    are_lazy = isinstance(whole, LazyList) and isinstance(first, LazyList) and isinstance(second, LazyList)
    if are_lazy and whole.surely_continues(first, second):  # type: ignore[attr-defined]
        return True
    start = len(first)
    return shared_length(whole, first) == start and list(whole[start : start + len(second)]) == list(second)


class Deferring:
    """Lets the fields that `deferrable` names be worked out on first use."""

    def defer(self, **makers: Callable[[Any], Any]) -> None:
        """Each maker takes this object and returns the field of its name."""
        state = self.__dict__
        for name in makers:
            state.pop(name, None)
        state["_makers"] = state["_makers"] | makers if "_makers" in state else makers

    def is_worked_out(self, name: str) -> bool:
        """Whether the field has been used or assigned to."""
        return name in self.__dict__

    def work_out_again(self, name: str) -> None:
        if name in self.__dict__.get("_makers", ()):
            self.__dict__.pop(name, None)

    def settle(self, **values: Any) -> None:
        """Give deferred fields their values. One that has been assigned to meanwhile keeps its own."""
        state = self.__dict__
        state["_makers"] = makers = state.get("_makers", {}).copy()
        for name, value in values.items():
            makers.pop(name, None)
            state.setdefault(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has the fields alone, all of them worked out."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}  # type: ignore[attr-defined]


class _DeferredField:
    """Python asks this only while the object has no value of its own. A `__getattr__` would slow every other field."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Deferring | None, owner: type) -> Any:
        state = {} if instance is None else instance.__dict__
        if (make := state.get("_makers", {}).get(self._name)) is None:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return state.setdefault(self._name, make(instance))


def deferrable(*names: str) -> Callable[[type[T]], type[T]]:
    """Names the fields of a `Deferring` dataclass that may be deferred. It goes above `@dataclass`."""

    def decorate(cls: type[T]) -> type[T]:
        for name in names:
            setattr(cls, name, _DeferredField(name))
        return cls

    return decorate
