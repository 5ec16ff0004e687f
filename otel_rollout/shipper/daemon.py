"""The shipper that workers start: one for each run, route and machine."""

from __future__ import annotations

import io
import logging
import os
import sys
import time
from pathlib import Path

from otel_rollout._base.collector import collect_seldom
from otel_rollout._base.guard import logger
from otel_rollout._base.redaction import scrub_message
from otel_rollout.delivery.cursor import delivery_path
from otel_rollout.delivery.launch import has_lost_its_shipper, shipper_lock
from otel_rollout.delivery.locks import try_lock
from otel_rollout.journal import layout, liveness
from otel_rollout.journal.files import JournalFile
from otel_rollout.shipper.backend_thread import POLL_SECONDS
from otel_rollout.shipper.shipper import Shipper

GIVE_UP_SECONDS = 30.0
# Training comes first when cores are short.
_NICENESS = 5


class _ScrubbedLog(io.TextIOWrapper):
    """The shipper's log, with credentials taken out of whatever a backend's client prints."""

    def write(self, text: str) -> int:
        super().write(scrub_message(text, os.environ))
        return len(text)


def main(root: str, run: str, route_id: str) -> None:
    sys.stdout = sys.stderr = _ScrubbedLog(sys.stderr.detach(), errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    logging.basicConfig(format="%(asctime)s %(process)d %(message)s")
    logger.setLevel(logging.INFO)
    os.nice(_NICENESS)
    collect_seldom()
    try:
        serve(Path(root), Path(run), route_id)
    except Exception:
        logger.exception("the shipper failed")
    finally:
        # A thread that is stuck in a backend's client must not keep the process alive.
        os._exit(0)


def serve(root: Path, run: Path, route_id: str) -> None:
    def backends_for(file: JournalFile) -> list[str] | None:
        writer = file.writer
        if writer is None or (writer.route, writer.shipper) != (route_id, "auto"):
            return []
        is_ours = not file.is_shipped_elsewhere() or has_lost_its_shipper(file) or _is_abandoned(file, writer.backends)
        return writer.backends if is_ours else None

    shipper = Shipper(root, lambda: [run], backends_for)
    # A worker that arrives just as we leave sees the lock held and starts nobody, so look again after releasing it.
    while shipper.has_new_files():
        with try_lock(shipper_lock(run, route_id)) as acquired:
            if not acquired:
                return
            # Timed from when the writers were seen gone: only a round that began after that has read all they wrote.
            quiet_since = None
            while True:
                if shipper.discover() | shipper.expects_more():
                    quiet_since = None
                elif quiet_since is None:
                    quiet_since = time.monotonic()
                elif shipper.is_settled(GIVE_UP_SECONDS, quiet_since):
                    break
                time.sleep(POLL_SECONDS)
    shipper.stop(timeout=2)


def _is_abandoned(file: JournalFile, backends: list[str]) -> bool:
    """Whether both the writer and the shipper of another host's file have gone silent."""
    paths = [file.path, *(delivery_path(file.path, backend, "json") for backend in backends)]
    return all(layout.silent_seconds(path) > liveness.PRESUMED_DEAD_SECONDS for path in paths if path.exists())
