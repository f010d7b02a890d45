"""Plans of backward weights, whose sum over the pixels may be split to make more tasks."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.conv import base
from solvers.cpu.conv import blocking as cut
from solvers.cpu.conv.blocking import Blocking
from solvers.cpu.conv.layer import Axis, Cells, Layer, Strides, layer_of
from solvers.cpu.conv.nest import Algorithm, blocked_program
from solvers.cpu.conv.nest_kernel import Cut
from solvers.cpu.conv.tensors import Axes, Result
from solvers.cpu.conv.wrw.split_k_kernel import Partials, Slices, add_slices_routine
from solvers.cpu.jit import program
from solvers.cpu.jit.program import Program, Stage
from solvers.cpu.sizing import LINE, ceil_div, even_size, round_up

NEEDS_WRW = mi.Refusal("computes backward weights only")
SPLITS = tuple(1 << power for power in range(9))

_MOST_PARTIALS_BYTES = 256 << 20
_TOO_MANY_PARTIALS = mi.Refusal(f"this split_k needs over {_MOST_PARTIALS_BYTES >> 20} MB of partial sums")
_TASKS_PER_THREAD = 4
_ADDED_PER_TASK = 32 << 10  # elements


@functools.lru_cache(maxsize=256)
def gradient_layer(problem: mi.ConvProblem) -> Layer:
    """The forward layer, with its input as x, its output as dy and its weights as the result."""
    layer = layer_of(problem)
    return layer._replace(
        input=layer.input._replace(slot=program.SECOND),
        output=layer.output._replace(slot=program.FIRST),
        weights=layer.weights._replace(slot=program.OUT),
    )


def reading_dy(layer: Layer) -> Layer:
    """A layer whose input is dy, one pixel to a cell."""
    axes = tuple(Axis(axis.out_size, axis.out_size, axis.out_stride) for axis in layer.axes)
    return layer._replace(axes=axes, channels=layer.filters, input=layer.output)


def _gradient_elements(layer: Layer) -> int:
    return layer.groups * layer.filters * layer.channels * layer.taps


def partials_bytes(layer: Layer, split_k: int) -> int:
    return 0 if split_k == 1 else 4 * split_k * _gradient_elements(layer)


def is_affordable(layer: Layer, split_k: int) -> bool:
    return split_k <= SPLITS[-1] and partials_bytes(layer, split_k) <= _MOST_PARTIALS_BYTES


def best_split(layer: Layer, threads: int, tasks: int, depth: int, cheap_depth: int) -> int:
    """For `tasks` sums of `depth` terms. Slices below `cheap_depth` are made only to occupy threads."""
    if threads == 1:
        return 1
    for split_k in SPLITS:
        made, halved = tasks * split_k, depth // (2 * split_k)
        is_even = made >= threads and (made % threads == 0 or made > 2 * _TASKS_PER_THREAD * threads)
        if is_even and (made >= _TASKS_PER_THREAD * threads or halved < cheap_depth):
            break
        if halved < cheap_depth // 8 or not is_affordable(layer, 2 * split_k):
            break
    return split_k


def with_other_splits(problem: mi.ConvProblem, configs: Iterator[mi.Config]) -> Iterator[mi.Config]:
    """`configs`, then the first of them with nearby splits, and with none, which needs no workspace."""
    yield (best := next(configs))
    yield from configs
    split_k = best["split_k"]
    for other in dict.fromkeys((2 * split_k, split_k // 2, 1)):
        if other != split_k and other and is_affordable(layer_of(problem), other):
            yield {**best, "split_k": other}


def validity(problem: mi.ConvProblem, config: mi.Config, **choices: Sequence[str | int]) -> bool | mi.Refusal:
    """Of a config with `split_k` and these other fields. Any split serves, whatever the number of threads."""
    if not (verdict := base.validity(config, **choices, split_k=SPLITS)):
        return verdict
    return is_affordable(layer_of(problem), config["split_k"]) or _TOO_MANY_PARTIALS


class Sums(NamedTuple):
    """Where a task's finished sums lie. Strides count elements."""

    result: Result
    channel_stride: int
    tap_stride: int
    scratch_bytes: int


class Split(NamedTuple):
    """How a gradient is cut: into runs of channels by blocks of filters, and its sum into boxes."""

    layer: Layer
    cells: tuple[Cells, ...]
    box: Axes
    chunk: int
    block: int
    split_k: int

    @property
    def slices(self) -> Slices:
        cuts = [Cut.of(along.number, side) for along, side in zip(self.cells, self.box, strict=True)]
        boxes = math.prod(along.parts for along in cuts)
        return Slices._make([*cuts, Cut.of(boxes, ceil_div(boxes, self.split_k)), self.layer.groups])

    @property
    def written(self) -> Layer:
        """The gradient as the output of a layer in the form that `split_k_kernel` gives the nest."""
        layer, w, boxes = self.layer, self.layer.weights, self.slices.boxes
        taps, channels = Axis(1, layer.taps, 0, w.tap), Axis(layer.channels, layer.channels, 0, w.channel)
        if w.tap == 1:
            taps, channels = Axis(), channels._replace(out_size=layer.channels * layer.taps, out_stride=1)
        is_split = boxes.parts > 1
        return layer._replace(
            axes=(Axis(), Axis(), taps, channels),
            groups=boxes.parts * layer.groups,
            channels=boxes.size,
            output=Strides(program.WORKSPACE if is_split else program.OUT, w.group, w.filter),
            dtype="fp32" if is_split else layer.dtype,
        )

    @property
    def written_cells(self) -> tuple[Cells, ...]:
        """A cell is one channel, with all its taps."""
        *_, taps, channels = self.written.axes
        one, count = Cells(1, 1, 1, 1), self.layer.channels
        return one, one, Cells(1, 1, taps.out_size, 1), Cells(count, 1, channels.out_size // count, 1)

    def sums(self, lanes: int, may_be_in_place: bool = False) -> Sums:
        written, cells = self.written, self.written_cells
        extent = (1, 1, cells[2].out_advance, cells[3].out_advance * self.chunk)
        stride, nbytes = cut.dense_strides(extent, cut.pitch(self.block, lanes))
        in_place = may_be_in_place and written.has_native_output
        result = written.result(cells, None if in_place else stride)
        stride = result.sums_stride
        tap_stride = stride.w if self.layer.weights.tap == 1 else stride.h
        return Sums(result, stride.w * cells[3].out_advance, tap_stride, 0 if in_place else nbytes)

    def blocking(self, shared: str, x_bytes: int, dy_bytes: int, threads: int) -> Blocking:
        """From the sizes of one box of each operand, as it is multiplied."""
        box = Axes(1, 1, 1, self.chunk)
        return Blocking(
            self.written, self.written_cells, box, self.block, 1, shared, x_bytes, dy_bytes, threads
        )


def run_axis(box: Axes) -> Axes:
    """The microkernel steps along w, unless that is short and another side is longer."""
    longest = 3 if box.w >= 6 else max(range(4), key=lambda axis: (box[axis], axis))
    return Axes.of(int(axis == longest) for axis in range(4))


def box_for(
    cells: tuple[Cells, ...], target: int, split_k: int, row_preference: int = cut.ROW_PREFERENCE
) -> Axes:
    """Of at most about `target` cells, such that every slice gets as many boxes, where the sides allow."""
    share = ceil_div(math.prod(along.number for along in cells), split_k)
    return cut.box_of(cells, even_size(share, target), row_preference)


def split_plan(ctx: mi.Context, split: Split, blocking: Blocking, algorithm: Algorithm) -> mi.Plan:
    """The workspace holds the partial sums, then the shared operand."""
    layer, slices = split.layer, split.slices.boxes.parts
    run = blocked_program(ctx, blocking, algorithm, shared_at=shared_offset(split))
    if slices > 1:
        count = _gradient_elements(layer)
        elements = Cut.of(count, even_size(count, _ADDED_PER_TASK // slices, LINE))
        add = Stage(add_slices_routine(layer.dtype), Partials(slices, elements), elements.parts)
        run = Program(run.runtime, [*run.stages, add], run.scratch_bytes, run.parallel)
    return mi.Plan(run, run.kernels, launches=run.launches)


def shared_offset(split: Split) -> int:
    return round_up(partials_bytes(split.layer, split.split_k), 4 * LINE)
