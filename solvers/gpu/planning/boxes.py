"""Choosing the shape of the copy engine's boxes."""

import itertools
import math
from collections.abc import Iterable

from solvers.gpu.planning.instance import Tile
from solvers.gpu.planning.views import Conv, Sides, ceil_div, next_power_of_two

# Height and width. Each shape is another kernel to compile, so an untuned problem chooses among few.
_COMMON_PATCHES = ((8, 16), (8, 8), (4, 4))


def box_pixels(conv: Conv, tile: Tile) -> int:
    return tile.block_k if conv.direction == "wrw" else tile.block_m


def box_count(conv: Conv, pixels: int, box: Sides) -> int:
    """How many cover the pixels that tiles are made of."""
    view = conv.x if conv.direction == "bwd" else conv.y
    if not box:
        return view.outer * ceil_div(view.sizes[0], pixels)
    return ceil_div(view.outer, pixels // math.prod(box)) * math.prod(map(ceil_div, view.sizes, box))


def common_box(conv: Conv, tile: Tile) -> Sides:
    """The best of a few shapes."""
    if conv.rank == 1:
        return ()
    pixels, ones = box_pixels(conv, tile), (1,) * conv.rank
    if conv.x.outer % pixels == 0 or conv.stride[-1] > 1:
        return ones
    if conv.direction == "wrw" or tile.strip or conv.stride[-2] > 1 or conv.y.sizes[-2] == 1:
        shapes = [(*ones[1:], pixels), *([(*ones[1:], 8)] if tile.strip else [])]
    else:
        shapes = [(*ones[2:], *patch) for patch in _COMMON_PATCHES if math.prod(patch) <= pixels]
    return _fewest(conv, pixels, [ones, *shapes])


def best_box(conv: Conv, tile: Tile) -> Sides:
    """The shape with the least overhang."""
    if conv.rank == 1:
        return ()
    pixels = box_pixels(conv, tile)
    sizes = (conv.x if conv.direction == "bwd" else conv.y).sizes
    longest = [
        1 if stride > 1 else next_power_of_two(size) for size, stride in zip(sizes, conv.stride, strict=True)
    ]
    if tile.strip:
        longest[-2] = 1
    extents = [[1 << bits for bits in range(limit.bit_length())] for limit in longest]
    boxes = [box for box in itertools.product(*extents) if math.prod(box) <= pixels]
    return _fewest(
        conv, pixels, sorted(boxes, key=lambda box: (not is_line(box, pixels), -math.prod(box), -box[-1]))
    )


def is_line(box: Sides, pixels: int) -> bool:
    """Whether a box runs along images or along a row alone. Either operand can then be read in place."""
    return not box or max(box) == 1 or box[-1] == pixels


def _fewest(conv: Conv, pixels: int, boxes: Iterable[Sides]) -> Sides:
    return min(boxes, key=lambda box: box_count(conv, pixels, box))
