"""Turning tracing on and off in a process."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from otel_rollout._base import config
from otel_rollout._base.config import ConfigError, Settings
from otel_rollout._base.forks import after_fork, delaying_forks
from otel_rollout._base.guard import contain, count_losses_with, forget_warnings, warn_once
from otel_rollout.delivery.route import plan_route
from otel_rollout.tracing import foreign, state
from otel_rollout.tracing.outputs import Output
from otel_rollout.tracing.session import Session

_FOR_EVER_SECONDS = 10**8

_lock = threading.RLock()
_parent_session: Session | None = None
# What the last `init` chose, also if that was to record nothing.
_settings: Settings | None = None
# Tracing could not start, or was shut down with something undelivered. `flush` says so until the next `init`.
_ended_badly = False
# Sessions that a later `init` took over from. `flush` still answers for them.
_replaced: deque[Session] = deque(maxlen=64)


def init(
    project_name: str | None = None,
    experiment_name: str | None = None,
    backend: str | list[str] | tuple[str, ...] | None = None,
    token2text: bool | None = None,
    max_samples_per_step_per_worker: int | None = None,
    *,
    tokenizer: Any = None,
    sample_rate: float | None = None,
    tracer_provider: TracerProvider | None = None,
    **settings: Any,
) -> None:
    """Turn tracing on in this process. Every other setting in `docs/configuration.md` is accepted by name.

    What is left as None comes from its `OTEL_ROLLOUT_*` variable, or else has its default.
    Raises `ConfigError` for a setting that cannot be used.
    """
    named = {
        "project_name": project_name,
        "experiment_name": experiment_name,
        "backend": backend,
        "token2text": token2text,
        "max_samples_per_step_per_worker": max_samples_per_step_per_worker,
        "tokenizer": tokenizer,
        "sample_rate": sample_rate,
    }
    start(config.read_settings(named | settings), tracer_provider)


def start(
    settings: Settings, user_provider: TracerProvider | None = None, listeners: Sequence[Output] = ()
) -> Session | None:
    global _settings
    with _lock, delaying_forks():
        previous = state.session
        wanted = listeners or ((settings.backend or user_provider is not None) and not config.sdk_disabled())
        route = plan_route(settings) if wanted else None
        # A worker that calls `init` for each batch keeps its files and its count toward the cap.
        is_same = previous and (previous.settings, previous.user_provider) == (settings, user_provider)
        if previous and is_same and route and previous.route.id == route.id:
            return previous
        session = Session(settings, user_provider, route, listeners) if wanted else None
        if previous:
            forget_warnings()
            if previous.needs_flush:
                _replaced.append(previous)
        _replace_session(session, off=session is None)
        _settings = settings
        return session


def change_settings(session: Session, settings: Settings) -> Session | None:
    """Replace the session by one with other settings and the same outputs."""
    return start(settings, session.user_provider, session.listeners)


def use_provider(provider: TracerProvider) -> None:
    """Send rollouts through the user's provider too, and keep every setting that `init` has chosen."""
    with _lock:
        settings = state.session.settings if state.session else _settings
        start(settings or config.read_settings({"backend": config.read_setting("backend") or "none"}), provider)


def active_session() -> Session | None:
    """The session, started from the variables on first use where nobody called `init`."""
    global _ended_badly
    if state.session is not None or state.off:
        return state.session
    with _lock, delaying_forks():
        if state.session is not None or state.off:
            return state.session
        try:
            if parent := _parent_session:
                _replace_session(Session(parent.settings, parent.user_provider, parent.route), off=False)
            elif config.read_setting("backend"):
                start(config.read_settings({}))
        except ConfigError as error:
            _ended_badly = True
            warn_once("settings", f"{error} Tracing is off.")
        except Exception as error:
            _ended_badly = True
            contain(error, "start tracing")
        state.off = state.session is None
        return state.session


def join_providers(session: Session) -> None:
    """Let other libraries' spans into rollouts. Each rollout calls this, as a provider may be set after `init`."""
    foreign.join_provider(session.user_provider, active_session)
    # Asking for the global provider while this variable is set would install one, which is not ours to do.
    if "OTEL_PYTHON_TRACER_PROVIDER" not in os.environ:
        foreign.join_provider(trace.get_tracer_provider(), active_session)


def flush(timeout: float | None = 30) -> bool:
    """Wait until what this run has finished so far is recorded and delivered, for at most `timeout` seconds.

    Returns False, and logs why, if time runs out or anything was dropped or refused.
    """
    deadline = time.monotonic() + (_FOR_EVER_SECONDS if timeout is None else min(timeout, _FOR_EVER_SECONDS))
    active_session()
    return _flush_all(deadline)


def shutdown(timeout: float | None = 30) -> bool:
    """Flush, then turn tracing off until the next `init`. Returns what `flush` does."""
    global _ended_badly
    with _lock:
        state.off = state.session is None
    flushed = flush(timeout)
    with _lock:
        _replace_session(None, off=True)
        _replaced.clear()
        forget_warnings()
        _ended_badly = not flushed
    return flushed


def _flush_all(deadline: float) -> bool:
    complete = not _ended_badly
    for session in filter(None, [*_replaced, state.session]):
        try:
            problem = session.flush(deadline)
        except Exception as error:
            contain(error, "flush")
            return False
        if problem:
            warn_once(f"flush {problem[:40]}", f"flush is incomplete: {problem}. See `otel-rollout status`.")
            complete = False
    return complete


def reset() -> None:
    """Back to the state at import, without waiting for delivery."""
    global _settings
    with _lock:
        _settings = None
        _replace_session(None, off=False)
        _replaced.clear()
        forget_warnings()


def _replace_session(session: Session | None, *, off: bool) -> None:
    global _parent_session, _ended_badly
    _ended_badly = False
    previous, state.session, state.off, _parent_session = state.session, session, off, None
    if session is not None:
        join_providers(session)
    if previous is not None:
        try:
            previous.close()
        except Exception as error:
            contain(error, "close the journal")


def _count_loss() -> None:
    if state.session is not None:
        state.session.counters.internal_errors += 1


def _after_fork() -> None:
    global _lock, _parent_session
    _lock = threading.RLock()
    # A pool's worker must not stay in whichever rollout happened to be running when it was forked.
    state.current.set(None)
    while _replaced:
        _replaced.pop().abandon()
    if state.session is not None:
        _parent_session, state.session = state.session, None
        _parent_session.abandon()


def _at_exit() -> None:
    # The session stays in place, for the program's own exit handlers. The shipper outlives us, so nothing waits.
    try:
        if state.session is not None:
            state.session.close()
    except Exception as error:
        contain(error, "close the journal")


count_losses_with(_count_loss)
after_fork(_after_fork)
atexit.register(_at_exit)
