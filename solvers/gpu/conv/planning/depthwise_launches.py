"""Staging and launches of the depthwise kernels."""

import math
from typing import Any, NamedTuple

import miopen_py as mi
from solvers.gpu.conv.kernels.depthwise import Reach, depthwise, depthwise_weights
from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.planning import arguments
from solvers.gpu.conv.planning.arguments import divisors, layout, pointer
from solvers.gpu.conv.planning.staging import Staging
from solvers.gpu.conv.planning.views import Conv, Sides, View, ceil_div
from solvers.gpu.device.launch import Fixed, Launch

THREADS = 128


class Patch(NamedTuple):
    """A depthwise config: what one thread computes."""

    rows: int
    columns: int
    filter_columns: int  # unrolled with the patch; the filter's rows always are
    vector: int  # channels
    block_channels: int = 1  # backward weights: of a program
    split: int = 1  # backward weights


def stage_depthwise(conv: Conv, split: int, by_taps: bool) -> Staging:
    """Sees the filters as one, whose channels are the groups, so that vectors can run along them."""
    w = conv.w
    one_filter = View.dense(w.buffer, w.dtype, 1, w.sizes, w.outer, channels_last=False)
    staging = Staging(conv._replace(w=one_filter), split if split > 1 else 0)
    if conv.direction != "wrw" and by_taps and not one_filter.channels_last:
        staging.make_channels_last("w")
    staging.finish()
    return staging


def patch_counts(sizes: Sides, patch: Patch) -> Sides:
    return (*sizes[:-2], ceil_div(sizes[-2], patch.rows), ceil_div(sizes[-1], patch.columns))


def filter_pieces(sizes: Sides, patch: Patch) -> Sides:
    """Counts, along each axis, the parts of the filter that are unrolled."""
    return (*sizes[:-2], 1, ceil_div(sizes[-1], patch.filter_columns))


def depthwise_launch(conv: Conv, patch: Patch, fusion: mi.Fusion | None) -> Launch:
    counts = patch_counts((conv.x if conv.direction == "bwd" else conv.y).sizes, patch)
    pieces = filter_pieces(conv.w.sizes, patch)
    patches = conv.y.outer * math.prod(counts)
    values = {"positions": divisors(*counts), "taps": divisors(*pieces), **_unrolling(conv, patch)}
    if conv.direction == "wrw":
        lanes = THREADS * patch.vector // patch.block_channels
        channel_blocks = ceil_div(conv.groups, patch.block_channels)
        values |= {
            "dy": pointer(conv.y),
            "x": pointer(conv.x),
            "dw": pointer(conv.w),
            "dy_layout": layout(conv.y, vector=patch.vector),
            "x_layout": layout(conv.x, vector=patch.vector),
            "dw_layout": layout(conv.w, vector=patch.vector),
            "channel_blocks": Divisor.of(channel_blocks),
            "steps": ceil_div(patches, lanes),
            "slices": patch.split,
            "slice_stride": arguments.slice_stride(conv.w),
            "LANES": lanes,
            "BLOCK_CHANNELS": patch.block_channels,
        }
        return Launch(depthwise_weights, patch.split * math.prod(pieces) * channel_blocks, values)
    vectors = conv.groups // patch.vector
    values |= {
        "source": pointer(conv.source),
        "filters": pointer(conv.w),
        "result": pointer(conv.result),
        **arguments.epilogue_arguments(fusion, conv.result),
        "source_layout": layout(conv.source, vector=patch.vector),
        "filter_layout": layout(conv.w, vector=patch.vector),
        "result_layout": layout(conv.result, vector=patch.vector),
        "vectors": Divisor.of(vectors),
        "steps": Fixed(1) if max(pieces) == 1 else math.prod(pieces),
        "LANES": THREADS,
        "VECTOR": patch.vector,
    }
    return Launch(depthwise, ceil_div(patches * vectors, THREADS), values)


def _unrolling(conv: Conv, patch: Patch) -> dict[str, Any]:
    reaches = [
        Reach(1, pad, -dilation, Fixed(stride))
        if conv.direction == "bwd"
        else Reach(stride, -pad, dilation, Fixed(1))
        for stride, pad, dilation in zip(conv.stride, conv.pad, conv.dilation, strict=True)
    ]
    rows, step, origin = arguments.unrolled_strip(conv, conv.rank - 2, patch.rows, conv.w.sizes[-2])
    reaches[-2] = Reach(step, origin, 0, Fixed(1))
    columns = arguments.no_strip(conv.rank - 1)
    if max(patch.columns, patch.filter_columns) > 1:
        columns, step, origin = arguments.unrolled_strip(
            conv, conv.rank - 1, patch.columns, patch.filter_columns
        )
        reaches[-1] = Reach(step, origin, reaches[-1].spacing, Fixed(1))
    return {"reaches": tuple(reaches), "rows": rows, "columns": columns}
