"""A convolution that also gives the mean and variance of each image's channels, for the norm after it."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from miopen_py.graph.arrays import Array, Shape
from miopen_py.graph.builder import Builder
from miopen_py.graph.lowering import lower_convolution
from miopen_py.graph.operations import Convolution, Several
from miopen_py.problems.conv.problem import ConvProblem


@attrs.frozen(eq=False)
class WithStatistics(Several):
    layer: Convolution

    def convolutions(self, inputs: Sequence[Shape]) -> list[tuple[Convolution, ConvProblem]]:
        return self.layer.convolutions(inputs)

    def lower(self, b: Builder, inputs: Sequence[Array]) -> list[Array]:
        shape = self.layer.shape([array.shape for array in inputs])
        sums = b.new((2, *shape[:2]), "fp32", range(3))
        return [lower_convolution(b, self.layer, inputs, shape, self.layer.layer.dtype, sums), sums]

    def __str__(self) -> str:
        return f"{self.layer} with statistics"
