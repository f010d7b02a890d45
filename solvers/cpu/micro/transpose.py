"""Transposing while loading: narrow loads from many places become four whole vectors."""

from __future__ import annotations

from collections.abc import Sequence

from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Vec

QUAD = 4  # shuffles within 128 bits are the cheap ones


def load_transposed(places: Sequence[Pointer], width: int) -> list[Vec]:
    """Lane j of vector i is element i of place j, for a `width` of one element or of a quad."""
    pieces = [place.load(width) for place in places]
    vectors = [concatenated(pieces[i::width]) for i in range(width)]
    return transposed(vectors) if width == QUAD else vectors


def concatenated(pieces: Sequence[Vec]) -> Vec:
    if len(pieces) == 1:
        return pieces[0]
    half = len(pieces) // 2
    low, high = concatenated(pieces[:half]), concatenated(pieces[half:])
    return low.shuffle(range(2 * low.lanes), high)


def transposed(vectors: list[Vec]) -> list[Vec]:
    """Transpose each 4 x 4 block of four vectors."""
    lanes = vectors[0].lanes

    def pick(first: Vec, second: Vec, from_first: tuple[int, ...], order: tuple[int, ...]) -> Vec:
        pattern = [*from_first, *(lanes + lane for lane in from_first)]
        return first.shuffle([quad + pattern[i] for quad in range(0, lanes, QUAD) for i in order], second)

    halves = ((0, 1), (2, 3))
    upper, lower = (
        [pick(a, b, half, (0, 2, 1, 3)) for half in halves] for a, b in (vectors[:2], vectors[2:])
    )
    return [
        pick(up, low, half, (0, 1, 2, 3)) for up, low in zip(upper, lower, strict=True) for half in halves
    ]
