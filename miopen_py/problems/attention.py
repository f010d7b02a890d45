"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.problem import Operand
from miopen_py.errors import BadProblem
from miopen_py.problems import operation, spelling
from miopen_py.problems.view import VIEWS, View, check_view

_NAMES = ("q", "k", "v", "mask")


def _scale(value: Any) -> float:
    return operation.constant("scale", value)


@attrs.frozen(kw_only=True, cache_hash=True)
class AttentionProblem(operation.OperationProblem):
    """y = softmax(scale * q x k^T + mask) x v for each head, in fp32, of shape (n, queries, heads, width).

    The `inputs` view q, k, v and any mask in the `shapes` that they have; the first three have no gaps in a
    row. The mask repeats after `masks` images. A query whose scores are all -inf gets NaN, or `zeroes`.
    """

    n: int = operation.count_field("n")
    heads: int = operation.count_field("heads")
    queries: int = operation.count_field("queries")
    keys: int = operation.count_field("keys")
    depth: int = operation.count_field("depth")
    width: int = operation.count_field("width")
    masks: int = operation.count_field("masks")
    zeroes: bool = operation.flag_field("zeroes", True)
    inputs: tuple[View, ...] = operation.sequence_field("inputs", len(_NAMES))
    scale: float = attrs.field(converter=_scale)
    dtype: str = operation.choice_field("dtype", "fp32")

    key_prefix = "attention-"
    _words = (
        ("n", "n", spelling.INTEGER),
        ("heads", "h", spelling.INTEGER),
        ("queries", "q", spelling.INTEGER),
        ("keys", "k", spelling.INTEGER),
        ("depth", "d", spelling.INTEGER),
        ("width", "w", spelling.INTEGER),
        ("masks", "m", spelling.INTEGER),
        ("zeroes", "zeroes", spelling.FLAG),
        ("inputs", "", VIEWS),
        ("scale", "s", spelling.REAL),
    )

    def __attrs_post_init__(self) -> None:
        operation.sequence("inputs", self.inputs, 3, len(_NAMES))
        operation.check_size(self.y_shape, *self.shapes)
        for name, view, shape in zip(_NAMES, self.inputs, self.shapes, strict=False):
            check_view(name, view, shape)
            operation.one_of(f"the dtype of {name}", view.dtype, ("fp32",))
            if name != "mask" and view.strides[-1] != 1 < shape[-1]:
                raise BadProblem(f"the last stride of {name} must be 1, not {view.strides[-1]}")

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        rows = (self.queries, self.depth), (self.keys, self.depth), (self.keys, self.width)
        return [
            *[(self.n, self.heads, *sides) for sides in rows],
            (self.masks, self.heads, self.queries, self.keys),
        ]

    @property
    def y_shape(self) -> tuple[int, ...]:
        return self.n, self.queries, self.heads, self.width

    def _read_operands(self) -> list[Operand]:
        return [view.operand(name) for name, view in zip(_NAMES, self.inputs, strict=False)]

    @property
    def flops(self) -> int:
        return 2 * self.n * self.heads * self.queries * self.keys * (self.depth + self.width)

    @property
    def _reference_cost(self) -> int:
        return self.flops

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        values, heads = np.empty(len(position[0])), position[0] * self.heads + position[2]
        for head in np.unique(heads):
            here = heads == head
            rows, which = np.unique(position[1][here], return_inverse=True)
            values[here] = self._rows(inputs, head, rows)[which, position[3][here]]
        return values

    def _rows(self, inputs: Mapping[str, Any], head: int, rows: np.ndarray) -> np.ndarray:
        keys = np.arange(self.keys)
        q, k, v, *mask = (
            view.values_at(
                inputs[name],
                (*np.divmod(head % (shape[0] * self.heads), self.heads), *np.ix_(own, np.arange(shape[3]))),
            )
            for name, view, shape, own in zip(
                _NAMES, self.inputs, self.shapes, (rows, keys, keys, rows), strict=False
            )
        )
        scores = self.scale * q @ k.T + sum(mask)
        peak = scores.max(1, keepdims=True)
        weights = np.exp(scores - peak)
        return np.where((peak == -math.inf) & self.zeroes, 0, weights / weights.sum(1, keepdims=True)) @ v

    def label(self) -> str:
        masked = " masked" * (len(self.inputs) > 3)
        return f"attention n{self.n} {self.heads}x{self.depth} {self.queries} on {self.keys}{masked}"
