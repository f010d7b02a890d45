"""The backward kernels: sum each row's run of sorted entries, and update the row once.

The entries are cut into slices of one length, whatever rows they hold. A slice's head is the part
that continues a run from the slice before. One stage sums all heads, so a popular row is shared
among the threads. In the next, the slice in which a run starts adds its heads in order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from solvers.cpu.embedding.arguments import Call, Sizes, state_of, weights_of
from solvers.cpu.embedding.entries import Entries, Format
from solvers.cpu.embedding.optimizers import Optimizer, Row, update_row
from solvers.cpu.embedding.rows import Columns, LongSum, Span, Style, reciprocal
from solvers.cpu.jit import records
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro.walking import share


class Variant(NamedTuple):
    """All that is compiled in."""

    style: Style
    weights_dtype: str
    grad_dtype: str
    format: Format
    optimizer: Optimizer


class Updating(NamedTuple):
    sizes: Sizes
    tasks: int
    counts: int  # words of histograms
    side: int  # of the sorted entries
    slice_length: int
    pitch: int  # of the heads' sums
    prefetch: int  # how many rows ahead


def updating_scratch_bytes(p: Updating) -> int:
    """A row's gradient, its `LongSum`, then for each run of a slice its first entry, then its `Row`."""
    return 12 * p.pitch + 8 * (1 + len(Row._fields)) * (p.slice_length + 1)


def updating_routines(variant: Variant) -> tuple[Routine, ...]:
    return routines([_sum_heads, _update], variant)


class _Slices:
    """One task's slices."""

    def __init__(self, k: Builder, variant: Variant) -> None:
        self.k, self.variant = k, variant
        self.task, self.p = k.task(Updating)
        self.call = Call.of(self.task)
        self.entries = Entries(self.call, self.p.sizes, self.p.counts, self.p.side, variant.format)
        self.count = k.ceil_div(self.call.index_count, self.p.slice_length)

    @contextmanager
    def each(self) -> Iterator[tuple[Int, Int, Int]]:
        """A loop that gives each slice's number, first entry and end."""
        first, stop = share(self.k, self.count, self.p.tasks, self.task.number)
        with self.k.loop(stop, start=first) as number:
            start = number * self.p.slice_length
            yield number, start, self.k.min(start + self.p.slice_length, self.call.index_count)

    def key_or_none(self, entry: Int) -> Int:
        """-1 beyond either end of the entries."""
        within = self.k.clamp(entry, 0, self.call.index_count - 1)
        return self.k.select(self.k.equal(within, entry), self.entries.key(within), -1)

    def head(self, number: Int) -> Pointer:
        """The heads' sums follow both arrays of entries. The first slice has none."""
        return self.entries.beyond.cast("fp32") + (number - 1) * self.p.pitch

    def table_of(self, key: Int) -> Int:
        sizes = self.p.sizes
        return self.k.first_where(lambda table: sizes.first_key_of[table + 1] > key, sizes.tables)

    def row(self, table: Int, key: Int) -> Row:
        sizes, optimizer = self.p.sizes, self.variant.optimizer.name
        index, dim = key - sizes.first_key_of[table], sizes.dim_of[table]
        state = weights = weights_of(self.task, table, self.variant.weights_dtype) + index * dim
        if optimizer != "sgd":
            state = state_of(self.task, table, sizes) + (index * dim if optimizer == "adagrad" else index)
        return Row(key, dim, weights, state)

    def sum_gradients(self, columns: Columns, row: Row, first: Int, stop: Int, total: Pointer) -> None:
        """Of some entries of one row. Also writes the gradients of their per-sample weights."""
        k, call, scaling = self.k, self.call, self.variant.format.scaling

        def gradient(entry: Int) -> Pointer:
            return call.grad_output.cast(self.variant.grad_dtype) + self.entries.gradient(entry)

        def terms(entry: Int, block: Sequence[Span]) -> Iterator[tuple[Pointer, Vec | None]]:
            columns.prefetch_block(gradient(k.min(entry + self.p.prefetch, call.index_count - 1)), block)
            factor = None
            if scaling != "none":
                scale = self.entries.scale(entry)
                factor = reciprocal(scale) if scaling == "mean" else (call.sample_weights + scale).load(1)
            yield gradient(entry), factor

        for span, value in columns.sum_rows(first, stop, terms):
            span.store(total, value)
        if scaling == "weighted":
            with k.loop(stop, start=first) as entry:
                source = gradient(entry)
                product = columns.sum(lambda span: span.load(source) * span.load(row.weights))
                (call.out + self.entries.scale(entry)).store(product)

    def add_heads(self, columns: Columns, row: Row, first: Int, total: Pointer) -> None:
        """Those of the slices from `first` on that continue this row's run."""
        k, number, parts = self.k, Variable(first), LongSum(self.task.scratch + self.p.pitch)
        for span in columns:
            parts[span] = span.load(total)
        with k.while_(lambda: k.equal(self.key_or_none(number.value * self.p.slice_length), row.key)):
            for span in columns:
                parts.add(span, span.load(self.head(number.value)))
            number.value += 1
        for span in columns:
            span.store(total, parts[span])


def _sum_heads(k: Builder, variant: Variant) -> None:
    slices = _Slices(k, variant)
    with slices.each() as (number, start, stop):
        key = slices.entries.key(start)
        with k.when(k.equal(key, slices.key_or_none(start - 1)) & (key < slices.p.sizes.pruned_key)):
            length = k.first_where(lambda offset: slices.entries.key(start + offset) > key, stop - start)
            row = slices.row(slices.table_of(key), key)
            columns = Columns(k, variant.style, row.dim)
            slices.sum_gradients(columns, row, start, start + length, slices.head(number))


class _Runs:
    """The runs that start in a slice. They are listed first, so that their rows can be prefetched."""

    def __init__(self, slices: _Slices, start: Int, stop: Int) -> None:
        k, p, entries = slices.k, slices.p, slices.entries
        self._k, self._variant = k, slices.variant
        self._firsts = (slices.task.scratch + 3 * p.pitch).cast("word")
        self._rows = self._firsts + (p.slice_length + 1)

        count, previous = Variable(k.int(0)), Variable(slices.key_or_none(start - 1))
        with k.loop(stop, start=start) as entry:
            key = entries.key(entry)
            self._firsts.set_word(count.value, entry)
            count.value += k.select(key > previous.value, k.int(1), 0)
            previous.value = key
        self._firsts.set_word(count.value, stop)
        self.count = count.value - k.select(previous.value < p.sizes.pruned_key, k.int(0), 1)

        table = Variable(slices.table_of(entries.key(start)))
        with k.loop(self.count) as run:
            key = entries.key(self.first(run))
            with k.while_(lambda: key >= p.sizes.first_key_of[table.value + 1]):
                table.value += 1
            records.write(self._rows + run * len(Row._fields), slices.row(table.value, key))

    def first(self, run: Int) -> Int:
        return self._firsts.word(run)

    def row(self, run: Int) -> Row:
        row = records.read(self._rows + run * len(Row._fields), Row)
        return row._replace(weights=row.weights.cast(self._variant.weights_dtype))

    def prefetch(self, run: Int) -> None:
        with self._k.when((run < self.count) & (not self._variant.style.scalar)):
            row = self.row(run)
            columns = Columns(self._k, self._variant.style, row.dim)
            columns.prefetch(row.weights)
            if self._variant.optimizer.name == "adagrad":
                columns.prefetch(row.state)
            elif self._variant.optimizer.name == "rowwise_adagrad":
                row.state.prefetch()


def _update(k: Builder, variant: Variant) -> None:
    slices = _Slices(k, variant)
    p = slices.p
    # LLVM keeps a local array of known length in registers, as far as they go.
    total = k.stack(variant.style.dim) if variant.style.dim else slices.task.scratch
    with slices.each() as (number, start, stop):
        runs = _Runs(slices, start, stop)
        with k.loop(p.prefetch) as run:
            runs.prefetch(run)
        with k.loop(runs.count) as run:
            runs.prefetch(run + p.prefetch)
            row, end = runs.row(run), runs.first(run + 1)
            columns = Columns(k, variant.style, row.dim)
            slices.sum_gradients(columns, row, runs.first(run), end, total)
            with k.when(end >= stop):
                slices.add_heads(columns, row, number + 1, total)
            update_row(variant.optimizer, slices.call, columns, row, total)
