"""Settings and caches. This is the only module that reads the environment."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from miopen_py import settings
from miopen_py.contracts.solver import ACCURACIES, Solver
from miopen_py.contracts.target import Target, TargetRequest
from miopen_py.engine import Engine
from miopen_py.errors import BadSetting
from miopen_py.registry.families import open_target
from miopen_py.registry.packages import sibling
from miopen_py.registry.solvers import DEFAULT, Registry

Where = str | os.PathLike[str]


@attrs.frozen
class Stats(Mapping[str, int]):
    """A snapshot. Repeats answered from the handle's cache count as neither hit nor miss."""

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
        sibling("finddb")  # before anything imports it
        from miopen_py.selection.dispatcher import Dispatcher
        from miopen_py.storage.store import Store
        from miopen_py.tuning.worker import Worker

        environ = dict(os.environ if environ is None else environ)
        if db is None:
            db = environ.get("MIOPEN_PY_DB") or settings.default_db()
        if system_db is None:
            system_db = environ.get("MIOPEN_PY_SYSTEM_DB") or None
        if cache_dir is None:
            cache_dir = environ.get("MIOPEN_PY_CACHE") or settings.default_cache_dir()
        if workspace_limit is not None:
            workspace_limit = settings.count("workspace_limit", workspace_limit, 0)
        if not isinstance(registry, Registry | None):
            raise BadSetting(f"registry must be a miopen_py.Registry, not {registry!r}")
        checked: dict[str, Any] = {
            "mode": settings.choice("mode", mode, settings.MODES),
            "exclude": settings.names("exclude", exclude or ()),
            "workspace_limit": workspace_limit,
            "deterministic": settings.flag("deterministic", deterministic),
            "accuracy": settings.choice("accuracy", accuracy, ACCURACIES),
            "threads": settings.threads(threads, environ),
            "registry": DEFAULT if registry is None else registry,
            "cache_dir": _absolute(settings.location("cache_dir", cache_dir)),
        }
        system = None if system_db is None else settings.location("system_db", system_db)
        if system is not None and os.path.exists(_absolute(system)):
            system = str(_absolute(system))  # for handles made from this one, after a change of directory
        if tunanet is not None:
            tunanet = _absolute(settings.location("tunanet", tunanet))
        opened = _open(target, checked["threads"], checked["cache_dir"], system, tunanet, environ)
        store = Store(opened, settings.location("db", db), system)
        sources = {"target": target, "db": store.location.text, "system_db": system, "environ": environ}
        # Defaults that depend on the machine or the target stay open, for handles made from these.
        arguments = checked | sources | {"heuristic": heuristic, "tunanet": tunanet, "threads": threads}
        if heuristic is None:
            heuristic = "tunanet" if tunanet is not None else opened.default_heuristic
        checked["heuristic"] = settings.choice("heuristic", heuristic, settings.HEURISTICS)
        self.__attrs_init__(opened, **checked, engine=Engine(arguments, store))
        self.engine.dispatcher, self.engine.worker = Dispatcher(self), Worker(self)

    @property
    def db(self) -> str:
        """Where the find-db is, with any password hidden."""
        return str(self.engine.store.location)

    @property
    def stats(self) -> Stats:
        here = 0 if self.target.selection_only else self.target.runtime.compiles
        counted = self.engine.counters
        return Stats(counted.db_hits, counted.db_misses, counted.measurements, counted.compiles + here)

    def replace(self, **changes: Any) -> Handle:
        """A new handle with some arguments changed. An in-memory database is not shared."""
        return Handle(**{**self.engine.arguments, **changes})

    def _also(self, *solvers: type[Solver]) -> Handle:
        """A twin with more solvers, which shares this handle's target, databases and statistics."""
        twin, registry = copy.copy(self), self.registry._extended(*solvers)
        object.__setattr__(twin, "registry", registry)
        engine = Engine(
            {**self.engine.arguments, "registry": registry}, self.engine.store, self.engine.counters
        )
        object.__setattr__(twin, "engine", engine)
        engine.dispatcher, engine.worker = type(self.engine.dispatcher)(twin), type(self.engine.worker)(twin)
        return twin

    def close(self) -> None:
        """End the tuning worker and close connections. The handle reopens them if it is used again."""
        self.engine.worker.stop()
        self.engine.store.close()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Handle({self.target.identity.name!r}, db={self.db!r}, mode={self.mode!r})"


def _absolute(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def _open(
    target: str | Target,
    threads: int,
    cache_dir: Path,
    system_db: str | None,
    tunanet: Path | None,
    environ: Mapping[str, str],
) -> Target:
    if isinstance(target, Target):
        return target
    if not isinstance(target, str):
        raise BadSetting(f"target must be a name such as 'cpu', not {target!r}")
    system = Path(system_db) if system_db and os.path.exists(system_db) else None
    request = TargetRequest(
        name=target.strip().lower(),
        threads=threads,
        cache_dir=cache_dir,
        bundled_caches=(system / settings.BUNDLE_KERNELS,) if system and system.is_dir() else (),
        system_db=system,
        tunanet=tunanet,
        environ=environ,
    )
    return open_target(request)
