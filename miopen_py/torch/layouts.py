"""Where a tensor's axes lie in memory, by PyTorch's own rules: a model may `view` any result."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from miopen_py.graph import formats
from miopen_py.graph.formats import dense_strides
from miopen_py.torch import compat


def copied(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, channels_last)).copy_(tensor)


def pattern(tensor: torch.Tensor) -> Hashable:
    return formats.pattern(tensor.shape, tensor.stride())


def convolves_channels_last(x: torch.Tensor, w: torch.Tensor, bias: Any, geometry: tuple[Any, ...]) -> bool:
    """Whether PyTorch's convolution gives that format. Some of its backends cannot."""
    if x.dim() == 3:  # it makes these images of one row, and the input contiguous
        if w.stride() == dense_strides(w.shape, False) and 1 not in x.shape[1:]:
            return False
        images, filters = x.contiguous().unsqueeze(2), w.unsqueeze(2)
    elif formats.is_channels_last(x.shape, x.stride()) or formats.is_channels_last(w.shape, w.stride()):
        images, filters = x, w
    else:
        return False
    return compat.backend_keeps_channels_last(images, filters, x, w, bias, *geometry)
