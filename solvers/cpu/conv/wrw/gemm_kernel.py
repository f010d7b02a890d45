"""Backward weights as one matrix product: rows are channels and taps, columns filters, depth pixels."""

from __future__ import annotations

from typing import NamedTuple, cast

from solvers.cpu.conv.nest_kernel import NestStep, read_step
from solvers.cpu.conv.tensors import Axes, Box, Result, Source, Span, Weights
from solvers.cpu.conv.wrw.split_k_kernel import Part, Slices
from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.records import Table
from solvers.cpu.micro.product import Product, Upcoming


class Factor(NamedTuple):
    """One of the two operands."""

    source: Source
    reads_in_place: int
    # Without taps, a box is packed in panels of channels, which keep a tile's lines together.
    is_packed: int
    packing: Weights  # its taps, channels and filters are the box's h, w and channels
    upcoming_bytes: int  # of the next box, where that is one run of memory
    # With two images in each word: 1 for their axis, and how many of its cells have both.
    paired_axis: Axes = Axes(1, 0, 0, 0)
    pairs: int = 0
    is_dense: int = 0  # even a smaller box leaves no gaps between its pixels

    def for_box(self, k: Builder, cells: Axes) -> Factor:
        stride = self.source.window_stride
        row = cells.w * stride.w
        dense = Axes(cells.d * cells.h * row, cells.h * row, row, stride.w).where(
            k, k.truth(self.is_dense > 0), stride
        )
        return self._replace(source=self.source._replace(window_stride=dense))

    def _stage(self, k: Builder, step: NestStep, part: Part, channels: Span, window: Pointer) -> None:
        """The cells that have both images, then one that may have only its first."""
        (first, cells), axis = part.pixels, self.paired_axis
        whole = k.clamp(self.pairs - axis.dot(first), 0, axis.dot(cells))
        with k.loop(2) as is_rest:
            start, count = is_rest * whole, k.select(is_rest > 0, axis.dot(cells) - whole, whole)
            box = Box(
                Axes.of(corner + start * along for corner, along in zip(first, axis, strict=True)),
                Axes.of(side + (count - side) * along for side, along in zip(cells, axis, strict=True)),
            )
            with k.when(count > 0):
                target = window + start * axis.dot(self.source.window_stride)
                self.source._replace(parts=2 - is_rest).stage(
                    k, step.buffers, part.group, box, channels, target
                )

    def prepare(self, k: Builder, step: NestStep, part: Part, channels: Span, window: Pointer) -> None:
        source, box, stride = self.source, part.pixels, self.source.window_stride
        with k.when(k.truth(self.reads_in_place < 1) & (self.is_packed < 1)):
            self._stage(k, step, part, channels, window)
        with k.when(self.is_packed > 0), k.loop(box.cells.n) as n, k.loop(box.cells.d) as d:
            corner = Axes.of((box.first.n + n, box.first.d + d, box.first.h, box.first.w))
            first = source.view.offset(part.group, corner, channels.first)
            packing = self.packing._replace(first=cast(int, first), taps=box.cells.h)
            plane = window + (n * stride.n + d * stride.d)
            packing.pack(k, step.buffers, 0, Span(0, channels.length), Span(0, box.cells.w), plane)

    def upcoming(self, step: NestStep, part: Part) -> Upcoming:
        view, box = self.source.view, part.pixels
        after = view.offset(part.group, box.first._replace(w=box.first.w + box.cells.w), 0)
        return Upcoming(view.at(step.buffers, after), self.upcoming_bytes)

    def window(
        self, k: Builder, step: NestStep, part: Part, first_channel: Index, staged: Pointer
    ) -> Pointer:
        view = self.source.view
        own = view.at(step.buffers, view.offset(part.group, self.source.corner(part.pixels), first_channel))
        return k.select(self.reads_in_place > 0, own, staged)

    @property
    def pixel_stride(self) -> Axes:
        return Axes.of(a * s for a, s in zip(self.source.advance, self.source.window_stride, strict=True))


class WeightGemm(NamedTuple):
    slices: Slices
    x: Factor
    dy: Factor
    result: Result
    rows_per_channel: int
    a_rows: Table
    c_rows: Table
    run_axis: Axes  # 1 for the axis along which the microkernel steps, else 0
    multiply: Routine
    sums_at: int  # in bytes of scratch, after the table of runs
    spare_at: int


def list_runs(k: Builder, table: Pointer, cells: Axes, run_axis: Axes, a: Axes, b: Axes) -> Index:
    """Fill `Product.taps` with the offsets in A and B of each run of a box's cells. Returns how many."""
    counts = Axes.of(count - (count - 1) * is_run for count, is_run in zip(cells, run_axis, strict=True))
    listed = Variable(k.int(0))
    with k.loop(counts.n) as n, k.loop(counts.d) as d, k.loop(counts.h) as h, k.loop(counts.w) as w:
        for word, stride in enumerate((a, b)):
            table.set_word(2 * listed.value + word, stride.dot(Axes.of((n, d, h, w))))
        listed.value += 1
    return listed.value


def _stage_x(k: Builder) -> None:
    step, p = read_step(k, WeightGemm)
    with p.slices.part(k, step) as part:
        p.x.prepare(k, step, part, part.channels, step.inputs)


def _stage_dy(k: Builder) -> None:
    step, p = read_step(k, WeightGemm)
    with p.slices.part(k, step) as part:
        p.dy.for_box(k, part.pixels.cells).prepare(k, step, part, step.filters, step.weights)


def _multiply(k: Builder) -> None:
    step, p = read_step(k, WeightGemm)
    spare = step.scratch.plus_bytes(p.sums_at)
    sums = p.result.sums(k, step.buffers, step.group, step.box, step.filters, spare)
    with p.slices.part(k, step) as part:
        cells = part.pixels.cells
        a_stride, b_stride = p.x.pixel_stride, p.dy.for_box(k, cells).pixel_stride
        product = Product(
            a=p.x.window(k, step, part, part.channels.first, step.inputs),
            a_rows=p.a_rows.address,
            b=p.dy.window(k, step, part, step.filters.first, step.weights),
            b_panel_stride=p.dy.packing.packed_panel_stride,
            c=sums,
            c_rows=p.c_rows.address,
            rows=part.channels.length * p.rows_per_channel,
            columns=step.filters.length,
            depth=p.run_axis.dot(cells),
            taps=step.scratch,
            tap_count=list_runs(k, step.scratch, cells, p.run_axis, a_stride, b_stride),
            accumulate=k.min(step.channels.first, 1),
            a_step=p.run_axis.dot(a_stride),
            b_step=p.run_axis.dot(b_stride),
            upcoming=p.x.upcoming(step, part),
            also_upcoming=p.dy.upcoming(step, part),
            spare=step.scratch.plus_bytes(p.spare_at),
        )
        k.call(p.multiply, product)
    with k.when(step.is_last_chunk > 0):
        p.result.finish(k, step.buffers, step.group, step.box, step.filters, sums)


STAGE_X, STAGE_DY, MULTIPLY = routines([_stage_x, _stage_dy, _multiply])
