"""The contract between the framework and a solver."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import attrs

from miopen_py.contracts.problem import Problem

WTI_UNKNOWN = -2.0
WTI_NAIVE = 0.01
WTI_CK = 0.02
WTI_COMPUTED_MIN = 0.03

# From the most exact to the least: a handle accepts its own level and those before it.
ACCURACIES = ("strict", "standard", "tf32")

Config = Mapping[str, Any]


@attrs.frozen
class Refusal:
    """A falsy answer to `IsApplicable` or `IsValidConfig` that says why."""

    reason: str

    def __bool__(self) -> bool:
        return False


@attrs.frozen(kw_only=True)
class Traits:
    """What a kernel promises, for a handle's filters. `capturable` lets a command buffer record it."""

    deterministic: bool = True
    accuracy: str = attrs.field(default="strict", validator=attrs.validators.in_(ACCURACIES))
    capturable: bool = False


@attrs.frozen
class Plan:
    """What `GetSolution` may return in place of a bare `run`.

    `kernels` are built by the target's runtime, several at once where it can, before the first `run`.
    `prepare(w)` packs constant weights for `bind`; `run_prepared` then takes its result in place of `w`.
    `launches` and `launches_prepared` take the arguments of the two runs and, instead of running,
    return the target's native launch records, for command buffers.
    `produce` serves calls that give no `out`: it is `run` without `out`, and returns a new array.
    `prepared_bytes` is the size of what `prepare` returns, by which a model decides whether to keep that.
    """

    run: Callable[..., Any]
    kernels: Sequence[Any] = ()
    prepare: Callable[[Any], Any] | None = None
    run_prepared: Callable[..., Any] | None = None
    launches: Callable[..., Any] | None = None
    launches_prepared: Callable[..., Any] | None = None
    produce: Callable[..., Any] | None = None
    prepared_bytes: int = 0


@attrs.frozen(kw_only=True, eq=False)
class Context:
    """All that a solver may depend on, besides the problem."""

    target: Any  # the family's own Target, with its hardware figures
    threads: int
    workspace_limit: int | None = None
    deterministic: bool = False
    accuracy: str = "standard"
    exclude: frozenset[str] = frozenset()
    # The solution of a sub-problem, from the find-db or the heuristic; it never measures.
    # It takes `solver` and `config` too, as `find_convolution` does.
    find: Callable[..., Any]


_DEFAULT_TRAITS = Traits()


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


class Solver:
    """A stateless way to solve some problems. Override `IsApplicable` and `GetSolution` at least.

    `problem` is always canonical, and of exactly one of the types in `problem_type`.
    """

    name: ClassVar[str]
    target: ClassVar[str] = "cpu"
    problem_type: ClassVar[type[Problem] | tuple[type[Problem], ...]]  # `api` gives it its default
    algorithm: ClassVar[str] = "other"
    # The solver never sees a problem whose `needs` go beyond these.
    supports: ClassVar[Collection[str]] = frozenset()
    # For a GetWorkspaceSize that is costly and never raises: it is then asked only when the figure is needed.
    defers_workspace: ClassVar[bool] = False
    # A library that it wraps and that is slow to import. A search then tries it only on request.
    _library: ClassVar[str] = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = cls.__name__
        # What another package's kernel supports says nothing of the one that replaces it.
        declaring = next(base for base in cls.__mro__ if "supports" in vars(base))
        if "GetSolution" in vars(cls) and _package(declaring) != _package(cls):
            cls.supports = frozenset()

    def IsApplicable(self, ctx: Context, problem: Any) -> bool | Refusal:
        """True if it can solve the problem; otherwise False, or a `Refusal` that says why."""
        raise NotImplementedError(f"{self.name} does not define IsApplicable")

    def GetSolution(self, ctx: Context, problem: Any, config: Config) -> Plan | Callable[..., Any]:
        """Build the kernel. Called at `compile()` or the first call, never during selection."""
        raise NotImplementedError(f"{self.name} does not define GetSolution")

    def GetWti(self, ctx: Context, problem: Any) -> float:
        """Ideal time over the default config's estimated time, computed without timing anything."""
        return WTI_UNKNOWN

    def IsDynamic(self) -> bool:
        """Whether the kernels take sizes at run time. Other solvers are reached only by tuning."""
        return True

    def GetConfigs(self, ctx: Context, problem: Any) -> Iterable[Config]:
        """The tuning space, default first. Selection reads no further than it must, so generators pay."""
        return ({},)

    def IsValidConfig(self, ctx: Context, problem: Any, config: Config) -> bool | Refusal:
        """Judge any config, also one from a database or a user. By default: is it in `GetConfigs`?"""
        for known in self.GetConfigs(ctx, problem):
            if config == known and all(type(value) is type(known[name]) for name, value in config.items()):
                return True
        return Refusal("not one of the solver's configs")

    def GetWorkspaceSize(self, ctx: Context, problem: Any, config: Config) -> int:
        """Bytes of scratch memory that `run` needs. Their contents are undefined on entry."""
        return 0

    def GetTraits(self, ctx: Context, problem: Any, config: Config) -> Traits:
        """What the handle's filters need to know of this config."""
        return _DEFAULT_TRAITS

    def ConfigToRun(self, solver: str, config: Config | None) -> Config | None:
        """For a solver that wraps others: its config that runs the winner of a related problem's record."""
        return None
