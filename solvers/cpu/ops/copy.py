"""Copies of views, row by row, with any padding."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import CopyProblem
from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.program import Stage
from solvers.cpu.jit.records import Table
from solvers.cpu.jit.values import Bool, Int
from solvers.cpu.micro import ragged
from solvers.cpu.micro.walking import Grid, fetch, kind_of, runs, vectors
from solvers.cpu.ops.base import CpuOperationSolver
from solvers.cpu.sizing import ceil_div

X, Y, _, VALUE = range(4)


class Axis(NamedTuple):
    size: int
    stride: int
    before: int
    out_size: int

    @property
    def is_padded(self) -> bool:
        return self.out_size > self.size


@functools.lru_cache(maxsize=64)
def merged_axes(problem: CopyProblem) -> tuple[Axis, ...]:
    """As few axes as describe the same copy, but at least two. The innermost comes first."""
    axes: list[Axis] = []
    pads = problem.pad or ((0, 0),) * len(problem.shape)
    for size, stride, (before, after) in zip(
        problem.shape[::-1], problem.source.strides[::-1], pads[::-1], strict=True
    ):
        axis = Axis(size, stride, before, before + size + after)
        if axis.out_size == 1:
            continue
        inner = axes[-1] if axes else None
        is_linear = problem.mode == "constant" or not axis.is_padded
        if inner and is_linear and not inner.is_padded and stride == inner.size * inner.stride:
            axes[-1] = Axis(size * inner.size, inner.stride, before * inner.size, axis.out_size * inner.size)
        else:
            axes.append(axis)
    return (*axes, *[Axis(1, 1, 0, 1)] * (2 - len(axes)))


class Rows(NamedTuple):
    grid: Grid  # of the result
    offset: int
    reflects: int
    fills: int  # whether the pad is a constant
    column: Axis
    row: Axis
    outer_axes: int
    outer: Table  # their fields


def _copy_rows(k: Builder, source_dtype: str, kind: str, dtype: str) -> None:
    task, p = k.task(Rows)
    x, y, value = task.buffer(X, source_dtype) + p.offset, task.buffer(Y, dtype), task.scalar(VALUE)
    top, bottom, left, right = p.grid.part(k, task.number)

    def source(axis: Axis, position: Index) -> tuple[Int, Bool]:
        """The offset to read, and whether the constant takes its place."""
        index = k.int(position) - axis.before
        nearest = k.clamp(index, 0, axis.size - 1)
        chosen = k.select(k.int(p.reflects) > 0, 2 * nearest - index, nearest)
        return chosen * axis.stride, ~k.equal(index, nearest) & (k.int(p.fills) > 0)

    inside = [k.clamp(edge, left, right) for edge in (p.column.before, p.column.before + p.column.size)]
    for outer, first, stop in runs(k, top, bottom, p.row.out_size):
        rest, plane, is_filled = Variable(outer), Variable(x), Variable(k.truth(False))
        with k.loop(p.outer_axes) as number:
            axis = Axis._make(p.outer[number * 4 + field] for field in range(4))
            rest.value, position = divmod(rest.value, axis.out_size)
            offset, is_outside = source(axis, position)
            plane.value += offset
            is_filled.value |= is_outside
        with k.loop(stop, start=first) as row:
            offset, is_outside = source(p.row, row)
            line, out = plane.value + offset, y + (outer * p.row.out_size + row) * p.grid.columns
            start, end = (k.select(is_filled.value | is_outside, right, edge) for edge in inside)
            for at, lanes in vectors(k, end, start):
                ragged.store(out + at, fetch(line, kind, p.column.stride, at - p.column.before, lanes), lanes)
            with k.when(end - start < right - left), k.loop(2) as side:
                low, high = k.select(side < 1, left, end), k.select(side < 1, start, right)
                for fills in k.branch(k.int(p.fills) > 0):
                    if fills:
                        for at, lanes in vectors(k, high, low):
                            ragged.store(out + at, value.spread(k.lanes), lanes)
                        continue
                    with k.loop(high, start=low) as at:
                        (out + at).store((line + source(p.column, at)[0]).load(1))


class CpuCopy(CpuOperationSolver):
    problem_type = CopyProblem

    def cycles(self, problem: CopyProblem, lanes: int) -> float:
        column = merged_axes(problem)[0]
        each = 4 + 2 * lanes * (column.stride > 1)
        return math.prod(problem.y_shape) // column.out_size * (8 + ceil_div(column.out_size, lanes) * each)

    def GetSolution(self, ctx: mi.Context, problem: CopyProblem, config: mi.Config) -> mi.Plan:
        column, row, *outer = merged_axes(problem)
        grid = Grid.of(
            math.prod(problem.y_shape) // column.out_size, column.out_size, self.tasks(ctx, problem)
        )
        modes = (problem.mode == "reflect", problem.mode == "constant")
        fields = Table([field for axis in outer for field in axis])
        rows = Rows(grid, problem.source.offset, *modes, column, row, len(outer), fields)
        kernel = routine(_copy_rows, problem.source.dtype, kind_of(column.stride), problem.dtype)
        return self.plan(ctx, problem, [Stage(kernel, rows, grid.tasks)], constants=[problem.value])
