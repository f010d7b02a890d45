"""Embedding results in float64. It shares no code with any kernel, and rounds nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from miopen_py.problems.embedding.bounds import PRUNED
from miopen_py.problems.embedding.operands import WEIGHTS_GRADIENT

if TYPE_CHECKING:
    from miopen_py.problems.embedding.problem import EmbeddingProblem

Inputs = Mapping[str, Any]
_ELEMENTS_AT_ONCE = 1 << 22


class _Lookups(NamedTuple):
    """Some of one feature's indices."""

    positions: np.ndarray
    rows: np.ndarray
    bags: np.ndarray
    scales: np.ndarray  # a column


def whole(problem: EmbeddingProblem, inputs: Inputs) -> dict[str, np.ndarray]:
    if problem.direction == "fwd":
        return {"out": _pooled(problem, inputs, np.arange(problem.batch))}
    results: dict[str, np.ndarray] = {}
    for table, (rows, _) in enumerate(problem.tables):
        results |= _updated(problem, inputs, table, np.arange(rows))
    if problem.weighted:
        results[WEIGHTS_GRADIENT] = _weights_gradient(problem, inputs, np.arange(len(inputs["indices"])))
    return results


def at(problem: EmbeddingProblem, inputs: Inputs, name: str, indices: np.ndarray) -> np.ndarray:
    """Works out only the rows that hold those elements."""
    shape = next(operand.shape for operand in problem.operands if operand.name == name)
    rows, *within = np.unravel_index(indices, shape)
    wanted, which = np.unique(rows, return_inverse=True)
    if name == "out":
        values = _pooled(problem, inputs, wanted)
    elif name == WEIGHTS_GRADIENT:
        values = _weights_gradient(problem, inputs, wanted)
    else:
        values = _updated(problem, inputs, table_of(name), wanted)[name]
    return values[(which, *within)]


def table_of(name: str) -> int:
    return int(name[name.index("[") + 1 : -1])


def _lookups(
    problem: EmbeddingProblem, inputs: Inputs, feature: int, field: str, wanted: np.ndarray
) -> Iterator[_Lookups]:
    """Those whose `field` is among `wanted`, a few at a time."""
    offsets = inputs["offsets"][feature * problem.batch : (feature + 1) * problem.batch + 1]
    lengths = np.diff(offsets)
    positions, bags = np.arange(offsets[0], offsets[-1]), np.repeat(np.arange(problem.batch), lengths)
    if problem.weighted:
        scales = inputs["per_sample_weights"][positions].astype(np.float64)
    else:
        scales = 1 / lengths[bags] if problem.pooling == "mean" else np.ones(len(bags))
    every = _Lookups(positions, inputs["indices"][positions], bags, scales[:, None])
    kept = np.flatnonzero((every.rows != PRUNED) & np.isin(getattr(every, field), wanted))
    step = _ELEMENTS_AT_ONCE // problem.dims[feature]
    for start in range(0, len(kept), step):
        yield _Lookups(*(values[kept[start : start + step]] for values in every))


def _columns(problem: EmbeddingProblem, feature: int) -> slice:
    return slice(problem.columns[feature], problem.columns[feature] + problem.dims[feature])


def _add_rows(sums: np.ndarray, rows: np.ndarray, terms: np.ndarray) -> None:
    order = np.argsort(rows, kind="stable")
    distinct, starts = np.unique(rows[order], return_index=True)
    sums[distinct] += np.add.reduceat(terms[order], starts)


def _pooled(problem: EmbeddingProblem, inputs: Inputs, bags: np.ndarray) -> np.ndarray:
    out = np.zeros((len(bags), problem.total_dim))
    for feature, table in enumerate(problem.feature_table_map):
        for some in _lookups(problem, inputs, feature, "bags", bags):
            terms = some.scales * inputs[f"weights[{table}]"][some.rows]
            _add_rows(out[:, _columns(problem, feature)], np.searchsorted(bags, some.bags), terms)
    return out


def _incoming(problem: EmbeddingProblem, inputs: Inputs, feature: int, some: _Lookups) -> np.ndarray:
    return inputs["grad_output"][some.bags, _columns(problem, feature)].astype(np.float64)


def _weights_gradient(problem: EmbeddingProblem, inputs: Inputs, positions: np.ndarray) -> np.ndarray:
    gradient = np.zeros(len(positions))
    for feature, table in enumerate(problem.feature_table_map):
        for some in _lookups(problem, inputs, feature, "positions", positions):
            products = _incoming(problem, inputs, feature, some) * inputs[f"weights[{table}]"][some.rows]
            gradient[np.searchsorted(positions, some.positions)] = products.sum(axis=1)
    return gradient


def _updated(
    problem: EmbeddingProblem, inputs: Inputs, table: int, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Those rows of one table's weights and state, after the step."""
    weights = inputs[f"weights[{table}]"][rows].astype(np.float64)
    gradient, touched = np.zeros_like(weights), np.zeros(len(rows), bool)
    for feature in np.flatnonzero(np.equal(problem.feature_table_map, table)).tolist():
        for some in _lookups(problem, inputs, feature, "rows", rows):
            places = np.searchsorted(rows, some.rows)
            _add_rows(gradient, places, some.scales * _incoming(problem, inputs, feature, some))
            touched[places] = True
    lr, eps, decay = (inputs.get(name, problem.scalars[name]) for name in ("lr", "eps", "weight_decay"))
    w, g = weights[touched], gradient[touched]
    if problem.optimizer == "sgd":
        weights[touched] = w - lr * g
        return {f"weights[{table}]": weights}
    state = inputs[f"state[{table}]"][rows].astype(np.float64)
    if problem.optimizer == "adagrad":
        state[touched] += g**2
        weights[touched] = w - lr * g / (np.sqrt(state[touched]) + eps)
    else:
        mode = problem.weight_decay_mode
        state[touched] += np.mean((g + decay * w if mode == "l2" else g) ** 2, axis=1)
        rate = lr / (np.sqrt(state[touched, None]) + eps)
        kept = {"none": 1.0, "l2": 1 - rate * decay, "decouple": 1 - lr * decay}[mode]
        weights[touched] = kept * w - rate * g
    return {f"weights[{table}]": weights, f"state[{table}]": state}
