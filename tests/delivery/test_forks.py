"""A fork that comes while another thread is in the middle of our work: a late import, starting a program, a flush."""

import pytest

from tests.support import environment
from tests.support.processes import run_python

# The other thread lingers in the named file, and the main thread forks as soon as it gets there.
PROGRAM = """
import faulthandler, os, sys, threading, time
import otel_rollout

is_importing = threading.Event()

def linger(event, arguments):
    if event == "exec" and arguments[0].co_filename.endswith(sys.argv[1]) and not is_importing.is_set():
        is_importing.set()
        time.sleep(0.5)

def work(step):
    generate = otel_rollout.rollout_trace_op(lambda prompt_ids: {"token_ids": [30]})
    with otel_rollout.rollout_trace_attr(0, step):
        generate([10, 20])
    assert otel_rollout.flush(120)

sys.addaudithook(linger)
thread = threading.Thread(target=work, args=(1,))
thread.start()
assert is_importing.wait(30)
if not (child := os.fork()):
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


@pytest.mark.parametrize("work", ["record_a_rollout", "make_a_helper"])
def test_a_child_that_is_forked_while_we_start_a_program_does_not_hold_us_up(receiver, work):
    program = """
    import os, subprocess, sys, threading, time
    import otel_rollout
    from otel_rollout.backends import PerProcess

    has_pipe, make_pipe = threading.Event(), os.pipe

    def linger_over_pipe():
        ends = make_pipe()
        if sys._getframe(1).f_globals is vars(subprocess):
            has_pipe.set()
            time.sleep(0.5)
        return ends

    def record_a_rollout():
        with otel_rollout.rollout_trace_attr(0, 1):
            pass

    def make_a_helper():
        PerProcess(lambda: subprocess.run(["true"])).get()

    otel_rollout.init()
    child_waits, parent_lives = os.pipe()
    os.pipe = linger_over_pipe
    thread = threading.Thread(target=globals()[sys.argv[1]])
    thread.start()
    assert has_pipe.wait(30)
    if not os.fork():
        # A data loader's worker lives as long as the training does.
        os.close(parent_lives)
        os._exit(len(os.read(child_waits, 1)))
    thread.join(30)
    print("held up" if thread.is_alive() else "done")
    os.close(parent_lives)
    """
    assert run_python(program, work, timeout=120).stdout == "done\n"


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


def test_a_child_does_not_wait_for_any_lock_that_another_thread_held_at_the_fork(receiver):
    # The other threads stop once under each lock, the standard library's too, and the main thread then forks.
    program = r"""
    import faulthandler, linecache, os, queue, re, threading
    import otel_rollout

    # These stops and the tracing make an import take longer than a fork would wait.
    otel_rollout._forks._LONGEST_WAIT_SECONDS = 120
    stops, places, entering = queue.SimpleQueue(), set(), set()
    takes_a_lock = re.compile(r" *(with [\w.]+:|[\w.]+acquire\(\))").match

    def stop_inside_locks(frame, event, _):
        place = (frame.f_code.co_filename, frame.f_lineno)
        if frame in entering:
            entering.remove(frame)
            stops.put(forked := queue.SimpleQueue())
            try:
                # A fork may rightly wait for this thread.
                forked.get(timeout=0.3)
            except queue.Empty:
                pass
        if event == "line" and place not in places and takes_a_lock(linecache.getline(*place)):
            places.add(place)
            entering.add(frame)
        return stop_inside_locks

    def work(step):
        otel_rollout.log_batch([dict(input_ids=[[10, 20, 30]], loss_mask=[[0, 0, 1]])], step)
        with otel_rollout.rollout_trace_attr(1, step) as rollout:
            otel_rollout.rollout_trace_op(lambda prompt_ids: {"token_ids": [30]})([10, 20])
        otel_rollout.annotate(rollout.id, reward=1.0)
        assert otel_rollout.flush(120)

    def work_and_say_so():
        try:
            work(0)
        finally:
            stops.put(None)

    threading.settrace(stop_inside_locks)
    threading.Thread(target=work_and_say_so).start()
    children = []
    while forked := stops.get():
        if not (child := os.fork()):
            threading.settrace(None)
            faulthandler.dump_traceback_later(120, exit=True)
            work(len(children) + 1)
            os._exit(0)
        children.append(child)
        forked.put(True)
    assert not any([os.waitpid(child, 0)[1] for child in children])
    print(len(children), *sorted(places), sep="\n")
    """
    done = run_python(program)
    forks = int(done.stdout.split()[0])
    assert "tempfile.py" in done.stdout
    assert len(receiver.traces()) == 2 * (forks + 1), done.stderr


@pytest.mark.parametrize("function", ["files.decode", "GroupSampler.admits"])
def test_a_child_does_not_wait_for_a_lock_that_another_thread_held_at_the_fork(receiver, function):
    # The first function runs in `flush`, and the second in `log_batch`.
    program = f"""
    import faulthandler, os, threading, time
    import otel_rollout
    from otel_rollout.journal import files
    from otel_rollout.tracing.sampling import GroupSampler

    is_inside, function = threading.Event(), {function}

    def linger(*arguments):
        if not is_inside.is_set():
            is_inside.set()
            time.sleep(0.5)
        return function(*arguments)

    def work(step):
        otel_rollout.log_batch([dict(input_ids=[[10, 20, 30]], loss_mask=[[0, 0, 1]])], step)
        assert otel_rollout.flush(60)

    {function} = linger
    thread = threading.Thread(target=work, args=(1,))
    thread.start()
    assert is_inside.wait(30)
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(60, exit=True)
        work(2)
        os._exit(0)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
    """
    done = run_python(program, timeout=120)
    assert len(receiver.traces()) == 2, done.stderr
