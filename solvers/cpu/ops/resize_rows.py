"""Enlarging images with few channels. Each source row is stretched once, and vectors run along the rows."""

from __future__ import annotations

from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import ResizeProblem
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.program import Stage
from solvers.cpu.jit.values import Int
from solvers.cpu.micro import ragged
from solvers.cpu.micro.walking import runs, share, vectors
from solvers.cpu.ops.base import CpuOperationSolver
from solvers.cpu.ops.resize import Axis, X, Y, constants_of, taps
from solvers.cpu.sizing import LINE, Scratch, ceil_div

_LONGEST_ROW = 32 << 10  # elements, so that two stay in the second cache
_NEEDS_IMAGES = mi.Refusal(f"needs two axes, and rows of at most {_LONGEST_ROW} elements")


class Rows(NamedTuple):
    lines: int  # of the result
    tasks: int
    c: int
    w: Axis
    h: Axis
    weights_at: int  # in bytes of scratch, after each column's offsets
    rows_at: int
    row_bytes: int


def _resize_rows(k: Builder, mode: str, is_planar: bool, dtype: str) -> None:
    task, p = k.task(Rows)
    offsets, weights, rows = map(task.scratch.plus_bytes, (0, p.weights_at, p.rows_at))
    with k.loop(p.w.out_size) as column:
        for tap, (index, weight) in enumerate(taps(k, task, mode, 0, p.w, column)):
            offsets.set_word(2 * column + tap, index * p.c)
            (weights + (2 * column + tap)).store(weight.shuffle([0]))

    def stretch(source: Pointer, target: Pointer) -> None:
        with k.loop(p.w.out_size) as column:
            places = [2 * column + tap for tap in range(1 + (mode == "linear"))]
            pixels = [source + offsets.word(place) for place in places]
            for at, lanes in [(k.int(0), None)] if is_planar else vectors(k, p.c):
                values = [pixel.load(1) if is_planar else ragged.load(pixel + at, lanes) for pixel in pixels]
                if mode == "linear":
                    a, b = ((weights + place).load(1).spread(values[0].lanes) for place in places)
                    values = [values[0] * a + values[1] * b]
                target[column * p.c + at] = values[0]

    held, width = [Variable(k.int(-1)) for _ in range(2)], k.int(p.w.out_size) * p.c

    def stretched(line: Int) -> Pointer:
        """Neighbours take turns in the two rows of scratch."""
        is_odd = (line & 1) > 0
        row = rows.plus_bytes((line & 1) * p.row_bytes)
        with k.when(~k.equal(k.select(is_odd, held[1].value, held[0].value), line)):
            stretch(task.buffer(X, dtype) + line * p.w.size * p.c, row)
        held[0].value, held[1].value = (
            k.select(is_odd, held[0].value, line),
            k.select(is_odd, line, held[1].value),
        )
        return row

    for image, first, stop in runs(k, *share(k, p.lines, p.tasks, task.number), p.h.out_size):
        with k.loop(stop, start=first) as line:
            sources = [(stretched(image * p.h.size + i), w) for i, w in taps(k, task, mode, 1, p.h, line)]
            out = task.buffer(Y, dtype) + (image * p.h.out_size + line) * width
            for at, lanes in vectors(k, width):
                terms = [row[at] * weight if mode == "linear" else row[at] for row, weight in sources]
                ragged.store(out + at, sum(terms[1:], terms[0]), lanes)


class CpuResizeRows(CpuOperationSolver):
    problem_type = ResizeProblem

    def IsApplicable(self, ctx: mi.Context, problem: ResizeProblem) -> bool | mi.Refusal:
        return (len(problem.size) == 2 and problem.out_size[1] * problem.c <= _LONGEST_ROW) or _NEEDS_IMAGES

    def cycles(self, problem: ResizeProblem, lanes: int) -> float:
        p, each = problem, 2 if problem.mode == "linear" else 1
        (height, width), stretched = p.out_size, min(p.size[0], each * p.out_size[0])
        stretching = width * (2 if p.c == 1 else 2 + ceil_div(p.c, lanes) * (3 + each))
        return 20 * width + p.n * (
            stretched * stretching + height * (30 + ceil_div(width * p.c, lanes) * 4 * each)
        )

    def GetSolution(self, ctx: mi.Context, problem: ResizeProblem, config: mi.Config) -> mi.Plan:
        p, scratch = problem, Scratch()
        (h, w), lines = map(Axis, p.size, p.out_size), p.n * p.out_size[0]
        scratch.take(16 * w.out_size)
        weights, first, second = (
            scratch.take(4 * size) for size in (2 * w.out_size, *[w.out_size * p.c + LINE] * 2)
        )
        rows = Rows(lines, min(self.tasks(ctx, p), lines), p.c, w, h, weights, first, second - first)
        stage = Stage(routine(_resize_rows, p.mode, p.c == 1, p.dtype), rows, rows.tasks)
        return self.plan(ctx, p, [stage], scratch.nbytes, constants_of(p))
