"""Finds solver classes in files and installed packages."""

from __future__ import annotations

import hashlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from miopen_py import system
from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import Solver
from miopen_py.errors import BadSetting, PluginWarning, describe, reraise_interruption
from miopen_py.registry.mistakes import mistakes

ENTRY_POINT_GROUP = "miopen_py.solvers"


def check_solver_class(cls: Any) -> type[Solver]:
    if not (inspect.isclass(cls) and issubclass(cls, Solver) and cls is not Solver):
        raise BadSetting(f"a solver must be a subclass of miopen_py.Solver, not {cls!r}")
    for attribute in ("name", "target", "algorithm"):
        if not (isinstance(getattr(cls, attribute), str) and getattr(cls, attribute)):
            raise BadSetting(f"{cls.__name__}.{attribute} must be a non-empty string")
    if not cls.target.islower() or ":" in cls.target:
        raise BadSetting(f"{cls.__name__}.target must be a family such as 'cpu' or 'gpu', not {cls.target!r}")
    if not all(inspect.isclass(kind) and issubclass(kind, Problem) for kind in problem_types(cls)):
        raise BadSetting(f"{cls.__name__}.problem_type must be a Problem class, or a tuple of them")
    return cls


def warn_of_mistakes(cls: type[Solver]) -> None:
    for mistake in mistakes(cls):
        # From one place, so that a class which is loaded and then registered is reported once.
        warnings.warn(mistake, PluginWarning, stacklevel=1)


def problem_types(solver: type[Solver] | Solver) -> tuple[type[Problem], ...]:
    declared = solver.problem_type
    return tuple(declared) if isinstance(declared, tuple | list) else (declared,)


def load_plugin(path: str | os.PathLike[str]) -> list[type[Solver]]:
    """Run a Python file and return the solvers that it defines. If it raises, warn and return none."""
    file = Path(os.path.realpath(os.path.expanduser(path)))
    if not os.path.isfile(file):
        raise BadSetting(f"the plug-in file {path} does not exist")
    name = f"miopen_py_plugin_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_loader(name, importlib.machinery.SourceFileLoader(name, str(file)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        found = _solvers_in(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        reraise_interruption(error)
        warnings.warn(f"the plug-in {path} was skipped: {describe(error)}", PluginWarning, stacklevel=2)
        return []
    if not found:
        warnings.warn(f"the plug-in {path} defines no solver", PluginWarning, stacklevel=2)
    return found


@cache
def installed_solvers() -> tuple[type[Solver], ...]:
    """Those of the entry-point group. An entry point names a class, a list of classes, or a module."""
    with system.no_fork:
        from importlib.metadata import entry_points

    found: list[type[Solver]] = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            found += _solvers_in(entry.load())
        except (Exception, SystemExit) as error:
            reraise_interruption(error)
            message = f"the plug-in {entry.name} ({entry.value}) was skipped: {describe(error)}"
            warnings.warn(message, PluginWarning, stacklevel=2)
    return tuple(found)


def _solvers_in(source: Any) -> list[type[Solver]]:
    if not isinstance(source, ModuleType):
        listed = source if isinstance(source, list | tuple) else [source]
    else:
        defined = [
            value
            for name, value in vars(source).items()
            if inspect.isclass(value)
            and issubclass(value, Solver)
            and f"{value.__module__}.".startswith(f"{source.__name__}.")
            and not name.startswith("_")
        ]
        listed = [cls for cls in defined if _is_complete(cls)]
        for cls in defined:
            if not (_is_complete(cls) or cls.__subclasses__()):  # a misspelling may be why
                warn_of_mistakes(cls)
    for cls in listed:
        warn_of_mistakes(check_solver_class(cls))
    return list(listed)


def _is_complete(cls: type[Solver]) -> bool:
    return cls.IsApplicable is not Solver.IsApplicable and cls.GetSolution is not Solver.GetSolution
