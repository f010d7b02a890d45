"""Signals, forks and the count of processors."""

import functools
import signal
import threading

import pytest

import processes
from miopen_py import system
from miopen_py.errors import tolerating


def plain(number, frame):
    raise TimeoutError


def forgetful(number, frame):
    del number, frame
    raise TimeoutError


def once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    plain(None, None)


class Deadline:
    def __call__(self, *arguments):
        raise TimeoutError


@pytest.fixture
def install():
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


@pytest.mark.parametrize("handler", [plain, forgetful, once, Deadline(), functools.partial(plain)])
@pytest.mark.parametrize("converted", [False, True])
def test_a_handlers_exception_is_never_tolerated(install, handler, converted):
    install(handler)
    with pytest.raises(TimeoutError), tolerating(Exception):
        try:
            signal.raise_signal(signal.SIGUSR1)
        except OSError:
            if converted:
                raise ValueError from None
            raise


def test_other_exceptions_are_even_while_the_caller_handles_a_timeout(install):
    def failing():
        with tolerating(OSError):
            raise TimeoutError
        return "went on"

    install(plain)
    try:
        signal.raise_signal(signal.SIGUSR1)
    except TimeoutError:
        outcome = failing()
    assert outcome == "went on"


def test_uninterrupted_work_ends_although_its_caller_has_left(install):
    install(plain)
    left, ended = threading.Event(), threading.Event()

    def work():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        left.wait(60)
        ended.set()

    with pytest.raises(TimeoutError):
        system.uninterrupted(work)
    assert not ended.is_set()
    left.set()
    assert ended.wait(60)


def test_a_child_inherits_no_other_threads_lock():
    script = """
        import os, threading
        from miopen_py.system import fork_safe
        *theirs, own = map(fork_safe, [threading.Lock(), threading.RLock(), threading.RLock()])
        holder = threading.Thread(target=lambda: [lock.acquire() for lock in theirs])
        holder.start(), holder.join()
        with own:
            child = os.fork()
        if child:
            os.waitpid(child, 0)
        print(*[lock.acquire(blocking=False) for lock in (*theirs, own)], flush=True)
    """
    assert processes.run(script).splitlines() == ["True True True", "False False True"]


@pytest.mark.parametrize(
    ("membership", "mount", "files", "expected"),
    [
        (
            "0::/a/b/c",
            "/ - cgroup2 cgroup2 rw",
            {"a/cpu.max": "250000 100000", "a/b/c/cpu.max": "max 100000"},
            3,
        ),
        ("0::/a/b", "/ - cgroup2 cgroup2 rw", {"cpu.max": "800000 100000", "a/b/cpu.max": "50000 100000"}, 1),
        ("0::/a", "/ - cgroup2 cgroup2 rw", {"a/cpu.max": "max 100000", "z/cpu.max": "1 1"}, None),
        (
            "4:cpuset:/z\n3:cpu,cpuacct:/docker/x/job",
            "/docker/x - cgroup cgroup rw,cpu,cpuacct",
            {"cpu.cfs_quota_us": "-1", "job/cpu.cfs_quota_us": "4000", "job/cpu.cfs_period_us": "2000"},
            2,
        ),
    ],
)
def test_the_strictest_quota_on_the_way_to_the_root_counts(tmp_path, membership, mount, files, expected):
    root, kind = mount.split(" ", 1)
    files = {f"groups/{name}": text for name, text in files.items()}
    files |= {"cgroup": membership, "mountinfo": f"37 36 0:33 {root} {tmp_path}/groups rw shared:9 {kind}"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.cpu_quota(tmp_path) == expected


def test_hardware_threads_of_a_core_count_once(monkeypatch):
    monkeypatch.setattr(system.processors, "usable_cpus", lambda: set(range(8)))
    monkeypatch.setattr(system.processors, "_core_of", lambda cpu: cpu % 4)
    monkeypatch.setattr(system.processors, "cpu_quota", lambda: None)
    counts = [system.default_threads({"OMP_NUM_THREADS": text}) for text in ("99", "3", " 3,2")]
    assert counts == [4, 3, 3]
    assert system.default_threads({"OMP_NUM_THREADS": "99", "MKL_NUM_THREADS": "3"}) == 3
    monkeypatch.setattr(system.processors, "cpu_quota", lambda: 2)
    assert system.default_threads({"OMP_NUM_THREADS": "99"}) == 2
