"""Stand-ins for a model's modules that run its own code, but on our convolutions.

A shadow has its module's very `__dict__`, so attributes, mode, parameters and hooks are shared both ways.
Only its class differs: its children are shadows too, and its `forward` tries fused steps first. The
model itself is never touched.
"""

from __future__ import annotations

import inspect
import itertools
from functools import cache
from typing import Any

import torch
from torch.nn.modules.conv import _ConvNd

from miopen_py.provenance import global_names
from miopen_py.torch.graph import leaves
from miopen_py.torch.lowering import FUNCTIONS
from miopen_py.torch.region import Declined, Region
from miopen_py.torch.session import Convolving, Session


class Stand:
    """What a shadow knows beyond its module's attributes."""

    def __init__(self, session: Session, module: torch.nn.Module, name: str) -> None:
        self.session, self.module, self.name = session, module, name
        self.region = Region(session, module.forward, lambda: list(module.modules()), self._names)
        self.is_leaf = isinstance(module, _ConvNd) or not any(map(_has_convolution, module.children()))
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        names = set(code.co_names if code else ())
        # `type(child)` would tell a shadow from its module, so such code keeps its own children.
        self.keeps_children = code is not None and "type" in names and "type" in global_names(code)
        self.is_leaf |= self.keeps_children or not names.isdisjoint(f.__name__ for f in FUNCTIONS)
        self._children: dict[str, tuple[Any, type, Any]] = {}

    def _names(self) -> dict[int, str]:
        named = self.module.named_modules(prefix=self.name)
        # A parametrised layer keeps its tensors in a child.
        return {
            id(tensor): name.partition("parametrizations.")[0].removesuffix(".")
            for name, module in named
            for tensor in module.parameters(recurse=False)
        }

    def child(self, name: str) -> Any:
        module, known = self.module._modules[name], self._children.get(name)
        if known is None or known[0] is not module or known[1] is not type(module):
            wanted = module is not None and not self.keeps_children and _has_convolution(module)
            standing = shadow(self.session, module, f"{self.name}.{name}".lstrip(".")) if wanted else module
            known = self._children[name] = (module, type(module), standing)
        return known[2]

    def needs_gradients(self, given: Any) -> bool:
        if not torch.is_grad_enabled():
            return False
        tensors = itertools.chain(leaves(given, torch.Tensor), self.module.parameters())
        return any(tensor.requires_grad for tensor in tensors)


def shadow(session: Session, module: torch.nn.Module, name: str) -> torch.nn.Module:
    """The module itself where it cannot have one: TorchScript, or a `forward` set on the instance."""
    if isinstance(module, torch.jit.ScriptModule) or "forward" in vars(module) or module._compiled_call_impl:
        return module
    if (known := session.shadows.get((id(module), type(module)))) is not None:
        return known
    try:
        standing = object.__new__(_shadow_class(module.__class__))
    except Exception:  # a class that refuses to be subclassed
        return module
    object.__setattr__(standing, "__dict__", vars(module))
    object.__setattr__(standing, "_stand", Stand(session, module, name))
    session.shadows[id(module), type(module)] = standing
    return standing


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
        def _modules(self) -> dict[str, Any]:
            return {name: self._stand.child(name) for name in self._stand.module._modules}

        def __getattr__(self, name: str) -> Any:
            return self._stand.child(name) if name in vars(self)["_modules"] else super().__getattr__(name)

        # Hooks receive the shadow, and often use it as a key.
        def __eq__(self, other: object) -> bool:
            return other is self or other is self._stand.module

        def __hash__(self) -> int:
            return hash(self._stand.module)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(self._stand.module, name, value)

        def forward(self, *arguments: Any, **keywords: Any) -> Any:
            stand = self._stand
            note = "unfused for training" if self.training else "unfused for gradients; use torch.no_grad()"
            if not (self.training or stand.needs_gradients((arguments, keywords))):
                try:
                    stand.session.obstacles.pop(stand.name, None)
                    return stand.region(arguments, keywords)
                except Declined as reason:
                    note = f"unfused, since {reason}"
                    stand.session.obstacles[stand.name] = str(reason)
            if not stand.is_leaf:
                return super().forward(*arguments, **keywords)
            with Convolving(stand.session, stand.name, note):
                return super().forward(*arguments, **keywords)

    Shadow.__name__, Shadow.__qualname__ = base.__name__, base.__qualname__
    return Shadow
