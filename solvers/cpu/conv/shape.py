"""A layer as cells of one output each, or of one stride in backward data."""

from __future__ import annotations

import functools
from typing import NamedTuple

from solvers.cpu.conv.layer import Cells, Layer


class Shape(NamedTuple):
    """What follows from a layer before it is cut."""

    cells: tuple[Cells, ...]
    cell_count: int
    outputs_per_cell: int
    inputs: int  # positions read, padding included
    reads_in_place: bool


@functools.lru_cache(maxsize=256)
def shape_of(layer: Layer) -> Shape:
    cells = tuple(map(Cells.of, layer.axes))
    count = outputs = inputs = 1
    in_place = layer.in_dtype == "fp32" and layer.input.channel == 1
    for axis, along in zip(layer.axes, cells, strict=True):
        reach = along.inputs(along.number)
        count, outputs, inputs = count * along.number, outputs * along.out_advance, inputs * reach
        in_place = in_place and 0 <= axis.origin <= axis.in_size - reach
    return Shape(cells, count, outputs, inputs, in_place)
