"""The Python half of the thread pool: lends each call a team of threads with scratch memory."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import threading
from ctypes import c_int64, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

from solvers.cpu.jit import scheduler
from solvers.cpu.jit.cache import KernelCache

_NativeCall = ctypes.CFUNCTYPE(None, c_void_p)  # releases the GIL
_HUGE_PAGE = 2 << 20
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's process flags


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _function_address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


class _Team:
    """The shared state and the scratch memory of some threads. It serves one call at a time."""

    def __init__(self, threads: int, cache: KernelCache) -> None:
        self.threads = threads
        words = scheduler.FIRST_MEMBER + threads * scheduler.MEMBER_WORDS
        # Never freed, since workers read it for as long as the process lives.
        memory = _python_api("PyMem_RawCalloc", c_void_p, c_size_t, c_size_t)(words + 16, 8)
        self._address = memory + -memory % 128
        self._state = (c_int64 * words).from_address(self._address)
        self._state[scheduler.THREADS] = threads
        self._state[scheduler.YIELD] = _function_address(ctypes.CDLL(None).sched_yield)
        self._lead = _NativeCall(cache.address(scheduler.LEAD))
        self._scratch_bytes = -1

    def run(self, launches: int, buffers: int, scratch_bytes: int) -> None:
        if scratch_bytes > self._scratch_bytes:
            self._grow_scratch(scratch_bytes)
        self._state[scheduler.LAUNCHES] = launches
        self._state[scheduler.BUFFERS] = buffers
        self._lead(self._address)

    def _member(self, rank: int) -> int:
        return scheduler.FIRST_MEMBER + rank * scheduler.MEMBER_WORDS

    def _grow_scratch(self, least: int) -> None:
        each = least + -least % mmap.PAGESIZE
        self._scratch = mmap.mmap(-1, self.threads * each + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._scratch))
        _advise_huge_pages(self._scratch)
        for rank in range(self.threads):
            self._state[self._member(rank) + scheduler.SCRATCH] = start + -start % _HUGE_PAGE + rank * each
        self._scratch_bytes = each


def _advise_huge_pages(memory: mmap.mmap) -> None:
    """Small pages lie anywhere, so blocks that were sized to fit the L2 cache would collide in it."""
    try:
        memory.madvise(mmap.MADV_HUGEPAGE)
    except (AttributeError, OSError):
        return  # this system has none


class _WorkerTeam(_Team):
    """A team with workers of its own. They never enter Python, so they cannot hold up its exit."""

    def __init__(self, threads: int, cache: KernelCache) -> None:
        super().__init__(threads, cache)
        state = self._state
        state[scheduler.ACQUIRE] = _function_address(ctypes.pythonapi.PyThread_acquire_lock)
        state[scheduler.RELEASE] = _function_address(ctypes.pythonapi.PyThread_release_lock)
        for rank in range(1, threads):
            member = self._member(rank)
            lock = _python_api("PyThread_allocate_lock", c_void_p)()
            _python_api("PyThread_acquire_lock", ctypes.c_int, c_void_p, ctypes.c_int)(lock, 1)
            state[member + scheduler.LOCK] = lock
            state[member + scheduler.RANK] = rank
            state[member + scheduler.TEAM] = self._address
            # If the system refuses a thread, the others take its share.
            start = _python_api("PyThread_start_new_thread", ctypes.c_ulong, c_void_p, c_void_p)
            start(cache.address(scheduler.WORK), self._address + 8 * member)


class _OpenMpTeam(_Team):
    """A team of PyTorch's threads. They spin after each of its operators, and would starve ours."""

    def __init__(self, threads: int, cache: KernelCache, openmp: ctypes.CDLL) -> None:
        super().__init__(threads, cache)
        self._state[scheduler.OPENMP_RANK] = _function_address(openmp.omp_get_thread_num)
        parallel = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_uint, c_uint)(("GOMP_parallel", openmp))
        join = cache.address(scheduler.JOIN_OPENMP)

        def lead(address: int) -> None:
            self._state[scheduler.FINISHED] = 0
            parallel(join, address, threads, 0)

        self._lead = lead  # type: ignore[assignment]


@functools.cache
def _usable_openmp() -> ctypes.PyDLL | None:
    """GNU OpenMP, if it is loaded. It hangs in a forked child, which may predate this module's import."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        return None if flags & _FORKED_WITHOUT_EXEC else ctypes.PyDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


class Pool:
    """Runs launch lists on `threads` threads. Get it from `pool`.

    One call at a time has the team. Calls that arrive meanwhile run on their own threads alone.
    """

    def __init__(self, threads: int, cache: KernelCache) -> None:
        self._threads, self._cache = threads, cache
        self.reset()

    def reset(self) -> None:
        """Start again with no threads, as a forked child must."""
        self._team_in_use = threading.Lock()
        self._workers: _WorkerTeam | None = None
        self._openmp: _OpenMpTeam | None = None
        self._idle_soloists: list[_Team] = []

    def run(self, launches: int, buffers: int, scratch_bytes: int, parallel: bool) -> None:
        if parallel and not self._team_in_use.locked():
            with self._team_in_use:
                self._team().run(launches, buffers, scratch_bytes)
            return
        try:
            soloist = self._idle_soloists.pop()
        except IndexError:
            soloist = _Team(1, self._cache)
        soloist.run(launches, buffers, scratch_bytes)
        self._idle_soloists.append(soloist)

    def _team(self) -> _Team:
        openmp = _usable_openmp() if "torch._C" in sys.modules else None
        # OpenMP would restart its threads whenever their number changed.
        if openmp and openmp.omp_get_max_threads() == self._threads:
            self._openmp = self._openmp or _OpenMpTeam(self._threads, self._cache, openmp)
            return self._openmp
        self._workers = self._workers or _WorkerTeam(self._threads, self._cache)
        return self._workers


_pools: dict[int, Pool] = {}


def pool(threads: int, cache: KernelCache) -> Pool:
    """The process's pool of this size. The scheduler's kernel must be loaded in `cache`."""
    return _pools.get(threads) or _pools.setdefault(threads, Pool(threads, cache))


def _forget_threads() -> None:
    _usable_openmp.cache_clear()
    for inherited in _pools.values():
        inherited.reset()


os.register_at_fork(after_in_child=_forget_threads)
