"""The tuner's side of the worker: a long-lived process, replaced after a crash, a hang or a device fault.

It is a fresh interpreter, not a fork, and never imports the user's main module; classes defined there
travel by value.
"""

from __future__ import annotations

import os
import sys
import time
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, Literal

import attrs

from miopen_py import system
from miopen_py.contracts.choice import Option
from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import Traits
from miopen_py.engine import Engine
from miopen_py.errors import Error, tolerating

# For starting, making operands and compiling, none of which is a candidate's own running time.
PATIENCE_S = 1800.0
_WAKE_S = 0.25
_THREAD_VARIABLES = (*system.THREAD_VARIABLES, "OPENBLAS_NUM_THREADS")
OUT_OF_MEMORY = "out of memory"

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:-1]; from miopen_py.tuning.server import main; main(sys.argv[-1])"
)


@attrs.frozen
class Job:
    """An option, with its solver by name."""

    solver: str
    config: dict[str, Any]
    workspace: int
    traits: Traits

    @classmethod
    def of(cls, option: Option) -> Job:
        return cls(option.solver.name, option.config, option.workspace, option.traits)


@attrs.frozen
class Failure:
    """`skipped` says nothing about the candidate, and is not stored."""

    kind: Literal["crashed", "timed out", "skipped"]
    detail: str
    fatal: bool = False  # the process is of no further use
    killed: bool = False  # by SIGKILL, which is seldom the candidate's doing


class _Process:
    def __init__(self, variables: Mapping[str, str | None]) -> None:
        # OpenBLAS's threads would go on spinning after the reference, into the first measurement.
        environ = {"OPENBLAS_THREAD_TIMEOUT": "4", **os.environ, **variables}
        with system.no_fork, system.unpinned():
            from miopen_py.system.children import Child

            self.child = Child(
                [sys.executable, "-c", _BOOTSTRAP, *map(os.path.abspath, sys.path)],
                {name: value for name, value in environ.items() if value is not None},
            )
            self.connection = self.child.connection
            self.end = weakref.finalize(self, self.child.close)
            _processes.add(self)


def _disown_processes() -> None:
    """A forked copy of us that kept a lifeline open would keep its worker alive after our death."""
    for process in list(_processes):
        process.child.disown()
        process.end()


_processes: weakref.WeakSet[_Process] = weakref.WeakSet()
system.at_fork(after_in_child=_disown_processes)


class Worker:
    """Starts at the first request. One thread at a time may use it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._process: _Process | None = None
        self._solvers: list[Any] = []
        self._loaded: Problem | None = None
        self._warned: set[str] = set()
        self._abandoned = False
        self.variables: dict[str, str | None] = {}  # set in the process's environment; None removes one

    def start(self) -> None:
        self._check_wanted()
        solvers = self.engine.registry.solvers(self.engine.target.family)
        process = self._process
        if process and process.child.is_running() and solvers is self._solvers:
            return
        with system.no_fork:
            import cloudpickle

        self.stop()
        pickled = {}
        for solver in solvers:
            with tolerating(Exception):  # its trials are then skipped, with that reason
                pickled[solver.name] = cloudpickle.dumps(type(solver))
        arguments = {**self.engine.arguments, "threads": self.engine.threads, "registry": None}
        # Solvers that are built on NumPy or PyTorch are timed with as many threads as ours.
        threads = dict.fromkeys(_THREAD_VARIABLES, str(self.engine.threads))
        self._process = _Process(threads | self.variables)
        for request in (("know_modules", _module_files()), ("open", arguments, pickled)):
            if isinstance(failure := self._exchange(*request, timeout_s=PATIENCE_S), Failure):
                self.stop()
                raise Error(f"the tuning worker could not start: {failure.detail}")
        self._solvers = solvers  # only now is the process fit to keep

    def load(self, problem: Problem) -> Failure | None:
        """Have the problem's operands and reference ready."""
        self.start()
        if self._loaded != problem:
            self._loaded = None
            if (failure := self._exchange("load", problem, timeout_s=PATIENCE_S)) is not None:
                return Failure(
                    "skipped", f"its operands could not be made: {failure.detail}", killed=failure.killed
                )
            self._loaded = problem
        return None

    def unload(self) -> None:
        if self._process is not None and self._loaded is not None:
            self._loaded = None
            self._exchange("load", None, timeout_s=PATIENCE_S)

    def request(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        """The server method's result, or a `Failure`. Compiling restarts the timeout."""
        self.start()
        return self._exchange(method, *arguments, timeout_s=timeout_s)

    def _exchange(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        import cloudpickle

        process = self._process
        assert process is not None
        try:
            result = self._ask(process, cloudpickle.dumps((method, arguments)), timeout_s)
        except BaseException:  # a reply still to come would answer the next request
            self.stop()
            raise
        if isinstance(result, Failure) and result.fatal:
            self.stop()
        return result

    def _ask(self, process: _Process, request: bytes, timeout_s: float) -> Any:
        with tolerating(EOFError, OSError):
            process.connection.send_bytes(request)
            return self._await_reply(process, timeout_s)
        self._check_wanted()
        cause = f"the worker process {process.child.cause_of_death()}"
        return Failure("crashed", cause, fatal=True, killed=process.child.was_killed())

    def _await_reply(self, process: _Process, timeout_s: float) -> Any:
        allowed = timeout_s
        while True:
            deadline = time.monotonic() + allowed
            while not process.connection.poll(min(max(deadline - time.monotonic(), 0), _WAKE_S)):
                self._check_wanted()
                if time.monotonic() >= deadline:
                    return Failure("timed out", f"no result after {allowed:g} s", fatal=True)
            kind, value, compiles, raised = process.connection.recv()
            self.engine.counters.compiles += compiles
            for category, message in raised:
                if message not in self._warned:
                    self._warned.add(message)
                    warnings.warn(message, category, stacklevel=2)
            if kind != "compiling":
                return value
            allowed = PATIENCE_S if value else timeout_s

    def abandon(self) -> None:
        """From any thread: kill the process, blaming no trial, and make every request raise."""
        self._abandoned = True
        if (process := self._process) is not None:
            process.child.kill()

    def _check_wanted(self) -> None:
        if self._abandoned:
            self.stop()
            raise Error("the tuning run is over")

    def stop(self) -> None:
        process, self._process, self._loaded, self._solvers = self._process, None, None, []
        if process is not None:
            process.end()


def _module_files() -> dict[str, str | None]:
    """The source file of each loaded module; None for a bare parent of one."""
    files: dict[str, str | None] = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and name != "__main__":
            files[name] = file
    for name in list(files):
        while name := name.rpartition(".")[0]:
            files.setdefault(name, None)
    return files
