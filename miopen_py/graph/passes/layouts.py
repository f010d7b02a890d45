"""Chooses the convolutions' layout. Lowering lets the other operations follow their inputs."""

from __future__ import annotations

import attrs

from miopen_py.graph import arrays
from miopen_py.graph.framework import Framework
from miopen_py.graph.nodes import Graph, Node
from miopen_py.graph.operations import Convolution


def assign_layouts(graph: Graph, framework: Framework) -> Graph:
    """Channels last, except that converting does not pay for a single layer."""
    layers = {n for n in graph.nodes if isinstance(n.operation, Convolution) and not n.operation.linear}
    is_alone = sum(isinstance(node.operation, Convolution) for node in graph.nodes) == 1
    if is_alone and not any(map(_has_channels_last, layers)):
        return graph
    return graph.with_nodes([_with_channels_last(node) if node in layers else node for node in graph.nodes])


def _has_channels_last(node: Node) -> bool:
    shape, strides = node.result.shape, node.result.strides
    return (
        len(shape) > 3
        and shape[1] > 1
        and strides == arrays.dense_strides(shape, arrays.channels_last(len(shape)))
    )


def _with_channels_last(node: Node) -> Node:
    convolution = node.operation
    assert isinstance(convolution, Convolution)
    layer = convolution.layer.replace(layout="NHWC")
    return attrs.evolve(node, operation=attrs.evolve(convolution, layer=layer))
