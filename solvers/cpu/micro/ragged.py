"""Vectors that may run past the end of a tensor. `lanes` counts those inside it, or is None for all."""

from __future__ import annotations

from solvers.cpu.jit.builder import Index
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Vec


def load(place: Pointer, lanes: Index | None) -> Vec:
    return place.load() if lanes is None else place.load_first(lanes)


def store(place: Pointer, value: Vec, lanes: Index | None) -> None:
    if lanes is None:
        place.store(value)
    else:
        place.store_first(value, lanes)
