"""Cutting a layer into regions whose outputs sum the same taps, so that none is spent on padding."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from solvers.cpu.conv.layer import Axis, Layer, Phase
from solvers.cpu.sizing import LINE, ceil_div

_WIDE_PADDING = 1 / 6  # of an axis
_MOST_TAPS = 343
_SPARE_ROWS, _BOX_CELLS = 2, 200  # a region leaves its last tile partly empty in every box
_WORTHWHILE_SHARE = 0.9


class Stretch(NamedTuple):
    """The cells from `first` to `stop` along one axis, and the taps behind their output at `place`."""

    place: int
    first: int
    stop: int
    taps: Phase


def stretches(axis: Axis, skips_padding: bool) -> list[Stretch]:
    """A region is one of these along every axis."""
    whole = [
        Stretch(place, 0, ceil_div(axis.out_size - place, axis.out_advance), taps)
        for place, taps in enumerate(axis.phases)
    ]
    return [part for each in whole for part in _without_padding(axis, each)] if skips_padding else whole


def _without_padding(axis: Axis, whole: Stretch) -> list[Stretch]:
    def first_cell_from(edge: int, position: int) -> int:
        return min(max(ceil_div(edge - axis.origin - position, axis.in_advance), 0), whole.stop)

    inside = {
        tap: range(first_cell_from(0, tap[0]), first_cell_from(axis.in_size, tap[0])) for tap in whole.taps
    }
    edges = {0, whole.stop, *(edge for cells in inside.values() for edge in (cells.start, cells.stop))}
    return [
        Stretch(whole.place, first, stop, tuple(tap for tap, cells in inside.items() if first in cells))
        for first, stop in itertools.pairwise(sorted(edges))
    ]


def share_left(layer: Layer, cells: int) -> float:
    """Of the products, once padding is skipped. It is 1 where that would not pay."""
    if layer.words < LINE or layer.taps > _MOST_TAPS:  # few channels need a row of taps as one run
        return 1.0
    if all(max(axis.padding) <= _WIDE_PADDING * axis.in_size for axis in layer.axes):
        return 1.0
    if math.prod(axis.out_advance for axis in layer.axes) > _MOST_TAPS:
        return 1.0
    share, regions = 1.0, 1.0
    for axis in layer.axes:
        parts, whole = stretches(axis, True), stretches(axis, False)
        share *= _products(parts) / max(_products(whole), 1)
        regions *= len(parts) / len(whole)
    share *= 1 + _SPARE_ROWS * regions / min(cells, _BOX_CELLS)
    return share if share < _WORTHWHILE_SHARE else 1.0


def _products(parts: list[Stretch]) -> int:
    return sum((part.stop - part.first) * len(part.taps) for part in parts)
