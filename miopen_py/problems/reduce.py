"""A sum, mean or maximum along one axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.problem import Operand
from miopen_py.problems import operation, spelling


@attrs.frozen(kw_only=True, cache_hash=True)
class ReduceProblem(operation.OperationProblem):
    """`x` is (outer, length, inner) and `y` is (outer, inner). A NaN is the maximum of its column."""

    outer: int = operation.count_field("outer")
    length: int = operation.count_field("length")
    inner: int = operation.count_field("inner")
    op: str = operation.choice_field("op", "sum", "mean", "max")
    dtype: str = operation.choice_field("dtype", *operation.DTYPES)

    key_prefix = "reduce-"
    _words = (
        ("op", "", spelling.WORD),
        ("outer", "o", spelling.INTEGER),
        ("length", "l", spelling.INTEGER),
        ("inner", "i", spelling.INTEGER),
        ("dtype", "", spelling.WORD),
    )

    def __attrs_post_init__(self) -> None:
        operation.check_size((self.outer, self.length, self.inner))

    @property
    def y_shape(self) -> tuple[int, int]:
        return self.outer, self.inner

    def _read_operands(self) -> list[Operand]:
        return [Operand("x", (self.outer, self.length, self.inner), self.dtype)]

    @property
    def flops(self) -> int:
        return self.outer * self.length * self.inner

    @property
    def _exact(self) -> bool:
        return self.op == "max"

    @property
    def _reads_per_value(self) -> int:
        return self.length

    def sample(self, rng: np.random.Generator) -> dict[str, Any]:
        """Off centre, so that a lone sum does not cancel to nearly nothing, and yet fits fp16."""
        x = super().sample(rng)["x"]
        return {"x": (x.astype(np.float32) + np.float32(min(3, 10_000 / self.length))).astype(x.dtype)}

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        return getattr(np, self.op)(inputs["x"][position[0], :, position[1]].astype(np.float64), axis=1)

    def label(self) -> str:
        return f"{self.op} {self.dtype} of {self.length} to {operation.shown(self.y_shape)}"
