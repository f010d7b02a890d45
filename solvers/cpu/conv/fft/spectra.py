"""Overlap-save convolution on NumPy's transforms, in memory that the caller provides.

A tile is a block of one image, zero-padded to the transform's size. Arrays of tiles are laid out
[tile][group][channel][position...], and their spectra are indexed [group][frequency...][tile][channel].
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np

Sides = tuple[int, ...]
Index = tuple[EllipsisType | slice, ...]


def frequencies(sides: Sides) -> Sides:
    return (*sides[:-1], sides[-1] // 2 + 1)


def carved(memory: np.ndarray, shape: Sequence[int], dtype: type) -> np.ndarray:
    """The start of some bytes, as an array."""
    return np.ndarray(shape, dtype, memory)


def spectra_in(
    memory: np.ndarray, groups: int, sides: Sides, rows: int, columns: int, as_matrices: bool
) -> np.ndarray:
    """Each frequency's matrix lies densely for BLAS; without channels to sum, frequencies do."""
    if as_matrices:
        return carved(memory, (groups, *frequencies(sides), rows, columns), np.complex64)
    return _by_frequency(carved(memory, (rows, groups, columns, *frequencies(sides)), np.complex64))


def _by_frequency(by_tile: np.ndarray) -> np.ndarray:
    return by_tile.transpose(1, *range(3, by_tile.ndim), 0, 2)


def _by_tile(by_frequency: np.ndarray) -> np.ndarray:
    return by_frequency.transpose(-2, 0, -1, *range(1, by_frequency.ndim - 2))


class Transformer(NamedTuple):
    """One thread's memory for a batch of tiles: each part holds their spectra, or the tiles themselves.

    Transforms are orthonormal, the only scaling under which NumPy stays in single precision both ways.
    """

    sides: Sides
    tiles: np.ndarray
    spare: np.ndarray

    @property
    def scale(self) -> float:
        """What a product of two spectra lacks, to transform back into their convolution."""
        return math.sqrt(math.prod(self.sides))

    def blank(self, tiles: int, groups: int, channels: int) -> np.ndarray:
        """The input of the next `forward`."""
        blank = carved(self.tiles, (tiles, groups, channels, *self.sides), np.float32)
        blank.fill(0)
        return blank

    def forward(self, tiles: np.ndarray, spectra: np.ndarray) -> None:
        values, final, axes = tiles, _by_tile(spectra), [-1, *self._complex_axes]
        for step, axis in enumerate(axes, 1):
            out = final if step == len(axes) else self._turn(step, final.shape, np.complex64)
            transform = np.fft.rfft if step == 1 else np.fft.fft
            values = transform(values, axis=axis, norm="ortho", out=out)

    def inverse(self, spectra: np.ndarray) -> np.ndarray:
        """The result lasts until this transformer is used again."""
        values, axes = _by_tile(spectra), self._complex_axes
        for step, axis in enumerate(axes):
            out = self._turn(step, values.shape, np.complex64)
            values = np.fft.ifft(values, axis=axis, norm="ortho", out=out)
        out = self._turn(len(axes), (*values.shape[:3], *self.sides), np.float32)
        return np.fft.irfft(values, self.sides[-1], norm="ortho", out=out)

    @property
    def _complex_axes(self) -> list[int]:
        return [axis for axis in range(-len(self.sides), -1) if self.sides[axis] > 1]

    def _turn(self, step: int, shape: Sides, dtype: type) -> np.ndarray:
        return carved(self.spare if step % 2 else self.tiles, shape, dtype)


def multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """The product of each frequency's matrices."""
    if left.shape[-1] == 1:
        np.multiply(left, right, out=out)
    else:
        np.matmul(left, right, out=out)


def overlap(corner: Sequence[int], sides: Sequence[int], size: Sequence[int]) -> tuple[Index, Index]:
    """What a block at `corner` shares with an image: its slices of the block, and of the image."""
    starts = [max(first, 0) for first in corner]
    stops = [
        max(min(c + side, end), start)
        for c, side, end, start in zip(corner, sides, size, starts, strict=True)
    ]
    in_block = (slice(start - c, stop - c) for c, start, stop in zip(corner, starts, stops, strict=True))
    return (..., *in_block), (..., *map(slice, starts, stops))
