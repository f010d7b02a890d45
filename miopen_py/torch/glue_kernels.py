"""Matches a graph's poolings and classifier to the kernels that a target's runtime offers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from miopen_py.handle import Handle
from miopen_py.torch import arrays, layouts
from miopen_py.torch.graph import Node, Value
from miopen_py.torch.lowering import per_axis

_MOST_AVERAGED_PIXELS = 4096  # they are summed in one chain
_MOST_LINEAR_ROWS = 8  # more need a real matrix product


class Kernel(NamedTuple):
    """Its result has this shape, with the channels last. `writing(out)` gives the call."""

    shape: tuple[int, ...]
    writing: Callable[[torch.Tensor], Callable[[], None]]

    def empty(self, like: torch.Tensor) -> torch.Tensor:
        # A single pixel is in both formats at once, and PyTorch's views expect the usual strides.
        return layouts.empty(self.shape, like, self.shape[2:] != (1, 1))

    def fits(self, out: torch.Tensor) -> bool:
        return _is_packed(out)


def kernel_for(handle: Handle, node: Node, tensors: Mapping[Value, torch.Tensor]) -> Kernel | None:
    """The kernel reads the operands in place, so it can be called again when they hold other values."""
    if (match := _MATCHES.get(node.kind)) is None or (x := tensors.get(node.reads[0])) is None:
        return None
    alike = all(value.dtype == x.dtype for value in (*node.reads, *node.results))
    is_usual = alike and x.dtype in arrays.DTYPES and x.dim() > 1 and x.numel() and not x.is_neg()
    return (
        match(handle, node, x)
        if is_usual and node.argument(0, "input") is node.reads[0] and _is_packed(x)
        else None
    )


def _is_packed(tensor: torch.Tensor) -> bool:
    return tensor.movedim(1, -1).is_contiguous()


def _max_pool(handle: Handle, node: Node, x: torch.Tensor) -> Kernel | None:
    kernel = handle.target.runtime._glue.max_pool
    is_usual = per_axis(node.argument(4, "dilation", 1), 2) == (1, 1) and not node.argument(5, "ceil_mode")
    if kernel is None or x.dim() != 4 or not is_usual:
        return None
    window, pad = per_axis(node.argument(1, "kernel_size"), 2), per_axis(node.argument(3, "padding", 0), 2)
    stride = per_axis(node.argument(2, "stride") or window, 2)
    axes = zip(x.shape[2:], window, stride, pad, strict=True)
    sides = [(side + 2 * p - w) // s + 1 for side, w, s, p in axes]

    def writing(out: torch.Tensor) -> Callable[[], None]:
        return partial(kernel, *(arrays.operand(handle, t, True) for t in (x, out)), window, stride, pad)

    return Kernel((*x.shape[:2], *sides), writing) if min(sides) > 0 else None


def _global_average(handle: Handle, node: Node, x: torch.Tensor) -> Kernel | None:
    if node.kind == "mean":
        is_global = node.argument(1, "dim") in ((2, 3), [2, 3], (-2, -1), [-2, -1], (-1, -2), [-1, -2])
    else:
        is_global = node.argument(1, "output_size") in (1, (1, 1), [1, 1])
    kernel = handle.target.runtime._glue.mean
    if kernel is None or not is_global or x.dim() != 4 or x.shape[2:].numel() > _MOST_AVERAGED_PIXELS:
        return None
    images, channels = x.shape[:2]

    def writing(out: torch.Tensor) -> Callable[[], None]:
        pixels, means = (arrays.operand(handle, tensor, True) for tensor in (x, out))
        return partial(kernel, pixels.reshape(images, -1, channels), means.reshape(images, channels))

    return Kernel((images, channels, *node.results[0].shape[2:]), writing)


def _linear(handle: Handle, node: Node, x: torch.Tensor) -> Kernel | None:
    kernel, weights = handle.target.runtime._glue.linear, [value.constant for value in node.reads[1:]]
    if (
        kernel is None
        or x.dim() != 2
        or len(x) > _MOST_LINEAR_ROWS
        or node.argument(1, "weight") is not node.reads[1]
    ):
        return None
    w: Any = weights[0]
    if any(t is None or not (t.is_contiguous() and t.numel()) or t.is_neg() for t in weights) or w.dim() != 2:
        return None
    bias = weights[1] if len(weights) > 1 else None
    if w.shape[1] != x.shape[1] or (bias is not None and bias.shape != (len(w),)):
        return None

    def writing(out: torch.Tensor) -> Callable[[], None]:
        return partial(kernel, *(t if t is None else arrays.array(handle, t) for t in (x, w, bias, out)))

    return Kernel((len(x), len(w)), writing)


_MATCHES = {
    "max_pool2d": _max_pool,
    "adaptive_avg_pool2d": _global_average,
    "mean": _global_average,
    "linear": _linear,
}
