"""A backlog goes out in overlapping requests, in bounded memory, with nothing lost, doubled or out of turn."""

import collections
import itertools
import os
import sys
import threading
import time

import numpy as np
import pytest

import otel_rollout
from otel_rollout.shipper import batches
from otel_rollout.shipper.destination import MAX_OVERLAP
from tests.support.otlp_receivers import Reply
from tests.support.processes import cli, run_python
from tests.support.recording import only_status, receive


class SlowBackend:
    """Answers after a pause, and counts how many requests it held at once."""

    def __init__(self, answer=lambda number: Reply()):
        self.most = self._now = 0
        self._answer, self._numbers, self._lock = answer, itertools.count(), threading.Lock()

    def __call__(self, request):
        with self._lock:
            number = next(self._numbers)
            self._now += 1
            self.most = max(self.most, self._now)
        time.sleep(0.3)
        with self._lock:
            self._now -= 1
        return self._answer(number)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ROLLOUTS", 2)


def record(count, experiment="run"):
    otel_rollout.init(experiment_name=experiment, shipper="external")
    ids = []
    for _ in range(count):
        with otel_rollout.rollout_trace_attr() as rollout:
            ids.append(rollout.id)
    return ids


def times_sent(receiver):
    return collections.Counter(span.trace_id for span in receiver.spans)


@pytest.mark.parametrize("files", [1, 16])
def test_a_slow_backend_gets_several_requests_at_once_within_the_bound(receiver, files):
    ids = [rollout_id for number in range(files) for rollout_id in record(32 // files, f"run-{number}")]
    receiver.default = backend = SlowBackend()
    assert cli("sync").exit_code == 0
    assert 1 < backend.most <= MAX_OVERLAP
    assert times_sent(receiver) == dict.fromkeys(ids, 1)


def test_a_batch_that_fails_among_others_goes_again_alone_and_before_its_annotations(receiver):
    ids = record(24)
    for rollout_id in ids:
        otel_rollout.annotate(rollout_id, label=1)
    receiver.default = SlowBackend(lambda number: Reply(503) if number in (4, 10) else Reply())
    assert cli("sync").exit_code == 0
    names = collections.defaultdict(list)
    for span in receiver.spans:
        names[span.trace_id].append(span.name)
    assert names == {rollout_id: ["rollout_trace", "annotate"] for rollout_id in ids}
    assert only_status()["backends"]["otlp"].items() >= {"delivered": 24, "pending": 0, "error": None}.items()


def test_flush_is_not_held_up_by_rollouts_that_keep_coming_after_it(receiver):
    receiver.default, stop = Reply(delay=0.1), threading.Event()

    def train():
        while not stop.wait(0.01):
            receive("more")

    with otel_rollout.rollout_trace_attr() as rollout:
        pass
    (trainer := threading.Thread(target=train)).start()
    try:
        otel_rollout.annotate(rollout.id, label=1)
        assert otel_rollout.flush(60)
    finally:
        stop.set(), trainer.join()
    assert times_sent(receiver)[rollout.id] == 2


def test_overlapping_batches_keep_within_a_byte_budget(receiver):
    os.environ["OTEL_ROLLOUT_OTLP_MAX_BYTES"] = "12KB"
    record(40)
    receiver.default = backend = SlowBackend()
    assert cli("sync").exit_code == 0
    assert backend.most > 1
    assert 6_000 < sum(len(request.data) for request in receiver.requests) <= 12_000


def test_an_exporter_that_is_not_thread_safe_gets_one_batch_at_a_time(receiver, monkeypatch):
    monkeypatch.setattr("otel_rollout_exporters.otlp.OTLPRolloutSpanExporter.thread_safe", False)
    record(8)
    receiver.default = backend = SlowBackend()
    assert cli("sync").exit_code == 0
    assert backend.most == 1


# The peak is read from /proc, since `ru_maxrss` starts from that of the parent.
PEAK_MB = """
import re, sys
from otel_rollout.cli import main
try:
    main(sys.argv[1:])
except SystemExit as exit:
    assert exit.code == 0
print(int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("arguments", [["sync"], ["sync", "--to", "otlp", "--all"]])
def test_large_rollouts_that_end_together_are_not_held_together(receiver, arguments):
    otel_rollout.init(shipper="external")
    for _ in range(50):
        with otel_rollout.rollout_trace_attr() as rollout:
            rollout.set(messages=[{"role": "user", "content": f"{turn} " + "line\n" * 20_000} for turn in range(30)])
    assert int(run_python(PEAK_MB, *arguments).stdout.split()[-1]) < 200
    assert len(receiver.traces()) == 50


@pytest.mark.parametrize(
    "failing",
    [
        "otel_rollout.journal.records.decompress",
        "otel_rollout.journal.stored_tapes.StoredTapes.read",
        "otel_rollout.journal.tokenizer_files.decoder_from_json",
    ],
)
def test_a_rollout_that_finds_no_memory_stays_for_a_later_sync(receiver, monkeypatch, tokenizer, failing):
    def no_memory(*_, **__):
        raise MemoryError

    otel_rollout.init(shipper="external", token2text=True, tokenizer=tokenizer)
    generate = otel_rollout.rollout_trace_op(lambda prompt_ids: {"token_ids": prompt_ids}, name="generate")
    generate(tokenizer.encode("pelican " * 100).ids)
    with monkeypatch.context() as short:
        short.setattr(failing, no_memory)
        failed = cli("sync")
    assert (failed.exit_code, receiver.spans) == (1, [])
    assert "MemoryError" in failed.stdout
    assert cli("sync").exit_code == 0
    assert "pelican " * 100 in str(receiver.spans[0].attributes)


def test_an_array_that_fits_in_no_request_is_marked_and_its_neighbours_arrive(receiver):
    otel_rollout.init(shipper="external")
    receive(np.zeros((4000, 48, 8), np.int32), after="kept")
    assert cli("sync").exit_code == 0
    inputs = receiver.spans[0].attributes["rollout.inputs"]
    assert "cut 1,536,000 numbers" in inputs
    assert "kept" in inputs
