"""What models do between convolutions: changing the layout, pooling, and a classifier."""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.jit import program
from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro.transpose import QUAD, load_transposed

BLOCK = 64
FEATURES_AT_ONCE = 4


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

        def largest(first: Pointer, count: Index | None) -> Vec:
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


def mean(k: Builder, dtype: str) -> None:
    """Over the rows. A task is a block of columns of one matrix."""
    task, p = k.task(Matrices)
    matrix, block = divmod(task.number, k.ceil_div(p.columns, BLOCK))
    source = task.buffer(program.FIRST, dtype) + matrix * p.rows * p.columns
    out = task.buffer(program.OUT, dtype) + matrix * p.columns
    rows = k.int(p.rows).as_vector().convert("sitofp", "float").spread(k.lanes)
    with k.loop(k.min((block + 1) * BLOCK, p.columns), start=block * BLOCK, step=k.lanes) as column:
        left = p.columns - column
        for is_whole in k.branch(left >= k.lanes):
            total = Variable(k.zero())
            with k.loop(p.rows) as row:
                at = source + (row * p.columns + column)
                total.value += at.load() if is_whole else at.load_first(left)
            if is_whole:
                out[column] = total.value / rows
            else:
                (out + column).store_first(total.value / rows, left)


class Linear(NamedTuple):
    """A task is a block of features."""

    rows: int
    inputs: int
    features: int
    has_bias: int


def linear(k: Builder, dtype: str) -> None:
    """Dot products with the weights as they lie: for so few rows, reading them is the whole cost."""
    task, p = k.task(Linear)
    x, w, bias, out = (
        task.buffer(slot, dtype) for slot in (program.FIRST, program.SECOND, program.BIAS, program.OUT)
    )
    first, whole = task.number * BLOCK, p.inputs - p.inputs % k.lanes
    with k.loop(k.min(first + BLOCK, p.features), start=first, step=FEATURES_AT_ONCE) as start:
        features = [k.min(start + i, p.features - 1) for i in range(FEATURES_AT_ONCE)]
        lines = [w + feature * p.inputs for feature in features]
        with k.loop(p.rows) as row:
            values, left = x + row * p.inputs, p.inputs - whole
            ends = [(line + whole).load_first(left) for line in (values, *lines)]
            sums = [Variable(ends[0] * end) for end in ends[1:]]
            with k.loop(whole, step=k.lanes) as at:
                for total, line in zip(sums, lines, strict=True):
                    total.value += values[at] * line[at]
            for feature, total in zip(features, sums, strict=True):
                result = Variable(_across_lanes(total.value))
                with k.when(p.has_bias > 0):
                    result.value += (bias + feature).load(1)
                (out + (row * p.features + feature)).store(result.value)


def _across_lanes(vector: Vec) -> Vec:
    while (half := vector.lanes // 2) >= 1:
        vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
    return vector
