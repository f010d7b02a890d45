"""Plans and costs of the kernels that put one group in each lane."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.conv import blocking as cut
from solvers.cpu.conv import costs, split_k
from solvers.cpu.conv.blocking import Algorithm, Blocking, ceil_div, even_size, round_up
from solvers.cpu.conv.implicit_gemm import shape_of, tap_tables
from solvers.cpu.conv.layer import Cells, Layer, Strides
from solvers.cpu.conv.split_k import Split
from solvers.cpu.conv.weight_gemm import tap_offsets
from solvers.cpu.jit.records import Table
from solvers.cpu.kernels import depthwise, lanewise
from solvers.cpu.kernels.depthwise import Panels, Side
from solvers.cpu.kernels.direct import PHASE_WORDS
from solvers.cpu.kernels.movers import gather_routine, scatter_routine
from solvers.cpu.kernels.tensors import Axes

_STAGED = 48 << 10  # elements of one box, in and out: a share of the L2 cache
_INTERLEAVED_CHANNELS = 256  # in a block; long runs of a channels-last tensor
_PLANAR_CHANNELS = 16
_FEWEST_CELLS = 4 * lanewise.ROWS
_CHEAP_DEPTH = 256
_TERM = 0.6  # cycles: every multiply-add loads a vector
_SUM = 2.0


def is_depthwise(layer: Layer) -> bool:
    return layer.channels == layer.filters == 1


def smallest_box_bytes(layer: Layer, lanes: int) -> int:
    shape = shape_of(layer)
    inputs = math.prod(along.span for along in shape.cells)
    return 4 * lanes * (inputs * layer.channels + shape.outputs_per_cell * layer.filters)


def cycles(layer: Layer, lanes: int, is_gradient: bool) -> float:
    shape = shape_of(layer)
    inputs, outputs = shape.inputs * layer.channels, shape.cell_count * shape.outputs_per_cell * layer.filters
    rows = layer.channels * layer.taps
    if is_gradient:
        total = _TERM * outputs * round_up(rows, lanewise.ROWS)
    else:
        total = _TERM * round_up(shape.cell_count, lanewise.ROWS) * rows * layer.filters + _SUM * outputs
    total += costs.move(rows * layer.filters, is_copy=False)
    if not is_depthwise(layer):
        total += costs.move(inputs + outputs, is_copy=False)
    total *= ceil_div(layer.groups, lanes)
    for elements, members, strides in (
        (inputs, layer.channels, layer.input),
        (outputs, layer.filters, layer.output),
    ):
        total += costs.move(
            elements / members * ceil_div(members * layer.groups, lanes), strides.channel == 1
        )
    return total + costs.TASK


def _block(layer: Layer, lanes: int, tasks: int) -> int:
    """The number of groups in a task."""
    channels = _INTERLEAVED_CHANNELS if layer.input.channel == 1 else _PLANAR_CHANNELS
    largest = min(
        channels // max(layer.channels, layer.filters), 4 * _STAGED * 4 // smallest_box_bytes(layer, 1)
    )
    spare_tasks = ceil_div(tasks * _FEWEST_CELLS, shape_of(layer).cell_count)
    return even_size(layer.groups, min(largest, max(layer.groups // spare_tasks, 2 * lanes)), lanes)


def _cells_that_fit(layer: Layer, block: int, lanes: int) -> int:
    """In one box. Where even a small one outgrows the cache, fewer cells would only stage more overlap."""
    shape = shape_of(layer)
    inputs = math.prod(along.in_advance for along in shape.cells)
    per_cell = round_up(block, lanes) * (inputs * layer.channels + shape.outputs_per_cell * layer.filters)
    cells = max(_STAGED // per_cell, _FEWEST_CELLS)
    while cells > 1:
        box = cut.box_of(shape.cells, cells)
        inputs = math.prod(along.inputs(side) for along, side in zip(shape.cells, box, strict=True))
        elements = inputs * layer.channels + math.prod(box) * shape.outputs_per_cell * layer.filters
        if 4 * round_up(block, lanes) * elements <= cut.LARGEST_PIECE_BYTES // 4:
            break
        cells //= 2
    return cells


class _Scratch:
    """Hands out consecutive parts of a thread's scratch."""

    def __init__(self, layer: Layer, block: int, lanes: int) -> None:
        self._layer, self._block, self._lanes = layer, block, lanes
        self.nbytes = 0

    def take(self, nbytes: int) -> int:
        start, self.nbytes = self.nbytes, self.nbytes + round_up(nbytes, 4 * cut.LINE)
        return start

    def side(self, members: int, extent: Sequence[int], is_staged: bool = True) -> Side:
        _, d, h, w = extent
        numbers, pixels = Axes(d * h * w, h * w, w, 1), math.prod(extent)
        pitch = cut.pitch(self._block * members, self._lanes)
        staged_at = self.take(4 * (pixels * pitch + cut.LINE) * is_staged)
        if is_depthwise(self._layer):
            return Side(members, numbers, pitch, _scaled(numbers, pitch), staged_at, 0)
        regrouped_pitch = members * self._lanes
        regrouped_at = self.take(4 * pixels * regrouped_pitch)
        return Side(members, numbers, pitch, _scaled(numbers, regrouped_pitch), staged_at, regrouped_at)


def _scaled(strides: Axes, factor: int) -> Axes:
    return Axes.of(stride * factor for stride in strides)


def _staged_stride(side: Side) -> Axes:
    return _scaled(side.pixel_number, side.pitch)


def _panels(layer: Layer, block: int, lanes: int) -> Panels:
    """Their weights keep the order that they have within a group."""
    width = cut.pitch(block, lanes) if is_depthwise(layer) else lanes
    weights = layer.weights
    moves = gather_routine("fp32"), scatter_routine("fp32")
    return Panels(
        width,
        not is_depthwise(layer),
        weights.group * width,
        weights.filter * width,
        *moves,
        lanewise.LANE_MULTIPLY,
    )


def _over_groups(layer: Layer) -> Layer:
    """The layer as the nest sees it: each group is one filter, and its weights are that filter's taps."""
    weights = layer.weights
    return layer._replace(
        groups=1,
        channels=1,
        filters=layer.groups,
        taps=weights.group,
        weights=Strides(weights.slot, weights.group * layer.groups, weights.group, weights.group, 1),
    )


def plan(ctx: mi.Context, layer: Layer) -> mi.Plan:
    """For the directions fwd and bwd."""
    shape, lanes = shape_of(layer), ctx.target.lanes
    work = cycles(layer, lanes, is_gradient=False)
    threads = cut.useful_threads(ctx, work)
    tasks = cut.wanted_tasks(threads, work)
    block = _block(layer, lanes, tasks)
    even_share = shape.cell_count // ceil_div(tasks, ceil_div(layer.groups, block))
    box = cut.box_of(shape.cells, min(_cells_that_fit(layer, block, lanes), max(even_share, _FEWEST_CELLS)))

    scratch, panels = _Scratch(layer, block, lanes), _panels(layer, block, lanes)
    _, c_rows_at = (scratch.take(8 * math.prod(box)) for _ in range(2))
    in_place = is_depthwise(layer) and layer.has_native_output and layer.groups % lanes == 0
    x = scratch.side(layer.channels, [along.inputs(n) for along, n in zip(shape.cells, box, strict=True)])
    outputs = [along.out_advance * n for along, n in zip(shape.cells, box, strict=True)]
    y = scratch.side(layer.filters, outputs, is_staged=not in_place)
    result = layer.result(shape.cells, None if in_place else _staged_stride(y))

    nest_layer = _over_groups(layer)
    weights = nest_layer.packed_weights(panels.width, panels.weights_stride, 0)
    parameters = depthwise.Depthwise(
        layer.source(shape.cells, _staged_stride(x)),
        result,
        weights._replace(taps=1, channel_stride=1),
        layer.weights.group,
        x,
        y._replace(stride=result.sums_stride) if in_place else y,
        panels,
        shape.outputs_per_cell,
        *_term_tables(layer, x.stride, panels.width, lanes),
        c_rows_at,
    )
    weights_bytes = 4 * round_up(ceil_div(block, panels.width) * panels.weights_stride, cut.LINE)
    blocking = Blocking(nest_layer, shape.cells, box, block, 1, "none", 0, weights_bytes, threads)
    routines = depthwise.PREPARE_NOTHING, depthwise.PACK_WEIGHTS, depthwise.CONVOLVE
    return cut.blocked_plan(ctx, blocking, Algorithm(*routines, parameters, scratch.nbytes))


def _term_tables(layer: Layer, stride: Axes, width: int, lanes: int) -> tuple[Table, Table]:
    """The direct convolution's phases and taps, with one term for each channel of a tap."""
    phases, taps = tap_tables(layer, stride, layer.weights.tap * width, 1)
    scales = itertools.cycle([1] * (PHASE_WORDS - 2) + [layer.channels] * 2)
    pairs = zip(taps.entries[::2], taps.entries[1::2], strict=True)
    terms = (
        (a + c * lanes, b + c * layer.weights.channel * width)
        for a, b in pairs
        for c in range(layer.channels)
    )
    return Table(word * next(scales) for word in phases.entries), Table(itertools.chain.from_iterable(terms))


class _GradientCut(NamedTuple):
    threads: int
    block: int
    split_k: int


def gradient_cut(ctx: mi.Context, layer: Layer) -> _GradientCut:
    lanes = ctx.target.lanes
    threads = cut.useful_threads(ctx, cycles(layer, lanes, is_gradient=True))
    block = _block(layer, lanes, threads)
    blocks, depth = ceil_div(layer.groups, block), shape_of(layer).cell_count
    return _GradientCut(threads, block, split_k.best_split(layer, threads, blocks, depth, _CHEAP_DEPTH))


def gradient_plan(ctx: mi.Context, layer: Layer, slices: int) -> mi.Plan:
    cells, lanes = shape_of(layer).cells, ctx.target.lanes
    threads, block, _ = gradient_cut(ctx, layer)
    box = split_k.box_for(cells, _cells_that_fit(layer, block, lanes), slices)
    split = Split(_over_groups(layer), cells, box, 1, block, slices)

    scratch, panels = _Scratch(layer, block, lanes), _panels(layer, block, lanes)
    scratch.take(16 * math.prod(box))
    x = scratch.side(layer.channels, [along.inputs(n) for along, n in zip(cells, box, strict=True)])
    y = scratch.side(layer.filters, box)
    sums_at = scratch.take(4 * ceil_div(block, panels.width) * panels.weights_stride)

    dy_layer, w = split_k.reading_dy(layer), layer.weights
    rows = list(itertools.product(range(layer.channels), enumerate(tap_offsets(layer, x.stride))))
    parameters = depthwise.DepthwiseGradient(
        split.slices,
        layer.source(cells, _staged_stride(x)),
        dy_layer.source(tuple(map(Cells.of, dy_layer.axes)), _staged_stride(y)),
        split.written.result(split.written_cells, Axes(0, 0, 0, panels.width)),
        x,
        y,
        panels,
        len(rows),
        Table(c * lanes + offset for c, (_, offset) in rows),
        Table((c * w.channel + tap * w.tap) * panels.width for c, (tap, _) in rows),
        sums_at,
    )
    routines = depthwise.PREPARE_NOTHING, depthwise.PREPARE_NOTHING, depthwise.ADD_GRADIENT
    algorithm = Algorithm(*routines, parameters, scratch.nbytes)
    return split_k.split_plan(ctx, split, split.blocking("none", 0, 0, threads), algorithm)
