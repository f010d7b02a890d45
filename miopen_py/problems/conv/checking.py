"""What a solver is checked with: sample inputs, the expected result, and the error allowed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from miopen_py.contracts.sampling import random_values
from miopen_py.problems.conv import reference

if TYPE_CHECKING:
    from miopen_py.problems.conv.problem import ConvProblem

_TOLERANCES = {"fp32": 1e-4, "fp16": 3e-3, "bf16": 2e-2, "int8": 0.0}
_TF32_TOLERANCE = 3e-3
_LARGEST_MEAN, _MEAN_BY_ROOT_LENGTH = 50.0, 600.0  # in standard deviations


def sample(problem: ConvProblem, rng: np.random.Generator) -> dict[str, Any]:
    first, second, out, *others = problem.operands
    # Keeps results near 1, without pushing fp16 operands towards subnormals.
    scale = max(math.sqrt(2 * out.size / max(problem.flops, 1)), 1 / 64)
    values = {operand.name: random_values(rng, operand) for operand in (first, *others)}
    scales = {name: float(np.float32(rng.uniform(0.5, 1.5))) for name in problem.scalars}
    return {**values, second.name: random_values(rng, second, scale), **scales}


def sample_with_large_mean(problem: ConvProblem, rng: np.random.Generator) -> dict[str, Any]:
    """Like a bright picture under edge filters: the mean cancels, but its rounding errors do not."""
    values = sample(problem, rng)
    bright, centred = (operand.name for operand in problem.operands[:2])
    if problem.direction == "wrw":
        bright, centred = centred, bright
    sides = tuple(range(1, problem.rank + 1) if problem.channels_last else range(2, problem.rank + 2))
    # Plain fp32 sums must pass with room to spare, and their error grows with the root of their length.
    length = problem.flops / (2 * problem.operands[2].size)
    mean = min(_LARGEST_MEAN, _MEAN_BY_ROOT_LENGTH / math.sqrt(length))
    cancelling = values[centred]
    if math.prod(cancelling.shape[side] for side in sides) > 1:
        cancelling -= cancelling.mean(sides, keepdims=True)
    return values | {bright: values[bright] + mean * values[bright].std(), centred: cancelling}


def _canonical_inputs(problem: ConvProblem, inputs: Mapping[str, Any]) -> dict[str, Any]:
    shapes = {operand.name: operand.shape for operand in problem.canonical().operands}
    named = {problem.canonical_name(name): value for name, value in inputs.items()}
    arrays = {name: np.reshape(value, shapes[name]) for name, value in named.items() if name in shapes}
    return {**problem.scalars, **named, **arrays}


def expected(problem: ConvProblem, inputs: Mapping[str, Any]) -> np.ndarray:
    shape = problem.operands[2].shape
    if problem.empty:
        return np.zeros(shape)
    return reference.whole(problem.canonical(), _canonical_inputs(problem, inputs)).reshape(shape)


def expected_at(problem: ConvProblem, inputs: Mapping[str, Any], indices: np.ndarray) -> np.ndarray:
    if problem.empty:
        return np.zeros(len(indices))
    return reference.at(problem.canonical(), _canonical_inputs(problem, inputs), indices)


def tolerance(dtype: str, accuracy: str) -> float:
    return _TF32_TOLERANCE if (dtype, accuracy) == ("fp32", "tf32") else _TOLERANCES[dtype]
