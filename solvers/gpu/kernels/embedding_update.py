"""Summing each run's gradients in a fixed order, and updating its row once.

A row is read once and a gradient many times, so the cache is asked to keep the gradients.
"""

# ruff: noqa: RUF005
# mypy: disable-error-code="assignment, misc, var-annotated"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.kernels.embedding_optimizers import (
    Optimizer,
    Rows,
    advance_rowwise,
    load_state,
    locate_rows,
    squares_of,
    update_columns,
)
from solvers.gpu.kernels.embedding_runs import Runs, run_lengths
from solvers.gpu.kernels.embedding_tables import Tables, dim_of, load_rows, table_of
from solvers.gpu.kernels.memory import await_previous_kernel


class Gradients(NamedTuple):
    grad_output: Any
    keys: Any  # with the next two, the sorted `Terms`
    places: Any
    scales: Any
    vector: Any  # a constant


class Chunks(NamedTuple):
    """The sorted terms, cut at fixed places. A chunk that lies wholly in one run is summed ahead of it."""

    sums: Any
    width: int  # of a row of sums, in vectors
    length: Any  # a constant


@triton.jit
def _term(gradients: Gradients, at: tl.tensor, present: tl.tensor) -> tl.tuple:
    """Where some terms' gradients start, and their scales."""
    places = tl.load(gradients.places + at, present, 0).to(tl.int64)
    scales = 1.0
    if gradients.scales is not None:
        scales = tl.load(gradients.scales + at, present, 0)[:, None]
    return gradients.grad_output + places * gradients.vector, scales


@triton.jit
def _sum_terms(
    gradients: Gradients,
    start: tl.tensor,
    end: tl.tensor,
    dim: tl.tensor,
    columns: tl.tensor,
    sums: tl.tensor,
) -> tl.tensor:
    """Adds a range of terms to a tile, which takes one in each of its rows at a time."""
    for first in range(start, end, sums.shape[0]):
        at = first + tl.arange(0, sums.shape[0])
        starts, scales = _term(gradients, at, at < end)
        sums += load_rows(starts, (at < end) * dim, columns, "evict_last") * scales
    return sums


@triton.jit
def prepare_long_runs(
    tables: Tables,
    gradients: Gradients,
    chunks: Chunks,
    runs: Runs,
    count: tl.tensor,
    half_span: tl.tensor,
    RUNS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Finds their lengths, and sums their chunks. `half_span` is a power of two, at least half of `count`."""
    await_previous_kernel(OVERLAP)
    run_count = tl.load(runs.size)
    for first in range(tl.program_id(0) * RUNS, run_count, tl.num_programs(0) * RUNS):
        at = first + tl.arange(0, RUNS)
        starts = tl.load(runs.starts + at, at < run_count, 0)
        keys = tl.load(gradients.keys + starts)
        lengths = run_lengths(gradients.keys, starts, keys, count - starts, half_span)
        tl.store(runs.lengths + at, lengths, at < run_count)
    if chunks is not None:
        for chunk in range(tl.program_id(0), (run_count > 0) * count // chunks.length, tl.num_programs(0)):
            _sum_chunk(tables, gradients, chunks, chunk, TERMS, COLUMNS)


@triton.jit
def _sum_chunk(
    tables: Tables,
    gradients: Gradients,
    chunks: Chunks,
    chunk: tl.tensor,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start, end = chunk * chunks.length, (chunk + 1) * chunks.length
    key = tl.load(gradients.keys + start)
    if (key == tl.load(gradients.keys + end - 1)) & (key < tl.load(tables.first_keys + tables.size)):
        dim = dim_of(tables, table_of(tables, key))
        result = chunks.sums + tl.cast(chunk, tl.int64) * chunks.width * tables.vector
        for first_column in range(0, dim, COLUMNS):
            columns = first_column + tl.arange(0, COLUMNS)
            sums = _sum_terms(gradients, start, end, dim, columns, tl.zeros((TERMS, COLUMNS), tl.float32))
            tl.store(result + columns, tl.sum(sums, 0), columns < dim)


@triton.jit
def _sum_run(
    gradients: Gradients,
    chunks: Chunks,
    start: tl.tensor,
    end: tl.tensor,
    dim: tl.tensor,
    columns: tl.tensor,
    TERMS: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((TERMS, columns.shape[0]), tl.float32)
    if chunks is not None:
        first, last = tl.cdiv(start, chunks.length), end // chunks.length
        if first < last:
            sums = _sum_terms(gradients, start, first * chunks.length, dim, columns, sums)
            for chunk in range(first, last, TERMS):
                at = chunk + tl.arange(0, TERMS)
                starts = chunks.sums + at.to(tl.int64) * chunks.width * gradients.vector
                sums += load_rows(starts, (at < last) * dim, columns)
            start = last * chunks.length
    return tl.sum(_sum_terms(gradients, start, end, dim, columns, sums), 0, keep_dims=True)


@triton.jit
def update_long_runs(
    tables: Tables,
    gradients: Gradients,
    chunks: Chunks,
    runs: Runs,
    optimizer: Optimizer,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one run at a time, of any length and width.

    Several warps hold copies of the row, hence the barriers between reading and writing it.
    """
    await_previous_kernel(OVERLAP)
    rowwise: tl.constexpr = optimizer.name == "rowwise_adagrad"
    for run in range(tl.program_id(0), tl.load(runs.size), tl.num_programs(0)):
        start = tl.load(runs.starts + run)
        end = start + tl.load(runs.lengths + run)
        table, one = tl.load(runs.tables + run), tl.arange(0, 1)
        dim = dim_of(tables, table)
        rows = locate_rows(tables, optimizer, table + one, tl.load(gradients.keys + start + one), 1)
        sums = tl.zeros((1, COLUMNS), tl.float32)
        rates = optimizer.lr
        if rowwise:
            history, squares = tl.load(rows.state), tl.zeros((1, COLUMNS), tl.float32)
            for first_column in range(0, dim, COLUMNS):
                columns = first_column + tl.arange(0, COLUMNS)
                weights = load_rows(rows.weights, rows.dims, columns)
                sums = _sum_run(gradients, chunks, start, end, dim, columns, TERMS)
                squares += squares_of(optimizer, sums, weights)
            tl.debug_barrier()
            rates = advance_rowwise(optimizer, rows, history, squares)
        for first_column in range(0, dim, COLUMNS):
            columns = first_column + tl.arange(0, COLUMNS)
            weights = load_rows(rows.weights, rows.dims, columns)
            state = load_state(optimizer, rows, columns)
            if dim > (COLUMNS if rowwise else 0):  # else the pass above has left them
                sums = _sum_run(gradients, chunks, start, end, dim, columns, TERMS)
            tl.debug_barrier()
            update_columns(optimizer, rows, columns, weights, state, sums, rates)


@triton.jit
def _look_up(
    tables: Tables, gradients: Gradients, runs: Runs, optimizer: Optimizer, at: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """The first terms of some runs, then their `Rows`: flat, as Triton 3.6 forgets names in a loop."""
    starts, lengths = tl.load(runs.starts + at, at < end, 0), tl.load(runs.lengths + at, at < end, 0)
    keys = tl.load(gradients.keys + starts, at < end, 0)
    values, scales = _term(gradients, starts, at < end)
    rows = locate_rows(tables, optimizer, tl.load(runs.tables + at, at < end, 0), keys, at < end)
    return starts, lengths, values, scales, rows.keys, rows.dims, rows.weights, rows.state


@triton.jit
def update_short_runs(
    tables: Tables,
    gradients: Gradients,
    runs: Runs,
    optimizer: Optimizer,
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
        queue += (_look_up(tables, gradients, runs, optimizer, first + ahead * ROWS + slots, end),)
    for at in range(first, end, ROWS):
        found = queue[0] if PREFETCH else _look_up(tables, gradients, runs, optimizer, at + slots, end)
        starts, lengths, first_values, first_scales = found[:4]
        rows = Rows(*found[4:])
        weights, state, sums = (), (), ()
        for piece in tl.static_range(PIECES):
            columns = piece * COLUMNS + lanes
            weights += (load_rows(rows.weights, rows.dims, columns, "evict_first"),)
            state += (load_state(optimizer, rows, columns),)
            sums += (load_rows(first_values, rows.dims, columns, "evict_last") * first_scales,)
        if optimizer.name == "rowwise_adagrad":
            history = tl.load(rows.state, rows.dims > 0, 0)
        if PREFETCH:
            later = ()
            for ahead in tl.static_range(1, PREFETCH):
                later += (queue[ahead],)
            last = at + PREFETCH * ROWS + slots
            queue = later + (_look_up(tables, gradients, runs, optimizer, last, end),)

        # Not a `for`: Triton 3.6 stops updating a queued value that only bounds one.
        done, longest = 1, tl.max(lengths)
        while done < longest:
            terms, added = (), ()
            for i in tl.static_range(UNROLL):
                terms += (_term(gradients, starts + done + i, done + i < lengths),)
            for piece in tl.static_range(PIECES):
                total, columns = sums[piece], piece * COLUMNS + lanes
                for i in tl.static_range(UNROLL):
                    dims = (done + i < lengths) * rows.dims
                    total += load_rows(terms[i][0], dims, columns, "evict_last") * terms[i][1]
                added += (total,)
            sums = added
            done += UNROLL

        rates = optimizer.lr
        if optimizer.name == "rowwise_adagrad":
            squares = tl.zeros((ROWS, COLUMNS), tl.float32)
            for piece in tl.static_range(PIECES):
                squares += squares_of(optimizer, sums[piece], weights[piece])
            rates = advance_rowwise(optimizer, rows, history, squares)
        for piece in tl.static_range(PIECES):
            columns = piece * COLUMNS + lanes
            update_columns(optimizer, rows, columns, weights[piece], state[piece], sums[piece], rates)
