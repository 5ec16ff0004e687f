"""Model calls that only their servers record, in processes whose clocks are minutes apart."""

import contextlib
import itertools
import json
import os
import subprocess

import pytest

import otel_rollout
from tests.conversation.calls import assistant, kinds, system, texts, traced, user
from tests.support.processes import python_command

SERVER = """
    import json, sys, time, otel_rollout
    from opentelemetry import context, propagate, trace
    from opentelemetry.sdk.trace import TracerProvider

    real = time.time_ns
    time.time_ns = lambda: real() + int(sys.argv[1]) * 10**9
    trace.set_tracer_provider(TracerProvider())
    otel_rollout.init(backend="otlp")
    generate = otel_rollout.rollout_trace_op(lambda messages: said, name="generate", kind="llm")
    for line in sys.stdin:
        headers, messages, said = json.loads(line)
        if sys.argv[2] == "resume":
            with otel_rollout.resume(headers):
                generate(messages)
        else:
            token = context.attach(propagate.extract(headers))
            with trace.get_tracer("web").start_as_current_span("POST", start_time=time.time_ns()):
                generate(messages)
            context.detach(token)
        print(flush=True)
    assert otel_rollout.flush(timeout=120)
"""
RULES, ROOMS = system("You explore."), ["A hall.", "A cellar.", "A cellar.", "A garden."]


@contextlib.contextmanager
def servers(way_in):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        started = [subprocess.Popen(python_command(SERVER, skew, way_in), **pipes) for skew in (300, -300, 0)]
        in_turn = itertools.cycle(list(map(stack.enter_context, started)))

        def ask(messages, said):
            server = next(in_turn)
            print(json.dumps([otel_rollout.inject(), messages, said]), file=server.stdin, flush=True)
            assert server.stdout.readline()
            return assistant(said)

        yield ask
    assert [server.returncode for server in started] == [0, 0, 0]


@pytest.mark.parametrize("way_in", ["resume", "stock propagators"])
def test_turns_stand_in_the_order_in_which_the_loop_asked_for_them(shared_receiver, journal, way_in):
    os.environ.update(shared_receiver.env())
    otel_rollout.init(backend="otlp")
    with servers(way_in) as ask:
        with otel_rollout.rollout_trace_attr(step=1) as without_history:
            for number, room in enumerate(ROOMS):
                ask([RULES, user(room)], f"go {number}")
                traced(None, name="step", kind="env")
        with otel_rollout.rollout_trace_attr(step=2) as asked_again:
            ask([RULES, user(ROOMS[0])], "first try")
            ask([RULES, user(ROOMS[0])], "second try")
    assert otel_rollout.flush(timeout=120)
    turns = [text for number, room in enumerate(ROOMS) for text in (room, f"go {number}")]
    for rollouts in map(otel_rollout.load, (journal, shared_receiver.directory)):
        assert texts(rollouts.get(without_history.id)) == ["You explore.", *turns]
        assert texts(rollouts.get(asked_again.id)) == ["You explore.", ROOMS[0], "second try"]
        assert kinds(rollouts.get(asked_again.id)) == ["policy", "discarded"]
