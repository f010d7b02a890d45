"""Memory formats by PyTorch's own rules, in which the strides of sides of 1 count too."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from miopen_py.graph import arrays


def axis_order(rank: int, channels_last: bool) -> arrays.Shape:
    """From the outermost axis in memory to the innermost."""
    return arrays.channels_last(rank) if channels_last else tuple(range(rank))


def strides_of(shape: Any, channels_last: bool) -> arrays.Shape:
    """The sides may be symbols."""
    return arrays.dense_strides(shape, axis_order(len(shape), channels_last))


dense_strides = lru_cache(maxsize=1024)(strides_of)


@lru_cache(maxsize=1024)
def shape_in_memory(shape: tuple[int, ...], strides: tuple[int, ...], channels_last: bool) -> Any:
    """From the outermost axis to the innermost; None unless it is dense in that format."""
    is_dense = strides == dense_strides(shape, channels_last)
    return arrays.taken(shape, axis_order(len(shape), channels_last)) if is_dense else None


@lru_cache(maxsize=1024)
def is_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    if len(shape) not in (4, 5) or 0 in shape or not strides[1]:
        return False
    reach = 0
    for axis in reversed(axis_order(len(shape), True)):
        is_single_element = axis == 0 and reach == strides[1]
        if strides[axis] < reach or is_single_element:
            return False
        reach = strides[axis] * shape[axis]
    return True


@lru_cache(maxsize=1024)
def pattern(shape: tuple[int, ...], strides: tuple[int, ...]) -> Hashable:
    """All that the formats of results depend on, when sizes change."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    has_no_gaps = strides == arrays.dense_strides(shape, order)
    return *order, *[side == 1 for side in shape], has_no_gaps, is_channels_last(shape, strides)
