"""A `Product` on Intel's AMX: two by two tiles of sums, each 16 rows by 16 columns.

A tile register loads rows at one stride. So the 32 rows of A, which may lie anywhere, are first copied
to scratch in the order of the sum, and that copy serves every panel of B.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.isa import Isa
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Value, Vec
from solvers.cpu.micro.product import Microkernel, Product, TileShape, Variant, read_product, write_row
from solvers.cpu.micro.transpose import QUAD, load_transposed

SIDE = 16  # rows of a tile register, and words in each
_ROWS = 2 * SIDE
_STEP_WORDS = _ROWS * SIDE  # of the copy of A
_A_TILES, _B_TILES = (4, 5), (6, 7)  # the sums take the first four
_ROWS_AT_ONCE = 8
_LINE_BYTES = 64
_MOST_LINES_A_STEP = 8  # that are prefetched


def tile_for(isa: Isa, columns: int) -> TileShape:
    return TileShape(_ROWS, 2)


class _Steps(NamedTuple):
    """Each of `runs` runs of `depth` words, cut into steps of one `size`.

    A run's last step starts early, so as to end with the run. A is zero where it overlaps the one before.
    """

    runs: Index
    depth: Index
    size: Int
    each: Int  # steps in a run

    @classmethod
    def of(cls, k: Builder, runs: Index, depth: Index) -> _Steps:
        each = k.max(k.ceil_div(depth, SIDE), 1)
        return cls(runs, depth, k.max(k.ceil_div(depth, each), 1), each)

    def start(self, k: Builder, step: Int) -> Int:
        return k.min(step * self.size, self.depth - self.size)

    def without_overlap(self, k: Builder, step: Int) -> Callable[[Vec], Vec]:
        is_repeated = k.first_lanes(step * self.size - self.start(k, step))
        return lambda words: k.select(is_repeated, words.constant(0), words)


def multiply(k: Builder, microkernel: Microkernel, variant: Variant) -> None:
    """A strided product's runs of B must follow each other, as they are summed as one."""
    p = read_product(k, microkernel, variant)
    copy = cast(Pointer, p.spare).cast("int32")
    if variant.strided:
        steps = _Steps.of(k, 1, p.tap_count * p.depth)
        offsets = _list_depth(k, p, (copy + steps.each * _STEP_WORDS).cast("word"))
    else:
        steps = _Steps.of(k, p.tap_count, p.depth)
    sums, upcoming = k.stack(_ROWS * _ROWS, microkernel.accumulator), _Stream(k, p, steps)
    with _configured(k, steps.size), k.loop(p.rows, step=_ROWS) as first:
        rows = k.min(p.rows - first, _ROWS)
        if variant.strided:
            _transpose_rows(k, p, steps, offsets, first, rows, copy)
        else:
            _copy_rows(k, p, steps, first, rows, copy)
        with k.loop(k.ceil_div(p.columns, _ROWS)) as panel:
            column, b = panel * _ROWS, p.b + panel * p.b_panel_stride
            columns = k.min(p.columns - column, _ROWS)
            for is_wide in k.branch(columns > SIDE):
                for is_tall in k.branch(rows > SIDE):
                    shape = TileShape(1 + is_tall, 1 + is_wide)
                    _sum_tiles(k, p, microkernel, steps, copy, b, shape, sums, upcoming)
                _write_tiles(k, p, variant, first, rows, column, columns, 1 + is_wide, sums)


def _instruction(k: Builder, name: str, *arguments: Value | int) -> None:
    """Plain integers are the numbers of tile registers."""
    values = (Value(k, "i8", str(each)) if isinstance(each, int) else each for each in arguments)
    k.intrinsic(f"x86.{name}", "void", *values)


@contextmanager
def _configured(k: Builder, depth: Int) -> Iterator[None]:
    """Released afterwards, since live tiles slow every switch of threads."""
    config = k.stack(8, "word")
    twice = 1 << 16 | 1  # after the palette: 16 bits of row length for each register, then 8 bits of height
    row_bytes = (_LINE_BYTES * twice * (1 << 32 | 1), depth * (4 * twice) + (_LINE_BYTES * twice << 32))
    rows = depth * (0x0101 << 48) + SIDE * 0x010101010101
    words: tuple[Index, ...] = (1, 0, *row_bytes, 0, 0, rows, 0)
    for index, word in enumerate(words):
        config.set_word(index, word)
    _instruction(k, "ldtilecfg", config)
    yield
    _instruction(k, "tilerelease")


class _Stream:
    """Crosses `also_upcoming` during the steps of a whole product."""

    def __init__(self, k: Builder, p: Product, steps: _Steps) -> None:
        count = k.ceil_div(p.rows, _ROWS) * k.ceil_div(p.columns, _ROWS) * steps.runs * steps.each
        lines = k.ceil_div(p.also_upcoming.nbytes, _LINE_BYTES * k.max(count, 1))
        self._k, self._lines = k, k.min(lines, _MOST_LINES_A_STEP)
        self._cursor = Variable(cast(Pointer, p.also_upcoming.start))

    def advance(self) -> None:
        with self._k.loop(self._lines):
            self._cursor.value.prefetch(is_near=False)
            self._cursor.value = self._cursor.value.plus_bytes(_LINE_BYTES)


def _copy_rows(k: Builder, p: Product, steps: _Steps, first: Int, rows: Int, copy: Pointer) -> None:
    """Rows past the end are left as they were: their sums are never written."""
    with k.loop(rows, step=_ROWS_AT_ONCE) as part:
        indices = [k.min(first + part + i, p.rows - 1) for i in range(_ROWS_AT_ONCE)]
        sources = [p.a + p.a_rows.word(index) for index in indices]
        lead = p.a_rows.word(k.min(indices[0] + _ROWS, p.rows - 1)) - p.a_rows.word(indices[0])
        with k.loop(steps.runs) as run, k.loop(steps.each) as step:
            at, kept = (p.taps.word(2 * run) + steps.start(k, step)).opaque(), steps.without_overlap(k, step)
            target = copy + ((run * steps.each + step) * _STEP_WORDS + part * SIDE)
            for i, source in enumerate(sources):
                target[i * SIDE] = kept((source + at).load_first(steps.size))
            with k.when(run + 1 >= steps.runs):
                for source in sources:
                    (source + (at + lead).opaque()).prefetch(is_near=False)


def _list_depth(k: Builder, p: Product, offsets: Pointer) -> Pointer:
    """The offset in A of each word of the sum."""
    with k.loop(p.tap_count) as run, k.loop(p.depth) as d:
        offsets.set_word(run * p.depth + d, p.taps.word(2 * run) + d * p.a_step)
    return offsets


def _transpose_rows(
    k: Builder, p: Product, steps: _Steps, offsets: Pointer, first: Int, rows: Int, copy: Pointer
) -> None:
    """For a strided A, whose rows mostly lie side by side: four at a time where they do."""
    starts, are_adjacent = k.stack(_ROWS, "word"), k.stack(_ROWS, "word")
    with k.loop(rows, step=QUAD) as quad:
        each = [p.a_rows.word(k.min(first + quad + i, p.rows - 1)) for i in range(QUAD)]
        touch = k.truth(True)
        for i, start in enumerate(each):
            starts.set_word(quad + i, p.a + start)
            touch &= k.equal(start, each[0] + i)
        are_adjacent.set_word(quad, k.select(touch, k.int(1), 0))
    with k.loop(steps.each) as step:
        listed, kept = offsets + steps.start(k, step), steps.without_overlap(k, step)
        along = [listed.word(k.min(i, steps.size - 1)) for i in range(SIDE)]
        with k.loop(rows, step=QUAD) as quad:
            for by_quads in k.branch(are_adjacent.word(quad) > 0):
                width = QUAD if by_quads else 1
                with k.loop(quad + QUAD, start=quad, step=width) as row:
                    source = starts.pointer(row, "int32")
                    for i, words in enumerate(load_transposed([source + at for at in along], width)):
                        copy[step * _STEP_WORDS + (row + i) * SIDE] = kept(words)


def _sum_tiles(
    k: Builder,
    p: Product,
    microkernel: Microkernel,
    steps: _Steps,
    copy: Pointer,
    b: Pointer,
    shape: TileShape,
    sums: Pointer,
    upcoming: _Stream,
) -> None:
    """Of `shape` tiles, into `sums`."""
    tiles = [(i, j) for i in range(shape.rows) for j in range(shape.vectors)]
    for i, j in tiles:
        _instruction(k, "tilezero", 2 * i + j)
    with k.loop(steps.runs) as run, k.loop(steps.each) as step:
        a_at = copy + (run * steps.each + step) * _STEP_WORDS
        b_at = b + (p.taps.word(2 * run + 1) + steps.start(k, step) * p.b_step)
        for i, j in tiles:
            if j == 0:
                _instruction(k, "tileloadd64", _A_TILES[i], a_at + i * SIDE * SIDE, k.int(4 * SIDE))
            if i == 0:  # B streams past, and should not evict A
                _instruction(k, "tileloaddt164", _B_TILES[j], b_at + j * SIDE, k.int(4 * p.b_step))
            name = "tdpbssd" if microkernel.accumulator == "int32" else "tdpbf16ps"
            _instruction(k, name, 2 * i + j, _A_TILES[i], _B_TILES[j])
        upcoming.advance()
    for i, j in tiles:
        _instruction(k, "tilestored64", 2 * i + j, sums + (i * SIDE * _ROWS + j * SIDE), k.int(4 * _ROWS))


def _write_tiles(
    k: Builder,
    p: Product,
    variant: Variant,
    first: Int,
    rows: Int,
    column: Int,
    columns: Int,
    vectors: int,
    sums: Pointer,
) -> None:
    for is_whole in k.branch(columns >= vectors * SIDE):
        with k.loop(rows) as i:
            below = p.c + (column + p.c_rows.word(k.min(first + i + _ROWS, p.rows - 1)))
            has_residual = variant.fusion and variant.fusion.residual
            for ahead in (below, p.ending.residual_at(below)) if has_residual else (below,):
                for j in range(1 if variant.stored == "bf16" else vectors):
                    (ahead + j * SIDE).prefetch(is_near=False)
            left = None if is_whole else columns
            write_row(k, p, variant, first + i, column, vectors, left, sums + i * _ROWS)
