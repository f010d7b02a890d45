"""The working parts behind a handle. Internal: none of this is promised to users."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from miopen_py import settings
from miopen_py.contracts.heuristic import Heuristic
from miopen_py.contracts.solver import ACCURACIES, Context, Refusal
from miopen_py.contracts.target import Target, TargetRequest
from miopen_py.errors import BadSetting
from miopen_py.errors import Warning as OurWarning
from miopen_py.registry.families import open_target
from miopen_py.registry.solvers import DEFAULT, Registry
from miopen_py.selection.dispatcher import Counters, Dispatcher, Measure
from miopen_py.selection.filters import Filters
from miopen_py.storage.store import Store
from miopen_py.system import exists

OpenRanker = Callable[[Filters, Registry, Store], Heuristic]


class Engine:
    """`arguments` are those of `Handle`, by name. Afterwards they make another engine like this one.

    Tuning and learning are built on engines, so their parts are given: `open_ranker` serves the
    heuristic "learned", and `measure` the modes that measure.
    """

    def __init__(
        self, arguments: Mapping[str, Any], open_ranker: OpenRanker, measure: Measure | None = None
    ) -> None:
        # Defaults that depend on the machine or the target stay open in these.
        self.arguments = given = _checked(**arguments)
        self.mode: str = given["mode"]
        self.registry: Registry = given["registry"]
        self.cache_dir: Path = given["cache_dir"]
        self.threads = settings.threads(given["threads"], given["environ"])
        self.target = self._open_target(given["target"], given["system_db"])
        self.store = Store(self.target, given["db"], given["system_db"])
        given["db"] = self.store.location.text
        default = self.target.default_heuristic if given["tunanet"] is None else "tunanet"
        named = default if given["heuristic"] is None else given["heuristic"]
        self.heuristic = settings.choice("heuristic", named, settings.HEURISTICS)
        self.counters = Counters()
        self._open_ranker = open_ranker
        # Solvers that a search tries only on request, and that this engine's do.
        self.requested: frozenset[str] = frozenset()
        self._connect(measure)

    def twin(self, accuracy: str, requested: frozenset[str], measure: Measure | None) -> Engine:
        """It shares this one's target, databases and counters."""
        twin = copy.copy(self)
        twin.arguments = {**self.arguments, "accuracy": settings.choice("accuracy", accuracy, ACCURACIES)}
        twin.requested = requested
        twin._connect(measure)
        return twin

    def _connect(self, measure: Measure | None) -> None:
        rules = ("workspace_limit", "deterministic", "accuracy", "exclude")
        self.context = Context(
            target=self.target,
            threads=self.threads,
            find=lambda problem, **choice: dispatcher.find_unmeasured(problem, **choice),
            **{name: self.arguments[name] for name in rules},
        )
        self.filters = Filters(self.context)
        dispatcher: Dispatcher = Dispatcher(
            self.filters, self.registry, self.store, self.counters, self.mode, self._open_heuristic(), measure
        )
        self.dispatcher = dispatcher

    @property
    def compiles(self) -> int:
        """In this process and in those that tune for it."""
        return self.counters.compiles + (0 if self.target.selection_only else self.target.runtime.compiles)

    def _open_target(self, target: Any, system_db: str | None) -> Target:
        if isinstance(target, Target):
            return target
        if not isinstance(target, str):
            raise BadSetting(f"target must be a name such as 'cpu', not {target!r}")
        system = Path(system_db) if system_db and exists(system_db) else None
        request = TargetRequest(
            name=target.strip().lower(),
            threads=self.threads,
            cache_dir=self.cache_dir,
            bundled_caches=(system / settings.BUNDLE_KERNELS,) if system and system.is_dir() else (),
            system_db=system,
            tunanet=self.arguments["tunanet"],
            environ=self.arguments["environ"],
        )
        return open_target(request)

    def _open_heuristic(self) -> Heuristic | None:
        """None for plain WTI."""
        if self.heuristic == "wti":
            return None
        if self.heuristic == "learned":
            return self._open_ranker(self.filters, self.registry, self.store)
        heuristic = self.target.rules.heuristic(self.heuristic)
        if isinstance(heuristic, Refusal):
            message = f"the heuristic {self.heuristic} is not available: {heuristic.reason}; using WTI"
            warnings.warn(message, OurWarning, stacklevel=5)
            return None
        return heuristic


def _checked(
    *,
    mode: Any,
    exclude: Any,
    workspace_limit: Any,
    deterministic: Any,
    accuracy: Any,
    registry: Any,
    tunanet: Any,
    db: Any = None,
    system_db: Any = None,
    cache_dir: Any = None,
    environ: Mapping[str, str] | None = None,
    **checked_later: Any,
) -> dict[str, Any]:
    """The only place where our own environment variables are read."""
    environ = dict(os.environ if environ is None else environ)
    if db is None:
        db = environ.get("MIOPEN_PY_DB") or settings.default_db()
    if system_db is None:
        system_db = environ.get("MIOPEN_PY_SYSTEM_DB") or None
    if system_db is not None and exists(path := _absolute("system_db", system_db)):
        system_db = path  # for handles made from this one, after a change of directory
    if cache_dir is None:
        cache_dir = environ.get("MIOPEN_PY_CACHE") or settings.default_cache_dir()
    if workspace_limit is not None:
        workspace_limit = settings.count("workspace_limit", workspace_limit, 0)
    if not isinstance(registry, Registry | None):
        raise BadSetting(f"registry must be a miopen_py.Registry, not {registry!r}")
    return checked_later | {
        "mode": settings.choice("mode", mode, settings.MODES),
        "exclude": settings.names("exclude", exclude or ()),
        "workspace_limit": workspace_limit,
        "deterministic": settings.flag("deterministic", deterministic),
        "accuracy": settings.choice("accuracy", accuracy, ACCURACIES),
        "registry": DEFAULT if registry is None else registry,
        "tunanet": None if tunanet is None else _absolute("tunanet", tunanet),
        "db": settings.location("db", db),
        "system_db": None if system_db is None else os.fsdecode(system_db),
        "cache_dir": _absolute("cache_dir", cache_dir),
        "environ": environ,
    }


def _absolute(name: str, path: Any) -> Path:
    return Path(os.path.expanduser(settings.location(name, path))).absolute()
