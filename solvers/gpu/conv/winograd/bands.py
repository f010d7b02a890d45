"""Cutting a convolution into bands of tiles, and the plain convolution that a band is at each point.

One of x and y is read in overlapping *windows*. The other is covered by *tiles*, of one pixel along the
axes that are not transformed. Axis 0 of a band is the images.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import miopen_py as mi
from solvers.gpu.conv.planning.views import Buffer, Conv, Sides, View, ceil_div, round_up
from solvers.gpu.conv.winograd.matrices import TAPS, point_type

CHANNEL_MULTIPLE = 8


class Span(NamedTuple):
    """A band along one axis. Its counts are of tiles or windows, and its origins are pixels."""

    tiles: int
    tile_origin: int
    windows: int
    window_origin: int
    pad: int = 0  # what is left to the matrix kernel


Band = tuple[Span, ...]


class Geometry:
    """A problem with a tile of `outputs` pixels along each axis."""

    def __init__(self, problem: mi.ConvProblem, outputs: Sides) -> None:
        self.problem, self.outputs = problem, outputs
        self.dtype = point_type(problem.dtype)
        self.points = math.prod(side + TAPS - 1 for side in outputs if side > 1)
        self.taps = tuple(1 if side > 1 else taps for side, taps in zip(outputs, problem.filter, strict=True))
        self._reaches = [
            (taps - 1) * step for taps, step in zip(problem.filter, problem.dilation, strict=True)
        ]
        c, k = round_up(problem.c, CHANNEL_MULTIPLE), round_up(problem.k, CHANNEL_MULTIPLE)
        if problem.direction == "bwd":
            self._sizes, tiled, self._channels = problem.out_size, problem.size, (k, c)
            self._pads = tuple(reach - pad for reach, pad in zip(self._reaches, problem.pad, strict=True))
        else:
            self._sizes, tiled, self._channels, self._pads = (
                problem.size,
                problem.out_size,
                (c, k),
                problem.pad,
            )
        self.counts = (problem.n, *map(ceil_div, tiled, outputs))
        self.filter_channels = c
        # In memory, an axis that has taps must be the outermost of those that the matrix kernel sees as one.
        *outer, last = range(1, len(self.counts))
        leading = [axis for axis in outer if outputs[axis - 1] == 1]
        rest = [0, *(axis for axis in outer if axis not in leading)]
        if outputs[-1] == 1:
            self._merged = ([*leading, *rest], [last])
        else:
            self._merged = (leading[:-1], [*leading[-1:], *rest, last])

    def bands(self, cuts: Sides) -> Iterator[Band]:
        shares = map(ceil_div, self.counts, cuts)
        spans = [
            [self._span(axis, first, min(share, count - first)) for first in range(0, count, share)]
            for axis, (count, share) in enumerate(zip(self.counts, shares, strict=True))
        ]
        return itertools.product(*spans)

    def largest_band(self, cuts: Sides) -> Band:
        """No real band is larger along any axis."""
        spans = []
        for axis, share in enumerate(map(ceil_div, self.counts, cuts)):
            span = self._span(axis, 0, share)
            if axis and self.outputs[axis - 1] == 1 and cuts[axis] > 1:
                span = span._replace(windows=min(share + self._reaches[axis - 1], self._sizes[axis - 1]))
            spans.append(span)
        return tuple(spans)

    def _span(self, axis: int, first: int, tiles: int) -> Span:
        if axis == 0:
            return Span(tiles, first, tiles, first)
        side, pad = self.outputs[axis - 1], self._pads[axis - 1]
        if side > 1:
            return Span(tiles, first * side, tiles, first * side - pad)
        start = max(first - pad, 0)
        end = min(first - pad + tiles + self._reaches[axis - 1], self._sizes[axis - 1])
        return Span(
            tiles,
            first,
            max(end - start, 1),
            start,
            min(start - first + pad, tiles + self._reaches[axis - 1]),
        )

    def band_bytes(self, band: Band) -> tuple[int, int]:
        """Of its windows and of its tiles, at all points."""
        pixel = self.points * mi.ITEM_SIZES[self.dtype]
        return (
            math.prod([span.windows for span in band]) * self._channels[0] * pixel,
            math.prod([span.tiles for span in band]) * self._channels[1] * pixel,
        )

    def cuts_within(self, nbytes: int) -> Sides | None:
        """Few bands of at most that size. Cuts along the axes with taps come last, since they repeat work."""
        cuts = [1] * len(self.counts)
        sides = (math.inf, *self.outputs)
        for axis in sorted(range(len(cuts)), key=lambda axis: (sides[axis] == 1, axis)):
            while (needed := sum(self.band_bytes(self.largest_band(tuple(cuts))))) > nbytes:
                share = ceil_div(self.counts[axis], cuts[axis])
                if share == 1:
                    break
                cuts[axis] = ceil_div(self.counts[axis], max(share * nbytes // needed, 1))
            else:
                return tuple(cuts)
        return None

    def at_a_point(self, band: Band, offsets: tuple[int, int]) -> tuple[View, View]:
        """The band's windows and tiles at the first point, with the tensors' own axes."""
        views = []
        counts = ([span.windows for span in band], [span.tiles for span in band])
        for sizes, channels, offset in zip(counts, self._channels, offsets, strict=True):
            strides, stride = [0] * len(sizes), channels
            for axis in reversed([*itertools.chain(*self._merged)]):
                strides[axis], stride = stride, stride * sizes[axis]
            shape = (sizes[0], tuple(sizes[1:]), channels, strides[0], tuple(strides[1:]), 1)
            views.append(View(Buffer.WORKSPACE, offset, self.dtype, *shape))
        return views[0], views[1]

    def inner(self, band: Band, offsets: tuple[int, int] = (0, 0)) -> Conv:
        """The band as a convolution of two axes whose images are the points. Its w is dense."""
        problem, axes = self.problem, []
        for merged in self._merged:
            if merged and merged[0] and self.outputs[merged[0] - 1] == 1:
                span, axis = band[merged[0]], merged[0] - 1
                run = math.prod([band[other].tiles for other in merged[1:]])
                pad = self._reaches[axis] - span.pad if problem.direction == "bwd" else span.pad
                dilation = problem.dilation[axis] * run if self.taps[axis] > 1 else 1
                axes.append((span.windows * run, span.tiles * run, self.taps[axis], pad * run, dilation))
            else:
                run = math.prod([band[other].tiles for other in merged])
                axes.append((run, run, 1, 0, 1))
        *sizes, taps, pads, dilations = zip(*axes, strict=True)
        windows, tiles = (
            View.dense(Buffer.WORKSPACE, self.dtype, self.points, size, channels)._replace(offset=offset)
            for size, channels, offset in zip(sizes, self._channels, offsets, strict=True)
        )
        x, y = (tiles, windows) if problem.direction == "bwd" else (windows, tiles)
        w = View.dense(Buffer.WORKSPACE, self.dtype, problem.k, taps, self.filter_channels)
        return Conv(problem.direction, x, w, y, 1, (1, 1), pads, dilations, own_filters=True)
