"""Turns a graph into steps: convolutions with what follows them folded in, and the glue between."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import attrs
import torch

from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.torch import folding, layouts, lowering
from miopen_py.torch.folding import Affine
from miopen_py.torch.graph import CONVOLUTION, Graph, Node, Value

_SAME_NAME = {
    "relu": "relu",
    "sigmoid": "logistic",
    "tanh": "tanh",
    "silu": "silu",
    "hardswish": "hardswish",
    "abs": "abs",
}


@attrs.frozen(eq=False)
class Layer:
    """result = activation(affine(conv(x) + bias) + residual)."""

    problem: ConvProblem
    x: Value
    residual: Value | None
    result: Value
    weight: Value
    bias: Value | None
    affine: tuple[Affine, ...]

    @property
    def reads(self) -> list[Value]:
        return [self.x] if self.residual is None else [self.x, self.residual]

    @property
    def writes(self) -> list[Value]:
        return [self.result]

    @cached_property
    def origin(self) -> Hashable:
        """The same for every trace whose folded weights are."""
        sources = [value and value.origin for value in (self.weight, self.bias, *self.affine)]
        return (*sources, self.problem.channels_last, self.problem.transposed, self.problem.groups)

    def problem_for(self, x_shape: torch.Size) -> ConvProblem:
        return self.problem if x_shape == self.x.shape else _resized(self.problem, x_shape[0], x_shape[2:])

    def folded(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        w: Any = self.weight.constant
        return folding.folded(self.problem, w, self.bias.constant if self.bias else None, self.affine)


@attrs.frozen(eq=False)
class Glue:
    """Consecutive operations that PyTorch runs. `writes` are the results that are needed afterwards."""

    nodes: Sequence[Node]
    reads: Sequence[Value]
    writes: Sequence[Value]


Step = Layer | Glue


def steps_of(graph: Graph) -> list[Step]:
    nodes = _with_padding_absorbed([node for node in graph.nodes if node.results[0].constant is None], graph)
    readers: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in graph.outputs})
    for node in nodes:
        for value in node.reads:
            readers[value].append(node)
    convolutions = [node for node in nodes if node.kind == CONVOLUTION]
    absorbed: set[Node] = set()
    layers: dict[Node, Layer] = {}  # by the last node of each, where all its operands are ready
    for node in convolutions:
        # Converting pays only between layers.
        last = len(convolutions) > 1 or _has_channels_last(node.results[0])
        chain, layers[chain[-1]] = _fused(node, readers, absorbed, last)
        absorbed.update(chain)
    steps: list[Step] = []
    pending: list[Node] = []
    for node in nodes:
        if node in layers:
            steps += [*_glue(pending, readers), layers[node]]
            pending = []
        elif node not in absorbed:
            pending.append(node)
    return [*steps, *_glue(pending, readers)]


def _with_padding_absorbed(nodes: list[Node], graph: Graph) -> list[Node]:
    """Even zero padding before a convolution becomes its own. Pads that nothing then reads are dropped."""
    pads = {node.results[0]: node for node in nodes if node.kind == "pad"}
    nodes = [
        _padding_itself(node, pads[node.reads[0]])
        if node.kind == CONVOLUTION and node.reads[0] in pads
        else node
        for node in nodes
    ]
    needed = {*graph.outputs, *(value for node in nodes for value in node.reads)}
    return [node for node in nodes if node.kind != "pad" or node.results[0] in needed]


def _padding_itself(convolution: Node, pad: Node) -> Node:
    _, weight, bias, geometry = convolution.arguments
    amounts, rank = list(pad.argument(1, "pad")), len(geometry.pad)
    is_zeros = pad.argument(2, "mode", "constant") == "constant" and not pad.argument(3, "value")
    is_even = amounts[::2] == amounts[1::2] and all(type(side) is int and side >= 0 for side in amounts)
    if geometry.transposed or not (is_zeros and is_even and len(amounts) <= 2 * rank):
        return convolution
    added = [0] * (rank - len(amounts) // 2) + amounts[::-2]
    geometry = geometry._replace(pad=tuple(map(operator.add, geometry.pad, added)))
    x, reads = pad.reads[0], convolution.reads[1:]
    return attrs.evolve(convolution, arguments=(x, weight, bias, geometry), reads=[x, *reads])


def _has_channels_last(value: Value) -> bool:
    return (
        len(value.shape) > 3
        and value.strides == layouts.dense_strides(value.shape, True)
        and value.shape[1] > 1
    )


def _glue(nodes: list[Node], readers: dict[Value, list[Node | None]]) -> list[Glue]:
    made, inside = [value for node in nodes for value in node.results], set(nodes)
    reads = dict.fromkeys(value for node in nodes for value in node.reads if value.constant is None)
    writes = [value for value in made if not inside.issuperset(readers[value])]
    return [Glue(nodes, list(reads.keys() - set(made)), writes)] if writes else []


def _fused(
    convolution: Node, readers: dict[Value, list[Node | None]], absorbed: set[Node], channels_last: bool
) -> tuple[list[Node], Layer]:
    chain, residual = [convolution], None
    affine: list[Affine] = []

    def follower() -> Node | None:
        """The only reader of the chain's result."""
        found = readers[chain[-1].results[0]]
        return found[0] if len(found) == 1 and found[0] not in absorbed else None

    while (node := follower()) and (change := Affine.of(node, chain[-1].results[0])):
        chain.append(node)
        affine.append(change)
    if (node := follower()) and (residual := _other_summand(node, chain[-1].results[0])):
        chain.append(node)
    activation = _activation(node) if (node := follower()) else {}
    if node and activation:
        chain.append(node)
    x, weight, bias, geometry = convolution.arguments
    plain = lowering.problem_of(x.shape, weight.shape, x.dtype, geometry)
    fusion = {
        "bias": bool(bias) or folding.gives_bias(affine),
        "residual": residual is not None,
        **activation,
    }
    problem = _layer_problem(plain, channels_last, **fusion)
    return chain, Layer(problem, x, residual, chain[-1].results[0], weight, bias, tuple(affine))


@lru_cache(maxsize=1024)
def _layer_problem(plain: ConvProblem, channels_last: bool, **fusion: Any) -> ConvProblem:
    problem = plain.replace(layout="NHWC" if channels_last else "NCHW", constant_weights=True)
    return problem.fuse(**fusion) if any(fusion.values()) else problem


@lru_cache(maxsize=1024)
def _resized(problem: ConvProblem, n: int, size: tuple[int, ...]) -> ConvProblem:
    return problem.replace(n=n, size=size)


def _other_summand(node: Node, value: Value) -> Value | None:
    other = folding.summand(node, value)
    alike = isinstance(other, Value) and (other.shape, other.dtype) == (value.shape, value.dtype)
    return other if alike and other.constant is None else None


def _activation(node: Node) -> dict[str, Any]:
    """The arguments of `fuse` for this node; none if it is no activation of ours."""
    if len(node.reads) != 1 or node.results[0].dtype != node.reads[0].dtype:
        return {}
    if node.kind in _SAME_NAME:
        return {"activation": _SAME_NAME[node.kind]}
    if node.kind == "relu6":
        return {"activation": "clippedrelu"}
    if (
        node.kind == "hardtanh"
        and node.argument(1, "min_val", -1) == 0 < node.argument(2, "max_val", 1) < 1e30
    ):
        return {"activation": "clippedrelu", "alpha": node.argument(2, "max_val", 1)}
    if node.kind == "leaky_relu":
        return {"activation": "leakyrelu", "alpha": node.argument(1, "negative_slope", 0.01)}
    if node.kind == "elu":
        return {"activation": "elu", "alpha": node.argument(1, "alpha", 1.0)}
    if node.kind == "gelu" and node.argument(1, "approximate", "none") == "none":
        return {"activation": "gelu"}
    return {}
