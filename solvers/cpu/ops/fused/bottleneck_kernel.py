"""Expands a patch of an image, a few channels at a time, and runs the depthwise layer on them at once."""

from __future__ import annotations

from typing import Any, NamedTuple

from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.kernel import Routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.records import Table
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro import ragged
from solvers.cpu.micro.walking import share, vectors
from solvers.cpu.ops.fused.depthwise import Depthwise
from solvers.cpu.ops.fused.product import BLOCK, Product, Weights, column_groups, in_blocks, widest_group

X, W = range(2)


class Axis(NamedTuple):
    size: int
    out_size: int
    taps: int
    stride: int
    dilation: int
    pad: int
    parts: int

    def padded(self, outputs: Any) -> Any:
        """The inputs that they read."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1


class Reach(NamedTuple):
    """One part of an axis."""

    out_start: Int
    outputs: Int
    padded: Int
    before: Int  # of the padded inputs, those before the image
    start: Int
    inputs: Int

    @classmethod
    def of(cls, k: Builder, axis: Axis, part: Int) -> Reach:
        first, stop = share(k, axis.out_size, axis.parts, part)
        corner, padded = first * axis.stride - axis.pad, axis.padded(stop - first)
        start = k.max(corner, 0)
        return cls(
            first, stop - first, padded, start - corner, start, k.min(corner + padded, axis.size) - start
        )


class Places(NamedTuple):
    """In bytes of scratch."""

    rows: int  # a table of offsets
    packed: int  # the patch of x
    expanded: int
    hidden: int  # the depthwise layer's result, if the same task projects it


class Patches(NamedTuple):
    """A task is one part of a patch's channels. The workspace holds the hidden tensor, and then the sums."""

    h: Axis
    w: Axis
    c: int
    channel_parts: int
    places: Places
    widths: Table  # c and hidden
    expand: Weights
    depthwise: Weights
    project: Weights
    y_slot: int
    hidden_block_stride: int
    sums: int
    expand_routine: Routine
    depthwise_routine: Routine
    project_routine: Routine


def run_patch(k: Builder, expands: bool, sums: bool, projects: bool) -> None:
    task, p = k.task(Patches)
    patch, channel_part = divmod(task.number, p.channel_parts)
    rest, column_part = divmod(patch, p.w.parts)
    image, row_part = divmod(rest, p.h.parts)
    h, w = Reach.of(k, p.h, row_part), Reach.of(k, p.w, column_part)
    table, packed, expanded, kept = (task.scratch.plus_bytes(place) for place in p.places)
    weights, workspace, hidden = task.buffer(W), task.buffer(p.y_slot + 1), p.depthwise.outputs
    x = task.buffer(X) + ((image * p.h.size + h.start) * p.w.size + w.start) * p.c
    pitch, inputs, step = w.padded * BLOCK, h.inputs * w.inputs, widest_group(k.isa)
    plane, inside = h.padded * pitch, expanded + (h.before * pitch + w.before * BLOCK)
    out_corner = (image * p.h.out_size + h.out_start) * p.w.out_size + w.out_start
    if projects:
        out, out_pitch, out_stride = kept, w.outputs * BLOCK, h.outputs * w.outputs * BLOCK
    else:
        out, out_pitch, out_stride = (
            workspace + out_corner * BLOCK,
            k.int(p.w.out_size) * BLOCK,
            k.int(p.hidden_block_stride),
        )

    def copy(target: Pointer, target_pitch: Int, block_stride: Int, first: Index, stop: Index) -> None:
        with k.loop(h.inputs) as row:
            for at, lanes in vectors(k, stop, first):
                source = x + (row * p.w.size * p.c + at)
                line = target + (row * target_pitch + in_blocks(at - first, block_stride))
                with k.loop(w.inputs) as column:
                    line[column * BLOCK] = ragged.load(source + column * p.c, lanes)

    def list_rows(rows: Int, columns: Int, corner: Index, row_step: Index, column_step: Index) -> None:
        with k.loop(rows) as row, k.loop(columns) as column:
            table.set_word(row * columns + column, corner + row * row_step + column * column_step)

    with k.loop(k.ceil_div(k.min(step, hidden), BLOCK)) as block:
        _clear_border(k, expanded + block * plane, h, w)
    if expands:
        copy(packed, w.inputs * BLOCK, inputs * BLOCK, 0, p.c)
        list_rows(h.inputs, w.inputs, 0, pitch, BLOCK)
    first, stop = share(k, k.ceil_div(hidden, BLOCK), p.channel_parts, channel_part)
    for left, right in column_groups(k, first * BLOCK, k.min(stop * BLOCK, hidden)):
        if expands:
            rows, columns = (
                (packed, inputs * BLOCK, inputs, 1, p.widths.address),
                (left, right + (-right & k.lanes - 1)),
            )
            k.call(
                p.expand_routine,
                Product(*rows, weights, p.expand, task.buffers, *columns, inside, table, plane, inside),
            )
        else:
            copy(inside, pitch, plane, left, right)
        with k.loop(right, start=left, step=k.lanes) as channel:
            source = (expanded + in_blocks(channel - left, plane), p.h.stride * pitch, p.h.dilation * pitch)
            filters = (
                p.h.taps,
                p.depthwise.column(weights, channel),
                task.buffers.cast("word") + p.depthwise.constants,
            )
            result = out + in_blocks(channel, out_stride)
            k.call(p.depthwise_routine, Depthwise(*source, *filters, result, out_pitch, h.outputs, w.outputs))
            if sums:
                place = p.sums + patch * k.ceil_div(hidden, BLOCK) * BLOCK + channel
                workspace[place] = _sum(k, result, out_pitch, h.outputs, w.outputs)
    if projects:
        filters_out = p.project.outputs
        list_rows(h.outputs, w.outputs, out_corner * filters_out, p.w.out_size * filters_out, filters_out)
        rows = (kept, out_stride, h.outputs * w.outputs, 1, p.widths.address + 1)
        y = (task.buffer(p.y_slot), table, BLOCK, task.buffer(p.y_slot - 1))
        k.call(p.project_routine, Product(*rows, weights, p.project, task.buffers, 0, filters_out, *y))


def _clear_border(k: Builder, plane: Pointer, h: Reach, w: Reach) -> None:
    with k.loop(h.padded) as row:
        is_inside = (row >= h.before) & (row < h.before + h.inputs)
        gap = k.select(is_inside, w.before, 0), k.select(is_inside, w.before + w.inputs, 0)
        for start, stop in ((k.int(0), gap[0]), (gap[1], w.padded)):
            with k.loop(stop * BLOCK, start=start * BLOCK, step=k.lanes) as at:
                plane[row * w.padded * BLOCK + at] = k.zero()


def _sum(k: Builder, corner: Pointer, pitch: Int, rows: Int, columns: Int) -> Vec:
    """Row by row: the rows' chains of additions overlap."""
    total = Variable(k.zero())
    with k.loop(rows) as row:
        line = Variable(k.zero())
        with k.loop(columns) as column:
            line.value += corner[row * pitch + column * BLOCK]
        total.value += line.value
    return total.value
