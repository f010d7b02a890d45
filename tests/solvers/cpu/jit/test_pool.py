import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import miopen_py as mi
import processes
from solvers.cpu.jit import pool
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.program import FIRST, OUT, LaunchList, Program, Stage
from solvers.cpu.jit.records import Task

PYTORCH_AT_WORK = "import torch; torch.set_num_threads(2); torch.ones(1 << 20).sum()"
CONVOLUTION = """
    import os, threading
    import numpy as np
    import miopen_py as mi
    problem = mi.ConvProblem(n=2, c=32, k=32, size=(40, 40), filter=3)
    solution = mi.find_convolution(problem, mi.Handle(db=":memory:", threads=2))
    x, w = np.ones(problem.x_shape, np.float32), np.ones(problem.w_shape, np.float32)
    def is_right():
        return np.allclose(solution(x, w), 288, rtol=1e-4)
    def threads():
        return len(os.listdir("/proc/self/task"))
"""


@pytest.fixture(autouse=True)
def large_teams(monkeypatch):
    """Teams of their whole size, however few CPUs there are."""
    monkeypatch.setattr(pool, "usable_cpus", lambda: range(64))
    monkeypatch.setattr(pool, "cpu_quota", lambda: 1)
    monkeypatch.setattr(pool, "_pools", {})


def add_mirrored(k, count):
    """out[i] += first[count - 1 - i] + 1, so a stage needs all of the one before."""
    task = k.arguments(Task)
    out, first = task.buffer(OUT, "word"), task.buffer(FIRST, "word")
    out.set_word(task.number, out.word(task.number) + first.word(count - 1 - task.number) + 1)


def check_scratch(k):
    """Counts the tasks whose scratch was not left by the task that they are told left it."""
    task = k.arguments(Task)
    with k.when((task.previous >= 0) & ~k.equal(task.scratch.word(0), task.previous)):
        task.buffer(OUT).atomic_update("add", 0, 1)
    task.scratch.set_word(0, task.number)
    task.buffer(OUT).atomic_update("add", 1, 1)


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("tasks", [1, 3, 1000])
def test_a_launch_list_runs_each_task_once_and_in_stages(make_bench, threads, tasks):
    runtime = make_bench(threads=threads).ctx.target.runtime
    program = Program(runtime, [Stage(routine(add_mirrored, tasks), (), tasks)])
    arrays = [np.arange(tasks), *(np.zeros(tasks, np.int64) for _ in range(6))]
    replay = LaunchList(
        [launch for a, b in itertools.pairwise(arrays) for launch in program.launches(a, a, b, a)]
    )
    for repeat in range(100):
        arrays[0][:] = np.arange(tasks) * repeat
        for array in arrays[1:]:
            array.fill(0)
        replay()
        assert np.array_equal(arrays[-1], arrays[0] + 6)


def test_a_task_knows_which_one_last_used_its_scratch(make_bench):
    runtime = make_bench(threads=4).ctx.target.runtime
    program = Program(runtime, [Stage(routine(check_scratch), (), 500)] * 4, scratch_bytes=8)
    counts = np.zeros(2, np.int64)
    for _ in range(50):
        program(counts, counts, counts, counts)
    assert counts.tolist() == [0, 50 * 4 * 500]


def test_many_threads_each_get_their_own_answer():
    problem = mi.ConvProblem(n=2, c=32, k=48, size=(30, 30), filter=3, pad=1)
    solution = mi.find_convolution(problem, mi.Handle(db=":memory:", threads=2))
    together = threading.Barrier(8)

    def worst_error(seed):
        inputs = problem.sample(np.random.default_rng(seed))
        expected = problem.reference(inputs)["out"]
        together.wait()
        errors = (np.abs(solution(inputs["x"], inputs["w"]) - expected).max() for _ in range(30))
        return max(errors) / np.abs(expected).max()

    with ThreadPoolExecutor(8) as executor:
        assert max(executor.map(worst_error, range(8))) < 1e-4


@pytest.mark.parametrize("prelude", ["", PYTORCH_AT_WORK], ids=["alone", "pytorch"])
def test_a_child_forked_during_a_call_gets_workers_of_its_own(prelude):
    forks = """
        assert is_right()
        def keep_busy():
            while True:
                solution(x, w)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                os._exit(0 if is_right() and threads() == 2 else 1)
            print(os.waitpid(child, 0)[1])
    """
    # The script also has to exit cleanly while a daemon thread is inside a kernel.
    assert processes.run(prelude, CONVOLUTION, forks).split() == ["0"] * 5


def test_a_child_of_pytorch_may_be_the_first_to_convolve():
    fork = """
        import os, sys
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1] > 0)
    """
    assert processes.run(PYTORCH_AT_WORK, fork, CONVOLUTION, "print(is_right())").split() == ["True"]


def test_beside_pytorch_no_threads_are_added():
    counts = "before = threads(); print(is_right(), threads() - before)"
    assert processes.run(PYTORCH_AT_WORK, CONVOLUTION, counts).split() == ["True", "0"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="OpenMP spins only with a CPU for each thread")
def test_our_own_workers_take_over_when_pytorchs_threads_have_to_share_a_core():
    script = """
        everywhere = os.sched_getaffinity(0)
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {min(everywhere)})
        pool = mi.Handle(db=":memory:", threads=2).target.runtime.pool
        print(any(is_right() and pool._workers is not None for _ in range(200)))
    """
    environment = processes.environment(OMP_WAIT_POLICY="active")
    assert processes.run(PYTORCH_AT_WORK, CONVOLUTION, script, env=environment).split() == ["True"]


def test_pytorchs_threads_are_not_started_for_it():
    fork = """
        import signal
        assert is_right()
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit(int(torch.ones(1 << 20).sum() != 1 << 20))
        print(os.waitpid(child, 0)[1])
    """
    assert processes.run("import torch; torch.set_num_threads(2)", CONVOLUTION, fork).split() == ["0"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_openmps_binding_confines_neither_our_threads_nor_the_tuning_worker():
    script = """
        assert is_right() and len(os.sched_getaffinity(0)) < len(everywhere)
        handle = mi.Handle(db=":memory:")
        handle._worker.start()
        started = [max(map(int, os.listdir("/proc/self/task"))), handle._worker._process.child.pid]
        print(handle.threads == min(torch.get_num_threads(), mi.system.cpu_quota() or 1024))
        print(*[os.sched_getaffinity(one) == everywhere for one in started])
        print(os.sched_getaffinity(0) != everywhere)
    """
    prelude = "import os; everywhere = os.sched_getaffinity(0); import torch"
    environment = processes.environment(OMP_PROC_BIND="CLOSE")
    assert processes.run(prelude, CONVOLUTION, script, env=environment).split() == ["True"] * 4


@pytest.mark.parametrize("prelude", ["import torch", PYTORCH_AT_WORK], ids=["own threads", "pytorch's"])
def test_every_thread_flushes_to_zero_as_the_caller_does(prelude):
    script = """
        solution = mi.find_convolution(problem, mi.Handle(db=":memory:", threads=2, accuracy="strict"))
        x, w, tiny = x * 1e-30, w * 1e-12, torch.full((1 << 20,), 1e-42)
        for flush in (False, True, False, True):
            torch.set_flush_denormal(flush)
            print(*{(solution(x, w).view(np.int32) != 0).mean() for _ in range(5)})
        torch.set_flush_denormal(False)
        print(float((tiny * 2).view(torch.int32).bool().all()))
    """
    assert processes.run(prelude, CONVOLUTION, script).split() == ["1.0", "0.0", "1.0", "0.0", "1.0"]


def test_an_interrupted_growth_of_scratch_leaves_the_team_valid(make_bench, monkeypatch):
    runtime = make_bench(threads=7).ctx.target.runtime  # a pool whose scratch no other test has grown
    small, large = (Program(runtime, [Stage(routine(check_scratch), (), 50)], size) for size in (8, 1 << 26))
    counts = np.zeros(2, np.int64)
    small(counts, counts, counts, counts)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            pool, "_advise_huge_pages", lambda memory: signal.default_int_handler(signal.SIGINT, None)
        )
        large(counts, counts, counts, counts)
    small(counts, counts, counts, counts)
    assert counts.tolist() == [0, 100]


def test_without_executable_memory_one_sentence_says_so():
    script = """
        import ctypes, warnings
        warnings.simplefilter("error")
        if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, for this process alone
            raise SystemExit(print("unsupported"))
        try:
            is_right()
        except mi.Error as error:
            print(error)
    """
    if (output := processes.run(CONVOLUTION, script)) == "unsupported\n":
        pytest.skip("needs Linux 6.3")
    assert "forbidden to make memory executable" in output
    assert output.count("\n") == 1


def test_llvms_openmp_threads_are_shared_too():
    if not (found := list(Path("/usr/lib").glob("*/libomp.so.5"))):
        pytest.skip("needs LLVM's libomp")
    script = """
        from solvers.cpu.jit import openmp
        print(openmp.started(2))
        torch.ones(1 << 20).sum()
        before = threads()
        print(type(openmp.started(2)).__name__, openmp.started(3), is_right(), threads() - before)
    """
    env = processes.environment(LD_PRELOAD=str(found[0]), OMP_NUM_THREADS="2")
    assert (
        processes.run("import torch", CONVOLUTION, script, env=env).split()
        == "None _Llvm None True 0".split()
    )
