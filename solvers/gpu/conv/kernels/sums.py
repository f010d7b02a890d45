"""A norm's two sums over pixels: each tile leaves its part of them, and `merge_parts` adds the parts.

Squares are of distances to a part's own mean, so data far from zero lose nothing.
"""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.boxes import Box, load_box
from solvers.gpu.conv.kernels.indexing import Divisor, divide, unravel
from solvers.gpu.conv.kernels.memory import Layout, await_previous_kernel, load_tile, store_tile


class BoxPixels(NamedTuple):
    """Which of the result's pixels a box's rows are."""

    images: int
    sizes: tuple[int, ...]
    extents: tuple[Divisor, ...]
    steps: tuple[int, ...]


class Norm(NamedTuple):
    """What a tile needs to leave its part. Triton cannot take None, or nested constants, in such a tuple."""

    parts: Any  # (parts, 2, channels), where those of one image follow each other
    counts: Any  # of each part's pixels, for statistics
    channels: Any
    box: BoxPixels | tuple[()]
    # Those of a `NormGradientProblem`:
    images: tuple[Any, ...]  # norm_input, residual and gate, if present, for each of the result's descriptors
    factors: tuple[Any, ...]  # mean, scale and shift
    parts_per_sum: Divisor
    alpha: float
    # Constants:
    is_gradient: Any
    has_residual: Any
    has_gate: Any
    has_activation: Any
    derivative: Any  # one of `DERIVATIVES`


@triton.jit
def relu(dy: tl.tensor, z: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(z <= 0, 0.0, dy)


@triton.jit
def leakyrelu(dy: tl.tensor, z: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(z > 0, dy, dy * alpha)


@triton.jit
def clippedrelu(dy: tl.tensor, z: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where((z <= 0) | (z >= alpha), 0.0, dy)


@triton.jit
def silu(dy: tl.tensor, z: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    logistic = 1 / (1 + tl.exp(-z))
    return dy * logistic * (1 + z * (1 - logistic))


DERIVATIVES = {"relu": relu, "leakyrelu": leakyrelu, "clippedrelu": clippedrelu, "silu": silu}


@triton.jit
def _store_part(
    norm: Norm, part: tl.tensor, channels: tl.tensor, present: tl.tensor, first: tl.tensor, second: tl.tensor
) -> None:
    places = norm.parts + part.to(tl.int64) * 2 * norm.channels + channels
    tl.store(places, first, present)
    tl.store(places + norm.channels, second, present)


@triton.jit
def _leave_statistics(
    stored: tl.tensor, norm: Norm, part: tl.tensor, valid: tl.tensor, channels: tl.tensor, present: tl.tensor
) -> None:
    values = tl.where(valid[:, None], stored.to(tl.float32), 0.0)
    count = tl.sum(valid.to(tl.float32))
    mean = tl.sum(values, 0) * (1 / tl.maximum(count, 1.0))
    distances = tl.where(valid[:, None], values - mean[None, :], 0.0)
    _store_part(norm, part, channels, present, mean, tl.sum(distances * distances, 0))
    tl.store(norm.counts + part, count)


@triton.jit
def _leave_gradient_sums(
    stored: tl.tensor,
    norm_inputs: tl.tensor,
    norm: Norm,
    part: tl.tensor,
    valid: tl.tensor,
    channels: tl.tensor,
    present: tl.tensor,
) -> None:
    places = divide(part, norm.parts_per_sum)[0].to(tl.int64) * norm.channels + channels
    centred = norm_inputs.to(tl.float32) - tl.load(norm.factors[0] + places, present, 0.0)[None, :]
    terms = tl.where(valid[:, None], stored.to(tl.float32), 0.0)
    if norm.has_activation:
        scale, shift = tl.load(norm.factors[1] + places, present), tl.load(norm.factors[2] + places, present)
        terms = norm.derivative(terms, centred * scale[None, :] + shift[None, :], norm.alpha)
    _store_part(norm, part, channels, present, tl.sum(terms, 0), tl.sum(terms * centred, 0))


@triton.jit
def _rows_inside(pixels: BoxPixels, image: tl.tensor, position: tl.tuple, ROWS: tl.constexpr) -> tl.tensor:
    images, within = unravel(tl.arange(0, ROWS), pixels.extents)
    valid = image + images < pixels.images
    for i in tl.static_range(len(position)):
        valid &= position[i] + within[i] * pixels.steps[i] < pixels.sizes[i]
    return valid


@triton.jit
def sum_box(
    values: tl.tensor,
    norm: Norm,
    part: tl.tensor,
    result: tl.tensor,
    box: Box,
    image: tl.tensor,
    position: tl.tuple,
    channel: tl.tensor,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """Leaves the part of a box that is on its way to `result`, and returns what to store there."""
    valid = _rows_inside(norm.box, image, position, values.shape[0])
    channels = channel + tl.arange(0, values.shape[1])
    if not norm.is_gradient:
        stored = values.to(result.dtype)
        _leave_statistics(stored, norm, part, valid, channels, channels < norm.channels)
    else:
        images = norm.images[PIECE]
        if norm.has_residual:
            values += load_box(images[1], box, image, position, channel).to(tl.float32)
        stored = values.to(result.dtype)
        if norm.has_gate:
            gates = load_box(images[len(images) - 1], box, image, position, channel)
            stored = tl.where(gates.to(tl.float32) <= 0, tl.zeros_like(stored), stored)
        norm_inputs = load_box(images[0], box, image, position, channel)
        _leave_gradient_sums(stored, norm_inputs, norm, part, valid, channels, channels < norm.channels)
    return stored


@triton.jit
def sum_tile(
    values: tl.tensor,
    norm: Norm,
    part: tl.tensor,
    result: tl.tensor,
    layout: Layout,
    offsets: tl.tensor,
    valid: tl.tensor,
    group: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    """The same for a tile with an address for each row."""
    channels, present = group * layout.channels + columns, columns < layout.channels
    if not norm.is_gradient:
        stored = values.to(result.dtype.element_ty)
        _leave_statistics(stored, norm, part, valid, channels, present)
    else:
        images = norm.images[0]
        norm_inputs = load_tile(images[0], layout, offsets, valid, group, columns)
        if norm.has_residual:
            values += load_tile(images[1], layout, offsets, valid, group, columns).to(tl.float32)
        stored = values.to(result.dtype.element_ty)
        if norm.has_gate:
            gates = load_tile(images[len(images) - 1], layout, offsets, valid, group, columns)
            stored = tl.where(gates.to(tl.float32) <= 0, tl.zeros_like(stored), stored)
        _leave_gradient_sums(stored, norm_inputs, norm, part, valid, channels, present)
    return stored


@triton.jit
def sum_result(
    result: tl.tensor,
    norm: Norm,
    layout: Layout,
    grid: tl.tuple,
    CHANGES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A pass of its own, over a result of one axis. `grid` counts its tiles, and blocks of channels."""
    # From the end, since the cache holds what the last kernel wrote last.
    part, column_block = divide(tl.num_programs(0) - 1 - tl.program_id(0), grid[1])
    image, row_block = divide(part, grid[0])
    rows, columns = row_block * ROWS + tl.arange(0, ROWS), column_block * COLUMNS + tl.arange(0, COLUMNS)
    offsets, valid = image * layout.outer_stride + rows * layout.strides[0], rows < layout.sizes[0]
    await_previous_kernel(OVERLAP)
    values = load_tile(result, layout, offsets, valid, 0, columns).to(tl.float32)
    stored = sum_tile(values, norm, part, result, layout, offsets, valid, 0, columns)
    if CHANGES:
        store_tile(result, layout, offsets, valid, 0, columns, stored)


@triton.jit
def merge_parts(
    source: tl.tensor,
    source_counts: tl.tensor,
    width: tl.tensor,
    sums: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    grid: tl.tuple,
    row_stride: tl.tensor,
    second_sum: tl.tensor,
    is_last: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Makes one of every ROWS of a sum's `parts`. `grid` counts such runs, and blocks of channels."""
    merged, column_block = divide(tl.program_id(0), grid[1])
    image, run = divide(merged, grid[0])
    rows, channels = run * ROWS + tl.arange(0, ROWS), column_block * COLUMNS + tl.arange(0, COLUMNS)
    part, present = image.to(tl.int64) * parts + rows, channels < width
    places = source + part[:, None] * 2 * width + channels[None, :]
    mask = (rows < parts)[:, None] & present[None, :]
    await_previous_kernel(OVERLAP)
    firsts, seconds = tl.load(places, mask, 0.0), tl.load(places + width, mask, 0.0)
    if source_counts is None:
        first, second = tl.sum(firsts, 0), tl.sum(seconds, 0)
    else:
        weights = tl.load(source_counts + part[:, None], (rows < parts)[:, None], 0.0)
        count = tl.sum(weights)
        share = 1 / tl.maximum(count, 1.0)
        first = tl.sum(firsts * weights, 0) * share
        distances = firsts - first[None, :]
        second = tl.sum(seconds + weights * distances * distances, 0) * tl.where(is_last != 0, share, 1.0)
        tl.store(counts + merged, count)
    results = sums + merged.to(tl.int64) * row_stride + channels
    tl.store(results, first, present)
    tl.store(results + second_sum, second, present)
