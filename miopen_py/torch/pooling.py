"""Max pooling by the target's own kernel, where it has one: PyTorch's also works out indices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from miopen_py.handle import Handle
from miopen_py.torch import devices
from miopen_py.torch.lowering import per_axis

_PARAMETERS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")


def max_pool2d(handle: Handle, original: Callable[..., Any], x: Any, *arguments: Any, **keywords: Any) -> Any:
    given = dict(zip(_PARAMETERS, arguments, strict=False)) | keywords
    kernel = getattr(handle.target.runtime, "max_pool", None)
    usual = per_axis(given.get("dilation", 1), 2) == (1, 1) and not given.get("ceil_mode")
    if not (kernel and usual and x.dim() == 4 and x.dtype in devices.DTYPES and devices.is_channels_last(x)):
        return original(x, *arguments, **keywords)
    window, pad = per_axis(given["kernel_size"], 2), per_axis(given.get("padding", 0), 2)
    stride = per_axis(given.get("stride") or window, 2)
    sides = [
        (side + 2 * p - w) // s + 1 for side, w, s, p in zip(x.shape[2:], window, stride, pad, strict=True)
    ]
    if min(sides) < 1 or not x.numel():
        return original(x, *arguments, **keywords)
    out: torch.Tensor = devices.empty((*x.shape[:2], *sides), x, True)
    kernel(devices.operand(handle, x, True), devices.operand(handle, out, True), window, stride, pad)
    return out
