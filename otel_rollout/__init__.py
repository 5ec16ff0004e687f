"""Trace the rollouts of agentic reinforcement learning with OpenTelemetry.

The names in `__all__`, `otel_rollout.testing`, `otel_rollout.backends` and `otel_rollout.instrumentation` are public.
Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING

from otel_rollout._base import forks as _forks  # Its package notes the time of this import.
from otel_rollout._version import __version__

if TYPE_CHECKING:
    from otel_rollout._base.config import ConfigError
    from otel_rollout.index.loading import Rollouts, load
    from otel_rollout.instrumentation.batches import log_batch
    from otel_rollout.instrumentation.registry import instrument, uninstrument
    from otel_rollout.instrumentation.startup import ray_runtime_env, setup_worker
    from otel_rollout.tracing.compat import RolloutTraceConfig
    from otel_rollout.tracing.decorator import rollout_trace_op
    from otel_rollout.tracing.fields import annotate
    from otel_rollout.tracing.lifecycle import flush, init, shutdown
    from otel_rollout.tracing.propagation import carry, inject, resume
    from otel_rollout.tracing.rollout import Rollout, mark_failed, rollout_trace_attr
    from otel_rollout.trajectory.model import Span, Trajectory

__all__ = [
    "ConfigError",
    "Rollout",
    "RolloutTraceConfig",
    "Rollouts",
    "Span",
    "Trajectory",
    "__version__",
    "annotate",
    "carry",
    "flush",
    "init",
    "inject",
    "instrument",
    "load",
    "log_batch",
    "mark_failed",
    "ray_runtime_env",
    "resume",
    "rollout_trace_attr",
    "rollout_trace_op",
    "setup_worker",
    "shutdown",
    "uninstrument",
]

# Imported on first use, so that a worker does not load the readers, nor a command the SDK.
_NAMES_BY_MODULE = {
    "index.loading": ("Rollouts", "load"),
    "trajectory.model": ("Span", "Trajectory"),
    "_base.config": ("ConfigError",),
    "instrumentation.registry": ("instrument", "uninstrument"),
    "instrumentation.batches": ("log_batch",),
    "instrumentation.startup": ("ray_runtime_env", "setup_worker"),
    "tracing.compat": ("RolloutTraceConfig",),
    "tracing.decorator": ("rollout_trace_op",),
    "tracing.fields": ("annotate",),
    "tracing.lifecycle": ("flush", "init", "shutdown"),
    "tracing.propagation": ("carry", "inject", "resume"),
    "tracing.rollout": ("Rollout", "mark_failed", "rollout_trace_attr"),
}

if not TYPE_CHECKING:  # A checker that saw this would accept any misspelled name.

    def __getattr__(name: str) -> object:
        if name == "testing":
            return importlib.import_module(f"{__name__}.testing")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                with _forks.delaying_forks():
                    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
