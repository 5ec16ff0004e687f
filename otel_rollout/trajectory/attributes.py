"""A rollout's tags and fields as span attributes, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from otel_rollout._base import semconv
from otel_rollout._base.groups import LATE_TAGS, group_id_of
from otel_rollout._base.jsontext import from_json, to_json, valid_unicode
from otel_rollout.trajectory.model import Annotation, finite_number

_RESERVED = frozenset(
    (
        *(semconv.PROJECT_NAME, semconv.GROUP_ID, semconv.KIND, semconv.OUTCOME, semconv.INPUTS, semconv.OUTPUTS),
        *(semconv.JSON_FIELDS, semconv.SPAN_COUNT, semconv.ANNOTATION, semconv.CLOSED_EARLY, semconv.CONTEXT),
        *(semconv.REASON, semconv.FIELD_NAMES, semconv.THREADS, semconv.VOCABULARY, semconv.HANDOVER),
    )
)
# A field goes under another name where its own is taken, or promises a type that the value does not have.
_ESCAPED_FIELDS = {
    f"{semconv.PREFIX}field_{name}": name
    for name in ("reward", "rewards", *(key.removeprefix(semconv.PREFIX) for key in _RESERVED))
}
_TAKEN_NAMES = frozenset(_ESCAPED_FIELDS.values())
_TAGS_THAT_MAKE_A_ROLLOUT = 3


class Identity(NamedTuple):
    """Which run and group a rollout belongs to."""

    project_name: str
    tags: dict[str, Any]
    group_id: str | None


def shared_attributes(tags: Mapping[str, Any], project_name: str, group_id: str | None) -> dict[str, Any]:
    """What every span of a rollout carries."""
    return plain_attributes({**tags, semconv.PROJECT_NAME: project_name, semconv.GROUP_ID: group_id})


def read_identity(attributes: Mapping[str, Any], resource: Mapping[str, Any], default_project: str) -> Identity | None:
    """None for a span that does not say that it is part of a rollout. Its resource may give some of the tags."""
    given = {name: attributes.get(name, resource.get(name)) for name in semconv.TAGS}
    tags = {name: value for name, value in given.items() if isinstance(value, (str, int, float))}
    if len(tags) < _TAGS_THAT_MAKE_A_ROLLOUT and semconv.PROJECT_NAME not in attributes:
        return None
    project_name = str(attributes.get(semconv.PROJECT_NAME, resource.get(semconv.PROJECT_NAME, default_project)))
    group_id = attributes.get(semconv.GROUP_ID)
    return Identity(project_name, tags, group_id_of(project_name, tags) if group_id is None else str(group_id))


def is_ours(attributes: Mapping[str, Any]) -> bool:
    """Whether this package exported the span, so that its values have been redacted and its messages worked out."""
    return semconv.KIND in attributes and semconv.OUTCOME in attributes


def plain_attributes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values as OTLP can carry them: scalars and uniform lists as they are, all else as JSON text."""
    found = {}
    for name, value in values.items():
        kind = type(value)
        # The common cases come first, to spare a call for each.
        is_plain = value.isascii() if kind is str else kind is float or (kind is int and -(2**63) <= value < 2**63)
        if value is not None:
            found[name if name.isascii() else valid_unicode(name)] = value if is_plain else _plain(value)
    return found


def _is_scalar(value: object) -> bool:
    return isinstance(value, (str, float)) or (isinstance(value, int) and -(2**63) <= value < 2**63)


def _is_native(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return len(set(map(type, value))) < 2 and all(map(_is_scalar, value))
    return _is_scalar(value)


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return value if value.isascii() else valid_unicode(value)
    if _is_scalar(value):
        return value
    return tuple(map(_plain, value)) if _is_native(value) else to_json(value)


def field_attributes(fields: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    renamed: dict[str, list[str]] = {}

    def add(key: str, path: list[str], value: object) -> None:
        while key in found:
            key += "_"
        found[key] = value
        if value is None or _path_of(key) != path:
            renamed[key] = path

    # Dots become underscores, because some backends reject a span on which one key is a dotted prefix of another.
    for name, value in fields.items():
        if name == "rewards" and isinstance(value, dict) and value:
            for part, score in value.items():
                add(semconv.REWARD_PART_PREFIX + part.replace(".", "_"), [name, part], score)
        else:
            is_score = name == "reward" and finite_number(value) is not None
            is_late_outcome = name == "outcome" and value in semconv.FINAL_OUTCOMES
            flat = name.replace(".", "_")
            is_taken = flat in _TAKEN_NAMES and not (is_score or is_late_outcome)
            add(semconv.PREFIX + (f"field_{flat}" if is_taken else flat), [name], value)
    as_json = [name for name, value in found.items() if value is not None and not _is_native(value)]
    return plain_attributes({**found, semconv.JSON_FIELDS: as_json or None, semconv.FIELD_NAMES: renamed or None})


def _path_of(key: str) -> list[str]:
    """The name of the field that an attribute holds, and for a part of the reward also the part's name."""
    if key.startswith(semconv.REWARD_PART_PREFIX):
        return ["rewards", key.removeprefix(semconv.REWARD_PART_PREFIX)]
    return [_ESCAPED_FIELDS.get(key, key.removeprefix(semconv.PREFIX))]


def read_fields(attributes: Mapping[str, Any]) -> dict[str, Any]:
    as_json, names = attributes.get(semconv.JSON_FIELDS), from_json(attributes.get(semconv.FIELD_NAMES))
    as_json = as_json if isinstance(as_json, (list, tuple)) else ()
    renamed = {key: path for key, path in names.items() if _is_path(path)} if isinstance(names, dict) else {}
    keys = [key for key in attributes if key.startswith(semconv.PREFIX) and key not in _RESERVED]
    fields: dict[str, Any] = {}
    for key in dict.fromkeys((*keys, *renamed)):
        value = from_json(attributes.get(key)) if key in as_json else attributes.get(key)
        name, *part = renamed.get(key) or _path_of(key)
        if part:
            value = {**(fields[name] if isinstance(fields.get(name), dict) else {}), part[0]: value}
        fields[name] = value
    return fields


def _is_path(path: object) -> bool:
    return isinstance(path, list) and bool(path) and all(isinstance(name, str) for name in path)


def annotation_attributes(annotation: Annotation) -> dict[str, Any]:
    """The attributes of the span that carries an annotation. Tags that it sets go under their own names."""
    project_name, fields = annotation.project_name, annotation.fields
    late = {name: fields[name] for name in LATE_TAGS if isinstance(fields.get(name), (str, int, float))}
    others = {name: value for name, value in fields.items() if name not in late}
    group_id = late.pop("group_id", None)
    return {semconv.ANNOTATION: True} | shared_attributes(late, project_name, group_id) | field_attributes(others)


def read_annotation_fields(attributes: Mapping[str, Any]) -> dict[str, Any]:
    names = {name: name for name in semconv.TAGS} | {semconv.GROUP_ID: "group_id", semconv.OUTCOME: "outcome"}
    return read_fields(attributes) | {name: attributes[key] for key, name in names.items() if key in attributes}
