"""The launches of the passes, and of the guard around them."""

import math
from typing import Any, NamedTuple

import miopen_py as mi
from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.kernels.magnitudes import judge, sample_channels, sample_outer
from solvers.gpu.conv.kernels.memory import Layout
from solvers.gpu.conv.kernels.winograd import Tiles, Transform, from_points, to_points
from solvers.gpu.conv.planning import arguments
from solvers.gpu.conv.planning.arguments import divisors, pointer
from solvers.gpu.conv.planning.views import PIXEL_VECTOR, Sides, View, ceil_div
from solvers.gpu.device.launch import Integer, Launch, Pointer

_SAMPLED_RUNS, _RUN = 512, 16
_SAMPLED_PIXELS, _SAMPLED_CHANNELS = 256, 16
# A program's channels, a thread's elements, and warps: for one transformed axis, and for two.
_CHANNELS_LAST = ((128, 8, 4), (128, 4, 4))
_TO_CHANNELS_LAST = ((32, 8, 4), (32, 4, 4))
_TO_CHANNELS_FIRST = ((64, 16, 4), (64, 4, 8))
_FEWEST_CHANNELS = 32


class Magnitudes(NamedTuple):
    """A table of them: one for each channel of a tensor, or for each of its images or filters."""

    table: Pointer
    by_channel: bool
    gain: float


class Pass(NamedTuple):
    """Part of a tensor, and its values at the points."""

    tensor: View
    origins: Sides  # of the part: its first image, and its first window's corner
    first_point: View
    point_stride: int
    transforms: tuple[Transform, ...]


def sample_launch(view: View, magnitudes: Magnitudes, peaks: Pointer | None = None) -> Launch:
    values: dict[str, Any] = {
        "tensor": pointer(view),
        "magnitudes": magnitudes.table,
        "peaks": peaks,
        "gain": magnitudes.gain,
    }
    if not magnitudes.by_channel:
        vector = 1 if view.outer_stride % view.full_vector else view.full_vector
        values |= {"length": Integer(view.outer_stride, vector, True), "RUNS": _SAMPLED_RUNS, "RUN": _RUN}
        return Launch(sample_outer, view.outer, values, warps=8)
    values |= {
        "layout": arguments.layout(view.in_one_row(view.outer, view.plane)),
        "plane": Divisor.of(view.plane),
        "PIXELS": _SAMPLED_PIXELS,
        "BLOCK_CHANNELS": _SAMPLED_CHANNELS,
    }
    return Launch(sample_channels, ceil_div(view.channels, _SAMPLED_CHANNELS), values, warps=8)


def to_points_launch(part: Pass, magnitudes: Magnitudes) -> Launch:
    programs, warps, values = _blocks(part, _TO_CHANNELS_LAST)
    values |= {
        "source": pointer(part.tensor),
        "source_layout": _layout(part, in_order=not _along_rows(part)),
        "magnitudes": magnitudes.table,
        "BY_CHANNEL": magnitudes.by_channel,
    }
    return Launch(to_points, programs, values, warps)


def from_points_launch(
    part: Pass,
    magnitudes: tuple[Magnitudes, Magnitudes],
    peaks: Pointer,
    fusion: mi.Fusion | None,
    slices: int = 0,
) -> Launch:
    """`magnitudes` are those along the result's outer axis, and along its channels."""
    programs, warps, values = _blocks(part, _TO_CHANNELS_FIRST)
    result = part.tensor
    join_rows = (
        _along_rows(part) and not result.channels_last and part.transforms[1].rows.value == PIXEL_VECTOR
    )
    values |= {
        "result": pointer(result),
        **arguments.epilogue_arguments(fusion, result),
        "outer_magnitudes": magnitudes[0].table,
        "channel_magnitudes": magnitudes[1].table,
        "peaks": peaks,
        "result_layout": _layout(part, in_order=join_rows or not _along_rows(part)),
        "slices": slices or None,
        "slice_stride": Integer(part.point_stride // max(slices, 1), part.first_point.full_vector),
        "JOIN_ROWS": join_rows,
    }
    return Launch(from_points, programs, values, warps)


def judge_launch(
    result: View, magnitudes: tuple[Magnitudes, Magnitudes], peaks: Pointer, flag: Pointer, least_peak: float
) -> Launch:
    """`least_peak` is relative to the product of the operands' root mean squares."""
    outer, channels = magnitudes
    values = {
        "peaks": peaks,
        "outer_magnitudes": outer.table,
        "channel_magnitudes": channels.table,
        "flag": flag,
        "outers": result.outer,
        "channels": result.channels,
        "least_share": least_peak / (outer.gain * channels.gain),
        "SEPARATELY": not outer.by_channel,
        "BLOCK": 1024,
    }
    return Launch(judge, 1, values)


def _along_rows(part: Pass) -> bool:
    return bool(part.transforms[1].axis.value == len(part.tensor.sizes) - 1)


def _layout(part: Pass, in_order: bool) -> Layout:
    """With channels first, whole runs of pixels need rows, and parts of them, that start and end on one."""
    width = part.first_point.sizes[-1] * (part.transforms[1].step.value if _along_rows(part) else 1)
    in_runs = math.gcd(part.tensor.sizes[-1], part.origins[-1], width) % PIXEL_VECTOR == 0
    return arguments.layout(part.tensor, in_order=in_order and in_runs)


def _blocks(part: Pass, transposing: tuple[Sides, Sides]) -> tuple[int, int, dict[str, Any]]:
    point = part.first_point
    blocks = _CHANNELS_LAST if part.tensor.channels_last else transposing
    channels, elements, warps = blocks[part.transforms[0].rows.value > 1]
    if point.dtype == "fp32":
        elements //= 2
    channels = max(math.gcd(channels, point.channels), _FEWEST_CHANNELS)
    tiles, channel_blocks = 32 * warps * elements // channels, ceil_div(point.channels, channels)
    values = {
        "points": pointer(point),
        "point_layout": arguments.layout(point),
        "point_stride": Integer(part.point_stride, point.full_vector),
        "tiles": Tiles(part.origins[0], part.origins[1:], divisors(*point.sizes), Divisor.of(channel_blocks)),
        "transforms": part.transforms,
        "BLOCK_TILES": tiles,
        "BLOCK_CHANNELS": channels,
    }
    return ceil_div(point.outer * point.plane, tiles) * channel_blocks, warps, values
