"""The versions that a measurement depends on, so that an edit or an upgrade makes it stale unaided."""

from __future__ import annotations

import dis
import hashlib
import inspect
import json
import site
import sys
import sysconfig
import weakref
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from miopen_py.contracts.solver import Solver
from miopen_py.contracts.target import Target
from miopen_py.errors import tolerating
from miopen_py.version import __version__

_digests: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def versions(target: Target, solver: Solver) -> dict[str, str]:
    return {**target.versions, "miopen-py": __version__, "solver": source_digest(type(solver))}


def is_built_in(cls: type) -> bool:
    """The target's versions cover the source of such a solver."""
    return cls.__module__.startswith("solvers.")


def source_digest(cls: type) -> str:
    """Fixed at the first call, which should come before the solver has filled any cache of its own."""
    if cls not in _digests:
        _digests[cls] = digest(cls.__qualname__ if is_built_in(cls) else list(_SourceWalk(cls).parts(cls)))
    return _digests[cls]


def stamp(measured_with: Mapping[str, str]) -> str:
    return digest(dict(measured_with))


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


class _SourceWalk:
    """Lists a solver's code, with the functions and constants of its author's that it uses.

    It reads bytecode rather than text: a class typed into a notebook has no file, and a file may have
    changed since it was imported. Other solvers in the same file do not count.
    """

    def __init__(self, cls: type) -> None:
        self._modules = {base.__module__ for base in cls.__mro__} - {Solver.__module__, "builtins"}
        self._packages = {name.partition(".")[0] for name in self._modules}
        self._seen: dict[int, Any] = {}

    def parts(self, value: Any, attributes: Collection[str] = ()) -> Iterator[str]:
        """Of a module, only `attributes` count."""
        if isinstance(value, bool | int | float | str | bytes | None):
            yield repr(value)
        elif isinstance(value, CodeType):
            yield from (value.co_code.hex(), *value.co_names, *self.parts(value.co_consts))
        elif isinstance(value, ModuleType):
            if self._is_authors(value.__name__):
                yield from self.parts(tuple(vars(value).get(name) for name in attributes))
        elif isinstance(value, tuple) or (isinstance(value, list) and self._first_visit(value)):
            yield from (part for item in value for part in self.parts(item))
        elif isinstance(value, set | frozenset):
            yield from sorted(part for item in value for part in self.parts(item))
        elif type(value) is dict and self._first_visit(value):
            yield from self.parts(tuple(value.items()))
        elif isinstance(value, type | FunctionType):
            if self._is_authors(value.__module__ or "") and self._first_visit(value):
                yield from self._class(value) if inspect.isclass(value) else self._function(value)
        elif isinstance(value, partial):
            yield from self.parts((value.func, value.args, value.keywords))
        elif isinstance(value, property):
            yield from self.parts(value.fget)
        elif isinstance(value, classmethod) or callable(value):  # a wrapped, cached or JIT-compiled function
            wrapped = getattr(value, "__wrapped__", None) or getattr(value, "fn", None)
            yield from self.parts(wrapped if isinstance(wrapped, FunctionType) else None)

    def _first_visit(self, value: Any) -> bool:
        first = id(value) not in self._seen
        self._seen[id(value)] = value
        return first

    def _is_authors(self, module: str) -> bool:
        """Our own packages are covered by their versions, and other libraries not at all."""
        package = module.partition(".")[0]
        if module in self._modules or package in ("miopen_py", "solvers", "finddb"):
            return module in self._modules
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        return package in self._packages or (bool(file) and not file.startswith(_library_roots()))

    def _class(self, cls: type) -> Iterator[str]:
        yield from self.parts(cls.__bases__)
        for name, member in sorted(vars(cls).items()):
            # A generated __hash__ holds a number that differs in every process.
            if name != "__hash__" and (callable(member) or not name.startswith(("__", "_abc_"))):
                yield from self.parts(member)

    def _function(self, function: Any) -> Iterator[str]:
        code = function.__code__
        yield from self.parts((code, function.__defaults__, function.__kwdefaults__))
        used = [function.__globals__.get(name) for name in global_names(code)]
        for cell in function.__closure__ or ():
            with tolerating(ValueError):  # not assigned yet
                used.append(cell.cell_contents)
        attributes = list(dict.fromkeys(all_names(code)))
        for value in used:
            yield from self.parts(value, attributes)


@cache
def _library_roots() -> tuple[str, ...]:
    return (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), *site.getsitepackages())


def all_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from all_names(constant)


def global_names(code: CodeType) -> Iterator[str]:
    """The globals that code reads."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)
