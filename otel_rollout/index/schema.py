"""The tables of the index. An index file is named after this text, so any change to it starts a new one."""

from typing import Any, NamedTuple

# `changed` is the queue of rollouts whose frames are newer than their row.
# `by_group` ends with what the charts need, so that they read nothing else.
# `run_names` lists the fields and tools that each run has had in `named_values`.
# `text_spans` lists the spans from which a search can get all of a rollout's text, where a few suffice.
# `text_blocks.py` explains the text tables.
# Tags have no declared type, which makes SQLite keep the type that they were given.
SCHEMA = """
-- revision 6
CREATE TABLE IF NOT EXISTS files (
    file INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB UNIQUE, signature, growing, scanned, fingerprint, ships, problem);
CREATE TABLE IF NOT EXISTS frames (id TEXT, file, offset, type, segment, PRIMARY KEY (id, file, offset)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS unended (file, segment, id TEXT, PRIMARY KEY (file, segment)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS changed (position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS rollouts (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, project_name, experiment_name, step, validate,
    sample_index, rollout_n, group_id, host, superseded DEFAULT 0, outcome, reward, start_ns, end_ns, span_count,
    turns, tokens, characters, model_s, tools_s, reward_s, stop_reason, truncation, drift_turn, drift_offset,
    policy_version, policy_version_max, trained_at_step, failure, open_call);
CREATE INDEX IF NOT EXISTS by_group ON rollouts (
    project_name, experiment_name, step, validate, group_id, rollout_n,
    superseded, outcome, reward, tokens, characters, start_ns, end_ns);
CREATE INDEX IF NOT EXISTS by_start ON rollouts (start_ns);
CREATE TABLE IF NOT EXISTS summaries (number INTEGER PRIMARY KEY, summary, text_spans);
CREATE TABLE IF NOT EXISTS named_values (
    number INTEGER, kind, name, value, PRIMARY KEY (number, kind, name)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS run_names (project_name, experiment_name, kind, name, sort);
CREATE INDEX IF NOT EXISTS by_run ON run_names (project_name, experiment_name, kind, name, sort);
CREATE TABLE IF NOT EXISTS text_blocks (block INTEGER PRIMARY KEY, members, ends, words, owners, text);
CREATE TABLE IF NOT EXISTS text_members (number INTEGER PRIMARY KEY, block);
CREATE INDEX IF NOT EXISTS by_block ON text_members (block)
"""
STEP_KEY = ("project_name", "experiment_name", "step", "validate")
GROUP_KEY = (*STEP_KEY, "group_id")

# `:now` is bound in every statement, because a rollout that is still open grows older.
# A rollout that was imported without times ends when it starts, and has no duration.
DURATION = "nullif(coalesce(end_ns, :now) - start_ns, 0) / 1e9"
_COMPUTED = {"duration_s": DURATION, "until_ns": "coalesce(end_ns, :now)"}


class Entry(NamedTuple):
    """All that the index holds of one rollout, apart from its text."""

    row: dict[str, Any]
    summary: str
    named_values: list[tuple[int, str, Any]]
    text_spans: str = "{}"
    """The id and the kind of each, as JSON."""


def column_list(*names: str) -> str:
    """SQL that selects these columns of `rollouts`, which may also be `duration_s` and `until_ns`."""
    return ", ".join(f"{_COMPUTED[name]} AS {name}" if name in _COMPUTED else name for name in names)
