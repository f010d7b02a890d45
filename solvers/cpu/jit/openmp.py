"""Finds the OpenMP threads that PyTorch has started. They spin after each operator, and would starve ours.

We never start them ourselves: a child forked after that hangs in its first parallel operator.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from ctypes import c_uint, c_void_p
from pathlib import Path

from miopen_py.internal import at_fork, on_new_thread, tolerating

_FORKED_WITHOUT_EXEC = 0x40  # among Linux's process flags
_ThreadState = ctypes.c_size_t * 16


class OpenMp:
    """GNU's, which keeps a pool for each thread that has begun a parallel region.

    Under its name conda installs LLVM's, which has one pool, counts its threads, and survives a fork.
    """

    def __init__(self) -> None:
        library = ctypes.PyDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
        self.rank, self._threads = library.omp_get_thread_num, library.omp_get_max_threads
        self.parallel = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_uint, c_uint)(("GOMP_parallel", library))
        self._thread_value = ctypes.PYFUNCTYPE(c_void_p, c_uint)(("pthread_getspecific", ctypes.PyDLL(None)))
        self.clock = ctypes.CDLL(None).clock_gettime
        self._set_threads = library.omp_set_num_threads
        self._pool_at: tuple[int, int] | None = None
        self._count = getattr(library, "__kmpc_global_num_threads", None)
        if self._count is None:
            on_new_thread(self._find_pool)

    def _find_pool(self) -> None:
        """No call tells whether a thread has a pool, so watch a new thread get one, of itself alone.

        Its first setting puts its state under a thread-specific key, and its first region puts an
        address in that. If this runtime behaves otherwise, we go without it.
        """
        unset = [key for key in range(os.sysconf("SC_THREAD_KEYS_MAX")) if not self._thread_value(key)]
        self._set_threads(1)
        keys = list(filter(self._thread_value, unset))
        if len(keys) == 1 and _is_address(self._thread_value(keys[0])):
            state = _ThreadState.from_address(self._thread_value(keys[0]))
            before = list(state)
            self.parallel(self.rank, None, 1, 0)
            filled = [word for word, value in enumerate(state) if _is_address(value) and not before[word]]
            self._pool_at = (keys[0], filled[0]) if filled else None

    def has_pool_of(self, threads: int) -> bool:
        """For the calling thread. With another number, OpenMP would restart its threads at each call."""
        if self._count is not None:
            return bool(self._count(None) >= threads == self._threads())
        if self._pool_at is None or self._threads() != threads:
            return False
        state = self._thread_value(self._pool_at[0])
        return bool(state and _ThreadState.from_address(state)[self._pool_at[1]])


def _is_address(word: int) -> bool:
    """Rather than two small integers, such as the thread's place."""
    return word & 0xFFFF_FFFF > 0xFFF or word >> 32 > 0xFFF


def started(threads: int) -> OpenMp | None:
    """The runtime, if the calling thread already leads that many of its threads."""
    openmp = _usable() if "torch._C" in sys.modules else None
    return openmp if openmp and openmp.has_pool_of(threads) else None


@functools.cache
def _usable() -> OpenMp | None:
    """A forked child's pool has no threads. The fork may predate this module's import."""
    with tolerating(OSError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        return None if flags & _FORKED_WITHOUT_EXEC else OpenMp()
    return None


at_fork(after_in_child=_usable.cache_clear)
