"""The cost model behind WTI and the number of tasks, in cycles of one core."""

from __future__ import annotations

import miopen_py as mi
from solvers.cpu.embedding.rows import Style
from solvers.cpu.jit.elements import ITEMSIZE

_CALL = 40_000.0  # Python's part of a call, and waking the pool
_BAG = 20.0
_LOOKUP = 30.0  # reaching a row at random
_SORT = 30.0  # per index
_UPDATE, _RUN_TIME_DIM = 40.0, 20.0  # per row
_BYTE = 0.25


def cycles(ctx: mi.Context, problem: mi.EmbeddingProblem, style: Style, indices: int) -> float:
    """Summed over the threads, if every index names another row."""
    dim = problem.total_dim / problem.feature_count
    steps = dim if style.scalar else dim / ctx.target.lanes
    per_bag = _BAG + _BYTE * dim * ITEMSIZE[problem.grad_dtype]
    per_index = _LOOKUP + steps + _BYTE * dim * ITEMSIZE[problem.weights_dtype]
    if problem.direction == "bwd":
        per_index = 1.5 * per_index + _SORT + _UPDATE + _RUN_TIME_DIM * (not style.dim)
        per_index += 8 * _BYTE * dim * (problem.optimizer == "adagrad")
    return problem.feature_count * problem.batch * per_bag + indices * per_index


def wti(ctx: mi.Context, problem: mi.EmbeddingProblem, style: Style) -> float:
    ideal: float = max(ctx.target.arithmetic_cycles(problem), ctx.target.traffic_cycles(problem))
    estimate = max(cycles(ctx, problem, style, problem.index_count), ideal)
    return max((ideal + _CALL) / (estimate + _CALL), mi.WTI_COMPUTED_MIN)
