"""All packing: two routines that move blocks between the caller's tensors and scratch memory.

A tensor has any type and strides. Scratch holds fp32 or int32, with channels innermost. So the
kernels between a gather and a scatter need not know of layouts, types or fusion.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.jit import program
from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.elements import accumulator_of
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro import ragged
from solvers.cpu.micro.epilogue import Epilogue, as_compiled
from solvers.cpu.micro.transpose import QUAD, load_transposed

_LINE = 16
_SEGMENT = 64
_PREFETCH_ELEMENTS = 512


class Block(NamedTuple):
    """Rows of pixels of channels, and their strides in elements on both sides of a move."""

    rows: Index
    pixels: Index
    channels: Index
    row_stride: Index
    pixel_stride: Index
    channel_stride: Index
    scratch_row_stride: Index
    scratch_pixel_stride: Index


class Gather(NamedTuple):
    """Each pixel's channels are written as whole vectors, filled up with zeros.

    Pixels of less than one vector may still lie densely: they are written in rising order, so
    the zeros fall on later pixels or on up to one vector past the end of each row.
    """

    source: Pointer
    scratch: Pointer
    block: Block
    high_half: Index = 0  # int8 becomes pairs of int16: 0 writes the low halves, then 1 adds the high


class Scatter(NamedTuple):
    """Writes exactly the block, through the epilogue. `scratch` may be the fp32 block itself."""

    buffers: Pointer
    offset: Index  # of the block, in elements of both the result and the residual
    scratch: Pointer
    block: Block
    first_bias: Index = 0
    slot: Index = program.OUT  # of the result


def gather_routine(dtype: str) -> Routine:
    return routine(_gather, dtype)


def scatter_routine(dtype: str, fusion: mi.Fusion | None = None, bias_by_pixel: bool = False) -> Routine:
    """The bias runs along the block's channels, or else along its pixels."""
    return routine(_scatter, dtype, as_compiled(fusion), bias_by_pixel and bool(fusion and fusion.bias))


class _Place(NamedTuple):
    """One vector of a tensor."""

    tensor: Int
    upcoming: Int
    pixel: Int
    channel: Int
    lanes: Int | None  # where the vector is not whole


def _gather(k: Builder, dtype: str) -> None:
    move = k.arguments(Gather)
    source, scratch = move.source.cast(dtype), move.scratch.cast(accumulator_of(dtype))

    def put(offset: Int, value: Vec) -> None:
        if dtype != "int8":
            scratch[offset] = value
            return
        for is_high in k.branch(move.high_half > 0):
            low = scratch[offset] if is_high else value.binary("and", 0xFFFF)
            scratch[offset] = low.binary("or", value.binary("shl", 16)) if is_high else low

    for is_interleaved in k.branch(k.equal(move.block.channel_stride, 1)):
        if not is_interleaved:
            _gather_planar(k, move.block, source, put)
            continue
        block = _joined(k, move.block)
        for at, scratch_offset in _vectors(k, block):
            (source + at.upcoming).prefetch()
            if at.lanes is None or dtype == "fp32":
                put(scratch_offset, ragged.load(source + at.tensor, at.lanes))
                continue
            # Narrow types have no quick masked load, so read on into the row's later pixels.
            for has_room in k.branch((block.pixels - 1 - at.pixel) * block.pixel_stride >= k.lanes):
                value = source[at.tensor] if has_room else ragged.load(source + at.tensor, at.lanes)
                put(scratch_offset, k.select(k.first_lanes(at.lanes), value, value.constant(0)))


def _scatter(k: Builder, dtype: str, fusion: mi.Fusion | None, bias_by_pixel: bool) -> None:
    move = k.arguments(Scatter)
    epilogue = Epilogue(move.buffers, dtype, fusion)
    result = move.buffers.pointer(move.slot, dtype) + move.offset
    scratch = move.scratch.cast(accumulator_of(dtype))

    def write(at: _Place, total: Vec, along_channels: bool) -> None:
        def bias(first: Pointer) -> Vec:
            place = first + (move.first_bias + (at.pixel if bias_by_pixel else at.channel))
            return place.broadcast() if bias_by_pixel == along_channels else ragged.load(place, at.lanes)

        def residual(first: Pointer) -> Vec:
            (first + move.offset + at.upcoming).prefetch()
            return ragged.load(first + move.offset + at.tensor, at.lanes)

        (result + at.upcoming).prefetch()
        ragged.store(result + at.tensor, epilogue(total, bias, residual), at.lanes)

    for is_interleaved in k.branch(k.equal(move.block.channel_stride, 1)):
        if not is_interleaved:
            _scatter_planar(k, move.block, scratch, functools.partial(write, along_channels=False))
            continue
        for at, scratch_offset in _vectors(
            k, move.block if fusion and fusion.bias else _joined(k, move.block)
        ):
            write(at, ragged.load(scratch + scratch_offset, at.lanes), along_channels=True)


# Tensors whose channels are adjacent


def _joined(k: Builder, block: Block) -> Block:
    """Pixels that touch on both sides move as one long pixel."""
    touch = k.equal(block.pixel_stride, block.channels) & k.equal(block.scratch_pixel_stride, block.channels)
    joined = k.select(touch, k.int(block.pixels), 1)
    return block._replace(
        pixels=k.select(touch, k.int(1), k.int(block.pixels)), channels=block.channels * joined
    )


def _distance_ahead(k: Builder, block: Block) -> Int:
    """From an element to the one that is moved about `_PREFETCH_ELEMENTS` later."""
    pixels = k.ceil_div(_PREFETCH_ELEMENTS, k.max(block.channels, 2 * k.lanes))
    rows = k.ceil_div(pixels, k.max(block.pixels, 1))
    within_row = k.select(block.pixels > 1, pixels * block.pixel_stride, _PREFETCH_ELEMENTS)
    return k.select((pixels >= block.pixels) & (block.rows > 1), rows * block.row_stride, within_row)


def _vectors(k: Builder, block: Block) -> Iterator[tuple[_Place, Int]]:
    """Emit the body of a `for` once for whole vectors, and once for a pixel's remainder.

    Each comes with its offset in scratch.
    """
    left = k.int(block.channels) % k.lanes
    whole = block.channels - left
    ahead = _distance_ahead(k, block)
    with k.loop(block.rows) as row, k.loop(block.pixels) as pixel:
        tensor = row * block.row_stride + pixel * block.pixel_stride
        scratch = row * block.scratch_row_stride + pixel * block.scratch_pixel_stride
        with k.loop(whole, step=k.lanes) as channel:
            yield _Place(tensor + channel, tensor + channel + ahead, pixel, channel, None), scratch + channel
        with k.when(left > 0):
            yield _Place(tensor + whole, tensor + whole + ahead, pixel, whole, left), scratch + whole


# Tensors whose channels are apart


def _gather_planar(k: Builder, block: Block, source: Pointer, put: Callable[[Int, Vec], None]) -> None:
    """An image's three or four planes would fill a wide vector mostly with repeated loads."""
    for is_narrow in k.branch(block.channels <= QUAD) if k.lanes > QUAD else [True]:
        _gather_planes(k, block, source, put, QUAD if is_narrow else k.lanes)


def _gather_planes(
    k: Builder, block: Block, source: Pointer, put: Callable[[Int, Vec], None], planes: int
) -> None:
    """That many channels at a time, by four adjacent pixels where there are four."""
    turn, per_step = Variable(k.int(0)), planes // QUAD
    # So few channels are usually all that there are, so their own later rows come next.
    turns = k.min(block.channels, k.lanes)
    ahead = k.select(turns < k.lanes, k.int(2 * block.row_stride), k.lanes * block.channel_stride)
    with k.loop(block.channels, step=k.lanes) as channel:
        count = k.min(block.channels - channel, k.lanes)
        offsets = [k.min(lane, count - 1) * block.channel_stride for lane in range(planes)]
        for by_quads in k.branch(k.equal(block.pixel_stride, 1) & (block.pixels >= QUAD)):
            width = QUAD if by_quads else 1
            with k.loop(block.rows) as row, k.loop(block.pixels, step=width) as pixel:
                pixel = k.min(pixel, block.pixels - width)  # the last quad overlaps the one before
                along_row = pixel if by_quads else pixel * block.pixel_stride
                first = source + (channel * block.channel_stride + row * block.row_stride + along_row)
                # The next channels take turns at being prefetched, since a line lasts several steps.
                turn.value = k.select(turn.value + per_step < turns, turn.value + per_step, 0)
                for i in range(per_step):
                    (first + (ahead + (turn.value + i) * block.channel_stride)).prefetch()
                for i, vector in enumerate(load_transposed([first + offset for offset in offsets], width)):
                    place = (
                        channel + row * block.scratch_row_stride + (pixel + i) * block.scratch_pixel_stride
                    )
                    wide = vector.shuffle([lane % planes for lane in range(k.lanes)])
                    put(place, k.select(k.first_lanes(count), wide, wide.constant(0)))


def _scatter_planar(k: Builder, block: Block, scratch: Pointer, write: Callable[[_Place, Vec], None]) -> None:
    """A vector of pixels at a time, by four channels.

    Planes that are a power of two apart share a cache set, so few are written at once. A line of
    channels by a segment of pixels is finished while its scratch is still in the L1 cache.
    """
    touch = k.equal(block.row_stride, block.pixels * block.pixel_stride)
    touch &= k.equal(block.scratch_row_stride, block.pixels * block.scratch_pixel_stride)
    joined = k.select(touch, k.max(block.rows, 1), 1)
    rows, pixels = block.rows // joined, block.pixels * joined
    run = k.select(k.equal(block.pixel_stride, 1), k.min(pixels, k.lanes), 1)
    offsets = [k.min(lane, run - 1) * block.scratch_pixel_stride for lane in range(k.lanes)]
    ahead = k.select((pixels > _SEGMENT) | (rows < 2), k.int(_SEGMENT), block.row_stride)
    for is_whole in k.branch(run >= k.lanes):
        with (
            k.loop(block.channels, step=_LINE) as line,
            k.loop(rows) as row,
            k.loop(pixels, step=_SEGMENT) as segment,
            k.loop(k.min(line + _LINE, block.channels), start=line, step=QUAD) as quad,
            k.loop(k.min(segment + _SEGMENT, pixels), start=segment, step=run) as pixel,
        ):
            pixel = k.min(pixel, pixels - run)  # the last vector overlaps the one before
            first = scratch + (quad + row * block.scratch_row_stride + pixel * block.scratch_pixel_stride)
            totals = load_transposed([first + offset for offset in offsets], QUAD)
            # In falling order, so that the last channel overwrites what stands in for later ones.
            for i in reversed(range(QUAD)):
                channel = k.min(quad + i, block.channels - 1)
                at = channel * block.channel_stride + row * block.row_stride + pixel * block.pixel_stride
                write(_Place(at, at + ahead, pixel, channel, None if is_whole else run), totals[i])
