"""The launch of a matrix kernel for a staged convolution."""

import math
from typing import Any

import attrs

import miopen_py as mi
from solvers.gpu.conv.kernels.box_gemm import box_gemm
from solvers.gpu.conv.kernels.boxes import Box
from solvers.gpu.conv.kernels.gather_gemm import gather_gemm
from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.kernels.weight_gemm import box_weight_gemm, gather_weight_gemm
from solvers.gpu.conv.planning import arguments
from solvers.gpu.conv.planning.arguments import divisors, layout, pointer
from solvers.gpu.conv.planning.boxes import LEFT_OPERAND_ROWS, box_pixels, is_line
from solvers.gpu.conv.planning.instance import Instance
from solvers.gpu.conv.planning.views import Conv, View, ceil_div, row_major_strides
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.device.launch import Descriptor, Fixed, Launch, Pointer

_REGISTERS = 65536  # of a multiprocessor

# A kernel, its number of tiles, and its arguments.
_Parts = tuple[Any, int, dict[str, Any]]


def gemm_launch(
    conv: Conv, instance: Instance, hardware: Hardware, fusion: mi.Fusion | None, atomic: bool
) -> Launch:
    tile = instance.tile
    if conv.direction == "wrw":
        function, programs, values = _weight_gemm(conv, instance, hardware, atomic)
    elif tile.loads == "box":
        function, programs, values = _box_gemm(conv, instance, fusion)
    else:
        function, programs, values = _gather_gemm(conv, instance, fusion)
    values |= {
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        "PRECISION": instance.precision,
    }
    if tile.persistent:
        programs = min(programs, tile.persistent * hardware.multiprocessors)
    register_limit = _REGISTERS // (2 * 32 * tile.warps) if tile.scheduler == "interwave" else None
    return Launch(function, programs, values, tile.warps, tile.stages, register_limit)


class _Boxes:
    """The shape of an instance's boxes, and descriptors that move them."""

    def __init__(self, conv: Conv, instance: Instance) -> None:
        pixels = box_pixels(conv.direction, instance.tile)
        self.extents = instance.box or (pixels,)
        self.images = pixels // math.prod(self.extents)
        self.is_line = is_line(instance.box, pixels)
        self.channels_first = not conv.x.channels_last
        # Triton reads a left operand in place only if all of the box's leading extents are 1.
        self._images_inner = self.images == pixels

    def argument(self) -> Box:
        extents = tuple(map(Fixed, self.extents))
        return Box(Fixed(self.images), extents, Fixed(self._images_inner), Fixed(self.channels_first))

    def descriptor(self, view: View, block_channels: int, start: Pointer | None = None) -> Descriptor:
        images = (view.outer, view.outer_stride, self.images)
        space = list(zip(view.sizes, view.strides, self.extents, strict=True))
        channels = (view.channels - view.absent, view.channel_stride, block_channels)
        if self.channels_first:
            axes = [images, channels, *space]
        else:
            axes = [*space, images, channels] if self._images_inner else [images, *space, channels]
        return Descriptor(start or pointer(view), *zip(*axes, strict=True))


def _gather_gemm(conv: Conv, instance: Instance, fusion: mi.Fusion | None) -> _Parts:
    source, result, groups, tile = conv.source, conv.result, conv.groups, instance.tile
    tiling = arguments.tiling(conv, (1,) * conv.rank)
    grid = (instance.split, groups, ceil_div(result.channels // groups, tile.block_n))
    row_blocks = ceil_div(result.outer * math.prod(tiling.counts), tile.block_m)
    values = {
        "source": pointer(source),
        "filters": pointer(conv.w),
        "result": pointer(result),
        **arguments.epilogue_arguments(fusion, result),
        "source_layout": layout(source, groups, in_order=conv.is_pointwise),
        "filter_layout": arguments.filter_layout(conv),
        "result_layout": layout(result, groups, in_order=tiling.phases == 1),
        "grid": divisors(*grid),
        "positions": divisors(*tiling.counts),
        "axes": tiling.axes,
        "phasings": tiling.phasings,
        "slice_stride": arguments.slice_stride(result, groups),
        "BACKWARD": conv.direction == "bwd",
    }
    return gather_gemm, row_blocks * tiling.phases * math.prod(grid), values


def _box_gemm(conv: Conv, instance: Instance, fusion: mi.Fusion | None) -> _Parts:
    source, result, w, groups, tile = conv.source, conv.result, conv.w, conv.groups, instance.tile
    backward = conv.direction == "bwd"
    boxes = _Boxes(conv, instance)
    tiling = arguments.tiling(conv, boxes.extents, tile.strip)
    grid = (groups, ceil_div(result.channels // groups, tile.block_n))
    row_blocks = ceil_div(result.outer, boxes.images) * math.prod(tiling.counts)
    tiles = row_blocks * tiling.phases * instance.split * math.prod(grid)
    filter_box = (1, tile.block_k, tile.block_n) if backward else (1, tile.block_n, tile.block_k)
    fused = arguments.epilogue_arguments(fusion, result)
    if fused["residual"]:
        fused["residual"] = boxes.descriptor(result, tile.block_n, fused["residual"])
    values = {
        "source": boxes.descriptor(source, tile.block_k),
        "filters": Descriptor(
            pointer(w), (w.plane, w.outer, w.channels), (w.strides[-1], w.outer_stride, 1), filter_box
        ),
        "result": boxes.descriptor(result._replace(outer=instance.split * result.outer), tile.block_n),
        **fused,
        "tiles": tiles,
        "grid": divisors(*grid),
        "positions": divisors(*tiling.counts),
        "axes": tiling.axes,
        "phasings": tiling.phasings,
        "box": boxes.argument(),
        "strip": tiling.strip,
        "tap_strides": row_major_strides(w.sizes),
        "source_sizes": source.sizes,
        "source_channels": source.channels // groups,
        "result_channels": result.channels // groups,
        "bias_length": result.channels - result.absent,
        "slices": Divisor.of(instance.split) if instance.split > 1 else None,
        "images": result.outer,
        "BACKWARD": backward,
        "PERSISTENT": tile.persistent > 0,
        "TRANSPOSED": (boxes.channels_first or not boxes.is_line) and tile.block_n >= LEFT_OPERAND_ROWS,
    }
    return box_gemm, tiles, values


def _weight_gemm(conv: Conv, instance: Instance, hardware: Hardware, atomic: bool) -> _Parts:
    x, dw, dy, groups, tile = conv.x, conv.w, conv.y, conv.groups, instance.tile
    values: dict[str, Any]
    if tile.loads == "box":
        function, boxes = box_weight_gemm, _Boxes(conv, instance)
        tiling = arguments.tiling(conv, boxes.extents, tile.strip)
        values = {
            "dy": boxes.descriptor(dy, tile.block_m),
            "x": boxes.descriptor(x, tile.block_n),
            "counts": (ceil_div(dy.outer, boxes.images), *tiling.counts),
            "x_sizes": x.sizes,
            "group_channels": (dy.channels // groups, x.channels // groups),
            # Taps that skip different steps drift apart, and then share only what stays in the cache.
            "skip_padding": int(x.nbytes + dy.nbytes < 0.6 * hardware.cache_bytes),
            "box": boxes.argument(),
            "strip": tiling.strip,
        }
    else:
        function, tiling = gather_weight_gemm, arguments.tiling(conv, (1,) * conv.rank)
        values = {
            "dy": pointer(dy),
            "x": pointer(x),
            "dy_layout": layout(dy, groups, in_order=True),
            "x_layout": layout(x, groups, in_order=conv.is_pointwise),
            "positions": divisors(*tiling.counts),
            "steps": ceil_div(dy.outer * dy.plane, tile.block_k),
        }
    grid = (groups, ceil_div(dw.outer // groups, tile.block_m), ceil_div(dw.channels, tile.block_n))
    taps = [axis.taps for axis in tiling.axes]
    slice_stride = arguments.slice_stride(dw)
    values |= {
        "dw": pointer(dw),
        "dw_layout": arguments.filter_layout(conv),
        "grid": divisors(*grid),
        "taps": divisors(*taps),
        "axes": tiling.axes,
        "slices": instance.split,
        "slice_stride": attrs.evolve(slice_stride, value=0) if atomic else slice_stride,
        "ATOMIC": atomic,
    }
    return function, instance.split * math.prod(taps) * math.prod(grid), values
