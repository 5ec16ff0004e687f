"""Selects rollouts from a journal, through its index."""

from __future__ import annotations

import functools
import itertools
import json
import operator
import os
import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import zstandard

from otel_rollout._base.guard import warn_once
from otel_rollout.index import rows as row_table
from otel_rollout.index import search
from otel_rollout.index.filters import Order as Order
from otel_rollout.index.filters import Query as Query
from otel_rollout.index.locations import FrameIndex
from otel_rollout.index.schema import DURATION, column_list
from otel_rollout.index.store import IndexStore
from otel_rollout.index.workers import MOST_PROCESSES, Workers

if TYPE_CHECKING:
    from otel_rollout.trajectory.model import Trajectory

T = TypeVar("T")
EVERYTHING, OLDEST_FIRST = Query(), Order()
_SUMMARY = "(SELECT summary FROM summaries WHERE summaries.number = rollouts.number)"
_ROLLOUTS_A_TASK = 32


def parse_summary(summary: str) -> Any:
    try:
        return msgspec.json.decode(summary)
    except msgspec.DecodeError:
        # Several times slower, but it takes integers of any size.
        return json.loads(summary)


class NotFoundError(LookupError):
    """No rollout, or more than one, has that id."""


class Journal:
    """The rollouts in one or more directories, as they were when this object first looked, or later."""

    def __init__(self, directories: Path | Sequence[Path]) -> None:
        given = [directories] if isinstance(directories, Path) else directories
        by_real_path = {os.path.realpath(directory): directory for directory in given}
        self.directories = [by_real_path[path] for path in sorted(by_real_path)]
        self.name = ", ".join(map(str, by_real_path.values()))
        for missing in (directory for directory in given if len(by_real_path) > 1 and not directory.exists()):
            warn_once(str(missing), f"{missing} does not exist, so only the other directories are read.")
        self._store = IndexStore(self.directories)
        self._frames = FrameIndex(self.directories, self._store)
        self._scanned = self._has_rows = False
        self._text_matches: dict[str, str] = {}

    def get(self, rollout_id: str) -> Trajectory:
        """The id may be abbreviated."""
        if (rollout := self._read(self.full_id(rollout_id))) is None:
            raise NotFoundError(f"The records of rollout {rollout_id!r} in {self.name} cannot be read.")
        return rollout

    def full_id(self, rollout_id: str) -> str:
        prefix = rollout_id.strip().lower().removeprefix("tr-")
        is_id = re.fullmatch("[0-9a-f]+", prefix)
        matches = self._indexed(lambda: self._frames.ids_starting(prefix, 6), rows=False) if is_id else []
        if len(matches) > 1:
            some = ", ".join(match[: len(prefix) + 6] for match in matches[:5]) + (", …" if len(matches) > 5 else "")
            raise NotFoundError(f"Several rollouts have an id that starts with {prefix!r}: {some}. Give more of it.")
        if not matches:
            raise NotFoundError(f"No rollout in {self.name} has the id {rollout_id!r}. See `otel-rollout ls`.")
        return matches[0]

    def rollouts(self, query: Query = EVERYTHING, order: Order = OLDEST_FIRST) -> Iterator[Trajectory]:
        return self.read_each(self.ids(query, order))

    def ids(self, query: Query = EVERYTHING, order: Order = OLDEST_FIRST) -> list[str]:
        return [row[0] for row in self._select("id", query, order)]

    def rows(self, columns: Sequence[str], query: Query = EVERYTHING, order: Order = OLDEST_FIRST) -> list[sqlite3.Row]:
        return self._select(column_list(*columns), query, order)

    def read_each(self, ids: Sequence[str]) -> Iterator[Trajectory]:
        return (rollout for rollout_id in ids if (rollout := self._read(rollout_id)))

    def summaries(self, query: Query = EVERYTHING, order: Order = OLDEST_FIRST) -> list[dict[str, Any]]:
        return [parse_summary(line) for line in self.summary_lines(query, order)]

    def summary_lines(self, query: Query, order: Order) -> list[str]:
        """Each summary as JSON. They are stored that way, so a long listing costs no encoding."""
        rows = self._select(f"{_SUMMARY}, CASE WHEN end_ns IS NULL THEN {DURATION} END", query, order)
        return [line if age is None else json.dumps(parse_summary(line) | {"duration_s": age}) for line, age in rows]

    def _select(self, columns: str, query: Query, order: Order) -> list[sqlite3.Row]:
        where, parameters = self.where(query)
        limit = -1 if order.limit is None else min(order.limit, 2**62)
        return self.sql(
            f"SELECT {columns} FROM rollouts WHERE {where} ORDER BY {order.sql()} LIMIT {limit}", parameters
        )

    def where(self, query: Query) -> tuple[str, dict[str, Any]]:
        """An SQL condition for the whole query, and its parameters for `sql`."""
        where, parameters = query.where()
        for position, text in enumerate(filter(None, query.wanted("text"))):
            where += f" AND number IN (SELECT value FROM json_each(:text{position}))"
            parameters[f"text{position}"] = self.text_matches(query, text)
        return where, parameters

    def text_matches(self, query: Query, text: str) -> Callable[[], str]:
        """A parameter for `sql`: the numbers of the query's rollouts that hold the text, as a JSON list.

        It is a function because the numbers change if the index has to be rebuilt.
        """
        where, parameters = query.where()

        def numbers() -> str:
            if (key := repr((where, parameters, text))) not in self._text_matches:
                self._text_matches[key] = json.dumps(search.find(self._store, self._frames, where, parameters, text))
            return self._text_matches[key]

        return numbers

    def sql(self, statement: str, parameters: Mapping[str, Any] | None = None) -> list[sqlite3.Row]:
        return self.fold(statement, parameters or {}, list)

    def fold(self, statement: str, parameters: Mapping[str, Any], consume: Callable[[Iterator[sqlite3.Row]], T]) -> T:
        """For more rows than should be held at once. `consume` starts again if the index has to be rebuilt."""

        def run() -> T:
            bound = {name: value() if callable(value) else value for name, value in parameters.items()}
            return consume(self._store.db.execute(statement, bound | {"now": time.time_ns()}))

        return self._indexed(run)

    def texts(self, ids: Sequence[str]) -> dict[str, str]:
        """The text that a search looks at, by id."""
        from otel_rollout.index import reading  # Imported late, as its docstring explains.

        return self.map_rollouts(reading.valid_text, ids, processes=1)

    def map_rollouts(
        self, function: Callable[[Trajectory], T], ids: Sequence[str], processes: int = MOST_PROCESSES
    ) -> dict[str, T]:
        """Calls an importable function on each rollout that can be read, in other processes if that takes long.

        What it returns must hold none of the rollout's spans.
        """
        from otel_rollout.index import reading  # Imported late, as its docstring explains.

        tasks = self._indexed(lambda: self._frames.tasks(ids, _ROLLOUTS_A_TASK), rows=False)
        with Workers(len(tasks), processes) as workers:
            return dict(itertools.chain.from_iterable(workers.map(functools.partial(reading.apply, function), tasks)))

    def damaged_files(self) -> dict[str, str]:
        return self._indexed(self._frames.problems)

    def by_directory(self, ids: Sequence[str]) -> dict[Path, list[str]]:
        """These rollouts, each under the directory that holds its root span."""
        if len(self.directories) == 1:
            return {self.directories[0]: list(ids)}
        found = defaultdict(list)
        for rollout_id, run in self.map_rollouts(operator.attrgetter("run_directory"), ids).items():
            found[next(root for root in self.directories if run.is_relative_to(root))].append(rollout_id)
        return found

    def last_written(self, rollout_id: str) -> float | None:
        """When a file in which the rollout is still open was last written, or touched by its writer's heartbeat."""
        places = self._indexed(lambda: self._frames.places([rollout_id]), rows=False)[rollout_id]
        with suppress(OSError):
            return min((place.file.path.stat().st_mtime for place in places if place.growing), default=None)
        return None

    def names_a_backend(self) -> bool:
        return bool(self.sql("SELECT 1 FROM files WHERE ships LIMIT 1"))

    def version(self) -> str:
        return self._indexed(self._frames.version, rows=False)

    def _read(self, rollout_id: str) -> Trajectory | None:
        from otel_rollout.journal.reader import read_rollout  # Imported late, as `reading` explains.

        places = self._indexed(lambda: self._frames.places([rollout_id]), rows=False)
        restored = read_rollout(rollout_id, places[rollout_id])
        return restored.rollout if restored else None

    def _indexed(self, operation: Callable[[], T], *, rows: bool = True) -> T:
        """Run an operation on an index that is up to date. Reading one rollout does not wait for the others' `rows`."""
        while True:
            try:
                if not self._scanned:
                    self._frames.refresh()
                    self._frames.warn_of_problems()
                    self._scanned = True
                if rows and not self._has_rows:
                    row_table.catch_up(self._store, self._frames)
                    self._frames.warn_of_problems()
                    self._has_rows = True
                return operation()
            except (sqlite3.DatabaseError, json.JSONDecodeError, zstandard.ZstdError) as error:
                self._store.recover(error)
                self._scanned = self._has_rows = False
                self._text_matches.clear()
