"""Changes of shape and order, followed on paper for as long as each axis is a product of strided ones."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from miopen_py.graph import arrays
from miopen_py.graph.arrays import Array, Shape
from miopen_py.graph.builder import Builder
from miopen_py.graph.operations import Operation, Permute, Reshape

Factors = list[tuple[int, int]]  # sides and strides, from the outermost


@attrs.frozen
class Rearrange(Operation):
    steps: tuple[Permute | Reshape, ...]

    def shape(self, inputs: Sequence[Shape]) -> Shape:
        shape = inputs[0]
        for step in self.steps:
            shape = step.shape([shape])
        return shape

    def applied(self, b: Builder, x: Array) -> Array | None:
        """None if a change of shape cuts across the factors."""
        shape, axes = x.shape, [[factor] for factor in zip(x.shape, x.strides, strict=True)]
        for step in self.steps:
            shape = step.shape([shape])
            if isinstance(step, Permute):
                axes = [axes[axis] for axis in step.order]
            elif not (x.size and (axes := _cut([factor for axis in axes for factor in axis], shape))):
                return None
        if all(len(axis) == 1 for axis in axes):
            return Array(x.buffer, shape, tuple([axis[0][1] for axis in axes]), x.offset)
        # An axis takes the place of its outermost factor, so channels that were last stay so.
        order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -axes[axis][0][1]))
        sides, strides = zip(*[factor for axis in order for factor in axes[axis]], strict=True)
        copy = b.copy(Array(x.buffer, sides, strides, x.offset), tuple(range(len(sides))))
        return Array(copy.buffer, shape, arrays.dense_strides(shape, order))


def _cut(factors: Factors, shape: Shape) -> list[Factors]:
    sides, (strides,) = arrays.merged([side for side, _ in factors], [[stride for _, stride in factors]])
    left, axes = list(zip(sides, strides, strict=True))[::-1], []
    for need in shape:
        axis: Factors = []
        while need > 1:
            side, stride = left.pop()
            taken = min(side, need)
            if max(side, need) % taken:
                return []
            axis.append((taken, side // taken * stride))
            left += [(side // taken, stride)] * (side > taken)
            need //= taken
        axes.append(axis or [(1, 1)])
    return axes
