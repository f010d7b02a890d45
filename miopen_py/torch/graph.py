"""A traced forward pass: pure operations, in order, each making new values."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import attrs
import torch
from torch.utils import _pytree as pytree

from miopen_py.errors import BadProblem
from miopen_py.torch import layouts
from miopen_py.torch.lowering import Geometry

# What a traced call may take and return, besides tensors and containers.
PLAIN = (type(None), bool, int, float, str)


class Untraceable(BaseException):
    """Not an `Exception`, so that a model's own handlers let it through."""


@attrs.define(eq=False)
class Value:
    """A tensor of the pass. A `constant` one does not depend on the inputs, and holds its contents."""

    shape: torch.Size
    dtype: torch.dtype
    strides: tuple[int, ...]
    constant: torch.Tensor | None = None
    # The same for constants of any trace that are made from the same parameters in the same way.
    origin: Hashable = None
    name: str = ""  # of the layer whose parameter it is, or comes from

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @cached_property
    def axis_order(self) -> list[int]:
        """From the outermost axis in memory to the innermost. Broadcast axes come first."""
        return sorted(range(len(self.strides)), key=lambda axis: -self.strides[axis] or -math.inf)

    @cached_property
    def dense_strides(self) -> tuple[int, ...]:
        """Its own, unless it has gaps or repeats. Those of sides of 1 steer later operators' formats."""
        dense = layouts.strides_in(self.shape, self.axis_order)
        sides = zip(self.shape, self.strides, dense, strict=True)
        return self.strides if all(side == 1 or own == step for side, own, step in sides) else tuple(dense)

    def check_stands_for(self, resized: torch.Tensor) -> None:
        """Sides of 1 make formats ambiguous, so a trace cannot foretell those of a size that has others."""
        traced, actual = self.shape[1:], resized.shape[1:]
        if (1 in traced or 1 in actual) and [side == 1 for side in traced] != [side == 1 for side in actual]:
            raise BadProblem("this size needs a trace of its own")

    def strides_at(self, shape: torch.Size) -> tuple[int, ...]:
        """Dense ones, for this or another size."""
        return (
            self.dense_strides if shape == self.shape else tuple(layouts.strides_in(shape, self.axis_order))
        )


@attrs.frozen(eq=False)
class Node:
    """`arguments` and `keywords` have a `Value` in each tensor's place."""

    kind: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    reads: list[Value]
    results: tuple[Value, ...]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return (
            self.arguments[position] if position < len(self.arguments) else self.keywords.get(name, default)
        )

    def run(self, tensors: dict[Value, torch.Tensor]) -> None:
        if self._is_flat:
            arguments = [tensors.get(a, a.constant) if type(a) is Value else a for a in self.arguments]
            keywords = self.keywords
        else:
            arguments, keywords = mapped(
                (self.arguments, self.keywords), Value, lambda v: tensors.get(v, v.constant)
            )
        result = self.function(*arguments, **keywords)
        tensors.update(zip(self.results, leaves(result, torch.Tensor), strict=True))

    @cached_property
    def _is_flat(self) -> bool:
        return sum(type(argument) is Value for argument in self.arguments) == len(self.reads)


CONVOLUTION = "convolution"


def convolution(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, geometry: Geometry
) -> torch.Tensor:
    """The function of a convolution's node."""
    return torch.convolution(x, w, bias, *geometry)


@attrs.frozen(eq=False)
class Graph:
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    parameters: Sequence[Value]  # the constants that no node makes
    outputs: Sequence[Value]  # each gets memory of its own
    views: Sequence[
        Node
    ]  # of those and the inputs, made last, so that results share memory as the model's do
    returned: Sequence[Any]  # the result's leaves, with values in tensors' places
    structure: Any
    any_size: bool  # neither the Python nor a layout depends on sizes, so these nodes serve others too

    def result(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Any:
        """An input that is returned is the caller's own tensor."""
        tensors = dict(zip([*self.outputs, *self.inputs], [*outputs, *inputs], strict=True))
        for node in self.views:
            node.run(tensors)
        filled = [tensors[leaf] if isinstance(leaf, Value) else leaf for leaf in self.returned]
        return filled[0] if self.structure.is_leaf() else pytree.tree_unflatten(filled, self.structure)

    def evaluate(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        """By PyTorch alone."""
        tensors = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            node.run(tensors)
        return [tensors.get(value, value.constant) for value in self.outputs]


_CONTAINERS = (tuple, list, dict)


def leaves(nested: Any, kind: Any) -> list[Any]:
    if not isinstance(nested, _CONTAINERS):
        return [nested] if isinstance(nested, kind) else []
    found = []
    for item in nested.values() if isinstance(nested, dict) else nested:
        if isinstance(item, kind):
            found.append(item)
        elif item is not None and isinstance(item, _CONTAINERS):
            found += leaves(item, kind)
    return found


def mapped(nested: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(nested, kind):
        return change(nested)
    if type(nested) in (tuple, list):
        return type(nested)([mapped(item, kind, change) for item in nested])
    if isinstance(nested, list):  # torch.fx's immutable one
        return [mapped(item, kind, change) for item in nested]
    if isinstance(nested, dict):
        return {name: mapped(item, kind, change) for name, item in nested.items()}
    return nested
