"""Concatenation."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import ConcatProblem
from solvers.cpu.jit.builder import Builder
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.program import Stage
from solvers.cpu.jit.records import Table
from solvers.cpu.micro import ragged
from solvers.cpu.micro.walking import Grid, vectors
from solvers.cpu.ops.base import CpuOperationSolver
from solvers.cpu.sizing import ceil_div

_ROWS_AT_ONCE = 8  # so few that a line which two inputs share is still in the first cache


class Parts(NamedTuple):
    """The inputs of one type."""

    grid: Grid
    out_slot: int
    inputs: int
    fields: Table  # of each: its slot, offset and pitch, and where its columns start and stop in the result


def _concat(k: Builder, source_dtype: str, dtype: str) -> None:
    task, p = k.task(Parts)
    top, bottom, left, right = p.grid.part(k, task.number)
    with k.loop(bottom, start=top, step=_ROWS_AT_ONCE) as first, k.loop(p.inputs) as number:
        slot, offset, pitch, start, stop = (p.fields[5 * number + field] for field in range(5))
        x, y = task.buffer(slot, source_dtype) + (offset - start), task.buffer(p.out_slot, dtype)
        low, high = k.clamp(start, left, right), k.clamp(stop, left, right)
        with k.loop(k.min(first + _ROWS_AT_ONCE, bottom), start=first) as row:
            for at, lanes in vectors(k, high, low):
                ragged.store(
                    y + (row * p.grid.columns + at), ragged.load(x + (row * pitch + at), lanes), lanes
                )


class CpuConcat(CpuOperationSolver):
    problem_type = ConcatProblem

    def cycles(self, problem: ConcatProblem, lanes: int) -> float:
        return problem.rows * sum([2 + 4 * ceil_div(width, lanes) for width in problem.widths])

    def GetSolution(self, ctx: mi.Context, problem: ConcatProblem, config: mi.Config) -> mi.Plan:
        grid, edges = (
            Grid.of(*problem.y_shape, self.tasks(ctx, problem)),
            [0, *itertools.accumulate(problem.widths)],
        )
        by_type: dict[str, list[int]] = {}
        for slot, view in enumerate(problem.inputs):
            by_type.setdefault(view.dtype, []).extend(
                [slot, view.offset, view.strides[0], *edges[slot : slot + 2]]
            )
        stages = [
            Stage(
                routine(_concat, dtype, problem.dtype),
                Parts(grid, len(problem.inputs), len(fields) // 5, Table(fields)),
                grid.tasks,
            )
            for dtype, fields in by_type.items()
        ]
        return self.plan(ctx, problem, stages)
