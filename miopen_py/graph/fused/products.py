"""Attention and its parts. They are typed only where the target has a solver for them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from miopen_py.contracts.problem import Problem
from miopen_py.errors import NoSolution
from miopen_py.graph import arrays
from miopen_py.graph.arrays import Array, Shape
from miopen_py.graph.builder import Builder, view, whole
from miopen_py.graph.operations import Operation, Unfit
from miopen_py.handle import Handle
from miopen_py.problems.attention import AttentionProblem
from miopen_py.problems.matmul import MatmulProblem
from miopen_py.problems.softmax import SoftmaxProblem
from miopen_py.problems.view import View

# With fewer, most of a vector's lanes would be idle, and the framework's kernel is quicker.
_FEWEST_QUERIES = 12


def is_served(handle: Handle, problem: Problem) -> bool:
    if isinstance(problem, AttentionProblem) and problem.queries < _FEWEST_QUERIES:
        return False
    try:
        return bool(handle.engine.dispatcher.find_unmeasured(problem))
    except NoSolution:
        return False


@attrs.frozen
class Attention(Operation):
    """Of q, k and v as (batch, heads, rows, columns), and any mask to add. The usual `scale` is None.

    Where it `is_spelt_out`, a mask may repeat along the batch, and a row that it hides whole becomes NaN.
    """

    scale: float | None
    is_spelt_out: bool = False

    def problem(self, inputs: Sequence[Shape], views: Sequence[View] = ()) -> AttentionProblem:
        (n, heads, queries, depth), (*_, keys, own_depth), (*_, rows, width) = inputs[:3]
        masks = inputs[3][0] if self.is_spelt_out and inputs[3:] and len(inputs[3]) == 4 else n
        wholes = [*[(n, heads, *shape[2:]) for shape in inputs[:3]], (masks, heads, queries, keys)]
        fits = (depth, keys) == (own_depth, rows) and not n % masks
        for own, full in zip(inputs, wholes, strict=False):
            fits &= all(side in (1, wanted) for side, wanted in zip(own[::-1], full[::-1], strict=False))
        if not fits:
            raise Unfit("the operands of an attention do not match")
        return AttentionProblem(
            n=n,
            heads=heads,
            queries=queries,
            keys=keys,
            depth=depth,
            width=width,
            masks=masks,
            inputs=tuple(views or map(View.dense, wholes[: len(inputs)])),
            scale=depth**-0.5 if self.scale is None else self.scale,
            zeroes=not self.is_spelt_out,
        )

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        return (*inputs[0][:3], inputs[2][3])

    def lowered(self, b: Builder, inputs: Sequence[Array], shape: Shape) -> Array:
        shapes = [array.shape for array in inputs]
        given = [a if a.strides[3] == 1 else b.dense(a, (0, 1, 2, 3)) for a in inputs[:3]]
        given += inputs[3:]
        wholes = self.problem(shapes).shapes
        views = [view(a, a.expanded(full).strides) for a, full in zip(given, wholes, strict=False)]
        return b.solve(
            self.problem(shapes, views), list(map(whole, given)), b.new(shape, "fp32", (0, 2, 1, 3))
        )


@attrs.frozen
class Matmul(Operation):
    """Of two stacks of matrices, which may broadcast."""

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        a, b = inputs
        if a[-1] != b[-2]:
            raise Unfit("the operands of a product do not match")
        return (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])

    def problem(self, inputs: Sequence[Shape], given: Sequence[Array] = ()) -> MatmulProblem:
        *batch, rows, columns = self.shape(inputs)
        spread = [(*(batch or [1]), *shape[-2:]) for shape in inputs]
        views = [view(a, a.expanded(full).strides) for a, full in zip(given, spread, strict=False)]
        a, b = views or map(View.dense, spread)
        return MatmulProblem(batch=spread[0][:-2], rows=rows, depth=inputs[0][-1], columns=columns, a=a, b=b)

    def lowered(self, b: Builder, inputs: Sequence[Array], shape: Shape) -> Array:
        problem = self.problem([array.shape for array in inputs], inputs)
        return b.solve(problem, list(map(whole, inputs)), b.new(shape, "fp32", range(len(shape))))


@attrs.frozen
class Softmax(Operation):
    axis: int

    def problem(self, inputs: Sequence[Shape], order: Shape = ()) -> SoftmaxProblem:
        order = order or tuple(range(len(inputs[0])))
        sides, place = arrays.taken(inputs[0], order), order.index(self.axis)
        return SoftmaxProblem(
            outer=math.prod(sides[:place]), length=sides[place], inner=math.prod(sides[place + 1 :])
        )

    def lowered(self, b: Builder, inputs: Sequence[Array], shape: Shape) -> Array:
        order = inputs[0].order
        return b.solve(self.problem([shape], order), [b.dense(inputs[0], order)], b.new(shape, "fp32", order))
