"""Strided views of flat operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.dtypes import ITEM_SIZES
from miopen_py.contracts.problem import Operand
from miopen_py.errors import BadProblem
from miopen_py.problems import operation, spelling

MOST_AXES = 6


@attrs.frozen(cache_hash=True)
class View:
    """How a problem's shape indexes an operand of shape `(size,)`, in elements. A stride of 0 broadcasts."""

    size: int = operation.count_field("size")
    offset: int = operation.count_field("offset", least=0)
    strides: tuple[int, ...] = operation.counts_field("strides", MOST_AXES, least=0)
    dtype: str = operation.choice_field("dtype", *operation.DTYPES)

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: str = "fp32") -> View:
        strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        return cls(math.prod(shape), 0, strides, dtype)

    def operand(self, name: str) -> Operand:
        return Operand(name, (self.size,), self.dtype)

    def bytes_read(self, shape: Sequence[int]) -> int:
        moving = math.prod([side for side, stride in zip(shape, self.strides, strict=True) if stride])
        return min(moving, self.size) * ITEM_SIZES[self.dtype]

    def values_at(self, values: np.ndarray, position: Sequence[np.ndarray]) -> np.ndarray:
        steps = (index * stride for index, stride in zip(position, self.strides, strict=True))
        return values[sum(steps, self.offset)].astype(np.float64)


def check_view(name: str, view: Any, shape: Sequence[int]) -> None:
    if not isinstance(view, View):
        raise BadProblem(f"{name} must be a View, not {type(view).__name__}")
    if len(view.strides) != len(shape):
        raise BadProblem(f"{name} has {len(view.strides)} strides for the shape {tuple(shape)}")
    last = view.offset
    for side, stride in zip(shape, view.strides, strict=True):
        last += (side - 1) * stride
    if last >= view.size:
        raise BadProblem(f"{name} reaches element {last} of an operand of {view.size} elements")


VIEW = spelling.record(
    View, size=spelling.INTEGER, offset=spelling.INTEGER, strides=spelling.INTEGERS, dtype=spelling.WORD
)
VIEWS = spelling.listed(VIEW, "+")
