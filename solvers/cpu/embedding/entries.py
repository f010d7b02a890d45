"""What the backward pass sorts: one entry for each index of the call."""

from __future__ import annotations

from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.embedding.arguments import Call, Sizes, gradient_bits, scaling_of
from solvers.cpu.jit.builder import Index
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int


class Format(NamedTuple):
    """An entry holds its row's key, and where its gradient starts in grad_output: in one word if `packed`.

    A scaled entry ends with its position among the indices if weighted, or its bag's length for a mean.
    """

    scaling: str
    packed: bool

    @classmethod
    def of(cls, problem: mi.EmbeddingProblem) -> Format:
        key_bits = sum(rows for rows, _ in problem.tables).bit_length()
        return cls(scaling_of(problem), key_bits + gradient_bits(problem) <= 64)

    @property
    def words(self) -> int:
        return 2 - self.packed + (self.scaling != "none")


class Entries:
    """One of the workspace's two arrays of entries. They follow `counts` words of histograms."""

    def __init__(self, call: Call, sizes: Sizes, counts: Index, side: Index, format: Format) -> None:
        self._format, self._shift = format, sizes.gradient_bits
        both, length = call.workspace.cast("word") + counts, call.index_count * format.words
        self._start, self.beyond = both + side * length, both + 2 * length

    def __getitem__(self, number: Index) -> Pointer:
        return self._start + number * self._format.words

    def set(self, number: Index, key: Int, gradient: Index, scale: Index) -> None:
        words = [key << self._shift ^ gradient] if self._format.packed else [key, gradient]
        for place, word in enumerate([*words, scale][: self._format.words]):
            self[number].set_word(place, word)

    def key(self, number: Index) -> Int:
        word = self[number].word()
        return word >> self._shift if self._format.packed else word

    def gradient(self, number: Index) -> Int:
        if not self._format.packed:
            return self[number].word(1)
        word = self[number].word()
        return word & (word.k.int(1) << self._shift) - 1

    def scale(self, number: Index) -> Int:
        return self[number].word(self._format.words - 1)
