"""Checks a kernel's first result against the reference, where nothing else has."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

import miopen_py as mi
from miopen_py import internal
from solvers.gpu.device.launch import Kernel
from solvers.gpu.device.verdicts import Verdicts

_MOST_TABLE_ELEMENTS = 2**22
_MOST_BAGS = 2**12
_PROBES = 4096


def vet(
    ctx: mi.Context, problem: mi.Problem, option: Any, kernels: Sequence[Kernel], known: Verdicts
) -> bool:
    """False if the check must wait. It runs on sample data: a user's may be all zeros, or hold NaN."""
    runtime = ctx.target.runtime
    if not kernels:
        return True
    if known.fault(kernels) is None and not known.have_passed(kernels):
        if runtime.capturing():
            return False
        try:
            with np.errstate(all="ignore"):
                fault = _first_fault(ctx, problem, option)
        except Exception as error:
            internal.reraise_interruption(error)
            if not runtime.is_out_of_memory(error):
                raise
            return True  # with no verdict, so that a smaller problem or a later process checks them
        if not fault or _can_be_judged(problem):
            known.record(kernels, fault and f"on {problem.label()}, {fault}")
    if (failure := known.fault(kernels)) is not None:
        raise mi.SolverError(f"it gives wrong results on {ctx.target.hardware.architecture}: {failure}")
    return True


def _first_fault(ctx: mi.Context, problem: mi.Problem, option: Any) -> str:
    calls: list[mi.Problem] = [problem]
    if isinstance(problem, mi.EmbeddingProblem):
        problem = _with_small_tables(problem)
        calls = [problem, *map(problem._fitted, problem._other_call_shapes)]  # int32 has kernels of its own
    for call in calls:
        sized = attrs.evolve(option, workspace=option.solver.GetWorkspaceSize(ctx, call, option.config))
        if fault := internal.Bench(ctx, problem, call=call, sampled=True).check(sized).fault:
            return fault
    return ""


def _with_small_tables(problem: mi.EmbeddingProblem) -> mi.EmbeddingProblem:
    """Real ones fill the card, and leave no room for a second set."""
    most_rows = max(_MOST_TABLE_ELEMENTS // sum(problem.dims), 2)
    return problem.replace(
        tables=[(min(rows, most_rows), dim) for rows, dim in problem.tables],
        batch=min(problem.batch, max(_MOST_BAGS // problem.feature_count, 1)),
    )


def _can_be_judged(problem: mi.Problem) -> bool:
    """A result with an infinity, or of zeros alone, may fail every check and so shows nothing."""
    if not isinstance(problem, internal.OperationProblem):
        return True
    rng, size = np.random.default_rng(0), problem.operands[-1].size
    inputs, indices = problem.sample(rng), np.append(rng.integers(0, size, _PROBES), [0, size - 1])
    expected = problem.reference_at(inputs, "y", indices)
    return bool(np.isfinite(expected).all() and expected.any())
