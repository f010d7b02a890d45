"""A model's filters with their scale folded in, as a problem's operands."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from miopen_py.graph import arrays
from miopen_py.graph.framework import Framework
from miopen_py.graph.operations import Filters
from miopen_py.problems.conv.problem import ConvProblem


class Weights:
    """Serves all of a model's graphs on one device. It keeps what it folds only while `keeps` is set."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._folded: dict[Hashable, Any] = {}
        self._scales: dict[Hashable, Any] = {}  # nothing can be uploaded while the caller records a graph
        self.keeps = False

    def kept(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """For weights that a step reads as they are, which nothing else holds."""
        if key not in self._folded:
            self._folded[key] = make()
        return self._folded[key]

    def folded(self, filters: Filters, problem: ConvProblem) -> Any:
        key = identity(filters, problem)
        if (operand := self._folded.get(key)) is None:
            rank, framework = len(filters.shape), self._framework
            order = arrays.channels_last(rank) if problem.channels_last else tuple(range(rank))
            if key not in self._scales and filters.scale is not None:
                self._scales[key] = framework.upload(_along_filters(filters, filters.scale, problem), "fp32")
            flat = framework.filters(filters.weight, self._scales.get(key), order, problem.dtype)
            operand = framework.operand(flat, 0, problem.w_shape)
            if self.keeps and not framework.capturing():  # it would be computed only at a replay
                framework.publish()
                self._folded[key] = operand
        return operand


def identity(filters: Filters, problem: ConvProblem) -> Hashable:
    scale = None if filters.scale is None else filters.scale.tobytes()
    return (
        filters.origin,
        scale,
        problem.w_shape,
        problem.dtype,
        problem.layout,
        problem.transposed,
        problem.groups,
    )


def _along_filters(filters: Filters, scale: np.ndarray, problem: ConvProblem) -> np.ndarray:
    if problem.transposed:
        scale = scale.reshape(problem.groups, -1).repeat(problem.c // problem.groups, 0)
    return scale.reshape(*scale.shape, *[1] * (len(filters.shape) - scale.ndim))
