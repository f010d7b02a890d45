"""Sizes, lanes and expressions in the form that the kernels take them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import miopen_py as mi
from miopen_py import internal
from solvers.gpu.conv.kernels.activations import Parameters
from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.planning.views import ceil_div
from solvers.gpu.device.launch import ALIGNMENT, Fixed, Integer, Launch
from solvers.gpu.ops.kernels import terms
from solvers.gpu.ops.kernels.lanes import Lanes

THREADS = 128
NARROW_LIMIT = 2**31 - 2**24  # the last program's tile overhangs


class Indexing(NamedTuple):
    """Makes a launch's integers, which are all 32 or all 64 bits wide."""

    wide: bool

    @classmethod
    def of(cls, problem: mi.Problem, *others: int) -> "Indexing":
        """`others` are any larger numbers that the kernel reaches."""
        return cls(max(*(operand.size for operand in problem.operands), *others) >= NARROW_LIMIT)

    def integer(self, value: int, multiple_of: int = 1) -> Integer:
        return Integer(value, multiple_of, self.wide)

    def divisor(self, value: int) -> Divisor:
        return Divisor(self.integer(value), 0, 0) if self.wide else Divisor.of(value)  # type: ignore[arg-type]

    def lanes(self, sizes: Sequence[int], rows: int, vector: int) -> Lanes:
        constants = map(Fixed, (rows, vector, self.wide))
        return Lanes(self.integer(math.prod(sizes)), tuple(map(self.divisor, sizes[1:])), *constants)


def lane_launch(function: Any, lanes: Lanes, **arguments: Any) -> Launch:
    return Launch(function, ceil_div(lanes.total.value, lanes.rows.value), {"lanes": lanes, **arguments})


def full_vector(*dtypes: str) -> int:
    """Elements in the widest access to the narrowest of these types."""
    return ALIGNMENT // min(mi.ITEM_SIZES[dtype] for dtype in dtypes)


def rows_of(vector: int, config: mi.Config) -> int:
    """Lanes in a program. Where vectors are short, a thread takes more of them."""
    return THREADS * config["vectors"] * (4 if vector < 4 else 1)


def expression(given: Iterable[internal.Term], dtype: str) -> tuple[terms.Term, ...]:
    threshold = 1e-4 if dtype == "fp16" else 1e-6
    return tuple(
        terms.Term(
            Fixed(terms.BY_NAME[term.op]),
            tuple(map(Fixed, term.args or (0,))),  # a constant takes its shape from the first input
            Parameters._make((*(*term.constants, 0.0, 0.0, 0.0)[:3], threshold)),
        )
        for term in given
    )
