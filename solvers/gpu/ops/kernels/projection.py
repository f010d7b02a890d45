"""A matrix product whose left operand is gathered from several tensors and transformed in registers."""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.arithmetic import multiply_add
from solvers.gpu.conv.kernels.indexing import Divisor, divide
from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.ops.kernels.terms import evaluate

VECTOR = tl.constexpr(8)  # elements: every part's address, pitch and width are multiples of it


class Source(NamedTuple):
    """One input. It starts a step of its own, so its last step may be short."""

    data: Any
    pitch: Any
    first_step: Any
    first_channel: Any


@triton.jit
def settled(sums: tl.tensor, WANTED: tl.constexpr) -> tl.tensor:
    """A use of a product's sums, which makes it end here.

    On sm_90, a loop's next step may else overwrite the registers that it still reads (triton#9433).
    """
    if WANTED:
        sums = tl.inline_asm_elementwise("", "=r,0", [sums], tl.float32, True, 1)
    return sums


@triton.jit
def _directory(sources: tl.tuple, first_row: tl.tensor, steps: tl.tensor, c: tl.tensor) -> tl.tuple:
    """A lane for each input: where the tile's rows start, from the first input on, and what it spans."""
    lane = tl.arange(0, len(sources))
    address = tl.zeros((len(sources),), tl.int64)
    pitch = tl.zeros_like(lane)
    first_step, first_channel, end_step, end_channel = pitch, pitch, pitch + steps, pitch + c
    for i in tl.static_range(len(sources)):
        address = tl.where(lane == i, sources[i].data.to(tl.int64), address)
        pitch = tl.where(lane == i, sources[i].pitch, pitch)
        first_step = tl.where(lane == i, sources[i].first_step, first_step)
        first_channel = tl.where(lane == i, sources[i].first_channel, first_channel)
        end_step = tl.where(lane == i - 1, sources[i].first_step, end_step)
        end_channel = tl.where(lane == i - 1, sources[i].first_channel, end_channel)
    start = ((address - sources[0].data.to(tl.int64)) >> 1) + first_row * pitch
    return (
        start.to(tl.int32),
        (start >> 32).to(tl.int32),
        pitch,
        first_step,
        first_channel,
        end_step,
        end_channel,
    )


@triton.jit
def _look_up(directory: tl.tuple, step: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tuple:
    """A step's offset, pitch and first channel, and where its input's channels end.

    Each is a sum over a warp's lanes, which is one instruction at 32 bits.
    """
    low, high, pitch, first_step, first_channel, end_step, end_channel = directory
    own = (first_step <= step) & (step < end_step)
    start = (tl.sum(tl.where(own, high, 0)).to(tl.int64) << 32) | tl.sum(tl.where(own, low, 0)).to(tl.uint32)
    column = tl.sum(tl.where(own, step - first_step, 0)) * BLOCK_K
    return (
        tl.multiple_of(start + column, VECTOR),
        tl.multiple_of(tl.sum(tl.where(own, pitch, 0)) // VECTOR * VECTOR, VECTOR),
        tl.multiple_of(tl.sum(tl.where(own, first_channel, 0)) + column, VECTOR),
        tl.multiple_of(tl.sum(tl.where(own, end_channel, 0)) // VECTOR * VECTOR, VECTOR),
    )


@triton.jit
def project(
    sources: tl.tuple,
    weights: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    before: tl.tuple,
    activation: tl.tuple,
    column_blocks: Divisor,
    row_blocks: Divisor,
    rows: int,
    c: int,
    k: int,
    steps: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr,
    SETTLE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The rows come in runs of `rows` that share a gate, and no tile spans two.

    RAGGED says that some step is short. Programs go from the end, which the cache still holds.
    """
    rest, column_block = divide(tl.num_programs(0) - 1 - tl.program_id(0), column_blocks)
    run, row_block = divide(rest, row_blocks)
    first_row = run.to(tl.int64) * rows + row_block * BLOCK_M
    row, depth = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_K)
    column = column_block * BLOCK_N + tl.arange(0, BLOCK_N)
    has_row, has_column = row < rows - row_block * BLOCK_M, column < k
    if len(sources) > 1:
        directory = _directory(sources, first_row, steps, c)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    await_previous_kernel(OVERLAP)
    for step in tl.range(steps):
        if len(sources) > 1:
            start, pitch, first, end = _look_up(directory, step, BLOCK_K)
        else:
            pitch, first, end = sources[0].pitch, step * BLOCK_K, c
            start = first_row * pitch + first
        channel = first + depth
        present = channel < end if RAGGED else tl.full((BLOCK_K,), True, tl.int1)
        loaded = tl.load(
            sources[0].data + start + (row * pitch + depth[None, :]), has_row & present[None, :], 0.0
        )
        filters = tl.load(
            weights + (column[None, :] * c + channel[:, None]), has_column[None, :] & present[:, None], 0.0
        )
        values = loaded.to(tl.float32)
        if scales is not None:
            values = values * tl.load(scales + channel, present, 0.0)[None, :]
            values += tl.load(shifts + channel, present, 0.0)[None, :]
        values = evaluate((values,), before)
        if gate is not None:
            values *= tl.load(gate + run * c + channel, present, 0.0).to(tl.float32)[None, :]
        if RAGGED and len(before) > 0:
            values = tl.where(present[None, :], values, 0.0)
        sums = settled(multiply_add(values.to(loaded.dtype), filters, sums, "ieee"), SETTLE and OVERLAP)

    places, mask = first_row * k + (row * k + column[None, :]), has_row & has_column[None, :]
    sums += tl.load(bias + column, has_column)[None, :]
    if residual is not None:
        sums += tl.load(residual + places, mask).to(tl.float32)
    tl.store(result + places, evaluate((sums,), activation).to(result.dtype.element_ty), mask)
