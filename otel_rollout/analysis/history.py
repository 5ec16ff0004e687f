"""What the checks that follow a run through its steps have in common."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from otel_rollout._base.properties import on_first_use
from otel_rollout.analysis.finding import Example, Mark
from otel_rollout.index import stats, values
from otel_rollout.index.filters import RUN_FILTERS
from otel_rollout.index.schema import GROUP_KEY
from otel_rollout.index.selection import Selection

_MOST_CATEGORIES = 12
_MOST_FIELDS = 4
_SAMPLE = ("validate", "sample_index")
# About how many rollouts are looked at to learn which fields sort a run into a few kinds.
_SURVEYED_ROLLOUTS = 4000
# These tell how a rollout went, and not what it was given.
_RESULT_FIELDS = ("stop_reason", "finish_reason", "truncated", "terminated", "advantage", "rewards.")


class History:
    """One run's chosen rollouts at all its steps. `--last` narrows what is reported, and not what it is compared to."""

    def __init__(self, asked: Selection, project_name: str, experiment_name: str, first_step: Any) -> None:
        self.project_name, self.experiment_name, self.journal = project_name, experiment_name, asked.journal
        self.reports_from: float = first_step if asked.query.last else -math.inf
        self.run_count = asked.run_count
        least = -math.inf if asked.query.min_step is None else asked.query.min_step
        # A bound on the step also leaves out the rollouts whose step is missing or is no number.
        names: dict[str, Any] = {"project_name": project_name, "experiment_name": experiment_name, "min_step": least}
        self._whole = Selection(asked.journal, dataclasses.replace(asked.query, last=None, **names))

    def select(self, **filters: Any) -> Selection:
        return self._whole.narrowed(**filters)

    @on_first_use
    def categories(self) -> dict[str, bool]:
        """The fields that have a few values, such as a data source, and whether each belongs to the task.

        It does if all the visits of one sample have the same value, or for text, if all siblings do.
        """
        steps = stats.grouped_rows(self.select(), ["step"], ["count"])
        stride = -(-sum(count for _, count in steps) // _SURVEYED_ROLLOUTS) or 1
        some = self.select(step=[step for step, _ in [*steps[::stride][:200], *steps[-1:]]])
        samples, visits, groups = (
            len(stats.grouped_rows(some, by, [])) for by in (_SAMPLE, (*_SAMPLE, "step"), GROUP_KEY)
        )

        def is_constant(key: str, within: Sequence[str], count: int) -> bool:
            return len(stats.grouped_rows(some, [*within, key], [])) == count

        found: dict[str, bool] = {}
        for name, sorts in stats.field_sorts(some).items():
            if name.startswith(_RESULT_FIELDS) or len(found) == _MOST_FIELDS * 4:
                continue
            key = stats.field_key(name)
            if not 2 <= len(stats.grouped_rows(some, [key], [])) <= _MOST_CATEGORIES:
                continue
            # A number that siblings share may be their mean reward, so it must also hold from visit to visit.
            of_task = (samples < visits and is_constant(key, _SAMPLE, samples)) or (
                values.TEXT in sorts and groups < some.total and is_constant(key, GROUP_KEY, groups)
            )
            if values.TEXT in sorts or of_task:
                found[key] = of_task
        return dict(sorted(found.items(), key=lambda pair: (not pair[1], "source" not in pair[0]))[:_MOST_FIELDS])

    def named(self, text: str) -> str:
        return f"{self.experiment_name}: {text}" if self.run_count > 1 else text

    def example(self, rollout_id: str, step: Any, note: str, /, **facts: Any) -> Example:
        """`step` is the rollout's own. It is given as `rollout_step` if the facts have the step of a change."""
        place = {"id": rollout_id, "experiment_name": self.experiment_name, "step": step}
        own = {"rollout_step": step} if "step" in facts else {}
        run = f"{self.experiment_name}, " if self.run_count > 1 else ""
        return Example(place | facts | own, f"{run}step {step}: {note}")

    def mark(self, check: str, step: Any, metric: str | None, label: str) -> Mark:
        return Mark(check, self.project_name, self.experiment_name, step, metric, label)


def histories(selection: Selection) -> Iterator[History]:
    for project_name, experiment_name, first_step in stats.grouped_rows(selection, RUN_FILTERS, ["first_step"]):
        if isinstance(first_step, (int, float)):
            yield History(selection, project_name, experiment_name, first_step)
