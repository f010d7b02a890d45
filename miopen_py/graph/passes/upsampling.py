"""Nearest upsampling and the convolution after it become one transposed layer.

Taps that meet copies of one pixel are added up, so 2x and 3x3 take four products for each result, not nine.
"""

from __future__ import annotations

import math
from typing import Any

import attrs
import numpy as np

from miopen_py.graph.arrays import Shape
from miopen_py.graph.framework import Framework
from miopen_py.graph.nodes import Graph, Node
from miopen_py.graph.operations import Convolution, Filters, Resize
from miopen_py.graph.passes.estimates import estimated_ms
from miopen_py.graph.passes.walk import Walk
from miopen_py.problems.conv.problem import ConvProblem


def transpose_upsampling(graph: Graph, framework: Framework) -> Graph:
    walk = Walk(graph)
    for last in graph.nodes:
        if not (isinstance(layer := last.operation, Convolution) and _is_plain(layer)):
            continue
        node = walk.source(last.inputs[0], Resize, path := list[Node]())
        resize: Any = node and node.operation
        if not (node and resize.mode == "nearest" and resize.factors and node.inputs[0].constant is None):
            continue
        inputs = (*node.inputs, *last.inputs[1:])
        transposed = attrs.evolve(layer, layer=_transposed(layer.layer, inputs[0].shape, resize.factors))
        before = layer.problem([value.shape for value in last.inputs])
        after = transposed.problem([value.shape for value in inputs])
        if estimated_ms(framework.handle, after) < estimated_ms(framework.handle, before):
            filters = _spread(layer.filters, resize.factors, after.dtype, framework)
            walk.replace(last, path, [Node(attrs.evolve(transposed, filters=filters), inputs, last.results)])
    return walk.graph()


def _is_plain(layer: Convolution) -> bool:
    p = layer.layer
    is_dense = max(*p.stride, *p.dilation, p.groups) == 1 < math.prod(p.filter)
    is_within = all(
        0 <= pad < taps for taps, *pads in zip(p.filter, p.pad, p.pad_after, strict=True) for pad in pads
    )
    return is_dense and is_within and not (p.transposed or layer.linear or layer.exact)


def _transposed(p: ConvProblem, x: Shape, factors: Shape) -> ConvProblem:
    return p.replace(
        transposed=True,
        size=x[2:],
        stride=factors,
        filter=[taps + times - 1 for taps, times in zip(p.filter, factors, strict=True)],
        pad=[taps - 1 - pad for taps, pad in zip(p.filter, p.pad, strict=True)],
        pad_end=[taps - 1 - pad for taps, pad in zip(p.filter, p.pad_after, strict=True)],
    )


def _spread(filters: Filters, factors: Shape, dtype: str, framework: Framework) -> Filters:
    """Each tap, mirrored, is added to as many taps of the new filter as a pixel has copies."""
    k, c, *sides = filters.shape
    shape = (c, k, *[taps + times - 1 for taps, times in zip(sides, factors, strict=True)])
    weight, sums = filters.weight.swapaxes(0, 1), framework.empty(math.prod(shape), "fp32").reshape(shape)
    sums[...] = 0
    for tap in np.ndindex(*sides):
        places = [slice(s - 1 - t, s - 1 - t + f) for s, t, f in zip(sides, tap, factors, strict=True)]
        sums[..., *places] += weight[..., *[slice(t, t + 1) for t in tap]]
    if filters.scale is None:  # else they would be rounded twice
        sums = framework.filters(sums, None, tuple(range(len(shape))), dtype).reshape(shape)
    return attrs.evolve(filters, weight=sums, shape=shape, origin=(filters.origin, "spread", factors))
