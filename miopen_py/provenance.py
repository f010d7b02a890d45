"""The versions that a measurement depends on, so that an edit or an upgrade makes it stale unaided."""

from __future__ import annotations

import dis
import hashlib
import inspect
import json
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from miopen_py.solver import Solver
from miopen_py.target import Target
from miopen_py.version import __version__

_digests: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def versions(target: Target, solver: Solver) -> dict[str, str]:
    cls = type(solver)
    if cls not in _digests:
        _digests[cls] = digest(list(_SourceWalk(cls).parts(cls)))
    return {**target.versions, "miopen-py": __version__, "solver": _digests[cls]}


def stamp(measured_with: Mapping[str, str]) -> str:
    return digest(dict(measured_with))


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


class _SourceWalk:
    """Lists a solver's code with the functions and constants of its own modules that it uses.

    It reads bytecode rather than text: a class typed into a notebook has no file, and a file may have
    changed since it was imported. Other solvers in the same file do not count.
    """

    def __init__(self, cls: type) -> None:
        self._modules = {base.__module__ for base in cls.__mro__} - {Solver.__module__, "builtins"}
        self._seen: set[int] = set()

    def parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, bool | int | float | str | bytes | None):
            yield repr(value)
        elif isinstance(value, tuple):
            for item in value:
                yield from self.parts(item)
        elif isinstance(value, frozenset):
            yield from sorted(part for item in value for part in self.parts(item))
        elif isinstance(value, CodeType):
            yield from (value.co_code.hex(), *value.co_names, *self.parts(value.co_consts))
        elif isinstance(value, staticmethod | classmethod):
            yield from self.parts(value.__func__)
        elif isinstance(value, type | FunctionType) and self._first_visit(value):
            yield from self._class(value) if inspect.isclass(value) else self._function(value)
        elif callable(value) and (
            wrapped := getattr(value, "__wrapped__", None) or getattr(value, "fn", None)
        ):
            yield from self.parts(wrapped)  # a cached or JIT-compiled function

    def _first_visit(self, value: type | FunctionType) -> bool:
        first = value.__module__ in self._modules and id(value) not in self._seen
        self._seen.add(id(value))
        return first

    def _class(self, cls: type) -> Iterator[str]:
        yield from self.parts(cls.__bases__)
        for name, member in sorted(vars(cls).items()):
            if callable(member) or not name.startswith("__"):
                yield from self.parts(member)

    def _function(self, function: Any) -> Iterator[str]:
        yield from self.parts((function.__code__, function.__defaults__))
        for name in _global_names(function.__code__):
            yield from self.parts(function.__globals__.get(name))
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            yield from self.parts(contents)


def _global_names(code: CodeType) -> Iterator[str]:
    """The globals that code reads."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
