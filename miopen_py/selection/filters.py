"""The one place that asks solvers questions and applies the handle's filters to their answers."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import attrs

from miopen_py.contracts.choice import Option
from miopen_py.contracts.problem import Problem
from miopen_py.contracts.rules import SelectionRules
from miopen_py.contracts.solver import ACCURACIES, Config, Context, Refusal, Solver, Traits
from miopen_py.errors import BadSetting, PluginWarning, describe, reraise_interruption
from miopen_py.execution.calls import workspace_size

_ALWAYS_JSON = frozenset([str, int, bool, type(None)])
_NOT_APPLICABLE = Refusal("not applicable")
_INVALID_CONFIG = Refusal("the config is not valid")
_EXCLUDED = Refusal("excluded")


def plain_config(config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping):
        plain = dict(config)
        if {*map(type, plain)} <= {str} and all(map(_is_json_scalar, plain.values())):
            return plain
    raise BadSetting(f"a config must be a flat mapping from names to JSON scalars, not {config!r}")


def _is_json_scalar(value: Any) -> bool:
    return type(value) in _ALWAYS_JSON or (type(value) is float and math.isfinite(value))


def _unsupported(solver: Solver, problem: Problem) -> list[str]:
    # A plug-in may have a helper method of that name, which declares nothing.
    declared = solver.supports if isinstance(solver.supports, Collection) else ()
    return sorted(problem.needs.difference(declared))


class Filters:
    """Problems here are canonical. A solver that raises is reported once, and refused."""

    def __init__(self, ctx: Context, *, reraise: bool = False) -> None:
        self.ctx, self.reraise = ctx, reraise
        self.rules: SelectionRules = ctx.target.rules
        self._accuracies = ACCURACIES[: ACCURACIES.index(ctx.accuracy) + 1]
        self.reported: set[str] = set()

    def unfiltered(self) -> Filters:
        """As a handle with no filters would see the solvers. It allows tf32 only if this one does."""
        accuracy = max(self.ctx.accuracy, "standard", key=ACCURACIES.index)
        return self.changed(workspace_limit=None, deterministic=False, accuracy=accuracy, exclude=frozenset())

    def changed(self, **changes: Any) -> Filters:
        """With some fields of the context replaced."""
        filters = Filters(attrs.evolve(self.ctx, **changes), reraise=self.reraise)
        filters.reported = self.reported
        return filters

    def applicability(self, solver: Solver, problem: Problem) -> Refusal | None:
        """The solver's own refusal, if any."""
        if problem.needs and (lacking := _unsupported(solver, problem)):
            return Refusal(f"does not support {', '.join(lacking)}")
        try:
            verdict = solver.IsApplicable(self.ctx, problem)
            if verdict:
                return None
        except Exception as error:
            return self.failed(solver, "IsApplicable", error)
        return verdict if isinstance(verdict, Refusal) else _NOT_APPLICABLE

    def exclusion(self, solver: Solver) -> Refusal | None:
        exclude = self.ctx.exclude
        excluded = exclude and (solver.name.lower() in exclude or solver.algorithm.lower() in exclude)
        return _EXCLUDED if excluded else self.rules.disabled(solver)

    def refusal(self, solver: Solver, problem: Problem) -> Refusal | None:
        """Why no config of this solver can be used, if that is so."""
        excluded = self.exclusion(solver)
        return excluded if excluded is not None else self.applicability(solver, problem)

    def wti(self, solver: Solver, problem: Problem) -> float | Refusal:
        try:
            wti = float(solver.GetWti(self.ctx, problem))
            if not math.isfinite(wti):
                raise ValueError(f"it returned {wti}")
        except Exception as error:
            return self.failed(solver, "GetWti", error)
        return wti

    def is_dynamic(self, solver: Solver) -> bool:
        try:
            return bool(solver.IsDynamic())
        except Exception as error:
            return bool(self.failed(solver, "IsDynamic", error))

    def configs(self, solver: Solver, problem: Problem) -> Iterator[dict[str, Any] | Refusal]:
        """The solver's own configs, default first, unfiltered."""
        try:
            for config in solver.GetConfigs(self.ctx, problem):
                yield plain_config(config)
        except Exception as error:
            yield self.failed(solver, "GetConfigs", error)

    def config_to_run(self, solver: Solver, other: str, config: Config | None) -> dict[str, Any] | None:
        try:
            wrapping = solver.ConfigToRun(other, config)
            return None if wrapping is None else plain_config(wrapping)
        except Exception as error:
            self.failed(solver, "ConfigToRun", error)
            return None

    def options(self, solver: Solver, problem: Problem) -> Iterator[Option | Refusal]:
        """The verdict on each of the solver's own configs, default first."""
        # The inherited IsValidConfig would search the list that these come from.
        validate = type(solver).IsValidConfig is not Solver.IsValidConfig
        for config in self.configs(solver, problem):
            yield config if isinstance(config, Refusal) else self.admit(solver, problem, config, validate)

    def admit(
        self,
        solver: Solver,
        problem: Problem,
        config: dict[str, Any],
        validate: bool = True,
        workspace: int | None = None,
    ) -> Option | Refusal:
        """Judge one config of an applicable solver. A given `workspace` replaces the solver's figure."""
        ctx, step = self.ctx, "IsValidConfig"
        try:
            if validate and not (verdict := solver.IsValidConfig(ctx, problem, config)):
                return verdict if isinstance(verdict, Refusal) else _INVALID_CONFIG
            step = "GetWorkspaceSize"
            size: Any = (
                partial(workspace_size, solver, ctx, problem, config) if workspace is None else workspace
            )
            if workspace is None and not (solver.defers_workspace and ctx.workspace_limit is None):
                size = size()
            step = "GetTraits"
            traits = solver.GetTraits(ctx, problem, config)
            if not isinstance(traits, Traits):
                raise TypeError(f"it returned {traits!r}, not a miopen_py.Traits")
        except Exception as error:
            return self.failed(solver, step, error)
        if ctx.workspace_limit is not None and size > ctx.workspace_limit:
            return Refusal(f"needs {size} bytes of workspace; the limit is {ctx.workspace_limit}")
        if ctx.deterministic and not traits.deterministic:
            return Refusal("not deterministic")
        if traits.accuracy not in self._accuracies:
            return Refusal(f"its accuracy is {traits.accuracy}, not {ctx.accuracy}")
        return Option(solver, config, size, traits)

    def failed(self, solver: Solver, step: str, error: Exception) -> Refusal:
        reraise_interruption(error)
        if self.reraise:
            raise error
        reason = f"{step} failed: {describe(error)}"
        if solver.name not in self.reported:
            self.reported.add(solver.name)
            warnings.warn(f"the solver {solver.name} was skipped: {reason}", PluginWarning, stacklevel=2)
        return Refusal(reason)
