"""What an embedding kernel is told: the problem's sizes once, and the arrays at each call."""

from __future__ import annotations

import itertools
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import miopen_py as mi
from solvers.cpu.jit import records
from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.program import address_of
from solvers.cpu.jit.records import Table, Task
from solvers.cpu.jit.values import Int, Vec


class Sizes(NamedTuple):
    """A row's key is its number among the rows of all tables. `pruned_key` comes after them all."""

    batch: int
    features: int
    tables: int
    total_dim: int
    pruned_key: int
    gradient_bits: int  # of a position in grad_output
    table_of: Table  # by feature
    column_of: Table  # by feature
    dim_of: Table  # by table
    first_key_of: Table  # by table, and one more

    @classmethod
    def of(cls, problem: mi.EmbeddingProblem) -> Sizes:
        rows, dims = zip(*problem.tables, strict=True)
        counts = problem.batch, problem.feature_count, len(rows), problem.total_dim, sum(rows)
        first_keys = itertools.accumulate(rows, initial=0)
        return cls._make(
            [
                *counts,
                gradient_bits(problem),
                *map(Table, (problem.feature_table_map, problem.columns, dims, first_keys)),
            ]
        )


def scaling_of(problem: mi.EmbeddingProblem) -> str:
    return "weighted" if problem.weighted else "mean" if problem.pooling == "mean" else "none"


def gradient_bits(problem: mi.EmbeddingProblem) -> int:
    return (problem.batch * problem.total_dim).bit_length()


class Call(NamedTuple):
    """The words of one call. The address of each table's weights follows, then that of its state."""

    indices: Pointer
    index_bytes: Int
    index_count: Int
    offsets: Table
    sample_weights: Pointer
    out: Pointer
    workspace: Pointer
    grad_output: Pointer
    seed: Int
    lr: Int  # these three are the bits of fp32 numbers
    eps: Int
    weight_decay: Int

    @classmethod
    def of(cls, task: Task) -> Call:
        return records.read(task.buffers, cls)

    def index_at(self, k: Builder, position: Index) -> Int:
        """The branch is always predicted, and lets one kernel serve both types of index."""
        index = Variable(k.int(0))
        for is_wide in k.branch(self.index_bytes > 4):
            narrow = self.indices.cast("int32") + position
            index.value = self.indices.word(position) if is_wide else narrow.load(1).as_int()
        return index.value


_CALL = struct.Struct("9Qf4xf4xf4x")


def call_words(
    weights: Sequence[np.ndarray],
    indices: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray | None = None,
    workspace: np.ndarray | None = None,
    per_sample_weights: np.ndarray | None = None,
    grad_output: np.ndarray | None = None,
    state: Sequence[np.ndarray] = (),
    seed: int = 0,
    lr: float = 0.0,
    eps: float = 0.0,
    weight_decay: float = 0.0,
) -> array[int]:
    packed = _CALL.pack(
        address_of(indices),
        indices.itemsize,
        len(indices),
        address_of(offsets),
        0 if per_sample_weights is None else address_of(per_sample_weights),
        0 if out is None else address_of(out),
        0 if workspace is None else address_of(workspace),
        0 if grad_output is None else address_of(grad_output),
        seed,
        lr,
        eps,
        weight_decay,
    )
    words = array("q", packed)
    words.extend(map(address_of, (*weights, *state)))
    return words


def weights_of(task: Task, table: Int, dtype: str) -> Pointer:
    return task.buffer(table + len(Call._fields), dtype)


def state_of(task: Task, table: Int, sizes: Sizes) -> Pointer:
    return task.buffer(table + sizes.tables + len(Call._fields))


def number_from_bits(bits: Int) -> Vec:
    return bits.as_vector().convert("trunc", "i32").convert("bitcast", "float")
