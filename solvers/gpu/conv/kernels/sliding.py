"""Depthwise convolution that slides down the image, with the whole filter in registers.

A thread has a few columns and channels. It reads each row of them once, and adds it to every result that it
reaches. So nearly all of its instructions are products, where a patch spends half on loads and conversions.
"""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.epilogue import Epilogue, finish
from solvers.gpu.conv.kernels.indexing import Divisor, divide
from solvers.gpu.conv.kernels.memory import await_previous_kernel


class Side(NamedTuple):
    """One of the two spatial axes."""

    size: Any
    out_size: Any
    pad: Any
    taps: Any  # a constant
    stride: Any  # a constant


@triton.jit
def _load_rows(
    corner: tl.tensor,
    present: tl.tuple,
    top: tl.tensor,
    end: tl.tensor,
    down: Side,
    pitch: int,
    channels: int,
) -> tl.tuple:
    """The rows of one stride, as they are stored. Those from `end` on count as padding."""
    pixels = ()
    for i in tl.static_range(down.stride):
        row = tl.full((1, 1), top + i, tl.int32)  # the interpreter cannot broadcast a scalar's comparison
        start, within = corner + (top + i) * pitch, (row >= 0) & (row < end)
        for j in tl.static_range(len(present)):
            pixels += (tl.load(start + j * channels, present[j] & within, 0.0),)
    return pixels


@triton.jit
def _accumulate(
    sums: tl.tuple, pixels: tl.tuple, weights: tl.tuple, down: Side, across: Side, COLUMNS: tl.constexpr
) -> tl.tuple:
    """`sums` has the rows of results that are under way, the oldest first."""
    DEPTH: tl.constexpr = len(sums) // COLUMNS
    SPAN: tl.constexpr = len(pixels) // down.stride
    values, updated = (), ()
    for i in tl.static_range(len(pixels)):
        values += (pixels[i].to(tl.float32),)
    for row in tl.static_range(DEPTH):
        for column in tl.static_range(COLUMNS):
            total = sums[row * COLUMNS + column]
            for i in tl.static_range(down.stride):
                if (DEPTH - 1 - row) * down.stride + i < down.taps:
                    for j in tl.static_range(across.taps):
                        weight = weights[((DEPTH - 1 - row) * down.stride + i) * across.taps + j]
                        total = tl.fma(values[i * SPAN + column * across.stride + j], weight, total)
            updated += (total,)
    return updated


@triton.jit
def _store_row(
    sums: tl.tuple,
    places: tl.tensor,
    stored: tl.tuple,
    channels: int,
    result: tl.tensor,
    biases: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    totals: tl.tensor,
    TOTALS: tl.constexpr,
) -> tl.tensor:
    for j in tl.static_range(len(stored)):
        values = sums[j]
        if epilogue is not None:
            residuals = None if residual is None else tl.load(residual + places + j * channels, stored[j])
            values = finish(values, biases, residuals, epilogue)
        tl.store(result + places + j * channels, values.to(result.dtype.element_ty), stored[j])
        if TOTALS:
            totals += tl.where(stored[j], values, 0.0)
    return totals


@triton.jit
def _moved_up(sums: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    moved = ()
    for i in tl.static_range(COLUMNS, len(sums)):
        moved += (sums[i],)
    return moved


@triton.jit
def sliding_depthwise(
    source: tl.tensor,
    filters: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    partial_sums: tl.tensor,
    down: Side,
    across: Side,
    images: int,
    channels: int,
    first_tap: int,
    tap_stride: int,
    vectors: Divisor,
    strips: Divisor,
    bands: Divisor,
    band: int,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program has a `band` of result rows. Its lanes run over images, strips of COLUMNS, and channels.

    The filter has more rows than the stride. `partial_sums` of the results are (images, strips, bands,
    channels). Programs go from the end, which the cache still holds.
    """
    DEPTH: tl.constexpr = (down.taps + down.stride - 1) // down.stride
    block, own_band = divide(tl.num_programs(0) - 1 - tl.program_id(0), bands)
    line, vector = divide(block * LANES + tl.arange(0, LANES)[:, None], vectors)
    image, strip = divide(line, strips)
    channel = vector * VECTOR + tl.arange(0, VECTOR)[None, :]
    left = strip * (COLUMNS * across.stride) - across.pad
    pitch, out_pitch = across.size * channels, across.out_size * channels
    corner = source + image.to(tl.int64) * (down.size * pitch) + (left * channels + channel)
    places = image.to(tl.int64) * (down.out_size * out_pitch) + (strip * COLUMNS * channels + channel)
    present, stored, weights = (), (), ()
    for j in tl.static_range((COLUMNS - 1) * across.stride + across.taps):
        present += ((image < images) & (left + j >= 0) & (left + j < across.size),)
    for j in tl.static_range(COLUMNS):
        stored += ((image < images) & (strip * COLUMNS + j < across.out_size),)

    # Step i reads from row i * stride - pad on, and finishes the result row i - DEPTH + 1.
    first = own_band * band
    last = tl.minimum(first + band, down.out_size) + DEPTH - 1
    start = tl.minimum(tl.maximum(first, down.pad // down.stride), first + DEPTH - 1)
    stop = tl.maximum(tl.minimum(last, tl.cdiv(down.size + down.pad, down.stride)), first + DEPTH - 1)
    end = tl.minimum(down.size, (last - DEPTH) * down.stride + down.taps - down.pad)
    await_previous_kernel(OVERLAP)
    coming = _load_rows(corner, present, start * down.stride - down.pad, end, down, pitch, channels)
    for tap in tl.static_range(down.taps * across.taps):
        weights += (tl.load(filters + (first_tap + tap * tap_stride + channel)).to(tl.float32),)
    biases = None if bias is None else tl.load(bias + channel).to(tl.float32)
    zeros = tl.zeros((LANES, VECTOR), tl.float32)
    pending, totals = (), zeros
    for _ in tl.static_range((DEPTH - 1) * COLUMNS):
        pending += (zeros,)
    for step in range(start, stop):
        top = (step + 1) * down.stride - down.pad
        pixels, coming = coming, _load_rows(corner, present, top, end, down, pitch, channels)
        sums = _accumulate(pending + (zeros,) * COLUMNS, pixels, weights, down, across, COLUMNS)
        if step >= first + DEPTH - 1:
            row = places + (step - DEPTH + 1) * out_pitch
            totals = _store_row(
                sums,
                row,
                stored,
                channels,
                result,
                biases,
                residual,
                epilogue,
                totals,
                partial_sums is not None,
            )
        pending = _moved_up(sums, COLUMNS)
    for step in range(stop, last):  # in the padding
        row = places + (step - DEPTH + 1) * out_pitch
        totals = _store_row(
            pending,
            row,
            stored,
            channels,
            result,
            biases,
            residual,
            epilogue,
            totals,
            partial_sums is not None,
        )
        pending = _moved_up(pending + (zeros,) * COLUMNS, COLUMNS)
    if partial_sums is not None:
        tl.store(
            partial_sums + ((line * bands.value + own_band) * channels + channel), totals, image < images
        )
