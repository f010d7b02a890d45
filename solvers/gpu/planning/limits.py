"""Why an instance cannot run a staged convolution on a card."""

import math

import miopen_py as mi
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.planning.instance import Instance, Tile
from solvers.gpu.planning.staging import Staging
from solvers.gpu.planning.views import Conv, View

# Kernels count pixels and programs in 32 bits, and tiles overhang. Offsets widen to 64 bits as needed.
INDEX_LIMIT = 2**31 - 2**24
_COORDINATE_LIMIT = 2**28
_STRIDE_LIMIT = 2**16
_BOX_STRIDE_LIMIT = 2**40  # bytes
_LONGEST_STRIP_FILTER = 7
_SUMS_PER_THREAD = 192  # registers
_BARRIER_BYTES = 1024


def index_refusal(problem: mi.ConvProblem) -> mi.Refusal | None:
    """For every kernel but the naive one."""
    if (
        max(*problem.size, *problem.pad) >= _COORDINATE_LIMIT
        or max(problem.stride) >= _STRIDE_LIMIT
        or max(problem.dilation) * max(problem.filter) >= _COORDINATE_LIMIT
        or problem.n * max(math.prod(problem.size), math.prod(problem.out_size)) >= INDEX_LIMIT
        or math.prod(problem.w_shape) >= INDEX_LIMIT
    ):
        return mi.Refusal("its pixel and filter indices are 32 bits wide")
    return None


def strip_loads(conv: Conv, tile: Tile) -> tuple[int, int, int]:
    """Per step of the main loop: tiles of the images, tiles of the other operand, and products."""
    if not tile.strip:
        return 1, 1, 1
    taps, stride, dilation = conv.w.sizes[-2], conv.stride[-2], conv.dilation[-2]
    pairs = [(row, tap) for row in range(tile.strip) for tap in range(taps)]
    if conv.direction == "bwd":
        reaches = [row - tap * dilation + conv.pad[-2] for row, tap in pairs]
        reaches = [reach for reach in reaches if reach % stride == 0]
    else:
        reaches = [row * stride + tap * dilation for row, tap in pairs]
    return len(set(reaches)), tile.strip if conv.direction == "wrw" else taps, len(reaches)


def step_elements(conv: Conv, tile: Tile) -> int:
    """Loaded in one step of the main loop."""
    images, others, _ = strip_loads(conv, tile)
    if conv.direction == "wrw":
        images, others = others, images
    return (images * tile.block_m + others * tile.block_n) * tile.block_k


def shared_bytes(conv: Conv, instance: Instance) -> int:
    """An upper bound."""
    tile = instance.tile
    step = step_elements(conv, tile) * mi.ITEM_SIZES[conv.x.dtype]
    # Wider types are rearranged, and for tf32x3 split in two, through further buffers.
    pipeline = step * (tile.stages + (2 if conv.x.dtype == "fp32" else 0))
    if tile.loads == "gather" or conv.direction == "wrw":
        return pipeline + _BARRIER_BYTES
    result = tile.block_m * tile.block_n * (4 if instance.split > 1 else mi.ITEM_SIZES[conv.result.dtype])
    return (pipeline + result if tile.persistent else max(pipeline, result)) + _BARRIER_BYTES


def instance_refusal(staging: Staging, instance: Instance, hardware: Hardware) -> mi.Refusal | None:
    conv, tile = staging.conv, instance.tile
    reason = strip_fault(conv, tile) if tile.strip else None
    if reason is None and (needed := shared_bytes(conv, instance)) > hardware.shared_memory:
        reason = f"needs {needed} bytes of shared memory, and the card has {hardware.shared_memory}"
    if reason is None and tile.loads == "box":
        reason = _box_fault(conv, instance) if hardware.has_copy_engine else "the card has no copy engine"
    if reason is None and any(
        copy.result.outer * copy.result.plane >= INDEX_LIMIT for copy in staging.copies
    ):
        reason = "a padded copy has more pixels than 32-bit indices can count"
    return None if reason is None else mi.Refusal(reason)


def strip_fault(conv: Conv, tile: Tile) -> str | None:
    if conv.rank < 2 or not 1 < conv.w.sizes[-2] <= _LONGEST_STRIP_FILTER:
        return f"strips need a filter of 2 to {_LONGEST_STRIP_FILTER} rows"
    if conv.direction == "bwd" and tile.strip % conv.stride[-2]:
        return "a strip must be a multiple of the stride"
    sums = (conv.w.sizes[-2] if conv.direction == "wrw" else tile.strip) * tile.block_m * tile.block_n
    if sums > _SUMS_PER_THREAD * 32 * tile.warps:
        return "the strip's sums do not fit in registers"
    return None


def _box_fault(conv: Conv, instance: Instance) -> str | None:
    tile, x, y = instance.tile, conv.x, conv.y
    weights = conv.direction == "wrw"
    if x.channels_last != y.channels_last or not (x.channels_last or conv.rank == 1):
        return "boxes need channels last, or a pointwise convolution"
    if not (
        _is_aligned(x, conv.groups) and _is_aligned(y, conv.groups) and (weights or _has_whole_rows(conv.w))
    ):
        return "boxes need rows that are multiples of 16 bytes"
    if conv.rank == 1 and instance.box:
        return "a pointwise convolution takes no box"
    if conv.rank > 1 and (fault := _extent_fault(conv, instance)):
        return fault
    if weights:
        return None
    source_channels, result_channels = (
        conv.source.channels // conv.groups,
        conv.result.channels // conv.groups,
    )
    if conv.groups > 1 and (source_channels % tile.block_k or result_channels % tile.block_n):
        return "a box would reach into the next group"
    if tile.persistent and (instance.split > 1 or (conv.direction == "bwd" and max(conv.stride) > 1)):
        return "persistent programs need tiles of equal length"
    if instance.split > 1 and conv.rank > 1 and x.outer % (tile.block_m // math.prod(instance.box)):
        return "a box would reach into the next slice"
    return None


def _extent_fault(conv: Conv, instance: Instance) -> str | None:
    tile, box = instance.tile, instance.box
    pixels = tile.block_k if conv.direction == "wrw" else tile.block_m
    if len(box) != conv.rank or min(box) < 1 or pixels % math.prod(box):
        return f"the box must have {conv.rank} sides, whose product divides {pixels}"
    if any(extent > 1 < stride for extent, stride in zip(box, conv.stride, strict=True)):
        return "a box cannot span a strided axis"
    if tile.strip and box[-2] > 1:
        return "a box cannot span the rows of a strip"
    return None


def _has_whole_rows(view: View, groups: int = 1) -> bool:
    return view.channel_vector(groups) == view.full_vector and view.outer_stride * 4 < _BOX_STRIDE_LIMIT


def _is_aligned(view: View, groups: int) -> bool:
    if view.channels_last:
        return _has_whole_rows(view, groups)
    return view.pixel_vector() == 8 and view.outer_stride * 4 < _BOX_STRIDE_LIMIT
