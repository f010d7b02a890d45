"""A short expression, applied to each element of broadcast or strided inputs."""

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
from miopen_py.problems.terms import TERM, Term, evaluate
from miopen_py.problems.view import MOST_AXES, VIEWS, View, check_view

MOST_INPUTS = 8
MOST_TERMS = 32
# Operations that are undefined or steep near zero, and ranges of inputs that may keep them away from it.
_SINGULAR = frozenset(["div", "log", "sqrt", "rsqrt", "power"])
_RANGES = ((0.5, 1.5), (0.1, 0.4), (4.0, 8.0), (-1.5, -0.5), (100.0, 200.0), (-0.01, 0.01))


@attrs.frozen(kw_only=True, cache_hash=True)
class ElementwiseProblem(operation.OperationProblem):
    """`y`, dense in the order of `shape`, is the last term of `expression` over the inputs x0, x1, ..."""

    shape: tuple[int, ...] = operation.counts_field("shape", MOST_AXES)
    inputs: tuple[View, ...] = operation.sequence_field("inputs", MOST_INPUTS)
    expression: tuple[Term, ...] = operation.sequence_field("expression", MOST_TERMS)
    dtype: str = operation.choice_field("dtype", *operation.DTYPES)

    key_prefix = "map-"
    _words = (
        ("shape", "", spelling.INTEGERS),
        ("inputs", "", VIEWS),
        ("expression", "", spelling.listed(TERM, "+")),
        ("dtype", "", spelling.WORD),
    )

    def __attrs_post_init__(self) -> None:
        operation.check_size(self.shape)
        for number, view in enumerate(self.inputs):
            check_view(f"x{number}", view, self.shape)
        for known, term in enumerate(self.expression, len(self.inputs)):
            if not isinstance(term, Term):
                raise BadProblem(f"an expression lists Terms, not {type(term).__name__}")
            if term.args and max(term.args) >= known:
                raise BadProblem(f"{term.op} reads value {max(term.args)}, but only {known} come before it")

    @property
    def y_shape(self) -> tuple[int, ...]:
        return self.shape

    def _read_operands(self) -> list[Operand]:
        return [view.operand(f"x{number}") for number, view in enumerate(self.inputs)]

    @cached
    def traffic(self) -> int:
        read = sum([view.bytes_read(self.shape) for view in self.inputs])
        return read + math.prod(self.shape) * ITEM_SIZES[self.dtype]

    @property
    def flops(self) -> int:
        return math.prod(self.shape) * len(self.expression)

    @property
    def _reads_per_value(self) -> int:
        return len(self.inputs)

    def sample(self, rng: np.random.Generator) -> dict[str, Any]:
        """Normal values, or else ones from the first range in which the expression stays finite."""
        normal = super().sample(rng)
        if not _SINGULAR & {term.op for term in self.expression} and self._is_finite_in(-6, 6, rng):
            return normal
        low, high = next((ends for ends in _RANGES if self._is_finite_in(*ends, rng)), _RANGES[0])
        return {
            name: (low + (high - low) / 2 * (1 + np.tanh(values.astype(np.float32)))).astype(values.dtype)
            for name, values in normal.items()
        }

    def _is_finite_in(self, low: float, high: float, rng: np.random.Generator) -> bool:
        with np.errstate(all="ignore"):
            trial = evaluate(
                self.expression, list(rng.uniform(low, high, (len(self.inputs), 512))), self.dtype
            )
        return bool(np.abs(trial).max() < (1e4 if self.dtype == "fp16" else 1e30))

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        values = [view.values_at(inputs[f"x{number}"], position) for number, view in enumerate(self.inputs)]
        return evaluate(self.expression, values, self.dtype) * np.ones(len(position[0]))

    def label(self) -> str:
        ops = [term.op for term in self.expression if term.op != "const"] or ["fill"]
        return f"{','.join(ops[:6])}{',...' * (len(ops) > 6)} {self.dtype} {operation.shown(self.shape)}"
