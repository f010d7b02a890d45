"""How a convolution of stride 1 is cut into tiles for the FFT, and what that costs."""

from __future__ import annotations

import math
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.conv.fft.spectra import Sides, frequencies
from solvers.cpu.sizing import LINE, ceil_div, even_size, round_up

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
_PRODUCT, _MATRIX_PRODUCT = 3.0, 0.6  # of two elements, alone and within BLAS
_MATRIX, _MATRIX_ELEMENT = 600.0, 4.0  # calling BLAS, and its packing of one element
_TILE, _BATCH, _CALL = 8_000.0, 150_000.0, 400_000.0  # in the interpreter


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
    threads: int = 1

    @property
    def batches(self) -> int:
        return ceil_div(self.number, self.tile_batch) * ceil_div(self.problem.groups, self.group_batch)

    @property
    def work(self) -> float:
        """The cycles spent inside NumPy."""
        p, pairs = self.problem, self.channels * self.filters
        signals = self.number * (self.channels + self.filters) + (0 if p.constant_weights else pairs)
        per_point = _PASS * sum(side > 1 for side in self.sides) + _COPY
        per_element = self.number * pairs * (_MATRIX_PRODUCT if self.as_matrices else _PRODUCT)
        if self.as_matrices:
            per_element += ceil_div(self.number, self.tile_batch) * (_MATRIX + _MATRIX_ELEMENT * pairs)
        transforming = signals * math.prod(self.sides) * per_point
        return p.groups * (transforming + math.prod(frequencies(self.sides)) * per_element)

    @property
    def elapsed_cycles(self) -> float:
        """The interpreter's part keeps every thread waiting."""
        interpreted = _CALL + self.batches * (_BATCH + self.tile_batch * _TILE)
        return self.work / (1 + (self.threads - 1) * _THREAD_GAIN) + interpreted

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


def _fast_length(least: int) -> int:
    """The shortest length that is a power of two, or three or five times one."""
    return min(odd << (ceil_div(least, odd) - 1).bit_length() for odd in (1, 3, 5))


def tiles_of(problem: mi.ConvProblem, tile_spans: int, threads: int) -> Tiles:
    """With tiles that are at most about `tile_spans` times as long as the dilated filter."""
    p, spans, size = problem, spans_of(problem), written_size(problem)
    channels, filters = p.c // p.groups, p.k // p.groups
    if p.direction == "bwd":
        channels, filters = filters, channels
    sides = tuple(_side(outputs, span, tile_spans) for outputs, span in zip(size, spans, strict=True))
    steps = tuple(side - span + 1 for side, span in zip(sides, spans, strict=True))
    count = p.n * math.prod(map(ceil_div, size, steps))

    as_matrices = channels > 1 or (p.direction == "wrw" and filters > 1)
    tile_points, pairs = math.prod(sides) * max(channels, filters), channels * filters
    if as_matrices:
        rows = _MATRIX_BATCH_POINTS // tile_points
        if pairs <= _SERIAL_MATRIX:
            rows = min(rows, _SERIAL_PRODUCT // pairs, 2 * _SERIAL_MATRIX // max(channels, filters))
        tile_batch = even_size(count, rows)
        group_batch = even_size(p.groups, _BATCH_POINTS // (tile_batch * tile_points))
    else:
        group_batch = even_size(p.groups, _BATCH_POINTS // tile_points)
        tile_batch = even_size(count, _BATCH_POINTS // (group_batch * tile_points))

    tiles = Tiles(p, channels, filters, sides, steps, count, as_matrices, tile_batch, group_batch)
    if pairs > _SERIAL_MATRIX:
        return tiles
    worth = max(int(tiles.work / _WORTH_A_THREAD_CYCLES), 1)
    return tiles._replace(threads=min(threads, _MOST_THREADS, tiles.batches, worth))


def _side(outputs: int, span: int, tile_spans: int) -> int:
    if span == 1:
        return 1
    step = even_size(outputs, _fast_length(tile_spans * span) - span + 1)
    return _fast_length(step + span - 1)
