"""Runs the operations between layers. PyTorch does, but for poolings that have a quicker way."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from miopen_py.handle import Handle
from miopen_py.torch import devices
from miopen_py.torch.fusing import Glue
from miopen_py.torch.graph import Node, Value
from miopen_py.torch.lowering import per_axis

Tensors = dict[Value, torch.Tensor]

_MAX_POOL_PARAMETERS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
_MOST_AVERAGED_PIXELS = 256


class GlueRunner:
    """Drops each intermediate tensor after its last use, as the model's own Python would."""

    def __init__(self, handle: Handle, glue: Glue) -> None:
        self._glue = glue
        last_user = {value: node for node in glue.nodes for value in (*node.results, *node.reads)}
        dying: dict[Node, list[Value]] = {node: [] for node in glue.nodes}
        for value, node in last_user.items():
            if value.constant is None and value not in glue.writes:
                dying[node].append(value)
        self._calls = [(node, _function(handle, node), dying[node]) for node in glue.nodes]

    def __call__(self, tensors: Mapping[Value, torch.Tensor]) -> Tensors:
        local = {value: tensors[value] for value in self._glue.reads}
        for node, function, dying in self._calls:
            node.run(local, function)
            for value in dying:
                del local[value]
        return local

    def run_into(self, tensors: Tensors) -> None:
        """For a replay, whose tensors are fixed."""
        # A cast that autocast has cached would be freed under a CUDA graph.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            for value, result in self(tensors).items():
                tensors[value].copy_(result)
        finally:
            torch.set_autocast_cache_enabled(cached)


def _function(handle: Handle, node: Node) -> Callable[..., Any]:
    if not (node.arguments and node.reads[0].dtype in devices.DTYPES and len(node.reads[0].shape) == 4):
        return node.function
    if node.kind == "max_pool2d" and handle.target.runtime.max_pool is not None:
        return partial(_max_pool2d, handle, node.function)
    is_global = node.kind == "adaptive_avg_pool2d" and node.argument(1, "output_size") in (1, (1, 1), [1, 1])
    if is_global and devices.is_host(handle):
        return partial(_global_average, node.function)
    return node.function


def _max_pool2d(
    handle: Handle, original: Callable[..., Any], x: Any, *arguments: Any, **keywords: Any
) -> Any:
    """By the target's own kernel: PyTorch's also works out indices."""
    given = dict(zip(_MAX_POOL_PARAMETERS, arguments, strict=False)) | keywords
    usual = per_axis(given.get("dilation", 1), 2) == (1, 1) and not given.get("ceil_mode")
    if not (usual and devices.is_channels_last(x)):
        return original(x, *arguments, **keywords)
    window, pad = per_axis(given["kernel_size"], 2), per_axis(given.get("padding", 0), 2)
    stride = per_axis(given.get("stride") or window, 2)
    sides = [
        (side + 2 * p - w) // s + 1 for side, w, s, p in zip(x.shape[2:], window, stride, pad, strict=True)
    ]
    if min(sides) < 1 or not x.numel():
        return original(x, *arguments, **keywords)
    out: torch.Tensor = devices.empty((*x.shape[:2], *sides), x, True)
    kernel: Any = handle.target.runtime.max_pool
    kernel(devices.operand(handle, x, True), devices.operand(handle, out, True), window, stride, pad)
    return out


def _global_average(original: Callable[..., Any], x: Any, *arguments: Any, **keywords: Any) -> Any:
    """PyTorch's takes a general reduction, which is slow to set up for a small image."""
    _, _, height, width = x.shape
    if 0 < height * width <= _MOST_AVERAGED_PIXELS and x.stride(1) == 1:
        return torch.nn.functional.avg_pool2d(x, (height, width))
    return original(x, *arguments, **keywords)
