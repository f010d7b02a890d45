"""Which objects written in C can be guarded: no line of Python shows what they read or do."""

from __future__ import annotations

import collections
import enum
import re
import threading
import types
from functools import lru_cache
from typing import Any

import numpy as np

from miopen_py.errors import describe, reraise_interruption


class Unguardable(Exception):
    """Its text completes "the call is not fused, since ..."."""


def why_unguardable(error: Exception) -> str:
    """An object may raise anything as it is looked into, and that must not reach the model's own code."""
    reraise_interruption(error)
    return str(error) if isinstance(error, Unguardable) else f"watching its state raised {describe(error)}"


CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)
# Nothing in them changes, or nothing that a result could depend on.
CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, type(...), type(NotImplemented)),
    *(enum.Enum, re.Pattern, np.generic, np.dtype, np.ufunc, type(np.prod), np.finfo, np.iinfo),
    *(types.CodeType, types.GenericAlias, types.UnionType, type(threading.Lock()), type(threading.RLock())),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, type(collections.namedtuple("_", "a").a)),  # type: ignore[attr-defined]
)
_TRANSPARENT = (
    *CONTAINERS,
    collections.OrderedDict,
    collections.defaultdict,
    types.SimpleNamespace,
    threading.local,
)
_PURE_MODULES = frozenset(
    "builtins math cmath operator itertools functools collections bisect heapq typing types abc warnings sre "
    "string numpy".split()
)
_IMPURE_BUILTINS = frozenset(
    "print open input id hash exec eval globals breakpoint __import__ fromfile".split()
)


@lru_cache(maxsize=1024)
def native_bases(kind: Any) -> tuple[type, ...]:
    return tuple(base for base in kind.__mro__[:-1] if any(_is_native(base, v) for v in vars(base).values()))


def _is_native(base: type, member: Any) -> bool:
    return (
        isinstance(member, types.WrapperDescriptorType | types.MethodDescriptorType)
        and member.__objclass__ is base
    )


def check_instance(value: Any) -> None:
    """All that it holds must lie in its attributes and items."""
    kind: Any = type(value)
    for base in native_bases(kind):
        if base not in _TRANSPARENT and base is not types.ModuleType and base.__module__ != "typing":
            raise Unguardable(f"it uses a {type(value).__name__}, whose state cannot be watched")


def check_pure(module: str | None, name: str) -> None:
    """Of a function or a class. A module's part in C has its name with an underscore."""
    package = (module or "").lstrip("_").partition(".")[0]
    if package not in _PURE_MODULES or name in _IMPURE_BUILTINS or "random" in (module or ""):
        raise Unguardable(f"it calls {name}")
