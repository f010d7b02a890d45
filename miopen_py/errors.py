"""Every error and warning that the library raises."""

import importlib
from types import ModuleType


class Error(Exception):
    """The base of all miopen-py errors."""


class BadProblem(Error, ValueError):
    """A problem, key or workload that describes nothing computable."""


class BadOperand(Error, ValueError, TypeError):
    """An array or argument that a solution refuses before any kernel runs."""


class BadSetting(Error, ValueError):
    """A handle setting, solver class or config that cannot be used."""


class NoSolution(Error):
    """No solver is left for a problem. The message gives each solver's reason."""


class SolverError(Error):
    """A solver raised, or computed a wrong result."""


class DatabaseError(Error):
    """A find-db could not be used by an operation that cannot go on without it."""


class Warning(UserWarning):
    """The base of all miopen-py warnings."""


class DatabaseWarning(Warning):
    """A find-db is unusable; selection goes on with the heuristic."""


class PluginWarning(Warning):
    """A plug-in raised and was skipped."""


class PerformanceWarning(Warning):
    """A sizeable problem fell to the naive solver, or a capture failed."""


class WorkloadWarning(Warning):
    """Part of a workload file was skipped."""


class BoundsWarning(Warning):
    """An embedding call's indices or offsets were out of range, and a repaired copy was used."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f"{purpose} needs {error.name or module}: pip install 'miopen-py[{extra}]'") from None
    except OSError as error:  # a system library is missing, such as LightGBM's libgomp
        raise Error(f"{purpose} needs {module}, which cannot be loaded: {describe(error)}") from None


def describe(error: BaseException) -> str:
    """One line that names a foreign exception."""
    lines = str(error).strip().splitlines()
    if isinstance(error, Error) and lines:
        return lines[0]
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
