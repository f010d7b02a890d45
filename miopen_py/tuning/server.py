"""The worker process's side: rebuilds the engine, then serves one request at a time.

Replies are ("done", value), ("failed", Failure) or ("compiling", bool), each followed by the number of
kernels compiled and the warnings raised since the last one.
"""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import pickle
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from miopen_py import system
from miopen_py.contracts.choice import Option
from miopen_py.contracts.problem import Problem
from miopen_py.engine import Engine
from miopen_py.errors import Error, HostError, describe, tolerating
from miopen_py.errors import Warning as OurWarning
from miopen_py.execution import calls
from miopen_py.registry.solvers import Registry
from miopen_py.system import children
from miopen_py.tuning.bench import Bench, Measurement
from miopen_py.tuning.learning.heuristic import Stored
from miopen_py.tuning.worker import OUT_OF_MEMORY, Failure, Job


class _ParentModules(importlib.abc.MetaPathFinder):
    """The last resort for an import: modules that the parent loaded from files off its path."""

    def __init__(self, files: dict[str, str | None]) -> None:
        self._files = files

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._files:
            return None
        if (file := self._files[name]) is None:
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return importlib.util.spec_from_loader(name, importlib.machinery.SourceFileLoader(name, file))


class Server:
    def __init__(self, connection: Any, raised: list[warnings.WarningMessage]) -> None:
        self._connection, self._raised = connection, raised
        self._engine: Engine | None = None
        self._bench: Bench | None = None
        self._unloadable: dict[str, str] = {}
        self._reported_compiles = 0

    @property
    def engine(self) -> Engine:
        assert self._engine is not None
        return self._engine

    @property
    def bench(self) -> Bench:
        assert self._bench is not None
        return self._bench

    def serve(self) -> None:
        while True:
            try:
                request = self._connection.recv_bytes()
            except (EOFError, OSError):
                return
            try:
                method, arguments = pickle.loads(request)
                self._reply("done", getattr(self, method)(*arguments))
            except (Exception, SystemExit) as error:
                self._reply("failed", self._failure(error))

    def know_modules(self, files: dict[str, str | None]) -> None:
        system.parents_modules.update(files)
        sys.meta_path.append(_ParentModules(files))

    def open(self, arguments: dict[str, Any], pickled_solvers: dict[str, bytes]) -> None:
        registry = Registry()
        for name, pickled in pickled_solvers.items():
            try:
                registry.add(pickle.loads(pickled))
            except (Exception, SystemExit) as error:
                self._unloadable[name] = describe(error)
        self._raised.clear()  # the tuner has warned of these solvers already
        self._engine = Engine({**arguments, "registry": registry}, Stored)
        self._reported_compiles = self.engine.compiles

    def load(self, problem: Problem | None) -> None:
        self._bench = None  # frees the last problem's operands first
        if problem is not None:
            self._bench = Bench(self.engine.context, problem, self._compiling)

    def precompile(self, work: Sequence[tuple[Problem, Job]]) -> None:
        """Failures are left for the trials to find and report."""
        kernels: list[Any] = []
        for problem, job in work:
            with tolerating(Exception):
                solver = self._option(job).solver
                ctx = self.engine.context
                kernels += calls.build_plan(ctx, solver, problem.canonical(), job.config).kernels
            self._reply("compiling", False)
        with self._compiling(), tolerating(Exception):
            self.engine.target.runtime.compile(kernels)

    def measure(self, job: Job, to_beat_ms: float) -> Measurement:
        return self.bench.measure(self._option(job), to_beat_ms)

    def race(self, jobs: Sequence[Job], limit_s: float) -> list[list[float]]:
        return self.bench.race([self._option(job) for job in jobs], limit_s)

    def _option(self, job: Job) -> Option:
        for solver in self.engine.registry.solvers(self.engine.target.family):
            if solver.name == job.solver:
                if solver._library and solver._library not in sys.modules:
                    with self._compiling():
                        importlib.import_module(solver._library)
                return Option(solver, job.config, job.workspace, job.traits)
        raise _Unloadable(self._unloadable.get(job.solver, "its class cannot be pickled"))

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        self._reply("compiling", True)
        try:
            yield
        finally:
            self._reply("compiling", False)

    def _failure(self, error: BaseException) -> Failure:
        if isinstance(error, _Unloadable):
            return Failure("skipped", f"the worker process cannot load it: {error}")
        if isinstance(error, HostError):
            return Failure("skipped", str(error))
        if self._engine is None or children.is_native_fault(error):
            return Failure("crashed", describe(error), fatal=True)
        runtime = self._engine.target.runtime
        try:
            runtime.synchronize()
        except Exception:  # a GPU fault poisons its process
            return Failure("crashed", describe(error), fatal=True)
        if runtime.is_out_of_memory(error):
            return Failure("skipped", f"{OUT_OF_MEMORY}: {describe(error)}")
        return Failure("crashed", describe(error))

    def _reply(self, kind: str, value: Any) -> None:
        compiles = self._engine.compiles if self._engine else 0
        raised = [
            (w.category if issubclass(w.category, OurWarning) else UserWarning, str(w.message))
            for w in self._raised
            if issubclass(w.category, UserWarning)
        ]
        self._raised.clear()
        self._connection.send((kind, value, compiles - self._reported_compiles, raised))
        self._reported_compiles = compiles


class _Unloadable(Error):
    pass


def main(parent: str) -> None:
    connection = children.connect_to_parent(parent)
    with warnings.catch_warnings(record=True) as raised, suppress(ConnectionError):
        Server(connection, raised).serve()
