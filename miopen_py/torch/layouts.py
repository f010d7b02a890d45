"""Where a tensor's axes lie in memory, by PyTorch's own rules: a model may `view` any result."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch

from miopen_py.torch import compat


def copied(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, channels_last)).copy_(tensor)


@lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    return tuple(strides_in(shape, axis_order(len(shape), channels_last)))


def axis_order(rank: int, channels_last: bool) -> list[int]:
    """From the outermost axis in memory to the innermost."""
    return [0, *range(2, rank), 1] if channels_last else list(range(rank))


def strides_in(shape: Any, order: list[int]) -> list[int]:
    steps, step = [0] * len(shape), 1
    for axis in reversed(order):
        steps[axis], step = step, step * max(shape[axis], 1)
    return steps


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Whether PyTorch takes it for that format."""
    return _is_channels_last(tensor.shape, tensor.stride())


@lru_cache(maxsize=1024)
def _is_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """The strides of sides of 1 count too."""
    if len(shape) not in (4, 5) or 0 in shape or not strides[1]:
        return False
    reach = 0
    for axis in reversed(axis_order(len(shape), True)):
        is_single_element = axis == 0 and reach == strides[1]
        if strides[axis] < reach or is_single_element:
            return False
        reach = strides[axis] * shape[axis]
    return True


def pattern(tensor: torch.Tensor) -> Hashable:
    """All that the formats of results depend on, when sizes change."""
    return _pattern(tensor.shape, tensor.stride())


@lru_cache(maxsize=1024)
def _pattern(shape: tuple[int, ...], strides: tuple[int, ...]) -> Hashable:
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    has_no_gaps = list(strides) == strides_in(shape, order)
    return *order, *[side == 1 for side in shape], has_no_gaps, _is_channels_last(shape, strides)


def convolves_channels_last(x: torch.Tensor, w: torch.Tensor, bias: Any, geometry: tuple[Any, ...]) -> bool:
    """Whether PyTorch's convolution gives that format. Some of its backends cannot."""
    if x.dim() == 3:  # it makes these images of one row, and the input contiguous
        if w.stride() == dense_strides(w.shape, False) and 1 not in x.shape[1:]:
            return False
        images, filters = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    elif is_channels_last(x) or is_channels_last(w):
        images, filters = x, w
    else:
        return False
    return compat.backend_keeps_channels_last(images, filters, x, w, bias, *geometry)
