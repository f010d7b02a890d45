"""No connection may cross a fork: writes are waited for, and readers are closed, to reopen on demand.

A child that inherited SQLite's note of a lock would wait for that lock for ever.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from finddb.connections import Connections

_changed = threading.Condition()
_watched: weakref.WeakSet[Connections] = weakref.WeakSet()
_writing_threads: list[int] = []
_held_for_fork = ExitStack()


def watch(connections: Connections) -> None:
    with _changed:
        _watched.add(connections)


@contextmanager
def postponed() -> Iterator[None]:
    """Other threads' forks wait until the block ends."""
    with _changed:
        _writing_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _writing_threads.remove(threading.get_ident())
            _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_writing_threads) <= {threading.get_ident()})
    for connections in _watched:
        _held_for_fork.enter_context(connections.lock)
        connections.close()


def _after_fork() -> None:
    _held_for_fork.close()
    _changed.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
