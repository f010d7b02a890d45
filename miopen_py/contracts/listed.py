"""What a workload needs of the library's own problem types, and the register of all types by key prefix."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import attrs

from miopen_py.contracts.problem import Problem
from miopen_py.errors import BadProblem

PROBLEM_TYPES: dict[str, Any] = {}


def register_problem_type(kind: Any) -> None:
    """From now on, keys that start with the class's own `key_prefix`, if any, go to its `from_key`."""
    prefix = vars(kind).get("key_prefix")
    if prefix is None:
        return
    if not (isinstance(prefix, str) and re.fullmatch(r"[a-z][a-z0-9_]*-", prefix)):
        raise BadProblem(f'the key_prefix of {kind.__name__} must be a word such as "scan-", not {prefix!r}')
    if not hasattr(kind, "from_key"):
        raise BadProblem(f"{kind.__name__} has a key_prefix, so it needs the class method from_key")
    # attrs and reloading both make a second class of the same name.
    if (known := PROBLEM_TYPES.get(prefix, kind)).__name__ != kind.__name__:
        raise BadProblem(f"{kind.__name__} cannot take the key prefix {prefix!r} of {known.__name__}")
    PROBLEM_TYPES[prefix] = kind


class ListedProblem(Problem):
    """A problem that a workload's file can hold, as its key or else as its attrs fields."""

    __slots__ = ()

    _directions: ClassVar[tuple[str, ...]]
    _required: ClassVar[tuple[str, ...]]  # the fields that have no default

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        register_problem_type(cls)

    @abstractmethod
    def _overridden(self, *, batch: Any, dtype: Any, layout: Any, direction: Any) -> ListedProblem:
        """With the command line's overrides, as far as they apply. None changes nothing."""

    @abstractmethod
    def _described(self) -> dict[str, Any]:
        """JSON values that `_from_described` turns back into this very problem."""

    @classmethod
    def _from_described(cls, described: Mapping[str, Any]) -> Self:
        names = attrs.fields_dict(cls)  # type: ignore[arg-type]
        if unknown := described.keys() - names:
            raise BadProblem(f"unknown field {min(unknown)!r}; the fields are {', '.join(names)}")
        if missing := [name for name in cls._required if name not in described]:
            raise BadProblem(f"the field {missing[0]} is missing")
        return cls(**described)


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
