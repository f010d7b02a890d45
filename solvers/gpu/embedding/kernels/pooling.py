"""The forward pass of embedding tables, and the gradient of its per-sample weights."""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.embedding.kernels.tables import (
    Features,
    Tables,
    dim_of,
    load_rows,
    store_rows,
    table_of,
    weights_of,
)


@triton.jit
def pool_bags(
    tables: Tables,
    features: Features,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    out: tl.tensor,
    column_blocks: tl.tensor,
    MEAN: tl.constexpr,
    BAGS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program walks through some bags of one feature in step, for one block of columns."""
    tile, tiles = tl.program_id(0) // column_blocks, (features.batch - 1) // BAGS + 1
    first_column = tl.program_id(0) % column_blocks * COLUMNS
    feature, samples = tile // tiles, tile % tiles * BAGS + tl.arange(0, BAGS)
    await_previous_kernel(OVERLAP)
    table = tl.load(features.tables + feature)
    dim = dim_of(tables, table)
    if first_column < dim:
        columns, weights = first_column + tl.arange(0, COLUMNS), weights_of(tables, table)
        present = samples < features.batch
        bags = offsets + feature * features.batch + samples
        starts = tl.load(bags, present, 0)
        lengths = tl.load(bags + 1, present, 0) - starts
        sums = tl.zeros((BAGS, COLUMNS), tl.float32)
        for done in range(0, tl.max(lengths), UNROLL):
            rows, values = (), ()
            for i in tl.static_range(UNROLL):
                rows += (tl.load(indices + starts + done + i, done + i < lengths, -1).to(tl.int64),)
            for i in tl.static_range(UNROLL):
                values += (load_rows(weights + rows[i] * dim, (rows[i] >= 0) * dim, columns),)
            for i in tl.static_range(UNROLL):
                scales = 1.0
                if sample_weights is not None:
                    scales = tl.load(sample_weights + starts + done + i, rows[i] >= 0, 0)[:, None]
                sums += values[i] * scales
        if MEAN:
            sums /= tl.maximum(lengths, 1).to(tl.float32)[:, None]
        places = samples * tl.load(features.columns + features.size) + tl.load(features.columns + feature)
        store_rows(out + places * tables.vector, present * dim, columns, sums)


@triton.jit
def sample_weight_gradients(
    tables: Tables,
    keys: tl.tensor,
    places: tl.tensor,
    grad_output: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each index's row times its bag's gradient. `keys` and `places` are the terms, unsorted."""
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    await_previous_kernel(OVERLAP)
    if tl.program_id(0) * ROWS >= count:
        return
    pruned = tl.load(tables.first_keys + tables.size)
    key = tl.load(keys + at)
    table = table_of(tables, key)
    dims = (key < pruned) * dim_of(tables, table)
    weights = weights_of(tables, table) + (key - tl.load(tables.first_keys + table)) * dims
    gradients = grad_output + tl.load(places + at).to(tl.int64) * tables.vector
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_column in range(0, tl.max(dims), COLUMNS):
        columns = first_column + tl.arange(0, COLUMNS)
        sums += load_rows(weights, dims, columns) * load_rows(gradients, dims, columns)
    tl.store(out + at, tl.sum(sums, 1), at < count)
