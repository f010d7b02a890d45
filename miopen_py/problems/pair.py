"""Two 1x1 or linear layers in a row, with a wide tensor between them that is never read from memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.cached import cached
from miopen_py.contracts.problem import Operand
from miopen_py.problems import operation, panels, spelling
from miopen_py.problems.chain import ChainProblem
from miopen_py.problems.terms import ACTIVATION, Term, activated, check_activation


@attrs.frozen(kw_only=True, cache_hash=True)
class PairProblem(ChainProblem):
    """wide = between(expand(x) + shortcut), and y = activation(project(wide) + residual), in 16 bits.

    They have `rows` rows, and x, wide and y have c, hidden and k columns. If `keeps_wide`, the keyword
    operand `wide` is overwritten with it. `shortcut` and `residual` follow the weights, if present.
    """

    rows: int = operation.count_field("rows")
    c: int = operation.count_field("c")
    hidden: int = operation.count_field("hidden")
    k: int = operation.count_field("k")
    shortcut: bool = operation.flag_field("shortcut", False)
    between: Term | None = None
    keeps_wide: bool = operation.flag_field("keeps_wide", False)
    residual: bool = operation.flag_field("residual", False)
    activation: Term | None = None
    dtype: str = operation.choice_field("dtype", "bf16", "fp16")

    key_prefix = "pair-"
    _words = (
        ("rows", "r", spelling.INTEGER),
        ("c", "c", spelling.INTEGER),
        ("hidden", "h", spelling.INTEGER),
        ("shortcut", "shortcut", spelling.FLAG),
        ("between", "", ACTIVATION),
        ("keeps_wide", "kept", spelling.FLAG),
        ("k", "k", spelling.INTEGER),
        ("residual", "residual", spelling.FLAG),
        ("activation", "", ACTIVATION),
        ("dtype", "", spelling.WORD),
    )

    def __attrs_post_init__(self) -> None:
        widest = max(self.c, self.hidden, self.k)
        operation.check_size((self.rows, widest), (self.hidden, widest))
        for activation in (self.between, self.activation):
            check_activation(activation)

    @cached
    def layers(self) -> dict[str, panels.Panels]:
        return panels.laid_out({"expand": (self.hidden, self.c), "project": (self.k, self.hidden)})

    @property
    def y_shape(self) -> tuple[int, int]:
        return self.rows, self.k

    def _read_operands(self) -> list[Operand]:
        wide = self.rows, self.hidden
        return [
            Operand("x", (self.rows, self.c), self.dtype),
            *self._weight_operands(),
            *[Operand("shortcut", wide, self.dtype)] * self.shortcut,
            *[Operand("residual", self.y_shape, self.dtype)] * self.residual,
            *[Operand("wide", wide, self.dtype, "update", keyword=True)] * self.keeps_wide,
        ]

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.hidden * (self.c + self.k)

    def _wide(self, inputs: Mapping[str, Any], rows: np.ndarray) -> np.ndarray:
        sums = self._applied(inputs, "expand", inputs["x"][rows].astype(np.float64))
        return activated(self.between, sums + (inputs["shortcut"][rows] if self.shortcut else 0), self.dtype)

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        rows, which = np.unique(position[0], return_inverse=True)
        sums = self._applied(inputs, "project", self._wide(inputs, rows))
        sums += inputs["residual"][rows] if self.residual else 0
        return activated(self.activation, sums[which, position[1]], self.dtype)

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        wide = {"wide": self._wide(inputs, np.arange(self.rows))} if self.keeps_wide else {}
        return super().reference(inputs) | wide

    def reference_at(self, inputs: Mapping[str, Any], name: str, indices: np.ndarray) -> np.ndarray:
        if name != "wide":
            return super().reference_at(inputs, name, indices)
        rows, which = np.unique(indices // self.hidden, return_inverse=True)
        return self._wide(inputs, rows)[which, indices % self.hidden]

    def label(self) -> str:
        return (
            f"pair {self.dtype} {self.c}>{self.hidden}>{self.k} {self.rows} rows{' kept' * self.keeps_wide}"
        )
