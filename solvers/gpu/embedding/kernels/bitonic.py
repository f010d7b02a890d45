"""Sorting one tile of numbers in registers."""

import triton
import triton.language as tl

TILE_BITS = tl.constexpr(11)
TILE = tl.constexpr(1 << TILE_BITS.value)
# What the sort is fastest with; it is right with any.
THREADS, _WARP = tl.constexpr(128), tl.constexpr(32)
_WHOLE_FLOATS = tl.constexpr(0x4B000000)  # the bits of 2**23, from where floats count in ones


@triton.constexpr_function
def _position_bit(rank_bit: int) -> int:
    """A rank is a position rotated, so that a thread has neighbouring ranks, which meet most often."""
    return (THREADS.value << rank_bit) % (TILE.value - 1) if rank_bit < TILE_BITS.value else 0


@triton.jit
def _partners(words: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    """For each word, the one whose position differs only in the bit APART."""
    if _WARP <= APART and APART < THREADS:  # between warps, a reduction's shared memory has bank conflicts
        return tl.gather(words, tl.arange(0, TILE) ^ APART, 0)
    else:
        pairs = tl.reshape(words.to(tl.int32, bitcast=True), (TILE // APART // 2, 2, APART))
        return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, (TILE,)).to(tl.float32, bitcast=True)


@triton.jit
def _signs(negative: tl.tensor) -> tl.tensor:
    """-1 or 1, by arithmetic: the compiler would turn a product with `tl.where` into a selection."""
    return tl.fma(negative.to(tl.float32), -2.0, 1.0)


@triton.jit
def stable_order(digits: tl.tensor) -> tl.tensor:
    """The positions of a tile's digits, of up to 12 bits, in ascending order.

    Comparisons are the scarce instructions. So the words are floats, and the one of each pair that should
    become the larger is negated: each then takes one maximum, which leaves its sign flipped.
    """
    lanes = tl.arange(0, TILE)
    words = (digits * TILE + lanes + _WHOLE_FLOATS).to(tl.float32, bitcast=True)
    negated = lanes < 0
    for level in tl.static_range(1, TILE_BITS + 1):
        for bit in tl.static_range(level - 1, -1, -1):
            larger = (lanes & _position_bit(bit) != 0) ^ (lanes & _position_bit(level) != 0)
            words *= _signs(larger ^ negated)
            words, negated = tl.maximum(-1.0 * words, _partners(words, _position_bit(bit))), ~larger
    order = words.to(tl.int32, bitcast=True) & (TILE - 1)
    return tl.reshape(tl.trans(tl.reshape(order, (TILE // THREADS, THREADS))), (TILE,))
