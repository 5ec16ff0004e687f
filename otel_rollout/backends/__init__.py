"""The public API for writing a backend. The built-in exporters use nothing else, apart from `otel_rollout` itself."""

import importlib
from typing import TYPE_CHECKING

from otel_rollout._base import forks as _forks

if TYPE_CHECKING:
    from otel_rollout._base.backoff import Backoff
    from otel_rollout._base.batching import batch_by_bytes
    from otel_rollout._base.forks import PerProcess
    from otel_rollout._base.guard import warn_once
    from otel_rollout._base.jsontext import fit, jsonable, to_json
    from otel_rollout.backends.base import RolloutExporter
    from otel_rollout.backends.receipt import Receipt, UnavailableError
    from otel_rollout.backends.registry import Backend
    from otel_rollout.backends.replies import quote_reply
    from otel_rollout.backends.variables import parse_setting, read_setting
    from otel_rollout.trajectory.attributes import annotation_attributes, plain_attributes
    from otel_rollout.trajectory.messages import as_messages
    from otel_rollout.trajectory.model import Annotation, finite_number, merge_fields
    from otel_rollout.trajectory.to_otel import span_attributes, spans_with_attributes
    from otel_rollout.trajectory.trimming import trimmed_payloads

__all__ = [
    "Annotation",
    "Backend",
    "Backoff",
    "PerProcess",
    "Receipt",
    "RolloutExporter",
    "UnavailableError",
    "annotation_attributes",
    "as_messages",
    "batch_by_bytes",
    "finite_number",
    "fit",
    "jsonable",
    "merge_fields",
    "parse_setting",
    "plain_attributes",
    "quote_reply",
    "read_setting",
    "span_attributes",
    "spans_with_attributes",
    "to_json",
    "trimmed_payloads",
    "warn_once",
]

# Each name is imported on first use, because a worker needs only `Backend`.
_NAMES_BY_MODULE = {
    "_base.backoff": ("Backoff",),
    "_base.batching": ("batch_by_bytes",),
    "_base.forks": ("PerProcess",),
    "_base.guard": ("warn_once",),
    "_base.jsontext": ("fit", "jsonable", "to_json"),
    "backends.base": ("RolloutExporter",),
    "backends.receipt": ("Receipt", "UnavailableError"),
    "backends.registry": ("Backend",),
    "backends.replies": ("quote_reply",),
    "backends.variables": ("parse_setting", "read_setting"),
    "trajectory.trimming": ("trimmed_payloads",),
    "trajectory.messages": ("as_messages",),
    "trajectory.model": ("Annotation", "finite_number", "merge_fields"),
    "trajectory.to_otel": ("span_attributes", "spans_with_attributes"),
    "trajectory.attributes": ("annotation_attributes", "plain_attributes"),
}

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelled name.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                with _forks.delaying_forks():
                    return getattr(importlib.import_module(f"otel_rollout.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
