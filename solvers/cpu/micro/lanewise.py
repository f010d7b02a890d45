"""The microkernels for narrow groups, in which each lane of a vector has a sum of its own.

Every multiply-add needs a vector of input, so loads are what limits them. With `broadcasts`, an
element of A is one number that all lanes share; otherwise it is a vector, like those of B and C.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.elements import ITEMSIZE, to_float
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro.epilogue import Ending, as_compiled

_LINE_BYTES = 64
RUNS = (3, 2, 1)
LONGEST_TILE = 8
GRADIENT_ROWS = 9  # enough sums to keep two FMA units busy, and all the taps of a 3x3 filter


class Matrix(NamedTuple):
    start: Pointer
    column_stride: Index
    step: Index = 0

    def column(self, number: Int) -> Pointer:
        return self.start + number * self.column_stride


class Lookahead(NamedTuple):
    """Where A holds addresses: the rows whose pixels are worth prefetching, `lead` elements further on."""

    rows: Index = 0  # those that no earlier row of outputs has read
    first: Index = 0
    row_stride: Index = 0
    lead: Index = 0


class SlidingProduct(NamedTuple):
    """C[row, i] = sum over terms (p, q) and t < run of A[row, p + i + t] * B[q + t], in every column.

    i counts a row's `length` outputs, and both i and t move by their matrix's step. So the
    taps of one run share most of their loads. Terms are listed by their run, in the order of `RUNS`.
    """

    a: Matrix
    a_rows: Pointer
    b: Matrix
    c: Matrix
    c_rows: Pointer
    rows: Index
    length: Index
    columns: Index
    terms: Pointer  # pairs of offsets, into A and into B
    term_counts: Pointer
    c_lead: Index  # from an output to one that is worth prefetching
    signals: Index = 1  # interleaved in a row, by a dilation; i and t then move by that many steps
    overlap: Index = 0  # the last column starts that many lanes early, so that it ends with the pixel
    b_turn_stride: Index = 0
    longest_tile: Index = LONGEST_TILE
    lookahead: Lookahead = Lookahead()
    ending: Ending = Ending()  # only a fused routine reads it


class GradientProduct(NamedTuple):
    """C[c_rows[i]] = sum over terms (p, q) and j < length of A[a_rows[i] + p + j] * B[q + j].

    That is one column. j moves by each matrix's step.
    """

    a: Matrix
    a_rows: Pointer
    b: Matrix
    c: Matrix
    c_rows: Pointer
    rows: Index
    columns: Index
    terms: Pointer
    term_count: Index
    length: Index
    accumulate: Index  # 1 adds to C, 0 overwrites it


class Elements(NamedTuple):
    """How a sliding product reads A and writes C."""

    broadcasts: bool = False
    # If not 0, A holds the address of each element's first column, and this is its step.
    address_step: int = 0
    # Lanes that form one group. The terms are summed that many times, each with the next B, and
    # in between every sum moves down one lane within its group. So it meets each of the group's channels.
    turns: int = 1
    addressed: str = "fp32"  # the type at those addresses
    stored: str = "fp32"  # the type of C
    doubles: bool = False  # takes two adjacent columns at once, so a narrow type still fills a cache line
    features: tuple[str, ...] = ()  # for rounding to it


def sliding_routine(elements: Elements, fusion: mi.Fusion | None = None) -> Routine:
    return routine(_slide, elements, as_compiled(fusion))


def gradient_routine(broadcasts: bool) -> Routine:
    return routine(_sum_gradient, broadcasts)


def _element(place: Pointer, broadcasts: bool) -> Vec:
    return place.broadcast() if broadcasts else place.load()


def _tile_lengths(k: Builder, length: Int) -> Iterator[int]:
    """Emit the body of a `for` for each length of tile, of which one runs. None is longer than the row."""
    for is_long in k.branch(length >= 7):
        if is_long:
            for takes_seven in k.branch(k.ceil_div(length, 7) <= k.ceil_div(length, LONGEST_TILE)):
                yield 7 if takes_seven else LONGEST_TILE
        else:
            for takes_four in k.branch(length >= 4):
                yield 4 if takes_four else 1


def _slide(k: Builder, elements: Elements, fusion: mi.Fusion | None) -> None:
    k.features.update(elements.features)
    p = k.arguments(SlidingProduct)
    p = p._replace(c=p.c._replace(start=p.c.start.cast(elements.stored)))
    if elements.doubles:
        k.lanes *= 2
        a, b, c = (each._replace(column_stride=k.lanes) for each in (p.a, p.b, p.c))
        p = p._replace(a=a, b=b, c=c, columns=p.columns // 2, overlap=0)
    each, longer = divmod(k.int(p.length), p.signals)
    apart = p._replace(a=p.a._replace(step=p.a.step * p.signals), c=p.c._replace(step=p.c.step * p.signals))
    for tile in _tile_lengths(k, k.select(p.longest_tile < LONGEST_TILE, k.min(each, p.longest_tile), each)):
        with k.loop(p.rows) as row, k.loop(p.signals) as signal:
            length = k.select(signal < longer, each + 1, each)
            apart = apart._replace(
                lookahead=p.lookahead._replace(rows=k.select(signal > 0, k.int(0), p.lookahead.rows))
            )
            with k.loop(length, step=tile) as first:
                first = signal + k.min(first, length - tile) * p.signals  # the last tile overlaps another
                a_tile, c_tile = p.a_rows.word(row) + first * p.a.step, p.c_rows.word(row) + first * p.c.step
                _multiply_tile(k, apart, a_tile, c_tile, tile, elements, fusion)


def _multiply_tile(
    k: Builder,
    p: SlidingProduct,
    a_tile: Int,
    c_tile: Int,
    tile: int,
    elements: Elements,
    fusion: mi.Fusion | None,
) -> None:
    with k.loop(p.columns) as column:
        if elements.address_step:
            _prefetch_inputs(k, p, a_tile, column, tile, elements)
        early = k.select(column + 1 < p.columns, k.int(0), k.int(p.overlap))
        within = column * p.a.column_stride - early
        b, c = (matrix.column(column) + -early for matrix in (p.b, p.c))
        sums = _sum_turns(k, p, a_tile, within.opaque(), b, tile, elements)
        _store_tile(k, p, (c + c_tile).opaque(), column * k.lanes - early, sums, fusion)


def _prefetch_inputs(
    k: Builder, p: SlidingProduct, first: Int, column: Int, tile: int, elements: Elements
) -> None:
    """Each column takes the next share of a tile's pixels, since memory is quickest when read in order."""
    step, dtype = elements.address_step, elements.addressed
    ahead, share = p.lookahead, tile * step * k.lanes
    with k.loop(ahead.rows) as row:
        middle = p.a.start.pointer(first + ahead.first + row * ahead.row_stride + tile // 2 * step, dtype)
        for line in range(0, share, _LINE_BYTES // ITEMSIZE[dtype]):
            (middle + (ahead.lead + column * share) + line).prefetch()


def _store_tile(
    k: Builder, p: SlidingProduct, place: Pointer, filter: Int, sums: list[Vec], fusion: mi.Fusion | None
) -> None:
    step_bytes = k.int(ITEMSIZE[place.dtype] * p.c.step).opaque()
    if fusion:
        epilogue, residual = p.ending.epilogue(place.dtype, fusion), p.ending.residual_at(place)
        sums = [
            epilogue(
                total,
                lambda bias: bias[p.ending.first_bias + filter],
                lambda _: residual[i * p.c.step],  # noqa: B023
            )
            for i, total in enumerate(sums)
        ]
    for total in sums:
        (place + p.c_lead).prefetch_to_write()
        place.store(total)
        place = place.plus_bytes(step_bytes).opaque()


def _sum_turns(
    k: Builder, p: SlidingProduct, first: Int, within: Int, b: Pointer, tile: int, elements: Elements
) -> list[Vec]:
    sums, turns = [Variable(k.zero()) for _ in range(tile)], elements.turns
    with k.loop(turns) as turn:
        _add_runs(k, p, sums, first, within, b + turn * p.b_turn_stride, elements)
        for total in sums:
            total.value = total.value.shuffle([i - i % turns + (i + 1) % turns for i in range(k.lanes)])
    return [total.value for total in sums]


def _add_runs(
    k: Builder,
    p: SlidingProduct,
    sums: list[Variable[Vec]],
    first: Int,
    within: Int,
    b: Pointer,
    elements: Elements,
) -> None:
    terms = Variable(p.terms.cast("word"))
    a = (p.a.start.cast("word") if elements.address_step else p.a.start + within) + first
    step_bytes = k.int(4 * p.a.step).opaque()  # a scaled index would take longer to add
    for kind, run in enumerate(RUNS):
        with k.loop(p.term_counts.word(kind)):
            place, first_tap = a + terms.value.word(0), b + terms.value.word(1)
            terms.value += 2
            factors = [first_tap[t * p.b.step] for t in range(run)]
            for position in range(len(sums) + run - 1):
                if elements.address_step:
                    element = to_float(
                        place.pointer(position * elements.address_step, elements.addressed)[within]
                    )
                else:
                    element = _element(place, elements.broadcasts)
                    place = place.plus_bytes(step_bytes).opaque()
                for t, factor in enumerate(factors):
                    if 0 <= position - t < len(sums):
                        sums[position - t].value += element * factor


def _sum_gradient(k: Builder, broadcasts: bool) -> None:
    p = k.arguments(GradientProduct)
    with k.loop(p.columns) as column, k.loop(p.rows, step=GRADIENT_ROWS) as first:
        a, b, c = (matrix.column(column) for matrix in (p.a, p.b, p.c))
        # Rows past the end repeat the last one.
        indices = [k.min(first + i, p.rows - 1) for i in range(GRADIENT_ROWS)]
        a_rows = [p.a_rows.word(index) for index in indices]
        sums = [Variable(k.zero()) for _ in indices]
        with k.loop(p.term_count) as term:
            a_term, b_term = a + p.terms.word(2 * term), b + p.terms.word(2 * term + 1)
            with k.loop(p.length) as j:
                pixel, factor = a_term + j * p.a.step, b_term[j * p.b.step]
                for total, row in zip(sums, a_rows, strict=True):
                    total.value += _element(pixel + row, broadcasts) * factor
        places = [c + p.c_rows.word(index) for index in indices]
        with k.when(p.accumulate > 0):
            for total, place in zip(sums, places, strict=True):
                total.value += place.load()
        for total, place in zip(sums, places, strict=True):
            place.store(total.value)
