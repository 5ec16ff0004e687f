"""What long rollouts cost their readers and the shipper: `python -m benchmarks.long_rollouts [--short] [CASE...]`.

A turn adds about 640 tokens, so 200 turns are 129,000. Each command runs in a process of its own, on a journal with
one rollout, and again on one with a tenth of the turns. The `threads` row leaves out the start of Python and the
loading of the tokenizer, which hide growth in the others.
"""

from __future__ import annotations

import argparse
import asyncio
import http.server
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

# Each is a function of `histories`.
WITH_PICTURES = ("screenshots", "data_urls", "png_bytes", "anthropic_blocks")
CASES = ("tokens", "thinking", "messages", "counter", *WITH_PICTURES, "together")
TURNS = dict.fromkeys((*WITH_PICTURES, "together"), 100)
ROLLOUTS_TOGETHER = 20


def record(case: str, turns: int) -> None:
    import otel_rollout
    from benchmarks import histories, workload

    tokenizer = workload.load_tokenizer()
    otel_rollout.init(backend="local", token2text=True, tokenizer=workload.TOKENIZER)
    opening = "<|im_start|>assistant\n" + "<think>\n" * (case == "thinking")
    generate = otel_rollout.rollout_trace_op(lambda reply, **prompt: reply(), name="generate", kind="llm")

    async def play(script: workload.Script) -> None:
        history: list[dict[str, Any]] = [{"role": "system", "content": "Turn 0."}]
        ids: list[int] = []
        pictures = getattr(histories, case)(turns) if case in WITH_PICTURES else None
        with otel_rollout.rollout_trace_attr(step=1):
            for number, turn in enumerate(script.turns):
                seen, said = tokenizer.decode(turn.tool_ids[:430]), tokenizer.decode(turn.reply.token_ids[:200])
                if case in ("tokens", "thinking", "together"):
                    ids += tokenizer.encode(f"<|im_start|>user\n{seen}<|im_end|>\n")
                    sampled = tokenizer.encode("Hm.</think>" * (case == "thinking") + f"{said}<|im_end|>")
                    generate({"token_ids": sampled}.copy, prompt_ids=ids + tokenizer.encode(opening))
                    ids += tokenizer.encode(f"<|im_start|>assistant\n{said}<|im_end|>\n")
                    continue
                if case == "counter":
                    history[0] = {"role": "system", "content": f"Turn {number}."}
                picture = next(pictures)[0][-1]["content"] if pictures else None
                history.append({"role": "user", "content": picture or seen})
                history.append(generate({"role": "assistant", "content": said}.copy, messages=history))
            # They all end together.
            await asyncio.sleep(0)

    async def play_all() -> None:
        count = ROLLOUTS_TOGETHER if case == "together" else 1
        await asyncio.gather(*map(play, workload.make_scripts(tokenizer, count, turns)))

    asyncio.run(play_all())
    otel_rollout.shutdown()


def time_threads() -> float:
    """The least CPU that it takes to read the rollouts and all their threads."""
    import otel_rollout

    times = []
    for _ in range(3):
        began = time.process_time()
        assert all(rollout.threads[0].messages for rollout in otel_rollout.load())
        times.append(time.process_time() - began)
    return min(times)


class _Receiver(http.server.BaseHTTPRequestHandler):
    """Accepts OTLP and keeps nothing, since a child process starts out with its parent's peak memory."""

    def do_POST(self) -> None:
        for _ in range(0, length := int(self.headers["content-length"]), 1 << 20):
            length -= len(self.rfile.read(min(length, 1 << 20)))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *arguments: Any) -> None:
        pass


def run(variables: dict[str, str], *arguments: str) -> tuple[float, float, str]:
    """The CPU seconds and peak MB of a module's process, and the start of what it printed."""
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen([sys.executable, "-m", *arguments], env=os.environ | variables, stdout=output)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            sys.exit(f"{' '.join(arguments)} failed")
        output.seek(0)
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output.read(200)


def measure(case: str, turns: int, port: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as home:
        variables = {
            "OTEL_ROLLOUT_DIR": str(Path(home, "journal")),
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        }
        run(variables, __spec__.name, case, "--record", str(turns))
        variables["XDG_CACHE_HOME"] = str(Path(home, "cache"))
        results = {"ls": run(variables, "otel_rollout", "ls", "--json")}
        rollout_id = results["ls"][2].split('"')[3]
        for command in (
            ["show", rollout_id],
            ["show", rollout_id, "--json"],
            ["export", "--rows", "chat"],
            ["sync", "--to", "otlp"],
        ):
            name = " ".join(word for word in command if word != rollout_id)
            # The JSON has every span's whole prompt, which for screenshots is gigabytes.
            if not (case in WITH_PICTURES and "--json" in command):
                results[name] = run(variables, "otel_rollout", *command)
        _, megabytes, seconds = run(variables, __spec__.name, "--threads")
        return {name: result[:2] for name, result in results.items()} | {"threads": (float(seconds), megabytes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--short", action="store_true", help="half the turns, and by default only the first case")
    parser.add_argument("--record", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--threads", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.record:
        return record(arguments.cases[0], arguments.record)
    if arguments.threads:
        return print(time_threads())
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Receiver)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("| Case | Turns | Reader | CPU seconds | Times the CPU of a tenth of the turns | Peak MB |")
    print("| --- | ---: | --- | ---: | ---: | ---: |")
    for case in arguments.cases or (CASES[:1] if arguments.short else CASES):
        turns = TURNS.get(case, 200) // (2 if arguments.short else 1)
        few, many = (measure(case, count, server.server_port) for count in (turns // 10, turns))
        for name, (seconds, megabytes) in many.items():
            print(
                f"| {case} | {turns} | {name} | {seconds:.2f} | {seconds / few[name][0]:.1f} | {megabytes:.0f} |",
                flush=True,
            )
    return None


if __name__ == "__main__":
    main()
