"""Tells calls apart: those with equal signatures can share a trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from miopen_py.torch import arrays, devices, layouts
from miopen_py.torch.graph import PLAIN, leaves
from miopen_py.torch.lowering import Unsupported
from miopen_py.torch.session import Session


class Call:
    """`inputs` are its distinct tensors, and `signature` is all else that a trace may depend on."""

    __slots__ = ("_setting", "arguments", "handle", "inputs", "keywords", "signature")

    def __init__(self, session: Session, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.arguments, self.keywords = arguments, keywords
        given = leaves((arguments, keywords), torch.Tensor)
        if not given or not all(map(arrays.is_plain, given)):
            raise Unsupported("its arguments are not plain dense tensors")
        self.inputs, repeats = given, None
        if len(given) > 1:  # one tensor may be passed twice
            ids = list(map(id, given))
            self.inputs, repeats = (
                list(dict(zip(ids, given, strict=True)).values()),
                tuple(map(ids.index, ids)),
            )
        device = given[0].device
        self.handle = session.handle_for(device)
        self._setting = (self.handle, devices.autocast_type(device), torch.is_grad_enabled(), repeats)
        self.signature = self._described(lambda t: (t.shape, t.stride(), t.dtype, t.device))

    def kind(self) -> Hashable:
        """The signature, sizes aside."""
        return self._described(lambda t: (layouts.pattern(t), t.dtype, t.device))

    def _described(self, describe: Callable[[torch.Tensor], Hashable]) -> Hashable:
        keywords = _described(self.keywords, describe) if self.keywords else ()
        return self._setting, _described(self.arguments, describe), keywords


def _described(given: Any, describe: Callable[[torch.Tensor], Hashable]) -> Any:
    if isinstance(given, torch.Tensor):
        return describe(given)
    if type(given) in (tuple, list):
        return type(given), *[_described(item, describe) for item in given]
    if type(given) is dict:
        return tuple([(name, _described(value, describe)) for name, value in given.items()])
    if type(given) not in PLAIN:
        raise Unsupported(f"an argument is a {type(given).__name__}")
    return type(given), given
