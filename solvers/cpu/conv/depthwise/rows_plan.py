"""Plans and costs of the depthwise kernel whose vectors run along the rows of planar images."""

from __future__ import annotations

import math

import miopen_py as mi
from solvers.cpu.conv import blocking as cut
from solvers.cpu.conv import costs
from solvers.cpu.conv.blocking import Blocking
from solvers.cpu.conv.depthwise import rows_kernel
from solvers.cpu.conv.depthwise.form import SUM, signals_of, term_cycles
from solvers.cpu.conv.depthwise.forward_plan import phases_of
from solvers.cpu.conv.layer import Cells, Layer, Strides
from solvers.cpu.conv.nest import Algorithm, blocked_plan
from solvers.cpu.conv.shape import shape_of
from solvers.cpu.conv.tensors import Axes
from solvers.cpu.micro.lanewise import Elements, sliding_routine
from solvers.cpu.sizing import LINE, Scratch, ceil_div, even_size, round_up, useful_threads, wanted_tasks

_BOX = 12 << 10  # inputs or outputs
_FEWEST_ROWS = 16
_LARGEST_REACH = 1 << 16  # input positions under one dilated filter
_UNALIGNED = 1.3
_ROW, _PLANE = 40.0, 300.0  # cycles, of staging and finishing one


def suits(layer: Layer) -> bool:
    w = layer.axes[-1]
    if not layer.channels == layer.filters == w.stride == w.in_stride == w.out_stride == 1:
        return False
    shape = shape_of(layer)
    return math.prod(along.span for along in shape.cells) * shape.outputs_per_cell <= _LARGEST_REACH


def cycles(layer: Layer, lanes: int) -> float:
    shape, (n, d, h, w) = shape_of(layer), layer.axes
    rows, vectors = shape.cell_count // w.out_size, ceil_div(w.out_size, lanes)
    term = term_cycles(h, shape.cells[2].number) * _UNALIGNED
    written = rows * shape.outputs_per_cell
    total = vectors * (rows * layer.taps * term + written * SUM) + written * _ROW
    total += costs.move(written * vectors + shape.inputs / lanes) + n.out_size * d.out_size * _PLANE
    return layer.groups * (total + costs.TASK + costs.move(layer.taps))


def _box(layer: Layer, tasks: int, lanes: int) -> Axes:
    shape = shape_of(layer)
    *outer, w = shape.cells
    per_cell = max(shape.outputs_per_cell, math.prod(along.in_advance for along in outer))
    target = max(min(_BOX // per_cell, shape.cell_count // tasks), lanes)
    rows = min(shape.cell_count // w.number, _FEWEST_ROWS)
    # Rows of more than a few vectors would only make a tall filter's window larger.
    longest = min(max(target // rows, 8 * lanes), _BOX * LINE // math.prod(along.span for along in outer))
    length = even_size(w.number, longest, lanes)
    return cut.box_of((*outer, Cells(1, 1, 1, 1)), max(target // length, 1))._replace(w=length)


def plan(ctx: mi.Context, layer: Layer) -> mi.Plan:
    shape, lanes = shape_of(layer), ctx.target.lanes
    work = cycles(layer, lanes)
    threads = useful_threads(ctx, work)
    box = _box(layer, ceil_div(wanted_tasks(threads, work), layer.groups), lanes)
    *window, length = (along.inputs(side) for along, side in zip(shape.cells, box, strict=True))
    *outputs, _ = (along.out_advance * side for along, side in zip(shape.cells, box, strict=True))
    window_stride, window_bytes = cut.dense_strides((*window, round_up(length + lanes, lanes)), 1)
    sums_stride, sums_bytes = cut.dense_strides((*outputs, round_up(box.w, lanes)), 1)

    # Adjacent channels of one element move as whole rows. A bias would undo that, so it takes planes.
    has_bias = bool(layer.fusion and layer.fusion.bias)
    rows = layer._replace(
        input=layer.input._replace(channel=1),
        output=layer.output._replace(channel=0 if has_bias else 1),
        weights=Strides(layer.weights.slot, layer.weights.group, channel=1, filter=0),
        taps=1,
    )
    scratch = Scratch()
    _, c_rows_at, sums_at = map(scratch.take, (8 * box.n * box.d, 8 * box.n * box.d, sums_bytes))
    parameters = rows_kernel.DepthwiseRows(
        source=rows.source(shape.cells, window_stride),
        result=rows.result(shape.cells, sums_stride),
        weights=rows.packed_weights(lanes, 0, 0),
        taps=layer.taps,
        phases=phases_of(layer, 2, window_stride, lanes, [(0, 0)], signals_of(layer.axes[2], box.h)),
        multiply=sliding_routine(Elements()),
        c_rows_at=c_rows_at,
        sums_at=sums_at,
    )
    weights_bytes = 4 * round_up(layer.taps * lanes, LINE)
    blocking = Blocking(layer, shape.cells, box, 1, 1, "none", window_bytes, weights_bytes, threads)
    routines = rows_kernel.STAGE_INPUT, rows_kernel.REPEAT_WEIGHTS, rows_kernel.CONVOLVE
    return blocked_plan(ctx, blocking, Algorithm(*routines, parameters, scratch.nbytes))
