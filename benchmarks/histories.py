"""How the worker's CPU and the journal grow with the turns, for histories that repeat something large."""

from __future__ import annotations

import argparse
import base64
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import otel_rollout
from benchmarks.tracers import bytes_under
from otel_rollout.tracing import state

Calls = Iterator[tuple[Any, Any]]
"""Each model call's prompt and reply."""

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
REPLY = {"role": "assistant", "content": "click(10, 20)"}


def _with_pictures(turns: int, make_part: Callable[[random.Random], dict[str, Any]]) -> Calls:
    rng, history = random.Random(0), []
    for _ in range(turns):
        history.append({"role": "user", "content": [make_part(rng)]})
        yield history, REPLY
        history.append(REPLY)


def screenshots(turns: int) -> Calls:
    def part(rng: random.Random) -> dict[str, Any]:
        image = Image.new("RGB", (1920, 1080), "white")
        image.paste(Image.frombytes("RGB", (320, 240), rng.randbytes(320 * 240 * 3)), (1500, 50))
        ImageDraw.Draw(image).text((10, 10), "\n".join(rng.randbytes(60).hex() for _ in range(4)), fill="black")
        return {"type": "image", "image": image}

    return _with_pictures(turns, part)


def data_urls(turns: int) -> Calls:
    def part(rng: random.Random) -> dict[str, Any]:
        url = "data:image/png;base64," + base64.b64encode(rng.randbytes(750_000)).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    return _with_pictures(turns, part)


def png_bytes(turns: int) -> Calls:
    return _with_pictures(turns, lambda rng: {"type": "image", "image": _PNG_START + rng.randbytes(750_000)})


def anthropic_blocks(turns: int) -> Calls:
    def part(rng: random.Random) -> dict[str, Any]:
        data = base64.b64encode(_PNG_START + rng.randbytes(750_000)).decode()
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    return _with_pictures(turns, part)


def turn_counter_in_messages(turns: int) -> Calls:
    rng, history = random.Random(0), []
    for turn in range(turns):
        history.append({"role": "user", "content": rng.randbytes(1000).hex()})
        yield [{"role": "system", "content": f"This is turn {turn}."}, *history], REPLY
        history.append(REPLY)


def turn_counter_in_ids(turns: int) -> Calls:
    rng, history = random.Random(0), []
    for turn in range(turns):
        history += rng.choices(range(50_000), k=512)
        reply = rng.choices(range(50_000), k=256)
        yield [1, 2, turn, *history], {"token_ids": reply}
        history += reply


def routed_experts(turns: int) -> Calls:
    """Each reply holds the experts of the whole sequence, for 48 layers and the top 8."""
    experts = np.random.default_rng(0).integers(0, 128, (turns * 256, 48, 8), dtype=np.uint8)
    for turn in range(1, turns + 1):
        yield "Go on.", {"token_ids": [7] * 256, "routed_experts": experts[: turn * 256]}


def measure(calls: Calls) -> tuple[float, float, float, int]:
    """The CPU of tracing and of the slowest call in ms, the journal in MB, and the number of cuts."""
    with tempfile.TemporaryDirectory() as scratch:
        otel_rollout.init(backend="local", dir=scratch)
        generate = otel_rollout.rollout_trace_op(lambda prompt: reply, kind="llm")
        began, making, slowest = time.process_time(), 0.0, 0.0
        with otel_rollout.rollout_trace_attr(step=1):
            mark = time.thread_time()
            for prompt, reply in calls:  # noqa: B007
                making += (called := time.thread_time()) - mark
                generate(prompt)
                slowest = max(slowest, (mark := time.thread_time()) - called)
        cpu, cuts = time.process_time() - began - making, state.session.counters.values_cut
        otel_rollout.shutdown()
        return cpu * 1000, slowest * 1000, bytes_under(Path(scratch), "*.journal") / 1e6, cuts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="3 and 30 turns, in place of 10 and 100")
    few, many = (3, 30) if parser.parse_args().short else (10, 100)
    measure(turn_counter_in_messages(2))
    print(
        f"| {many} turns | Worker, ms | Times {few} turns | Slowest call, ms | Journal, MB | Times {few} turns | Cuts |"
    )
    print("| --- " * 7 + "|")
    for history in (screenshots, data_urls, turn_counter_in_messages, turn_counter_in_ids, routed_experts):
        (few_cpu, _, few_size, _), (cpu, slowest, size, cuts) = measure(history(few)), measure(history(many))
        cells = f"{cpu:.0f} | {cpu / few_cpu:.1f} | {slowest:.1f} | {size:.2f} | {size / few_size:.1f} | {cuts}"
        print(f"| {history.__name__.replace('_', ' ')} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
