"""The three tensors of a convolution as records, and the moves of their blocks to and from scratch.

Work is counted in cells. Along each axis, a cell reads `span` input positions and writes `advance`
outputs: one in a forward convolution, a stride's worth in backward data, a tile in Winograd's.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, cast

from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.kernel import Routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Bool, Int
from solvers.cpu.micro.blocks import Block, Gather
from solvers.cpu.micro.pack import Scatter


class Axes(NamedTuple):
    """One number for the batch and for each spatial axis."""

    n: int
    d: int
    h: int
    w: int

    @classmethod
    def of(cls, values: Iterable[Index]) -> Axes:
        return cls(*values)  # type: ignore[arg-type]

    def dot(self, other: Axes) -> int:
        return sum(left * right for left, right in zip(self, other, strict=True))

    def where(self, k: Builder, condition: Bool, otherwise: Axes) -> Axes:
        return Axes.of(k.select(condition, k.int(a), b) for a, b in zip(self, otherwise, strict=True))


class Span(NamedTuple):
    """A run of channels or filters within one group."""

    first: Index
    length: Index


class Box(NamedTuple):
    """A block of cells."""

    first: Axes
    cells: Axes


class View(NamedTuple):
    """Where a tensor of activations lies. Strides count elements."""

    slot: int
    itemsize: int
    size: Axes
    stride: Axes
    channel_stride: int
    group_stride: int
    first: int = 0

    def offset(self, group: Index, position: Axes, channel: Index) -> Index:
        return (
            self.first + group * self.group_stride + self.stride.dot(position) + channel * self.channel_stride
        )

    def at(self, buffers: Pointer, offset: Index) -> Pointer:
        return buffers.pointer(self.slot).plus_bytes(offset * self.itemsize)


class Source(NamedTuple):
    """The input, and the zero-padded window in which a box's part of it is staged."""

    view: View
    origin: Axes  # the position at which the first cell starts reading; negative in the padding
    advance: Axes
    span: Axes
    window_stride: Axes
    gather: Routine
    fold: int  # channels in a word of the window
    # Where each word is made from several images instead. See `Gather`.
    part_stride: int = 0
    parts: Index = 1

    def corner(self, box: Box) -> Axes:
        return Axes.of(o + i * a for o, i, a in zip(self.origin, box.first, self.advance, strict=True))

    def extent(self, cells: Axes) -> Axes:
        return Axes.of((n - 1) * a + s for n, a, s in zip(cells, self.advance, self.span, strict=True))

    def locate(
        self, k: Builder, buffers: Pointer, box: Box, channel: Index, window: Pointer, zeros: Pointer
    ) -> None:
        """Fill a window with the addresses of its pixels, rather than with copies. Padding is `zeros`."""
        view, stride = self.view, self.window_stride
        corner, extent = self.corner(box), self.extent(box.cells)
        low, high = self._inside(k, corner, extent)
        with k.loop(extent.n) as n, k.loop(extent.d) as d, k.loop(extent.h) as h:
            row = window.cast("word") + (n * stride.n + d * stride.d + h * stride.h)
            position = Axes.of((corner.n + n, corner.d + d, corner.h + h, corner.w))
            first = view.at(buffers, view.offset(0, position, channel))
            is_real = (d >= low.d) & (d < high.d) & (h >= low.h) & (h < high.h)
            right = k.select(is_real, k.int(high.w), low.w)
            for start, stop, is_padding in ((0, low.w, True), (low.w, right, False), (right, extent.w, True)):
                with k.loop(stop, start=start) as w:
                    row.set_word(
                        w, zeros if is_padding else first.plus_bytes(w * view.stride.w * view.itemsize)
                    )

    def _inside(self, k: Builder, corner: Axes, extent: Axes) -> tuple[Axes, Axes]:
        """Where the part of a window that is not padding starts and ends."""
        low = Axes.of(k.clamp(-c, 0, e) for c, e in zip(corner, extent, strict=True))
        axes = zip(self.view.size, corner, low, extent, strict=True)
        return low, Axes.of(k.clamp(size - c, lo, e) for size, c, lo, e in axes)

    def stage(
        self, k: Builder, buffers: Pointer, group: Index, box: Box, channels: Span, window: Pointer
    ) -> None:
        """Fill the window. Up to one vector past its end is overwritten."""
        view, stride = self.view, self.window_stride
        corner, extent = self.corner(box), self.extent(box.cells)
        low, high = self._inside(k, corner, extent)
        with k.loop(extent.n) as n, k.loop(extent.d) as d:
            plane = window + (n * stride.n + d * stride.d)
            has_input = (d >= low.d) & (d < high.d) & (low.w < high.w)
            rows = k.select(has_input, k.int(high.h - low.h), 0)
            with k.loop(extent.h) as h:
                is_real = (h >= low.h) & (h < low.h + rows)
                left, right = (k.select(is_real, k.int(edge), 0) for edge in (low.w, high.w))
                fill_zeros(k, plane + h * stride.h, left * stride.w)
                fill_zeros(k, plane + (h * stride.h + right * stride.w), (extent.w - right) * stride.w)
            position = Axes.of((corner.n + n, corner.d + d, corner.h + low.h, corner.w + low.w))
            source = view.at(buffers, view.offset(group, position, channels.first))
            tensor_strides = (view.stride.h, view.stride.w, view.channel_stride)
            block = Block(rows, high.w - low.w, channels.length, *tensor_strides, stride.h, stride.w)
            target = plane + (low.h * stride.h + low.w * stride.w)
            k.call(self.gather, Gather(source, target, block, self.part_stride, self.parts))


class Result(NamedTuple):
    """The output, and the place where a box's sums are collected."""

    view: View
    advance: Axes
    sums_stride: Axes
    in_place: int  # whether sums are collected in the output itself
    is_fused: int
    scatter: Routine
    bias_group_stride: int
    bias_by_pixel: int  # the bias runs along w, where a product has exchanged filters and pixels

    def corner(self, box: Box) -> Axes:
        return Axes.of(i * a for i, a in zip(box.first, self.advance, strict=True))

    def extent(self, k: Builder, box: Box) -> Axes:
        """The box's outputs that lie inside the tensor."""
        axes = zip(box.cells, self.advance, self.view.size, self.corner(box), strict=True)
        return Axes.of(k.min(n * a, size - first) for n, a, size, first in axes)

    def placed(self, k: Builder, in_place: Bool) -> Result:
        """The same result, with a choice at run time of collecting sums in the output itself."""
        return self._replace(
            in_place=cast(int, k.select(in_place, k.int(1), 0)),
            sums_stride=self.view.stride.where(k, in_place, self.sums_stride),
        )

    def sums(
        self, k: Builder, buffers: Pointer, group: Index, box: Box, filters: Span, spare: Pointer
    ) -> Pointer:
        own = self.view.at(buffers, self.view.offset(group, self.corner(box), filters.first))
        return k.select(self.in_place > 0, own, spare)

    def sums_at(self, k: Builder, sums: Pointer, offset: Index) -> Pointer:
        return sums.plus_bytes(offset * k.select(self.in_place > 0, k.int(self.view.itemsize), 4))

    def first_bias(self, k: Builder, group: Index, box: Box, filters: Span) -> Int:
        within = k.select(self.bias_by_pixel > 0, k.int(self.corner(box).w), filters.first)
        return group * self.bias_group_stride + within

    def finish(
        self, k: Builder, buffers: Pointer, group: Index, box: Box, filters: Span, sums: Pointer
    ) -> None:
        """Take finished sums through the epilogue into the output."""
        view, stride = self.view, self.sums_stride
        corner, extent = self.corner(box), self.extent(k, box)
        bias = self.first_bias(k, group, box, filters)
        tensor_strides = (view.stride.h, view.stride.w, view.channel_stride)
        block = Block(extent.h, extent.w, filters.length, *tensor_strides, stride.h, stride.w)
        is_done = k.truth(self.in_place > 0) & (self.is_fused < 1)
        with k.when(~is_done), k.loop(extent.n) as n, k.loop(extent.d) as d:
            offset = view.offset(group, corner, filters.first) + n * view.stride.n + d * view.stride.d
            plane = sums + (n * stride.n + d * stride.d)
            k.call(self.scatter, Scatter(buffers, offset, plane, block, bias, view.slot))


class Weights(NamedTuple):
    """The filters, and their packed form [panel][tap][word of channels][filter] with strides of one's choice.

    Filters are whatever runs along the output's channels, so backward data exchanges k and c.
    """

    slot: int
    itemsize: int
    taps: int
    group_stride: int
    filter_stride: int
    channel_stride: int
    tap_stride: int
    panel_width: int
    packed_panel_stride: int
    packed_tap_stride: int
    gather: Routine
    fold: int
    first: int = 0

    def pack(
        self, k: Builder, buffers: Pointer, group: Index, filters: Span, channels: Span, packed: Pointer
    ) -> None:
        whole, rest = divmod(k.int(channels.length), self.fold)
        with k.loop(2) as is_rest:  # a last word may lack some of its channels
            first, words = is_rest * whole, k.select(is_rest > 0, k.min(rest, 1), whole)
            offset = (
                self.first
                + group * self.group_stride
                + filters.first * self.filter_stride
                + (channels.first + first * self.fold) * self.channel_stride
            )
            source = buffers.pointer(self.slot).plus_bytes(offset * self.itemsize)
            parts = k.select(is_rest > 0, rest, self.fold)
            with k.when(words > 0):
                for are_adjacent in k.branch(k.equal(self.filter_stride, 1)):
                    pack = self._copy_panels if are_adjacent else self._transpose_panels
                    pack(k, source, packed + first * self.panel_width, filters.length, words, parts)

    def _copy_panels(
        self, k: Builder, source: Pointer, packed: Pointer, filters: Index, words: Index, parts: Int
    ) -> None:
        """All the panels together, so that the source is read in long runs."""
        width, panel_stride = self.panel_width, self.packed_panel_stride
        whole, left = divmod(k.int(filters), width)
        with k.loop(self.taps) as tap:
            for first, panels, columns in ((0, whole, width), (whole, k.min(left, 1), left)):
                block = Block(
                    words, panels, columns, self.channel_stride * self.fold, width, 1, width, panel_stride
                )
                start = source.plus_bytes((tap * self.tap_stride + first * width) * self.itemsize)
                target = packed + (tap * self.packed_tap_stride + first * panel_stride)
                with k.when(panels > 0):
                    k.call(self.gather, Gather(start, target, block, self.channel_stride, parts))

    def _transpose_panels(
        self, k: Builder, source: Pointer, packed: Pointer, filters: Index, words: Index, parts: Int
    ) -> None:
        width = self.panel_width
        by_tap = (self.taps, self.tap_stride, self.packed_tap_stride)
        by_channel = (words, self.channel_stride * self.fold, width)
        # The block's pixels are whichever of the two lie side by side in the source.
        taps_touch = k.equal(self.tap_stride, 1) & (self.taps > 1)
        pixels, rows = (
            [k.select(taps_touch, k.int(a), k.int(b)) for a, b in zip(*order, strict=True)]
            for order in ((by_tap, by_channel), (by_channel, by_tap))
        )
        with k.loop(k.ceil_div(filters, width)) as panel:
            columns = k.min(filters - panel * width, width)
            block = Block(
                rows[0], pixels[0], columns, rows[1], pixels[1], self.filter_stride, rows[2], pixels[2]
            )
            start = source.plus_bytes(panel * width * self.filter_stride * self.itemsize)
            k.call(
                self.gather,
                Gather(start, packed + panel * self.packed_panel_stride, block, self.channel_stride, parts),
            )


def list_offsets(k: Builder, counts: Axes, *tables: tuple[Pointer, Axes]) -> Int:
    """Fill each table with the offsets, under its strides, of a block's positions. Returns how many."""
    listed = Variable(k.int(0))
    with k.loop(counts.n) as n, k.loop(counts.d) as d, k.loop(counts.h) as h, k.loop(counts.w) as w:
        for table, stride in tables:
            table.set_word(listed.value, stride.dot(Axes.of((n, d, h, w))))
        listed.value += 1
    return listed.value


def fill_zeros(k: Builder, start: Pointer, elements: Index) -> None:
    """In whole vectors."""
    with k.loop(elements, step=k.lanes) as i:
        start[i] = k.zero()
