"""Matches a graph's poolings and classifier to the kernels that a target's runtime offers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from miopen_py.handle import Handle
from miopen_py.torch import devices
from miopen_py.torch.graph import Node, Value
from miopen_py.torch.lowering import per_axis


class Kernel(NamedTuple):
    """Its result has this shape, with the channels last. `writing(out)` gives the call."""

    shape: tuple[int, ...]
    writing: Callable[[torch.Tensor], Callable[[], None]]

    def empty(self, like: torch.Tensor) -> torch.Tensor:
        # A single pixel is in both formats at once, and PyTorch's views expect the usual strides.
        return devices.empty(self.shape, like, self.shape[2:] != (1, 1))

    def fits(self, out: torch.Tensor) -> bool:
        return _is_packed(out)


def kernel_for(handle: Handle, node: Node, tensors: Mapping[Value, torch.Tensor]) -> Kernel | None:
    """The kernel reads the operands in place, so it can be called again when they hold other values."""
    if (match := _MATCHES.get(node.kind)) is None or (x := tensors.get(node.reads[0])) is None:
        return None
    alike = all(value.dtype == x.dtype for value in (*node.reads, *node.results))
    is_usual = alike and x.dtype in devices.DTYPES and x.dim() > 1 and x.numel() and not x.is_neg()
    return (
        match(handle, node, x)
        if is_usual and node.argument(0, "input") is node.reads[0] and _is_packed(x)
        else None
    )


def _is_packed(tensor: torch.Tensor) -> bool:
    return tensor.movedim(1, -1).is_contiguous()


def _max_pool(handle: Handle, node: Node, x: torch.Tensor) -> Kernel | None:
    kernel = handle.target.runtime.max_pool
    is_usual = per_axis(node.argument(4, "dilation", 1), 2) == (1, 1) and not node.argument(5, "ceil_mode")
    if kernel is None or x.dim() != 4 or not is_usual:
        return None
    window, pad = per_axis(node.argument(1, "kernel_size"), 2), per_axis(node.argument(3, "padding", 0), 2)
    stride = per_axis(node.argument(2, "stride") or window, 2)
    axes = zip(x.shape[2:], window, stride, pad, strict=True)
    sides = [(side + 2 * p - w) // s + 1 for side, w, s, p in axes]

    def writing(out: torch.Tensor) -> Callable[[], None]:
        return partial(kernel, *(devices.operand(handle, t, True) for t in (x, out)), window, stride, pad)

    return Kernel((*x.shape[:2], *sides), writing) if min(sides) > 0 else None


_MATCHES = {"max_pool2d": _max_pool}
