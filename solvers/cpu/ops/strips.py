"""The product of a strided matrix and a packed strip, which is as wide as one tile."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.isa import Isa
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro.transpose import QUAD, load_transposed


def tile_shape(isa: Isa) -> tuple[tuple[int, ...], int]:
    """Its heights, and its most vectors."""
    return ((6, 4), 4) if isa.registers >= 32 else ((4,), 3)


class Product(NamedTuple):
    """C = C * factors + A x B. Rows of B and C are a tile's vectors, and C has room for a last whole tile."""

    a: Pointer
    a_row: Index
    a_step: Index
    rows: Index
    depth: Index
    b: Pointer
    vectors: Index
    c: Pointer
    factors: Pointer


def _multiply(k: Builder, accumulates: bool) -> None:
    p, (heights, most) = k.arguments(Product), tile_shape(k.isa)
    pitch, row = most * k.lanes, Variable(k.int(0))

    def tile(height: int, width: int) -> None:
        first = row.value
        row.value += height
        lines = [(p.a + k.min(first + i, p.rows - 1) * p.a_row).opaque() for i in range(height)]
        sums = [[Variable(k.zero()) for _ in range(width)] for _ in lines]
        with k.loop(k.max(p.depth, 1)) as step:
            b, at = [p.b[step * pitch + j * k.lanes] for j in range(width)], step * p.a_step
            for line, totals in zip(lines, sums, strict=True):
                scalar = line.broadcast(at)
                for total, vector in zip(totals, b, strict=True):
                    total.value += scalar * vector
        c = p.c + first * pitch
        for i, totals in enumerate(sums):
            for j, total in enumerate(totals):
                place = i * pitch + j * k.lanes
                c[place] = c[place] * p.factors[j * k.lanes] + total.value if accumulates else total.value

    for width in range(1, most + 1):
        with k.when(k.equal(p.vectors, width)), k.while_(lambda: row.value < p.rows):
            left = p.rows - row.value
            is_short = (left <= heights[-1]) | ((left > heights[0]) & (left <= 2 * heights[-1]))
            for takes_short in k.branch(is_short) if heights[1:] else [True]:
                tile(heights[-1] if takes_short else heights[0], width)


PRODUCT, ADD_PRODUCT = routine(_multiply, False), routine(_multiply, True)


def transposed(
    k: Builder, source: Pointer, pitch: Index, rows: Int, columns: Index
) -> Iterator[tuple[Int, Vec]]:
    """Places in a strip, with vectors whose lanes are the source's rows. The last row fills its vector."""
    width, whole = tile_shape(k.isa)[1] * k.lanes, k.int(columns) & -QUAD
    with k.loop(rows, step=k.lanes) as at:
        lines = [source + k.min(at + lane, rows - 1) * pitch for lane in range(k.lanes)]
        for step, first, last in ((QUAD, 0, whole), (1, whole, columns)):
            with k.loop(last, start=first, step=step) as column:
                for i, vector in enumerate(load_transposed([line + column for line in lines], step)):
                    yield (column + i) * width + at, vector
