"""The microkernel: a tile of sums held in registers, and the matrix product built from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

import miopen_py as mi
from solvers.cpu.conv.tensors import Span
from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.isa import Isa
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro import ragged
from solvers.cpu.micro.epilogue import Ending, as_compiled

_UNROLL = 4
_B_STEPS_AHEAD = 4
_LINE_ELEMENTS = 16
_LONGEST_PREFETCH_STEP = 128  # bytes; the hardware fills in every other line


class TileShape(NamedTuple):
    rows: int
    vectors: int

    def fits(self, isa: Isa) -> bool:
        """Whether the sums, one row of B and one element of A all stay in registers."""
        return (self.rows + 1) * self.vectors + 1 <= isa.registers


def default_tile(isa: Isa) -> TileShape:
    return TileShape(6, isa.registers // 8)


def tile_for(isa: Isa, columns: int) -> TileShape:
    """A last panel that is narrower than its tile may have too few sums to keep the FMA units busy."""
    usual, vectors = default_tile(isa), -(-columns // isa.lanes)
    if vectors % usual.vectors == 0:
        return usual
    if TileShape(8, 3).fits(isa):
        return TileShape(8, 3 if vectors > 2 else 2)
    return TileShape(4, 3) if vectors == 3 else usual


class Upcoming(NamedTuple):
    """Memory that will be needed next. A product prefetches it evenly, at no cost in time."""

    start: Pointer | int = 0
    nbytes: Index = 0


class Product(NamedTuple):
    """C[i, j] = sum over taps (p, q) and d < depth of A[a_rows[i] + p + d] * B[q + d, j].

    A and C are found through tables of row offsets, so neither needs packing. B is packed in
    panels, each one tile wide and laid out [depth][column]. A last, narrower panel is read only
    as far as its last vector. Offsets and strides count elements.
    """

    a: Pointer
    a_rows: Pointer
    b: Pointer
    b_panel_stride: Index
    c: Pointer
    c_rows: Pointer
    rows: Index
    columns: Index
    depth: Index
    taps: Pointer  # pairs of offsets, into A's rows and into B's panels
    tap_count: Index
    accumulate: Index  # 1 adds to C, 0 overwrites it
    # Between successive d. Only a `strided` routine reads them, and its B then needs no packing.
    a_step: Index = 1
    b_step: Index = 0
    upcoming: Upcoming = Upcoming()
    also_upcoming: Upcoming = Upcoming()
    c_lead: Index = 0  # each tile prefetches its part of C, moved by this
    # Only a fused routine reads them.
    completes: Index = 0  # 1 if nothing more will be added to C
    ending: Ending = Ending()


class Fused(NamedTuple):
    """The epilogue of a product. Its bias runs along the columns, or else along the rows."""

    fusion: mi.Fusion
    bias_by_row: bool


def multiply_routine(
    tile: TileShape,
    accumulator: str = "fp32",
    strided: bool = False,
    fusion: mi.Fusion | None = None,
    bias_by_row: bool = False,
) -> Routine:
    """Computes a `Product`. With int32 sums, each element of A and B is a pair of int16."""
    compiled = as_compiled(fusion)
    fused = Fused(compiled, bias_by_row) if compiled else None
    return routine(_multiply, tile, accumulator, strided, fused)


class Tile:
    """Sums updated by outer products."""

    def __init__(self, k: Builder, shape: TileShape, accumulator: str = "fp32") -> None:
        self._k, self._vectors = k, shape.vectors
        zero = k.zero(accumulator)
        self._sums = [[Variable(zero) for _ in range(shape.vectors)] for _ in range(shape.rows)]

    def update(self, a_elements: Sequence[Pointer], b_row: Pointer) -> None:
        columns = [b_row[j * self._k.lanes] for j in range(self._vectors)]
        for element, sums in zip(a_elements, self._sums, strict=True):
            scalar = element.broadcast()
            for total, column in zip(sums, columns, strict=True):
                if scalar.is_float:
                    total.value += scalar * column
                else:  # LLVM may reorder integer sums, and would then run out of registers
                    total.value = (total.value + _pair_products(scalar, column)).opaque()

    @property
    def sums(self) -> list[list[Vec]]:
        return [[total.value for total in row] for row in self._sums]


def _pair_products(left: Vec, right: Vec) -> Vec:
    """Multiply the int16 halves of each lane, and add the two products."""
    k, lanes = left.k, left.lanes
    first, second = (pairs.convert("bitcast", "i16", 2 * lanes) for pairs in (left, right))
    if k.isa.is_x86 and lanes <= k.isa.native_lanes:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
        return Vec(k, left.type, k.intrinsic(f"x86.{name}", left.type, first, second))
    products = first.convert("sext", "i32") * second.convert("sext", "i32")
    return products.shuffle(range(0, 2 * lanes, 2)) + products.shuffle(range(1, 2 * lanes, 2))


class _Stream:
    """A cursor that crosses upcoming memory once during a whole product."""

    def __init__(self, k: Builder, p: Product, tile: TileShape, upcoming: Upcoming) -> None:
        tiles = k.ceil_div(p.rows, tile.rows) * k.ceil_div(p.columns, tile.vectors * k.lanes)
        steps = k.max(tiles * p.tap_count * (p.depth // _UNROLL), 1)
        self._step = k.min(k.ceil_div(upcoming.nbytes, steps), _LONGEST_PREFETCH_STEP)
        # With nothing to fetch, stay on a line that is cached anyway.
        start = k.select(upcoming.nbytes > 0, cast(Pointer, upcoming.start), k.argument)
        self._cursor = Variable(start)

    def advance(self) -> None:
        self._cursor.value.prefetch()
        self._cursor.value = self._cursor.value.plus_bytes(self._step)


def _multiply(k: Builder, tile: TileShape, accumulator: str, strided: bool, fused: Fused | None) -> None:
    p = k.arguments(Product)
    p = p._replace(
        a=p.a.cast(accumulator),
        b=p.b.cast(accumulator),
        c=p.c.cast(accumulator),
        a_step=k.max(p.a_step, 1) if strided else 1,
        b_step=p.b_step if strided else tile.vectors * k.lanes,
    )
    streams = [_Stream(k, p, tile, upcoming) for upcoming in (p.upcoming, p.also_upcoming)]
    short = max(tile.rows * 2 // 3, 1)
    row = Variable(k.int(0))
    with k.while_(lambda: row.value < p.rows):
        # Two short tiles beat a full one followed by a nearly empty one.
        left = p.rows - row.value
        for is_short in k.branch((left <= short) | ((left > tile.rows) & (left <= 2 * short))):
            height = short if is_short else tile.rows
            _multiply_rows(k, p, row.value, TileShape(height, tile.vectors), streams, fused)
            row.value += height


def _multiply_rows(
    k: Builder, p: Product, first: Int, shape: TileShape, streams: list[_Stream], fused: Fused | None
) -> None:
    """One row of tiles. Rows past the end repeat the last one."""
    indices = [k.min(first + i, p.rows - 1) for i in range(shape.rows)]
    a_rows = [p.a + p.a_rows.word(index) for index in indices]
    width = shape.vectors * k.lanes
    with k.loop(k.ceil_div(p.columns, width)) as panel:
        column, b = panel * width, p.b + panel * p.b_panel_stride
        columns = k.min(p.columns - column, width)

        def compute(vectors: int) -> None:
            for is_enough in k.branch(columns > (vectors - 1) * k.lanes) if vectors > 1 else [True]:
                if not is_enough:
                    compute(vectors - 1)
                    continue
                ahead = p.c + (column + p.c_lead)
                _prefetch_tile(p, ahead, indices, vectors * k.lanes)
                if fused and fused.fusion.residual:
                    _prefetch_tile(p, p.ending.residual_at(ahead), indices, vectors * k.lanes)
                sums = _sum_taps(k, p, a_rows, b, TileShape(shape.rows, vectors), streams)
                _store(k, p, indices, Span(column, columns), sums, fused)

        compute(shape.vectors)


def _prefetch_tile(p: Product, corner: Pointer, indices: list[Int], width: int) -> None:
    corner = corner.opaque()
    for index in indices:
        for line in range(0, width, _LINE_ELEMENTS):
            (corner + p.c_rows.word(index) + line).prefetch()


def _sum_taps(
    k: Builder,
    p: Product,
    a_rows: list[Pointer],
    b: Pointer,
    shape: TileShape,
    streams: list[_Stream],
) -> list[list[Vec]]:
    tile = Tile(k, shape, b.dtype)
    unrolled = p.depth - k.int(p.depth) % _UNROLL
    with k.loop(p.tap_count) as tap:
        start = p.taps.word(2 * tap)
        a_offset, b_row = Variable(start), Variable(b + p.taps.word(2 * tap + 1))
        for steps, depth in ((_UNROLL, unrolled), (1, p.depth)):
            with k.while_(lambda: a_offset.value < start + depth * p.a_step):  # noqa: B023
                if steps == _UNROLL:
                    for stream in streams:
                        stream.advance()
                # Left to itself, LLVM rebuilds every row's address for each tap and each loop.
                a_at, b_at = a_offset.value.opaque(), b_row.value.opaque()
                for _ in range(steps):
                    if k.lanes >= _LINE_ELEMENTS:  # a line for every load outruns the hardware's prefetcher
                        for j in range(shape.vectors):
                            (b_at + (_B_STEPS_AHEAD * p.b_step + j * k.lanes)).prefetch()
                    tile.update([a + a_at for a in a_rows], b_at)
                    a_at, b_at = a_at + p.a_step, b_at + p.b_step
                    if not isinstance(p.a_step, int):
                        a_at, b_at = a_at.opaque(), b_at.opaque()
                a_offset.value, b_row.value = a_at, b_at
    return tile.sums


def _store(
    k: Builder, p: Product, rows: list[Int], columns: Span, sums: list[list[Vec]], fused: Fused | None
) -> None:
    width = len(sums[0]) * k.lanes
    for is_whole in k.branch(columns.length >= width):
        if not is_whole:
            _store_ragged(k, p, rows[0], columns, sums, fused)
            continue
        corner = (p.c + columns.first).opaque()
        starts = [corner + p.c_rows.word(row) for row in rows]
        outputs = [
            _Output(start + j, row, columns.first + j, None)
            for row, start in zip(rows, starts, strict=True)
            for j in range(0, width, k.lanes)
        ]
        _write(k, p, outputs, [total for row in sums for total in row], fused)


def _store_ragged(
    k: Builder, p: Product, first: Int, columns: Span, sums: list[list[Vec]], fused: Fused | None
) -> None:
    """Store a tile whose last vector is partly outside C."""
    width = len(sums[0]) * k.lanes
    spilled = k.stack(len(sums) * width, p.c.dtype)
    for position, total in enumerate(total for row in sums for total in row):
        spilled[position * k.lanes] = total
    with k.loop(k.min(p.rows - first, len(sums))) as i:
        start, steps = p.c + columns.first + p.c_rows.word(first + i), range(0, width, k.lanes)
        outputs = [
            _Output(start + j, first + i, columns.first + j, columns.length - j if j == steps[-1] else None)
            for j in steps
        ]
        _write(k, p, outputs, [spilled[i * width + j] for j in steps], fused)


class _Output(NamedTuple):
    """One vector of C."""

    place: Pointer
    row: Int
    column: Index
    lanes: Index | None  # where the vector is not whole

    def finished(self, total: Vec, ending: Ending, fused: Fused) -> Vec:
        def bias(first: Pointer) -> Vec:
            first += ending.first_bias
            return (
                first.broadcast(self.row)
                if fused.bias_by_row
                else ragged.load(first + self.column, self.lanes)
            )

        residual = ending.residual_at(self.place)
        return ending.epilogue(fused.fusion)(total, bias, lambda _: ragged.load(residual, self.lanes))


def _write(k: Builder, p: Product, outputs: list[_Output], sums: list[Vec], fused: Fused | None) -> None:
    """Every load comes before any store, because a repeated row must be added only once."""
    totals = list(zip(outputs, map(Variable, sums), strict=True))
    with k.when(p.accumulate > 0):
        for output, total in totals:
            total.value += ragged.load(output.place, output.lanes)
    if fused:
        with k.when(p.completes > 0):
            for output, total in totals:
                total.value = output.finished(total.value, p.ending, fused)
    for output, total in totals:
        ragged.store(output.place, total.value, output.lanes)
