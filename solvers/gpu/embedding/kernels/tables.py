"""Finding rows among many tables.

A row's *key* is its number when all tables are laid end to end. Widths and offsets are stored in vectors
of `Tables.vector` elements, so that multiplying them back tells the compiler how they are aligned.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.memory import await_previous_kernel

_ANY_EVICTION = tl.constexpr("")


class Tables(NamedTuple):
    size: int
    size_bits: int  # of the last table's number
    first_keys: Any  # of each table, and then the key of pruned rows
    widths: Any
    addresses: Any  # of every table's weights, then of their state
    half: Any  # a constant: whether the weights are fp16
    vector: Any  # a constant
    dim: Any  # a constant: that of every table, or 0 if it must be looked up


class Features(NamedTuple):
    size: int
    batch: int
    tables: Any
    first_keys: Any  # of its table
    columns: Any  # where each starts in a row of the output, and then that row's width


@triton.jit
def dim_of(tables: Tables, table: tl.tensor) -> tl.tensor:
    if tables.dim:
        return tl.full(table.shape, tables.dim, tl.int32)
    else:
        return tl.load(tables.widths + table).to(tl.int32) * tables.vector


@triton.jit
def weights_of(tables: Tables, table: tl.tensor) -> tl.tensor:
    address = tl.load(tables.addresses + table)
    return tl.multiple_of(address.to(tl.pointer_type(tl.float16 if tables.half else tl.float32)), 16)


@triton.jit
def state_of(tables: Tables, table: tl.tensor) -> tl.tensor:
    address = tl.load(tables.addresses + tables.size + table)
    return tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)


@triton.jit
def table_of(tables: Tables, keys: tl.tensor) -> tl.tensor:
    """By a `for` loop, since the compiler cannot lay the result of a `while` out as its users want it."""
    found = tl.zeros_like(keys).to(tl.int32)
    for done in range(tables.size_bits):
        probe = tl.minimum(found + (1 << tables.size_bits - 1 - done), tables.size - 1)
        found = tl.where(tl.load(tables.first_keys + probe) <= keys, probe, found)
    return found


@triton.jit
def load_rows(
    starts: tl.tensor, lengths: tl.tensor, columns: tl.tensor, POLICY: tl.constexpr = _ANY_EVICTION
) -> tl.tensor:
    """Some columns of the rows that start at these pointers, in fp32; zero past each row's length."""
    mask = columns[None, :] < lengths[:, None]
    return tl.load(starts[:, None] + columns[None, :], mask, 0, eviction_policy=POLICY).to(tl.float32)


@triton.jit
def store_rows(
    starts: tl.tensor,
    lengths: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    POLICY: tl.constexpr = _ANY_EVICTION,
) -> None:
    mask = columns[None, :] < lengths[:, None]
    values = values.to(starts.dtype.element_ty)
    tl.store(starts[:, None] + columns[None, :], values, mask, eviction_policy=POLICY)


@triton.jit
def record_addresses(arrays: tl.tuple, addresses: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Tables may move between calls, and a launch is cheaper than a copy from the host."""
    await_previous_kernel(OVERLAP)
    for i in tl.static_range(len(arrays)):
        tl.store(addresses + i, arrays[i].to(tl.int64))
