"""A `Product` on Intel's AMX: two by two tiles of sums, each 16 rows by 16 columns.

A tile register loads 16 rows at one stride. Where most rows of A lie `a_pitch` apart, they are loaded in
place, and the sums of any gaps between them are dropped. Otherwise 32 rows at a time are copied to
scratch in the order of the sum, and that copy serves every panel of B.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.isa import Isa
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Bool, Int, Value, Vec
from solvers.cpu.micro.product import (
    Microkernel,
    Product,
    TileShape,
    Upcoming,
    Variant,
    read_product,
    write_row,
)
from solvers.cpu.micro.transpose import QUAD, load_transposed

SIDE = 16  # rows of a tile register, and words in each
_ROWS = 2 * SIDE
_STEP_WORDS = _ROWS * SIDE  # of the copy of A
_A_TILES, _B_TILES = (4, 5), (6, 7)  # the sums take the first four
_ROWS_AT_ONCE = 8
_LINE_BYTES = 64
_MOST_LINES_A_STEP = 16  # that are prefetched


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


class _Band(NamedTuple):
    """The rows of A that two tile registers hold."""

    first: Int
    stop: Int
    is_tall: Bool  # whether it needs the second register
    is_copied: Bool
    starts: tuple[Pointer, Pointer]


def multiply(k: Builder, microkernel: Microkernel, variant: Variant) -> None:
    """A strided product's runs of B must follow each other, as they are summed as one."""
    p = read_product(k, microkernel, variant)
    copy = cast(Pointer, p.spare).cast("int32")
    if variant.strided:
        steps = _Steps.of(k, 1, p.tap_count * p.depth)
        offsets = _list_depth(k, p, (copy + steps.each * _STEP_WORDS).cast("word"))
    else:
        steps = _Steps.of(k, p.tap_count, p.depth)
    writer, row = _Writer(k, p, microkernel, variant, steps), Variable(k.int(0))
    stream = _Stream(k, p, steps, p.also_upcoming)  # the hardware does better with the rows of A
    with _configured(k, steps.size), k.while_(lambda: row.value < p.rows):
        band = _band(k, p, steps, row.value, copy, writer)
        with k.when(band.is_copied):
            if variant.strided:
                _transpose_rows(k, p, steps, offsets, band.first, band.stop - band.first, copy)
            else:
                _copy_rows(k, p, steps, band.first, band.stop - band.first, copy)
        with k.loop(k.ceil_div(p.columns, _ROWS)) as panel:
            _sum_tiles(k, p, microkernel, steps, band, panel, writer, stream)
            writer.take(band, panel * _ROWS)
        row.value = band.stop
    writer.write(k.int(_ROWS))


def _band(k: Builder, p: Product, steps: _Steps, first: Int, copy: Pointer, writer: _Writer) -> _Band:
    """From row `first` on. No load reaches outside the first row and the last."""
    pitch, lowest, highest = k.max(p.a_pitch, 1), p.a_rows.word(0), p.a_rows.word(p.rows - 1)
    is_even = k.equal(steps.size * steps.each, steps.depth)
    is_copied = ~(is_even & (p.a_pitch > 0) & (highest - lowest >= SIDE * pitch - 1))
    row, is_tall = Variable(first), Variable(p.rows - first > SIDE)
    starts = Variable(copy), Variable(copy + SIDE * SIDE)
    for copies in k.branch(is_copied):
        if copies:
            row.value = k.min(first + _ROWS, p.rows)
            with k.loop(row.value, start=first) as each:
                writer.place(each, each - first)
            continue
        for half, start in enumerate(starts):
            is_tall.value = row.value < p.rows
            with k.when(is_tall.value):
                at = Variable(p.a_rows.word(row.value))
                with k.while_(lambda: at.value + (SIDE - 1) * pitch > highest):  # noqa: B023
                    at.value -= pitch
                start.value = p.a + at.value
                with (
                    k.loop(SIDE) as slot,
                    k.when(row.value < p.rows),
                    k.when(k.equal(p.a_rows.word(row.value), at.value + slot * pitch)),
                ):
                    writer.place(row.value, half * SIDE + slot)
                    row.value += 1
    return _Band(first, row.value, is_tall.value, is_copied, (starts[0].value, starts[1].value))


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
    """Crosses upcoming memory during the steps of a whole product."""

    def __init__(self, k: Builder, p: Product, steps: _Steps, upcoming: Upcoming) -> None:
        count = k.ceil_div(p.rows, _ROWS) * k.ceil_div(p.columns, _ROWS) * steps.runs * steps.each
        self._k, self._cursor = k, Variable(cast(Pointer, upcoming.start))
        self._step = k.min(k.ceil_div(upcoming.nbytes, k.max(count, 1)), _MOST_LINES_A_STEP * _LINE_BYTES)
        self._due = Variable(k.int(0))

    def advance(self) -> None:
        self._due.value += self._step
        with self._k.while_(lambda: self._due.value > 0):
            self._cursor.value.prefetch(is_near=False)
            self._cursor.value = self._cursor.value.plus_bytes(_LINE_BYTES)
            self._due.value -= _LINE_BYTES


class _Writer:
    """Takes finished sums into C during the steps of the next ones, when the vector units are idle."""

    def __init__(
        self, k: Builder, p: Product, microkernel: Microkernel, variant: Variant, steps: _Steps
    ) -> None:
        self._k, self._p, self._variant = k, p, variant
        self.sums = k.stack(_ROWS * _ROWS, microkernel.accumulator)
        self._slots = k.stack(2 * _ROWS, "word")  # of each row among the sums, for two bands
        self._row, self._stop, self._column = (Variable(k.int(0)) for _ in range(3))
        self._rows_a_step = k.ceil_div(_ROWS, k.max(steps.runs * steps.each, 1))

    def place(self, row: Int, slot: Int) -> None:
        self._slots.set_word(row & (2 * _ROWS - 1), slot)

    def take(self, band: _Band, column: Int) -> None:
        self._row.value, self._stop.value, self._column.value = band.first, band.stop, column

    def advance(self) -> None:
        self.write(self._rows_a_step)

    def write(self, most: Int) -> None:
        k, first, column = self._k, self._row.value, self._column.value
        stop, columns = k.min(first + most, self._stop.value), self._p.columns - column
        with k.when(first < stop):
            for is_wide in k.branch(columns > SIDE):
                for is_whole in k.branch(columns >= (1 + is_wide) * SIDE):
                    with k.loop(stop, start=first) as row:
                        self._write_row(row, column, 1 + is_wide, None if is_whole else columns)
            self._row.value = stop

    def _write_row(self, row: Int, column: Int, vectors: int, left: Int | None) -> None:
        k, p, variant = self._k, self._p, self._variant
        sums = self.sums + self._slots.word(row & (2 * _ROWS - 1)) * _ROWS
        write_row(k, p, variant, row, column, vectors, left, sums)


def _copy_rows(k: Builder, p: Product, steps: _Steps, first: Int, rows: Int, copy: Pointer) -> None:
    """Rows past the end are left as they were: their sums are never written."""
    with k.loop(rows, step=_ROWS_AT_ONCE) as part:
        indices = [k.min(first + part + i, p.rows - 1) for i in range(_ROWS_AT_ONCE)]
        sources = [p.a + p.a_rows.word(index) for index in indices]
        with k.loop(steps.runs) as run, k.loop(steps.each) as step:
            at, kept = (p.taps.word(2 * run) + steps.start(k, step)).opaque(), steps.without_overlap(k, step)
            target = copy + ((run * steps.each + step) * _STEP_WORDS + part * SIDE)
            for i, source in enumerate(sources):
                target[i * SIDE] = kept((source + at).load_first(steps.size))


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
    band: _Band,
    panel: Int,
    writer: _Writer,
    stream: _Stream,
) -> None:
    """A band by a panel, into the writer's sums."""
    b, is_wide = p.b + panel * p.b_panel_stride, p.columns - panel * _ROWS > SIDE
    needed = {(0, 0): k.truth(True), (0, 1): is_wide, (1, 0): band.is_tall, (1, 1): band.is_tall & is_wide}
    row_bytes = 4 * k.select(band.is_copied, k.int(SIDE), k.int(p.a_pitch))
    step_words = k.select(band.is_copied, k.int(_STEP_WORDS), steps.size)
    name = "tdpbssd" if microkernel.accumulator == "int32" else "tdpbf16ps"
    for i, j in needed:
        _instruction(k, "tilezero", 2 * i + j)
    with k.loop(steps.runs) as run:
        a_run = k.select(band.is_copied, run * steps.each * _STEP_WORDS, p.taps.word(2 * run))
        b_run = b + p.taps.word(2 * run + 1)
        with k.loop(steps.each) as step:
            a_at, b_at = a_run + step * step_words, b_run + steps.start(k, step) * p.b_step
            for (i, j), is_needed in needed.items():
                with k.when(is_needed):
                    if j == 0:
                        _instruction(k, "tileloadd64", _A_TILES[i], band.starts[i] + a_at, row_bytes)
                    if i == 0:  # B streams past, and should not evict A
                        _instruction(k, "tileloaddt164", _B_TILES[j], b_at + j * SIDE, k.int(4 * p.b_step))
                    _instruction(k, name, 2 * i + j, _A_TILES[i], _B_TILES[j])
            writer.advance()
            stream.advance()
    with k.when(steps.runs < 1):  # an output that no tap reaches
        writer.advance()
    for (i, j), is_needed in needed.items():
        with k.when(is_needed):
            sums = writer.sums + (i * SIDE * _ROWS + j * SIDE)
            _instruction(k, "tilestored64", 2 * i + j, sums, k.int(4 * _ROWS))
