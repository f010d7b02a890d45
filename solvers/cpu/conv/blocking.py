"""Cutting a layer into tasks that fit the caches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from solvers.cpu.conv.layer import Cells, Layer
from solvers.cpu.conv.tensors import Axes
from solvers.cpu.sizing import (
    FITTED_THREADS,
    LINE,
    TASKS_PER_THREAD,
    ceil_div,
    even_size,
    odd_lines,
    round_up,
)

LARGEST_PIECE_BYTES = 8 << 20
SHARINGS = ("weights", "input", "none")

_BOX_OVERHEAD = 2  # in cells
_BROKEN_ROWS = 1.15
ROW_PREFERENCE = 32  # how much longer than high a box should be, since rows are what is contiguous


def pitch(channels: int, lanes: int) -> int:
    """The stride between pixels in scratch."""
    return round_up(channels, lanes) if channels <= 4 * LINE else odd_lines(channels)


def dense_strides(extent: Sequence[int], pixel: int, spreads_rows: bool = True) -> tuple[Axes, int]:
    """The strides of a block in scratch, and its size in bytes with a vector to spare."""
    n, d, h, w = extent
    row = w * pixel
    if spreads_rows and row % 256 == 0:
        row += LINE
    return Axes(d * h * row, h * row, row, pixel), 4 * (round_up(n * d * h * row, LINE) + LINE)


def box_of(cells: Sequence[Cells], target: int, row_preference: int = ROW_PREFERENCE) -> Axes:
    """About `target` cells, in a shape that reads little of its neighbours' input."""
    overlaps = [max(cut.span / cut.in_advance - 1, 0) for cut in cells]
    overlaps[-1] = max(overlaps[-1], 0.25) * row_preference
    inner, sides = math.prod([cut.number for cut in cells]), []
    for index, cut in enumerate(cells):
        inner //= cut.number
        side = target // inner
        if overlaps[index] and side < cut.number:
            shares = [overlap for overlap in overlaps[index:] if overlap]
            side = max(side, round(overlaps[index] * (target / math.prod(shares)) ** (1 / len(shares))))
        sides.append(even_size(cut.number, min(side, target)) if side > 1 else 1)
        target = target // sides[-1] or 1
    return Axes(*sides)


def balanced_box(
    cells: Sequence[Cells], target: int, tasks_per_box: int, threads: int, most: int = 0
) -> Axes:
    """Near `target`, so that few threads stand idle during the last tasks. `most` allows a larger one."""

    def elapsed(box: Axes) -> int:
        return ceil_div(count_boxes(cells, box) * tasks_per_box, threads) * (math.prod(box) + _BOX_OVERHEAD)

    box = box_of(cells, target)
    tasks = count_boxes(cells, box) * tasks_per_box
    if threads == 1 or tasks > TASKS_PER_THREAD * threads:
        return box
    if threads <= FITTED_THREADS:
        return min(
            [box, *(box_of(cells, ceil_div(target * eighths, 8)) for eighths in (7, 6, 5))], key=elapsed
        )
    count, rounds = math.prod(cut.number for cut in cells), max(tasks // threads, 1)
    even = (ceil_div(count, max(each * threads // tasks_per_box, 1)) for each in (rounds, rounds + 1))
    sizes = (
        min(ceil_div(size * eighths, 8), max(most, target)) for size in even for eighths in (8, 9, 10, 7)
    )
    boxes = [box_of(cells, size, shape) for size in sizes for shape in (ROW_PREFERENCE, 1)]
    # Whole rows leave each thread the part of the image that it had in the layer before.
    return min(boxes, key=lambda box: elapsed(box) * (1 if box.w == cells[-1].number else _BROKEN_ROWS))


def team_block(filters: int, block: int, parts: int, width: int, unit: int) -> int:
    """At most `block`, for a multiple of `parts` blocks. Whole tiles of `width`, if that is nearly even."""
    size = ceil_div(filters, round_up(ceil_div(filters, block), parts))
    in_tiles = round_up(size, width)
    return min(in_tiles if 8 * in_tiles <= 9 * size else round_up(size, unit), block)


def count_boxes(cells: Sequence[Cells], box: Axes) -> int:
    return math.prod([-(-cut.number // side) for cut, side in zip(cells, box, strict=True)])


class Blocking(NamedTuple):
    """A layer's cut. A piece is one chunk of a box's input, or of a block's weights, as multiplied."""

    layer: Layer
    cells: tuple[Cells, ...]
    box: Axes
    block: int
    chunk: int
    shared: str  # the operand that is prepared once, in the workspace: "input", "weights" or "none"
    input_piece_bytes: int
    weights_piece_bytes: int
    threads: int

    @property
    def boxes(self) -> int:
        return count_boxes(self.cells, self.box)

    @property
    def blocks(self) -> int:
        return ceil_div(self.layer.filters, self.block)

    @property
    def chunks(self) -> int:
        return ceil_div(self.layer.channels, self.chunk)

    def pieces(self, operand: str) -> int:
        if operand == "weights":
            return self.layer.groups * self.blocks * self.chunks
        return (1 if self.layer.is_exchanged else self.layer.groups) * self.boxes * self.chunks

    def piece_bytes(self, operand: str) -> int:
        return self.weights_piece_bytes if operand == "weights" else self.input_piece_bytes

    def total_bytes(self, operand: str) -> int:
        return self.pieces(operand) * self.piece_bytes(operand)

    @property
    def workspace_bytes(self) -> int:
        return 0 if self.shared == "none" else self.total_bytes(self.shared)
