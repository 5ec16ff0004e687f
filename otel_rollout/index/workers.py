"""Spreads the reading of rollouts over the machine's cores, once there is enough of it to pay for more processes."""

from __future__ import annotations

import itertools
import os
import pickle
import queue
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from otel_rollout._base.collector import collect_seldom

Task = TypeVar("Task")
Result = TypeVar("Result")

# A process takes about a quarter of a second to start, so each should have several times that much to do.
_SECONDS_FOR_EACH = 1.5
MOST_PROCESSES = 16
_TIMED_TASKS = 2
# `multiprocessing` would either fork a trainer with threads and a GPU, or run its main script again.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as workers; workers.serve()"


class Workers:
    """Runs a known number of tasks: the first in this process, and the rest in others if those took long."""

    def __init__(self, task_count: int, most: int = MOST_PROCESSES) -> None:
        self._tasks_left, self._most = task_count, min(most, usable_cores())
        self._seconds: list[float] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(self._most)

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            with suppress(OSError), process:
                pass

    @property
    def count(self) -> int:
        return len(self._processes) or 1

    def map(self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
        """The results, in order. The function must be importable, and tasks and results must pickle."""
        for position, task in enumerate(tasks):
            if self._processes:
                yield from self._threads.map(lambda each: self._run_elsewhere(function, each), tasks[position:])
                return
            started = time.thread_time()
            result = function(task)
            self._seconds.append(time.thread_time() - started)
            self._tasks_left -= 1
            self._start_if_worthwhile()
            yield result

    def _start_if_worthwhile(self) -> None:
        # We go by the quickest recent task, because a first task also loads modules and the tokenizer.
        seconds_left = min(self._seconds[-_TIMED_TASKS:]) * self._tasks_left
        wanted = min(self._most, int(seconds_left / _SECONDS_FOR_EACH))
        if len(self._seconds) < _TIMED_TASKS or wanted < 2 or not sys.executable:
            return
        command, pipe = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)], subprocess.PIPE
        with suppress(OSError):
            for _ in range(wanted):
                # In a session of its own, so that Ctrl-C reaches only this process, which then ends the others.
                self._processes.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True))
                self._idle.put(self._processes[-1])

    def _run_elsewhere(self, function: Callable[[Task], Result], task: Task) -> Result:
        process = self._idle.get()
        assert process.stdin and process.stdout
        try:
            pickle.dump((function, task), process.stdin)
            process.stdin.flush()
            result: Result = pickle.load(process.stdout)
            return result
        except (OSError, EOFError, pickle.UnpicklingError):
            # The process has ended. If the task was the cause, its error is now raised where the caller sees it.
            process.kill()
            return function(task)
        finally:
            self._idle.put(process)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def serve() -> None:
    """The loop of a worker process, which ends when its input does."""
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(Exception):
        for count in itertools.count():
            request: tuple[Callable[[Any], Any], Any] = pickle.load(sys.stdin.buffer)
            if count == 0:
                # Loading the first request has imported what the tasks need.
                collect_seldom()
            pickle.dump(request[0](request[1]), results)
            results.flush()
