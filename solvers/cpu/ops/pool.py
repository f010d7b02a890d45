"""Maximum and average pooling, with vectors along the channels."""

from __future__ import annotations

import math
from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import PoolProblem
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.program import Stage
from solvers.cpu.jit.values import Int
from solvers.cpu.micro import ragged
from solvers.cpu.micro.functions import maximum
from solvers.cpu.micro.walking import Grid, as_float, runs, vector_groups
from solvers.cpu.ops.base import CpuOperationSolver
from solvers.cpu.sizing import ceil_div


class Axis(NamedTuple):
    size: int
    out_size: int
    window: int
    stride: int
    pad: int


class Pooling(NamedTuple):
    grid: Grid  # the result's pixels and channels
    d: Axis
    h: Axis
    w: Axis
    counts_pad: int


def _pool(k: Builder, mode: str, dtype: str) -> None:
    task, p = k.task(Pooling)
    x, y, channels = task.buffer(0, dtype), task.buffer(1, dtype), p.grid.columns
    first_pixel, stop_pixel, first_channel, stop_channel = p.grid.part(k, task.number)

    def reach(axis: Axis, position: Int) -> tuple[Int, Int, Int]:
        """The window's start and stop inside the image, and its share of the divisor."""
        first = position * axis.stride - axis.pad
        start, stop = k.max(first, 0), k.min(first + axis.window, axis.size)
        padded = k.min(axis.window, axis.size + axis.pad - first)
        return start, stop, k.select(k.int(p.counts_pad) > 0, padded, stop - start)

    for line, first, stop in runs(k, first_pixel, stop_pixel, p.w.out_size):
        rest, out_row = divmod(line, p.h.out_size)
        image, out_plane = divmod(rest, p.d.out_size)
        (front, back, depth), (top, bottom, height) = reach(p.d, out_plane), reach(p.h, out_row)
        with k.loop(stop, start=first) as out_column:
            left, right, width = reach(p.w, out_column)
            out = y + (line * p.w.out_size + out_column) * channels
            scale = (1 / as_float(k, depth * height * width)).spread(k.lanes)
            for places, lanes in vector_groups(k, stop_channel, first_channel):
                results = [Variable(k.zero().constant(-math.inf if mode == "max" else 0)) for _ in places]
                with k.loop(back, start=front) as plane, k.loop(bottom, start=top) as row:
                    source = x + ((image * p.d.size + plane) * p.h.size + row) * (p.w.size * channels)
                    with k.loop(right * channels, start=left * channels, step=channels) as pixel:
                        for at, result in zip(places, results, strict=True):
                            value = ragged.load(source + (pixel + at), lanes)
                            result.value = (
                                maximum(value, result.value) if mode == "max" else result.value + value
                            )
                for at, result in zip(places, results, strict=True):
                    ragged.store(out + at, result.value if mode == "max" else result.value * scale, lanes)


class CpuPool(CpuOperationSolver):
    problem_type = PoolProblem

    def cycles(self, problem: PoolProblem, lanes: int) -> float:
        each = ceil_div(problem.c, lanes) * (2 * math.prod(problem.window) + 4)
        return problem.n * math.prod(problem.out_size) * (20 + each)

    def GetSolution(self, ctx: mi.Context, problem: PoolProblem, config: mi.Config) -> mi.Plan:
        p = problem
        d, h, w = [*[Axis(1, 1, 1, 1, 0)] * 2, *map(Axis, p.size, p.out_size, p.window, p.stride, p.pad)][-3:]
        grid = Grid.of(p.n * math.prod(p.out_size), p.c, self.tasks(ctx, p))
        stage = Stage(
            routine(_pool, p.mode, p.dtype), Pooling(grid, d, h, w, p.count_include_pad), grid.tasks
        )
        return self.plan(ctx, p, [stage])
