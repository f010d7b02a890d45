"""How a layer of narrow groups fills the lanes: what that costs, and how its boxes lie in scratch."""

from __future__ import annotations

import math
from collections.abc import Sequence

from miopen_py.internal import cached
from solvers.cpu.conv import blocking as cut
from solvers.cpu.conv import costs
from solvers.cpu.conv.depthwise.depthwise_kernel import Panels, Side
from solvers.cpu.conv.layer import Axis, Layer, Strides
from solvers.cpu.conv.shape import shape_of
from solvers.cpu.conv.tensors import Axes
from solvers.cpu.jit.elements import ITEMSIZE
from solvers.cpu.jit.kernel import Routine
from solvers.cpu.micro.lanewise import GRADIENT_ROWS, LONGEST_TILE
from solvers.cpu.micro.pack import gather_routine, scatter_routine
from solvers.cpu.sizing import LINE, Scratch, ceil_div, even_size, round_up

_FEWEST_CELLS = 48
_IN_PLACE_CELLS, _FEWEST_IN_PLACE_CELLS = 2048, 14
_STAGED = 48 << 10  # elements of one box, in and out: a share of the L2 cache
_LARGEST_BOX_BYTES = 1 << 20
# Channels in a block. Few keep a box's rows in the L1 cache, but main memory wants long runs.
_PLANAR_CHANNELS, _WIDE_CHANNELS, _CACHED_CHANNELS, _STREAMED_CHANNELS = 16, 32, 64, 512
_LONGEST_STEP = 4  # along w, for reading in place; each is a compile
_SHORTEST_TILE = 7  # that keeps the FMA units busy
_L1_SETS, _FEW_SETS, _PAGE_BYTES = 64, 4, 4096
_MOST_LINES_PER_SET = 20  # of one tile; with more, the misses cost more than a copy
_WIDE_REACH = 24  # cells under one filter
_CACHED_ELEMENTS = 1 << 20
# Cycles per vector.
_SLIDING_TERM, _LOADING_TERM, SUM, _TURN = 0.65, 0.8, 1.5, 0.3


def signals_of(axis: Axis, length: int) -> int:
    """A dilated filter slides along interleaved signals, if `length` cells give each a whole tile."""
    return axis.dilation if axis.taps > 1 == axis.stride and length >= _SHORTEST_TILE * axis.dilation else 1


def term_cycles(axis: Axis, length: int) -> float:
    """Of one multiply-add, sliding along `length` cells of an axis. Short tiles wait for their own sums."""
    if length < _SHORTEST_TILE:
        return 1.2 if length >= 4 else 3.0
    return (
        _SLIDING_TERM
        if axis.taps > axis.stride and axis.dilation == signals_of(axis, length)
        else _LOADING_TERM
    )


class Form:
    """A layer with its `vectors` along the "groups", one group's "filters", or all the "channels".

    Along the channels, it runs as a depthwise layer whose sums take turns in each lane of their group.
    """

    def __init__(self, layer: Layer, vectors: str, lanes: int, is_gradient: bool) -> None:
        self.is_gradient = is_gradient
        self.grouped, self.turns = layer, layer.channels if vectors == "channels" else 1
        if self.turns > 1:
            layer = _ungrouped(layer)
        self.layer, self.shape, self.lanes = layer, shape_of(layer), lanes
        self.broadcasts = vectors == "filters"
        self.regroups = not self.broadcasts and layer.channels * layer.filters > 1
        self.is_depthwise = not (self.broadcasts or self.regroups)
        self.unit = 1 if self.broadcasts else lanes  # groups that are multiplied together

    @property
    def smallest_box_bytes(self) -> int:
        return self._box_bytes(Axes(1, 1, 1, 1), self.unit)

    @property
    def cycles(self) -> float:
        layer, shape, lanes, w = self.layer, self.shape, self.lanes, self.layer.axes[-1]
        outputs, rows = shape.cell_count * shape.outputs_per_cell, self.turns * layer.channels * layer.taps
        if self.broadcasts:
            columns = layer.groups * ceil_div(layer.filters, lanes)
        else:
            columns = ceil_div(layer.groups, lanes) * layer.filters
        if self.is_gradient:
            total = _LOADING_TERM * outputs * round_up(rows, GRADIENT_ROWS)
        else:
            total = term_cycles(w, shape.cells[-1].number) * shape.cell_count * rows
            total += (SUM + _TURN * (self.turns - 1)) * outputs
        total = columns * (total + costs.move(rows, is_copy=False))
        read, written = (ceil_div(each * layer.groups, lanes) for each in (layer.channels, layer.filters))
        total += costs.move(shape.inputs * read, layer.input.channel == 1)
        if not self.has_y_in_place:
            total += costs.move(outputs * written, layer.output.channel == 1)
        if self.regroups:
            members = shape.inputs * layer.channels + outputs * layer.filters
            total += costs.move(members * ceil_div(layer.groups, lanes), is_copy=False)
        return total + costs.TASK

    @property
    def has_y_in_place(self) -> bool:
        return self.has_x_in_place or (self._is_native and self.layer.groups % self.lanes == 0)

    @cached
    def has_x_in_place(self) -> bool:
        """A wide filter reads its input often enough to repay a copy."""
        layer = self.layer
        if self.is_gradient or not self._is_native or layer.input.channel != 1 or layer.groups < self.lanes:
            return False
        if math.prod(axis.taps / axis.stride for axis in layer.axes[2:]) > _WIDE_REACH:
            return False
        return self.shape.cells[-1].in_advance <= _LONGEST_STEP and not self._is_crowded

    def signals(self, length: int) -> int:
        """That a row of `length` cells is swept as."""
        signals = signals_of(self.layer.axes[-1], length)
        return 1 if self.has_x_in_place and signals > _LONGEST_STEP else signals

    @property
    def prefetches(self) -> bool:
        """Where pixels share few cache sets, lines fetched early evict those in use: only a stream gains."""
        layer = self.layer
        if self._has_long_pixels:
            return False
        is_stream = self.shape.outputs_per_cell == 1 and self.shape.inputs * layer.groups > _CACHED_ELEMENTS
        return is_stream or _sets_used(layer) > _FEW_SETS

    def fills_lines_by_pairs(self, block: int) -> bool:
        """Whether a 16-bit type is read in place, and each block is whole pairs of vectors."""
        is_paired = math.gcd(self.layer.groups, block) % (2 * self.lanes) == 0
        return is_paired and self.has_x_in_place and self.turns == 1 and ITEMSIZE[self.layer.dtype] == 2

    @property
    def longest_tile(self) -> int:
        """Long pixels that all start in the same cache set are read and written a few at a time."""
        return LONGEST_TILE // 2 if self._has_long_pixels and _sets_used(self.layer) <= 2 else LONGEST_TILE

    @property
    def _has_long_pixels(self) -> bool:
        """In a signal. Each is then a stream that the hardware prefetches by itself."""
        layer = self.layer
        is_long = layer.groups * ITEMSIZE[layer.dtype] >= _PAGE_BYTES
        return is_long and layer.input.channel == 1 and layer.axes[-1].taps == layer.taps

    @property
    def _is_crowded(self) -> bool:
        """Whether a tile's lines evict each other, as those of pixels a large power of two apart do."""
        *outer, _ = self.layer.axes
        rows = math.prod(ceil_div(axis.taps, axis.out_advance) for axis in outer)
        return (
            rows * self.shape.cells[-1].inputs(LONGEST_TILE) + LONGEST_TILE
            > _sets_used(self.layer) * _MOST_LINES_PER_SET
        )

    @property
    def _is_native(self) -> bool:
        layer = self.layer
        return self.is_depthwise and (
            layer.has_native_output if self.is_gradient else layer.output.channel == 1
        )

    @property
    def _is_wide(self) -> bool:
        return math.prod(along.span / along.in_advance for along in self.shape.cells) > _WIDE_REACH

    def task_size(self, tasks: int) -> tuple[int, int, int]:
        """For fwd and bwd: the groups and the cells of one of so many tasks, and the most cells."""
        groups, count = self.layer.groups, self.shape.cell_count
        if self.has_x_in_place:
            # Whole pixels leave each thread the part of the image that it had in the layer before.
            fewest, most = _FEWEST_IN_PLACE_CELLS, self._cells_to_address()
            largest = min(_STAGED // self.layer.weights.group, groups // ceil_div(tasks * fewest, count))
            block = even_size(groups, largest, LINE)
            while 0 < groups % block < self.lanes:  # the last vector may overlap only its own block
                block += LINE
        else:
            block = self.block(tasks)
            fewest, most = _FEWEST_CELLS, self.cells_that_fit(block)
        boxes = ceil_div(tasks, ceil_div(groups, block))
        return block, min(most, max(ceil_div(count, boxes), fewest)), most

    def _cells_to_address(self) -> int:
        """In one box that is read in place. Only a very large stride makes its window too large."""
        cells, phases = _IN_PLACE_CELLS, self.shape.outputs_per_cell
        if phases > 1:  # each passes over the whole box, whose output should stay cached meanwhile
            cells = max(_STAGED // (2 * phases * self.layer.groups), 2 * _FEWEST_IN_PLACE_CELLS)
        while cells > 1 and math.prod(self._window(cut.box_of(self.shape.cells, cells))) > _STAGED:
            cells //= 2
        return cells

    def block(self, tasks: int) -> int:
        """The number of groups in a task that stages its input."""
        layer = self.layer
        channels = _PLANAR_CHANNELS
        if layer.input.channel == 1:
            is_cached = self.shape.inputs * layer.groups * layer.channels <= _CACHED_ELEMENTS
            channels = _CACHED_CHANNELS if is_cached else _STREAMED_CHANNELS
            if self._is_wide:
                channels = _WIDE_CHANNELS if layer.axes[1].taps == 1 else _PLANAR_CHANNELS
        largest = min(
            channels // max(layer.channels, layer.filters), 4 * _STAGED * self.unit // self.smallest_box_bytes
        )
        blocks = ceil_div(tasks * _FEWEST_CELLS, self.shape.cell_count)
        return even_size(layer.groups, min(largest, max(layer.groups // blocks, 2 * self.unit)), self.unit)

    def cells_that_fit(self, block: int) -> int:
        """In one box. Where even a small one outgrows the cache, fewer would only stage more overlap."""
        layer, shape = self.layer, self.shape
        inputs = math.prod(along.in_advance for along in shape.cells)
        per_cell = inputs * self._pitch(block, layer.channels)
        per_cell += shape.outputs_per_cell * self._pitch(block, layer.filters)
        # A box has to outweigh its margins, which a long filter makes wide.
        reach = math.prod(along.span // along.in_advance + 1 for along in shape.cells[1:]) // 2
        cells = max(_STAGED // per_cell, _FEWEST_CELLS, reach)
        most_bytes = max(_LARGEST_BOX_BYTES, 2 * self._box_bytes(Axes(1, 1, 1, 1), block))
        while cells > 1 and self._box_bytes(cut.box_of(shape.cells, cells), block) > most_bytes:
            cells //= 2
        return cells

    def _window(self, box: Axes) -> list[int]:
        return [along.inputs(side) for along, side in zip(self.shape.cells, box, strict=True)]

    def _box_bytes(self, box: Axes, block: int) -> int:
        inputs, outputs = math.prod(self._window(box)), math.prod(box) * self.shape.outputs_per_cell
        x_pitch, y_pitch = self._pitch(block, self.layer.channels), self._pitch(block, self.layer.filters)
        return 4 * (inputs * x_pitch + outputs * y_pitch)

    def _pitch(self, block: int, members: int) -> int:
        """With room for the last group's last vector."""
        return cut.pitch(block * members + (-members % self.lanes if self.broadcasts else 0), self.lanes)

    def weights_width(self, block: int) -> int:
        """The elements that lie side by side in the packed weights, or in their gradient."""
        if self.broadcasts:
            return round_up(self.layer.filters, self.lanes)
        return self.lanes if self.regroups else self._pitch(block, 1)

    @property
    def member_stride(self) -> int:
        """Between the channels of a group, as multiplied."""
        return self.lanes if self.regroups else 1

    def panels(self, block: int, multiply: Routine) -> Panels:
        layer, width = self.layer, self.weights_width(block)
        return Panels(
            width=block if self.is_depthwise else self.unit,
            regroups=self.regroups,
            broadcasts=self.broadcasts,
            weights_stride=width * (layer.channels * layer.taps if self.broadcasts else layer.weights.group),
            x_column=self.lanes if self.is_depthwise else 0,
            weights_column=layer.weights.filter * width if self.regroups else self.lanes,
            gather=gather_routine("fp32"),
            scatter=scatter_routine("fp32"),
            multiply=multiply,
        )

    def x_side(self, scratch: Scratch, block: int, box: Axes) -> Side:
        return self._side(scratch, block, self.layer.channels, self._window(box))

    def address_side(self, scratch: Scratch, box: Axes) -> Side:
        """A window of x that holds one word for each pixel."""
        n, d, h, w = self._window(box)
        numbers = Axes(d * h * w, h * w, w, 1)
        return Side(1, numbers, 1, numbers, scratch.take(8 * n * numbers.n), regrouped_at=0)

    def y_side(self, scratch: Scratch, block: int, extent: Sequence[int]) -> Side:
        if self.has_y_in_place:
            own = Axes.of(axis.out_stride for axis in self.layer.axes)
            return Side(members=1, pixel_number=own, pitch=1, stride=own, staged_at=0, regrouped_at=0)
        return self._side(scratch, block, self.layer.filters, extent)

    def _side(self, scratch: Scratch, block: int, members: int, extent: Sequence[int]) -> Side:
        _, d, h, w = extent
        numbers, pixels, pitch = Axes(d * h * w, h * w, w, 1), math.prod(extent), self._pitch(block, members)
        staged_at = scratch.take(4 * (pixels * pitch + LINE))
        multiplied_pitch = members * self.lanes if self.regroups else pitch
        regrouped_at = scratch.take(4 * pixels * multiplied_pitch * self.regroups)
        return Side(members, numbers, pitch, _scaled(numbers, multiplied_pitch), staged_at, regrouped_at)


def _sets_used(layer: Layer) -> int:
    """Of the L1 cache, by one line of each pixel in a row of the input."""
    stride, line = layer.axes[-1].in_stride * ITEMSIZE[layer.dtype], 4 * LINE
    return _L1_SETS * line // max(math.gcd(stride, _L1_SETS * line), line)


def staged_stride(side: Side) -> Axes:
    return _scaled(side.pixel_number, side.pitch)


def flattened(layer: Layer, filters: int) -> Layer:
    """One group of that many filters, each with an equal run of the weights as its taps."""
    total = layer.weights.group * layer.groups
    each = total // filters
    weights = Strides(layer.weights.slot, total, 1, each, 1)
    return layer._replace(groups=1, channels=1, filters=filters, taps=each, weights=weights)


def _ungrouped(layer: Layer) -> Layer:
    """Each channel as a group of its own, with one filter's worth of weights."""
    return layer._replace(
        groups=layer.groups * layer.channels,
        channels=1,
        filters=1,
        input=layer.input._replace(group=layer.input.channel),
        weights=Strides(layer.weights.slot, layer.channels * layer.taps, channel=1, tap=1),
        output=layer.output._replace(group=layer.output.channel),
    )


def _scaled(strides: Axes, factor: int) -> Axes:
    return Axes.of(stride * factor for stride in strides)
