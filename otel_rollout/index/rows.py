"""The index's table of rollouts: one row of facts for each, brought up to date as their frames change."""

from __future__ import annotations

import sqlite3
from typing import Any

from otel_rollout.index import search, values
from otel_rollout.index.locations import FrameIndex
from otel_rollout.index.progress import Progress
from otel_rollout.index.schema import GROUP_KEY, Entry
from otel_rollout.index.store import IndexStore
from otel_rollout.index.workers import Workers

_ATTEMPT_KEY = (*GROUP_KEY, "rollout_n")
_SAME_ATTEMPT = " AND ".join(f"{name} IS :{name}" for name in _ATTEMPT_KEY)
_ROLLOUTS_A_TASK = 64
_TASKS_A_TRANSACTION = 16


def catch_up(store: IndexStore, frames: FrameIndex) -> None:
    """In several transactions, so that an interrupted command keeps its work and concurrent commands share it."""
    total, last = store.db.execute("SELECT count(*), max(position) FROM changed").fetchone()
    if not total:
        return
    from otel_rollout.index import reading  # Imported late, as its docstring explains.

    left, take = total, "SELECT position, id FROM changed WHERE position <= ? ORDER BY position LIMIT ?"
    with Progress("Indexing", total, "rollouts") as progress, Workers(total // _ROLLOUTS_A_TASK) as workers:
        while left:
            with store.writing():
                batch = store.db.execute(take, (last, _ROLLOUTS_A_TASK * _TASKS_A_TRANSACTION * workers.count))
                if not (ids := dict(batch.fetchall())):
                    return
                tasks = frames.tasks(list(ids.values()), _ROLLOUTS_A_TASK)
                for entries, damage in workers.map(reading.entries, tasks):
                    replace(store.db, entries)
                    for path, reason in damage:
                        frames.note_unreadable_record(path, reason)
                store.db.execute("DELETE FROM changed WHERE position <= ?", (max(ids),))
            left = min(left - len(ids), last - max(ids))
            progress.update(total - left)


def replace(db: sqlite3.Connection, entries: dict[str, Entry | None]) -> None:
    attempts, names, earlier_runs = set(), set(), set()
    find = f"SELECT number, {', '.join(_ATTEMPT_KEY)} FROM rollouts WHERE id = ?"
    for rollout_id, entry in entries.items():
        # A rollout keeps its number, by which another command's search may know it.
        number = None
        if old := db.execute(find, (rollout_id,)).fetchone():
            number = old[0]
            attempts.add(old[1:])
            earlier_runs.add(old[1:3])
            search.forget(db, number)
            for table in ("rollouts", "summaries", "named_values"):
                db.execute(f"DELETE FROM {table} WHERE number = ?", (number,))
        if entry:
            row = entry.row
            insert = f"INSERT INTO rollouts (number, {', '.join(row)}) VALUES (?{', ?' * len(row)})"
            number = db.execute(insert, (number, *row.values())).lastrowid
            db.execute("INSERT INTO summaries VALUES (?, ?, ?)", (number, entry.summary, entry.text_spans))
            named = [(number, *each) for each in entry.named_values]
            db.executemany("INSERT OR REPLACE INTO named_values VALUES (?, ?, ?, ?)", named)
            run = row["project_name"], row["experiment_name"]
            names |= {(*run, kind, name, values.sort_of(value)) for kind, name, value in entry.named_values}
            attempts.add(tuple(row[name] for name in _ATTEMPT_KEY))
    known = "SELECT 1 FROM run_names WHERE (project_name, experiment_name, kind, name, sort) IS (?, ?, ?, ?, ?)"
    new = [name for name in names if not db.execute(known, name).fetchone()]
    db.executemany("INSERT INTO run_names VALUES (?, ?, ?, ?, ?)", new)
    in_run = "project_name IS ? AND experiment_name IS ?"
    for run in earlier_runs:
        if not db.execute(f"SELECT 1 FROM rollouts WHERE {in_run}", run).fetchone():
            db.execute(f"DELETE FROM run_names WHERE {in_run}", run)
    for attempt in attempts:
        if None not in attempt[-2:]:
            _mark_retried(db, attempt)


def _mark_retried(db: sqlite3.Connection, attempt: tuple[Any, ...]) -> None:
    """Where a `rollout_n` repeats in a group, statistics count only the latest."""
    latest = f"SELECT number FROM rollouts INDEXED BY by_group WHERE {_SAME_ATTEMPT} ORDER BY start_ns DESC, id LIMIT 1"
    db.execute(
        f"UPDATE rollouts SET superseded = 1 - superseded WHERE {_SAME_ATTEMPT} AND superseded = (number = ({latest}))",
        dict(zip(_ATTEMPT_KEY, attempt, strict=True)),
    )
