"""A depthwise convolution of planar images, with vectors along their rows: one channel is enough.

Nothing is transposed. The microkernel's columns are a row's vectors, and it slides down the rows.
"""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.conv.depthwise.depthwise_kernel import Phases
from solvers.cpu.conv.nest_kernel import read_step
from solvers.cpu.conv.tensors import Axes, Result, Source, Span, Weights, list_offsets
from solvers.cpu.jit.builder import Builder
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.micro.lanewise import Matrix, SlidingProduct


class DepthwiseRows(NamedTuple):
    source: Source
    result: Result
    weights: Weights  # repeats each tap in every lane
    taps: int
    phases: Phases
    multiply: Routine
    # Offsets into scratch, in bytes, after the rows of A.
    c_rows_at: int
    sums_at: int


def _stage_input(k: Builder) -> None:
    step, p = read_step(k, DepthwiseRows)
    p.source.stage(k, step.buffers, step.group, step.box, step.channels, step.inputs)


def _repeat_weights(k: Builder) -> None:
    step, p = read_step(k, DepthwiseRows)
    p.weights.pack(k, step.buffers, step.group, Span(0, k.lanes), Span(0, p.taps), step.weights)


def _convolve(k: Builder) -> None:
    step, p = read_step(k, DepthwiseRows)
    source, result = p.source, p.result
    a_rows, c_rows, sums = (step.scratch.plus_bytes(at) for at in (0, p.c_rows_at, p.sums_at))
    a_stride = Axes.of(a * s for a, s in zip(source.advance, source.window_stride, strict=True))
    c_stride = Axes.of(a * s for a, s in zip(result.advance, result.sums_stride, strict=True))
    with p.phases.each(k, result.extent(k, step.box), result.advance) as phase:
        product = SlidingProduct(
            a=Matrix(step.inputs, k.lanes, a_stride.h),
            a_rows=a_rows,
            b=Matrix(step.weights, 0, p.phases.tap_step),
            c=Matrix(sums + result.sums_stride.dot(phase.place), k.lanes, c_stride.h),
            c_rows=c_rows,
            rows=list_offsets(k, phase.cells._replace(h=1, w=1), (a_rows, a_stride), (c_rows, c_stride)),
            length=phase.cells.h,
            columns=k.ceil_div(phase.cells.w, k.lanes),
            terms=phase.terms,
            term_counts=phase.term_counts,
            c_lead=0,
            signals=p.phases.signals,
        )
        k.call(p.multiply, product)
    result.finish(k, step.buffers, step.group, step.box, step.filters, sums)


STAGE_INPUT, REPEAT_WEIGHTS, CONVOLVE = routines([_stage_input, _repeat_weights, _convolve])
