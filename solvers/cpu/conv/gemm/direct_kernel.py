"""The direct convolution as an implicit GEMM: a box's pixels are the rows, and filters the columns."""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.conv.nest_kernel import read_step
from solvers.cpu.conv.tensors import Axes, Result, Source, Weights, list_offsets
from solvers.cpu.jit import records
from solvers.cpu.jit.builder import Builder
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.records import Table
from solvers.cpu.micro.epilogue import Ending
from solvers.cpu.micro.product import Product, Upcoming

_ROWS_AHEAD = 12


class Region(NamedTuple):
    """Outputs that sum the same taps. So neither a backward stride nor wide padding multiplies zeros."""

    place: Axes  # in a cell
    first: Axes  # of the layer's cells
    stop: Axes
    first_tap: int
    tap_count: int


_REGION_WORDS = 3 * len(Axes._fields) + 2


class Direct(NamedTuple):
    source: Source
    result: Result
    weights: Weights
    reads_in_place: int  # no padding is read and nothing converted, so the input is its own window
    region_count: int
    regions: Table
    taps: Table
    joined_taps: int  # neighbours along w that are read as one run of channels
    multiply: Routine
    a_pitch: int
    prefetch_lead: int  # elements of the output; a short sum does not last until its own lines arrive
    # Offsets into scratch, in bytes.
    a_rows_at: int
    c_rows_at: int
    sums_at: int
    spare_at: int


def _stage_input(k: Builder) -> None:
    step, direct = read_step(k, Direct)
    with k.when(direct.reads_in_place < 1):
        direct.source.stage(k, step.buffers, step.group, step.box, step.channels, step.inputs)


def _pack_weights(k: Builder) -> None:
    step, direct = read_step(k, Direct)
    direct.weights.pack(k, step.buffers, step.group, step.filters, step.channels, step.weights)


def _multiply(k: Builder) -> None:
    step, direct = read_step(k, Direct)
    source, result, box = direct.source, direct.result, step.box
    own_window = source.view.at(
        step.buffers, source.view.offset(step.group, source.corner(box), step.channels.first)
    )
    window = k.select(direct.reads_in_place > 0, own_window, step.inputs)
    sums = result.sums(
        k, step.buffers, step.group, box, step.filters, step.scratch.plus_bytes(direct.sums_at)
    )
    a_rows, c_rows = step.scratch.plus_bytes(direct.a_rows_at), step.scratch.plus_bytes(direct.c_rows_at)
    a_stride = Axes.of(a * s for a, s in zip(source.advance, source.window_stride, strict=True))
    c_stride = Axes.of(a * s for a, s in zip(result.advance, result.sums_stride, strict=True))
    window_reach = a_stride.dot(Axes.of(n - 1 for n in box.cells)) + a_stride.w
    with k.loop(direct.region_count) as number:
        region = records.read(direct.regions.address + number * _REGION_WORDS, Region)
        first, stop = (
            Axes.of(k.clamp(at - corner, 0, side) for at, corner, side in zip(edge, *box, strict=True))
            for edge in (region.first, region.stop)
        )
        cells = Axes.of(high - low for low, high in zip(first, stop, strict=True))
        rows = list_offsets(k, cells, (a_rows, a_stride), (c_rows, c_stride))
        product = Product(
            a=window + a_stride.dot(first),
            a_rows=a_rows,
            b=step.weights,
            b_panel_stride=direct.weights.packed_panel_stride,
            c=result.sums_at(k, sums, result.sums_stride.dot(region.place) + c_stride.dot(first)),
            c_rows=c_rows,
            rows=rows,
            columns=step.filters.length,
            depth=k.ceil_div(step.channels.length, source.fold) * direct.joined_taps,
            taps=direct.taps.address + 2 * region.first_tap,
            tap_count=region.tap_count,
            accumulate=k.min(step.channels.first, 1),
            a_pitch=direct.a_pitch,
            upcoming=Upcoming(window + _ROWS_AHEAD * a_stride.w, 4 * window_reach),
            also_upcoming=step.upcoming,
            c_lead=direct.prefetch_lead,
            spare=step.scratch.plus_bytes(direct.spare_at),
            completes=step.is_last_chunk,
            ending=Ending(step.buffers, result.first_bias(k, step.group, box, step.filters)),
        )
        k.call(direct.multiply, product)
    with k.when(step.is_last_chunk > 0):
        result.finish(k, step.buffers, step.group, box, step.filters, sums)


STAGE_INPUT, PACK_WEIGHTS, MULTIPLY = routines([_stage_input, _pack_weights, _multiply])
