"""The cost model behind WTI, in cycles of one core. `benchmarks/cpu_layers.py` shows how well it ranks."""

from __future__ import annotations

import miopen_py as mi

TASK = 300.0
ROW = 2.0
TILE = 250.0
# Per vector of a Winograd plane that stays in the L2 cache, and of one that does not.
NEAR_TRANSFORM, FAR_TRANSFORM = 3.5, 8.0
_CALL = 15_000.0  # Python's part of a call, and waking the pool
_RUN = 8.0  # starting one run of a tile's sum, in steps of that sum
_COPY, _TRANSPOSE = 3.0, 5.0  # per vector
_SUMS_IN_FLIGHT = 8  # two FMA units, four cycles deep


def multiply(rows: float, vectors: float, depth: float, runs: float = 1) -> float:
    """A product of rows x depth by depth x vectors, whose depth comes in `runs` parts."""
    return max(max(rows, 4) * vectors, ceil_rows(rows) * _SUMS_IN_FLIGHT) * (depth + _RUN * runs / 2) / 2


def ceil_rows(rows: float) -> float:
    return -(-rows // 6)


def move(vectors: float, is_copy: bool = True) -> float:
    return vectors * (_COPY if is_copy else _TRANSPOSE)


def stream(lanes: int) -> float:
    """Reading one vector from main memory while every core does."""
    return lanes * 1.25


def wti(ctx: mi.Context, problem: mi.Problem, cycles: float) -> float:
    """From a kernel's cycles, summed over the threads. It cannot outrun its operands' traffic."""
    ideal: float = ctx.target.ideal_cycles(problem)
    estimate = max(cycles, ctx.target.traffic_cycles(problem)) + 0.1 * cycles + _CALL
    return max((ideal + _CALL) / estimate, mi.WTI_COMPUTED_MIN)
