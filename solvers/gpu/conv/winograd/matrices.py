"""The transforms, and how much they magnify rounding."""

from functools import cache

import numpy as np

import miopen_py as mi
from solvers.gpu.conv.kernels.winograd import Transform
from solvers.gpu.conv.planning.views import ROLES, Sides
from solvers.gpu.device.launch import Fixed

TAPS = 3
# By a tile's outputs along the axis. Infinity is the last point.
_POINTS = {4: (0, 0.7, -0.7, 1.4, -1.4), 6: (0, 1, -1, 2, -2, 0.5, -0.5)}
# The largest error on random data, in roundings of a point, over the root of the sum of squared products.
_MAGNIFICATIONS = {(4,): 9.0, (6,): 27.0, (4, 4): 27.0}
_ROUNDINGS = {"fp16": 2.0**-11, "bf16": 2.0**-8, "fp32": 2.0**-20}  # fp32's, through three tf32 products
_USUAL_PEAK = 3.0  # over the same root: even a small result of random data reaches it


def point_type(dtype: str) -> str:
    """fp16 has three bits more than bf16, which pay for the transforms."""
    return "fp32" if dtype == "fp32" else "fp16"


def least_peak(problem: mi.ConvProblem, sides: Sides) -> float:
    """How large the largest result must be, over that root, for the error to meet the type's bound."""
    allowed = problem.tolerance("standard") - _ROUNDINGS[problem.dtype]
    return _MAGNIFICATIONS[sides] * _ROUNDINGS[point_type(problem.dtype)] / allowed


def accurate_sides(problem: mi.ConvProblem) -> list[Sides]:
    """The sides, along the transformed axes, of the tiles that meet the bound on usual data."""
    return [sides for sides in _MAGNIFICATIONS if least_peak(problem, sides) < _USUAL_PEAK]


@cache
def transforms(outputs: Sides, direction: str, role: str) -> tuple[Transform, ...]:
    """The two that take one tensor to the points, or back. With one axis, the first does nothing."""
    found = [
        _transform(axis, side, _matrices(side, direction)[role])
        for axis, side in enumerate(outputs)
        if side > 1
    ]
    return (*[_transform(0, 1, np.ones((1, 1)))] * (2 - len(found)), *found)


def _transform(axis: int, step: int, matrix: np.ndarray) -> Transform:
    coefficients = tuple(Fixed(float(value)) for value in matrix.round(12).flat)
    return Transform(Fixed(axis), Fixed(step), Fixed(matrix.shape[0]), Fixed(matrix.shape[1]), coefficients)


def _matrices(outputs: int, direction: str) -> dict[str, np.ndarray]:
    """By role. The inputs' rows have length 1, so that the points are as large as the operands."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[outputs], terms, increasing=True), np.eye(terms)[-1]])

    windows, tiles, taps = (
        np.linalg.inv(evaluation(outputs + TAPS - 1)).T,
        evaluation(outputs),
        evaluation(TAPS),
    )
    if direction == "bwd":
        matrices = {"y": windows, "w": taps[:, ::-1], "x": tiles}
    else:
        matrices = {"x": windows, "w": taps, "y": tiles}
    *inputs, result = ROLES[direction]
    for role in inputs:
        lengths = np.linalg.norm(matrices[role], axis=1, keepdims=True)
        matrices[role], matrices[result] = matrices[role] / lengths, matrices[result] * lengths
    return matrices | {result: matrices[result].T}
