"""Values, nodes and graphs, with a verifier and a printer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import attrs

from miopen_py.graph.arrays import Shape
from miopen_py.graph.operations import Convolution, Operation
from miopen_py.problems.conv.problem import ConvProblem


@attrs.define(eq=False)
class Value:
    """A tensor as it was recorded. Its `strides` are the model's own; lowering chooses ours."""

    shape: Shape
    dtype: str
    strides: Shape
    constant: Any = None
    origin: Hashable = None  # the same for equal constants of other graphs
    # The sides that the model's Python has read, by axis. At other sizes they must still be these.
    read_sides: dict[int, int] = attrs.Factory(dict)

    def absorb(self, other: Value) -> None:
        """Answer for a value of the same shape that a pass has removed."""
        self.read_sides |= other.read_sides
        other.read_sides = {}


@attrs.define(eq=False)
class Node:
    operation: Operation
    inputs: tuple[Value, ...]
    results: tuple[Value, ...]
    keeps_zeros: bool = False  # it works element by element, and is no activation or norm
    tested: tuple[Value, ...] = ()  # the inputs that it divides by, or compares with a constant

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result


@attrs.define(eq=False)
class Graph:
    """Nodes stand in an order that runs. A pass may move one later, never earlier."""

    inputs: tuple[Value, ...]
    nodes: Sequence[Node]
    outputs: tuple[Value, ...]
    any_size: bool = True  # whether it may be tried on inputs of other sizes

    def with_nodes(self, nodes: Sequence[Node]) -> Graph:
        return attrs.evolve(self, nodes=nodes)

    def readers(self) -> dict[Value, list[Node | None]]:
        """Each reader once. None stands for the caller."""
        readers: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in self.outputs})
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
        return readers

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.results}

    def convolutions(self) -> list[tuple[Convolution, ConvProblem]]:
        """At the recorded size."""
        return [one for n in self.nodes for one in n.operation.convolutions([v.shape for v in n.inputs])]

    def verify(self) -> None:
        known = set(self.inputs)
        for node in self.nodes:
            if not all(value in known or value.constant is not None for value in node.inputs):
                raise AssertionError(f"{node.operation} reads a value before it is made:\n{self}")
            if not known.isdisjoint(node.results):
                raise AssertionError(f"{node.operation} makes a value again:\n{self}")
            shape = node.operation.shape([value.shape for value in node.inputs])
            if shape is not None and shape != node.result.shape:
                raise AssertionError(f"{node.operation} gives {shape}, not {node.result.shape}:\n{self}")
            known.update(node.results)
        if not known.issuperset(self.outputs):
            raise AssertionError(f"an output is never made:\n{self}")

    def __str__(self) -> str:
        numbers: dict[Value, int] = {}

        def listed(values: Sequence[Value], typed: bool = False) -> str:
            return ", ".join(
                f"{'%' if value.constant is None else 'c'}{numbers.setdefault(value, len(numbers))}"
                + (f": {value.dtype}{list(value.shape)}" if typed else "")
                for value in values
            )

        lines = [f"graph({listed(self.inputs, True)})"]
        lines += [f"  {listed(n.results, True)} = {n.operation}({listed(n.inputs)})" for n in self.nodes]
        return "\n".join([*lines, f"  return {listed(self.outputs)}"])
