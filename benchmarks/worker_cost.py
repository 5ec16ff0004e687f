"""The worker's CPU for one reference rollout, with fast and with slow calls, as a share of stock OpenTelemetry's.

Each measurement is a process of its own, and the tracers take turns, so that a drift in the machine's speed touches
all alike. With slow calls the processes mostly sleep, so there they run side by side.
"""

from __future__ import annotations

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measuring import measure

TRACERS = ("untraced", "stock_opentelemetry", "ours")


def row(pause: float, rounds: int) -> str:
    def cost(tracer: str) -> dict[str, float]:
        return measure("cost", tracer, steps=1 if pause else 4, pause=pause)

    with ThreadPoolExecutor(len(TRACERS) if pause else 1) as pool:
        runs = [list(pool.map(cost, TRACERS)) for _ in range(rounds)]
    untraced, stock, ours = (statistics.median(run[index]["worker_ms"] for run in runs) for index in range(3))
    stock, ours, stored = stock - untraced, ours - untraced, runs[0][-1]["stored_kb"]
    return f"| {pause} | {stock:.1f} | {ours:.2f} | {ours / stock:.3f} | {stock / ours:.1f} | {stored:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="one round, and no slow calls")
    cases = [(0, 1)] if parser.parse_args().short else [(0, 5), (1.5, 5)]
    print("| Seconds a call | Stock, ms | Ours, ms | Share of stock | Times below stock | Stored, KB |")
    print("| --- " * 6 + "|")
    for pause, rounds in cases:
        print(row(pause, rounds), flush=True)


if __name__ == "__main__":
    main()
