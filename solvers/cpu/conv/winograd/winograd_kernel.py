"""Winograd's convolution over h and w: transform both operands, multiply plane by plane, transform back.

A plane holds one of the products of every tile, so it is a matrix product over the channels and
the taps along d. Its rows are tiles; a cell is one tile, or several interleaved by a dilation.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

from solvers.cpu.conv.nest_kernel import NestStep, read_step
from solvers.cpu.conv.tensors import Axes, Box, Result, Source, View, Weights, list_offsets
from solvers.cpu.conv.winograd.transform import AxisMap, Grid, transform_grid
from solvers.cpu.jit.builder import Builder, Index
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.records import Table
from solvers.cpu.jit.values import Bool, Int
from solvers.cpu.micro.product import Product, Upcoming


class Sweep(NamedTuple):
    """The transforms of one axis."""

    inputs: AxisMap
    weights: AxisMap
    outputs: AxisMap
    dilation: int = 1
    # Only discarded outputs read past the input's end. Zeros there would make a step, whose rounding
    # errors reach the tile's other outputs.
    repeats_edge: int = 0


class Planes(NamedTuple):
    """Transformed tiles in memory, and how a box passes between them and its tensor."""

    plane_stride: int
    tile_stride: Axes
    # Cells along h and w that are staged or scattered together.
    unit_h: int
    unit_w: int
    touches_tensor: int  # a unit that lies inside the tensor needs no copy


class Winograd(NamedTuple):
    source: Source  # its cells along d are single slices of the input
    result: Result
    weights: Weights
    h: Sweep
    w: Sweep
    inputs: Planes
    sums: Planes
    d_advance: int
    d_span: int
    d_tap_count: int
    d_taps_per_sum: int  # fewer than all, where one long sum would round too much
    joined_d_taps: int  # read as one run of channels: one, or all
    d_taps: Table
    multiply: Routine
    prefetched_output_bytes: int  # of a box, where that pays more than prefetching weights
    # Offsets into scratch, in bytes.
    a_rows_at: int
    c_rows_at: int
    sums_at: int
    spare_at: int
    staging_at: int


class Tiled(NamedTuple):
    """What `transform_box` needs to turn a tensor's boxes into planes."""

    source: Source
    h: Sweep
    w: Sweep
    inputs: Planes
    d_advance: int
    d_span: int
    spare_at: int
    staging_at: int


@contextmanager
def _units(k: Builder, box: Box, planes: Planes) -> Iterator[tuple[Box, Axes]]:
    """Loop over a box's units, and their positions in it."""
    cells = box.cells
    with (
        k.loop(cells.n) as n,
        k.loop(cells.d) as d,
        k.loop(cells.h, step=planes.unit_h) as h,
        k.loop(cells.w, step=planes.unit_w) as w,
    ):
        within = Axes.of((n, d, h, w))
        first = Axes.of(corner + i for corner, i in zip(box.first, within, strict=True))
        yield (
            Box(first, Axes.of((1, 1, k.min(cells.h - h, planes.unit_h), k.min(cells.w - w, planes.unit_w)))),
            within,
        )


@contextmanager
def _tiles(
    k: Builder,
    p: Winograd | Tiled,
    unit: Box,
    within: Axes,
    advance: Axes,
    pixels: Grid,
    planes: Planes,
    first_plane: Pointer,
) -> Iterator[tuple[Grid, Grid]]:
    """Loop over a unit's tiles, each as it lies among the pixels and across the planes."""
    with (
        k.loop(unit.cells.h) as h,
        k.loop(p.h.dilation) as i,
        k.loop(unit.cells.w) as w,
        k.loop(p.w.dilation) as j,
    ):
        corner = pixels.start + ((h * advance.h + i) * pixels.h + (w * advance.w + j) * pixels.w)
        tile = Axes.of(
            (within.n, within.d, (within.h + h) * p.h.dilation + i, (within.w + w) * p.w.dilation + j)
        )
        across = Grid(
            first_plane + planes.tile_stride.dot(tile),
            p.w.inputs.rows * planes.plane_stride,
            planes.plane_stride,
        )
        yield Grid(corner, pixels.h * p.h.dilation, pixels.w * p.w.dilation), across


def _is_inside(k: Builder, view: View, corner: Axes, extent: Axes) -> Bool:
    inside = k.truth(True)
    for first, length, size in zip(corner, extent, view.size, strict=True):
        inside &= k.truth(first >= 0) & (first + length <= size)
    return inside


def _transform_input(k: Builder) -> None:
    transform_box(k, *read_step(k, Winograd))


def transform_box(k: Builder, step: NestStep, p: Winograd | Tiled) -> None:
    """Fill the step's `inputs` from its box and channels."""
    source, view, box = p.source, p.source.view, step.box
    window, spare = step.scratch.plus_bytes(p.staging_at), step.scratch.plus_bytes(p.spare_at)
    slices = (box.cells.d - 1) * p.d_advance + p.d_span
    box = Box(box.first._replace(d=box.first.d * p.d_advance), box.cells._replace(d=slices))
    depth = k.ceil_div(step.channels.length, source.fold)
    with _units(k, box, p.inputs) as (unit, within):
        corner = source.corner(unit)
        in_place = _is_inside(k, view, corner, source.extent(unit.cells)) & (p.inputs.touches_tensor > 0)
        with k.when(~in_place):
            source.stage(k, step.buffers, step.group, unit, step.channels, window)
            _repeat_edges(k, p, unit, depth, window)
        own = view.at(step.buffers, view.offset(step.group, corner, step.channels.first))
        stride = view.stride.where(k, in_place, source.window_stride)
        pixels = Grid(k.select(in_place, own, window), stride.h, stride.w)
        with _tiles(k, p, unit, within, source.advance, pixels, p.inputs, step.inputs) as (tile, across):
            transform_grid(k, p.h.inputs, p.w.inputs, tile, across, depth, spare)


def _repeat_edges(k: Builder, p: Winograd | Tiled, unit: Box, depth: Int, window: Pointer) -> None:
    source, stride = p.source, p.source.window_stride
    extent, inside = (
        source.extent(unit.cells),
        Axes.of(map(operator.sub, source.view.size, source.corner(unit))),
    )
    with (
        k.when(k.truth(p.w.repeats_edge > 0) & (inside.w > 0) & (inside.w < extent.w)),
        k.loop(extent.h) as h,
    ):
        row = window + h * stride.h
        with k.loop(extent.w, start=inside.w) as w, k.loop(depth, step=k.lanes) as channel:
            row[w * stride.w + channel] = row[(inside.w - 1) * stride.w + channel]
    with k.when(k.truth(p.h.repeats_edge > 0) & (inside.h > 0)), k.loop(extent.h, start=inside.h) as h:
        row, last = window + h * stride.h, window + (inside.h - 1) * stride.h
        with k.loop(extent.w) as w, k.loop(depth, step=k.lanes) as channel:
            row[w * stride.w + channel] = last[w * stride.w + channel]


def _transform_weights(k: Builder) -> None:
    """The result is laid out [plane][panel][tap along d][channel][filter]."""
    step, p = read_step(k, Winograd)
    weights, h, w = p.weights, p.h.weights, p.w.weights
    packed, spare = step.scratch.plus_bytes(p.staging_at), step.scratch.plus_bytes(p.spare_at)
    weights.pack(k, step.buffers, step.group, step.filters, step.channels, packed)
    tap, plane = weights.packed_tap_stride, _weights_plane_stride(p)
    run, filled = (
        weights.packed_panel_stride,
        k.ceil_div(step.channels.length, weights.fold) * weights.panel_width,
    )
    with k.loop(k.ceil_div(step.filters.length, weights.panel_width)) as panel, k.loop(p.d_tap_count) as d:
        source = Grid(packed + (d * h.columns * w.columns * tap + panel * run), w.columns * tap, tap)
        target = Grid(step.weights + (panel * p.d_tap_count + d) * run, w.rows * plane, plane)
        transform_grid(k, h, w, source, target, filled, spare)


def _weights_plane_stride(p: Winograd) -> Index:
    return p.d_tap_count * p.weights.packed_tap_stride


def _share(p: Winograd, tap: Int, upcoming: Upcoming) -> Upcoming:
    """The part of a plane's prefetching that falls to the sum that starts at this tap."""
    each = upcoming.nbytes // p.d_tap_count
    return Upcoming(cast(Pointer, upcoming.start).plus_bytes(tap * each), each * p.d_taps_per_sum)


def _also_upcoming(k: Builder, step: NestStep, p: Winograd, plane: Int, planes: int) -> Upcoming:
    """A plane's share of the box's output, or of the weights that are due next.

    Shared weights stream in a plane ahead. Others are still cached, so fetch the next block's.
    """
    stride, share = _weights_plane_stride(p), step.upcoming.nbytes // planes
    out, out_share = p.result.view, p.prefetched_output_bytes // planes
    corner = out.at(step.buffers, out.offset(step.group, p.result.corner(step.box), 0))
    start, nbytes = cast(Pointer, step.upcoming.start).plus_bytes(plane * share), k.int(share)
    for applies, other_start, other_nbytes in (
        (step.has_shared_weights > 0, step.weights + (plane + 1) * stride, 4 * stride),
        (out_share > 0, corner.plus_bytes(plane * out_share), out_share),
    ):
        start, nbytes = k.select(applies, other_start, start), k.select(applies, k.int(other_nbytes), nbytes)
    return Upcoming(start, nbytes)


def _multiply(k: Builder) -> None:
    step, p = read_step(k, Winograd)
    a_rows, c_rows, sums = (step.scratch.plus_bytes(at) for at in (p.a_rows_at, p.c_rows_at, p.sums_at))
    cells, a_stride = step.box.cells, p.inputs.tile_stride
    tiles = cells._replace(h=cells.h * p.h.dilation, w=cells.w * p.w.dilation)
    rows = list_offsets(
        k, tiles, (a_rows, a_stride._replace(d=a_stride.d * p.d_advance)), (c_rows, p.sums.tile_stride)
    )
    planes = p.h.inputs.rows * p.w.inputs.rows
    with k.loop(planes) as plane, k.loop(p.d_tap_count, step=p.d_taps_per_sum) as tap:
        product = Product(
            a=step.inputs + plane * p.inputs.plane_stride,
            a_rows=a_rows,
            b=step.weights + plane * _weights_plane_stride(p),
            b_panel_stride=p.d_tap_count * p.weights.packed_panel_stride,
            c=sums + plane * p.sums.plane_stride,
            c_rows=c_rows,
            rows=rows,
            columns=k.ceil_div(step.filters.length, k.lanes) * k.lanes,
            depth=k.ceil_div(step.channels.length, p.source.fold) * p.joined_d_taps,
            taps=p.d_taps.address + 2 * tap,
            tap_count=p.d_taps_per_sum // p.joined_d_taps,
            accumulate=k.min(step.channels.first + tap, 1),
            upcoming=_share(
                p, tap, Upcoming(step.inputs + (plane + 1) * p.inputs.plane_stride, 4 * p.inputs.plane_stride)
            ),
            also_upcoming=_share(p, tap, _also_upcoming(k, step, p, plane, planes)),
        )
        k.call(p.multiply, product)
    with k.when(step.is_last_chunk > 0):
        _transform_output(k, step, p, sums)


def _transform_output(k: Builder, step: NestStep, p: Winograd, sums: Pointer) -> None:
    staging, spare = step.scratch.plus_bytes(p.staging_at), step.scratch.plus_bytes(p.spare_at)
    view, advance = p.result.view, p.result.advance
    with _units(k, step.box, p.sums) as (unit, within):
        extent = Axes.of(n * a for n, a in zip(unit.cells, advance, strict=True))
        in_place = _is_inside(k, view, p.result.corner(unit), extent) & (p.sums.touches_tensor > 0)
        result = p.result.placed(k, in_place)
        outputs = result.sums(k, step.buffers, step.group, unit, step.filters, staging)
        pixels = Grid(outputs, result.sums_stride.h, result.sums_stride.w)
        with _tiles(k, p, unit, within, advance, pixels, p.sums, sums) as (tile, across):
            transform_grid(k, p.h.outputs, p.w.outputs, across, tile, step.filters.length, spare)
        result.finish(k, step.buffers, step.group, unit, step.filters, outputs)


TRANSFORM_INPUT, TRANSFORM_WEIGHTS, MULTIPLY = routines([_transform_input, _transform_weights, _multiply])
