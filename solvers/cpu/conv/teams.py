"""Dividing a matrix product among many threads, each of which fetches its operands from far away."""

from __future__ import annotations

import functools
from typing import NamedTuple

from solvers.cpu.sizing import FITTED_THREADS, ceil_div, round_up

FAR = 0.4  # cycles for one word that lies in the L3 cache, or in another core's

_PUBLISHED = 4.0  # cycles for writing one word to a line that many cores have read
_FEWEST_ROWS = 4
_NARROW_BLOCKS = {1: 1.35, 2: 1.05}  # by vectors: they need more loads for each multiply-add


def publishing(words: int, threads: int) -> float:
    """What a large team pays, beyond the fitted one, to prepare an operand that all its threads read."""
    return words * _PUBLISHED * min(max(threads - FITTED_THREADS, 0) / (4 * FITTED_THREADS), 1)


class Work(NamedTuple):
    """A product of `rows` by `vectors`, in cycles."""

    rows: int
    vectors: int
    product: float
    weights: float  # of getting all of them ready, which every thread does for its own columns
    inputs: float  # the same, for its own rows

    def blocks(self, threads: int) -> int:
        """How many parts the columns are best cut into."""
        return _best(self, threads)[1]

    def overhead(self, threads: int) -> float:
        """The cycles that idle threads and repeated fetches add to those of the fitted team."""
        if threads <= FITTED_THREADS:
            return 0.0
        return max(_best(self, threads)[0] - _best(self, FITTED_THREADS)[0], 0.0)


@functools.lru_cache(maxsize=256)
def _best(work: Work, threads: int) -> tuple[float, int]:
    def cycles(blocks: int) -> float:
        width, boxes = (
            ceil_div(work.vectors, blocks),
            max(min(threads // blocks, work.rows // _FEWEST_ROWS), 1),
        )
        height, share = round_up(ceil_div(work.rows, boxes), 2) / work.rows, width / work.vectors
        slowdown = _NARROW_BLOCKS.get(width, 1.0) if blocks > 1 else 1.0
        return threads * ((work.product * height * slowdown + work.weights) * share + work.inputs / boxes)

    return min((cycles(blocks), blocks) for blocks in range(1, min(threads, work.vectors) + 1))
