"""`log_batch`: traces from finished tensors, for a trainer whose rollouts cannot be watched."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from otel_rollout._base import config, semconv
from otel_rollout._base.forks import PerProcess
from otel_rollout._base.guard import contain, describe, reraise_interrupt, warn_once
from otel_rollout.instrumentation.rollouts import OpenRollout
from otel_rollout.instrumentation.samples import sample_index_of
from otel_rollout.instrumentation.tokens import TensorRows, batch_shape
from otel_rollout.tracing import lifecycle
from otel_rollout.tracing.session import Session
from otel_rollout.tracing.tags import coerce_tag

_CAP = "max_rollout_traces_per_step"
_claiming = PerProcess(threading.Lock)
_REMEMBERED_STEPS = 1024

_logged: weakref.WeakKeyDictionary[Session, Counter[tuple[object, object]]] = weakref.WeakKeyDictionary()


def log_batch(
    trajectories: Iterable[Mapping[str, Any] | None] | Mapping[str, Any],
    step: int | None = None,
    validate: bool = False,
    *,
    max_rollout_traces_per_step: int | None = None,
    tokenizer: Any = None,
) -> None:
    """Record finished rollouts, one trace a row. Never raises.

    Each entry is one prompt's group: a dict of `[batch, time]` tensors (`input_ids`, `attention_mask`, `loss_mask`,
    `logprobs`, `versions`) and `[batch]` tensors (`rewards`, `advantages`, `sample_index`), or None if it was rejected.
    """
    session = lifecycle.active_session()
    if session is None:
        return
    try:
        batch = _Batch(session, step, validate, tokenizer)
        batch.log(trajectories, max_rollout_traces_per_step)
        batch.report_problems()
    except Exception as error:
        contain(error, "log a batch", lost=True)


class _Batch:
    """One call of `log_batch`."""

    def __init__(self, session: Session, step: object, validate: object, tokenizer: Any) -> None:
        self._session, self._owner = session, SimpleNamespace(tokenizer=tokenizer)
        self._step, self._validate = coerce_tag(semconv.STEP, step), coerce_tag(semconv.VALIDATE, validate)
        self._cap = session.settings.max_rollout_traces_per_step
        # Without a step there is nothing to count in but this call.
        self._logged = Counter[tuple[object, object]]() if step is None else _logged.setdefault(session, Counter())
        self._problems: list[str] = []

    def log(self, trajectories: object, cap: object) -> None:
        try:
            if (given := config.read_setting(_CAP, cap, env={})) is not None:
                self._cap = given
        except config.ConfigError as error:
            warn_once("log_batch cap", f"log_batch ignores its argument: {error}")
        if isinstance(trajectories, Mapping):
            trajectories = [trajectories]
        if not isinstance(trajectories, Iterable) or isinstance(trajectories, str) or hasattr(trajectories, "shape"):
            self._lose(1, f"it needs a list of dicts of tensors, not a {type(trajectories).__name__}")
            return
        groups = [(position, entry, uuid.uuid4().hex) for position, entry in enumerate(trajectories)]
        # Rejected entries show nothing but their number, so they get only the places that are left.
        for position, entry, group_id in sorted(groups, key=lambda group: group[1] is None):
            count = 1
            try:
                count = self._claim(1 if entry is None else batch_shape(entry)[0], group_id)
                if count and entry is None:
                    self._log_rejected(position, group_id)
                elif count:
                    self._log_group(TensorRows(entry, count), position, group_id)
            except Exception as error:
                reraise_interrupt(error)
                self._lose(count, f"entry {position}: {error if type(error) is ValueError else describe(error)}")

    def report_problems(self) -> None:
        if not self._problems:
            return
        others = f", and {len(self._problems) - 1} more like it" if len(self._problems) > 1 else ""
        warn_once(
            "log_batch",
            f"log_batch could not record everything: {self._problems[0]}{others}. Training goes on, and "
            "`otel-rollout status` counts what is dropped. docs/frameworks/log-batch.md gives the shapes.",
        )
        self._session.counters.problem = f"log_batch: {self._problems[0]}"[:500]
        self._session.save_counters()

    def _claim(self, size: int, group_id: str) -> int:
        """How many of a group's rollouts sampling and the cap let through."""
        session, key = self._session, (self._step, self._validate)
        with _claiming.get():
            count = size if self._cap is None else max(0, min(size, self._cap - self._logged[key]))
            if count and not session.sampler.admits(*key, group_id):
                count = 0
            self._logged[key] += count
            if len(self._logged) > _REMEMBERED_STEPS:
                del self._logged[next(iter(self._logged))]
        if count < size:
            session.count_sampled_out(size - count)
        return count

    def _open(self, position: int, **facts: Any) -> OpenRollout:
        step, validate = self._step, self._validate
        return OpenRollout(
            "log_batch", owner=self._owner, step=step, validate=validate, batch_position=position, **facts
        )

    def _log_rejected(self, position: int, group_id: str) -> None:
        rollout = self._open(position, group_id=group_id)
        rollout.reject("returned_none")
        rollout.close()

    def _log_group(self, rows: TensorRows, position: int, group_id: str) -> None:
        if rows.left_out:
            self._problems += (f"entry {position}: {problem}" for problem in rows.left_out)
            self._session.counters.payloads_dropped += rows.count
        for row in range(rows.count):
            tokens = rows.tokens(row)
            outputs, sample_index = tokens.as_outputs(), rows.value("sample_index", row)
            if sample_index is None:
                sample_index = sample_index_of(outputs["prompt_ids"])
            rollout = self._open(position, group_id=group_id, sample_index=sample_index, rollout_n=row)
            try:
                rollout.set(reward=rows.value("rewards", row), advantage=rows.value("advantages", row))
                rollout.add_turns(tokens)
                if not tokens.ids:
                    rollout.reject("empty")
            finally:
                rollout.close(outputs=outputs)

    def _lose(self, rollouts: int, problem: str) -> None:
        self._problems.append(problem)
        self._session.counters.rollouts_dropped += rollouts
