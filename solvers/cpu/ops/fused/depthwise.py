"""The depthwise layer of a chain, on one padded block of 16 channels."""

from __future__ import annotations

from typing import NamedTuple

from miopen_py.internal import Term
from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.ops.fused import product
from solvers.cpu.ops.fused.product import BLOCK, Activation


class Depthwise(NamedTuple):
    """One vector of channels. Pixels lie 16 elements apart, and pitches count elements."""

    source: Pointer
    row_step: Index  # between the first taps of successive rows of the result
    tap_step: Index  # between the filter's rows
    filter_rows: Index
    weights: Pointer  # the bias, and then each tap
    constants: Pointer
    out: Pointer
    out_pitch: Index
    rows: Index
    columns: Index


def depthwise_routine(taps: int, stride: int, dilation: int, activation: Term | None) -> Routine:
    """The first three are those along a row, where neighbours share their loads."""
    return routine(_slide, taps, stride, dilation, product.compiled(activation))


def _slide(k: Builder, taps: int, stride: int, dilation: int, activation: Activation) -> None:
    p = k.arguments(Depthwise)
    activate, bias = product.activator(k, activation, p.constants), p.weights.load()
    lengths = (14, 7, 4, 1) if k.isa.registers >= 32 else (7, 4, 1)
    with k.loop(p.rows) as row:
        column = Variable(k.int(0))
        with k.while_(lambda: column.value < p.columns):
            for length in product.tile_lengths(k, lengths, p.columns, p.columns - column.value):
                first = k.min(column.value, p.columns - length)
                column.value += length
                sums = [Variable(bias) for _ in range(length)]
                with k.loop(k.max(p.filter_rows, 1)) as tap_row:
                    line = (
                        p.source + (row * p.row_step + tap_row * p.tap_step + first * (stride * BLOCK))
                    ).opaque()
                    weights = [p.weights[(tap_row * taps + 1 + tap) * BLOCK] for tap in range(taps)]
                    for position in range((length - 1) * stride + (taps - 1) * dilation + 1):
                        value = line[position * BLOCK]
                        for tap, weight in enumerate(weights):
                            output, between = divmod(position - tap * dilation, stride)
                            if not between and 0 <= output < length:
                                sums[output].value += value * weight
                out = p.out + (row * p.out_pitch + first * BLOCK)
                for output, total in enumerate(sums):
                    out[output * BLOCK] = activate(total.value)
