"""The one place that knows when the process has been forked."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  The end of this file says why.
import logging  # noqa: F401
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 10

_forks_since_start = 0
_delaying_threads: list[int] = []
_forking = threading.RLock()


class PerProcess(Generic[T]):
    """A value that each process makes for itself on first use, such as a connection, a queue or a child process.

    A forked child must neither send what its parent holds nor wait for its parent's locks. It keeps the parent's
    value referenced, because collecting it could close something that the parent still uses.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def get(self) -> T:
        if (value := self.peek()) is not None:
            return value
        with delaying_forks():
            return self._values.setdefault(_forks_since_start, self._make())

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
    """Put this around work that imports, starts a program or uses `tempfile`. A fork on another thread waits for it.

    A child that is forked during an import keeps the module half made and locked, so it fails or hangs on using it.
    One that is forked while `subprocess` starts a program keeps a pipe open, and that call waits until the child ends.
    And `tempfile` sets itself up under a lock that a child never gets back.
    """
    thread = threading.get_ident()
    # Each wait here is bounded, because the thread that it waits for may need a lock that this one holds.
    has_lock = (lock := _forking).acquire(timeout=_LONGEST_WAIT_SECONDS)
    try:
        _delaying_threads.append(thread)
    finally:
        if has_lock:
            lock.release()
    try:
        yield
    finally:
        _delaying_threads.remove(thread)


def _before_fork() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    _forking.acquire()
    while set(_delaying_threads) - {threading.get_ident()} and time.monotonic() < deadline:
        _forking.release()
        time.sleep(0.01)
        _forking.acquire()


def _in_parent() -> None:
    with suppress(RuntimeError):  # A signal has cut the wait short.
        _forking.release()


def _in_child() -> None:
    global _forks_since_start, _forking
    _forks_since_start += 1
    _forking = threading.RLock()
    _delaying_threads[:] = [thread for thread in _delaying_threads if thread == threading.get_ident()]


# The latest hook runs first. Those of `logging` and of thread pools take locks that our imports need, so they must come
# after our wait. And a hook that is added during the wait would release a lock that it has not taken.
os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
