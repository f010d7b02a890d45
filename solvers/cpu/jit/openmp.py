"""Finds the OpenMP threads that PyTorch has started. They spin after each operator, and would starve ours.

We never start them ourselves: a child forked after that hangs in its first parallel operator.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from ctypes import c_uint, c_void_p
from typing import Any

from miopen_py.internal import at_fork, on_new_thread, tolerating
from solvers.cpu.jit import system

_ThreadState = ctypes.c_size_t * 16


class _Location(ctypes.Structure):
    _fields_ = (("flags", ctypes.c_int32 * 4), ("text", ctypes.c_char_p))


_NOWHERE = _Location((0, 2, 0, 0), b";unknown;unknown;0;0;;")


class _Llvm:
    """LLVM's or Intel's, as on macOS, on Windows and in conda. It counts its threads, and survives a fork."""

    location = ctypes.addressof(_NOWHERE)

    def __init__(self, library: Any) -> None:
        self.rank, self._threads = library.omp_get_thread_num, library.omp_get_max_threads
        self.parallel, self._count = library["__kmpc_fork_call"], library["__kmpc_global_num_threads"]

    def has_pool_of(self, threads: int) -> bool:
        return bool(self._count(None) >= threads == self._threads())


class _Gnu:
    """It keeps a pool for each thread that has begun a parallel region."""

    location = 0

    def __init__(self, library: Any) -> None:
        self.rank, self._threads = library.omp_get_thread_num, library.omp_get_max_threads
        self.parallel = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_uint, c_uint)(("GOMP_parallel", library))
        self._thread_value = ctypes.PYFUNCTYPE(c_void_p, c_uint)(("pthread_getspecific", ctypes.PyDLL(None)))
        self._set_threads = library.omp_set_num_threads
        self._pool_at: tuple[int, int] | None = None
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
        if self._pool_at is None or self._threads() != threads:
            return False
        state = self._thread_value(self._pool_at[0])
        return bool(state and _ThreadState.from_address(state)[self._pool_at[1]])


OpenMp = _Gnu | _Llvm


def _is_address(word: int) -> bool:
    """Rather than two small integers, such as the thread's place."""
    return word & 0xFFFF_FFFF > 0xFFF or word >> 32 > 0xFFF


def started(threads: int) -> OpenMp | None:
    """The runtime, if the calling thread already leads that many of its threads."""
    openmp = _usable() if "torch._C" in sys.modules else None
    return openmp if openmp and openmp.has_pool_of(threads) else None


@functools.cache
def _usable() -> OpenMp | None:
    with tolerating(OSError):
        library = system.openmp_of(str(sys.modules["torch._C"].__file__))
        if hasattr(library, "__kmpc_fork_call"):
            return _Llvm(library)
        if library is not None and not system.is_forked():  # a child's pool has no threads
            return _Gnu(library)
    return None


at_fork(after_in_child=_usable.cache_clear)
