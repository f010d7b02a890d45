"""Tells calls apart: those with equal signatures can share a recording."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from enum import Enum
from typing import Any

import numpy as np
import torch

from miopen_py.torch import arrays, compat, devices, layouts
from miopen_py.torch.layers import Layers
from miopen_py.torch.lowering import Unsupported

PLAIN = (
    *(type(None), int, float, complex, str, range, type(...), Enum, np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)


class Call:
    __slots__ = ("_setting", "arguments", "handle", "inputs", "keywords", "signature")

    def __init__(self, layers: Layers, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.arguments, self.keywords = arguments, keywords
        given: list[torch.Tensor] = []
        described = self._described(lambda t: given.append(t) or (t.shape, t.stride()))  # type: ignore[func-returns-value]
        if not given:
            raise Unsupported("it is given no tensor")
        self.inputs, repeats = given, None
        if len(given) > 1:  # one tensor may be passed twice
            places: dict[int, int] = {}
            repeats = tuple([places.setdefault(id(tensor), len(places)) for tensor in given])
            self.inputs = list({id(tensor): tensor for tensor in given}.values())
        device, modes = given[0].device, compat.function_modes()
        if repeats and any(tensor.device != device for tensor in given):
            raise Unsupported("its arguments are on several devices")
        if modes and not all(isinstance(mode, torch.device) for mode in modes):
            raise Unsupported("a function mode is on")
        self.handle = layers.handle_for(device)
        switches = (devices.autocast_type(device), torch.is_grad_enabled(), torch.get_default_dtype(), *modes)
        if device.type == "cuda":
            switches += (torch.backends.cuda.matmul.fp32_precision,)
        self._setting = (self.handle, switches, repeats)
        self.signature = (self._setting, described)

    def kind(self) -> Hashable:
        return self._setting, self._described(layouts.pattern)

    def _described(self, describe: Callable[[torch.Tensor], Hashable]) -> Hashable:
        return _described(self.arguments, describe), _described(self.keywords or None, describe)


def _described(given: Any, describe: Callable[[torch.Tensor], Hashable]) -> Any:
    if isinstance(given, torch.Tensor):
        if not arrays.is_plain(given):
            raise Unsupported("its arguments are not plain dense tensors")
        added = vars(given) and {name: v for name, v in vars(given).items() if not name.startswith("_dynamo")}
        return (
            describe(given),
            given.dtype,
            given.requires_grad,
            (added and _described(added, describe)) or (),
        )
    if type(given) in (tuple, list):
        return type(given), *[_described(item, describe) for item in given]
    if type(given) is dict:
        return dict, *[(name, _described(value, describe)) for name, value in given.items()]
    if not isinstance(given, PLAIN):
        raise Unsupported(f"an argument is a {type(given).__name__}")
    return type(given), given
