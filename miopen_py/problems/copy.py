"""A dense copy of a view, perhaps padded and in another type: transposes, slices, expansions and casts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.cached import cached
from miopen_py.contracts.dtypes import ITEM_SIZES
from miopen_py.contracts.problem import Operand
from miopen_py.errors import BadProblem
from miopen_py.problems import operation, spelling
from miopen_py.problems.view import MOST_AXES, VIEW, View, check_view


def _value(value: Any) -> float:
    return operation.constant("value", value)


def _pad(value: Any) -> tuple[tuple[int, int], ...]:
    pairs = [
        operation.sequence("an axis's pad", pair, 2, 2) for pair in operation.sequence("pad", value, 0, 6)
    ]
    pad = tuple([(operation.count("pad", a, 0), operation.count("pad", b, 0)) for a, b in pairs])
    return pad if any(map(any, pad)) else ()


@attrs.frozen(kw_only=True, cache_hash=True)
class CopyProblem(operation.OperationProblem):
    """`shape` is that of the source. `pad` has (before, after) for each axis, or is empty if all are zero."""

    shape: tuple[int, ...] = operation.counts_field("shape", MOST_AXES)
    source: View
    dtype: str = operation.choice_field("dtype", *operation.DTYPES)
    pad: tuple[tuple[int, int], ...] = attrs.field(default=(), converter=_pad)
    mode: str = operation.choice_field("mode", "constant", "reflect", "replicate")
    value: float = attrs.field(default=0.0, converter=_value)

    key_prefix = "copy-"
    _words = (
        ("shape", "", spelling.INTEGERS),
        ("source", "", VIEW),
        ("pad", "p", spelling.listed(spelling.INTEGERS, "+")),
        ("mode", "", spelling.WORD),
        ("value", "v", spelling.REAL),
        ("dtype", "", spelling.WORD),
    )

    def __attrs_post_init__(self) -> None:
        check_view("source", self.source, self.shape)
        if self.pad and len(self.pad) != len(self.shape):
            raise BadProblem(f"pad has {len(self.pad)} pairs for the shape {self.shape}")
        if self.mode == "reflect" and any(
            max(p) >= side for p, side in zip(self.pad, self.shape, strict=False)
        ):
            raise BadProblem(f"a reflected pad must be smaller than its axis: {self.pad} around {self.shape}")
        operation.check_size(self.y_shape)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return tuple([side + sum(p) for side, p in zip(self.shape, self.pad, strict=False)]) or self.shape

    def _read_operands(self) -> list[Operand]:
        return [self.source.operand("x")]

    @cached
    def traffic(self) -> int:
        return self.source.bytes_read(self.shape) + math.prod(self.y_shape) * ITEM_SIZES[self.dtype]

    @property
    def _exact(self) -> bool:
        return True

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        source, outside = list(position), np.zeros(len(position[0]), bool)
        for axis, (before, _) in enumerate(self.pad):
            index, last = position[axis] - before, self.shape[axis] - 1
            outside |= (index < 0) | (index > last)
            source[axis] = last - abs(last - abs(index)) if self.mode == "reflect" else index.clip(0, last)
        values = self.source.values_at(inputs["x"], source)
        return np.where(outside, self.value, values) if self.mode == "constant" else values

    def label(self) -> str:
        types = "->".join(dict.fromkeys([self.source.dtype, self.dtype]))
        padded = f" {self.mode} pad to {operation.shown(self.y_shape)}" if self.pad else ""
        return f"copy {types} {operation.shown(self.shape)} by {operation.shown(self.source.strides)}{padded}"
