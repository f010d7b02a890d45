"""Notices when what a trace assumed about a model is no longer so."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_SAMPLES = 3
_watches: weakref.WeakSet[Contents] = weakref.WeakSet()


class Attributes:
    """The modules' attributes, children, parameters and hooks, by identity or plain equality."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._live: list[Any] = []
        for module in modules:
            fields = vars(module)
            inner = [
                v
                for name, v in fields.items()
                if type(v) in (list, dict, set) and name != "_non_persistent_buffers_set"
            ]
            self._live += [fields, module._forward_hooks, module._forward_pre_hooks, *inner]
        self._copies = [container.copy() for container in self._live]

    def changed(self) -> bool:
        try:
            return self._live != self._copies
        except (RuntimeError, ValueError):  # a tensor or an array has been replaced
            return True

    def restore(self) -> None:
        for live, copy in zip(self._live, self._copies, strict=True):
            if len(live) != len(copy) or any(
                a is not b for a, b in zip(_items(live), _items(copy), strict=True)
            ):
                live.clear()
                (live.extend if isinstance(live, list) else live.update)(copy)


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


class Contents:
    """The values of some tensors.

    A tensor's version counts most writes. It misses fused optimisers, which a step hook reports, and
    writes through `.data`, which a few sampled elements reveal on the CPU.
    """

    def __init__(self) -> None:
        _hook_optimisers()
        self._tensors: dict[int, torch.Tensor] = {}
        self._versioned: list[torch.Tensor] = []
        self._samples: list[np.ndarray] = []
        self._state: Any = self._read()
        self._stepped = False
        _watches.add(self)

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._tensors:
                self._tensors = {**self._tensors, id(tensor): tensor}
                self._versioned += [] if tensor.is_inference() else [tensor]
                self._samples += _sampled(tensor)
        self._state = self._read()

    def _read(self) -> Any:
        return (
            [tensor._version for tensor in self._versioned],
            [tensor.data_ptr() for tensor in self._tensors.values()],
            [sample.tobytes() for sample in self._samples],
        )

    def changed(self) -> bool:
        return self._stepped or self._read() != self._state


def _sampled(tensor: torch.Tensor) -> list[np.ndarray]:
    if tensor.device.type != "cpu" or not tensor.numel() or tensor.element_size() not in (2, 4, 8):
        return []
    span = 1 + sum((side - 1) * step for side, step in zip(tensor.shape, tensor.stride(), strict=True))
    words = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    flat = tensor.detach().as_strided([span], [1]).view(words).numpy()
    return [flat[:: max((span - 1) // (_SAMPLES - 1), 1)]]


@cache
def _hook_optimisers() -> None:
    def stepped(optimiser: Any, arguments: Any, keywords: Any) -> None:
        if watches := [watch for watch in _watches if not watch._stepped]:
            stepped_ids = {id(parameter) for group in optimiser.param_groups for parameter in group["params"]}
            for watch in watches:
                watch._stepped = not stepped_ids.isdisjoint(watch._tensors)

    register_optimizer_step_post_hook(stepped)
