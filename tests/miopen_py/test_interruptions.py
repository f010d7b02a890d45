"""A signal handler raises at each point of the library in turn: the caller sees it, and nothing is spoilt."""

import inspect
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import miopen_py as mi
import toys
from processes import ROOT
from toys import Axpy, solver

pytestmark = pytest.mark.filterwarnings("error")
OURS = tuple(str(ROOT / package) for package in ("miopen_py", "solvers", "finddb"))


class Deadline(Exception):
    pass


@pytest.fixture(params=[TimeoutError, Deadline, KeyboardInterrupt])
def kind(request):
    def handler(number, frame):
        raise request.param("interrupted")

    earlier = signal.signal(signal.SIGUSR1, handler)
    yield request.param
    signal.signal(signal.SIGUSR1, earlier)


def interrupt(work, kind, done, files=OURS):
    """At the first call or return in our code that is not in `done`. False once there is none.

    These are where Python runs handlers, besides the ends of loops.
    """
    fired = []

    def profile(frame, event, argument):
        place = (frame.f_code, frame.f_lasti)
        if (
            event not in ("call", "c_return")
            or place in done
            or not frame.f_code.co_filename.startswith(files)
        ):
            return
        # Python ignores an exception in `__del__`, or in a generator that is being discarded.
        if frame.f_code.co_name != "__del__" and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            done.add(place)
            fired.append(place)
            signal.raise_signal(signal.SIGUSR1)

    try:
        sys.setprofile(profile)
        work()
    except kind as error:
        assert error.args == ("interrupted",)
    else:
        assert not fired, "swallowed"
    finally:
        sys.setprofile(None)
    return bool(fired)


@pytest.mark.parametrize("in_memory", [False, True])
def test_lookups_and_first_calls(kind, in_memory, tmp_path):
    handle = toys.handle(
        solver("Fast", 0.9), solver("Slow", 0.5), db=":memory:" if in_memory else tmp_path / "db"
    )
    done = set()
    for length in itertools.count(1, 2):
        recorded, untuned = Axpy(length), Axpy(length + 1)
        toys.record(handle, recorded, ("Slow", 1.0), ("Fast", 2.0))

        def work(problems=(recorded, untuned)):
            solutions = [mi.find_convolution(problem, handle) for problem in problems]
            for solution in solutions:
                toys.run_right(solution, solution.problem.length)
            assert [solution._running.solver.name for solution in solutions] == ["Slow", "Fast"]

        if not interrupt(work, kind, done):
            break
        work()
    assert len(done) > 100
    assert mi.explain(Axpy(1), handle).source == "find-db"


def test_writes(kind, tmp_path):
    handle, done = toys.handle(solver("Tuned"), db=tmp_path / "db"), set()
    for length in itertools.count(1):
        if not interrupt(lambda n=length: toys.record(handle, Axpy(n), ("Tuned", 1.0)), kind, done):
            break
    assert len(done) > 20
    other = threading.Thread(target=toys.record, args=[handle, Axpy(0), ("Tuned", 1.0)])
    other.start(), other.join(60)
    assert mi.find_convolution(Axpy(0), handle.replace()).source == "find-db"


def test_kernels_and_their_threads(kind):
    handle, done = mi.Handle(db=":memory:", threads=2, accuracy="strict"), set()
    for size in itertools.count(24):
        problem = mi.ConvProblem(n=1, c=size, k=32, size=(24, 24), filter=1)

        def work(problem=problem):
            x, w = np.ones(problem.x_shape, np.float32), np.ones(problem.w_shape, np.float32)
            solution = mi.find_convolution(problem, handle)
            assert (solution.bind(w)(x) == problem.c).all()
            assert solution._running.solver.name == solution.solver != "CpuNaive"

        if not interrupt(
            work, kind, done, (str(ROOT / "solvers/cpu/jit"), str(ROOT / "miopen_py/execution"))
        ):
            break
        work()
    assert len(done) > 50


def test_a_timeout_while_tuning_blames_no_solver(kind):
    def stall(*operands):
        os.kill(os.getppid(), signal.SIGUSR1)
        time.sleep(60)

    handle = toys.handle(solver("Patient", 0.9, body=stall), mode="hybrid")
    with pytest.raises(kind, match="interrupted"):
        mi.find_convolution(Axpy(), handle)
    assert handle.engine.store.trials(Axpy().key) == {}
    assert handle._worker._process is None
