"""Puts arrays that live equally long side by side, since NumPy asks for huge pages only for large ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

_LINE = 64
_rest: ContextVar[np.ndarray | None] = ContextVar("rest", default=None)


@contextmanager
def together(sizes: Sequence[int]) -> Iterator[None]:
    """Within the block, `lasting_bytes` serves these sizes from one allocation."""
    token = _rest.set(_aligned(sum(size + -size % _LINE for size in sizes)))
    try:
        yield
    finally:
        _rest.reset(token)


def lasting_bytes(count: int) -> np.ndarray:
    """They start on a cache line."""
    if (rest := _rest.get()) is None or count > rest.size:
        return _aligned(count)
    _rest.set(rest[count + -count % _LINE :])
    return rest[:count]


def _aligned(count: int) -> np.ndarray:
    raw = np.empty(count + _LINE, np.uint8)
    return raw[-raw.ctypes.data % _LINE :][:count]
