"""Stochastic rounding to fp16. The random bits depend only on the seed, the place and the value."""

from __future__ import annotations

from solvers.cpu.embedding.rows import Span
from solvers.cpu.jit.values import Int, Vec

_DROPPED_BITS = 13
_COLUMN_STEP = 0x2C1B3C6D
_LARGEST, _SMALLEST_NORMAL = 65504.0, 2.0**-14


class RowRounding:
    def __init__(self, seed: Int, key: Int) -> None:
        self._stream = _scrambled(_scrambled(seed) ^ key).as_vector().convert("trunc", "i32")

    def __call__(self, span: Span, value: Vec) -> Vec:
        """In each lane, one of the two fp16 numbers around `value`, still as fp32."""
        k, magnitude = value.k, value.intrinsic("fabs")
        # Subnormals are rounded in the lowest binade of normal numbers, which has the same step.
        lift = k.select(magnitude < _SMALLEST_NORMAL, value.constant(_SMALLEST_NORMAL), value.constant(0))
        raised = (magnitude + lift).convert("bitcast", "i32") + self._random_bits(span, value)
        cut = raised.binary("and", -1 << _DROPPED_BITS).convert("bitcast", "float")
        cut = k.select(cut < _LARGEST, cut, cut.constant(_LARGEST)) - lift
        return k.select(magnitude < float("inf"), cut.intrinsic("copysign", value), value)

    def _random_bits(self, span: Span, value: Vec) -> Vec:
        k, lanes = value.k, span.lanes
        first = k.int(span.column).as_vector().convert("trunc", "i32")
        in_first_span = self._stream.spread(lanes) + k.lane_numbers(lanes) * _COLUMN_STEP
        place = in_first_span + (first * _COLUMN_STEP).spread(lanes)
        bits = place.binary("xor", value.convert("bitcast", "i32")) * 0x21F0AAAD
        bits = bits.binary("xor", bits.binary("lshr", 15)) * 0x735A2D97
        return bits.binary("lshr", 32 - _DROPPED_BITS)


def _scrambled(word: Int) -> Int:
    """The `word`-th number of the SplitMix64 generator."""
    word = word.wrapping_times(0x9E3779B97F4A7C15 - 2**64)
    word = (word ^ word >> 30).wrapping_times(0xBF58476D1CE4E5B9 - 2**64)
    word = (word ^ word >> 27).wrapping_times(0x94D049BB133111EB - 2**64)
    return word ^ word >> 31
