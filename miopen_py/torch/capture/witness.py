"""Sees the operators behind a function, which tell what it writes, draws and waits for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import torch

from miopen_py.graph.recording import leaves
from miopen_py.torch import compat


@attrs.define
class Seen:
    written: list[torch.Tensor] = attrs.Factory(list)
    peeked: list[torch.Tensor] = attrs.Factory(list)
    stranger: str = ""  # an operator of an extension, which may do anything
    is_pointwise: bool = True
    is_random: bool = False
    sizes_vary: bool = False
    uses_host: bool = False


class Witness:
    """It also sees those that TorchScript or an extension reaches with no function.

    It is no `TorchDispatchMode`, which imports the compiler and sets flags that all threads share.
    """

    def __init__(self, device: torch.device, refuse: Callable[[str], None]) -> None:
        self._device, self.refuse, self.is_expecting = device, refuse, False
        self.begin()

    def begin(self) -> None:
        self.seen = Seen()

    def is_infra_mode(self) -> bool:
        return False

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if self.is_expecting and (parts := compat.decomposition(operator)):  # as in inference mode
            try:
                compat.push_dispatch_mode(self)
                return parts(*arguments, **(keywords or {}))
            finally:
                compat.remove_dispatch_mode(self)
        if self.is_expecting:
            self._note(operator, arguments, keywords or {})
        else:
            self.refuse("it runs TorchScript or other native code")
        return operator(*arguments, **(keywords or {}))

    def _note(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        seen, tags, name = self.seen, operator.tags, operator.__name__
        tensors = leaves((arguments, keywords), torch.Tensor)
        seen.written += leaves(compat.written_operands(operator, arguments, keywords), torch.Tensor)
        if operator.namespace not in ("aten", "prims", "prim"):
            seen.stranger = str(operator)
        if torch.Tag.data_dependent_output in tags:
            seen.peeked += tensors
        is_masked = any(tensor.dtype in (torch.bool, torch.uint8) for tensor in tensors[1:])
        seen.sizes_vary |= torch.Tag.dynamic_output_shape in tags and (is_masked or name != "index.Tensor")
        seen.is_random |= torch.Tag.nondeterministic_seeded in tags and _draws(operator, arguments, keywords)
        seen.is_pointwise &= torch.Tag.pointwise in tags or operator.is_view or "copy" in name
        is_scatter = is_masked and "index_put" in name
        seen.uses_host |= is_scatter or any(t.device != self._device and t.dim() for t in tensors)


def _draws(operator: Any, arguments: Any, keywords: dict[str, Any]) -> bool:
    """Attention and dropout carry the tag even when they are told to drop nothing."""
    given = compat.named_operands(operator, arguments, keywords)
    return bool(given.get("train", given.get("training", True)) is not False and given.get("dropout_p", 1))
