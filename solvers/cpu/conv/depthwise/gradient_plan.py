"""Plans of backward weights for narrow groups."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.conv.blocking import ROW_PREFERENCE
from solvers.cpu.conv.depthwise import depthwise_kernel
from solvers.cpu.conv.depthwise.form import Form, flattened, staged_stride
from solvers.cpu.conv.layer import Cells
from solvers.cpu.conv.nest import Algorithm
from solvers.cpu.conv.tensors import Axes
from solvers.cpu.conv.wrw import split_k
from solvers.cpu.conv.wrw.gemm_plan import tap_offsets
from solvers.cpu.conv.wrw.split_k import Split
from solvers.cpu.jit.records import Table
from solvers.cpu.micro.lanewise import gradient_routine
from solvers.cpu.sizing import Scratch, ceil_div, useful_threads

_CHEAP_DEPTH = 256
_PIXEL_ROW_PREFERENCE = 4  # a few channels-last pixels already make a long run of memory


class GradientCut(NamedTuple):
    threads: int
    block: int
    split_k: int


def cut_of(ctx: mi.Context, form: Form) -> GradientCut:
    threads = useful_threads(ctx, form.cycles)
    block = form.block(threads)
    blocks, depth = ceil_div(form.layer.groups, block), form.shape.cell_count
    return GradientCut(threads, block, split_k.best_split(form.layer, threads, blocks, depth, _CHEAP_DEPTH))


def plan(ctx: mi.Context, form: Form, slices: int) -> mi.Plan:
    layer, cells = form.layer, form.shape.cells
    threads, block, _ = cut_of(ctx, form)
    preference = _PIXEL_ROW_PREFERENCE if layer.input.channel == 1 else ROW_PREFERENCE
    box = split_k.box_for(cells, form.cells_that_fit(block), slices, preference)
    split = Split(flattened(layer, layer.groups), cells, box, 1, block, slices)
    results_per_group = layer.filters if form.broadcasts else 1
    by_lane = split._replace(layer=flattened(layer, layer.groups * results_per_group))

    scratch, panels = Scratch(), form.panels(block, gradient_routine(form.broadcasts))
    scratch.take(16 * math.prod(box))
    x = form.x_side(scratch, block, box)
    y = form.y_side(scratch, block, box)
    sums_at = scratch.take(4 * ceil_div(block, panels.width) * panels.weights_stride)

    dy_layer, w, width = split_k.reading_dy(layer), layer.weights, form.weights_width(block)
    rows = list(itertools.product(enumerate(tap_offsets(layer, x.stride)), range(layer.channels)))
    parameters = depthwise_kernel.DepthwiseGradient(
        slices=split.slices,
        x_source=layer.source(cells, staged_stride(x)),
        dy_source=dy_layer.source(tuple(map(Cells.of, dy_layer.axes)), staged_stride(y)),
        reads_dy_in_place=form.has_y_in_place,
        run_axis=split_k.run_axis(box),
        result=by_lane.written.result(by_lane.written_cells, Axes(0, 0, 0, width)),
        results_per_group=results_per_group,
        x=x,
        y=y,
        panels=panels,
        rows=len(rows),
        a_rows=Table(offset + c * form.member_stride for (_, offset), c in rows),
        c_rows=Table((tap * w.tap + c * w.channel) * width for (tap, _), c in rows),
        sums_at=sums_at,
    )
    routines = (
        depthwise_kernel.PREPARE_NO_GRADIENT,
        depthwise_kernel.PREPARE_NO_GRADIENT,
        depthwise_kernel.ADD_GRADIENT,
    )
    algorithm = Algorithm(*routines, parameters, scratch.nbytes)
    return split_k.split_plan(ctx, split, split.blocking("none", 0, 0, threads), algorithm)
