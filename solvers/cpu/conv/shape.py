"""A layer as cells of one output each, or of one stride in backward data."""

from __future__ import annotations

import functools
import math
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
    return Shape(cells, count, outputs, inputs, _lies_as_words(layer) and (is_unpadded or share < 1), share)


def _lies_as_words(layer: Layer) -> bool:
    if layer.in_dtype != layer.microkernel.a.term or layer.input.channel != 1:
        return False
    return (
        layer.fold == 1
        or math.gcd(layer.channels, *(axis.in_stride for axis in layer.axes)) % layer.fold == 0
    )
