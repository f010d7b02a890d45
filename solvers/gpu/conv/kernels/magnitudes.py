"""Winograd's guard: scales from a sample of each operand, and a verdict on the result.

A *magnitude* is a root mean square times a gain. It need not be exact: a bad one fails the verdict.
"""

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.indexing import Divisor, divide
from solvers.gpu.conv.kernels.memory import Layout, await_previous_kernel, load_tile, pixel_offsets

_GOLDEN_RATIO = tl.constexpr(0x9E3779B9)  # its fraction, in 32 bits
_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def powers_of_two(magnitudes: tl.tensor) -> tl.tuple:
    """Those that bring magnitudes to about 1, and those that bring them back."""
    exponents = tl.minimum(tl.maximum(magnitudes.to(tl.int32, bitcast=True) >> 23, 1), 253)
    return ((254 - exponents) << 23).to(tl.float32, bitcast=True), (exponents << 23).to(
        tl.float32, bitcast=True
    )


@triton.jit
def _scattered(count: tl.tensor, SAMPLES: tl.constexpr) -> tl.tensor:
    """Numbers below `count`, spread evenly but with no period. If there are too few, the first SAMPLES."""
    index = tl.arange(0, SAMPLES)
    fractions = (index.to(tl.int64) + 1) * _GOLDEN_RATIO & 0xFFFFFFFF
    return tl.where(count <= SAMPLES, index, ((fractions >> 8) * count >> 24).to(count.dtype))


@triton.jit
def _root_mean_square(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Of each column, with no square out of range."""
    values = values.to(tl.float32)
    down, up = powers_of_two(tl.max(tl.abs(values), 0))
    values *= down[None, :]
    return tl.sqrt(tl.sum(values * values, 0) / count) * up


@triton.jit
def sample_outer(
    tensor: tl.tensor,
    magnitudes: tl.tensor,
    peaks: tl.tensor,
    length: tl.tensor,
    gain: tl.tensor,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A magnitude for each image or filter, whose `length` elements are contiguous. Clears its peak."""
    outer = tl.program_id(0) + tl.arange(0, 1)
    index = _scattered(tl.cdiv(length, RUN), RUNS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    await_previous_kernel(OVERLAP)
    values = tl.load(tensor + tl.program_id(0) * length + index, index < length, 0)
    values = tl.reshape(values, (RUNS * RUN, 1))
    tl.store(magnitudes + outer, _root_mean_square(values, tl.minimum(length, RUNS * RUN)) * gain)
    if peaks is not None:
        tl.store(peaks + outer, 0)


@triton.jit
def sample_channels(
    tensor: tl.tensor,
    magnitudes: tl.tensor,
    peaks: tl.tensor,
    layout: Layout,
    plane: Divisor,
    gain: tl.tensor,
    PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A magnitude for each channel of a tensor with one spatial axis. Clears its peak."""
    pixels = layout.outer * plane.value
    outer, position = divide(_scattered(pixels, PIXELS), plane)
    channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    await_previous_kernel(OVERLAP)
    values = load_tile(
        tensor, layout, pixel_offsets(layout, outer, (position,)), outer < layout.outer, 0, channels
    )
    found = _root_mean_square(values, tl.minimum(pixels, PIXELS)) * gain
    # After a ReLU, a channel's sample may be all zeros. It takes its neighbours' geometric mean.
    seen = tl.sum((found != 0).to(tl.int32))
    usual = tl.exp2(tl.sum(tl.where(found != 0, tl.log2(found), 0)) / tl.maximum(seen, 1))
    tl.store(
        magnitudes + channels, tl.where((found == 0) & (seen > 0), usual, found), channels < layout.channels
    )
    if peaks is not None:
        tl.store(peaks + channels, 0, channels < layout.channels)


@triton.jit
def _largest(table: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The bits of the largest of some fp32 numbers that have no sign. NaN is the largest of all."""
    largest = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.load(table + index, index < count, 0).to(tl.int32, bitcast=True))
    return tl.max(largest)


@triton.jit
def _widened(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True).to(tl.float64)


@triton.jit
def _fails(peaks: tl.tensor, magnitudes: tl.tensor, least_gain: tl.tensor) -> tl.tensor:
    return tl.where((peaks < _INFINITY_BITS) & (_widened(peaks) >= _widened(magnitudes) * least_gain), 0, 1)


@triton.jit
def judge(
    peaks: tl.tensor,
    outer_magnitudes: tl.tensor,
    channel_magnitudes: tl.tensor,
    flag: tl.tensor,
    outers: tl.tensor,
    channels: tl.tensor,
    least_share: tl.tensor,
    SEPARATELY: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Sets the flag if the result is not finite, or so small beside its operands that rounding may show.

    Its peak must reach `least_share` of the product of their magnitudes: each image's own, if SEPARATELY.
    """
    await_previous_kernel(OVERLAP)
    least_gain = _widened(_largest(channel_magnitudes, channels, BLOCK)) * least_share
    if SEPARATELY:
        failures = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, outers, BLOCK):
            index = first + tl.arange(0, BLOCK)
            magnitudes = tl.load(outer_magnitudes + index, index < outers, 0)
            failures |= _fails(tl.load(peaks + index, index < outers, 0), magnitudes, least_gain)
        failed = tl.max(failures)
    else:
        failed = _fails(_largest(peaks, outers, BLOCK), _largest(outer_magnitudes, outers, BLOCK), least_gain)
    tl.store(flag, failed)
