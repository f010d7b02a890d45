"""Copies whose source is contiguous along another axis than the result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import CopyProblem
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.program import Stage
from solvers.cpu.jit.records import Table
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro import ragged
from solvers.cpu.micro.transpose import QUAD, load_transposed
from solvers.cpu.micro.walking import runs, share, vectors
from solvers.cpu.ops.base import CpuOperationSolver
from solvers.cpu.ops.copy import X, Y, merged_axes
from solvers.cpu.sizing import ceil_div

_BLOCK = 64
_STRIP = 1024  # pixels of an image with few channels
_NEEDS_TRANSPOSITION = mi.Refusal("needs no pad, and a source that is contiguous along an outer axis")


class Matrices(NamedTuple):
    """Row r and column c of a source matrix become row c and column r of the result."""

    rows: int
    columns: int
    pitch: int
    out_pitch: int
    offset: int
    outer_axes: int
    outer: Table  # the size, the stride and the result's stride of each
    blocks: int  # of all matrices
    tasks: int


def _blocks(
    k: Builder, dtypes: tuple[str, str], height: int, width: int
) -> Iterator[tuple[Matrices, Pointer, Pointer, Int, Int]]:
    """Each block of this task: its first elements in the source and the result, its rows and its columns."""
    task, p = k.task(Matrices)
    down, across = k.ceil_div(p.rows, height), k.ceil_div(p.columns, width)
    for matrix, first, stop in runs(k, *share(k, p.blocks, p.tasks, task.number), down * across):
        rest = Variable(matrix)
        x, y = Variable(task.buffer(X, dtypes[0]) + p.offset), Variable(task.buffer(Y, dtypes[1]))
        with k.loop(p.outer_axes) as axis:
            rest.value, index = divmod(rest.value, p.outer[3 * axis])
            x.value += index * p.outer[3 * axis + 1]
            y.value += index * p.outer[3 * axis + 2]
        with k.loop(stop, start=first) as block:
            # Along the shorter side first, so that a task has whole pixels.
            is_tall = down > across
            top = k.select(is_tall, block // across, block % down) * height
            left = k.select(is_tall, block % across, block // down) * width
            source, out = x.value + (top * p.pitch + left), y.value + (left * p.out_pitch + top)
            yield p, source, out, k.min(p.rows - top, height), k.min(p.columns - left, width)


def _transpose(k: Builder, dtypes: tuple[str, str]) -> None:
    """Through a block on the stack: rows that lie a power of two apart would evict each other."""
    block = k.stack(_BLOCK * _BLOCK)
    for p, source, out, rows, columns in _blocks(k, dtypes, _BLOCK, _BLOCK):
        quads = columns - columns % QUAD
        with k.loop(rows, step=k.lanes) as row:
            lines = [source + k.min(row + lane, rows - 1) * p.pitch for lane in range(k.lanes)]
            for width, first, stop in ((QUAD, k.int(0), quads), (1, quads, columns)):
                with k.loop(stop, start=first, step=width) as column:
                    for i, vector in enumerate(load_transposed([line + column for line in lines], width)):
                        block[(column + i) * _BLOCK + row] = vector
        with k.loop(columns) as column:
            for row, lanes in vectors(k, rows):
                ragged.store(out + (column * p.out_pitch + row), block[column * _BLOCK + row], lanes)


def _shuffled(parts: list[Vec], order: list[int]) -> list[Vec]:
    """The lanes of up to four vectors, in a new order."""
    lanes = parts[0].lanes
    a, b, c, d = (*parts, *parts)[:4]
    low, high = a.shuffle(range(2 * lanes), b), c.shuffle(range(2 * lanes), d)
    return [low.shuffle(order[start : start + lanes], high) for start in range(0, len(order), lanes)]


def _interleave(k: Builder, dtypes: tuple[str, str], planes: int) -> None:
    """A few rows, into a dense result."""
    order = [plane * k.lanes + lane for lane in range(k.lanes) for plane in range(planes)]
    for p, source, out, _, columns in _blocks(k, dtypes, planes, _STRIP):
        whole = columns - columns % k.lanes
        with k.loop(whole, step=k.lanes) as at:
            for i, vector in enumerate(_shuffled([source[at + i * p.pitch] for i in range(planes)], order)):
                out[at * planes + i * k.lanes] = vector
        with k.loop(columns, start=whole) as at, k.loop(planes) as plane:
            (out + (at * planes + plane)).store((source + (plane * p.pitch + at)).load(1))


def _separate(k: Builder, dtypes: tuple[str, str], planes: int) -> None:
    """A few columns, from a dense source."""
    order = [lane * planes + plane for plane in range(planes) for lane in range(k.lanes)]
    for p, source, out, rows, _ in _blocks(k, dtypes, _STRIP, planes):
        whole = rows - rows % k.lanes
        with k.loop(whole, step=k.lanes) as at:
            pixels = [source[at * planes + i * k.lanes] for i in range(planes)]
            for plane, vector in enumerate(_shuffled(pixels, order)):
                out[at + plane * p.out_pitch] = vector
        with k.loop(rows, start=whole) as at, k.loop(planes) as column:
            (out + (column * p.out_pitch + at)).store((source + (at * planes + column)).load(1))


def _contiguous_axis(problem: CopyProblem) -> int | None:
    axes = merged_axes(problem)
    if problem.pad or axes[0].stride <= 1:
        return None
    return next((number for number, axis in enumerate(axes) if axis.stride == 1 < axis.size), None)


class CpuTranspose(CpuOperationSolver):
    problem_type = CopyProblem

    def IsApplicable(self, ctx: mi.Context, problem: CopyProblem) -> bool | mi.Refusal:
        return _contiguous_axis(problem) is not None or _NEEDS_TRANSPOSITION

    def cycles(self, problem: CopyProblem, lanes: int) -> float:
        axes = merged_axes(problem)
        rows, columns = axes[0].size, axes[_contiguous_axis(problem) or 0].size
        moved = rows / lanes if rows <= QUAD else ceil_div(rows, lanes)
        return math.prod(problem.shape) / rows * (moved * 8 + 40 / columns)

    def GetSolution(self, ctx: mi.Context, problem: CopyProblem, config: mi.Config) -> mi.Plan:
        axes, along = merged_axes(problem), _contiguous_axis(problem) or 0
        out_strides = [math.prod([axis.size for axis in axes[:number]]) for number in range(len(axes))]
        rows, columns, pitch, out_pitch = axes[0].size, axes[along].size, axes[0].stride, out_strides[along]
        dtypes = (problem.source.dtype, problem.dtype)
        if rows == out_pitch <= QUAD:
            kernel, height, width = routine(_interleave, dtypes, rows), rows, _STRIP
        elif columns == pitch <= QUAD:
            kernel, height, width = routine(_separate, dtypes, columns), _STRIP, columns
        else:
            kernel, height, width = routine(_transpose, dtypes), _BLOCK, _BLOCK
        outer = [(a.size, a.stride, out_strides[i]) for i, a in enumerate(axes) if i not in (0, along)]
        blocks = math.prod([size for size, _, _ in outer]) * ceil_div(rows, height) * ceil_div(columns, width)
        tasks, fields = min(self.tasks(ctx, problem), blocks), Table([f for axis in outer for f in axis])
        matrices = Matrices(
            rows, columns, pitch, out_pitch, problem.source.offset, len(outer), fields, blocks, tasks
        )
        return self.plan(ctx, problem, [Stage(kernel, matrices, tasks)])
