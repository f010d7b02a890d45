"""Concatenation, seen as matrices that are put side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.cached import cached
from miopen_py.contracts.dtypes import ITEM_SIZES
from miopen_py.contracts.problem import Operand
from miopen_py.errors import BadProblem
from miopen_py.problems import operation, spelling
from miopen_py.problems.view import VIEWS, View, check_view

MOST_INPUTS = 64


@attrs.frozen(kw_only=True, cache_hash=True)
class ConcatProblem(operation.OperationProblem):
    """Input i is a (rows, widths[i]) view whose last stride is 1. `y` is (rows, sum(widths))."""

    rows: int = operation.count_field("rows")
    widths: tuple[int, ...] = operation.counts_field("widths", MOST_INPUTS)
    inputs: tuple[View, ...] = operation.sequence_field("inputs", MOST_INPUTS)
    dtype: str = operation.choice_field("dtype", *operation.DTYPES)

    key_prefix = "cat-"
    _words = (
        ("rows", "r", spelling.INTEGER),
        ("widths", "w", spelling.listed(spelling.INTEGER, "+")),
        ("inputs", "", VIEWS),
        ("dtype", "", spelling.WORD),
    )

    def __attrs_post_init__(self) -> None:
        if len(self.inputs) != len(self.widths):
            raise BadProblem(f"there are {len(self.inputs)} inputs for {len(self.widths)} widths")
        operation.check_size(self.y_shape)
        for number, (view, width) in enumerate(zip(self.inputs, self.widths, strict=True)):
            check_view(f"x{number}", view, (self.rows, width))
            if view.strides[1] != 1 and width > 1:
                raise BadProblem(f"the last stride of x{number} must be 1, not {view.strides[1]}")

    @property
    def y_shape(self) -> tuple[int, int]:
        return self.rows, sum(self.widths)

    def _read_operands(self) -> list[Operand]:
        return [view.operand(f"x{number}") for number, view in enumerate(self.inputs)]

    @cached
    def traffic(self) -> int:
        read = [view.bytes_read((self.rows, w)) for view, w in zip(self.inputs, self.widths, strict=True)]
        return sum(read) + self.rows * sum(self.widths) * ITEM_SIZES[self.dtype]

    @property
    def _exact(self) -> bool:
        return True

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        (row, column), values = position, np.empty(len(position[0]))
        for number, (view, width) in enumerate(zip(self.inputs, self.widths, strict=True)):
            here = (column >= 0) & (column < width)
            values[here] = view.values_at(inputs[f"x{number}"], (row[here], column[here]))
            column = column - width
        return values

    def label(self) -> str:
        return f"concat {self.dtype} of {len(self.widths)} to {operation.shown(self.y_shape)}"
