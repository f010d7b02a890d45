"""What follows a convolution or a norm becomes part of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from miopen_py.graph.arrays import taken
from miopen_py.graph.framework import Framework
from miopen_py.graph.nodes import Graph, Node, Value
from miopen_py.graph.operations import Convolution, Elementwise, Norm, Permute
from miopen_py.graph.passes import affine
from miopen_py.graph.passes.elementwise import unary_term
from miopen_py.problems.conv.fusion import ACTIVATIONS
from miopen_py.problems.terms import Term

_SUM = Elementwise((Term("add", (0, 1)),))


class _Chains:
    """Runs of nodes that become one. It stands where the last stood, when all its inputs are ready."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._readers: Mapping[Value, Sequence[Node | None]] = graph.readers()
        self._replaced: dict[Node, Node | None] = {}

    def follower(self, node: Node) -> Node | None:
        """The only reader of a node's result, if that keeps its type and is in no other chain."""
        reader, *others = self._readers[node.result]
        if others or reader is None or reader in self._replaced or len(reader.results) != 1:
            return None
        if reader.result.dtype != node.result.dtype:
            return None
        return (
            reader
            if isinstance(reader.operation, Permute) or reader.result.shape == node.result.shape
            else None
        )

    def extend(self, last: Node, follower: Node) -> Node:
        if isinstance(follower.operation, Permute):
            sides, last.result.read_sides = last.result.read_sides, {}
            follower.result.read_sides |= {follower.operation.order.index(a): s for a, s in sides.items()}
        follower.result.absorb(last.result)
        self._replaced[last] = None
        return follower

    def end(self, last: Node, fused: Node) -> None:
        self._replaced[last] = fused

    def graph(self) -> Graph:
        return self._graph.with_nodes([new for n in self._graph.nodes if (new := self._replaced.get(n, n))])


def fuse_convolutions(graph: Graph, framework: Framework) -> Graph:
    """Affine maps go into the weights and bias; a residual sum and an activation into the epilogue."""
    chains = _Chains(graph)
    for node in graph.nodes:
        if isinstance(node.operation, Convolution):
            _fuse(chains, node, node.operation, framework)
    return chains.graph()


def _fuse(chains: _Chains, last: Node, convolution: Convolution, framework: Framework) -> None:
    inputs = last.inputs
    while convolution.activation is None and (node := chains.follower(last)):
        operation, is_open = node.operation, len(inputs) == 1
        # Scaled weights would no longer sum exactly.
        may_fold = is_open and not convolution.exact
        if is_open and isinstance(operation, Permute):
            convolution = attrs.evolve(convolution, order=taken(convolution.order, operation.order))
        elif may_fold and (
            change := affine.affine_of(node, last.result, convolution.channel_axis, framework)
        ):
            convolution = _folded(convolution, change)
        elif is_open and operation == _SUM and (other := _other_summand(node, last.result)):
            inputs = (*inputs, other)
        elif (term := unary_term(node)) and term.op in ACTIVATIONS and np.isfinite(term.constants).all():
            convolution = attrs.evolve(convolution, activation=term)
        elif operation != Permute(tuple(range(len(convolution.order)))):
            break
        last = chains.extend(last, node)
    chains.end(last, Node(convolution, inputs, last.results))


def _folded(convolution: Convolution, change: affine.Affine) -> Convolution:
    filters, channels = convolution.filters, convolution.layer.k
    own = affine.Affine(np.ones(channels) if filters.scale is None else filters.scale, filters.bias)
    scale, bias = affine.scaled(own, change.scale)
    if change.shift is not None:
        bias = affine.summed(bias, np.zeros(channels) + change.shift)
    return attrs.evolve(convolution, filters=attrs.evolve(filters, scale=scale, bias=bias))


def _other_summand(node: Node, value: Value) -> Value | None:
    other = node.inputs[node.inputs[0] is value]
    is_alike = (other.shape, other.dtype) == (value.shape, value.dtype)
    return other if is_alike and other is not value and other.constant is None else None


def fuse_norms(graph: Graph, framework: Framework) -> Graph:
    """Affine maps go into the weight and bias, and an activation follows them."""
    chains = _Chains(graph)
    for node in graph.nodes:
        if isinstance(node.operation, Norm):
            _fuse_norm(chains, node, node.operation, framework)
    return chains.graph()


def _fuse_norm(chains: _Chains, last: Node, norm: Norm, framework: Framework) -> None:
    (x, *factors), (axis, *others) = last.inputs, norm.axes or (1,)
    while norm.activation is None and (node := chains.follower(last)):
        if term := unary_term(node):
            norm = attrs.evolve(norm, activation=term)
        elif not others and (change := affine.affine_of(node, last.result, axis, framework)):
            ones = np.ones(x.shape[axis])
            weight, bias = [framework.values(factor.constant) for factor in factors] or (ones, 0 * ones)
            both = weight * change.scale, affine.summed(bias * change.scale, change.shift)
            factors = [Value(ones.shape, "fp32", (1,), framework.upload(each, "fp32")) for each in both]
        elif node.operation != Permute(tuple(range(len(x.shape)))):
            break
        last = chains.extend(last, node)
    chains.end(last, Node(norm, (x, *factors), last.results))
