"""Notices when what a trace assumed about a model is no longer so."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_SAMPLED_BYTES = 32
_version = operator.attrgetter("_version")
_watches: weakref.WeakSet[Contents] = weakref.WeakSet()


class Attributes:
    """The modules' attributes, children, parameters and hooks, by identity or plain equality."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        containers: list[Any] = []
        for module in modules:
            fields = vars(module)
            containers += [fields, module._forward_hooks, module._forward_pre_hooks]
            containers += [value for value in fields.values() if type(value) in (list, dict, set)]
        self._empty = [container for container in containers if not container]
        self._live = [container for container in containers if container]
        self._copies = [container.copy() for container in self._live]

    def changed(self) -> bool:
        try:
            return any(self._empty) or self._live != self._copies
        except (RuntimeError, ValueError):  # a tensor or an array has been replaced
            return True

    def restore(self) -> None:
        for container in self._empty:
            container.clear()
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
    writes through `.data`, which its first few elements reveal on the CPU.
    """

    def __init__(self) -> None:
        _hook_optimisers()
        self._tensors: dict[int, torch.Tensor] = {}
        self._versioned: list[torch.Tensor] = []
        self._samples: list[memoryview] = []
        self._state: Any = self._read()
        self._stepped = False
        _watches.add(self)

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        if new := {id(tensor): tensor for tensor in tensors if id(tensor) not in self._tensors}:
            self._tensors = self._tensors | new
            self._versioned += [tensor for tensor in new.values() if not tensor.is_inference()]
            self._samples += [sample for tensor in new.values() for sample in _sampled(tensor)]
            self._state = self._read()

    def _read(self) -> Any:
        return (
            list(map(_version, self._versioned)),
            list(map(torch.Tensor.data_ptr, self._tensors.values())),
            b"".join(self._samples),
        )

    def changed(self) -> bool:
        return self._stepped or self._read() != self._state


def _sampled(tensor: torch.Tensor) -> list[memoryview]:
    """A live view of the tensor's first bytes."""
    if tensor.device.type != "cpu" or not tensor.numel() or 0 in tensor.stride():
        return []
    count = min(tensor.numel(), max(_SAMPLED_BYTES // tensor.element_size(), 1))
    return [tensor.detach().as_strided([count], [1]).view(torch.uint8).numpy().data]


@cache
def _hook_optimisers() -> None:
    def stepped(optimiser: Any, arguments: Any, keywords: Any) -> None:
        if watches := [watch for watch in _watches if not watch._stepped]:
            stepped_ids = {id(parameter) for group in optimiser.param_groups for parameter in group["params"]}
            for watch in watches:
                watch._stepped = not stepped_ids.isdisjoint(watch._tensors)

    register_optimizer_step_post_hook(stepped)
