"""Backward weights as one matrix product: rows are channels and taps, columns filters, depth pixels."""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.records import Table
from solvers.cpu.kernels.blocked import Step, read_step
from solvers.cpu.kernels.multiply import Product
from solvers.cpu.kernels.split_k import Part, Slices
from solvers.cpu.kernels.tensors import Axes, Result, Source


class Factor(NamedTuple):
    """One of the two operands."""

    source: Source
    reads_in_place: int

    def window(self, k: Builder, step: Step, part: Part, first_channel: Index, staged: Pointer) -> Pointer:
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
    panel_width: int
    multiply: Routine
    sums_at: int  # in bytes of scratch, after the table of runs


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
    with k.when(p.x.reads_in_place < 1), p.slices.part(k, step) as part:
        p.x.source.stage(k, step.buffers, part.group, part.pixels, part.channels, step.inputs)


def _stage_dy(k: Builder) -> None:
    step, p = read_step(k, WeightGemm)
    with k.when(p.dy.reads_in_place < 1), p.slices.part(k, step) as part:
        p.dy.source.stage(k, step.buffers, part.group, part.pixels, step.filters, step.weights)


def _multiply(k: Builder) -> None:
    step, p = read_step(k, WeightGemm)
    spare = step.scratch.plus_bytes(p.sums_at)
    sums = p.result.sums(k, step.buffers, step.group, step.box, step.filters, spare)
    with p.slices.part(k, step) as part:
        cells, a_stride, b_stride = part.pixels.cells, p.x.pixel_stride, p.dy.pixel_stride
        product = Product(
            a=p.x.window(k, step, part, part.channels.first, step.inputs),
            a_rows=p.a_rows.address,
            b=p.dy.window(k, step, part, step.filters.first, step.weights),
            b_panel_stride=p.panel_width,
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
        )
        k.call(p.multiply, product)
    with k.when(step.is_last_chunk > 0):
        p.result.finish(k, step.buffers, step.group, step.box, step.filters, sums)


STAGE_X, STAGE_DY, MULTIPLY = routines([_stage_x, _stage_dy, _multiply])
