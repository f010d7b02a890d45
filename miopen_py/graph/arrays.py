"""Strided arrays on buffers that have no address yet."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

Shape = tuple[int, ...]


@attrs.define(eq=False)
class Buffer:
    size: int
    dtype: str
    itemsize: int
    constant: Any = None  # a flat tensor

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


class Array(NamedTuple):
    """Strides and offset count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Shape:
        return order_of(self.strides)

    def is_dense(self, order: Sequence[int]) -> bool:
        step = 1
        for axis in reversed(order):
            if self.shape[axis] != 1 and self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return True

    def permuted(self, order: Sequence[int]) -> Array:
        return Array(self.buffer, taken(self.shape, order), taken(self.strides, order), self.offset)

    def expanded(self, shape: Shape) -> Array:
        """Broadcast to that shape."""
        own = [0 if side == 1 else step for side, step in zip(self.shape, self.strides, strict=True)]
        return Array(self.buffer, shape, (*[0] * (len(shape) - len(own)), *own), self.offset)

    def reshaped(self, shape: Shape) -> Array | None:
        """None if that takes a copy."""
        strides = [1] * len(shape)
        for old, new in matching_axes(self.shape, shape):
            if len(merged(taken(self.shape, old), [taken(self.strides, old)])[0]) > 1:
                return None
            step = self.strides[old[-1]]
            for axis in reversed(new):
                strides[axis], step = step, step * shape[axis]
        return Array(self.buffer, shape, tuple(strides), self.offset)


def taken(values: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple([values[axis] for axis in order])


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def order_of(strides: Sequence[int]) -> Shape:
    """From the outermost axis in memory to the innermost. A broadcast axis counts as outermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis] or -math.inf))


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from an array's first to its last."""
    return (
        0 if 0 in shape else 1 + sum([(side - 1) * step for side, step in zip(shape, strides, strict=True)])
    )


def merged(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[Shape, list[Shape]]:
    """The fewest axes, and at least one, that walk all these arrays in the same order."""
    sides: list[int] = []
    columns: list[tuple[int, ...]] = []
    for side, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if sides and side != 1 and columns[-1] == tuple([step * side for step in steps]):
            sides[-1], columns[-1] = sides[-1] * side, steps
        elif side != 1:
            sides.append(side)
            columns.append(steps)
    return (tuple(sides), list(zip(*columns, strict=True))) if sides else ((1,), [(1,)] * len(strides))


def matching_axes(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes with equal products, of two shapes of one size. Sides of 1 are left out."""
    theirs = (axis for axis, side in enumerate(new) if side != 1)
    left, right, have, need = [], [], 1, 1
    for axis in (axis for axis, side in enumerate(old) if side != 1):
        left.append(axis)
        need *= old[axis]
        while have < need:
            right.append(next(theirs))
            have *= new[right[-1]]
        if have == need:
            yield left, right
            left, right = [], []
