"""Products of matrices, neither of which is constant."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.problem import Operand
from miopen_py.problems import operation, spelling
from miopen_py.problems.view import MOST_AXES, VIEW, View, check_view


@attrs.frozen(kw_only=True, cache_hash=True)
class MatmulProblem(operation.OperationProblem):
    """y = a x b in fp32. `a` views (*batch, rows, depth), and `b` views (*batch, depth, columns)."""

    batch: tuple[int, ...] = operation.counts_field("batch", MOST_AXES - 2)
    rows: int = operation.count_field("rows")
    depth: int = operation.count_field("depth")
    columns: int = operation.count_field("columns")
    a: View
    b: View
    dtype: str = operation.choice_field("dtype", "fp32")

    key_prefix = "matmul-"
    _words = (
        ("batch", "n", spelling.INTEGERS),
        ("rows", "r", spelling.INTEGER),
        ("depth", "d", spelling.INTEGER),
        ("columns", "c", spelling.INTEGER),
        ("a", "", VIEW),
        ("b", "", VIEW),
    )

    def __attrs_post_init__(self) -> None:
        operation.check_size(self.y_shape, (self.rows, self.depth), (self.depth, self.columns))
        for name, view, sides in (
            ("a", self.a, (self.rows, self.depth)),
            ("b", self.b, (self.depth, self.columns)),
        ):
            check_view(name, view, (*self.batch, *sides))
            operation.one_of(f"the dtype of {name}", view.dtype, ("fp32",))

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (*self.batch, self.rows, self.columns)

    def _read_operands(self) -> list[Operand]:
        return [self.a.operand("a"), self.b.operand("b")]

    @property
    def flops(self) -> int:
        return 2 * self.depth * math.prod(self.y_shape)

    @property
    def _reads_per_value(self) -> int:
        return 2 * self.depth

    def sample(self, rng: np.random.Generator) -> dict[str, Any]:
        """Off centre, so that a lone sum does not cancel to nearly nothing."""
        return {name: values + np.float32(0.5) for name, values in super().sample(rng).items()}

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        *batch, row, column = position
        total = np.zeros(len(row))
        for step in np.arange(self.depth)[:, None]:
            total += self.a.values_at(inputs["a"], [*batch, row, step]) * self.b.values_at(
                inputs["b"], [*batch, step, column]
            )
        return total

    def label(self) -> str:
        return f"matmul n{operation.shown(self.batch)} {self.rows}x{self.depth}x{self.columns}"
