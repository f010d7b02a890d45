"""What a call gives to the embedding kernels: its buffers, its numbers, and the problem's constants."""

import itertools
import math
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

import miopen_py as mi
from solvers.gpu.conv.planning.views import round_up
from solvers.gpu.device.launch import Fixed, Launch, Pointer, Scalar
from solvers.gpu.embedding.kernels.tables import Features, Tables, record_addresses

COUNT, LR, EPS, WEIGHT_DECAY, SEED = itertools.starmap(
    Scalar, enumerate(("int32", "fp32", "fp32", "fp32", "int64"), start=-5)
)
_ADDRESSES_PER_LAUNCH = 16
_WIDEST_VECTOR = 4


class Slot(IntEnum):
    """A call's buffers. Every table's weights follow, then their state, and last the numbers above."""

    CONSTANTS = 0
    WORKSPACE = 1
    INDICES = 2
    OFFSETS = 3
    SAMPLE_WEIGHTS = 4
    OUT = 5
    GRAD_OUTPUT = 6


class Scratch:
    """Hands out consecutive parts of the workspace."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, count: int, dtype: str) -> Pointer:
        part = Pointer(Slot.WORKSPACE, self.nbytes, dtype)
        self.nbytes += round_up(count * mi.ITEM_SIZES[dtype], 256)
        return part


def vector_of(problem: mi.EmbeddingProblem) -> int:
    """Elements that can be read at once from every row."""
    return math.gcd(_WIDEST_VECTOR, *problem.dims)


def take_addresses(scratch: Scratch, problem: mi.EmbeddingProblem) -> Pointer:
    return scratch.take(round_up(_array_count(problem), _ADDRESSES_PER_LAUNCH), "int64")


def address_launches(problem: mi.EmbeddingProblem, addresses: Pointer) -> Iterator[Launch]:
    """The last one repeats its last array, so that one kernel serves any number of tables."""
    count = _array_count(problem)
    for first in range(0, count, _ADDRESSES_PER_LAUNCH):
        numbers = [min(first + i, count - 1) for i in range(_ADDRESSES_PER_LAUNCH)]
        arguments = {
            "arrays": tuple(Pointer(len(Slot) + number, 0, "int8") for number in numbers),
            "addresses": Pointer(addresses.buffer, addresses.offset + 8 * first, "int64"),
        }
        yield Launch(record_addresses, 1, arguments, warps=1)


def _array_count(problem: mi.EmbeddingProblem) -> int:
    has_state = problem.direction == "bwd" and problem.optimizer != "sgd"
    return len(problem.tables) * (2 if has_state else 1)


class Constants:
    """The problem's tables and features as one array, which a solution keeps on the card."""

    def __init__(self, problem: mi.EmbeddingProblem) -> None:
        self._problem, vector = problem, vector_of(problem)
        first_keys = list(itertools.accumulate((rows for rows, _ in problem.tables), initial=0))
        lists = (
            first_keys,
            [dim // vector for _, dim in problem.tables],
            list(problem.feature_table_map),
            [first_keys[table] for table in problem.feature_table_map],
            [column // vector for column in (*problem.columns, problem.total_dim)],
        )
        padded = [numbers + [0] * (len(numbers) % 2) for numbers in lists]  # to 16 bytes
        self.values = np.concatenate(padded, dtype=np.int64)
        starts = itertools.accumulate(map(len, padded[:-1]), initial=0)
        self._lists = [Pointer(Slot.CONSTANTS, 8 * start, "int64") for start in starts]

    def tables(self, addresses: Pointer, dim: int = 0) -> Tables:
        problem = self._problem
        fixed = map(Fixed, (problem.weights_dtype == "fp16", vector_of(problem), dim))
        size = len(problem.tables)
        return Tables(size, (size - 1).bit_length(), self._lists[0], self._lists[1], addresses, *fixed)

    def features(self) -> Features:
        return Features(self._problem.feature_count, self._problem.batch, *self._lists[2:])
