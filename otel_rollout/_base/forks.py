"""The one place that knows when the process has been forked."""

from __future__ import annotations

import logging  # noqa: F401  The last line of this file says why.
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")

_LONGEST_FORK_DELAY_SECONDS = 10

_forks_since_start = 0
_delaying_threads: list[int] = []
_delays_changed = threading.Condition()


class PerProcess(Generic[T]):
    """A value that each process makes for itself on first use, such as a connection, a queue or a child process.

    A forked child must neither send what its parent holds nor wait for its parent's locks. It keeps the parent's
    value referenced, because collecting it could close something that the parent still uses.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        value = self.peek()
        return self._values.setdefault(_forks_since_start, self._make()) if value is None else value

    def peek(self) -> T | None:
        """The value, if this process has made one."""
        return self._values.get(_forks_since_start)

    def pop(self) -> T | None:
        """As `peek`, and the next `get` makes a new value."""
        return self._values.pop(_forks_since_start, None)


def after_fork(callback: Callable[[], object]) -> None:
    """Call this in every forked child, for state that cannot wait for its next use to be replaced."""
    os.register_at_fork(after_in_child=callback)


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Put this around work that imports. A fork on another thread waits for it.

    A child that is forked during an import keeps the module half made and locked, so it fails or hangs on using it.
    """
    thread = threading.get_ident()
    with _delays_changed:
        _delaying_threads.append(thread)
    try:
        yield
    finally:
        with _delays_changed:
            _delaying_threads.remove(thread)
            _delays_changed.notify_all()


def _before_fork() -> None:
    # The lock stays held until the fork is over. The wait is bounded, as the other thread may be waiting for this one.
    _delays_changed.acquire()
    _delays_changed.wait_for(lambda: set(_delaying_threads) <= {threading.get_ident()}, _LONGEST_FORK_DELAY_SECONDS)


def _in_parent() -> None:
    _delays_changed.release()


def _in_child() -> None:
    global _forks_since_start, _delays_changed
    _forks_since_start += 1
    _delays_changed = threading.Condition()
    _delaying_threads[:] = [thread for thread in _delaying_threads if thread == threading.get_ident()]


# The latest hook runs first. Ours must wait before that of `logging` takes a lock which imports need.
os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
