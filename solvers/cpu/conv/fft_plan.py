"""How a convolution of stride 1 is cut into tiles for the FFT, and what that costs."""

from __future__ import annotations

import math
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.conv.blocking import LINE, ceil_div, even_size, round_up
from solvers.cpu.kernels.spectra import Sides, frequencies

_MOST_THREADS = 8  # they share the interpreter's lock between transforms
_WORTH_A_THREAD_CYCLES = 3e6
_BATCH_POINTS = 128 << 10
_MATRIX_BATCH_POINTS = 512 << 10
# BLAS starts threads of its own for larger products, and calling it from several then stalls them all.
_SERIAL_MATRIX, _SERIAL_PRODUCT = 1024, 32768
_THREAD_GAIN = 0.5  # of each thread after the first

# In cycles. A point is a real number in a tile; an element, a complex one in a spectrum.
_PASS = 8.0  # per point and axis
_COPY = 4.0  # per point
_ELEMENT_PRODUCT, _MATRIX_ELEMENT_PRODUCT, _MATRIX_ELEMENT, _MATRIX = 3.0, 0.6, 4.0, 600.0
_TILE, _BATCH, _CALL = 8_000.0, 150_000.0, 400_000.0


class Tiles(NamedTuple):
    """`channels` are read and `filters` written, in one group. Backward weights reads both."""

    problem: mi.ConvProblem
    channels: int
    filters: int
    sides: Sides  # of the transform
    steps: Sides  # the outputs of one tile
    number: int
    as_matrices: bool
    tile_batch: int
    group_batch: int
    threads: int
    cycles: float

    @property
    def spectrum_bytes(self) -> int:
        return 8 * math.prod(frequencies(self.sides))

    @property
    def batch_bytes(self) -> int:
        """Of the tiles or the spectra of one batch."""
        signals = self.tile_batch * self.group_batch * max(self.channels, self.filters)
        return round_up(signals * self.spectrum_bytes, 4 * LINE)

    def weights_bytes(self, groups: int) -> int:
        return round_up(groups * self.channels * self.filters * self.spectrum_bytes, 4 * LINE)

    @property
    def parts(self) -> list[int]:
        """The workspace: sums before an epilogue, spectra shaped like the weights, and each thread's own."""
        p = self.problem
        sums = round_up(4 * p.operands[2].size, 4 * LINE) if p.fusion else 0
        weights, own = self.weights_bytes(p.groups), 4 * self.batch_bytes
        if p.direction == "wrw":
            weights, own = self.threads * weights, own + self.weights_bytes(self.group_batch)
        return [sums, weights, *[own] * self.threads]


def spans_of(problem: mi.ConvProblem) -> Sides:
    return tuple((taps - 1) * step + 1 for taps, step in zip(problem.filter, problem.dilation, strict=True))


def written_size(problem: mi.ConvProblem) -> Sides:
    """Of the tensor that tiles cover without overlapping."""
    return problem.size if problem.direction == "bwd" else problem.out_size


def fast_length(least: int) -> int:
    """The shortest length that is a power of two, or three or five times one."""
    return min(odd << (ceil_div(least, odd) - 1).bit_length() for odd in (1, 3, 5))


def tiles_of(problem: mi.ConvProblem, tile_spans: int, threads: int) -> Tiles:
    """With tiles that are at most about `tile_spans` times as long as the dilated filter."""
    p, spans, size = problem, spans_of(problem), written_size(problem)
    channels, filters = p.c // p.groups, p.k // p.groups
    if p.direction == "bwd":
        channels, filters = filters, channels
    sides = tuple(
        fast_length(even_size(outputs, fast_length(tile_spans * span) - span + 1) + span - 1)
        if span > 1
        else 1
        for outputs, span in zip(size, spans, strict=True)
    )
    steps = tuple(side - span + 1 for side, span in zip(sides, spans, strict=True))
    count = p.n * math.prod(map(ceil_div, size, steps))
    points, elements = math.prod(sides), math.prod(frequencies(sides))

    as_matrices = channels > 1 or (p.direction == "wrw" and filters > 1)
    tile_points, pairs = points * max(channels, filters), channels * filters
    if as_matrices:
        rows = _MATRIX_BATCH_POINTS // tile_points
        if pairs <= _SERIAL_MATRIX:
            rows = min(rows, _SERIAL_PRODUCT // max(pairs, 16 * channels, 16 * filters))
        tile_batch = even_size(count, rows)
        group_batch = even_size(p.groups, _BATCH_POINTS // (tile_batch * tile_points))
    else:
        group_batch = even_size(p.groups, _BATCH_POINTS // tile_points)
        tile_batch = even_size(count, _BATCH_POINTS // (group_batch * tile_points))
    tile_batches, group_batches = ceil_div(count, tile_batch), ceil_div(p.groups, group_batch)

    signals = count * (channels + filters) + (0 if p.constant_weights else pairs)
    cycles = signals * points * (_PASS * sum(side > 1 for side in sides) + _COPY)
    if as_matrices:
        per_batch = _MATRIX + _MATRIX_ELEMENT * pairs
        cycles += elements * (count * pairs * _MATRIX_ELEMENT_PRODUCT + tile_batches * per_batch)
    else:
        cycles += elements * count * pairs * _ELEMENT_PRODUCT
    cycles *= p.groups
    most = min(threads, _MOST_THREADS) if pairs <= _SERIAL_MATRIX else 1
    used = max(min(most, tile_batches * group_batches, int(cycles / _WORTH_A_THREAD_CYCLES)), 1)
    # The interpreter's part keeps every thread waiting.
    interpreted = _CALL + group_batches * (count * _TILE + tile_batches * _BATCH)
    cycles = threads * (cycles / (1 + (used - 1) * _THREAD_GAIN) + interpreted)
    return Tiles(
        p, channels, filters, sides, steps, count, as_matrices, tile_batch, group_batch, used, cycles
    )
