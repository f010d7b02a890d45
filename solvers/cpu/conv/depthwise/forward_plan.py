"""Plans of forward and backward data for narrow groups."""

from __future__ import annotations

import itertools
import math

import miopen_py as mi
from solvers.cpu.conv import blocking as cut
from solvers.cpu.conv.blocking import Blocking
from solvers.cpu.conv.depthwise import depthwise_kernel
from solvers.cpu.conv.depthwise.depthwise_kernel import Phases
from solvers.cpu.conv.depthwise.form import Form, flattened, staged_stride
from solvers.cpu.conv.layer import Layer, Phase
from solvers.cpu.conv.nest import Algorithm, blocked_plan
from solvers.cpu.conv.tensors import Axes
from solvers.cpu.jit.records import Table
from solvers.cpu.micro.lanewise import LONGEST_TILE, RUNS, Elements, Lookahead, sliding_routine
from solvers.cpu.sizing import LINE, Scratch, ceil_div, round_up, useful_threads, wanted_tasks

_LEAD_PIXELS = 8
_LONGEST_LEAD = 32 << 10  # elements, which wait in the L2 cache


def plan(ctx: mi.Context, form: Form) -> mi.Plan:
    layer, shape, work = form.layer, form.shape, form.cycles
    threads = useful_threads(ctx, work)
    block, cells, most = form.task_size(wanted_tasks(threads, work))
    box = cut.balanced_box(shape.cells, cells, ceil_div(layer.groups, block), threads, most)

    w, signals = layer.axes[-1], form.signals(box.w)
    elements = Elements(form.broadcasts, w.in_advance * signals * form.has_x_in_place, form.turns)
    doubles = ctx.target.isa.registers >= 32 and form.fills_lines_by_pairs(block)
    if form.has_y_in_place:
        elements = elements._replace(
            addressed=layer.dtype if form.has_x_in_place else "fp32",
            stored=layer.out_dtype,
            doubles=doubles,
            features=ctx.target.rounding_features(layer.out_dtype),
        )
    fusion = layer.fusion if form.has_y_in_place else None  # applied by the microkernel
    scratch, panels = Scratch(), form.panels(block, sliding_routine(elements, fusion))
    _, c_rows_at = (scratch.take(8 * math.prod(box)) for _ in range(2))
    zeros_at = scratch.take(4 * block)
    x = form.address_side(scratch, box) if form.has_x_in_place else form.x_side(scratch, block, box)
    outputs = [along.out_advance * side for along, side in zip(shape.cells, box, strict=True)]
    y = form.y_side(scratch, block, outputs)
    if form.has_y_in_place:
        result = layer._replace(fusion=None).result(shape.cells, None)
    else:
        result = layer.result(shape.cells, staged_stride(y))

    width, over_groups = form.weights_width(block), flattened(layer, layer.groups)
    pack = depthwise_kernel.PACK_WEIGHTS
    if form.turns > 1:
        tap_stride, channel_stride, pack = width, 0, depthwise_kernel.turns_packer(layer.dtype)
        weights = form.grouped.packed_weights(width, layer.taps * width, tap_stride)
    elif form.broadcasts:
        tap_stride, channel_stride = layer.channels * width, width
        weights = layer.packed_weights(width, panels.weights_stride, tap_stride)
    else:  # a group's weights keep their order
        tap_stride, channel_stride = layer.weights.tap * width, layer.weights.channel * width
        weights = over_groups._replace(taps=1).packed_weights(width, panels.weights_stride, 0)
    members = [(c * form.member_stride, c * channel_stride) for c in range(layer.channels)]
    panel_count = ceil_div(block, panels.width)
    parameters = depthwise_kernel.Depthwise(
        source=layer.source(shape.cells, staged_stride(x)),
        result=result,
        weights=weights,
        reads_in_place=form.has_x_in_place,
        packed_channels=layer.channels if form.broadcasts else layer.weights.group,
        turns=form.turns,
        x=x,
        y=y,
        panels=panels,
        phases=phases_of(layer, 3, x.stride, tap_stride, members, signals),
        c_lead=_LEAD_PIXELS
        * signals
        * w.out_advance
        * w.out_stride
        * (form.has_y_in_place and form.prefetches),
        longest_tile=LONGEST_TILE if doubles else form.longest_tile,
        lookahead=_lookahead(form, block, x.stride, signals),
        c_rows_at=c_rows_at,
        zeros_at=zeros_at,
    )
    weights_bytes = 4 * round_up(panel_count * panels.weights_stride, LINE)
    blocking = Blocking(over_groups, shape.cells, box, block, 1, "none", 0, weights_bytes, threads)
    routines = depthwise_kernel.PREPARE_NOTHING, pack, depthwise_kernel.CONVOLVE
    return blocked_plan(ctx, blocking, Algorithm(*routines, parameters, scratch.nbytes))


def _lookahead(form: Form, block: int, stride: Axes, signals: int) -> Lookahead:
    # Only a block of all the groups is one run of memory.
    if not (form.has_x_in_place and form.prefetches) or block < form.layer.groups:
        return Lookahead()
    (_, d, h, w), (*_, h_axis, w_axis) = form.shape.cells, form.layer.axes
    rows = min(h.in_advance, h.span)
    first = (d.span - 1) * stride.d + (h.span - rows) * stride.h
    # A stride skips along so fast that only the next row of outputs is far enough ahead.
    next_row = h.in_advance * h_axis.in_stride - LONGEST_TILE // 2 * w.in_advance * w_axis.in_stride
    is_near = h.in_advance > 1 and 0 < next_row <= _LONGEST_LEAD
    return Lookahead(
        rows, first, stride.h, next_row if is_near else _LEAD_PIXELS * signals * w_axis.in_stride
    )


def _runs_along(phase: Phase, step: int) -> dict[int, list[tuple[int, int]]]:
    """The first (position, tap) of each run of taps that lie a step apart, by its length."""
    runs: dict[int, list[tuple[int, int]]] = {length: [] for length in RUNS}
    left = dict(phase)
    for position, tap in phase:
        length = 0
        while length < RUNS[0] and left.pop(position + length * step, None) is not None:
            length += 1
        if length:
            runs[length].append((position, tap))
    return runs


def phases_of(
    layer: Layer, sliding: int, stride: Axes, tap_stride: int, members: list[tuple[int, int]], signals: int
) -> Phases:
    """With runs along axis number `sliding`. `members` are the offsets of each channel in A and in B."""
    axes, axis = layer.axes, layer.axes[sliding]
    tap_strides = Axes.of(tap_stride * math.prod(inner.taps for inner in axes[i + 1 :]) for i in range(4))
    table: list[int] = []
    terms: list[int] = []
    for phase in itertools.product(*(enumerate(each.phases) for each in axes)):
        place, per_axis = zip(*phase, strict=True)
        table += (*place, len(terms) // 2)
        for firsts in _runs_along(per_axis[sliding], axis.in_advance * signals).values():
            listed = len(terms)
            for along_axes in itertools.product(*per_axis[:sliding], firsts, *per_axis[sliding + 1 :]):
                position, tap = map(Axes.of, zip(*along_axes, strict=True))
                a, b = stride.dot(position), tap_strides.dot(tap)
                terms += (word for in_a, in_b in members for word in (a + in_a, b + in_b))
            table.append((len(terms) - listed) // 2)
    tap_step = axis.stride * signals // axis.dilation * tap_strides[sliding]
    count = math.prod(each.out_advance for each in axes)
    return Phases(count, Table(table), Table(terms), -tap_step if axis.backward else tap_step, signals)
