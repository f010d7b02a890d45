"""The process that we live in: its forks, its signals, and the processors that it may use."""

from __future__ import annotations

import _thread
import atexit
import ctypes
import math
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from miopen_py.errors import reraise_interruption, tolerating

T = TypeVar("T")

# PyTorch obeys the first of these that is set.
THREAD_VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_LIBRARY = re.compile(r"/\S*/lib[gi]?omp[^/\s]*\.so\S*")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe(lock: T) -> T:
    """This `Lock` or `RLock`, which a forked child finds free even if another thread held it.

    It is not wrapped: a signal could leave a lock held that has an `__enter__` written in Python.
    """
    _locks.add(lock)
    return lock


def _free_locks() -> None:
    _unfinished.clear()
    for lock in _locks:
        if not (hasattr(lock, "_is_owned") and lock._is_owned()):
            lock._at_fork_reinit()


# Other threads' forks wait while this is held: a child could not finish an import or a compile.
no_fork = fork_safe(threading.RLock())

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
    )
    os.register_at_fork(after_in_child=_free_locks)


# A lock for each piece of work on a thread of its own, held until that ends.
_unfinished: set[Any] = set()
_EXIT_WAIT_S = 2.0


@atexit.register
def _await_unfinished() -> None:
    """A write whose caller was interrupted gets time to end. LLVM must never be unloaded under a compile."""
    for done in list(_unfinished):
        done.acquire(timeout=_EXIT_WAIT_S)
    with no_fork:
        pass


def uninterrupted(work: Callable[[], T]) -> T:
    """Do work that must not stop halfway. An exception from a signal handler ends only the wait for it."""
    handles_signals = threading.get_ident() == threading.main_thread().ident
    outcome = on_new_thread(work) if handles_signals else []
    return outcome[0] if outcome else work()


def on_new_thread(work: Callable[[], T]) -> list[T]:
    """A list of the result, or an empty one if the system has no thread to give."""
    results: list[T] = []
    errors: list[BaseException] = []
    ids, done = [], threading.Lock()

    def run() -> None:
        try:
            _unfinished.add(done)
            ids.append(threading.get_native_id())
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            _unfinished.discard(done)
            done.release()

    done.acquire()
    try:
        _thread.start_new_thread(run, ())  # `threading.Thread` cannot be interrupted safely as it starts
    except RuntimeError as error:
        reraise_interruption(error)
        return []
    done.acquire()
    # No one who counts the process's threads should see it. Under gevent, it never was one.
    task, deadline = f"/proc/self/task/{ids[0]}", time.monotonic() + 1
    while ids[0] != threading.get_native_id() and exists(task) and time.monotonic() < deadline:
        time.sleep(2e-5)
    if errors:
        raise errors.pop()
    return results


# In a tuning worker: the modules of the program that it works for.
parents_modules: set[str] = set()


def is_imported(module: str) -> bool:
    """By the user's program."""
    return sys.modules.get(module) is not None or module in parents_modules


def usable_cpus() -> set[int]:
    """The CPUs of this process, even where OpenMP has pinned the calling thread to one of its places."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    mask = os.sched_getaffinity(0)
    places = _openmp_places() if any(name in os.environ for name in _BINDING_VARIABLES) else []
    return mask.union(*places) if mask in places else mask


def _openmp_places() -> list[set[int]]:
    places = []
    with tolerating(OSError, AttributeError):
        for path in set(_OPENMP_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace"))):
            openmp = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
            for place in range(openmp.omp_get_num_places()):
                cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, cpus)
                places.append(set(cpus))
    return places


@contextmanager
def unpinned() -> Iterator[None]:
    """Threads and processes that start in this block may use all of `usable_cpus`."""
    usable = usable_cpus()
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else usable
    if mask == usable:
        yield
        return
    try:
        os.sched_setaffinity(0, usable)
        yield
    finally:
        os.sched_setaffinity(0, mask)


def default_threads(environ: Mapping[str, str] = os.environ) -> int:
    """The number of threads that PyTorch uses or would use, within the container's quota."""
    asked = _asked_threads(environ)
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    # PyTorch has read the variables that the process began with, and `set_num_threads` overrules them.
    if torch_threads is not None and asked in (None, _ASKED_AT_IMPORT):
        threads = torch_threads()
    else:
        threads = min(asked or sys.maxsize, len(set(map(_core_of, usable_cpus()))))
    return min(threads, cpu_quota() or threads)


def _asked_threads(environ: Mapping[str, str]) -> int | None:
    # OpenMP takes a list, with a count for each level of nesting.
    counts = (
        re.match(r"\s*\+?0*([1-9][0-9]{0,8})\s*(,|$)", environ.get(name, "")) for name in THREAD_VARIABLES
    )
    return next((int(count[1]) for count in counts if count), None)


_ASKED_AT_IMPORT = _asked_threads(os.environ)


@cache
def _core_of(cpu: int) -> str:
    """The same for the hardware threads of one core."""
    return _text(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or str(cpu)


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """The CPUs' worth of time that the strictest of a process's control groups allows, rounded up."""
    quotas = []
    for group in _cpu_groups(process):
        limit = _text(group / "cpu.max") or " ".join(
            _text(group / f"cpu.cfs_{part}_us") for part in ("quota", "period")
        )
        if match := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", limit):
            quotas.append(math.ceil(int(match[1]) / int(match[2])))
    return min(quotas, default=None)


def _cpu_groups(process: Path) -> Iterator[Path]:
    """The directories of its groups and of their ancestors, in either version of the hierarchy."""
    memberships = re.findall(r"^\d+:((?:[^:]*,)?cpu(?:,[^:]*)?|):(.*)$", _text(process / "cgroup"), re.M)
    groups = {"cgroup" if controllers else "cgroup2": Path(path) for controllers, path in memberships}
    mounts = re.findall(
        r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", _text(process / "mountinfo"), re.M
    )
    for root, mount, version, options in mounts:
        if version in groups and (version == "cgroup2" or "cpu" in options.split(",")):
            # A container may see only its own part of the hierarchy.
            inside = groups[version].relative_to(root) if groups[version].is_relative_to(root) else Path()
            yield from (Path(mount, group) for group in (inside, *inside.parents))


def exists(path: str | Path) -> bool:
    """`os.path.exists` would take a signal handler's `TimeoutError` for a no."""
    return os.access(path, os.F_OK, effective_ids=os.access in os.supports_effective_ids)


def _text(path: Path) -> str:
    with tolerating(OSError):
        return path.read_text(errors="replace").strip()
    return ""
