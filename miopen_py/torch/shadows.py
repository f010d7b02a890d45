"""Stand-ins for a model's modules that run its own code, but on our convolutions.

A shadow has its module's very `__dict__`, so attributes, mode, parameters and hooks are shared both ways.
Only its class differs: its children are shadows too, and its `forward` tries fused steps first. The
model itself is never touched.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, MutableMapping
from functools import cache, cached_property
from typing import Any

import torch
from torch.nn.modules.conv import _ConvNd

from miopen_py.storage.provenance import global_names
from miopen_py.torch.graph import leaves
from miopen_py.torch.lowering import FUNCTIONS
from miopen_py.torch.obstacles import opaque_state
from miopen_py.torch.region import Declined, Region
from miopen_py.torch.session import NEEDS_NO_GRAD, Convolving, Session


class Stand:
    """What a shadow knows beyond its module's attributes."""

    def __init__(self, session: Session, module: torch.nn.Module, name: str) -> None:
        self.session, self.module, self.name = session, module, name
        self.region = Region(
            session, module.forward, lambda: list(module.modules()), lambda: _names(module, name)
        )
        self.is_leaf = isinstance(module, _ConvNd) or not any(map(_has_convolution, module.children()))
        forward = inspect.unwrap(type(module).forward)
        # A list or dictionary of modules has no code of its own.
        code = None if forward is torch.nn.Module.forward else getattr(forward, "__code__", None)
        names = set(code.co_names if code else ())
        # `type(child)` would tell a shadow from its module, so such code keeps its own children.
        self.keeps_children = code is not None and "type" in names and "type" in global_names(code)
        self.is_leaf |= self.keeps_children or not names.isdisjoint(f.__name__ for f in FUNCTIONS)
        self._trainable: torch.Tensor | None = None  # saves a search at each call
        self._children: dict[str, tuple[Any, type, Any]] = {}

    @cached_property
    def names_at_first(self) -> dict[int, str]:
        return _names(self.module, self.name)

    def child(self, name: str) -> Any:
        module, known = self.module._modules[name], self._children.get(name)
        if known is None or known[0] is not module or known[1] is not type(module):
            wanted = module is not None and not self.keeps_children and _has_convolution(module)
            standing = shadow(self.session, module, f"{self.name}.{name}".lstrip(".")) if wanted else module
            known = self._children[name] = (module, type(module), standing)
        return known[2]

    def run(self, forward: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """As fused steps if it can; else by `forward`, the module's own code on the shadow."""
        if self.module.training:
            return self._unfused("unfused for training", forward, arguments, keywords)
        if self._needs_gradients((arguments, keywords)):
            return self._unfused(NEEDS_NO_GRAD, forward, arguments, keywords)
        try:
            self.session.obstacles.pop(self.name, None)
            return self.region(arguments, keywords)
        except Declined as declined:
            reason = self.session.obstacles[self.name] = str(declined)
        try:
            return self._unfused(f"unfused, since {reason}", forward, arguments, keywords)
        except Exception:
            self.region.obstacles.forget(reason)
            raise

    def _unfused(self, note: str, forward: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        if not self.is_leaf:
            return forward(*arguments, **keywords)
        with Convolving(self.session, self.name, note, self.names_at_first):
            return forward(*arguments, **keywords)

    def _needs_gradients(self, given: Any) -> bool:
        if not torch.is_grad_enabled():
            return False
        if self._trainable is None or not self._trainable.requires_grad:
            self._trainable = next((p for p in self.module.parameters() if p.requires_grad), None)
        return self._trainable is not None or any(t.requires_grad for t in leaves(given, torch.Tensor))


def _names(root: torch.nn.Module, prefix: str) -> dict[int, str]:
    """The layer of each parameter, by id. A parametrised layer keeps its tensors in a child."""
    return {
        id(tensor): name.partition("parametrizations.")[0].removesuffix(".")
        for name, module in root.named_modules(prefix=prefix)
        for tensor in module.parameters(recurse=False)
    }


class _Children(MutableMapping[str, Any]):
    """Reading gives shadows, and writing reaches the module."""

    def __init__(self, stand: Stand) -> None:
        self._stand, self._modules = stand, stand.module._modules

    def __getitem__(self, name: str) -> Any:
        return self._stand.child(name)

    def __setitem__(self, name: str, module: Any) -> None:
        self._modules[name] = _original(module)

    def __delitem__(self, name: str) -> None:
        del self._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


def _original(value: Any) -> Any:
    """A shadow must never become part of the model."""
    return value._stand.module if "_stand" in getattr(type(value), "__slots__", ()) else value


def shadow(session: Session, module: torch.nn.Module, name: str) -> torch.nn.Module:
    """The module itself where it cannot have one."""
    if (reason := _why_not_shadowed(module)) is not None:
        session.bypassed[name] = reason
        return module
    if (known := session.shadows.get((id(module), type(module)))) is not None:
        return known
    try:
        standing = object.__new__(_shadow_class(module.__class__))
    except Exception:
        session.bypassed[name] = "its class cannot be subclassed"
        return module
    object.__setattr__(standing, "__dict__", vars(module))
    object.__setattr__(standing, "_stand", Stand(session, module, name))
    session.shadows[id(module), type(module)] = standing
    return standing


def _why_not_shadowed(module: torch.nn.Module) -> str | None:
    if (state := opaque_state(module)) is not None:
        return f"it is {state}"
    return "its `forward` is set on the instance" if "forward" in vars(module) else None


def _has_convolution(module: torch.nn.Module) -> bool:
    return any(isinstance(inner, _ConvNd) for inner in module.modules())


@cache
def _shadow_class(base: Any) -> Any:
    class Shadow(base):
        __slots__ = ("_stand",)
        __class__ = property(lambda self: base)

        def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
            return base(*arguments, **keywords)

        @property
        def _modules(self) -> _Children:
            return _Children(self._stand)

        def __getattr__(self, name: str) -> Any:
            stand = self._stand
            return stand.child(name) if name in stand.module._modules else super().__getattr__(name)

        # Hooks receive the shadow, and often use it as a key.
        def __eq__(self, other: object) -> bool:
            return other is self or other is self._stand.module

        def __hash__(self) -> int:
            return hash(self._stand.module)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(self._stand.module, name, _original(value))

        # Copies are of the module.
        def __reduce_ex__(self, protocol: Any) -> Any:
            return self._stand.module.__reduce_ex__(protocol)

        def _replicate_for_data_parallel(self) -> Any:
            return self._stand.module._replicate_for_data_parallel()

        def forward(self, *arguments: Any, **keywords: Any) -> Any:
            return self._stand.run(super().forward, arguments, keywords)

    Shadow.__name__, Shadow.__qualname__ = base.__name__, base.__qualname__
    return Shadow
