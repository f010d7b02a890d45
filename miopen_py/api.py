"""The library's functions. Each takes a handle, or uses the process's default one."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import Config, Solver
from miopen_py.errors import BadProblem, BadSetting
from miopen_py.execution.command_buffer import CommandList
from miopen_py.execution.solution import Solution
from miopen_py.handle import Handle, tuner
from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.problems.embedding.problem import EmbeddingProblem
from miopen_py.selection import explanation
from miopen_py.selection.explanation import Explanation

if TYPE_CHECKING:
    from miopen_py.tuning.learning.training import LearningReport
    from miopen_py.tuning.report import TuningReport

# The contracts know no convolution, but a solver that names no type of problem takes those.
Solver.problem_type = ConvProblem


@cache
def _default_handle() -> Handle:
    return Handle()


def resolve_handle(handle: Any) -> Handle:
    if handle is None:
        return _default_handle()
    if not isinstance(handle, Handle):
        raise BadSetting(f"handle must be a miopen_py.Handle, not {type(handle).__name__}")
    return handle


def _checked(problem: Any) -> Problem:
    if not isinstance(problem, Problem):
        hint = "; ConvProblem.from_key and load_workload read text" if isinstance(problem, str) else ""
        raise BadProblem(f"expected a problem such as a ConvProblem, not {type(problem).__name__}{hint}")
    return problem


def find_convolution(
    problem: Problem,
    handle: Handle | None = None,
    *,
    solver: str | type[Solver] | None = None,
    config: Config | None = None,
) -> Solution:
    """The best solution of a problem.

    That is the find-db's pick. If the problem has no record, the handle's mode decides: by default the
    solver with the best estimate wins, and nothing is timed.

    With `solver`, and perhaps `config`, it is that solver's solution instead. The handle's filters still
    apply. Raises `NoSolution` if no solver is left.
    """
    dispatcher = resolve_handle(handle).engine.dispatcher
    if solver is None and config is None:
        return dispatcher.find(_checked(problem))
    if solver is None:
        raise BadSetting("config needs solver too")
    return dispatcher.find_named(_checked(problem), _name(solver), config)


def _name(solver: Any) -> str:
    if not isinstance(name := getattr(solver, "name", solver), str):
        raise BadSetting(f"solver must be a name, not {solver!r}")
    return name


def find_embedding(
    problem: EmbeddingProblem,
    handle: Handle | None = None,
    *,
    solver: str | type[Solver] | None = None,
    config: Config | None = None,
) -> Solution:
    """The same as `find_convolution`, for an `EmbeddingProblem`."""
    if not isinstance(problem, EmbeddingProblem):
        raise BadProblem(f"expected an EmbeddingProblem, not {type(problem).__name__}")
    return find_convolution(problem, handle, solver=solver, config=config)


def get_solutions(problem: Problem, handle: Handle | None = None) -> list[Solution]:
    """The whole ranking, best first, with one solution for each solver in it."""
    return resolve_handle(handle).engine.dispatcher.find_all(_checked(problem))


def explain(problem: Problem, handle: Handle | None = None) -> Explanation:
    """Every solver of the target, and why it won or lost. It never measures, whatever the mode."""
    handle = resolve_handle(handle)
    return explanation.explain(handle.engine.dispatcher.current_ranking(_checked(problem)), handle.mode)


def tune(
    problems: Problem | Iterable[Problem],
    handle: Handle | None = None,
    *,
    budget_s: float | None = None,
    timeout_s: float | None = None,
    force: bool = False,
    scheduler: str | None = None,
    progress: bool | None = None,
    solver: str | type[Solver] | Iterable[str | type[Solver]] | None = None,
) -> TuningReport:
    """Check and time whatever lacks a current trial, and publish the results in the find-db.

    `budget_s` limits each problem and `timeout_s` each trial. `force` measures everything again.
    `scheduler` is the address of a Dask scheduler whose workers do the measuring.
    `progress` goes to standard error; by default only when that is a terminal.
    With `solver`, one or several, only their configs are tried, on the problems that they take.
    """
    limits = {"budget_s": budget_s, "timeout_s": timeout_s, "force": force, "scheduler": scheduler}
    names = [] if solver is None else [_name(one) for one in _listed(solver)]
    tuning = tuner(resolve_handle(handle), solvers=names, **limits)
    return tuning.tune([_checked(problem) for problem in _listed(problems)], progress)


def _listed(given: Any) -> Iterable[Any]:
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def learn(handle: Handle | None = None) -> LearningReport:
    """Fit a ranker to the target's records and store it in the find-db, for `heuristic="learned"`."""
    handle = resolve_handle(handle)
    from miopen_py.tuning.learning import training

    return training.learn(handle.engine)


class CommandBuffer(CommandList):
    """A list of calls on fixed arrays, which can be replayed at little cost. Threads take turns to run it."""

    def __init__(self, handle: Handle | None = None, capture: str | None = None, min_size: int = 5) -> None:
        super().__init__(resolve_handle(handle).target, capture, min_size)
