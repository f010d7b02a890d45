"""A layer as cells of one output each, or of one stride in backward data."""

from __future__ import annotations

import functools
from typing import NamedTuple

from solvers.cpu.conv.layer import Cells, Layer
from solvers.cpu.conv.regions import share_left


class Shape(NamedTuple):
    """What follows from a layer before it is cut."""

    cells: tuple[Cells, ...]
    cell_count: int
    outputs_per_cell: int
    inputs: int  # positions read, padding included
    reads_in_place: bool
    share_left: float  # of the products, where the implicit GEMM skips the padding

    @property
    def skips_padding(self) -> bool:
        return self.share_left < 1


@functools.lru_cache(maxsize=256)
def shape_of(layer: Layer) -> Shape:
    cells = tuple(map(Cells.of, layer.axes))
    count = outputs = inputs = 1
    is_unpadded = True
    for axis, along in zip(layer.axes, cells, strict=True):
        reach = along.inputs(along.number)
        count, outputs, inputs = count * along.number, outputs * along.out_advance, inputs * reach
        is_unpadded = is_unpadded and 0 <= axis.origin <= axis.in_size - reach
    share = 1.0 if is_unpadded else share_left(layer, count)
    in_place = layer.in_dtype == "fp32" and layer.input.channel == 1 and (is_unpadded or share < 1)
    return Shape(cells, count, outputs, inputs, in_place, share)
