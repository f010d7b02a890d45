"""The two ends of a convolution as an explicit GEMM, whose columns lie in the workspace.

Columns are fp32, laid out [image][pixel][tap][channel]. A task is one row of the larger picture.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from solvers.cpu.conv.tensors import Axes, View, Weights, fill_zeros
from solvers.cpu.jit import program
from solvers.cpu.jit.builder import Builder, Index
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int
from solvers.cpu.micro import ragged
from solvers.cpu.micro.blocks import Block, Gather
from solvers.cpu.micro.pack import Scatter
from solvers.cpu.micro.walking import vectors

RUN = 256  # pixels of a row in one task


class Reach(NamedTuple):
    """Along one axis, tap t of the columns' pixel p belongs to position p * step + t * tap_step + shift."""

    pixels: int
    taps: int
    step: int
    tap_step: int
    shift: int

    def pixels_within(self, k: Builder, tap: Index, start: Index, stop: Index) -> tuple[Int, Int]:
        """The pixels whose tap falls on positions from `start` up to `stop`."""
        origin = tap * self.tap_step + self.shift
        first, end = (
            k.min(k.ceil_div(k.max(edge - origin, 0), self.step), self.pixels) for edge in (start, stop)
        )
        return first, end

    def position(self, pixel: Index, tap: Index) -> Index:
        return pixel * self.step + tap * self.tap_step + self.shift


class Columns(NamedTuple):
    picture: View  # the input that is unfolded, or the output that is folded
    d: Reach
    h: Reach
    w: Reach
    channels: int
    tap_stride: int
    pixel_stride: int
    move: Routine
    adds_rows: int  # a fold adds a pixel's taps along w as one run

    def offset(self, pixel: Axes, tap: Axes) -> Index:
        number = ((pixel.n * self.d.pixels + pixel.d) * self.h.pixels + pixel.h) * self.w.pixels + pixel.w
        return (
            number * self.pixel_stride
            + ((tap.d * self.h.taps + tap.h) * self.w.taps + tap.w) * self.tap_stride
        )


def _run_of(k: Builder, task: Int, size: Axes) -> tuple[Axes, Int]:
    """The start of a task's run of pixels, and where it stops along w."""
    rest, part = divmod(task, k.ceil_div(size.w, RUN))
    rest, h = divmod(rest, size.h)
    n, d = divmod(rest, size.d)
    return Axes.of((n, d, h, part * RUN)), k.min((part + 1) * RUN, size.w)


@contextmanager
def _taps(k: Builder, p: Columns) -> Iterator[Axes]:
    with k.loop(p.d.taps) as d, k.loop(p.h.taps) as h, k.loop(p.w.taps) as w:
        yield Axes.of((0, d, h, w))


def _unfold(k: Builder) -> None:
    """im2col. Taps are written in rising order, as densely packed channels require."""
    task, p = k.task(Columns)
    x, columns = p.picture, task.buffer(program.WORKSPACE)
    start, stop = _run_of(k, task.number, Axes(0, p.d.pixels, p.h.pixels, p.w.pixels))
    with _taps(k, p) as tap:
        d, h = p.d.position(start.d, tap.d), p.h.position(start.h, tap.h)
        first, end = (k.clamp(edge, start.w, stop) for edge in p.w.pixels_within(k, tap.w, 0, x.size.w))
        end = k.select(k.truth(d >= 0) & (d < x.size.d) & (h >= 0) & (h < x.size.h), end, first)
        row = columns + p.offset(start._replace(w=0), tap)
        for low, high in ((start.w, first), (end, stop)):
            with k.loop(high, start=low) as pixel:
                fill_zeros(k, row + pixel * p.pixel_stride, p.channels)
        source = x.at(task.buffers, x.offset(0, Axes.of((start.n, d, h, p.w.position(first, tap.w))), 0))
        block = Block(
            1, end - first, p.channels, 0, p.w.step * x.stride.w, x.channel_stride, 0, p.pixel_stride
        )
        k.call(p.move, Gather(source, row + first * p.pixel_stride, block))


def _fold(k: Builder) -> None:
    """col2im. Each output is summed by one task, in a fixed order."""
    task, p = k.task(Columns)
    y, columns, sums = p.picture, task.buffer(program.WORKSPACE), task.scratch
    start, stop = _run_of(k, task.number, y.size)
    pitch = k.select(p.adds_rows > 0, k.int(p.channels), k.ceil_div(p.channels, k.lanes) * k.lanes)
    fill_zeros(k, sums, (stop - start.w) * pitch + k.lanes)
    with k.loop(p.d.taps) as tap_d, k.loop(p.h.taps) as tap_h:
        d, d_end = p.d.pixels_within(k, tap_d, start.d, start.d + 1)
        h, h_end = p.h.pixels_within(k, tap_h, start.h, start.h + 1)
        with k.when((d < d_end) & (h < h_end)):
            row = columns + p.offset(Axes.of((start.n, d, h, 0)), Axes.of((0, tap_d, tap_h, 0)))
            for adds_rows in k.branch(p.adds_rows > 0):
                (_add_by_pixel if adds_rows else _add_by_tap)(k, p, row, sums, pitch, start.w, stop)
    block = Block(1, stop - start.w, p.channels, 0, y.stride.w, y.channel_stride, 0, pitch)
    k.call(p.move, Scatter(task.buffers, y.offset(0, start, 0), sums, block))


def _add_by_tap(
    k: Builder, p: Columns, row: Pointer, sums: Pointer, pitch: Int, start: Index, stop: Int
) -> None:
    with k.loop(p.w.taps) as tap:
        first, end = p.w.pixels_within(k, tap, start, stop)
        with k.loop(p.channels, step=k.lanes) as channel, k.loop(end, start=first) as pixel:
            total = sums + ((p.w.position(pixel, tap) - start) * pitch + channel)
            total.store(total.load() + row[pixel * p.pixel_stride + tap * p.tap_stride + channel])


def _add_by_pixel(
    k: Builder, p: Columns, row: Pointer, sums: Pointer, pitch: Int, start: Index, stop: Int
) -> None:
    first, end = p.w.pixels_within(k, p.w.taps - 1, start, stop)[0], p.w.pixels_within(k, 0, start, stop)[1]
    with k.loop(end, start=first) as pixel:
        origin = p.w.position(pixel, 0)
        low, high = k.max(origin, start), k.min(origin + p.w.taps, stop)
        taps, totals = row + (pixel * p.pixel_stride + (low - origin) * pitch), sums + (low - start) * pitch
        for at, lanes in vectors(k, (high - low) * pitch):
            totals[at] = totals[at] + ragged.load(taps + at, lanes)


class SpreadWeights(NamedTuple):
    """Copies the weights to the workspace as [channel][tap][filter], a task for each channel."""

    weights: Weights
    filters: int
    first: int
    channel_stride: int


def _spread_weights(k: Builder) -> None:
    task, p = k.task(SpreadWeights)
    w = p.weights
    source = task.buffer(w.slot).plus_bytes(task.number * w.channel_stride * w.itemsize)
    target = task.buffer(program.WORKSPACE) + (p.first + task.number * p.channel_stride)
    block = Block(1, w.taps, p.filters, 0, w.tap_stride, w.filter_stride, 0, w.packed_tap_stride)
    k.call(w.gather, Gather(source, target, block))


UNFOLD, FOLD, SPREAD_WEIGHTS = routines([_unfold, _fold, _spread_weights])
