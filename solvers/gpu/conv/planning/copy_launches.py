"""The launches that carry out staging."""

import math

import miopen_py as mi
from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.kernels.repack import Skew, clear, overlap_add, repack
from solvers.gpu.conv.planning import arguments
from solvers.gpu.conv.planning.staging import Copy
from solvers.gpu.conv.planning.views import PIXEL_VECTOR, Buffer, View, ceil_div
from solvers.gpu.device.launch import Integer, Launch, Pointer

_CLEAR_BLOCK = 2048
_LARGE_COPY = 2**22  # bytes: from here on, a kernel that suits the width repays its compile


def clear_launch(view: View) -> Launch:
    count = Integer(view.span, math.gcd(view.span, 4), wide=True)
    return Launch(
        clear,
        ceil_div(view.span, _CLEAR_BLOCK),
        {"result": arguments.pointer(view), "count": count, "BLOCK": _CLEAR_BLOCK},
    )


def copy_launch(copy: Copy, fusion: mi.Fusion | None, flag: Pointer | None = None) -> Launch:
    source, result, groups = copy.source, copy.result, copy.groups
    large = result.nbytes >= _LARGE_COPY
    slices, rows, channels = _tile(copy, large)
    vector = channels if channels < 8 else 0
    column_blocks = ceil_div(result.channels // groups, channels)
    programs = ceil_div(result.outer * result.plane, rows) * groups * column_blocks
    in_runs = rows >= PIXEL_VECTOR  # a tile cannot claim a run that is longer than itself
    in_order = in_runs and source.sizes == result.sizes and not copy.margin
    shared = {
        "source": arguments.pointer(source),
        "result": arguments.pointer(result),
        **arguments.epilogue_arguments(fusion, result),
        "source_layout": arguments.layout(source, groups, in_order=in_order, vector=vector, pairs=large),
        "result_layout": arguments.layout(result, groups, in_order=in_runs, vector=vector, pairs=large),
        "grid": arguments.divisors(groups, column_blocks),
        "positions": arguments.divisors(*result.sizes),
        "margin": copy.margin,
        "BLOCK_ROWS": rows,
        "BLOCK_CHANNELS": channels,
    }
    if copy.windows:
        overlaps = ceil_div(source.channels // channels, copy.windows.stride)
        return Launch(
            overlap_add, programs, {**shared, "stride": Divisor.of(copy.windows.stride), "OVERLAPS": overlaps}
        )
    own = {"skew": _skew(copy), "slices": copy.slices, "slice_stride": arguments.slice_stride(source, groups)}
    return Launch(repack, programs, {**shared, **own, "flag": flag, "BLOCK_SLICES": slices})


def _tile(copy: Copy, large: bool) -> tuple[int, int, int]:
    """Slices, rows and channels. There are few shapes, since each is a kernel to compile."""
    if copy.windows:
        return 1, 1024 // copy.windows.pixel_channels, copy.windows.pixel_channels
    if copy.slices > 1:
        return (16, 1, 64) if copy.slices > 32 else (2, 8, 64)
    channels = copy.result.channels // copy.groups
    if channels <= 8:
        return 1, 256, 4
    return (
        (1, 256, 16)
        if large and channels <= 48 and copy.source.channels_last and copy.result.channels_last
        else (1, 64, 64)
    )


def _skew(copy: Copy) -> Skew | None:
    if copy.diagonal is None:
        return None
    merged, group_filters, group_channels = copy.diagonal
    sign = 1 if copy.result.buffer is Buffer.OUT else -1
    return Skew(Divisor.of(group_filters), Divisor.of(merged), sign * group_channels)
