"""All packing: two routines that move blocks between the caller's tensors and scratch memory.

A tensor has any type and strides. Scratch holds fp32 or int32, with channels innermost. So the
kernels between a gather and a scatter need not know of layouts, types or fusion.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.jit import program
from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.elements import accumulator_of
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.kernels.epilogue import Epilogue

_QUAD = 4  # pixels transposed at a time: shuffles within 128 bits are the cheap ones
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
    return routine(_scatter, dtype, fusion, bias_by_pixel and bool(fusion and fusion.bias))


def _gather(k: Builder, dtype: str) -> None:
    move = k.arguments(Gather)
    source, scratch = move.source.cast(dtype), move.scratch.cast(accumulator_of(dtype))

    def put(place: Pointer, value: Vec) -> None:
        if dtype != "int8":
            place.store(value)
            return
        for is_high in k.branch(move.high_half > 0):
            place.store(
                place.load().binary("or", value.binary("shl", 16)) if is_high else value.binary("and", 0xFFFF)
            )

    for is_interleaved in k.branch(k.equal(move.block.channel_stride, 1)):
        if is_interleaved:
            for at in _vectors(k, _joined(k, move.block)):
                (source + at.upcoming).prefetch()
                put(scratch + at.scratch, _load(source + at.tensor, at.lanes))
            continue
        for columns in _columns(k, move.block):
            columns.prefetch(source)
            vectors = _transposed(columns.load(source))
            for i, vector in enumerate(vectors):
                padded = k.select(k.first_lanes(columns.channels), vector, vector.constant(0))
                put(scratch + (columns.scratch + i * move.block.scratch_pixel_stride), padded)


def _scatter(k: Builder, dtype: str, fusion: mi.Fusion | None, bias_by_pixel: bool) -> None:
    move = k.arguments(Scatter)
    epilogue = Epilogue(move.buffers, dtype, fusion)
    result = move.buffers.pointer(move.slot, dtype) + move.offset
    scratch = move.scratch.cast(accumulator_of(dtype))

    def write_vector(at: _VectorPlace) -> None:
        def bias(first: Pointer) -> list[Vec]:
            first += move.first_bias
            return [first.broadcast(at.pixel) if bias_by_pixel else _load(first + at.channel, at.lanes)]

        def residual(first: Pointer) -> list[Vec]:
            (first + move.offset + at.upcoming).prefetch()
            return [_load(first + move.offset + at.tensor, at.lanes)]

        (result + at.upcoming).prefetch()
        total = _load(scratch + at.scratch, at.lanes)
        (value,) = epilogue([total], bias, residual)
        if at.lanes is None:
            result[at.tensor] = value
        else:
            (result + at.tensor).store_first(value, at.lanes)

    def write_columns(columns: _Columns) -> None:
        pixels = range(columns.pixels)

        def biases(first: Pointer) -> list[Vec]:
            first += move.first_bias
            if bias_by_pixel:
                return _transposed([first.broadcast(columns.pixel + i) for i in pixels])
            return _transposed([(first + columns.channel).load_first(columns.channels)] * len(pixels))

        def residuals(first: Pointer) -> list[Vec]:
            columns.prefetch(first + move.offset)
            return columns.load(first + move.offset)

        columns.prefetch(result)
        totals = _transposed([scratch[columns.scratch + i * move.block.scratch_pixel_stride] for i in pixels])
        columns.store(result, epilogue(totals, biases, residuals))

    for is_interleaved in k.branch(k.equal(move.block.channel_stride, 1)):
        if is_interleaved:
            for at in _vectors(k, move.block if fusion and fusion.bias else _joined(k, move.block)):
                write_vector(at)
        else:
            for columns in _columns(k, move.block):
                write_columns(columns)


# Tensors whose channels are adjacent


class _VectorPlace(NamedTuple):
    tensor: Int
    upcoming: Int
    scratch: Int
    pixel: Int
    channel: Int
    lanes: Int | None  # where the vector is not whole


def _load(place: Pointer, count: Int | None) -> Vec:
    return place.load() if count is None else place.load_first(count)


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


def _vectors(k: Builder, block: Block) -> Iterator[_VectorPlace]:
    """Emit the body of a `for` once for whole vectors, and once for a pixel's remainder."""
    left = k.int(block.channels) % k.lanes
    whole = block.channels - left
    ahead = _distance_ahead(k, block)
    with k.loop(block.rows) as row, k.loop(block.pixels) as pixel:
        tensor = row * block.row_stride + pixel * block.pixel_stride
        scratch = row * block.scratch_row_stride + pixel * block.scratch_pixel_stride
        with k.loop(whole, step=k.lanes) as channel:
            yield _VectorPlace(
                tensor + channel, tensor + channel + ahead, scratch + channel, pixel, channel, None
            )
        with k.when(left > 0):
            yield _VectorPlace(tensor + whole, tensor + whole + ahead, scratch + whole, pixel, whole, left)


# Tensors whose channels are apart


class _Columns(NamedTuple):
    """One vector's worth of channels, by one pixel or four adjacent ones.

    Four pixels are held as four vectors: vector i has channels i, i + 4, ... side by side.
    """

    tensor: Int
    channel_offsets: list[Int]  # lanes past the last channel repeat it
    upcoming: list[Int]
    scratch: Int
    pixel: Int
    pixels: int
    channel: Int
    channels: Int

    def prefetch(self, tensor: Pointer) -> None:
        for offset in self.upcoming:
            (tensor + self.tensor + offset).prefetch()

    def load(self, tensor: Pointer) -> list[Vec]:
        pieces = [(tensor + self.tensor + offset).load(self.pixels) for offset in self.channel_offsets]
        return [_concatenated(pieces[i :: self.pixels]) for i in range(self.pixels)]

    def store(self, tensor: Pointer, vectors: Sequence[Vec]) -> None:
        # In falling order, so that the last channel overwrites the lanes that repeat it.
        for lane, offset in reversed(list(enumerate(self.channel_offsets))):
            start = lane - lane % self.pixels
            piece = vectors[lane % self.pixels].shuffle(range(start, start + self.pixels))
            (tensor + self.tensor + offset).store(piece)


def _columns(k: Builder, block: Block) -> Iterator[_Columns]:
    """Emit the body of a `for` once for four pixels at a time, and once for single pixels."""
    turn, per_step = Variable(k.int(0)), k.lanes // _QUAD
    with k.loop(block.channels, step=k.lanes) as channel:
        count = k.min(block.channels - channel, k.lanes)
        offsets = [k.min(lane, count - 1) * block.channel_stride for lane in range(k.lanes)]
        for by_quads in k.branch(k.equal(block.pixel_stride, 1) & (block.pixels >= _QUAD)):
            width = _QUAD if by_quads else 1
            with k.loop(block.rows) as row, _overlapping_steps(k, block.pixels, width) as pixel:
                along_row = pixel if by_quads else pixel * block.pixel_stride
                tensor = channel * block.channel_stride + row * block.row_stride + along_row
                scratch = channel + row * block.scratch_row_stride + pixel * block.scratch_pixel_stride
                # The next channels' lines take turns, since a line lasts for several steps.
                turn.value = (turn.value + per_step) % k.lanes
                upcoming = [(k.lanes + turn.value + i) * block.channel_stride for i in range(per_step)]
                yield _Columns(tensor, offsets, upcoming, scratch, pixel, width, channel, count)


@contextmanager
def _overlapping_steps(k: Builder, stop: Index, step: int) -> Iterator[Int]:
    """A loop whose last step moves back so as to end at `stop`."""
    with k.loop(stop, step=step) as index:
        yield k.min(index, stop - step)


def _concatenated(pieces: Sequence[Vec]) -> Vec:
    if len(pieces) == 1:
        return pieces[0]
    half = len(pieces) // 2
    low, high = _concatenated(pieces[:half]), _concatenated(pieces[half:])
    return low.shuffle(range(2 * low.lanes), high)


def _transposed(vectors: list[Vec]) -> list[Vec]:
    """Transpose each 4 x 4 block of four vectors. A single vector stays as it is."""
    if len(vectors) == 1:
        return vectors
    lanes = vectors[0].lanes

    def pick(first: Vec, second: Vec, from_first: tuple[int, ...], order: tuple[int, ...]) -> Vec:
        pattern = [*from_first, *(lanes + lane for lane in from_first)]
        return first.shuffle([quad + pattern[i] for quad in range(0, lanes, _QUAD) for i in order], second)

    halves = ((0, 1), (2, 3))
    upper, lower = (
        [pick(a, b, half, (0, 2, 1, 3)) for half in halves] for a, b in (vectors[:2], vectors[2:])
    )
    return [
        pick(up, low, half, (0, 1, 2, 3)) for up, low in zip(upper, lower, strict=True) for half in halves
    ]
