"""Every error and warning that the library raises."""

import importlib
import signal
import traceback
from types import FrameType, ModuleType
from typing import Any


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


class HostError(Error):
    """This machine forbids something that every kernel needs, so no solver is to blame."""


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
        install = f"run pip install '.[{extra}]' in miopen-py's source folder"
        raise Error(f"{purpose} needs {error.name or module}: {install}") from None
    except OSError as error:  # a system library is missing, such as LightGBM's libgomp
        reraise_interruption(error)
        raise Error(f"{purpose} needs {module}, which cannot be loaded: {describe(error)}") from None


def describe(error: BaseException) -> str:
    """One line that names a foreign exception."""
    lines = str(error).strip().splitlines()
    if isinstance(error, Error) and lines:
        return lines[0]
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def reraise_interruption(error: BaseException) -> None:
    """Raise the exception of a signal handler, if `error` is one or was raised in place of one.

    A request's timeout may be of any class, often `TimeoutError`, which is an `OSError`. So this comes
    first wherever an exception is swallowed, remembered or blamed on somebody.
    """
    passed: set[FrameType] = set()
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        if chain and passed.isdisjoint(frames[:1]):  # the caller was handling it before it called us
            return
        if _has_signal_handler(frames[1:]):
            raise link
        passed.update(frames)
        chain.append(link)
        link = link.__cause__ or link.__context__


def _has_signal_handler(frames: list[FrameType]) -> bool:
    """A handler is given the frame that it interrupts. One that has deleted it is still installed."""
    for frame in frames:
        code = frame.f_code
        given = list(map(frame.f_locals.get, code.co_varnames[: code.co_argcount + 1]))
        given += [value[-1] for value in given if type(value) is tuple and value]  # *arguments
        if frame.f_back is not None and any(value is frame.f_back for value in given):
            return True
    installed = [getattr(signal.getsignal(number), "__code__", None) for number in _SIGNALS if frames]
    return any(frame.f_code in installed for frame in frames)


_SIGNALS = signal.valid_signals()


class tolerating:
    """As `contextlib.suppress`, but an exception from a signal handler passes."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        if not isinstance(error, self._kinds):
            return False
        reraise_interruption(error)
        return True
