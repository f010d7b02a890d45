"""Tuning from real scripts, which get interrupted and killed."""

import os
import signal
import subprocess

import pytest

import miopen_py as mi
import processes
import toys
from processes import is_gone, wait_for

SCRIPT = """
    import os, sys, time
    import miopen_py as mi, toys

    def stall(x, y, workspace, marker=sys.argv[2]):
        with open(marker + ".part", "w") as file:
            file.write(str(os.getpid()))
        os.replace(marker + ".part", marker)
        time.sleep(3600)

    class InMain(toys.solver("Base", 0.9)):
        pass

    print("the script ran", flush=True)
    handle = toys.handle(InMain, toys.solver("Stalls", body=stall), db=sys.argv[1])
    try:
        mi.tune(toys.Axpy(), handle, timeout_s=3000)
    except KeyboardInterrupt as interruption:
        print(interruption)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_tuner_keeps_finished_trials_and_leaves_no_worker(how, tmp_path):
    db, marker = tmp_path / "find.db", tmp_path / "worker.pid"
    enable_sigint = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    tuner = processes.start(enable_sigint, SCRIPT, arguments=[db, marker])
    wait_for(lambda: marker.exists() or tuner.poll() is not None)
    os.kill(tuner.pid, how)
    output, errors = tuner.communicate(timeout=60)
    assert output.count("the script ran") == 1, errors
    assert ("Interrupted with 1 to go" in output) == (how == signal.SIGINT)
    wait_for(lambda: is_gone(int(marker.read_text())))

    handle = toys.handle(type("InMain", (toys.solver("Base", 0.9),), {}), db=db)
    assert [trial.solver for trial in handle.engine.store.trials(toys.Axpy().key).values()] == ["InMain"]
    assert mi.find_convolution(toys.Axpy(), handle).source == "wti"


def test_a_forked_child_does_not_keep_a_killed_parents_worker_alive():
    script = """
        import os, sys, time, miopen_py as mi, toys
        handle = toys.handle(toys.solver("Only", 0.9), mode="hybrid")
        mi.find_convolution(toys.Axpy(), handle)
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        print(handle._worker._process.child.pid, flush=True)
        time.sleep(3600)
    """
    with processes.start(script, stdin=subprocess.PIPE) as parent:  # the child lives until stdin closes
        worker = int(parent.stdout.readline())
        parent.kill()
        wait_for(lambda: is_gone(worker))
