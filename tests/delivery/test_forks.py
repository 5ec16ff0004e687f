"""A fork that comes while another thread is in the middle of one of our late imports."""

import pytest

from tests.support import environment
from tests.support.processes import run_python

# The other thread lingers in the named file, and the main thread forks as soon as it gets there.
PROGRAM = """
import faulthandler, os, sys, threading, time
import otel_rollout

is_importing, has_forked = threading.Event(), False

def linger(event, arguments):
    if event == "exec" and arguments[0].co_filename.endswith(sys.argv[1]) and not is_importing.is_set():
        is_importing.set()
        time.sleep(0.5)

def work(step):
    generate = otel_rollout.rollout_trace_op(lambda prompt_ids: {"token_ids": [30]})
    with otel_rollout.rollout_trace_attr(0, step):
        # The imports are over by now. This keeps the fork from landing anywhere later.
        while not has_forked:
            time.sleep(0.01)
        generate([10, 20])
    assert otel_rollout.flush(120)

sys.addaudithook(linger)
thread = threading.Thread(target=work, args=(1,))
thread.start()
assert is_importing.wait(30)
child = os.fork()
has_forked = True
if not child:
    faulthandler.dump_traceback_later(120, exit=True)
    work(2)
    os._exit(0)
thread.join()
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("file_name", ["tracing/session.py", "otlp/settings.py", "templates/learning.py"])
def test_a_child_that_is_forked_during_an_import_still_traces(receiver, file_name):
    env = {"OTEL_ROLLOUT_TOKENIZER": str(environment.model_directory()), "OTEL_ROLLOUT_TOKEN2TEXT": "true"}
    done = run_python(PROGRAM, file_name, env=env)
    assert len(receiver.traces()) == 2, done.stderr
    assert "Exception ignored" not in done.stderr


def test_a_fork_and_a_thread_that_holds_the_logging_lock_do_not_wait_for_each_other():
    program = """
    import logging, os, threading, time
    import otel_rollout

    otel_rollout._forks._LONGEST_WAIT_SECONDS = 0.2
    is_configuring = threading.Event()

    def configure():
        # This is what `logging.config.dictConfig` does while it imports a handler's module.
        with logging._lock:
            is_configuring.set()
            time.sleep(0.5)
            otel_rollout.ConfigError

    threading.Thread(target=configure).start()
    is_configuring.wait()
    if not os.fork():
        os._exit(0)
    print("forked")
    """
    assert run_python(program, timeout=60).stdout == "forked\n"
