"""The microkernel for narrow groups: each lane of a vector computes a product of its own."""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.pointer import Pointer

ROWS = 9  # enough sums to keep two FMA units busy, and all the taps of a 3x3 filter's gradient


class Matrix(NamedTuple):
    """Its elements are whole vectors."""

    start: Pointer
    column_stride: Index


class LaneProduct(NamedTuple):
    """C[c_rows[i], j] = sum over terms (p, q) of A[a_rows[i] + p, j] * B[q, j], lane by lane."""

    a: Matrix
    a_rows: Pointer
    b: Matrix
    c: Matrix
    c_rows: Pointer
    rows: Index
    columns: Index
    terms: Pointer  # pairs of offsets, into A and into B
    term_count: Index
    accumulate: Index  # 1 adds to C, 0 overwrites it


def _multiply(k: Builder) -> None:
    p = k.arguments(LaneProduct)
    with k.loop(p.rows, step=ROWS) as first:
        # Rows past the end repeat the last one.
        indices = [k.min(first + i, p.rows - 1) for i in range(ROWS)]
        a_rows = [p.a_rows.word(index) for index in indices]
        c_rows = [p.c_rows.word(index) for index in indices]
        with k.loop(p.columns) as column:
            a, b, c = (matrix.start + column * matrix.column_stride for matrix in (p.a, p.b, p.c))
            sums = [Variable(k.zero()) for _ in indices]
            with k.loop(p.term_count) as term:
                a_term, factor = a + p.terms.word(2 * term), b[p.terms.word(2 * term + 1)]
                for total, row in zip(sums, a_rows, strict=True):
                    total.value += a_term[row] * factor
            with k.when(p.accumulate > 0):
                for total, row in zip(sums, c_rows, strict=True):
                    total.value += c[row]
            for total, row in zip(sums, c_rows, strict=True):
                c[row] = total.value


LANE_MULTIPLY = routine(_multiply)
