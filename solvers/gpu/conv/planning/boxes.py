"""Choosing the shape of the copy engine's boxes."""

import math
from functools import lru_cache

from solvers.gpu.conv.planning.instance import Tile
from solvers.gpu.conv.planning.shape import GemmShape
from solvers.gpu.conv.planning.views import Sides, ceil_div

_LONGEST_SIDE = 256  # pixels, with those that a strided box steps over
_LONGEST_STEP = 8


def box_pixels(direction: str, tile: Tile) -> int:
    return tile.block_k if direction == "wrw" else tile.block_m


def widest_extent(stride: int) -> int:
    return _LONGEST_SIDE // stride if stride <= _LONGEST_STEP else 1


def choose_box(shape: GemmShape, tile: Tile) -> tuple[int, Sides]:
    """How many tiles of pixels there are, with a box that makes few."""
    pixels = box_pixels(shape.direction, tile)
    if tile.loads == "gather":
        return ceil_div(shape.images * math.prod(shape.sizes), pixels), ()
    if len(shape.sizes) == 1:
        return shape.images * ceil_div(shape.sizes[0], pixels), ()
    return _fitted(
        shape.images,
        shape.sizes,
        shape.stride,
        shape.direction == "bwd",
        pixels,
        tile.strip > 0,
        shape.within_images,
    )


@lru_cache(maxsize=256)
def _fitted(
    images: int, sizes: Sides, stride: Sides, phased: bool, pixels: int, strip: bool, one_image: bool
) -> tuple[int, Sides]:
    """Doubles, again and again, the side that then overhangs least. Ties go to the innermost axis."""
    if images % pixels == 0 and not one_image:  # such boxes skip the taps that meet only padding
        return images // pixels * math.prod(sizes), (1,) * len(sizes)
    phases = stride if phased else (1,) * len(sizes)
    counts, extents = [images, *map(ceil_div, sizes, phases)], [1] * (len(sizes) + 1)
    widest = [1 if one_image else pixels, *map(widest_extent, stride)]
    if strip:
        widest[-2] = 1
    for _ in range(pixels.bit_length() - 1):
        best, least = 0, math.inf
        for axis, count in enumerate(counts):
            if 2 * extents[axis] <= widest[axis] and (waste := count % 2 / count) <= least:
                best, least = axis, waste
        counts[best], extents[best] = ceil_div(counts[best], 2), 2 * extents[best]
    along = [
        size if extent == 1 else count * phase
        for size, extent, count, phase in zip(sizes, extents[1:], counts[1:], phases, strict=True)
    ]
    return counts[0] * math.prod(along), tuple(extents[1:])
