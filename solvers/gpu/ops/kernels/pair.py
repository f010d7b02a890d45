"""Two matrix products in a row. A block of the first one's columns is the second one's depth."""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.arithmetic import multiply_add
from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.ops.kernels.projection import settled
from solvers.gpu.ops.kernels.terms import evaluate


@triton.jit
def _piece(pieces: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    """Its columns."""
    columns = tl.arange(0, pieces[INDEX])
    if INDEX > 0:
        columns += pieces[0]
    return columns


@triton.jit
def multiply_pair(
    source: tl.tensor,
    first_weights: tl.tensor,
    first_bias: tl.tensor,
    shortcut: tl.tensor,
    between: tl.tuple,
    wide: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    activation: tl.tuple,
    result: tl.tensor,
    rows: int,
    c: int,
    hidden: int,
    k: int,
    source_pieces: tl.tuple,
    result_pieces: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    STAGES: tl.constexpr,
    SETTLE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program has whole rows, each in one or two pieces whose widths are constant powers of two.

    Programs go from the end, which the cache still holds.
    """
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M
    row = tl.arange(0, BLOCK_M)[:, None]
    has_row, first_row = row < rows - first_row, first_row.to(tl.int64)
    await_previous_kernel(OVERLAP)
    inputs, sums = (), ()
    for i in tl.static_range(len(source_pieces)):
        channel = _piece(source_pieces, i)[None, :]
        inputs += (tl.load(source + first_row * c + (row * c + channel), has_row & (channel < c), 0.0),)
    for i in tl.static_range(len(result_pieces)):
        sums += (tl.zeros((BLOCK_M, result_pieces[i]), tl.float32),)

    for start in tl.range(0, hidden, BLOCK_H, num_stages=STAGES):
        unit = start + tl.arange(0, BLOCK_H)
        present, values = unit < hidden, tl.zeros((BLOCK_M, BLOCK_H), tl.float32)
        for i in tl.static_range(len(source_pieces)):
            depth = _piece(source_pieces, i)[:, None]
            filters = tl.load(
                first_weights + (unit[None, :] * c + depth), present[None, :] & (depth < c), 0.0
            )
            values = multiply_add(inputs[i], filters, values, "ieee")
        values += tl.load(first_bias + unit, present, 0.0)[None, :]
        places, mask = row * hidden + unit[None, :], has_row & present[None, :]
        if shortcut is not None:
            values += tl.load(shortcut + first_row * hidden + places, mask, 0.0).to(tl.float32)
        rounded = evaluate((values,), between).to(source.dtype.element_ty)
        if wide is not None:
            tl.store(wide + first_row * hidden + places, rounded, mask)
        updated = ()
        for i in tl.static_range(len(result_pieces)):
            output = _piece(result_pieces, i)[None, :]
            second = tl.load(
                weights + (output * hidden + unit[:, None]), present[:, None] & (output < k), 0.0
            )
            updated += (settled(multiply_add(rounded, second, sums[i], "ieee"), SETTLE and OVERLAP),)
        sums = updated

    for i in tl.static_range(len(result_pieces)):
        column = _piece(result_pieces, i)[None, :]
        offsets, stored = first_row * k + (row * k + column), has_row & (column < k)
        totals = sums[i] + tl.load(bias + column, column < k)
        if residual is not None:
            totals += tl.load(residual + offsets, stored).to(tl.float32)
        tl.store(result + offsets, evaluate((totals,), activation).to(result.dtype.element_ty), stored)
