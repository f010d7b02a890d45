"""Notices when what a trace assumed about a model is no longer so."""

from __future__ import annotations

import argparse
import copy
import ctypes
import operator
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from miopen_py.system import ProcessLock
from miopen_py.torch import stamps

_DEEPEST, _LONGEST = 4, 1 << 14  # of the objects and containers that are followed from a module
_SAMPLED_BYTES = 32

GLOBAL_HOOKS = (
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_forward_pre_hooks,
)
_SCALARS = (str, int, float, type(None))
_MODULES_OWN = frozenset(vars(torch.nn.Module()))
# What every module has, but no forward pass depends on.
_BOOKKEEPING = frozenset(name for name in _MODULES_OWN if "hook" in name or "persistent" in name) - {
    "_forward_hooks",
    "_forward_pre_hooks",
}
_version = operator.attrgetter("_version")
_watches: weakref.WeakSet[Contents] = weakref.WeakSet()
_watches_lock = ProcessLock()  # one thread may step an optimiser while another traces


class Attributes:
    """What some objects hold, a few levels deep, by identity or plain equality."""

    def __init__(self, roots: Iterable[Any]) -> None:
        found: dict[int, Any] = {}
        for root in roots:
            _collect(root, 0, found)
        stampable = dict if stamps.HAS_DICTIONARY_STAMPS else ()
        self._stamped = [live for live in found.values() if isinstance(live, stampable)]
        self._unstamped = [live for live in found.values() if not isinstance(live, stampable)]
        self._live = [*self._unstamped, *self._stamped]
        self._copies = [dict(live) if isinstance(live, dict) else copy.copy(live) for live in self._live]
        self._unstamped_copies = self._copies[: len(self._unstamped)]
        self._stamps = stamps.of_dictionaries(self._stamped)
        self._in_stamped, self._in_unstamped = _Places(self._stamped, found), _Places(self._unstamped, found)

    def changed(self) -> bool:
        try:
            if not self._stamps.stand():
                fresh = stamps.of_dictionaries(self._stamped)
                if self._live != self._copies or self._in_stamped.refilled():
                    return True
                self._stamps = fresh
            return self._unstamped != self._unstamped_copies or self._in_unstamped.refilled()
        except (RuntimeError, ValueError):  # a tensor or an array has been replaced
            return True

    def touched(self) -> bool:
        """Like `changed`, but by identity alone, so no tensor is ever compared."""
        return any(map(_differ, self._live, self._copies))

    def restore(self) -> None:
        for live, before in zip(self._live, self._copies, strict=True):
            if _differ(live, before):
                live.clear()
                (live.update if isinstance(live, dict | set) else live.extend)(before)


class _Places:
    """Where containers hold what an equal object could replace, whose later changes nobody would watch."""

    def __init__(self, containers: list[Any], found: dict[int, Any]) -> None:
        self._places = [
            (container, key, item)
            for container in containers
            if not isinstance(container, set)
            for key, item in (container.items() if isinstance(container, dict) else enumerate(container))
            if not isinstance(item, _SCALARS) and key not in _MODULES_OWN and _has_state(item, found)
        ]

    def refilled(self) -> bool:
        for container, key, item in self._places:  # noqa: SIM110 (a generator is slower)
            if container[key] is not item:
                return True
        return False


def _has_state(item: Any, found: dict[int, Any]) -> bool:
    if isinstance(item, torch.Tensor):
        return item.numel() == 1  # larger ones never compare as equal
    if isinstance(item, tuple):
        return any(_has_state(part, found) for part in item)
    is_followed = id(item) in found or id(getattr(item, "__dict__", None)) in found
    return is_followed and not isinstance(item, torch.nn.Module)


def _collect(value: Any, depth: int, found: dict[int, Any]) -> None:
    skipped = _BOOKKEEPING if isinstance(value, torch.nn.Module) else ()
    if not isinstance(value, dict | list | set | deque | tuple):
        if isinstance(value, torch.Tensor | type) or (depth and isinstance(value, torch.nn.Module)):
            return
        standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
        if standard and not isinstance(value, types.SimpleNamespace | argparse.Namespace):
            return
        value = getattr(value, "__dict__", ())
    if id(value) in found or len(value) > _LONGEST:
        return
    if not isinstance(value, tuple):
        found[id(value)] = value
    items = (
        [item for name, item in value.items() if name not in skipped] if skipped and value else _items(value)
    )
    for item in items if depth < _DEEPEST else ():
        if not isinstance(item, _SCALARS):
            _collect(item, depth + 1, found)


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _differ(live: Any, before: Any) -> bool:
    if isinstance(live, set):
        return bool(live != before)
    return len(live) != len(before) or any(map(operator.is_not, _items(live), _items(before)))


class Contents:
    """The values of some tensors.

    A tensor's version counts most writes. It misses fused optimisers, which a step hook reports, and
    writes through `.data`, which the bytes at its two ends reveal on the CPU.
    """

    def __init__(self) -> None:
        _hook_optimisers()
        self._tensors: dict[int, torch.Tensor] = {}
        self._versioned: list[torch.Tensor] = []
        self._banks: list[torch.Tensor] = []  # of several axes: one address can hold other views of them
        self._samples: list[Any] = []
        self._storages: list[Any] = []
        self._state, self._sampled = self._read(), b""
        self._stamps: stamps.Stamps | None = None
        self._written = False
        with _watches_lock.lock:
            _watches.add(self)

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        if new := {id(t): t for t in tensors if id(t) not in self._tensors and t.layout == torch.strided}:
            self._tensors = self._tensors | new
            self._versioned += [tensor for tensor in new.values() if not tensor.is_inference()]
            self._banks += [tensor for tensor in new.values() if tensor.dim() > 1]
            self._samples += [sample for tensor in new.values() for sample in _ends(tensor)]
            # While they live, no other tensor can come to have their addresses.
            self._storages += [tensor.untyped_storage() for tensor in new.values()]
            self._state, self._sampled = self._read(), b"".join(self._samples)
            self._stamps = stamps.of_tensors(list(self._tensors.values()))

    def _read(self) -> Any:
        return [
            *map(_version, self._versioned),
            *map(torch.Tensor.data_ptr, self._tensors.values()),
            *map(torch.Tensor.size, self._banks),
            *map(torch.Tensor.stride, self._banks),
        ]

    def changed(self) -> bool:
        # The samples may be read only while the addresses stand.
        return self._written or self._moved() or b"".join(self._samples) != self._sampled

    def _moved(self) -> bool:
        if self._stamps is not None and self._stamps.stand():
            return False
        fresh = self._stamps and stamps.of_tensors(list(self._tensors.values()))
        if self._read() != self._state:
            return True
        self._stamps = fresh
        return False


def _ends(tensor: torch.Tensor) -> list[Any]:
    """Live views of a tensor's first and last bytes."""
    if tensor.device.type != "cpu" or not tensor.numel():
        return []
    last = sum((side - 1) * step for side, step in zip(tensor.shape, tensor.stride(), strict=True))
    span = (last + 1) * tensor.element_size()
    window = ctypes.c_char * min(span, _SAMPLED_BYTES)
    offsets = {0, span - ctypes.sizeof(window)} if tensor.dim() > 1 else {0}
    return [window.from_address(tensor.data_ptr() + offset) for offset in offsets]


def written(tensors: Iterable[torch.Tensor]) -> None:
    """Report writes that versions do not count."""
    with _watches_lock.lock:
        watches = [watch for watch in _watches if watch._tensors and not watch._written]
    if watches:
        ids = set(map(id, tensors))
        for watch in watches:
            watch._written = not ids.isdisjoint(watch._tensors)


@cache
def _hook_optimisers() -> None:
    register_optimizer_step_post_hook(
        lambda optimiser, *_: written(p for group in optimiser.param_groups for p in group["params"])
    )
