"""Changes of shape and order in a row become one, which takes at most one copy."""

from __future__ import annotations

from miopen_py.graph.framework import Framework
from miopen_py.graph.nodes import Graph, Node
from miopen_py.graph.operations import Permute, Reshape
from miopen_py.graph.rearranging import Rearrange


def merge_views(graph: Graph, framework: Framework) -> Graph:
    readers, runs = graph.readers(), dict[Node, list[Node]]()
    producers = graph.producers()
    for node in graph.nodes:
        if isinstance(node.operation, Permute | Reshape):
            (x,) = node.inputs
            is_private = len(readers[x]) == 1 and not (graph.any_size and x.read_sides) and x in producers
            runs[node] = [*(runs.pop(producers[x], ()) if is_private else ()), node]
    replaced: dict[Node, list[Node]] = {}
    for last, run in runs.items():
        steps = tuple([node.operation for node in run if isinstance(node.operation, Permute | Reshape)])
        if sum(isinstance(step, Reshape) for step in steps) > 1:
            replaced |= {node: [] for node in run} | {
                last: [Node(Rearrange(steps), run[0].inputs, last.results)]
            }
    return graph.with_nodes([new for node in graph.nodes for new in replaced.get(node, (node,))])
