"""Starts the shipper from a worker, and passes its complaints on to the worker's log."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from otel_rollout._base import config
from otel_rollout._base.config import Settings
from otel_rollout._base.forks import delaying_forks
from otel_rollout._base.guard import describe, reraise_interrupt, warn_once
from otel_rollout.delivery.cursor import load_cursor
from otel_rollout.delivery.locks import try_lock
from otel_rollout.delivery.route import Route
from otel_rollout.journal import layout, liveness
from otel_rollout.journal.files import JournalFile

# The worker's own path, so that the shipper finds what the worker found and nothing in the current directory.
_PROGRAM = (
    "import json, os, sys; sys.path[:] = json.loads(os.environ.pop('_OTEL_ROLLOUT_PATH')); "
    "from otel_rollout.shipper.daemon import main; main(*sys.argv[1:])"
)
# Time for a shipper to start and take its lock before we conclude that there is none.
_STARTUP_SECONDS = 3.0


def shipper_lock(run: Path, route_id: str, machine: str | None = None) -> Path:
    name = layout.digest(machine or liveness.this_machine(), length=8)
    return layout.delivery_directory(run) / f"shipper-{name}-{route_id}.lock"


def has_lost_its_shipper(file: JournalFile) -> bool:
    """Whether it was written in another container on this host, or before a reboot, and no shipper runs there."""
    writer = file.writer
    if writer is None or not liveness.is_this_host(writer.process.machine):
        return False
    with try_lock(shipper_lock(file.path.parent, writer.route, writer.process.machine)) as nobody_holds_it:
        return nobody_holds_it


class Launcher:
    """Keeps a shipper running for one worker's run and route."""

    def __init__(self, settings: Settings, run: Path, route: Route) -> None:
        self.settings, self.run, self.route = settings, run, route
        self.is_needed = False
        self.launch = os.environ.get(config.LAUNCH_VARIABLE, "")
        self.times_at_start = layout.modification_times(run)
        """`flush` tells by these which files have changed since, whatever the clocks say."""
        self._checked_at = -_STARTUP_SECONDS
        self._log = shipper_lock(run, route.id).with_suffix(".log")

    def request(self) -> None:
        """There is a new file to ship."""
        self.is_needed, self._checked_at = True, -_STARTUP_SECONDS
        self.ensure_running()

    def ensure_running(self) -> None:
        wanted = self.is_needed and self.settings.destinations and self.settings.shipper == "auto"
        if not wanted or time.monotonic() - self._checked_at < _STARTUP_SECONDS or not os.path.isdir(self.run):
            return
        self._checked_at = time.monotonic()
        with try_lock(shipper_lock(self.run, self.route.id)) as nobody_holds_it:
            if not nobody_holds_it:
                return
        try:
            self._spawn()
        except (OSError, subprocess.SubprocessError) as error:
            reraise_interrupt(error)
            warn_once("shipper", f"cannot start the shipper ({describe(error)}). Deliver with `otel-rollout sync`.")

    def relay_errors(self, journal_files: Iterable[Path]) -> None:
        for path in journal_files:
            for backend in self.settings.destinations:
                cursor = load_cursor(path, backend)
                if cursor.refusal and not cursor.has_refusals:
                    warn_once(f"backend {backend} notice", f"{backend}: {cursor.refusal}")
                if problem := cursor.error or (cursor.has_refusals and cursor.refusal):
                    warn_once(
                        f"backend {backend}",
                        f"delivery to {backend} is failing: {problem.rstrip('.')}. The traces are safe in "
                        f"{self.settings.dir}: see `otel-rollout status`, and send the rest with `otel-rollout sync`.",
                    )

    @delaying_forks()
    def _spawn(self) -> None:
        env = {
            **self.route.env,
            config.variable("backend"): "none",
            "CUDA_VISIBLE_DEVICES": "",
            # Libraries would start a thread for each core, and the cores are the trainer's.
            "TOKENIZERS_PARALLELISM": "false",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "_OTEL_ROLLOUT_PATH": json.dumps([os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]),
        }
        command = [sys.executable, "-c", _PROGRAM, str(self.settings.dir), str(self.run), self.route.id]
        with open(layout.open_private(self._log, os.O_WRONLY | os.O_APPEND), "ab") as log:
            # The shell exits at once and leaves an orphan: Ray kills an actor's children, even in another session.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
                timeout=10,
                check=True,
            )
