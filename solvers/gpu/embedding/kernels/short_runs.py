"""Updating rows that few terms name: a few threads sum each one's gradients, in the terms' order."""

# ruff: noqa: RUF005
# mypy: disable-error-code="assignment, misc, var-annotated"

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.embedding.kernels.gradients import Gradients, load_terms, locate_terms
from solvers.gpu.embedding.kernels.optimizers import (
    Optimizer,
    Rows,
    advance_rowwise,
    load_state,
    locate_rows,
    squares_of,
    update_columns,
)
from solvers.gpu.embedding.kernels.runs import Runs
from solvers.gpu.embedding.kernels.tables import Tables, load_rows, table_of


@triton.jit
def _goes_on(
    gradients: Gradients, at: tl.tensor, keys: tl.tensor, active: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """Whether the `active` runs include these terms."""
    return tl.load(gradients.keys + at, active & (at < count), -1) == keys


@triton.jit
def _look_up(
    tables: Tables,
    gradients: Gradients,
    runs: Runs,
    optimizer: Optimizer,
    count: tl.tensor,
    at: tl.tensor,
    end: tl.tensor,
) -> tl.tuple:
    """Some runs' starts, whether they have a second term, their first terms and their `Rows`.

    The tuple is flat, as Triton 3.6 forgets names in a loop.
    """
    starts = tl.load(runs.starts + at, at < end, 0)
    keys = tl.load(gradients.keys + starts, at < end, 0)
    more = _goes_on(gradients, starts + 1, keys, at < end, count)
    values, scales = locate_terms(gradients, starts, at < end)
    rows = locate_rows(tables, optimizer, table_of(tables, keys), keys, at < end)
    return starts, more, values, scales, rows.keys, rows.dims, rows.weights, rows.state


@triton.jit
def update_short_runs(
    tables: Tables,
    gradients: Gradients,
    runs: Runs,
    optimizer: Optimizer,
    count: tl.tensor,
    turns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIECES: tl.constexpr,
    UNROLL: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One warp takes ROWS runs in step, for several turns, and looks up PREFETCH turns ahead.

    A row is held as a tuple of narrow pieces, so that each thread has many columns of one row only.
    """
    first, slots, lanes = tl.program_id(0) * turns * ROWS, tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    await_previous_kernel(OVERLAP)
    end = tl.minimum(tl.load(runs.size), first + turns * ROWS)
    if first >= end:
        return
    queue = ()
    for ahead in tl.static_range(PREFETCH):
        queue += (_look_up(tables, gradients, runs, optimizer, count, first + ahead * ROWS + slots, end),)
    for at in range(first, end, ROWS):
        found = queue[0] if PREFETCH else _look_up(tables, gradients, runs, optimizer, count, at + slots, end)
        starts, more, rows = found[0], found[1], Rows(*found[4:])
        weights, state, sums = (), (), ()
        for piece in tl.static_range(PIECES):
            columns = piece * COLUMNS + lanes
            weights += (load_rows(rows.weights, rows.dims, columns, "evict_first"),)
            state += (load_state(optimizer, rows, columns),)
            sums += (load_terms(found[2:4], rows.dims, columns),)
        if optimizer.name == "rowwise_adagrad":
            history = tl.load(rows.state, rows.dims > 0, 0)
        if PREFETCH:
            later = ()
            for ahead in tl.static_range(1, PREFETCH):
                later += (queue[ahead],)
            last = at + PREFETCH * ROWS + slots
            queue = later + (_look_up(tables, gradients, runs, optimizer, count, last, end),)

        done, unfinished = 1, tl.max(more.to(tl.int32))
        while unfinished > 0:
            terms, dims, added = (), (), ()
            for i in tl.static_range(UNROLL):
                terms += (locate_terms(gradients, starts + done + i, more & (starts + done + i < count)),)
                dims += (_goes_on(gradients, starts + done + i, rows.keys, more, count) * rows.dims,)
            done += UNROLL
            goes_on = _goes_on(gradients, starts + done, rows.keys, more, count)
            for piece in tl.static_range(PIECES):
                total = sums[piece]
                for i in tl.static_range(UNROLL):
                    total += load_terms(terms[i], dims[i], piece * COLUMNS + lanes)
                added += (total,)
            sums, unfinished = added, tl.max(goes_on.to(tl.int32))

        rates = optimizer.lr
        if optimizer.name == "rowwise_adagrad":
            squares = tl.zeros((ROWS, COLUMNS), tl.float32)
            for piece in tl.static_range(PIECES):
                squares += squares_of(optimizer, sums[piece], weights[piece])
            rates = advance_rowwise(optimizer, rows, history, squares)
        for piece in tl.static_range(PIECES):
            columns = piece * COLUMNS + lanes
            update_columns(optimizer, rows, columns, weights[piece], state[piece], sums[piece], rates)
