"""Brings the occurrences of each row together, by a stable radix sort from the lowest digit up.

Each task takes an even piece of the entries, so no distribution of the indices unbalances it, and
the result is the same for any number of pieces.
"""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.embedding.arguments import Call, Sizes
from solvers.cpu.embedding.entries import Entries, Format
from solvers.cpu.embedding.rows import LINE_BYTES
from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.records import Task
from solvers.cpu.jit.values import Int
from solvers.cpu.micro.walking import share

LEAST_DIGIT_BITS = 3
_BINS_IN_A_VECTOR = 1 << LEAST_DIGIT_BITS


class Pass(NamedTuple):
    """Sorts by the digit `key >> shift & bins - 1`, from the entries on `side` to the other side."""

    sizes: Sizes
    pieces: int
    bins: int
    shift: int
    side: int


def sorting_routines(format: Format) -> tuple[Routine, ...]:
    """To list the entries and count their first digits; to count later digits; and to scatter."""
    return routines([_list, _count, _scatter], format)


class _Piece:
    def __init__(self, k: Builder, task: Task, p: Pass, format: Format) -> None:
        self._k, self._pass, self.call = k, p, Call.of(task)
        self.first, self.stop = share(k, self.call.index_count, p.pieces, task.number)
        self.entries = Entries(self.call, p.sizes, p.pieces * p.bins, p.side, format)
        self._histogram = self.histogram(task.number)

    def histogram(self, piece: Int) -> Pointer:
        return self.call.workspace.cast("word") + piece * self._pass.bins

    def clear(self) -> None:
        with self._k.loop(self._pass.bins, step=_BINS_IN_A_VECTOR) as digit:
            self._histogram[digit] = self._k.zero("word", _BINS_IN_A_VECTOR)

    def count(self, key: Int, histogram: Pointer | None = None) -> Int:
        """Add one for the key's digit, and return the count before."""
        histogram = self._histogram if histogram is None else histogram
        digit = key >> self._pass.shift & self._pass.bins - 1
        before = histogram.word(digit)
        histogram.set_word(digit, before + 1)
        return before


def _list(k: Builder, format: Format) -> None:
    task, p = k.task(Pass)
    piece, sizes = _Piece(k, task, p, format), p.sizes
    call, offsets, bags = piece.call, piece.call.offsets, sizes.features * sizes.batch
    piece.clear()

    def add(position: Int, key: Int, gradient: Index, length: Index) -> None:
        piece.entries.set(position, key, gradient, position if format.scaling == "weighted" else length)
        piece.count(key)
        if format.scaling == "weighted":
            (call.out + position).store(k.zero(lanes=1))  # stays, if no row is behind it

    with k.loop(k.min(offsets[0], piece.stop), start=piece.first) as position:
        add(position, k.int(sizes.pruned_key), 0, 1)
    first_bag = k.first_where(lambda bag: offsets[bag + 1] > piece.first, bags)
    stop_bag = k.first_where(lambda bag: offsets[bag] >= piece.stop, bags)
    with k.loop(k.ceil_div(stop_bag, sizes.batch), start=first_bag // sizes.batch) as feature:
        base, column = feature * sizes.batch, sizes.column_of[feature]
        first_key = sizes.first_key_of[sizes.table_of[feature]]
        with k.loop(k.min(stop_bag, base + sizes.batch), start=k.max(first_bag, base)) as bag:
            start, end = offsets[bag], offsets[bag + 1]
            with k.loop(k.min(end, piece.stop), start=k.max(start, piece.first)) as position:
                index = call.index_at(k, position)
                key = k.select(index >= 0, first_key + index, sizes.pruned_key)
                add(position, key, (bag - base) * sizes.total_dim + column, end - start)


def _count(k: Builder, format: Format) -> None:
    piece = _Piece(k, *k.task(Pass), format)
    piece.clear()
    with k.loop(piece.stop, start=piece.first) as number:
        piece.count(piece.entries.key(number))


def _scatter(k: Builder, format: Format) -> None:
    task, p = k.task(Pass)
    piece = _Piece(k, task, p, format)
    cursors = task.scratch.cast("word")
    totals = cursors + p.bins
    # Every task adds up the histograms for itself, which takes no longer than waiting for one to do it.
    with k.loop(p.bins, step=_BINS_IN_A_VECTOR) as digit:
        total = Variable(k.zero("word", _BINS_IN_A_VECTOR))
        with k.loop(p.pieces) as other:
            with k.when(k.equal(other, task.number)):
                cursors[digit] = total.value
            total.value += (piece.histogram(other) + digit).load(_BINS_IN_A_VECTOR)
        totals[digit] = total.value
    lower = Variable(k.int(0))
    with k.loop(p.bins) as digit:
        cursors.set_word(digit, cursors.word(digit) + lower.value)
        lower.value += totals.word(digit)

    destination = Entries(piece.call, p.sizes, p.pieces * p.bins, 1 - p.side, format)
    with k.loop(piece.stop, start=piece.first) as number:
        entry = piece.entries[number].load(format.words)
        place = destination[piece.count(piece.entries.key(number), cursors)]
        place.store(entry)
        place.plus_bytes(LINE_BYTES).prefetch()  # there are too many streams for the processor to follow
