"""Stochastic rounding to fp16, with random bits that depend on nothing but the seed, the place and the value."""

from __future__ import annotations

from solvers.cpu.embedding.rows import Span
from solvers.cpu.jit.values import Int, Vec

_DROPPED_BITS = 13
_LARGEST, _SMALLEST_NORMAL, _SMALLEST = 65504.0, 2.0**-14, 2.0**-24


class RowRounding:
    def __init__(self, seed: Int, key: Int) -> None:
        stream = _scrambled(_scrambled(seed) ^ key)
        self._low, self._high = (half.as_vector().convert("trunc", "i32") for half in (stream, stream >> 32))

    def __call__(self, span: Span, value: Vec) -> Vec:
        """One of the two fp16 numbers around each lane, still as fp32."""
        k, magnitude = value.k, value.intrinsic("fabs")
        raised = magnitude.convert("bitcast", "i32") + self._random_bits(span, value)
        cut = raised.binary("and", -1 << _DROPPED_BITS).convert("bitcast", "float")
        steps = (cut * (1 / _SMALLEST)).convert("fptosi", "i32")
        cut = k.select(cut < _SMALLEST_NORMAL, steps.convert("sitofp", "float") * _SMALLEST, cut)
        cut = k.select(cut < _LARGEST, cut, cut.constant(_LARGEST))
        return k.select(magnitude < float("inf"), cut.intrinsic("copysign", value), value)

    def _random_bits(self, span: Span, value: Vec) -> Vec:
        k, lanes = value.k, span.lanes
        first = k.int(span.column).as_vector().convert("trunc", "i32")
        place = (first.spread(lanes) + k.lane_numbers(lanes)) * 0x2C1B3C6D + self._low.spread(lanes)
        bits = place.binary("xor", value.convert("bitcast", "i32"))
        bits = bits.binary("xor", bits.binary("lshr", 16)) * 0x21F0AAAD + self._high.spread(lanes)
        bits = bits.binary("xor", bits.binary("lshr", 15)) * 0x735A2D97
        return bits.binary("lshr", 32 - _DROPPED_BITS)


def _scrambled(word: Int) -> Int:
    """SplitMix64's step."""
    word = word.wrapping_times(0x9E3779B97F4A7C15 - 2**64)
    word = (word ^ word >> 30).wrapping_times(0xBF58476D1CE4E5B9 - 2**64)
    word = (word ^ word >> 27).wrapping_times(0x94D049BB133111EB - 2**64)
    return word ^ word >> 31
