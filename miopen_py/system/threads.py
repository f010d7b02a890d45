"""Locks that survive a fork, and work that survives a signal."""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from miopen_py.errors import reraise_interruption
from miopen_py.system.files import exists

T = TypeVar("T")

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


def at_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`. Windows does not fork."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release)
at_fork(after_in_child=_free_locks)


# A lock for each piece of work on a thread of its own, held until that ends.
_unfinished: set[Any] = set()
_EXIT_WAIT_S = 2.0
_WAKE_S = 0.05  # a signal that comes just before a wait does not end it, and on Windows none does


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
    while not done.acquire(timeout=_WAKE_S):
        pass
    # No one who counts the process's threads should see it. Under gevent, it never was one.
    task, deadline = f"/proc/self/task/{ids[0]}", time.monotonic() + 1
    while ids[0] != threading.get_native_id() and exists(task) and time.monotonic() < deadline:
        time.sleep(2e-5)
    if errors:
        raise errors.pop()
    return results
