"""Finds the convolutions whose exact zeros matter, which Winograd's rounding would turn into noise."""

from __future__ import annotations

import attrs

from miopen_py.graph.framework import Framework
from miopen_py.graph.nodes import Graph, Value
from miopen_py.graph.operations import Convolution


def mark_exact(graph: Graph, framework: Framework) -> Graph:
    """Those whose result reaches a divisor or a comparison through elementwise operations alone."""
    tested: set[Value] = set()
    nodes = []
    for node in reversed(graph.nodes):
        tested.update(node.tested)
        if not tested.isdisjoint(node.results):
            if node.keeps_zeros:
                tested.update(node.inputs)
            elif isinstance(node.operation, Convolution) and not node.operation.linear:
                node = attrs.evolve(node, operation=attrs.evolve(node.operation, exact=True))
        nodes.append(node)
    return graph.with_nodes(nodes[::-1])
