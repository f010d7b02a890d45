"""Packing for dot-product instructions, which take two or four terms of a sum in each 32-bit word."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from solvers.cpu.jit.builder import Builder, Index
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Bool, Int, Vec
from solvers.cpu.micro import ragged
from solvers.cpu.micro.blocks import Block, Gather, joined, vectors
from solvers.cpu.micro.pack import gather_routine
from solvers.cpu.micro.transpose import QUAD, concatenated, transposed


class WordFormat(NamedTuple):
    """What a word of A or B holds. Terms that are missing from a last word are zeros."""

    term: str
    fold: int  # terms in a word
    offset: int = 0  # flips the sign bits, which makes the terms unsigned

    @property
    def scratch(self) -> str:
        return "fp32" if self.fold == 1 else "int32"

    def gather(self, dtype: str, across: bool = False) -> Routine:
        """A word's terms are successive channels, or with `across` the `parts` of a `Gather`."""
        if self.fold == 1:
            return gather_routine(dtype)
        return routine(_gather_across if across else _gather_channels, dtype, self)

    def of_adjacent(self, stored: Vec) -> Vec:
        """Words, from terms that lie side by side."""
        terms = stored.convert("sext", f"i{32 // self.fold}")
        return terms.convert("bitcast", "i32", terms.lanes // self.fold)

    def of_parts(self, parts: list[Vec]) -> Vec:
        """Words, from a vector for each of their terms."""
        bits = 32 // self.fold
        terms = (
            part.convert("sext", f"i{bits}").convert("zext", "i32").binary("shl", bits * i)
            for i, part in enumerate(parts)
        )
        return functools.reduce(lambda word, term: word.binary("or", term), terms)

    def first_terms(self, k: Builder, count: Index, lanes_apart: int) -> Vec:
        """A mask of the terms below `count`, where neighbouring lanes start `lanes_apart` terms apart."""
        limit = k.int(count).as_vector().convert("trunc", "i32").spread(k.lanes * self.fold)
        order = [lane * lanes_apart + term for lane in range(k.lanes) for term in range(self.fold)]
        numbers = k.lane_numbers(k.lanes * self.fold).shuffle(order)
        term = Vec(k, f"<{numbers.lanes} x i{32 // self.fold}>", "zeroinitializer")
        return self.of_adjacent(k.select(numbers < limit, term.constant(-1), term))


FP32, BF16_PAIRS, INT16_PAIRS = WordFormat("fp32", 1), WordFormat("bf16", 2), WordFormat("int16", 2)
INT8_QUADS, UINT8_QUADS = WordFormat("int8", 4), WordFormat("uint8", 4, offset=-0x7F7F7F80)

Put = Callable[[Int, Vec], None]


def _read(k: Builder, dtype: str, form: WordFormat) -> tuple[Gather, Pointer, Put]:
    move = k.arguments(Gather)

    def put(offset: Int, words: Vec) -> None:
        move.scratch.cast("int32")[offset] = words.binary("xor", form.offset)

    return move, move.source.cast(dtype), put


def _gather_channels(k: Builder, dtype: str, form: WordFormat) -> None:
    move, source, put = _read(k, dtype, form)
    block, fold = move.block, form.fold
    for is_interleaved in k.branch(k.equal(block.channel_stride, 1)):
        if is_interleaved:
            is_done = _gather_pictures(k, block, source, form, put)
            whole = joined(k, block._replace(rows=k.select(is_done, k.int(0), k.int(block.rows))), fold)
            for at, offset in vectors(k, whole, fold):
                (source + at.upcoming).prefetch()
                room = (whole.pixels - 1 - at.pixel) * whole.pixel_stride
                put(
                    offset,
                    form.of_adjacent(ragged.load_stored(source + at.tensor, k.lanes * fold, at.lanes, room)),
                )
            continue
        for is_narrow in k.branch(block.channels <= QUAD * fold) if k.lanes > QUAD else [True]:
            with k.loop(block.channels, step=k.lanes * fold) as channel:
                count, lanes = k.min(block.channels - channel, k.lanes * fold), QUAD if is_narrow else k.lanes
                planes = [
                    [
                        (channel + k.min(lane * fold + term, count - 1)) * block.channel_stride
                        for lane in range(lanes)
                    ]
                    for term in range(fold)
                ]
                mask = form.first_terms(k, count, fold)
                for by_quads in k.branch(k.equal(block.pixel_stride, 1) & (block.pixels >= QUAD)):
                    width = QUAD if by_quads else 1
                    _transpose(k, block, source, planes, form, width, mask, channel // fold, put)


def _gather_pictures(k: Builder, block: Block, source: Pointer, form: WordFormat, put: Put) -> Bool:
    """Grey and colour pixels, a whole vector of them at a time. Returns whether the block had such."""
    is_done = k.truth(False)
    for channels in (1, 3):
        words = -(-channels // form.fold)
        each, slots = k.lanes // words, words * form.fold
        is_dense = k.equal(block.pixel_stride, channels) & k.equal(block.scratch_pixel_stride, words)
        applies = is_dense & k.equal(block.channels, channels) & (block.pixels >= each)
        order = [
            i * channels + c if c < channels else each * channels for i in range(each) for c in range(slots)
        ]
        with k.when(applies), k.loop(block.rows) as row, k.loop(block.pixels, step=each) as pixel:
            pixel = k.min(pixel, block.pixels - each)  # the last vector overlaps the one before
            first = source + (row * block.row_stride + pixel * channels)
            (first + 2 * block.row_stride).prefetch()
            terms = first.load_stored(each * channels)
            put(
                row * block.scratch_row_stride + pixel * words,
                form.of_adjacent(terms.shuffle(order, terms.constant(0))),
            )
        is_done |= applies
    return is_done


def _gather_across(k: Builder, dtype: str, form: WordFormat) -> None:
    move, source, put = _read(k, dtype, form)
    block, fold = move.block, form.fold
    parts = [k.min(term, move.parts - 1) * move.part_stride for term in range(fold)]
    real = form.first_terms(k, move.parts, 0)
    for is_interleaved in k.branch(k.equal(block.channel_stride, 1)):
        if is_interleaved:
            whole = joined(k, block)
            for at, offset in vectors(k, whole):
                room = (whole.pixels - 1 - at.pixel) * whole.pixel_stride
                for part in parts:
                    (source + part + at.upcoming).prefetch()
                terms = [
                    ragged.load_stored(source + part + at.tensor, k.lanes, at.lanes, room) for part in parts
                ]
                put(offset, form.of_parts(terms).binary("and", real))
            continue
        has_words = (
            k.equal(move.part_stride, 1) & k.equal(move.parts, fold) & k.equal(block.pixel_stride, fold)
        )
        with k.loop(block.channels, step=k.lanes) as channel:
            count = k.min(block.channels - channel, k.lanes)
            lanes = [(channel + k.min(lane, count - 1)) * block.channel_stride for lane in range(k.lanes)]
            mask = k.select(k.first_lanes(count), real, real.constant(0))
            for is_wordwise in k.branch(has_words & (block.pixels >= QUAD)):
                if is_wordwise:
                    _transpose(k, block, source, [lanes], form, QUAD, mask, channel, put)
                    continue
                planes = [[part + lane for lane in lanes] for part in parts]
                for by_quads in k.branch(k.equal(block.pixel_stride, 1) & (block.pixels >= QUAD)):
                    _transpose(k, block, source, planes, form, QUAD if by_quads else 1, mask, channel, put)


def _transpose(
    k: Builder,
    block: Block,
    source: Pointer,
    planes: list[list[Int]],
    form: WordFormat,
    width: int,
    mask: Vec,
    first_word: Int,
    put: Put,
) -> None:
    """One vector of words for every pixel, `width` pixels at a time.

    `planes` has each lane's offset for each term, or only for the first where a word's terms are adjacent.
    """
    each = form.fold // len(planes)
    with k.loop(block.rows) as row, k.loop(block.pixels, step=width) as pixel:
        pixel = k.min(pixel, block.pixels - width)  # the last quad overlaps the one before
        first = source + (row * block.row_stride + pixel * block.pixel_stride)
        rows = []
        for i in range(width):
            parts = [
                concatenated([(first + at).load_stored(width * each) for at in plane[i::width]])
                for plane in planes
            ]
            rows.append(form.of_parts(parts) if each == 1 else form.of_adjacent(parts[0]))
        for i, words in enumerate(transposed(rows) if width == QUAD else rows):
            wide = words.shuffle([lane % words.lanes for lane in range(k.lanes)])
            place = first_word + row * block.scratch_row_stride + (pixel + i) * block.scratch_pixel_stride
            put(place, wide.binary("and", mask))
