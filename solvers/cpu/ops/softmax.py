"""Softmax, in three passes over lines that stay in the cache."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import SoftmaxProblem
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.program import Stage
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro import functions, ragged
from solvers.cpu.micro.walking import Grid, across_lanes, vectors
from solvers.cpu.ops.base import CpuOperationSolver
from solvers.cpu.sizing import ceil_div


class Lines(NamedTuple):
    grid: Grid  # the outer and the inner axis
    length: int


def _softmax(k: Builder, is_last_axis: bool) -> None:
    task, p = k.task(Lines)
    top, bottom, left, right = p.grid.part(k, task.number)
    inner, lowest = p.grid.columns, k.zero().constant(-math.inf)

    def line(start: Int, lanes: Int | None) -> None:
        x, y = task.buffer(0) + start, task.buffer(1) + start

        def places() -> Iterator[tuple[Int, Int | None]]:
            if is_last_axis:
                yield from vectors(k, p.length)
            else:
                with k.loop(p.length * inner, step=inner) as at:
                    yield at, lanes

        def load(at: Int, count: Int | None) -> Vec:
            value = ragged.load(x + at, count)
            return value if count is None else k.select(k.first_lanes(count), value, lowest)

        peaks, sums = Variable(lowest), Variable(k.zero("fp64"))
        for at, count in places():
            peaks.value = functions.at_least(peaks.value, load(at, count))
        peak = across_lanes(peaks.value, functions.at_least).spread(k.lanes) if is_last_axis else peaks.value
        for at, count in places():
            ragged.store(y + at, weight := functions.exp(load(at, count) - peak), count)
            sums.value += weight.convert("fpext", "double")
        total = sums.value.convert("fptrunc", "float")
        factor = (1 / across_lanes(total)).spread(k.lanes) if is_last_axis else 1 / total
        for at, count in places():
            ragged.store(y + at, ragged.load(y + at, count) * factor, count)

    with k.loop(bottom, start=top) as row:
        for at, lanes in [(k.int(0), None)] if is_last_axis else vectors(k, right, left):
            line(row * p.length * inner + at, lanes)


class CpuSoftmax(CpuOperationSolver):
    problem_type = SoftmaxProblem

    def cycles(self, problem: SoftmaxProblem, lanes: int) -> float:
        p = problem
        if p.inner == 1:
            return p.outer * (50 + 22 * ceil_div(p.length, lanes))
        return p.outer * ceil_div(p.inner, lanes) * (15 + 22 * p.length)

    def GetSolution(self, ctx: mi.Context, problem: SoftmaxProblem, config: mi.Config) -> mi.Plan:
        grid = Grid.of(problem.outer, problem.inner, self.tasks(ctx, problem))
        stage = Stage(routine(_softmax, problem.inner == 1), Lines(grid, problem.length), grid.tasks)
        return self.plan(ctx, problem, [stage])
