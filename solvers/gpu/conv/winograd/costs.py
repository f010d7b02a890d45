"""How long a Winograd convolution takes. Nothing is timed."""

import math
from collections.abc import Iterator, Sequence

import miopen_py as mi
from solvers.gpu.conv.planning import estimate
from solvers.gpu.conv.planning.boxes import choose_box
from solvers.gpu.conv.planning.instance import Instance, Tile
from solvers.gpu.conv.planning.shape import CACHE_LINE, GemmShape
from solvers.gpu.conv.planning.strips import RowAxis
from solvers.gpu.conv.planning.views import Conv, Sides, View, ceil_div
from solvers.gpu.conv.winograd.bands import Geometry
from solvers.gpu.device.hardware import Hardware

# Of the passes' bytes, relative to streaming them. With channels first, by a tile's outputs along a row.
CHANNELS_LAST_COST = 0.895
CHANNELS_FIRST_COSTS = {1: 1.16, 4: 1.14, 6: 2.0}
FILTER_COST = 1.21  # likewise
GUARD_SECONDS = 1.16e-05  # the small launches around the passes
BAND_SECONDS = 5.37e-06
LONGEST_SUM = 2**17  # terms of one slice: the transform magnifies what the matrix units truncate
LARGEST_SPLIT = 64
_ROUGH_PRODUCT_COST = 1.5


def pass_seconds(geometry: Geometry, cuts: Sides, hardware: Hardware) -> float:
    """Of all but the matrix kernel."""
    problem, bands = geometry.problem, math.prod(cuts)
    item = mi.ITEM_SIZES[problem.dtype]
    images = (math.prod(problem.x_shape) + math.prod(problem.y_shape)) * item
    images += sum(geometry.band_bytes(geometry.largest_band((1,) * len(cuts))))
    filters = (
        problem.k * problem.c * (3 * math.prod(problem.filter) + geometry.points * math.prod(geometry.taps))
    )
    moved = images * (
        CHANNELS_LAST_COST if problem.channels_last else CHANNELS_FIRST_COSTS[geometry.outputs[-1]]
    )
    if not problem.constant_weights:
        moved += FILTER_COST * filters * (4 if problem.direction == "wrw" else item)
    return estimate.memory_seconds(moved, hardware) + GUARD_SECONDS + bands * BAND_SECONDS


def rough_seconds(geometry: Geometry, precision: str, hardware: Hardware) -> float:
    """Enough to tell which tilings deserve an estimate."""
    problem = geometry.problem
    flops = 2 * geometry.points * math.prod(geometry.counts + geometry.taps) * problem.c * problem.k
    products = flops / estimate.product_flops(geometry.dtype, precision, hardware)
    return pass_seconds(geometry, (1,) * len(geometry.counts), hardware) + _ROUGH_PRODUCT_COST * products


def least_split(inner: Conv) -> int:
    return ceil_div(inner.y.plane, LONGEST_SUM) if inner.direction == "wrw" else 1


def gemm_seconds(
    inner: Conv, tiles: Sequence[Tile], precision: str, hardware: Hardware
) -> Iterator[tuple[float, Instance]]:
    """Of one band, with each tile."""
    shape = _shape(inner)
    for tile in tiles:
        blocks, box = choose_box(shape, tile)
        gemm = estimate.GemmEstimate(shape, tile, blocks, box, inner.x.dtype, precision, hardware)
        splits = {1}
        if inner.direction == "wrw":
            fits = hardware.multiprocessors * gemm.resident / gemm.tiles
            wanted = (min(int(fits * waves), LARGEST_SPLIT, blocks) for waves in (1, 2, 4))
            splits = {max(split, least_split(inner)) for split in wanted}
        for split in splits:
            yield gemm.seconds(split), Instance(tile, box, split, precision=precision)


def _shape(inner: Conv) -> GemmShape:
    x, w, y = inner.x, inner.w, inner.y

    def access(view: View) -> str:
        return "straddling" if view.channels * mi.ITEM_SIZES[view.dtype] % CACHE_LINE else "whole"

    return GemmShape(
        direction=inner.direction,
        images=1,
        sizes=(x if inner.direction == "bwd" else y).sizes,
        stride=inner.stride,
        rows=RowAxis(inner.direction, 1, 1, 1, 0),
        taps=w.plane,
        padding=0.0,
        groups=1,
        filters=y.channels,
        channels=x.channels,
        x_access=access(x),
        y_access=access(y),
        traffic=x.nbytes + y.nbytes + x.outer * w.nbytes * (2 if inner.direction == "wrw" else 1),
        copies=0,
        copied_bytes=0,
        repeats=x.outer,
    )
