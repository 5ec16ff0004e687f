"""Where things are in a journal directory, and how they are created: for the owner alone."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import stat
import tempfile
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from otel_rollout._base.forks import delaying_forks

JOURNAL_SUFFIX = ".journal"
# A directory's time can stay the same through several changes, and a network filesystem can report it late.
_COARSE_SECONDS, _RELIST_SECONDS = 2.0, 30.0


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:40]


def digest(*parts: object, length: int = 16) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:length]


def run_directory(root: Path, project_name: str, experiment_name: str) -> Path:
    runs = runs_directory(root, claim=True)
    identity = (project_name, experiment_name) if runs.name == "runs" else (project_name, experiment_name, runs.name)
    return runs / f"{slug(project_name)}_{slug(experiment_name)}_{digest(*identity, length=8)}"


def runs_directory(root: Path, *, claim: bool = False) -> Path:
    """Where this user's runs are. In a directory that users share, `runs` is the first one's, and `claim` takes it."""
    runs = root / "runs"
    with suppress(OSError):
        if root.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            if claim:
                runs.mkdir(mode=0o700, exist_ok=True)
            if runs.stat().st_uid != os.geteuid() and not os.access(runs, os.W_OK | os.X_OK, effective_ids=True):
                return root / f"runs-{os.geteuid()}"
    return runs


def run_directories(root: Path) -> list[Path]:
    """The runs in a journal directory, which may also be one run's own directory."""
    runs = sorted(path for pattern in ("runs/*", "runs-[0-9]*/*") for path in root.glob(pattern) if path.is_dir())
    return [root, *runs] if journal_files(root) else runs


def journal_files(run: Path) -> list[Path]:
    return sorted(run.glob(f"*{JOURNAL_SUFFIX}"))


class FileWatch:
    """Tells which journal files are new, and lists only the directories that have changed."""

    def __init__(self) -> None:
        self._seen: dict[Path, set[str]] = {}
        self._changes: dict[Path, tuple[int, float]] = {}
        """Each run's modification time, and when we first saw that."""
        self._listed_at: dict[Path, float] = {}

    def new_files(self, runs: Iterable[Path]) -> list[Path]:
        found: list[Path] = []
        for run in runs:
            with suppress(OSError):
                if self._may_have_changed(run):
                    seen = self._seen.setdefault(run, set())
                    names = sorted(
                        name for name in os.listdir(run) if name.endswith(JOURNAL_SUFFIX) and name not in seen
                    )
                    seen.update(names)
                    found += (run / name for name in names)
        return found

    def _may_have_changed(self, run: Path) -> bool:
        now, modified = time.monotonic(), run.stat().st_mtime_ns
        if run not in self._changes or self._changes[run][0] != modified:
            self._changes[run] = modified, now
        elif self._changes[run][1] + _COARSE_SECONDS < self._listed_at[run] > now - _RELIST_SECONDS:
            return False
        self._listed_at[run] = now
        return True


def modification_times(run: Path) -> dict[str, float]:
    times = {}
    with suppress(OSError), os.scandir(run) as entries:
        for entry in entries:
            times[entry.name] = entry.stat().st_mtime
    return times


def silent_seconds(path: Path) -> float:
    """How long ago a file was last written, by the clock of its filesystem."""
    return time.time() + clock_lead(path.parent) - path.stat().st_mtime


def clock_lead(directory: Path) -> float:
    """The seconds by which the clock that stamps files there, such as a file server's, is ahead of ours."""
    return _measure_clock_lead(directory, minute=time.monotonic() // 60)


@functools.lru_cache(maxsize=256)
@delaying_forks()
def _measure_clock_lead(directory: Path, minute: float) -> float:
    try:
        with tempfile.TemporaryFile(dir=directory) as probe:
            lead = os.fstat(probe.fileno()).st_mtime - time.time()
    except OSError:
        return 0.0
    return lead if abs(lead) > _COARSE_SECONDS else 0.0


def tokenizer_file(run: Path, content_hash: str) -> Path:
    return run / "tokenizers" / f"{slug(content_hash)}.json.zst"


def delivery_directory(run: Path) -> Path:
    return run / "delivery"


@delaying_forks()
def spare_directory(root: Path) -> Path:
    """Where losses are counted when the journal directory itself cannot be written."""
    return Path(tempfile.gettempdir()) / f"otel-rollout-{os.getuid()}-{digest(str(root))}"


def make_private_directory(path: Path) -> None:
    # `parents=True` would give the missing parents the default mode.
    if not path.parent.exists():
        make_private_directory(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def open_private(path: Path, flags: int) -> int:
    make_private_directory(path.parent)
    return os.open(path, flags | os.O_CREAT, 0o600)


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(open_private(temporary, os.O_WRONLY), "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
