"""Choosing the shape of the copy engine's boxes."""

import itertools
import math
from functools import lru_cache

from solvers.gpu.conv.planning.instance import Tile
from solvers.gpu.conv.planning.shape import GemmShape
from solvers.gpu.conv.planning.views import Sides, ceil_div, next_power_of_two, round_up

# Height and width. Each shape is another kernel to compile, so an untuned problem chooses among few.
_COMMON_PATCHES = ((8, 16), (4, 4))
# Strips of weight gradients are bound by memory, and gain more from whole rows than they lose by overhang.
_GOOD_ROW_FILL = 0.85
_WARP_GROUP = 4
LEFT_OPERAND_ROWS = 64  # the fewest that a warp group's product takes


def box_pixels(direction: str, tile: Tile) -> int:
    return tile.block_k if direction == "wrw" else tile.block_m


def is_line(box: Sides, pixels: int) -> bool:
    """Whether a box runs along images or along a row alone. Either operand can then be read in place."""
    return not box or max(box) == 1 or box[-1] == pixels


def needs_line(direction: str, tile: Tile) -> bool:
    """Whether the pixels would be the left operand of Hopper's asynchronous products.

    Any other box then goes through registers, which Triton 3.6 may overwrite while a product reads them.
    """
    return tile.warps >= _WARP_GROUP and (direction == "wrw" or tile.block_n < LEFT_OPERAND_ROWS)


def choose_box(shape: GemmShape, tile: Tile, thorough: bool) -> tuple[int, Sides]:
    """How many tiles of pixels there are, with the box that makes the fewest: of all, or of a common few."""
    pixels = box_pixels(shape.direction, tile)
    if tile.loads == "gather":
        return ceil_div(shape.images * math.prod(shape.sizes), pixels), ()
    if len(shape.sizes) == 1:
        return shape.images * ceil_div(shape.sizes[0], pixels), ()
    spannable = [1 if stride > 1 else size for size, stride in zip(shape.sizes, shape.stride, strict=True)]
    if tile.strip:
        spannable[-2] = 1
    along_images = (1,) * len(spannable)
    along_row = (*along_images[1:], pixels if spannable[-1] > 1 else 1)
    width = shape.sizes[-1]
    rows_fit = spannable[-1] > 1 and width >= _GOOD_ROW_FILL * round_up(width, pixels)
    if rows_fit and tile.strip and shape.direction == "wrw":
        boxes: tuple[Sides, ...] = (along_row,)
    elif not thorough and shape.images % pixels == 0:
        boxes = (along_images,)
    elif needs_line(shape.direction, tile):
        boxes = (along_images, along_row)
    elif thorough:
        boxes = _all_boxes(spannable, pixels)
    else:
        boxes = _common_boxes(len(spannable), pixels, spannable[-2] > 1, spannable[-1] > 1, tile.strip > 0)
    counts = [box_count(shape, pixels, box) for box in boxes]
    fewest = min(counts)
    return fewest, boxes[counts.index(fewest)]


def box_count(shape: GemmShape, pixels: int, box: Sides) -> int:
    return ceil_div(shape.images, pixels // math.prod(box)) * math.prod(map(ceil_div, shape.sizes, box))


@lru_cache
def _common_boxes(
    rank: int, pixels: int, span_rows: bool, span_columns: bool, strip: bool
) -> tuple[Sides, ...]:
    if not span_columns:
        patches = [(1, 1)]
    elif span_rows:
        patches = [patch for patch in _COMMON_PATCHES if math.prod(patch) <= pixels]
    else:
        patches = [(1, pixels), (1, 8) if strip else (1, 1)]
    return tuple((1,) * (rank - 2) + patch for patch in patches)


def _all_boxes(spannable: list[int], pixels: int) -> tuple[Sides, ...]:
    """Lines first, then those that take the fewest images."""
    extents = [[1 << bits for bits in range(next_power_of_two(size).bit_length())] for size in spannable]
    boxes = [box for box in itertools.product(*extents) if math.prod(box) <= pixels]
    return tuple(sorted(boxes, key=lambda box: (not is_line(box, pixels), -math.prod(box), -box[-1])))
