"""What models do between convolutions: changing the layout, and max pooling."""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.jit import program
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.kernels.transpose import QUAD, load_transposed

BLOCK = 64


class Matrices(NamedTuple):
    """Of the source. A task is one block."""

    rows: int
    columns: int


def transpose(k: Builder, dtype: str) -> None:
    """Through a block on the stack: rows that lie a power of two apart would evict each other."""
    task, p = k.task(Matrices)
    rest, block_column = divmod(task.number, k.ceil_div(p.columns, BLOCK))
    matrix, block_row = divmod(rest, k.ceil_div(p.rows, BLOCK))
    top, left, start = block_row * BLOCK, block_column * BLOCK, matrix * p.rows * p.columns
    rows, columns = k.min(p.rows - top, BLOCK), k.min(p.columns - left, BLOCK)
    source = task.buffer(program.FIRST, dtype) + (start + top * p.columns + left)
    out = task.buffer(program.OUT, dtype) + (start + left * p.rows + top)
    block, quads = k.stack(BLOCK * BLOCK), columns - columns % QUAD
    with k.loop(rows, step=k.lanes) as row:
        lines = [source + k.min(row + lane, rows - 1) * p.columns for lane in range(k.lanes)]
        for width, first, stop in ((QUAD, k.int(0), quads), (1, quads, columns)):
            with k.loop(stop, start=first, step=width) as column:
                for i, vector in enumerate(load_transposed([line + column for line in lines], width)):
                    block[(column + i) * BLOCK + row] = vector
    whole = rows - rows % k.lanes
    with k.loop(columns) as column:
        with k.loop(whole, step=k.lanes) as row:
            out[column * p.rows + row] = block[column * BLOCK + row]
        with k.when(whole < rows):
            (out + (column * p.rows + whole)).store_first(block[column * BLOCK + whole], rows - whole)


class PooledAxis(NamedTuple):
    size: int
    out_size: int
    window: int
    stride: int
    pad: int


class Pooling(NamedTuple):
    """Of (N, H, W, C) images. A task is one row of the output."""

    h: PooledAxis
    w: PooledAxis
    channels: int


def max_pool(k: Builder, dtype: str) -> None:
    task, p = k.task(Pooling)
    image, out_row = divmod(task.number, p.h.out_size)
    source = task.buffer(program.FIRST, dtype) + image * p.h.size * p.w.size * p.channels
    out = task.buffer(program.OUT, dtype) + task.number * p.w.out_size * p.channels
    whole = p.channels - p.channels % k.lanes

    def reach(axis: PooledAxis, position: Int) -> tuple[Int, Int]:
        first = position * axis.stride - axis.pad
        return k.max(first, 0), k.min(first + axis.window, axis.size)

    top, bottom = reach(p.h, out_row)
    with k.loop(p.w.out_size) as out_column:
        (left, right), pixel = reach(p.w, out_column), out + out_column * p.channels

        def largest(first: Pointer, count: Int | None) -> Vec:
            best = Variable(k.zero().constant(float("-inf")))
            with k.loop(bottom, start=top) as row, k.loop(right, start=left) as column:
                at = first + (row * p.w.size + column) * p.channels
                value = at.load() if count is None else at.load_first(count)
                best.value = k.select((value > best.value) | value.compare("uno", value), value, best.value)
            return best.value

        with k.loop(whole, step=k.lanes) as channel:
            pixel[channel] = largest(source + channel, None)
        with k.when(whole < p.channels):
            (pixel + whole).store_first(largest(source + whole, p.channels - whole), p.channels - whole)
