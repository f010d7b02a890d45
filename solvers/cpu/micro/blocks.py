"""Blocks of a tensor, as the packing routines take them and walk through them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from solvers.cpu.jit.builder import Builder, Index
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int

_PREFETCH_ELEMENTS = 512


class Block(NamedTuple):
    """Rows of pixels of channels, and their strides in elements on both sides of a move."""

    rows: Index
    pixels: Index
    channels: Index
    row_stride: Index
    pixel_stride: Index
    channel_stride: Index
    scratch_row_stride: Index
    scratch_pixel_stride: Index


class Gather(NamedTuple):
    """Each pixel's channels are written as whole vectors, filled up with zeros.

    Pixels of less than one vector may still lie densely: they are written in rising order, so
    the zeros fall on later pixels or on up to one vector past the end of each row.
    """

    source: Pointer
    scratch: Pointer
    block: Block
    # Only where each word is made from several blocks: their distance, and how many there are.
    part_stride: Index = 0
    parts: Index = 1


class Place(NamedTuple):
    """One vector of a tensor."""

    tensor: Int
    upcoming: Int
    pixel: Int
    channel: Int
    lanes: Int | None  # the elements that it has, where it is not whole


def joined(k: Builder, block: Block, fold: int = 1) -> Block:
    """Pixels that touch on both sides move as one long pixel. An element of scratch takes `fold` channels."""
    touch = k.equal(block.pixel_stride, block.channels)
    touch &= k.equal(block.scratch_pixel_stride * fold, block.channels)
    count = k.select(touch, k.int(block.pixels), 1)
    return block._replace(
        pixels=k.select(touch, k.int(1), k.int(block.pixels)), channels=block.channels * count
    )


def _distance_ahead(k: Builder, block: Block, fold: int) -> Int:
    """From an element to the one that is moved about `_PREFETCH_ELEMENTS` of scratch later."""
    elements = _PREFETCH_ELEMENTS * fold
    pixels = k.ceil_div(elements, k.max(block.channels, 2 * k.lanes * fold))
    rows = k.ceil_div(pixels, k.max(block.pixels, 1))
    within_row = k.select(block.pixels > 1, pixels * block.pixel_stride, elements)
    return k.select((pixels >= block.pixels) & (block.rows > 1), rows * block.row_stride, within_row)


def vectors(k: Builder, block: Block, fold: int = 1) -> Iterator[tuple[Place, Int]]:
    """Over adjacent channels: emit the body of a `for` once for whole vectors, and once for a pixel's rest.

    Each comes with its offset in scratch.
    """
    left = k.int(block.channels) % (k.lanes * fold)
    whole = block.channels - left
    ahead, words = _distance_ahead(k, block, fold), whole // fold
    with k.loop(block.rows) as row, k.loop(block.pixels) as pixel:
        tensor = row * block.row_stride + pixel * block.pixel_stride
        scratch = row * block.scratch_row_stride + pixel * block.scratch_pixel_stride
        with k.loop(words, step=k.lanes) as word:
            channel = word * fold
            yield Place(tensor + channel, tensor + channel + ahead, pixel, channel, None), scratch + word
        with k.when(left > 0):
            yield Place(tensor + whole, tensor + whole + ahead, pixel, whole, left), scratch + words
