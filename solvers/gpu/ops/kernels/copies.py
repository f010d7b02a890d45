"""Copies that no strides can describe: padding and concatenation."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.ops.kernels.lanes import Lanes, load_vectors, store_vectors, take_lanes


class Margin(NamedTuple):
    before: Any
    last: Any  # the source's last index


class Part(NamedTuple):
    """One input of a concatenation. Its element at (row, column) of the result is at that sum."""

    data: Any
    offset: Any
    pitch: Any
    start: Any  # its first column


@triton.jit
def pad(
    source: tl.tensor,
    result: tl.tensor,
    offset: int,
    strides: tl.tuple,
    margins: tl.tuple,
    value: float,
    lanes: Lanes,
    MODE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """An axis without padding has None for its margin."""
    lane, position, valid = take_lanes(lanes)
    offsets, inside = tl.zeros_like(lane) + offset, valid
    for axis in tl.static_range(len(position)):
        index = position[axis]
        if margins[axis] is not None:
            index -= margins[axis].before
            if MODE == "constant":
                inside &= (index >= 0) & (index <= margins[axis].last)
            elif MODE == "reflect":
                index = margins[axis].last - tl.abs(margins[axis].last - tl.abs(index))
            else:
                index = tl.minimum(tl.maximum(index, 0), margins[axis].last)
        offsets += index * strides[axis]
    await_previous_kernel(OVERLAP)
    values = tl.where(inside[:, None], load_vectors(source + offsets, inside, lanes), value)
    store_vectors(result + lane * lanes.vector, values, valid, lanes)


@triton.jit
def concatenate(parts: tl.tuple, result: Part, lanes: Lanes, OVERLAP: tl.constexpr) -> None:
    """Columns count from the first of these parts."""
    _, position, valid = take_lanes(lanes)
    row, column = position[0], position[1] * lanes.vector
    starts = parts[0].data + parts[0].offset + row * parts[0].pitch
    for i in tl.static_range(1, len(parts)):
        own = parts[i].data + parts[i].offset + row * parts[i].pitch
        starts = tl.where(column >= parts[i].start, own, starts)
    await_previous_kernel(OVERLAP)
    values = load_vectors(starts + column, valid, lanes)
    store_vectors(result.data + result.offset + row * result.pitch + column, values, valid, lanes)
