"""Lanes: a program's rows, each of which handles one vector of neighbouring elements."""

# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.indexing import Divisor, divide


class Lanes(NamedTuple):
    """A row-major grid of them."""

    total: Any
    sizes: tuple[Divisor, ...]  # of every axis but the first
    rows: Any  # a constant: the lanes of one program
    vector: Any  # a constant: the elements of one lane
    wide: Any  # a constant: whether indices need 64 bits


@triton.jit
def program_index(WIDE: tl.constexpr) -> tl.tensor:
    index = tl.program_id(0)
    if WIDE:
        index = index.to(tl.int64)
    return index


@triton.jit
def split(index: tl.tensor, divisor: Divisor) -> tl.tuple:
    """Quotient and remainder, at either width."""
    if index.dtype == tl.int64:
        quotient = index // divisor.value
        remainder = index - quotient * divisor.value
    else:
        quotient, remainder = divide(index, divisor)
    return quotient, remainder


@triton.jit
def coordinates(index: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    position = ()
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        index, coordinate = split(index, sizes[axis])
        position = (coordinate,) + position
    return (index,) + position


@triton.jit
def take_lanes(lanes: Lanes) -> tl.tuple:
    """This program's lanes: their numbers, their coordinates, and which of them exist."""
    lane = program_index(lanes.wide) * lanes.rows + tl.arange(0, lanes.rows)
    return lane, coordinates(lane, lanes.sizes), lane < lanes.total


@triton.jit
def load_vectors(starts: tl.tensor, valid: tl.tensor, lanes: Lanes, other: tl.constexpr = 0.0) -> tl.tensor:
    return tl.load(starts[:, None] + tl.arange(0, lanes.vector)[None, :], valid[:, None], other).to(
        tl.float32
    )


@triton.jit
def store_vectors(starts: tl.tensor, values: tl.tensor, valid: tl.tensor, lanes: Lanes) -> None:
    tile = starts[:, None] + tl.arange(0, lanes.vector)[None, :]
    tl.store(tile, values.to(starts.dtype.element_ty), valid[:, None])
