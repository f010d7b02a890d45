"""Walks back from a node through those that it alone reads, and replaces them together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from miopen_py.graph import arrays
from miopen_py.graph.nodes import Graph, Node, Value
from miopen_py.graph.operations import Convolution, Operation, Permute


class Walk:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.readers, self._producers = graph, graph.readers(), graph.producers()
        self._replaced: dict[Node, Sequence[Node]] = {}

    def is_free(self, node: Node) -> bool:
        return node not in self._replaced

    def source(self, value: Value, kind: Any, path: list[Node], readers: int = 1) -> Node | None:
        """The node of that kind which makes the value for so many readers. It joins `path` if there is one.

        So do the nodes after it that change nothing, such as dropout.
        """
        node, passed = self._producers.get(value), []
        while node and self.is_free(node) and len(self.readers[value]) == readers and len(node.results) == 1:
            passed.append(node)
            is_uniform = all(each.dtype == value.dtype or each.constant is not None for each in node.inputs)
            if isinstance(node.operation, kind) and is_uniform:
                path += passed
                return node
            if node.operation != Permute(tuple(range(len(value.shape)))):
                break
            value, readers = node.inputs[0], 1
            node = self._producers.get(value)
        return None

    def replace(self, last: Node, path: Sequence[Node], nodes: Sequence[Node]) -> None:
        """The new nodes stand where the last stood, when all their inputs are ready."""
        self._replaced |= dict.fromkeys(path, ()) | {last: nodes}

    def graph(self) -> Graph:
        return self._graph.with_nodes([new for n in self._graph.nodes for new in self._replaced.get(n, (n,))])


def emit(nodes: list[Node], operation: Operation, inputs: Sequence[Value]) -> Value:
    shape = operation.shape([value.shape for value in inputs])
    assert shape is not None
    result = Value(shape, inputs[0].dtype, arrays.dense_strides(shape, arrays.channels_last(len(shape))))
    nodes.append(Node(operation, tuple(inputs), (result,)))
    return result


def is_pointwise(operation: Any) -> bool:
    """Whether it is a plain 1x1 convolution with channels last."""
    if not isinstance(operation, Convolution) or operation.linear or operation.exact:
        return False
    p = operation.layer
    is_padded = any(p.pad) or any(p.pad_end or ())
    return max(*p.filter, *p.stride, p.groups) == 1 and p.channels_last and not (is_padded or p.transposed)


def keeps_order(layer: Convolution) -> bool:
    return layer.order == tuple(range(len(layer.order)))
