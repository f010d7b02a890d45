"""Removes what nothing needs."""

from __future__ import annotations

from miopen_py.graph.framework import Framework
from miopen_py.graph.nodes import Graph


def remove_unused(graph: Graph, framework: Framework) -> Graph:
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.operation.has_effect or not needed.isdisjoint(node.results):
            needed.update(node.inputs)
            kept.append(node)
    return graph.with_nodes(kept[::-1])
