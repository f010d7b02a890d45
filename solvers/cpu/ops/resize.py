"""Nearest and linear resizing, with vectors along the channels."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import ResizeProblem
from solvers.cpu.jit.builder import Builder
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.program import Stage
from solvers.cpu.jit.records import Task
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro import ragged
from solvers.cpu.micro.functions import at_least, at_most
from solvers.cpu.micro.walking import Grid, as_float, runs, vectors
from solvers.cpu.ops.base import CpuOperationSolver
from solvers.cpu.sizing import ceil_div

X, Y, _, SHIFT, SCALES = range(5)


class Axis(NamedTuple):
    size: int
    out_size: int


class Resizing(NamedTuple):
    grid: Grid  # the result's pixels and channels
    w: Axis
    h: Axis
    d: Axis


def constants_of(p: ResizeProblem) -> list[float]:
    return [0.5 if p.mode == "linear" and not p.align_corners else 0.0, *p.scales[::-1]]


def taps(k: Builder, task: Task, mode: str, number: int, axis: Axis, position: Int) -> list[tuple[Int, Vec]]:
    """Source pixels with their weights. Axes are numbered from the innermost."""
    last, shift, scale = k.int(axis.size - 1), task.scalar(SHIFT), task.scalar(SCALES + number)
    place = at_least((as_float(k, position) + shift).binary("fmul", scale) - shift, 0)
    first = k.min(place.convert("fptosi", "i64").as_int(), last)
    weight = at_most(place - as_float(k, first), 1).spread(k.lanes)
    both = [(first, 1 - weight), (k.min(first + 1, last), weight)]
    return both if mode == "linear" else both[:1]


def _resize(k: Builder, mode: str, rank: int, dtype: str) -> None:
    task, p = k.task(Resizing)
    x, y, channels = task.buffer(X, dtype), task.buffer(Y, dtype), p.grid.columns
    axes = (p.w, p.h, p.d)[:rank]
    first_pixel, stop_pixel, first_channel, stop_channel = p.grid.part(k, task.number)
    for line, first, stop in runs(k, first_pixel, stop_pixel, p.w.out_size):
        rest, pitch = line, k.int(p.w.size * channels)
        rows = [(x, k.zero().constant(1))]
        for axis in range(1, rank):
            rest, position = divmod(rest, axes[axis].out_size)
            pairs = itertools.product(rows, taps(k, task, mode, axis, axes[axis], position))
            rows = [(row + index * pitch, share * weight) for (row, share), (index, weight) in pairs]
            pitch *= axes[axis].size
        with k.loop(stop, start=first) as column:
            pairs = itertools.product(rows, taps(k, task, mode, 0, p.w, column))
            corners = [
                (row + (rest * pitch + i * channels), share * weight) for (row, share), (i, weight) in pairs
            ]
            out = y + (line * p.w.out_size + column) * channels
            for at, lanes in vectors(k, stop_channel, first_channel):
                values = [ragged.load(corner + at, lanes) for corner, _ in corners]
                if mode == "linear":
                    values = [value * weight for value, (_, weight) in zip(values, corners, strict=True)]
                ragged.store(out + at, sum(values[1:], values[0]), lanes)


class CpuResize(CpuOperationSolver):
    problem_type = ResizeProblem

    def cycles(self, problem: ResizeProblem, lanes: int) -> float:
        taps = 2 ** len(problem.size) if problem.mode == "linear" else 1
        return problem.n * math.prod(problem.out_size) * (10 + ceil_div(problem.c, lanes) * (3 + taps))

    def GetSolution(self, ctx: mi.Context, problem: ResizeProblem, config: mi.Config) -> mi.Plan:
        p = problem
        w, h, d = [*map(Axis, p.size[::-1], p.out_size[::-1]), *[Axis(1, 1)] * 2][:3]
        grid = Grid.of(p.n * math.prod(p.out_size), p.c, self.tasks(ctx, p))
        stage = Stage(routine(_resize, p.mode, len(p.size), p.dtype), Resizing(grid, w, h, d), grid.tasks)
        return self.plan(ctx, p, [stage], constants=constants_of(p))
