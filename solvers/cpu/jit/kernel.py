"""Names for generated code: hashable, and cheap to make without building anything."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import attrs

Emitter = Callable[..., None]


@attrs.frozen(cache_hash=True)
class Kernel:
    """One unit of compilation. Each emitter, called as `emit(k, *options)`, is one function.

    Options are fixed in the code, so they never hold a problem's sizes. Their `repr` is part of
    the key in the disk cache.
    """

    emitters: tuple[Emitter, ...]
    options: tuple[Hashable, ...]

    def __str__(self) -> str:
        names = "+".join(f"{emit.__module__}.{emit.__qualname__}" for emit in self.emitters)
        return f"{names}{self.options!r}"


@attrs.frozen
class Routine:
    """One function of a kernel. In a record, it stands for that function's address."""

    kernel: Kernel
    index: int


def routines(emitters: Sequence[Emitter], *options: Hashable) -> tuple[Routine, ...]:
    """Functions that are compiled together."""
    kernel = Kernel(tuple(emitters), options)
    return tuple(Routine(kernel, index) for index in range(len(emitters)))


@functools.cache
def routine(emit: Emitter, *options: Hashable) -> Routine:
    return routines([emit], *options)[0]
