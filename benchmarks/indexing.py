"""The CPU that indexing and searching take for a reference rollout, as a share of stock OpenTelemetry's in the worker.

    python -m benchmarks.indexing [--short] [--rounds 3]

Each figure is that of a command with all its processes, less that of the same command on a journal of 2 rollouts,
which leaves out the start of Python and the loading of the tokenizer, though not those of the further processes.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_STEP = 64
COMMANDS = {
    "Indexing": ("ls", "--limit", "1"),
    "The first text search": ("ls", "--limit", "1", "--text", "walrus"),
    "A later search for a rare word": ("ls", "--limit", "1", "--text", "narwhal"),
    "A later search for a common word": ("ls", "--limit", "1", "--text", "exception"),
    "A later search for a common phrase": ("ls", "--limit", "1", "--text", "of the object"),
}


def run_worker(tracer: str, directory: Path, steps: int) -> float:
    """Milliseconds for each rollout. With no steps, it records just two."""
    directory.mkdir()
    options = {"measure": "cost", "tracer": tracer, "directory": str(directory), "steps": steps, "rollouts": _STEP}
    options |= {} if steps else {"steps": 1, "rollouts": 1}
    command = [sys.executable, "-m", "benchmarks.worker", json.dumps(options)]
    done = subprocess.run(command, env=os.environ | {"OTEL_ROLLOUT_BACKEND": "local"}, capture_output=True, check=True)
    return float(json.loads(done.stdout.splitlines()[-1])["worker_ms"])


def run_commands(journal: Path) -> list[tuple[float, float]]:
    """Seconds of CPU and on the clock, for each command in turn, starting with no index."""
    times = []
    with tempfile.TemporaryDirectory() as cache:
        for arguments in COMMANDS.values():
            command = [sys.executable, "-m", "otel_rollout", *arguments, "--dir", str(journal)]
            cpu, clock = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
            subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": cache}, capture_output=True, check=True)
            times.append((sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu, time.perf_counter() - clock))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--short", action="store_true", help="one round of 512 rollouts, too few for more processes")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    steps, rounds = (8, 1) if arguments.short else (80, arguments.rounds)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        run_worker("ours", small, 0)
        run_worker("ours", large, steps)
        for number in range(rounds):
            stock, untraced = (
                run_worker(name, Path(scratch, f"{name}{number}"), 4) for name in ("stock_opentelemetry", "untraced")
            )
            each = []
            for (cpu, clock), (fixed_cpu, fixed_clock) in zip(run_commands(large), run_commands(small), strict=True):
                milliseconds = 1000 * (cpu - fixed_cpu) / (steps * _STEP)
                each.append(
                    (milliseconds, milliseconds / (stock - untraced), 1000 * (clock - fixed_clock) / (steps * _STEP))
                )
            results.append([*each, tuple(map(sum, zip(*each[:2], strict=True)))])
    print("| For each rollout | CPU, ms | Share of stock | On the clock, ms |\n| --- | ---: | ---: | ---: |")
    for name, row in zip([*COMMANDS, "Indexing and the first text search"], zip(*results, strict=True), strict=True):
        print(f"| {name} |", *(f"{statistics.median(column):.3f} |" for column in zip(*row, strict=True)))


if __name__ == "__main__":
    main()
