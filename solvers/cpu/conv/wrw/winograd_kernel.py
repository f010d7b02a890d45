"""Backward weights by Winograd's algorithm, with the roles of its matrices exchanged.

x is transformed as in the forward pass, and dy by the transpose of the output's matrix. Each plane
is then a product of channels by filters, summed over the tiles. The transpose of the weights'
matrix turns the planes of sums into taps.
"""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.conv.nest_kernel import NestStep, read_step
from solvers.cpu.conv.tensors import Axes, Result, Span
from solvers.cpu.conv.winograd.transform import AxisMap, Grid, transform_grid
from solvers.cpu.conv.winograd.winograd_kernel import Tiled, transform_box
from solvers.cpu.conv.wrw.gemm_kernel import list_runs
from solvers.cpu.conv.wrw.split_k_kernel import Part, Slices
from solvers.cpu.jit.builder import Builder, Index
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.records import Table
from solvers.cpu.micro.product import Product, Upcoming


class WeightWinograd(NamedTuple):
    slices: Slices
    x: Tiled
    dy: Tiled
    h: AxisMap  # both from planes to taps
    w: AxisMap
    d_taps: int
    d_dilation: int
    a_rows: Table
    c_rows: Table
    panel_width: int
    multiply: Routine
    sums_plane_stride: int
    result: Result
    # Among the finished sums.
    channel_stride: int
    tap_stride: int
    # Offsets into scratch, in bytes, after the table of runs.
    sums_at: int
    finished_at: int


def _dense(tiled: Tiled, cells: Axes) -> Axes:
    """Strides that leave no gaps between a box's tiles, even a smaller box's. Slices are outermost."""
    pitch = tiled.inputs.tile_stride.w
    row = cells.w * tiled.w.dilation * pitch
    image = cells.h * tiled.h.dilation * row
    return Axes(image, cells.n * image, row, pitch)


def _transform(k: Builder, step: NestStep, tiled: Tiled, part: Part, channels: Span, planes: Pointer) -> None:
    dense = tiled.inputs._replace(tile_stride=_dense(tiled, part.pixels.cells))
    step = step._replace(group=part.group, box=part.pixels, channels=channels, inputs=planes)
    transform_box(k, step, tiled._replace(inputs=dense))


def _transform_x(k: Builder) -> None:
    step, p = read_step(k, WeightWinograd)
    with p.slices.part(k, step) as part:
        _transform(k, step, p.x, part, part.channels, step.inputs)


def _transform_dy(k: Builder) -> None:
    step, p = read_step(k, WeightWinograd)
    with p.slices.part(k, step) as part:
        _transform(k, step, p.dy, part, step.filters, step.weights)


def _multiply(k: Builder) -> None:
    step, p = read_step(k, WeightWinograd)
    sums, planes = step.scratch.plus_bytes(p.sums_at), p.h.columns * p.w.columns
    with p.slices.part(k, step) as part:
        cells = part.pixels.cells
        a_stride, b_stride = _dense(p.x, cells), _dense(p.dy, cells)
        # All the tiles are one run, unless a stride along d skips slices of x.
        runs = k.select(p.x.d_advance > 1, k.int(cells.d), 1)
        a_runs = a_stride._replace(d=a_stride.d * p.x.d_advance)
        list_runs(k, step.scratch, Axes.of((1, runs, 1, 1)), Axes(0, 0, 0, 0), a_runs, b_stride)
        a_plane, b_plane = p.x.inputs.plane_stride, p.dy.inputs.plane_stride
        with k.loop(planes) as plane, k.loop(p.d_taps) as tap:
            a, b = step.inputs + plane * a_plane, step.weights + plane * b_plane
            product = Product(
                a=a + tap * p.d_dilation * a_stride.d,
                a_rows=p.a_rows.address,
                b=b,
                b_panel_stride=p.panel_width,
                c=sums + (tap * planes + plane) * p.sums_plane_stride,
                c_rows=p.c_rows.address,
                rows=part.channels.length,
                columns=k.ceil_div(step.filters.length, k.lanes) * k.lanes,
                depth=cells.d // runs * (b_stride.d // k.int(b_stride.w)),
                taps=step.scratch,
                tap_count=runs,
                accumulate=k.min(step.channels.first, 1),
                a_step=a_stride.w,
                b_step=b_stride.w,
                upcoming=Upcoming(a + a_plane, 4 * a_plane),
                also_upcoming=Upcoming(b + b_plane, 4 * b_plane),
            )
            k.call(p.multiply, product)
    with k.when(step.is_last_chunk > 0):
        _finish(k, step, p, sums, planes)


def _finish(k: Builder, step: NestStep, p: WeightWinograd, sums: Pointer, planes: Index) -> None:
    finished, spare = step.scratch.plus_bytes(p.finished_at), step.scratch.plus_bytes(p.x.spare_at)
    plane, tap = p.sums_plane_stride, p.tap_stride
    with k.loop(p.d_taps) as d, k.loop(step.box.cells.w) as channel:
        source = Grid(sums + (d * planes * plane + p.c_rows[channel]), p.w.columns * plane, plane)
        first_tap = finished + (d * p.h.rows * p.w.rows * tap + channel * p.channel_stride)
        transform_grid(k, p.h, p.w, source, Grid(first_tap, p.w.rows * tap, tap), step.filters.length, spare)
    p.result.finish(k, step.buffers, step.group, step.box, step.filters, finished)


TRANSFORM_X, TRANSFORM_DY, MULTIPLY = routines([_transform_x, _transform_dy, _multiply])
