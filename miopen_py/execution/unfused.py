"""The solver that gives every fused problem a solution: any plain solver, then one pass in place."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from miopen_py.contracts.solver import WTI_CK, WTI_NAIVE, Config, Context, Plan, Refusal, Solver, Traits
from miopen_py.errors import BadSetting, NoSolution, reraise_interruption
from miopen_py.problems.conv.problem import FusedConvProblem
from miopen_py.storage import provenance

if TYPE_CHECKING:
    from miopen_py.execution.solution import Solution


class UnfusedSolver(Solver):
    """Solves a fused problem in two steps: a plain convolution, and then its epilogue.

    A target supplies `GetEpilogue`. The config names the plain solver, and holds its config as JSON.
    """

    problem_type = FusedConvProblem
    algorithm = "unfused"

    def GetEpilogue(self, ctx: Context, problem: FusedConvProblem) -> Plan:
        """Its `run` takes the fused problem's arguments, and applies the epilogue to `out` in place."""
        raise NotImplementedError(f"{self.name} does not define GetEpilogue")

    def IsApplicable(self, ctx: Context, problem: FusedConvProblem) -> bool:
        return True

    def GetWti(self, ctx: Context, problem: FusedConvProblem) -> float:
        """Behind every kernel with an epilogue of its own, but for the naive one."""
        return (WTI_NAIVE + WTI_CK) / 2

    def GetConfigs(self, ctx: Context, problem: FusedConvProblem) -> Iterator[Config]:
        try:
            plain = ctx.find(problem.plain)
        except NoSolution:
            return
        yield {**self.ConfigToRun(plain.solver, plain.config), **_source(plain)}

    def ConfigToRun(self, solver: str, config: Config | None) -> Config:
        return {"solver": solver, "config": json.dumps(config, sort_keys=True)}

    def IsValidConfig(self, ctx: Context, problem: FusedConvProblem, config: Config) -> bool | Refusal:
        if config.keys() - {"source"} != {"solver", "config"} or not all(
            isinstance(v, str) for v in config.values()
        ):
            return Refusal("the config must have the texts `solver` and `config`")
        try:
            plain = _plain(ctx, problem, config)
        except (NoSolution, BadSetting, ValueError, RecursionError) as error:
            reraise_interruption(error)
            return Refusal(str(error))
        if config.get("source") not in (None, *_source(plain).values()):
            return Refusal(f"{plain.solver} has changed since")
        return True

    def GetWorkspaceSize(self, ctx: Context, problem: FusedConvProblem, config: Config) -> int:
        return _plain(ctx, problem, config).workspace

    def GetTraits(self, ctx: Context, problem: FusedConvProblem, config: Config) -> Traits:
        return _plain(ctx, problem, config).traits

    def GetSolution(self, ctx: Context, problem: FusedConvProblem, config: Config) -> Plan:
        plain, epilogue = _plain(ctx, problem, config)._built(), self.GetEpilogue(ctx, problem)

        def both(first: Callable[..., Any] | None, second: Callable[..., Any] | None) -> Any:
            """Works for runs, which return nothing, and for launches, which return lists."""

            def call(x: Any, w: Any, out: Any, workspace: Any, **keywords: Any) -> list[Any]:
                assert first is not None and second is not None
                before = first(x, w, out, workspace)
                after = second(x, x, out, workspace, **keywords)  # w may be in a prepared form
                return [*before, *after] if isinstance(before, list) and isinstance(after, list) else []

            return None if first is None or second is None else call

        return Plan(
            both(plain.run, epilogue.run),
            (*plain.kernels, *epilogue.kernels),
            plain.prepare,
            both(plain.run_prepared, epilogue.run),
            both(plain.launches, epilogue.launches),
            both(plain.launches_prepared, epilogue.launches),
            prepared_bytes=plain.prepared_bytes,
        )


def _source(plain: Solution) -> dict[str, str]:
    """A trial's versions cover this solver and the built-in ones, but no plug-in that it wraps."""
    wrapped = type(plain._choice.option.solver)
    return {} if provenance.is_built_in(wrapped) else {"source": provenance.source_digest(wrapped)}


def _plain(ctx: Context, problem: FusedConvProblem, config: Config) -> Solution:
    return ctx.find(problem.plain, solver=config["solver"], config=json.loads(config["config"]))
