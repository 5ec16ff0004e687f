"""Cuts one journal file into batches for one backend, and notes in its cursor what became of each."""

from __future__ import annotations

import enum
import time
from collections.abc import Iterable

from otel_rollout._base.backoff import Backoff
from otel_rollout._base.guard import describe, logger
from otel_rollout._base.properties import on_first_use
from otel_rollout._base.redaction import scrub_message
from otel_rollout.backends.base import Receipt
from otel_rollout.backends.sending import BATCH_ROLLOUTS
from otel_rollout.delivery import ledger
from otel_rollout.delivery.cursor import Cursor, Part
from otel_rollout.journal.assembly import read_annotation
from otel_rollout.journal.files import JournalFile
from otel_rollout.journal.records import UnreadableRecordError
from otel_rollout.shipper.batches import BATCH_ANNOTATIONS, Batch, Item, memory_bytes, restore_rollout
from otel_rollout.shipper.destination import Destination
from otel_rollout.shipper.filtering import FileFilter, FilterState, Verdict
from otel_rollout.shipper.stored_cursor import StoredCursor, warn_unsaved

_WRITER_CHECK_SECONDS = 5.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.5, 30.0
# However many annotations wait, offering them again takes at most a fifth of the time.
_REST_FACTOR = 4
# Annotations go while nothing else is under way, so a steady stream of rollouts must pause for them.
_ANNOTATION_DELAY_SECONDS = 2.0


class Progress(enum.Enum):
    """Where a file stands after one look."""

    MOVED = enum.auto()
    SENDING = enum.auto()  # Nothing more can start until a batch that is under way is answered.
    LOCKED = enum.auto()
    WAITING = enum.auto()  # All is delivered but annotations or parts whose rollouts have not arrived.
    FOLLOWING = enum.auto()  # All is delivered but parts whose roots are still being recorded.
    CAUGHT_UP = enum.auto()
    DONE = enum.auto()  # Caught up, and the file will not grow.


class FileDelivery:
    """Moves one file's cursor for one backend. An entry leaves the cursor only once its fate is known."""

    def __init__(self, file: JournalFile, destination: Destination, state: FilterState, retry_refused: bool) -> None:
        self.file, self.destination, self._state, self._retry_refused = file, destination, state, retry_refused
        self._stored = StoredCursor(file.path, state.backend)
        self._under_way: list[Batch] = []
        self._check_writer_at = self._pause_reading_at = 0.0
        self._to_retry: list[int] = []
        self._retry_at = self._retry_began_at = self._rest_until = 0.0
        self._backoff = Backoff(_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)

    @property
    def _cursor(self) -> Cursor:
        return self._stored.value

    @on_first_use
    def _filter(self) -> FileFilter:
        return FileFilter(self.file, self.destination.exporter(), self._state)

    def next_batch(self) -> Batch | Progress:
        """Each batch must come back through `settle` or `give_back`."""
        growing = not self._cursor.open or self.file.is_growing()
        retries = self._retry_refused and self._cursor.has_refusals
        if retries or self._cursor.parts or self._is_retry_due() or self.has_backlog(growing=growing):
            if not self._stored.acquire():
                return Progress.LOCKED
            try:
                if found := self._find_work():
                    return found
            finally:
                cursor = self._cursor
                if not (cursor.waiting or cursor.has_work(cursor.offset, growing=True)):
                    cursor.error = None
                self._save()
        self._retry_refused = False
        return self._rest()

    def settle(self, batch: Batch, receipt: Receipt) -> bool:
        """Note what the backend said. True if that was progress."""
        cursor = self._cursor
        cursor.error = None
        cursor.rejected_spans += receipt.rejected_spans
        cursor.values_cut += receipt.values_cut
        cursor.annotations_unsupported += receipt.annotations_unsupported
        if receipt.loss or not cursor.has_refusals:
            self._note_refusal(receipt.loss or receipt.warning)
        for item in batch.items:
            cursor.forget(item.frames)
        cursor.refused += (item.frames for item in batch.items if item.rollout.id in receipt.refused)
        sent = [item for item in batch.items if item.rollout.id not in receipt.refused]
        roots = [item.rollout.id for item in sent if item.rollout.root]
        cursor.delivered += len(roots)
        self._note(ledger.SENT, roots)
        self._note(ledger.BYTES, filter(None, [sum(item.budget_bytes for item in sent)]))
        waiting = [offset for offset, late in batch.annotations.items() if late.span_id in receipt.waiting]
        cursor.refused_annotations += (at for at, late in batch.annotations.items() if late.span_id in receipt.refused)
        cursor.settle_annotations(batch.annotations.keys() - waiting, waiting)
        self.give_back(batch)
        return not batch.is_retry or len(waiting) < len(batch.annotations)

    def give_back(self, batch: Batch) -> None:
        """Whatever of the batch is still in the cursor will be offered again."""
        self._under_way.remove(batch)
        self._state.reserved_bytes -= sum(item.budget_bytes for item in batch.items)
        self._save()

    def has_backlog(self, *, growing: bool = True) -> bool:
        return self._cursor.has_work(self.file.path.stat().st_size, growing=growing)

    def note_failure(self, message: str) -> None:
        if self._cursor.error != message:
            try:
                if self._stored.acquire():
                    self._cursor.error = message
                    self._save()
            except OSError as error:
                warn_unsaved(self.file.path.parent, error)

    def retry_waiting_soon(self) -> None:
        self._backoff.reset()
        self._retry_at = min(self._retry_at, time.monotonic() + _FIRST_RETRY_SECONDS)

    def _save(self) -> None:
        if self._under_way:
            self._stored.save()
        else:
            self._stored.release()

    def _rest(self) -> Progress:
        cursor, now = self._cursor, time.monotonic()
        if self._under_way:
            return Progress.SENDING
        if cursor.waiting or (
            cursor.parts and not (all(p.root_run for p in cursor.parts) and self._filter.has_live_roots())
        ):
            return Progress.WAITING
        if cursor.parts:
            return Progress.FOLLOWING
        if now >= self._check_writer_at:
            self._check_writer_at = now + _WRITER_CHECK_SECONDS
            if not self.file.may_still_grow():
                return Progress.MOVED if self.has_backlog(growing=False) else Progress.DONE
        return Progress.CAUGHT_UP

    def _find_work(self) -> Batch | Progress | None:
        cursor = self._cursor
        self._state.expire()
        if self._retry_refused:
            cursor.ready += cursor.refused
            cursor.annotations += cursor.refused_annotations
            cursor.refused, cursor.refused_annotations, self._retry_refused = [], [], False
        taken = {item.frames[-1] for batch in self._under_way for item in batch.items}
        before = (cursor.offset, len(cursor.parts))
        for part in list(cursor.parts):
            if self._filter.judge_part(part) is not Verdict.WAIT:
                cursor.parts.remove(part)
                cursor.unsent.append(part.frames)
        if not cursor.annotations:
            self._pause_reading_at = time.monotonic() + _ANNOTATION_DELAY_SECONDS
        if time.monotonic() < self._pause_reading_at:
            cursor.read_on(self.file, len(taken) + BATCH_ROLLOUTS, BATCH_ANNOTATIONS)
        # What was refused goes again one at a time, in case a neighbour was the cause.
        alone = [frames for frames in cursor.ready[: len(taken) + 1] if frames[-1] not in taken][:1]
        if segments := alone or [frames for frames in cursor.unsent if frames[-1] not in taken]:
            return self._start(self._rollout_batch(segments)) or (None if self._under_way else Progress.MOVED)
        # Annotations go once all that was written before them has.
        if self._under_way:
            return None
        if cursor.annotations:
            return self._start(self._annotation_batch(cursor.annotations[:BATCH_ANNOTATIONS])) or Progress.MOVED
        if before != (cursor.offset, len(cursor.parts)):
            return Progress.MOVED
        return self._retry_waiting() if self._is_retry_due() else None

    def _start(self, batch: Batch) -> Batch | None:
        if not (batch.items or batch.annotations):
            return None
        self._under_way.append(batch)
        return batch

    def _rollout_batch(self, segments: list[list[int]]) -> Batch:
        batch, held = Batch(), list[str]()
        rules = self._filter
        try:
            for frames in segments:
                try:
                    self._add_segment(batch, frames, rules, held)
                except OSError:
                    raise
                except Exception as error:
                    if isinstance(error, MemoryError) and (batch.items or self._under_way):
                        break  # It may fit once the others have gone.
                    self._set_aside(frames, error)
                if batch.is_full:
                    break
        except OSError:
            self._state.reserved_bytes -= sum(item.budget_bytes for item in batch.items)
            raise
        finally:
            self._cursor.filtered += len(held)
            self._note(ledger.HELD, held)
        return batch

    def _add_segment(self, batch: Batch, offsets: list[int], rules: FileFilter, held: list[str]) -> None:
        cursor, frames = self._cursor, self.file.frames_at(offsets)
        estimate, rollout = memory_bytes(frames), restore_rollout(self.file, frames)
        part = Part(rollout.id, offsets, rollout.start_ns, rollout.project_name)
        verdict = None if rollout.root else rules.judge_part(part)
        if verdict is Verdict.WAIT:
            cursor.parts.append(part)
        elif self._state.ledger(self.file.path.parent).has(ledger.SELECTED, rollout.id):
            cursor.delivered += rollout.root is not None
        elif verdict is Verdict.SEND or (verdict is None and rules.wants(rollout)):
            rollout.project_name = part.project_name
            if (cost := 0 if verdict else rules.reserve(rollout)) is not None:
                cursor.damaged += len(offsets) - len(frames)
                batch.items.append(Item(offsets, rollout, cost))
                batch.memory_bytes += estimate
                return
            held += [rollout.id] if rollout.root else []
        elif rollout.root:
            held.append(rollout.id)
        cursor.forget(offsets)

    def _set_aside(self, frames: list[int], error: Exception) -> None:
        """Only a damaged record is given up. Anything else, such as a lack of memory, may pass by the next `sync`."""
        self._cursor.forget(frames)
        if isinstance(error, UnreadableRecordError):
            logger.warning("otel_rollout: skipped byte %d of %s: %s", frames[-1], self.file.path, error)
            self._cursor.damaged += 1
        else:
            self._cursor.refused.append(frames)
            self._note_refusal(f"the shipper could not restore a rollout ({describe(error)})")

    def _annotation_batch(self, offsets: list[int]) -> Batch:
        batch, waiting, readable = Batch(), [], 0
        rules = self._filter
        for offset in offsets:
            for frame in self.file.frames_at([offset]):
                try:
                    annotation = read_annotation(self.file, frame)
                except UnreadableRecordError:
                    continue
                readable += 1
                verdict = rules.judge_annotation(annotation)
                if verdict is Verdict.SEND:
                    batch.annotations[offset] = annotation
                    batch.memory_bytes += memory_bytes([frame])
                elif verdict is Verdict.WAIT:
                    waiting.append(offset)
            if batch.is_full:
                offsets = offsets[: offsets.index(offset) + 1]
                break
        self._cursor.damaged += len(offsets) - readable
        self._cursor.settle_annotations(set(offsets).difference(batch.annotations, waiting), waiting)
        return batch

    def _is_retry_due(self) -> bool:
        return bool(
            self._to_retry or (self._cursor.waiting and time.monotonic() >= max(self._retry_at, self._rest_until))
        )

    def _retry_waiting(self) -> Batch | None:
        """Offer the next of the waiting annotations. The pause begins when all of them have had their turn."""
        if not self._to_retry:
            self._to_retry, self._retry_began_at = list(self._cursor.waiting), time.monotonic()
        while self._to_retry:
            waiting = set(self._cursor.waiting)
            batch = self._annotation_batch([at for at in self._to_retry[:BATCH_ANNOTATIONS] if at in waiting])
            tried = self._to_retry.index(next(reversed(batch.annotations))) + 1 if batch.is_full else BATCH_ANNOTATIONS
            del self._to_retry[:tried]
            # The first pass counts as progress, so that `sync` offers every annotation before it gives up.
            batch.is_retry, now = self._retry_at > 0, time.monotonic()
            if not self._to_retry:
                self._retry_at = now + self._backoff.next_pause()
                self._rest_until = now + _REST_FACTOR * (now - self._retry_began_at)
            if batch.annotations:
                return self._start(batch)
        return None

    def _note(self, name: str, entries: Iterable[object]) -> None:
        try:
            self._state.ledger(self.file.path.parent).note(name, entries)
        except OSError as error:
            warn_unsaved(self.file.path.parent, error)

    def _note_refusal(self, reason: str | None) -> None:
        self._cursor.refusal = reason and scrub_message(reason, self.destination.exporter().env)[:1000]
