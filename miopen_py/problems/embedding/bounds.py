"""Checks what a call's indices, offsets and seed hold, before any weight changes.

The runtime only says whether all is well. Naming and repairing a fault is rare, and done on the host.
"""

from __future__ import annotations

import numbers
import os
import reprlib
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from miopen_py.contracts.problem import Operand
from miopen_py.errors import BadOperand, BoundsWarning, Error

if TYPE_CHECKING:
    from miopen_py.contracts.solver import Context
    from miopen_py.problems.embedding.problem import EmbeddingProblem

PRUNED = -1


class Guard:
    """Leaves `arguments` as solvers are promised them: in bounds, with int64 offsets and a seed."""

    def __init__(self, ctx: Context, problem: EmbeddingProblem) -> None:
        self._runtime, self._problem, self._deterministic = ctx.target.runtime, problem, ctx.deterministic
        self._limits = tuple(problem.tables[table][0] for table in problem.feature_table_map)
        self._in_range = self._runtime.range_checker(self._limits, problem.batch)
        offsets = Operand("offsets", (problem.feature_count * problem.batch + 1,), "int64")
        self._new_offsets = self._runtime.allocator(offsets)

    def __call__(self, arguments: dict[str, Any]) -> None:
        problem, runtime = self._problem, self._runtime
        if runtime.capturing():
            raise Error("an embedding call reads back its bounds check, so it cannot be captured in a graph")
        if problem.direction == "bwd":
            arguments["seed"] = self._seed(arguments.get("seed"))
            for name in problem.scalars:
                if name != "lr" and arguments[name] < 0:
                    raise BadOperand(f"{name} must not be negative, but is {arguments[name]}")
            if problem.optimizer == "sgd":
                _refuse_state(arguments.pop("state", ()))
        if arguments["offsets"].itemsize == 4:
            narrow, arguments["offsets"] = arguments["offsets"], self._new_offsets()
            runtime.copy(narrow, arguments["offsets"])
        if not self._in_range(arguments["indices"], arguments["offsets"]):
            repaired = self._repaired(*(runtime.download(arguments[name]) for name in ("indices", "offsets")))
            arguments["indices"], arguments["offsets"] = map(runtime.upload, repaired)

    def _seed(self, seed: Any) -> int:
        if seed is None:
            fresh = self._problem.rounds_stochastically and not self._deterministic
            return int.from_bytes(os.urandom(7)) if fresh else 0
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
            raise BadOperand(f"seed must be an integer or None, not {reprlib.repr(seed)}")
        return int(seed) % 2**63

    def _repaired(self, indices: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As in FBGEMM, bad indices become row 0."""
        ordered = ordered_offsets(offsets, len(indices))
        starts = ordered[:: self._problem.batch]
        limits = np.repeat(self._limits, np.diff(starts))
        in_bags = indices[starts[0] :]
        strays = starts[0] + np.flatnonzero((in_bags < PRUNED) | (in_bags >= limits))
        moved = int(np.count_nonzero(ordered != offsets))
        fault = (
            self._offsets_fault(offsets, len(indices))
            if moved
            else self._index_fault(indices, ordered, strays[0])
        )
        if self._problem.bounds == "fatal":
            raise BadOperand(fault)
        if self._problem.bounds == "warning":
            repairs = f"Repaired in a copy: {len(strays)} of the indices and {moved} of the offsets"
            warnings.warn(f"{fault}. {repairs}", BoundsWarning, stacklevel=5)
        indices = indices.copy()
        indices[strays] = 0
        return indices, ordered

    def _bag(self, number: int) -> str:
        return "feature {}, bag {}".format(*divmod(number, self._problem.batch))

    def _index_fault(self, indices: np.ndarray, offsets: np.ndarray, position: int) -> str:
        bag = int(np.searchsorted(offsets, position, side="right")) - 1
        table = self._problem.feature_table_map[bag // self._problem.batch]
        return (
            f"{self._bag(bag)}: indices[{position}] is {indices[position]}, "
            f"but table {table} has {self._problem.tables[table][0]} rows"
        )

    def _offsets_fault(self, offsets: np.ndarray, count: int) -> str:
        starts, ends = offsets[:-1], offsets[1:]
        broken = np.flatnonzero((starts < 0) | (starts > ends) | (ends > count))
        if not broken.size:
            return (
                f"{self._bag(len(starts) - 1)}: the last offset is {ends[-1]}, but there are {count} indices"
            )
        bag = int(broken[0])
        return (
            f"{self._bag(bag)}: its offsets are {starts[bag]} and {ends[bag]}, "
            f"but must be in order between 0 and {count}, the number of indices"
        )


def ordered_offsets(offsets: np.ndarray, index_count: int) -> np.ndarray:
    """Clamped into order and range, as a lenient problem reads them."""
    ordered = np.maximum.accumulate(offsets.clip(0, index_count))
    ordered[-1] = index_count
    return ordered


def _refuse_state(state: Any) -> None:
    if not isinstance(state, list | tuple) or any(0 not in getattr(one, "shape", (0,)) for one in state):
        raise BadOperand("sgd keeps no state: leave state out, or pass the problem's new_state()")
