"""Places buffers in one arena, so that those whose lives overlap never meet."""

from __future__ import annotations

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

ALIGNMENT = 512  # as PyTorch's allocator has it on a GPU


class Life(NamedTuple):
    """From the first step that uses a buffer to the last, both included."""

    first: int
    last: int
    nbytes: int


def plan(lives: Sequence[Life]) -> tuple[list[int], int]:
    """Their offsets, and the arena's size. Which way through time leaves fewer gaps depends on the model."""
    mirrored = [Life(-life.last, -life.first, life.nbytes) for life in lives]
    return min(_best_fit(lives), _best_fit(mirrored), key=lambda planned: planned[1])


def _best_fit(lives: Sequence[Life]) -> tuple[list[int], int]:
    """In order of birth, each takes the smallest gap that fits."""
    offsets, gaps = [0] * len(lives), _Gaps()
    living: list[tuple[int, int, int]] = []
    for index in sorted(range(len(lives)), key=lambda index: (lives[index].first, -lives[index].nbytes)):
        first, last, nbytes = lives[index]
        while living and living[0][0] < first:
            gaps.give(*heapq.heappop(living)[1:])
        if nbytes := nbytes + -nbytes % ALIGNMENT:
            offsets[index] = start = gaps.take(nbytes)
            heapq.heappush(living, (last, start, start + nbytes))
    return offsets, gaps.top


class _Gaps:
    def __init__(self) -> None:
        self.top = 0
        self._by_size: list[tuple[int, int]] = []
        self._ends: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by end

    def take(self, nbytes: int) -> int:
        place = bisect_left(self._by_size, (nbytes, 0))
        start = (
            self._by_size[place][1] if place < len(self._by_size) else self._starts.get(self.top, self.top)
        )
        end = self._remove(start) if start in self._ends else start
        if end > start + nbytes:
            self.give(start + nbytes, end)
        self.top = max(self.top, start + nbytes)
        return start

    def give(self, start: int, end: int) -> None:
        if start in self._starts:
            self._remove(start := self._starts[start])
        if end in self._ends:
            end = self._remove(end)
        self._ends[start], self._starts[end] = end, start
        insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        del self._starts[end := self._ends.pop(start)]
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end
