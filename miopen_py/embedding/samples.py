"""Inputs on which embedding solvers are checked and timed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from miopen_py.embedding.bounds import PRUNED
from miopen_py.embedding.reference import table_of
from miopen_py.problem import Operand
from miopen_py.sampling import random_values

if TYPE_CHECKING:
    from miopen_py.embedding.problem import EmbeddingProblem

_SKEWED_SHARE = 0.5
_PRUNED_SHARE = 0.01
_PROBES = 64


def sample(problem: EmbeddingProblem, rng: np.random.Generator) -> dict[str, Any]:
    """Ragged bags. Half of the indices are uniform and half follow Zipf's law, so there are hot rows."""
    floats = [o for o in problem.operands if o.access != "write" and "int" not in o.dtype]
    inputs: dict[str, Any] = {operand.name: random_values(rng, operand) for operand in floats}
    for operand in floats:
        if operand.group == "state":
            np.abs(inputs[operand.name], out=inputs[operand.name])
            inputs[operand.name] += 0.1
    bags = problem.feature_count * problem.batch
    lengths = np.bincount(rng.integers(0, max(bags, 1), problem.index_count), minlength=bags)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    counts = lengths.reshape(problem.feature_count, -1).sum(axis=1) if bags else [0] * problem.feature_count
    rows = [problem.tables[table][0] for table in problem.feature_table_map]
    indices = np.concatenate([_indices(rng, *feature) for feature in zip(rows, counts, strict=True)])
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
    if not operand.group:
        return np.empty(0, np.int64)
    table, starts = table_of(operand.name), inputs["offsets"][:: problem.batch]
    features = np.flatnonzero(np.equal(problem.feature_table_map, table))
    used = [inputs["indices"][starts[feature] : starts[feature + 1]][:_PROBES] for feature in features]
    rows = np.concatenate([np.empty(0, np.int64), *used]).clip(0)
    width = operand.size // operand.shape[0]
    return rows * width + rng.integers(0, width, len(rows))
