"""Attributes that an immutable problem computes once."""

from __future__ import annotations

from functools import cached_property
from typing import Any, TypeVar, cast

T = TypeVar("T")


class cached(cached_property[T]):
    """Without the lock of Python 3.11, which is slow and which a fork could leave held."""

    def __get__(self, instance: Any, owner: type | None = None) -> T:  # type: ignore[override]
        if instance is None:
            return cast("T", self)
        value = instance.__dict__[self.attrname] = self.func(instance)
        return value
