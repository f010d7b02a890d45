"""The direct convolution as an implicit GEMM: a box's pixels are the rows, and filters the columns."""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.jit.builder import Builder
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.records import Table
from solvers.cpu.kernels.blocked import read_step
from solvers.cpu.kernels.epilogue import Ending
from solvers.cpu.kernels.multiply import Product, Upcoming
from solvers.cpu.kernels.tensors import Axes, Result, Source, Weights, list_offsets

PHASE_WORDS = 6
_ROWS_AHEAD = 12


class Direct(NamedTuple):
    """Each output of a cell is a phase with its own taps, so a strided backward pass meets no zeros."""

    source: Source
    result: Result
    weights: Weights
    reads_in_place: int  # the input needs no padding or conversion, so it is its own window
    phase_count: int
    phases: Table  # each: its position in the cell along the four axes, its first tap, its tap count
    taps: Table
    joined_taps: int  # neighbours along w that are read as one run of channels
    multiply: Routine
    prefetch_lead: int  # elements of the output; a short sum does not last until its own lines arrive
    # Offsets into scratch, in bytes.
    a_rows_at: int
    c_rows_at: int
    sums_at: int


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
    outputs = result.extent(k, box)
    window_reach = a_stride.dot(Axes.of(n - 1 for n in box.cells)) + a_stride.w
    with k.loop(direct.phase_count) as number:
        *place, first_tap, tap_count = (direct.phases[number * PHASE_WORDS + i] for i in range(PHASE_WORDS))
        cells = Axes.of(k.ceil_div(e - p, a) for e, p, a in zip(outputs, place, result.advance, strict=True))
        rows = list_offsets(k, cells, (a_rows, a_stride), (c_rows, c_stride))
        product = Product(
            a=window,
            a_rows=a_rows,
            b=step.weights,
            b_panel_stride=direct.weights.packed_panel_stride,
            c=sums + result.sums_stride.dot(Axes.of(place)),
            c_rows=c_rows,
            rows=rows,
            columns=step.filters.length,
            depth=k.ceil_div(step.channels.length, source.fold) * direct.joined_taps,
            taps=direct.taps.address + 2 * first_tap,
            tap_count=tap_count,
            accumulate=k.min(step.channels.first, 1),
            upcoming=Upcoming(window + _ROWS_AHEAD * a_stride.w, 4 * window_reach),
            also_upcoming=step.upcoming,
            c_lead=direct.prefetch_lead,
            completes=step.is_last_chunk,
            ending=Ending(step.buffers, result.first_bias(k, step.group, box, step.filters)),
        )
        k.call(direct.multiply, product)
    with k.when(step.is_last_chunk > 0):
        result.finish(k, step.buffers, step.group, box, step.filters, sums)


STAGE_INPUT, PACK_WEIGHTS, MULTIPLY = routines([_stage_input, _pack_weights, _multiply])
