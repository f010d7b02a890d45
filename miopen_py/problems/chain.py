"""The weights of problems that hold several layers, the last of which is the 1x1 layer "project".

In fp32, the operand `w` has them all as panels. In 16 bits, `w` is the last layer's (outputs, inputs) matrix,
for matrix units, and `w_expand` before it that of any layer "expand". The rest is in `factors`, in fp32: each
layer's (inputs, outputs) weights, and its bias.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from miopen_py.contracts.cached import cached
from miopen_py.contracts.dtypes import numpy_dtype
from miopen_py.contracts.problem import Operand
from miopen_py.problems import panels
from miopen_py.problems.operation import OperationProblem

SIXTEEN_BITS = "16_bits"
MATRICES = {"expand": "w_expand", "project": "w"}
_ALIGNMENT = 8  # elements


class Place(NamedTuple):
    """Of a layer in `factors`."""

    weights: int
    bias: int
    end: int


class ChainProblem(OperationProblem):
    layers: dict[str, panels.Panels]

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(() if self.dtype == "fp32" else [SIXTEEN_BITS])

    @cached
    def places(self) -> dict[str, Place]:
        places, start = {}, 0
        for name, layer in self.layers.items():
            row = layer.outputs + -layer.outputs % _ALIGNMENT
            bias = start + row * layer.inputs * (name not in MATRICES)
            places[name] = Place(start, bias, start := bias + row)
        return places

    def _weight_operands(self) -> list[Operand]:
        if not self.needs:
            return [Operand("w", (self.layers["project"].end,), "fp32")]
        shapes = {MATRICES[name]: layer[1:] for name, layer in self.layers.items() if name in MATRICES}
        factors = Operand("factors", (self.places["project"].end,), "fp32")
        return [*(Operand(name, shape, self.dtype) for name, shape in shapes.items()), factors]

    def _rows(self, factors: np.ndarray, name: str) -> np.ndarray:
        """A view with a row for each of a layer's inputs, and one for its bias."""
        place = self.places[name]
        return factors[place.weights : place.end].reshape(-1, place.end - place.bias)[
            :, : self.layers[name].outputs
        ]

    def factors(self, values: Mapping[str, tuple[Any, Any]]) -> np.ndarray:
        """The operand, from each layer's (outputs, inputs) weights and its bias, which may be None."""
        factors = np.zeros(self.places["project"].end, np.float32)
        for name, (weights, bias) in values.items():
            rows = self._rows(factors, name)
            rows[-1] = 0 if bias is None else bias
            if name not in MATRICES:
                rows[:-1] = weights.reshape(rows.shape[1], -1).T
        return factors

    def _unpacked(self, inputs: Mapping[str, Any], name: str) -> tuple[np.ndarray, np.ndarray]:
        """A layer's (outputs, inputs) weights and its bias, in float64."""
        if not self.needs:
            return self.layers[name].unpacked(inputs["w"])
        rows = self._rows(inputs["factors"], name).astype(np.float64)
        return inputs[MATRICES[name]].astype(np.float64) if name in MATRICES else rows[:-1].T, rows[-1]

    def _applied(self, inputs: Mapping[str, Any], name: str, x: np.ndarray) -> np.ndarray:
        weights, bias = self._unpacked(inputs, name)
        return x @ weights.T + bias

    def sample(self, rng: np.random.Generator) -> dict[str, Any]:
        def drawn(layer: panels.Panels) -> tuple[np.ndarray, np.ndarray]:
            weights = rng.standard_normal((layer.outputs, layer.inputs), np.float32) / math.sqrt(layer.inputs)
            return weights, rng.standard_normal(layer.outputs) / 2

        inputs, values = super().sample(rng), {name: drawn(layer) for name, layer in self.layers.items()}
        if not self.needs:
            return inputs | {"w": panels.packed(self.layers, values)}
        kind = numpy_dtype(self.dtype)
        matrices = {MATRICES[name]: each[0].astype(kind) for name, each in values.items() if name in MATRICES}
        return inputs | matrices | {"factors": self.factors(values)}

    @property
    def _reference_cost(self) -> int:
        return self.flops
