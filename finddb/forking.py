"""No connection may cross a fork: writes are waited for, and readers are closed, to reopen on demand.

A child that inherited SQLite's note of a lock would wait for that lock for ever.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from contextlib import ExitStack
from typing import Any

_gate = threading.RLock()
_watched: weakref.WeakSet[Any] = weakref.WeakSet()
_writes: weakref.WeakSet[Any] = weakref.WeakSet()
_held_for_fork = threading.local()


def watch(connections: Any) -> None:
    """It has a `lock`, and can `close`."""
    with _gate:
        _watched.add(connections)


def postponement() -> Any:
    """A lock that other threads' forks wait for. An exception from a signal cannot leave it held."""
    with _gate:
        _writes.add(lock := threading.RLock())
    return lock


def _before_fork() -> None:
    held = _held_for_fork.locks = ExitStack()
    while not _stop_writes(held):
        held.close()  # a writer may need the gate before it can finish
        time.sleep(0.005)
    for connections in _watched:
        held.enter_context(connections.lock)
        connections.close()


def _stop_writes(held: ExitStack) -> bool:
    held.enter_context(_gate)
    for lock in list(_writes):
        if not lock.acquire(blocking=False):
            return False
        held.callback(lock.release)
    return True


def _after_fork() -> None:
    vars(_held_for_fork).pop("locks", ExitStack()).close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
