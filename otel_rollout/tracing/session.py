"""Everything that one `init` sets up in one process."""

from __future__ import annotations

import os
import threading
import uuid
from collections.abc import Sequence
from typing import Any

from opentelemetry.sdk.trace import TracerProvider

from otel_rollout._base import semconv
from otel_rollout._base.config import LAUNCH_VARIABLE, Settings
from otel_rollout._base.groups import group_id_of
from otel_rollout._base.jsontext import jsonable
from otel_rollout._base.redaction import is_secret_key, scrub
from otel_rollout.capture.copying import ValueStore
from otel_rollout.capture.redaction_rules import RedactionRules
from otel_rollout.delivery.route import Route, plan_route
from otel_rollout.journal.counters import Counters
from otel_rollout.journal.records import Tag
from otel_rollout.tracing import provider
from otel_rollout.tracing.background import BackgroundThread
from otel_rollout.tracing.interruptions import Postponed
from otel_rollout.tracing.journal_output import JournalOutput
from otel_rollout.tracing.outputs import Output
from otel_rollout.tracing.provider_output import ProviderOutput
from otel_rollout.tracing.sampling import GroupSampler
from otel_rollout.tracing.tokenizer_store import KnownTokenizer, TokenizerStore, load_tokenizer


class Session:
    """The settings in force, and what all recordings under them share: outputs, tracer, sampler and counters."""

    def __init__(
        self,
        settings: Settings,
        user_provider: TracerProvider | None = None,
        route: Route | None = None,
        listeners: Sequence[Output] = (),
    ) -> None:
        """Raises `ConfigError`. Touches neither the disk nor a thread until there is something to record."""
        self.settings, self.user_provider, self.listeners = settings, user_provider, listeners
        self.route = route or plan_route(settings)
        self.tracer = provider.make_tracer(user_provider, settings.project_name)
        self.resource = _without_secrets(dict(self.tracer.resource.attributes))
        self.lock = threading.RLock()
        """Covers the recordings, their tapes and the journal's writer. Nothing else takes it."""
        self.postponed = Postponed(self.lock)
        self.rules = RedactionRules(settings)
        self.sampler = GroupSampler(settings.sample_rate, settings.max_samples_per_step_per_worker)
        self.counters = Counters(settings.project_name, settings.experiment_name, os.environ.get(LAUNCH_VARIABLE, ""))
        self.background = BackgroundThread(self._keep_up)
        self.is_closed = self.is_inherited = self.lacks_tokenizer = False

        self.outputs: list[Output] = list(listeners)
        if user_provider is not None:
            self.outputs.insert(0, ProviderOutput(user_provider, self.tracer, token_ids=settings.export_token_ids))
        self.builds_rollouts = any(output.takes_rollouts for output in self.outputs)
        self.journal = None
        if settings.backend:
            self.journal = JournalOutput(settings, self.route, self.resource, self.counters, self.lock)
            self.journal.may_trim = not self.builds_rollouts
            self.outputs.append(self.journal)

        # Text that a redactor or another output must see cannot wait for a reader to decode it.
        decodes_here = self.builds_rollouts or settings.redactor
        unstored = TokenizerStore(None, redact_patterns=settings.redact_patterns)
        self._tokenizers = self.journal.tokenizers if self.journal and not decodes_here else unstored
        is_named = settings.token2text is not False and isinstance(settings.tokenizer, str)
        self.tokenizer = load_tokenizer(settings.tokenizer) if is_named else settings.tokenizer

    @property
    def needs_flush(self) -> bool:
        """Whether `flush` has anything to say about this session after another has replaced it."""
        is_shipping = self.journal and self.journal.is_shipping
        return bool(self.counters.losses or is_shipping)

    def new_store(self) -> ValueStore:
        return ValueStore(self.rules, self.counters, self.lock)

    def group_id_for(self, tags: dict[str, Tag]) -> str | None:
        experiment_name = tags.get(semconv.EXPERIMENT_NAME) or self.settings.experiment_name
        return group_id_of(self.settings.project_name, {**tags, semconv.EXPERIMENT_NAME: experiment_name})

    def admits_lone_call(self) -> bool:
        """An op outside any rollout has no step for the cap to count in, so only the rate applies."""
        admitted = self.settings.sample_rate == 1 or self.sampler.within_rate(uuid.uuid4().hex)
        if not admitted:
            self.count_sampled_out()
        return admitted

    def count_sampled_out(self, rollouts: int = 1) -> None:
        with self.lock:
            self.counters.sampled_out += rollouts
            self.background.start()

    def save_counters(self) -> None:
        if self.journal:
            self.journal.save_counters()

    def tokenizer_for(self, owner: object) -> KnownTokenizer | None:
        if self.tokenizer is not None:
            return self._tokenizers.lookup(self.tokenizer)
        return None if owner is None else self._tokenizers.of_owner(owner)

    def flush(self, deadline: float) -> str | None:
        """None if all is delivered, or else what is wrong."""
        self._write_everything()
        problems = [problem for output in self.outputs if (problem := output.flush(deadline))]
        if self.counters.losses:
            return f"some traces were not recorded in full ({self.counters.problem or 'see the warnings above'})"
        return problems[-1] if problems else None

    def close(self) -> None:
        """Rollouts that are still open can end, and are then recorded."""
        self.is_closed = True
        self._write_everything()
        for output in self.outputs:
            output.close()
        self.background.wake()

    def abandon(self) -> None:
        """Call this in a forked child. The parent goes on writing what was open, and may have held the lock."""
        self.is_inherited = self.is_closed = True
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]
        for writer in self.journal.writers if self.journal else ():
            writer.abandon()

    def _write_everything(self) -> None:
        self.postponed.run()
        for output in self.outputs:
            output.write_open()
        self.save_counters()

    def _keep_up(self) -> float | None:
        self.postponed.run()
        pauses = [pause for output in self.outputs if (pause := output.keep_up()) is not None]
        return min(pauses, default=None if self.is_closed else 1.0)


def _without_secrets(resource: dict[str, Any]) -> dict[str, Any]:
    cleaned: dict[str, Any] = jsonable(resource)
    return {
        name: semconv.REDACTED if is_secret_key(name) else scrub(value) if isinstance(value, str) else value
        for name, value in cleaned.items()
    }
