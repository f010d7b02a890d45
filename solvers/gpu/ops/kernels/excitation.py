"""The two small layers that make a gate from the means of an image's channels.

A program has one image and a block of its channels. Rows of weights are padded to whole vectors.
"""

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.indexing import Divisor, divide
from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.ops.kernels.terms import evaluate


@triton.jit
def squeeze(
    partial_sums: tl.tensor,
    weights: tl.tensor,
    shares: tl.tensor,
    blocks: Divisor,
    partials: int,
    channels: int,
    squeezed: int,
    scale: float,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """From (images, partials, channels) to the blocks' shares of a layer: (images, blocks, squeezed)."""
    image, block = divide(tl.program_id(0), blocks)
    channel, within = block * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, DEPTH)
    sums = tl.zeros((DEPTH, CHANNELS), tl.float32)
    await_previous_kernel(OVERLAP)
    for first in range(0, partials, DEPTH):
        partial = first + within[:, None]
        places = (image * partials + partial) * channels + channel[None, :]
        sums += tl.load(partial_sums + places, (partial < partials) & (channel < channels)[None, :], 0.0)
    means = tl.sum(sums, 0) * scale
    for first in range(0, squeezed, DEPTH):
        output = first + within
        mask = (channel < channels)[:, None] & (output < squeezed)[None, :]
        tile = tl.load(weights + channel[:, None] * squeezed + output[None, :], mask, 0.0)
        tl.store(
            shares + tl.program_id(0) * squeezed + output, tl.sum(tile * means[:, None], 0), output < squeezed
        )


@triton.jit
def excite(
    shares: tl.tensor,
    first_bias: tl.tensor,
    first_activation: tl.tuple,
    weights: tl.tensor,
    bias: tl.tensor,
    activation: tl.tuple,
    gate: tl.tensor,
    blocks: Divisor,
    channels: int,
    squeezed: int,
    pitch: int,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`pitch` is that of `shares`, and BLOCKS at least their number for one image."""
    image, block = divide(tl.program_id(0), blocks)
    channel, other = block * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, BLOCKS)[:, None]
    sums = tl.zeros((DEPTH, CHANNELS), tl.float32)
    await_previous_kernel(OVERLAP)
    biases = tl.load(bias + channel, channel < channels)
    for first in range(0, squeezed, DEPTH):
        row = first + tl.arange(0, DEPTH)
        present = row < squeezed
        tile = tl.load(
            weights + row[:, None] * channels + channel[None, :],
            present[:, None] & (channel < channels)[None, :],
            0.0,
        )
        own = tl.load(
            shares + (image * blocks.value + other) * pitch + row[None, :],
            (other < blocks.value) & present[None, :],
            0.0,
        )
        hidden = evaluate((tl.load(first_bias + row, present, 0.0) + tl.sum(own, 0),), first_activation)
        sums += tile * tl.where(present, hidden, 0.0)[:, None]
    values = evaluate((tl.sum(sums, 0) + biases,), activation)
    tl.store(gate + image * channels + channel, values.to(gate.dtype.element_ty), channel < channels)
