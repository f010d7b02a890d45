"""Convolutions of narrow groups, with one group in each lane.

They run in the nest of `kernels.blocked`, whose filters stand for the groups. A block of groups is
staged with its channels in their usual order, then multiplied a panel at a time. A depthwise layer
is one panel as it lies. Otherwise a panel is one vector of groups, regrouped as [pixel][member][lane].
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from solvers.cpu.jit.builder import Builder, Index
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.records import Table
from solvers.cpu.jit.values import Int
from solvers.cpu.kernels.blocked import read_step
from solvers.cpu.kernels.direct import PHASE_WORDS
from solvers.cpu.kernels.lanewise import LaneProduct, Matrix
from solvers.cpu.kernels.movers import Block, Gather, Scatter
from solvers.cpu.kernels.split_k import Slices
from solvers.cpu.kernels.tensors import Axes, Result, Source, Span, Weights, list_offsets
from solvers.cpu.kernels.weight_gemm import list_runs


class Side(NamedTuple):
    """How a box of x or of y lies in scratch."""

    members: int  # channels in a group
    pixel_number: Axes  # the strides of the box, counted in pixels
    pitch: int  # of a staged pixel
    stride: Axes  # as multiplied
    # Offsets into scratch, in bytes.
    staged_at: int
    regrouped_at: int

    def channels(self, groups: Span) -> Span:
        return Span(groups.first * self.members, groups.length * self.members)

    def regrouping(self, k: Builder, extent: Axes, groups: Span) -> Block:
        """Between the staged box, as the tensor of a move, and the regrouped one."""
        pixels = self.pixel_number.dot(Axes.of(side - 1 for side in extent)) + 1
        return Block(pixels, self.members, groups.length, self.pitch, 1, self.members, self.stride.w, k.lanes)


class Panels(NamedTuple):
    width: int  # in groups
    regroups: int
    weights_stride: int  # between panels of the packed weights, or of their gradient
    filter_stride: int  # within one
    gather: Routine  # both of fp32
    scatter: Routine
    multiply: Routine

    @contextmanager
    def each(self, k: Builder, groups: Span) -> Iterator[tuple[Int, Span]]:
        """Loop over a block's panels: the offset of each one's weights, and its groups within the block."""
        with k.loop(k.ceil_div(groups.length, self.width)) as panel:
            first = panel * self.width
            yield panel * self.weights_stride, Span(first, k.min(groups.length - first, self.width))

    def regrouped(self, k: Builder, scratch: Pointer, side: Side, extent: Axes, groups: Span) -> Pointer:
        staged, regrouped = scratch.plus_bytes(side.staged_at), scratch.plus_bytes(side.regrouped_at)
        with k.when(self.regroups > 0):
            block = side.regrouping(k, extent, groups)
            k.call(self.gather, Gather(staged + side.channels(groups).first, regrouped, block))
        return k.select(self.regroups > 0, regrouped, staged)

    def columns(self, k: Builder, y: Side, groups: Span) -> tuple[Index, Index, Index]:
        """Their number, and their strides in x and in the weights. They are filters, or else vectors."""
        are_filters = self.regroups > 0
        return (
            k.select(are_filters, k.int(y.members), k.ceil_div(groups.length, k.lanes)),
            k.select(are_filters, k.int(0), k.lanes),
            k.select(are_filters, k.int(self.filter_stride), k.lanes),
        )


class Depthwise(NamedTuple):
    """Forward or backward data; x is what is read, and y what is written."""

    source: Source
    result: Result
    weights: Weights
    group_elements: int  # of the weights
    x: Side
    y: Side
    panels: Panels
    phase_count: int
    phases: Table  # as in `kernels.direct`
    terms: Table
    c_rows_at: int  # in bytes of scratch, after the rows of A


class DepthwiseGradient(NamedTuple):
    slices: Slices
    x_source: Source
    dy_source: Source
    result: Result
    x: Side
    y: Side
    panels: Panels
    rows: int  # a group's channels by its taps
    a_rows: Table
    c_rows: Table
    sums_at: int  # in bytes of scratch, after the terms


def _prepare_nothing(k: Builder) -> None:
    """What a box stages depends on its block of groups, so it never serves another task."""


def _pack_weights(k: Builder) -> None:
    step, p = read_step(k, Depthwise)
    p.weights.pack(k, step.buffers, 0, step.filters, Span(0, p.group_elements), step.weights)


def _convolve(k: Builder) -> None:
    step, p = read_step(k, Depthwise)
    source, result, box, scratch = p.source, p.result, step.box, step.scratch
    source.stage(k, step.buffers, 0, box, p.x.channels(step.filters), scratch.plus_bytes(p.x.staged_at))
    filters, outputs = p.y.channels(step.filters), result.extent(k, box)
    sums = result.sums(k, step.buffers, 0, box, filters, scratch.plus_bytes(p.y.staged_at))
    a_rows, c_rows = scratch, scratch.plus_bytes(p.c_rows_at)
    a_stride = Axes.of(a * s for a, s in zip(source.advance, p.x.stride, strict=True))
    c_stride = Axes.of(a * s for a, s in zip(result.advance, p.y.stride, strict=True))
    with p.panels.each(k, step.filters) as (weights, groups):
        a = p.panels.regrouped(k, scratch, p.x, source.extent(box.cells), groups)
        c = k.select(p.panels.regroups > 0, scratch.plus_bytes(p.y.regrouped_at), sums)
        columns, a_column, b_column = p.panels.columns(k, p.y, groups)
        with k.loop(p.phase_count) as number:
            *place, first_term, term_count = (p.phases[number * PHASE_WORDS + i] for i in range(PHASE_WORDS))
            cells = Axes.of(
                k.ceil_div(e - at, n) for e, at, n in zip(outputs, place, result.advance, strict=True)
            )
            product = LaneProduct(
                a=Matrix(a, a_column),
                a_rows=a_rows,
                b=Matrix(step.weights + weights, b_column),
                c=Matrix(c + p.y.stride.dot(Axes.of(place)), k.lanes),
                c_rows=c_rows,
                rows=list_offsets(k, cells, (a_rows, a_stride), (c_rows, c_stride)),
                columns=columns,
                terms=p.terms.address + 2 * first_term,
                term_count=term_count,
                accumulate=0,
            )
            k.call(p.panels.multiply, product)
        with k.when(p.panels.regroups > 0):
            buffers = k.stack(1, "word")
            buffers.set_word(0, sums)
            block = p.y.regrouping(k, outputs, groups)
            k.call(p.panels.scatter, Scatter(buffers, p.y.channels(groups).first, c, block, slot=0))
    result.finish(k, step.buffers, 0, box, filters, sums)


def _add_gradient(k: Builder) -> None:
    step, p = read_step(k, DepthwiseGradient)
    scratch, sums = step.scratch, step.scratch.plus_bytes(p.sums_at)
    with p.slices.part(k, step) as part:
        box, sides = part.pixels, ((p.x_source, p.x), (p.dy_source, p.y))
        for source, side in sides:
            source.stage(
                k, step.buffers, 0, box, side.channels(step.filters), scratch.plus_bytes(side.staged_at)
            )
        a_stride = Axes.of(a * s for a, s in zip(p.x_source.advance, p.x.stride, strict=True))
        term_count = list_runs(k, scratch, box.cells, Axes(0, 0, 0, 0), a_stride, p.y.stride)
        with p.panels.each(k, step.filters) as (weights, groups):
            a, b = (
                p.panels.regrouped(k, scratch, side, source.extent(box.cells), groups)
                for source, side in sides
            )
            columns, a_column, c_column = p.panels.columns(k, p.y, groups)
            product = LaneProduct(
                a=Matrix(a, a_column),
                a_rows=p.a_rows.address,
                b=Matrix(b, k.lanes),
                c=Matrix(sums + weights, c_column),
                c_rows=p.c_rows.address,
                rows=p.rows,
                columns=columns,
                terms=scratch,
                term_count=term_count,
                accumulate=k.min(step.channels.first, 1),
            )
            k.call(p.panels.multiply, product)
    with k.when(step.is_last_chunk > 0), p.panels.each(k, step.filters) as (weights, groups):
        in_layer = Span(step.filters.first + groups.first, groups.length)
        p.result.finish(k, step.buffers, step.group, step.box, in_layer, sums + weights)


PREPARE_NOTHING, PACK_WEIGHTS, CONVOLVE, ADD_GRADIENT = routines(
    [_prepare_nothing, _pack_weights, _convolve, _add_gradient]
)
