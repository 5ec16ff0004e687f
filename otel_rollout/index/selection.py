"""The queries on the rollouts that a set of filters chooses."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from sqlite3 import Row
from typing import Any, TypeVar

from otel_rollout._base.properties import on_first_use
from otel_rollout.index.filters import FLAGS, STEP_FILTERS, Query
from otel_rollout.index.query import Journal
from otel_rollout.index.schema import GROUP_KEY, STEP_KEY, column_list
from otel_rollout.index.values import TOOL_CALLS, TOOL_FAILURES

T = TypeVar("T")
PLACE = ("id", "experiment_name", "step")


class Selection:
    """The rollouts that match a query, which SQL refers to as `chosen`.

    What is true of a group or a step depends on all of it, so `peers` has the whole steps, with a column `is_chosen`.
    """

    def __init__(self, journal: Journal, query: Query) -> None:
        self.journal, self.query = journal, query
        where, parameters = journal.where(query)
        steps, step_parameters = query.only(*STEP_FILTERS).where()
        self._parameters = parameters | step_parameters
        self._tables = (
            f"WITH chosen AS (SELECT * FROM rollouts WHERE {where}), "
            f"peers AS (SELECT *, {where} AS is_chosen FROM rollouts WHERE {steps})"
        )

    @on_first_use
    def total(self) -> int:
        return int(self.sql("SELECT count(*) FROM chosen")[0][0])

    def narrowed(self, **filters: Any) -> Selection:
        """Flags and field tests are added to the query's. Any other filter replaces its own, and must lie within it."""
        if any(getattr(self.query, name) not in (None, filters[name]) for name in FLAGS if name in filters):
            filters["step"] = ()
        filters["fields"] = [*self.query.field_tests(), *filters.get("fields", ())] or None
        return Selection(self.journal, dataclasses.replace(self.query, **filters))

    def sql(self, statement: str, **parameters: Any) -> list[Row]:
        return self.journal.sql(f"{self._tables} {statement}", self._parameters | parameters)

    @on_first_use
    def run_count(self) -> int:
        return len(self.sql("SELECT DISTINCT project_name, experiment_name FROM chosen"))

    def rows(self, columns: Sequence[str], order: Sequence[str]) -> list[Row]:
        return self.sql(f"SELECT {column_list(*columns)} FROM chosen ORDER BY {', '.join(order)}")

    def rows_with(self, column: str, *others: str) -> list[Row]:
        """The rollouts that have a value in `column`: their place, that value and the other columns."""
        return self.sql(f"SELECT {column_list(*PLACE, column, *others)} FROM chosen WHERE {column} IS NOT NULL")

    def map_steps(self, columns: Sequence[str], function: Callable[[list[Row]], T]) -> list[T]:
        """Calls the function on all the rollouts of each step, holding one step at a time. Rows have `is_chosen`."""

        def consume(rows: Iterator[Row]) -> list[T]:
            return [function(list(step)) for _, step in itertools.groupby(rows, lambda row: row[: len(STEP_KEY)])]

        key = ", ".join(STEP_KEY)
        statement = f"SELECT {key}, {column_list(*columns)}, is_chosen FROM peers WHERE step IS NOT NULL ORDER BY {key}"
        return self.journal.fold(f"{self._tables} {statement}", self._parameters, consume)

    def scored_groups(self) -> list[Row]:
        """The finished training groups with two rewards or more, and their `lowest` and `highest`."""
        return self.sql(
            "SELECT min(CASE WHEN is_chosen THEN id END) AS id, project_name, experiment_name, step, sample_index, "
            "group_id, count(reward) AS scored, min(reward) AS lowest, max(reward) AS highest FROM peers "
            f"WHERE group_id IS NOT NULL AND NOT superseded AND validate IS NOT 1 GROUP BY {', '.join(GROUP_KEY)} "
            "HAVING scored > 1 AND max(is_chosen) AND NOT max(outcome = 'running')"
        )

    def failing_tools(self) -> list[Row]:
        """Each tool that failed: its name, its failed calls and all its calls. The worst comes first."""
        return self.sql(
            f"SELECT name, sum(value * (kind = {TOOL_FAILURES})) AS failed, sum(value * (kind = {TOOL_CALLS})) "
            f"FROM chosen JOIN named_values USING (number) WHERE kind IN ({TOOL_CALLS}, {TOOL_FAILURES}) "
            "GROUP BY name HAVING failed ORDER BY failed DESC"
        )

    def zero_rewards(self) -> Row:
        """How many rollouts have a reward of 0 or less, and how many of those met a failure."""
        return self.sql("SELECT count(*), count(failure) FROM chosen WHERE reward <= 0 AND NOT superseded")[0]

    def reward_by_truncation(self) -> dict[bool, float | None]:
        rows = self.sql("SELECT truncation IS NOT NULL, avg(reward) FROM chosen WHERE NOT superseded GROUP BY 1")
        return {bool(is_cut): reward for is_cut, reward in rows}

    def lagging(self, steps: int) -> list[Row]:
        """The training rollouts whose weights were more than so many steps old, the oldest first."""
        return self.sql(
            f"SELECT {column_list(*PLACE)}, policy_version, policy_version_max, trained_at_step, "
            "coalesce(trained_at_step, step) - policy_version AS lag FROM chosen "
            "WHERE lag > :steps AND validate IS NOT 1 AND NOT superseded ORDER BY lag DESC",
            steps=steps,
        )
