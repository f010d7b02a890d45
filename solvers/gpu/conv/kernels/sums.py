"""A norm's two sums over pixels: each tile leaves its part of them, and `merge_parts` adds the parts.

Squares are of distances to a part's own mean, so data far from zero lose nothing.
"""

# mypy: disable-error-code="assignment, attr-defined, var-annotated"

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
    overhangs: Any  # whether rows of a tile may lie outside the result, and yet not be zero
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
def silu(dy: tl.tensor, z: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    logistic = 1 / (1 + tl.exp(-z))
    return dy * logistic * (1 + z * (1 - logistic))


DERIVATIVES = {"relu": relu, "leakyrelu": leakyrelu, "silu": silu}


@triton.jit
def _store_part(
    norm: Norm, part: tl.tensor, channels: tl.tensor, present: tl.tensor, first: tl.tensor, second: tl.tensor
) -> None:
    places = norm.parts + part.to(tl.int64) * 2 * norm.channels + channels
    tl.store(places, first, present)
    tl.store(places + norm.channels, second, present)


@triton.jit
def _where_valid(values: tl.tensor, valid: tl.tensor, norm: Norm) -> tl.tensor:
    return tl.where(valid[:, None], values, 0.0) if norm.overhangs else values


@triton.jit
def _leave_statistics(
    stored: tl.tensor, norm: Norm, part: tl.tensor, valid: tl.tensor, channels: tl.tensor, present: tl.tensor
) -> None:
    values = stored.to(tl.float32)
    count = tl.sum(valid.to(tl.float32)) if norm.overhangs else tl.full((), values.shape[0], tl.float32)
    mean = tl.sum(_where_valid(values, valid, norm), 0) * (1 / tl.maximum(count, 1.0))
    distances = _where_valid(values - mean[None, :], valid, norm)
    _store_part(norm, part, channels, present, mean, tl.sum(distances * distances, 0))
    tl.store(norm.counts + part, count)


@triton.jit
def _load_factors(norm: Norm, image: tl.tensor, channels: tl.tensor, present: tl.tensor) -> tl.tuple:
    places = image.to(tl.int64) * norm.channels + channels
    factors = ()
    for i in tl.static_range(3 if norm.has_activation else 1):
        factors += (tl.load(norm.factors[i] + places, present, 0.0),)
    return factors


@triton.jit
def _gated(stored: tl.tensor, gates: tl.tensor) -> tl.tensor:
    return tl.where(gates.to(tl.float32) <= 0, tl.zeros_like(stored), stored)


@triton.jit
def _gradient_terms(
    stored: tl.tensor, norm_inputs: tl.tensor, factors: tl.tuple, valid: tl.tensor, norm: Norm
) -> tl.tuple:
    centred = norm_inputs.to(tl.float32) - factors[0]
    terms = _where_valid(stored.to(tl.float32), valid, norm)
    if norm.has_activation:
        terms = norm.derivative(terms, centred * factors[1] + factors[2], norm.alpha)
    return terms, terms * centred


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
    factors = _load_factors(norm, divide(part, norm.parts_per_sum)[0], channels[None, :], present[None, :])
    terms, products = _gradient_terms(stored, norm_inputs, factors, valid, norm)
    _store_part(norm, part, channels, present, tl.sum(terms, 0), tl.sum(products, 0))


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
            stored = _gated(stored, gates)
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
            stored = _gated(stored, gates)
        _leave_gradient_sums(stored, norm_inputs, norm, part, valid, channels, present)
    return stored


@triton.jit
def sum_result(
    result: tl.tensor,
    norm: Norm,
    layout: Layout,
    column_blocks: Divisor,
    chunks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A pass of its own, over a result of one axis. A part takes every so many `chunks` of UNROLL tiles.

    Each element of a tile keeps its own two sums, so that threads exchange nothing until the end.
    """
    part, column_block = divide(tl.program_id(0), column_blocks)
    image, first_turn = divide(part, norm.parts_per_sum)
    columns = column_block * COLUMNS + tl.arange(0, COLUMNS)
    start, present = image * layout.outer_stride, columns < layout.channels
    firsts = tl.zeros((ROWS, COLUMNS), tl.float32)
    seconds, count = tl.zeros_like(firsts), 0
    await_previous_kernel(OVERLAP)
    if norm.is_gradient:
        # At the tile's shape, so that each thread loads its own.
        everywhere = tl.broadcast_to(columns[None, :], (ROWS, COLUMNS))
        factors = _load_factors(norm, image, everywhere, everywhere < layout.channels)
    else:
        # Distances are to the mean of one tile, which lies within the spread.
        sampled = (chunks - 1 - first_turn) * UNROLL * ROWS
        places, inside = _rows_at(layout, start, sampled, ROWS)
        sample = load_tile(result, layout, places, inside, 0, columns).to(tl.float32)
        origin = tl.sum(sample, 0) / tl.minimum(layout.sizes[0] - sampled, ROWS)
    for turn in range(first_turn, chunks, norm.parts_per_sum.value):
        # From the end, since the cache holds what the last kernel wrote last.
        first_row = (chunks - 1 - turn) * UNROLL * ROWS
        count += tl.minimum(layout.sizes[0] - first_row, UNROLL * ROWS)
        loaded = ()
        for tile in tl.static_range(UNROLL):  # all loads come before any store
            at, valid = _rows_at(layout, start, first_row + tile * ROWS, ROWS)
            operands = (load_tile(result, layout, at, valid, 0, columns),)
            if norm.is_gradient:
                for i in tl.static_range(len(norm.images[0])):
                    operands += (load_tile(norm.images[0][i], layout, at, valid, 0, columns),)
            loaded += (operands,)
        for tile in tl.static_range(UNROLL):
            at, valid = _rows_at(layout, start, first_row + tile * ROWS, ROWS)
            stored = loaded[tile][0]
            if norm.is_gradient:
                if norm.has_residual:
                    stored = (stored.to(tl.float32) + loaded[tile][2].to(tl.float32)).to(stored.dtype)
                if norm.has_gate:
                    stored = _gated(stored, loaded[tile][len(loaded[tile]) - 1])
                if norm.has_residual or norm.has_gate:
                    store_tile(result, layout, at, valid, 0, columns, stored)
                terms, products = _gradient_terms(stored, loaded[tile][1], factors, valid, norm)
            else:
                terms = tl.where(valid[:, None], stored.to(tl.float32) - origin[None, :], 0.0)
                products = terms * terms
            firsts += terms
            seconds += products
    first, second = tl.sum(firsts, 0), tl.sum(seconds, 0)
    if not norm.is_gradient:
        moved = first / count
        first, second = origin + moved, tl.maximum(second - first * moved, 0.0, tl.PropagateNan.ALL)
        tl.store(norm.counts + part, count.to(tl.float32))
    _store_part(norm, part, columns, present, first, second)


@triton.jit
def _rows_at(layout: Layout, start: tl.tensor, first: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    rows = first + tl.arange(0, ROWS)
    return start + rows * layout.strides[0], rows < layout.sizes[0]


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
