"""Softmax along one axis."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.problem import Operand
from miopen_py.problems import operation, spelling


@attrs.frozen(kw_only=True, cache_hash=True)
class SoftmaxProblem(operation.OperationProblem):
    """`x` and `y` are (outer, length, inner), in fp32. The values along `length` add up to 1."""

    outer: int = operation.count_field("outer")
    length: int = operation.count_field("length")
    inner: int = operation.count_field("inner")
    dtype: str = operation.choice_field("dtype", "fp32")

    key_prefix = "softmax-"
    _words = (
        ("outer", "o", spelling.INTEGER),
        ("length", "l", spelling.INTEGER),
        ("inner", "i", spelling.INTEGER),
    )

    def __attrs_post_init__(self) -> None:
        operation.check_size(self.y_shape)

    @property
    def y_shape(self) -> tuple[int, int, int]:
        return self.outer, self.length, self.inner

    def _read_operands(self) -> list[Operand]:
        return [Operand("x", self.y_shape, self.dtype)]

    @property
    def flops(self) -> int:
        return 4 * math.prod(self.y_shape)

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        lines, which = np.unique(position[0] * self.inner + position[2], return_inverse=True)
        x = inputs["x"][lines // self.inner, :, lines % self.inner].astype(np.float64)
        weights = np.exp(x - x.max(1, keepdims=True))
        return weights[which, position[1]] / weights.sum(1)[which]

    def label(self) -> str:
        return f"softmax of {self.length} in {operation.shown(self.y_shape)}"
