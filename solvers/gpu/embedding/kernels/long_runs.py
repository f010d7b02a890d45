"""Updating rows that many terms name: a program sums each one's gradients, in a fixed order."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.embedding.kernels.gradients import Gradients, load_terms, locate_terms
from solvers.gpu.embedding.kernels.optimizers import (
    Optimizer,
    advance_rowwise,
    load_state,
    locate_rows,
    squares_of,
    update_columns,
)
from solvers.gpu.embedding.kernels.runs import Runs
from solvers.gpu.embedding.kernels.tables import Tables, dim_of, load_rows, table_of


class Chunks(NamedTuple):
    """The sorted terms, cut at fixed places. A chunk that lies wholly in one run is summed ahead of it."""

    sums: Any
    width: int  # of a row of sums, in vectors
    length: Any  # a constant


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
        sums += load_terms(locate_terms(gradients, at, at < end), (at < end) * dim, columns)
    return sums


@triton.jit
def _run_lengths(keys: tl.tensor, starts: tl.tensor, count: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Up to twice `step`, which is a power of two."""
    key, lengths = tl.load(keys + starts), tl.full(starts.shape, 1, tl.int32)
    step = tl.cast(step, tl.int32)
    while step > 0:
        same = tl.load(keys + starts + lengths + step - 1, step <= count - starts - lengths, -1) == key
        lengths += tl.where(same, step, 0)
        step //= 2
    return lengths


@triton.jit
def prepare_long_runs(
    tables: Tables,
    gradients: Gradients,
    chunks: Chunks,
    runs: Runs,
    lengths: tl.tensor,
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
        tl.store(lengths + at, _run_lengths(gradients.keys, starts, count, half_span), at < run_count)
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
    lengths: tl.tensor,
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
        end = start + tl.load(lengths + run)
        key, one = tl.load(gradients.keys + start), tl.arange(0, 1)
        table = table_of(tables, key)
        dim, rows = dim_of(tables, table), locate_rows(tables, optimizer, table + one, key + one, 1)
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
