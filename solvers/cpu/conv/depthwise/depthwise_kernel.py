"""Convolutions of narrow groups, which stage a whole block of groups at once.

They run in the nest of `conv.nest_kernel`, whose filters stand for the groups. A block is staged
with its channels in their usual order, and multiplied a panel of groups at a time:

- A depthwise block is one panel as it lies, with a group in each lane.
- So is a block of groups that divide a vector, if each sum passes through all its group's lanes.
- Other groups can also take one lane each, once a panel is regrouped as [pixel][member][lane].
- Or a panel is a single group, with its filters in the lanes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from solvers.cpu.conv.nest_kernel import read_step
from solvers.cpu.conv.tensors import Axes, Result, Source, Span, Weights, fill_zeros, list_offsets
from solvers.cpu.conv.wrw.gemm_kernel import list_runs
from solvers.cpu.conv.wrw.split_k_kernel import Slices
from solvers.cpu.jit.builder import Builder
from solvers.cpu.jit.elements import to_float
from solvers.cpu.jit.kernel import Routine, routine, routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.records import Table
from solvers.cpu.jit.values import Int
from solvers.cpu.micro.blocks import Block, Gather
from solvers.cpu.micro.epilogue import Ending
from solvers.cpu.micro.lanewise import RUNS, GradientProduct, Lookahead, Matrix, SlidingProduct
from solvers.cpu.micro.pack import Scatter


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
    broadcasts: int  # a panel is one group
    weights_stride: int  # between panels of the packed weights, or of their gradient
    # Between the columns of a product.
    x_column: int
    weights_column: int
    gather: Routine  # both of fp32
    scatter: Routine
    multiply: Routine

    @contextmanager
    def each(self, k: Builder, groups: Span) -> Iterator[tuple[Int, Span]]:
        """Loop over a block's panels: each one's number, and its groups within the block."""
        with k.loop(k.ceil_div(groups.length, self.width)) as panel:
            first = panel * self.width
            yield panel, Span(first, k.min(groups.length - first, self.width))

    def operand(self, k: Builder, scratch: Pointer, side: Side, extent: Axes, groups: Span) -> Pointer:
        """A panel of a staged box, as it is multiplied."""
        staged = scratch.plus_bytes(side.staged_at) + side.channels(groups).first
        regrouped = scratch.plus_bytes(side.regrouped_at)
        with k.when(self.regroups > 0):
            k.call(self.gather, Gather(staged, regrouped, side.regrouping(k, extent, groups)))
        return k.select(self.regroups > 0, regrouped, staged)

    def columns(self, k: Builder, y: Side, groups: Span) -> Int:
        return k.select(self.regroups > 0, k.int(y.members), k.ceil_div(y.channels(groups).length, k.lanes))


class Phase(NamedTuple):
    place: Axes  # in a cell
    cells: Axes  # that have this output
    terms: Pointer
    term_counts: Pointer


class Phases(NamedTuple):
    """The outputs of a cell, each with its own terms, so that a strided backward pass meets no zeros."""

    number: int
    table: Table  # each: its place, its first term, and its number of terms for each of `RUNS`
    terms: Table
    tap_step: int  # within a run of taps, once packed
    signals: int  # see `SlidingProduct`

    @contextmanager
    def each(self, k: Builder, outputs: Axes, advance: Axes) -> Iterator[Phase]:
        with k.loop(self.number) as number:
            entry = self.table.address + number * (5 + len(RUNS))
            place = Axes.of(map(entry.word, range(4)))
            cells = Axes.of(k.ceil_div(e - at, n) for e, at, n in zip(outputs, place, advance, strict=True))
            yield Phase(place, cells, self.terms.address + 2 * entry.word(4), entry + 5)


class Depthwise(NamedTuple):
    """Forward or backward data; x is what is read, and y what is written."""

    source: Source
    result: Result
    weights: Weights
    reads_in_place: int  # the window holds the addresses of its pixels
    packed_channels: int  # those of one group, or all its weights where groups are the lanes
    turns: int  # see `lanewise.Elements`; the panels of `weights` are then the turns
    x: Side
    y: Side
    panels: Panels
    phases: Phases
    c_lead: int
    longest_tile: int
    lookahead: Lookahead
    # Offsets into scratch, in bytes, after the rows of A.
    c_rows_at: int
    zeros_at: int


class DepthwiseGradient(NamedTuple):
    slices: Slices
    x_source: Source
    dy_source: Source
    reads_dy_in_place: int
    run_axis: Axes
    result: Result
    results_per_group: int  # the filters of `result` that make one group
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
    with p.panels.each(k, step.filters) as (panel, groups):
        first, is_one_group = k.int(step.filters.first + groups.first), p.panels.broadcasts > 0
        group = k.select(is_one_group, first, 0)
        lanes = Span(first - group, k.select(is_one_group, k.int(p.y.members), groups.length))
        packed = step.weights + panel * p.panels.weights_stride
        p.weights.pack(k, step.buffers, group, lanes, Span(0, p.packed_channels), packed)


def turns_packer(dtype: str) -> Routine:
    return routine(_pack_turns, dtype)


def _pack_turns(k: Builder, dtype: str) -> None:
    """In each turn, a lane's channel meets the filter whose sum is passing through that lane."""
    step, p = read_step(k, Depthwise)
    w = p.weights
    fill_zeros(k, step.weights, p.panels.weights_stride)
    with k.loop(step.filters.length) as lane, k.loop(p.turns) as turn:
        group, channel = divmod(step.filters.first + lane, p.turns)
        first = (
            group * w.group_stride + channel * w.channel_stride + (channel + turn) % p.turns * w.filter_stride
        )
        source = step.buffers.pointer(w.slot, dtype) + first
        packed = step.weights + (turn * w.packed_panel_stride + lane)
        with k.loop(w.taps) as tap:
            packed[tap * w.packed_tap_stride] = to_float((source + tap * w.tap_stride).load(1))


def _convolve(k: Builder) -> None:
    step, p = read_step(k, Depthwise)
    source, result, box, scratch, panels = p.source, p.result, step.box, step.scratch, p.panels
    channels, filters = p.x.channels(step.filters), p.y.channels(step.filters)
    window, zeros = scratch.plus_bytes(p.x.staged_at), scratch.plus_bytes(p.zeros_at)
    for in_place in k.branch(p.reads_in_place > 0):
        if in_place:
            fill_zeros(k, zeros, channels.length)
            source.locate(k, step.buffers, box, channels.first, window, zeros)
        else:
            source.stage(k, step.buffers, 0, box, channels, window)
    sums = result.sums(k, step.buffers, 0, box, filters, scratch.plus_bytes(p.y.staged_at))
    a_rows, c_rows, outputs = scratch, scratch.plus_bytes(p.c_rows_at), result.extent(k, box)
    a_stride = Axes.of(a * s for a, s in zip(source.advance, p.x.stride, strict=True))
    c_stride = Axes.of(a * s for a, s in zip(result.advance, p.y.stride, strict=True))
    with panels.each(k, step.filters) as (panel, groups):
        a = panels.operand(k, scratch, p.x, source.extent(box.cells), groups)
        first_filter = p.y.channels(groups).first
        c = k.select(panels.regroups > 0, scratch.plus_bytes(p.y.regrouped_at), sums + first_filter)
        with p.phases.each(k, outputs, result.advance) as phase:
            product = SlidingProduct(
                a=Matrix(a, panels.x_column, a_stride.w),
                a_rows=a_rows,
                b=Matrix(
                    step.weights + panel * panels.weights_stride, panels.weights_column, p.phases.tap_step
                ),
                c=Matrix(result.sums_at(k, c, p.y.stride.dot(phase.place)), k.lanes, c_stride.w),
                c_rows=c_rows,
                rows=list_offsets(k, phase.cells._replace(w=1), (a_rows, a_stride), (c_rows, c_stride)),
                length=phase.cells.w,
                columns=panels.columns(k, p.y, groups),
                terms=phase.terms,
                term_counts=phase.term_counts,
                c_lead=p.c_lead,
                signals=p.phases.signals,
                overlap=p.reads_in_place * (k.ceil_div(filters.length, k.lanes) * k.lanes - filters.length),
                b_turn_stride=p.weights.packed_panel_stride,
                longest_tile=p.longest_tile,
                lookahead=p.lookahead,
                ending=Ending(step.buffers, filters.first + first_filter),
            )
            k.call(panels.multiply, product)
        with k.when(panels.regroups > 0):
            buffers = k.stack(1, "word")
            buffers.set_word(0, sums)
            block = p.y.regrouping(k, outputs, groups)
            k.call(panels.scatter, Scatter(buffers, first_filter, c, block, slot=0))
    result.finish(k, step.buffers, 0, box, filters, sums)


def _add_gradient(k: Builder) -> None:
    step, p = read_step(k, DepthwiseGradient)
    scratch, sums, panels = step.scratch, step.scratch.plus_bytes(p.sums_at), p.panels
    with p.slices.part(k, step) as part:
        box, x, dy, reads_dy_in_place = part.pixels, p.x_source, p.dy_source, p.reads_dy_in_place > 0
        filters = p.y.channels(step.filters)
        x.stage(k, step.buffers, 0, box, p.x.channels(step.filters), scratch.plus_bytes(p.x.staged_at))
        with k.when(~k.truth(reads_dy_in_place)):
            dy.stage(k, step.buffers, 0, box, filters, scratch.plus_bytes(p.y.staged_at))
        own_dy = dy.view.at(step.buffers, dy.view.offset(0, box.first, filters.first))
        a_stride = Axes.of(a * s for a, s in zip(x.advance, p.x.stride, strict=True))
        term_count = list_runs(k, scratch, box.cells, p.run_axis, a_stride, p.y.stride)
        with panels.each(k, step.filters) as (panel, groups):
            a = panels.operand(k, scratch, p.x, x.extent(box.cells), groups)
            b = k.select(reads_dy_in_place, own_dy, panels.operand(k, scratch, p.y, box.cells, groups))
            product = GradientProduct(
                a=Matrix(a, panels.x_column, p.run_axis.dot(a_stride)),
                a_rows=p.a_rows.address,
                b=Matrix(b, k.lanes, p.run_axis.dot(p.y.stride)),
                c=Matrix(sums + panel * panels.weights_stride, panels.weights_column),
                c_rows=p.c_rows.address,
                rows=p.rows,
                columns=panels.columns(k, p.y, groups),
                terms=scratch,
                term_count=term_count,
                length=p.run_axis.dot(box.cells),
                accumulate=k.min(step.channels.first, 1),
            )
            k.call(panels.multiply, product)
    with k.when(step.is_last_chunk > 0), panels.each(k, step.filters) as (panel, groups):
        first, each = step.filters.first + groups.first, p.results_per_group
        lanes, finished = Span(first * each, groups.length * each), sums + panel * panels.weights_stride
        p.result.finish(k, step.buffers, step.group, step.box, lanes, finished)


PREPARE_NOTHING, PACK_WEIGHTS, CONVOLVE = routines([_prepare_nothing, _pack_weights, _convolve])
PREPARE_NO_GRADIENT, ADD_GRADIENT = routines([_prepare_nothing, _add_gradient])
