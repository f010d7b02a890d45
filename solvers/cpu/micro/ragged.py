"""Vectors that may run past the end of a tensor. `lanes` counts those inside it, or is None for all."""

from __future__ import annotations

from solvers.cpu.jit.builder import Index, Variable
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Vec


def load(place: Pointer, lanes: Index | None) -> Vec:
    return place.load() if lanes is None else place.load_first(lanes)


def load_stored(place: Pointer, width: int, lanes: Index | None, room: Index) -> Vec:
    """`width` elements that are not widened. At least `room` elements from there may be read."""
    k = place.k
    if lanes is None:
        return place.load_stored(width)
    if k.isa.has_masks or place.dtype == "fp32":
        return place.load_stored_first(lanes, width)
    loaded = Variable(k.zero(place.dtype, width))
    for has_room in k.branch(room >= width):  # narrow types have no quick masked load
        loaded.value = place.load_stored(width) if has_room else place.load_stored_first(lanes, width)
    return k.select(k.first_lanes(lanes, width), loaded.value, loaded.value.constant(0))


def store(place: Pointer, value: Vec, lanes: Index | None) -> None:
    if lanes is None:
        place.store(value)
    else:
        place.store_first(value, lanes)
