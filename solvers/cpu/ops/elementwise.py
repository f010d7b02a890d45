"""An expression over broadcast or strided inputs, in one pass."""

from __future__ import annotations

import math
from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import ElementwiseProblem
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.program import Stage
from solvers.cpu.jit.records import Table
from solvers.cpu.micro import ragged
from solvers.cpu.micro.walking import Grid, fetch, kind_of, runs, vectors
from solvers.cpu.ops import formulas
from solvers.cpu.ops.base import CpuOperationSolver
from solvers.cpu.ops.formulas import Formula
from solvers.cpu.sizing import ceil_div


class Elements(NamedTuple):
    """The grid's columns are the last axis. Its rows are the one before, and then the outer axes."""

    grid: Grid
    run: int  # the length of the axis before the last
    outer_axes: int
    outer_sides: Table  # innermost first
    views: Table  # the inputs' offsets, and then their strides along each axis, innermost first


def _map(
    k: Builder, inputs: tuple[tuple[str, str], ...], expression: tuple[Formula, ...], dtype: str
) -> None:
    task, p = k.task(Elements)
    count, columns = len(inputs), p.grid.columns
    constants = [
        task.scalar(count + 2 + i).spread(k.lanes) for i in range(sum(f.constants for f in expression))
    ]
    offsets, steps, pitches = ([p.views[line * count + i] for i in range(count)] for line in range(3))
    starts = [task.buffer(i, stored) + offsets[i] for i, (stored, _) in enumerate(inputs)]
    out = task.buffer(count, dtype)
    top, bottom, left, right = p.grid.part(k, task.number)
    for outer, first, stop in runs(k, top, bottom, p.run):
        rest, planes = Variable(outer), [Variable(start) for start in starts]
        with k.loop(p.outer_axes) as axis:
            rest.value, index = divmod(rest.value, p.outer_sides[axis])
            for i, plane in enumerate(planes):
                plane.value += index * p.views[(axis + 3) * count + i]
        with k.loop(stop, start=first) as row:
            lines = [plane.value + row * pitch for plane, pitch in zip(planes, pitches, strict=True)]
            for at, lanes in vectors(k, right, left):
                values = [fetch(lines[i], kind, steps[i], at, lanes) for i, (_, kind) in enumerate(inputs)]
                result = formulas.evaluate(expression, values, constants, dtype)
                ragged.store(out + ((outer * p.run + row) * columns + at), result, lanes)


class CpuElementwise(CpuOperationSolver):
    problem_type = ElementwiseProblem

    def cycles(self, problem: ElementwiseProblem, lanes: int) -> float:
        loads = sum([lanes if view.strides[-1] > 1 else 2 for view in problem.inputs])
        each = 2 + loads + formulas.cycles_of(problem.expression)
        return math.prod(problem.shape[:-1]) * (2 + ceil_div(problem.shape[-1], lanes) * each)

    def GetSolution(self, ctx: mi.Context, problem: ElementwiseProblem, config: mi.Config) -> mi.Plan:
        # An axis of one element would only make the vectors, or the runs, short.
        axes = [axis for axis, side in enumerate(problem.shape) if side > 1][::-1]
        lines = [[view.strides[axis] for view in problem.inputs] for axis in axes]
        lines += [[1] * len(problem.inputs)] * (2 - len(axes))
        sides = [problem.shape[axis] for axis in axes] + [1] * (2 - len(axes))
        grid = Grid.of(math.prod(sides[1:]), sides[0], self.tasks(ctx, problem))
        views = Table([view.offset for view in problem.inputs] + [step for line in lines for step in line])
        inputs = tuple([(view.dtype, kind_of(s)) for view, s in zip(problem.inputs, lines[0], strict=True)])
        kernel = routine(_map, inputs, formulas.formulas_of(problem.expression), problem.dtype)
        stage = Stage(kernel, Elements(grid, sides[1], len(sides) - 2, Table(sides[2:]), views), grid.tasks)
        return self.plan(ctx, problem, [stage], constants=formulas.constants_of(problem.expression))
