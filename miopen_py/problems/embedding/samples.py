"""Inputs on which embedding solvers are checked and timed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from miopen_py.contracts.problem import Operand
from miopen_py.contracts.sampling import random_values
from miopen_py.problems.embedding.bounds import PRUNED
from miopen_py.problems.embedding.operands import CallShape
from miopen_py.problems.embedding.reference import table_of

if TYPE_CHECKING:
    from miopen_py.problems.embedding.problem import EmbeddingProblem

_SKEWED_SHARE = 0.5
_PRUNED_SHARE = 0.01
_PROBES = 64


def sample(problem: EmbeddingProblem, call: CallShape, rng: np.random.Generator) -> dict[str, Any]:
    """Ragged bags. Half of the indices are uniform and half follow Zipf's law, so there are hot rows."""
    floats = [o for o in problem.operands if o.access != "write" and "int" not in o.dtype]
    inputs: dict[str, Any] = {operand.name: random_values(rng, operand) for operand in floats}
    for operand in floats:
        if operand.group == "state":
            np.abs(inputs[operand.name], out=inputs[operand.name])
            inputs[operand.name] += 0.1
    bags = problem.feature_count * problem.batch
    # A call with more indices than its problem expects starts with one that belongs to no bag.
    strays = [np.iinfo(np.int32).max] * (call.index_count > bags * problem.bag_length)
    lengths = np.bincount(rng.integers(0, max(bags, 1), call.index_count - len(strays)), minlength=bags)
    offsets = np.cumsum(np.append(len(strays), lengths), dtype=call.offsets_dtype)
    counts = lengths.reshape(problem.feature_count, -1).sum(axis=1) if bags else [0] * problem.feature_count
    rows = [problem.tables[table][0] for table in problem.feature_table_map]
    reach = np.iinfo(call.indices_dtype).max
    in_bags = [_indices(rng, min(most, reach), count) for most, count in zip(rows, counts, strict=True)]
    indices = np.concatenate([np.array(strays, np.int64), *in_bags]).astype(call.indices_dtype)
    # A long step, so that a lost update is far outside any tolerance.
    step = {"lr": 0.5, "eps": 1e-3, "weight_decay": 0.25, "seed": 1} if problem.direction == "bwd" else {}
    return {**inputs, "indices": indices, "offsets": offsets, **step}


def _indices(rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
    draws, kinds = rng.random((2, count))
    indices = np.where(kinds < _SKEWED_SHARE, rows**draws - 1, rows * draws).astype(np.int64)
    indices[kinds < _PRUNED_SHARE] = PRUNED
    return indices


def touched_elements(
    problem: EmbeddingProblem, inputs: Mapping[str, Any], operand: Operand, rng: np.random.Generator
) -> np.ndarray:
    """Some elements of a table or its state that the step changes: in a large table, few do."""
    if not operand.group or problem.empty:
        return np.empty(0, np.int64)
    table, starts = table_of(operand.name), inputs["offsets"][:: problem.batch]
    features = np.flatnonzero(np.equal(problem.feature_table_map, table))
    used = [inputs["indices"][starts[feature] : starts[feature + 1]][:_PROBES] for feature in features]
    rows = np.concatenate([np.empty(0, np.int64), *used]).clip(0)
    width = operand.size // operand.shape[0]
    return rows * width + rng.integers(0, width, len(rows))
