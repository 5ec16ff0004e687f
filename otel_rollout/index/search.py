"""Searches the stored blocks of text, and adds those that are missing."""

from __future__ import annotations

import functools
import json
import sqlite3
import unicodedata
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from otel_rollout.index.locations import FrameIndex
from otel_rollout.index.progress import Progress
from otel_rollout.index.store import IndexStore
from otel_rollout.index.text_blocks import BLOCK_ROLLOUTS, Block, Start, fold, search_block
from otel_rollout.index.workers import Workers, usable_cores

_BLOCKS_A_TRANSACTION = 8
_BLOCKS_AT_ONCE, _THREADS = 32, 4


def snippet(text: str, wanted: str, before: int = 70, after: int = 160) -> tuple[str, str, str]:
    """What comes before the first match, the match, and what follows it."""
    text, wanted = unicodedata.normalize("NFC", text), fold(wanted).decode()
    if len(folded := fold(text).decode()) != len(text):
        text = folded
    start = max(0, folded.find(wanted))
    end = start + len(wanted) * (wanted in folded)
    opening, rest = text[max(0, start - before) : start], text[end : end + after]
    return "…" * (start > before) + opening, text[start:end], rest + "…" * (len(text) > end + after)


def find(store: IndexStore, frames: FrameIndex, where: str, parameters: Mapping[str, Any], text: str) -> list[int]:
    """The numbers of the rollouts that hold the text. It covers those that meet `where`, and may give others too."""
    db, wanted = store.db, fold(text)
    among = f"FROM rollouts LEFT JOIN text_members USING (number) WHERE {where}"
    with db:
        # We read one snapshot of the index, since another command may drop a block meanwhile.
        db.execute("BEGIN")
        blocks = [row[0] for row in db.execute(f"SELECT DISTINCT block {among}", parameters)]
        found = _search_stored(db, list(filter(None, blocks)), wanted)
        if None not in blocks:
            return found
        missing = dict(db.execute(f"SELECT id, number {among} AND block IS NULL ORDER BY number", parameters))
    return found + _index_and_find(store, frames, missing, wanted)


def forget(db: sqlite3.Connection, number: int) -> None:
    """Call while writing. Deletes the rollout's whole block, whose other rollouts the next search reads again."""
    if member := db.execute("SELECT block FROM text_members WHERE number = ?", (number,)).fetchone():
        for table in ("text_members", "text_blocks"):
            db.execute(f"DELETE FROM {table} WHERE block = ?", (member[0],))


def _search_stored(db: sqlite3.Connection, blocks: list[int], wanted: bytes) -> list[int]:
    found: list[int] = []
    # Confirming a phrase is mostly decompressing, which lets other threads run.
    with ThreadPoolExecutor(min(usable_cores(), _THREADS)) as pool:
        start: Start = (lambda *call: pool.submit(*call).result) if len(blocks) > _BLOCKS_AT_ONCE else functools.partial
        for at in range(0, len(blocks), _BLOCKS_AT_ONCE):
            columns = [functools.partial(_stored_column, db, block) for block in blocks[at : at + _BLOCKS_AT_ONCE]]
            for column, answer in [(column, search_block(column, wanted, start)) for column in columns]:
                if positions := answer():
                    found += map(json.loads(column("members")).__getitem__, positions)
    return found


def _stored_column(db: sqlite3.Connection, block: int, name: str) -> bytes:
    value: bytes = db.execute(f"SELECT {name} FROM text_blocks WHERE block = ?", (block,)).fetchone()[0]
    return value


def _index_and_find(store: IndexStore, frames: FrameIndex, numbers: dict[str, int], wanted: bytes) -> list[int]:
    """Decoding tokens is most of the cost of reading, so text enters the index only once a search needs it."""
    from otel_rollout.index import reading  # Imported late, as its docstring explains.

    ids, found, done = list(numbers), [], 0
    with Progress("Searching", len(ids), "rollouts") as progress, Workers(len(ids) // BLOCK_ROLLOUTS) as workers:
        while batch := ids[done : done + BLOCK_ROLLOUTS * _BLOCKS_A_TRANSACTION * workers.count]:
            with store.writing():
                tasks = [(places, _text_spans(store.db, places)) for places in frames.tasks(batch, BLOCK_ROLLOUTS)]
                for members, block in workers.map(reading.text_block, tasks):
                    found += [numbers[members[position]] for position in search_block(block.__getitem__, wanted)()]
                    _store_block(store.db, [numbers[member] for member in members], block)
            done += len(batch)
            progress.update(done)
    return found


def _text_spans(db: sqlite3.Connection, ids: Iterable[str]) -> dict[str, str]:
    among = "id IN (SELECT value FROM json_each(?))"
    statement = f"SELECT id, text_spans FROM rollouts JOIN summaries USING (number) WHERE {among}"
    return dict(db.execute(statement, (json.dumps(list(ids)),)))


def _store_block(db: sqlite3.Connection, members: list[int], block: Block) -> None:
    listed = json.dumps(members)
    is_known = "SELECT 1 FROM text_members WHERE number IN (SELECT value FROM json_each(?))"
    # A search that ran beside this one may have stored the same rollouts.
    if members and not db.execute(is_known, (listed,)).fetchone():
        insert = f"INSERT INTO text_blocks (members, {', '.join(block)}) VALUES (?{', ?' * len(block)})"
        number = db.execute(insert, (listed, *block.values())).lastrowid
        db.executemany("INSERT INTO text_members VALUES (?, ?)", [(member, number) for member in members])
