"""Products of strided matrices. A is read where it lies, and B is packed a tile's width at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import MatmulProblem
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.program import Stage
from solvers.cpu.jit.records import Table
from solvers.cpu.micro import ragged
from solvers.cpu.micro.walking import fetch, share, vectors
from solvers.cpu.ops import strips
from solvers.cpu.ops.base import CpuOperationSolver
from solvers.cpu.ops.strips import Product
from solvers.cpu.sizing import Scratch, ceil_div

_MOST_ROWS, _LONGEST_SUM = 384, 256  # of a task, and of a packed piece of B


class Matrix(NamedTuple):
    offset: int
    row: int
    column: int


class Matmul(NamedTuple):
    """A task is a part of the rows of one strip of columns."""

    rows: int
    depth: int
    columns: int
    row_parts: int
    strips: int
    a: Matrix
    b: Matrix
    axes: int
    batch: Table  # each axis, from the innermost: its side, and the strides of A and B
    b_at: int  # in bytes of scratch, after the factors
    sums_at: int
    multiply: Routine


def _matmul(k: Builder, b_kind: str) -> None:
    task, p = k.task(Matmul)
    pitch, factors = strips.tile_shape(k.isa)[1] * k.lanes, task.scratch
    rest, row_part = divmod(task.number, p.row_parts)
    matrix, strip = divmod(rest, p.strips)
    top, bottom = share(k, p.rows, p.row_parts, row_part)
    first, stop = share(k, k.ceil_div(p.columns, k.lanes), p.strips, strip)
    left, width = first * k.lanes, k.min(stop * k.lanes, p.columns) - first * k.lanes
    a = Variable(task.buffer(0) + (p.a.offset + top * p.a.row))
    b, outer = Variable(task.buffer(1) + (p.b.offset + left * p.b.column)), Variable(matrix)
    with k.loop(p.axes) as axis:
        outer.value, index = divmod(outer.value, p.batch[3 * axis])
        a.value += index * p.batch[3 * axis + 1]
        b.value += index * p.batch[3 * axis + 2]
    packed, sums = map(factors.plus_bytes, (p.b_at, p.sums_at))
    with k.loop(width, step=k.lanes) as at:
        factors[at] = k.zero().constant(1)
        with k.loop(bottom - top + strips.tile_shape(k.isa)[0][0]) as row:
            sums[row * pitch + at] = k.zero()
    with k.loop(p.depth, step=_LONGEST_SUM) as done:
        depth, piece = k.min(p.depth - done, _LONGEST_SUM), b.value + done * p.b.row
        if b_kind == "transposed":
            for place, vector in strips.transposed(k, piece, p.b.column, width, depth):
                packed[place] = vector
        else:
            with k.loop(depth) as step:
                for at, lanes in vectors(k, width):
                    packed[step * pitch + at] = fetch(piece + step * p.b.row, b_kind, p.b.column, at, lanes)
        rows = (a.value + done * p.a.column, p.a.row, p.a.column, bottom - top)
        k.call(p.multiply, Product(*rows, depth, packed, stop - first, sums, factors))
    y = task.buffer(2) + ((matrix * p.rows + top) * p.columns + left)
    with k.loop(bottom - top) as row:
        for at, lanes in vectors(k, width):
            ragged.store(y + (row * p.columns + at), sums[row * pitch + at], lanes)


class CpuMatmul(CpuOperationSolver):
    problem_type = MatmulProblem

    def cycles(self, problem: MatmulProblem, lanes: int) -> float:
        p = problem
        return math.prod(p.batch) * ceil_div(p.columns, lanes) * (p.depth * (0.6 * p.rows + 6) + 6 * p.rows)

    def GetSolution(self, ctx: mi.Context, problem: MatmulProblem, config: mi.Config) -> mi.Plan:
        p, lanes, (heights, most) = problem, ctx.target.lanes, strips.tile_shape(ctx.target.isa)
        across, row_bytes, scratch = ceil_div(p.columns, most * lanes), 4 * most * lanes, Scratch()
        panels = math.prod(p.batch) * across
        wanted = ceil_div(min(self.tasks(ctx, p), 4 * ctx.threads), panels)
        parts = max(ceil_div(p.rows, _MOST_ROWS), min(wanted, ceil_div(p.rows, 4 * heights[0])))
        _, b_at, sums_at = (
            scratch.take(rows * row_bytes) for rows in (1, _LONGEST_SUM, _MOST_ROWS + heights[0])
        )
        a, b = (Matrix(view.offset, *view.strides[-2:]) for view in (p.a, p.b))
        axes = list(zip(p.batch, p.a.strides, p.b.strides, strict=False))[::-1]
        batch = Table([field for axis in axes for field in axis])
        matmul = Matmul(
            p.rows,
            p.depth,
            p.columns,
            parts,
            across,
            a,
            b,
            len(axes),
            batch,
            b_at,
            sums_at,
            strips.ADD_PRODUCT,
        )
        kind = "dense" if b.column == 1 else "transposed" if b.row == 1 else "strided"
        return self.plan(ctx, p, [Stage(routine(_matmul, kind), matmul, panels * parts)], scratch.nbytes)
