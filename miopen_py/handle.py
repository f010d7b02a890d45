"""A target, its find-db and the rules for choosing, as users hold them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from miopen_py import system
from miopen_py.contracts.problem import Problem
from miopen_py.contracts.target import Target
from miopen_py.registry.packages import sibling
from miopen_py.registry.solvers import Registry

if TYPE_CHECKING:
    from miopen_py.engine import Engine
    from miopen_py.selection.dispatcher import Measure
    from miopen_py.tuning.tuner import Tuner
    from miopen_py.tuning.worker import Worker

Where = str | os.PathLike[str]


@attrs.frozen
class Stats(Mapping[str, int]):
    """What a handle has done so far. A repeat that its cache answers counts as neither hit nor miss."""

    db_hits: int
    db_misses: int
    measurements: int
    compiles: int

    def __getitem__(self, name: str) -> int:
        return attrs.asdict(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(attrs.asdict(self))

    def __len__(self) -> int:
        return len(attrs.asdict(self))


@attrs.frozen(init=False, eq=False, repr=False, slots=False)
class Handle:
    """A target, its find-db and the rules for choosing. Its settings never change; threads may share it."""

    target: Target
    mode: str
    heuristic: str
    exclude: frozenset[str]
    workspace_limit: int | None
    deterministic: bool
    accuracy: str
    threads: int
    registry: Registry
    cache_dir: Path
    engine: Engine  # internal
    _worker: Worker
    _twins: dict[tuple[str, frozenset[str]], Handle]

    def __init__(
        self,
        target: str | Target = "cpu",
        db: Where | None = None,
        *,
        system_db: Where | None = None,
        mode: str = "fast",
        heuristic: str | None = None,
        tunanet: Where | None = None,
        exclude: Iterable[str] | None = (),
        workspace_limit: int | None = None,
        deterministic: bool = False,
        accuracy: str = "standard",
        threads: int | None = None,
        registry: Registry | None = None,
        cache_dir: Where | None = None,
        environ: Mapping[str, str] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        with system.no_fork:
            sibling("finddb")  # before anything imports it
            from miopen_py.engine import Engine
            from miopen_py.tuning.learning.heuristic import Stored
            from miopen_py.tuning.worker import Worker

        self._wrap(Engine(arguments, Stored, self._measuring()), Worker)

    def _wrap(self, engine: Engine, worker: type[Worker]) -> None:
        self.__attrs_init__(
            engine.target,
            engine.mode,
            engine.heuristic,
            engine.context.exclude,
            engine.context.workspace_limit,
            engine.context.deterministic,
            engine.context.accuracy,
            engine.threads,
            engine.registry,
            engine.cache_dir,
            engine,
            worker(engine),
            {},
        )

    def _measuring(self) -> Measure:
        # Solutions keep the dispatcher alive, but the tuning worker should end with the handle.
        return partial(_measure, weakref.proxy(self))

    @property
    def db(self) -> str:
        """Where the find-db is, with any password hidden."""
        return str(self.engine.store.location)

    @property
    def stats(self) -> Stats:
        counted = self.engine.counters
        return Stats(counted.db_hits, counted.db_misses, counted.measurements, self.engine.compiles)

    def replace(self, **changes: Any) -> Handle:
        """A new handle with some arguments changed. An in-memory database is not shared."""
        return Handle(**{**self.engine.arguments, **changes})

    def close(self) -> None:
        """End the tuning worker and close connections. The handle reopens them if it is used again."""
        for other in list(self._twins.values()):
            other.close()
        self._worker.stop()
        self.engine.store.close()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Handle({self.target.identity.name!r}, db={self.db!r}, mode={self.mode!r})"


def twin(handle: Handle, *, accuracy: str | None = None, requested: frozenset[str] = frozenset()) -> Handle:
    """One with another accuracy, or whose searches also try `requested`. See `Engine.twin`."""
    changes = (accuracy or handle.accuracy, handle.engine.requested | requested)
    if changes == (handle.accuracy, handle.engine.requested):
        return handle
    if changes not in handle._twins:
        other = object.__new__(Handle)
        other._wrap(handle.engine.twin(*changes, other._measuring()), type(handle._worker))
        handle._twins.setdefault(changes, other)
    return handle._twins[changes]


def tuner(handle: Handle, **limits: Any) -> Tuner:
    """One that uses the handle's worker process."""
    with system.no_fork:
        from miopen_py.tuning.tuner import Tuner

    return Tuner(handle._worker, **limits)


def _measure(handle: Handle, problem: Problem, force: bool) -> str | None:
    report = tuner(handle, force=force).tune_one(problem)
    skipped = [failure for failure in report.failures if failure.outcome == "skipped"]
    if report.tuned is None and skipped:
        return f"{skipped[0].solver} could not be measured: {skipped[0].detail}"
    return None
