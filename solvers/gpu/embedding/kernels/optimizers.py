"""One step of an optimiser on a tile of rows, given their summed gradients."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.embedding.kernels.tables import (
    Tables,
    dim_of,
    load_rows,
    state_of,
    store_rows,
    weights_of,
)


class Optimizer(NamedTuple):
    lr: Any
    eps: Any
    weight_decay: Any
    seed: Any
    name: Any  # a constant, like the rest
    decay_mode: Any
    stochastic: Any


class Rows(NamedTuple):
    """Each field has an entry for each row of a tile."""

    keys: Any
    dims: Any  # 0 where the tile has no row
    weights: Any
    state: Any


@triton.jit
def locate_rows(
    tables: Tables, optimizer: Optimizer, table: tl.tensor, keys: tl.tensor, present: tl.tensor
) -> Rows:
    row = keys - tl.load(tables.first_keys + table)
    dims = dim_of(tables, table)
    weights = weights_of(tables, table) + row * dims
    if optimizer.name == "sgd":
        state = weights  # never used
    elif optimizer.name == "adagrad":
        state = state_of(tables, table) + row * dims
    else:
        state = state_of(tables, table) + row
    return Rows(keys, present * dims, weights, state)


@triton.jit
def load_state(optimizer: Optimizer, rows: Rows, columns: tl.tensor) -> tl.tensor:
    """What plain Adagrad keeps for these columns."""
    if optimizer.name == "adagrad":
        return load_rows(rows.state, rows.dims, columns, "evict_first")
    else:
        return 0.0


@triton.jit
def squares_of(optimizer: Optimizer, gradients: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """What row-wise Adagrad averages over a row."""
    if optimizer.decay_mode == "l2":
        gradients += optimizer.weight_decay * weights
    return gradients * gradients


@triton.jit
def advance_rowwise(optimizer: Optimizer, rows: Rows, history: tl.tensor, squares: tl.tensor) -> tl.tensor:
    """Stores each row's new state, and returns its learning rate."""
    history += tl.sum(squares, 1) / rows.dims.to(tl.float32)
    tl.store(rows.state, history, rows.dims > 0)
    return (optimizer.lr / (tl.sqrt(history) + optimizer.eps))[:, None]


@triton.jit
def update_columns(
    optimizer: Optimizer,
    rows: Rows,
    columns: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    gradients: tl.tensor,
    rates: tl.tensor,
) -> None:
    """`state` is from `load_state`; `rates` is from `advance_rowwise`, or else the plain learning rate."""
    if optimizer.name == "adagrad":
        state += gradients * gradients
        store_rows(rows.state, rows.dims, columns, state, "evict_first")
        gradients /= tl.sqrt(state) + optimizer.eps
    if optimizer.decay_mode == "l2":
        weights *= 1 - rates * optimizer.weight_decay
    if optimizer.decay_mode == "decouple":
        weights *= 1 - optimizer.lr * optimizer.weight_decay
    weights -= rates * gradients
    if optimizer.stochastic:
        weights = _round_stochastically(weights, optimizer.seed, rows.keys, columns)
    store_rows(rows.weights, rows.dims, columns, weights, "evict_first")


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser."""
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@triton.jit
def _absorb(word: tl.tensor, number: tl.tensor) -> tl.tensor:
    number = tl.cast(number, tl.int64)
    return _mix(_mix(word ^ number.to(tl.uint32)) ^ (number >> 32).to(tl.uint32))


@triton.jit
def _round_stochastically(
    values: tl.tensor, seed: tl.tensor, keys: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """To fp32 values that fp16 holds exactly. The noise depends on no config."""
    bits = values.to(tl.uint32, bitcast=True)
    of_row = _absorb(_absorb(tl.full((), 0x9E3779B9, tl.uint32), seed), keys)
    noise = _mix(_mix(of_row[:, None] + columns.to(tl.uint32)[None, :]) ^ bits) >> 19
    sign, magnitude = bits & 0x80000000, bits & 0x7FFFFFFF
    normal = ((magnitude + noise) >> 13 << 13).to(tl.float32, bitcast=True)
    # Among fp16's subnormals the spacing is fixed, so the noise is a fraction of that.
    subnormal = tl.floor(tl.abs(values) * 2.0**24 + noise.to(tl.float32) * 2.0**-13) * 2.0**-24
    rounded = tl.where(tl.abs(values) < 2.0**-14, subnormal, tl.minimum(normal, 65504.0))
    signed = (rounded.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    return tl.where(magnitude < 0x7F800000, signed, values)
