"""What a Find call does: the workspace that it is offered, what it times, and the likely winner."""

from __future__ import annotations

import math
from collections.abc import Mapping

import attrs

import miopen_py as mi
from miopen_py.internal import Choice, Find, Pick, Ranking, serving
from solvers.rocm import catalogue, winograd
from solvers.rocm.base import NECESSARY_ONLY, MiopenSolver
from solvers.rocm.case import case_of
from solvers.rocm.environment import Environment
from solvers.rocm.estimates import estimate_ms
from solvers.rocm.releases import Release

_RUNS = 8
_TIMEBOX_MS, _TIMEBOX_UNTIL = 5000, (7, 0)  # older releases stop repeating a solver after this long


def search_ms(times: Mapping[str, float], release: Release, variables: Environment) -> float:
    """The timing alone: compiling and tuning come on top."""
    times = {solver: ms for solver, ms in times.items() if ms > 0}
    best = min((ms for solver, ms in times.items() if "Naive" not in solver), default=math.inf)

    def cost(solver: str, ms: float) -> float:
        if "Naive" in solver and ms > (budget := variables.naive_budget * best):
            return budget
        timeboxed = release.rocm < _TIMEBOX_UNTIL
        return ms * (min(_RUNS, math.ceil(_TIMEBOX_MS / ms)) if timeboxed else _RUNS)

    return sum(cost(*pair) for pair in times.items())


class Forecast:
    """Of one problem. `times` were measured, and outrank both the record and the estimates."""

    def __init__(
        self,
        ranking: Ranking,
        variables: Environment,
        times: Mapping[str, float],
        learned: mi.Heuristic | None = None,
    ) -> None:
        self._ranking, self._variables, self._learned = ranking, variables, learned
        self._ctx, self._problem = ranking.filters.ctx, ranking.canonical
        self._case = case_of(self._ctx, self._problem)  # type: ignore[arg-type]
        self._recorded = list(ranking.recorded())
        self._shown = {name: ms for name, ms in times.items() if ms > 0}
        self._times = {c.option.solver.name: c.time_ms for c in self._recorded if c.time_ms} | self._shown

    def immediate(self) -> Pick | None:
        choice = next(iter(self._recorded), None) or next(self._ranking.predicted(), None)
        return None if choice is None else self._chosen(choice)

    def find(self) -> Find:
        mode, hit = self._variables.find_mode, bool(self._recorded)
        if mode.startswith("TRUST_VERIFY"):
            return self._verified()
        hybrid_accepts = mode != "NORMAL" and (hit or self._variables.accepts_fallback)
        if (mode == "FAST" or hybrid_accepts) and (pick := self.immediate()) is not None:
            return Find(winner=pick, workspace=pick.workspace)
        return self._search(dynamic_only=mode in ("DYNAMIC_HYBRID", "FAST"))

    def _verified(self) -> Find:
        """A user's record is taken, and the system's best or TunaNet's first two are timed."""
        offered = self._offered(self._candidates(dynamic_only=False))
        ranked = self._recorded or [c for c in self._ranking.predicted() if c.source == "tunanet"]
        picks = [pick for pick in map(self._chosen, ranked) if pick.workspace <= offered]
        if not picks:
            return attrs.evolve(self._search(dynamic_only=True), tunes=True)
        if self._recorded and next(self._ranking.records()).origin == serving.USER:
            return Find(winner=picks[0], workspace=offered)
        return self._timing(picks[:1] if self._recorded else self._likeliest_first(picks[:2]), offered, [])

    def _search(self, dynamic_only: bool) -> Find:
        candidates = self._candidates(dynamic_only)
        offered = self._offered(candidates)
        if only := self._variables.only_solvers:
            candidates = [pick for pick in candidates if pick.solver in only]
        timed = [pick for pick in candidates if pick.workspace <= offered or pick.solver in self._shown]
        refused = [pick for pick in candidates if pick not in timed]
        found = self._timing(self._likeliest_first(timed), offered, self._likeliest_first(refused))
        return attrs.evolve(found, tunes=self._variables.tunes)

    def _timing(self, timed: list[Pick], offered: int, refused: list[Pick]) -> Find:
        times = {pick.solver: pick.time_ms for pick in timed}
        return Find(
            winner=timed[0] if timed else None,
            workspace=offered,
            timed=tuple(timed),
            refused=tuple(refused),
            search_ms=search_ms(times, self._case.gpu.release, self._variables),
            searches=True,
        )

    def _candidates(self, dynamic_only: bool) -> list[Pick]:
        ranking, filters = self._ranking, self._ranking.filters
        solvers = {
            name: solver
            for name, solver in ranking.solvers.items()
            if (solver.IsDynamic() or not dynamic_only) and ranking.refusal(solver) is None
        }
        if self._winograd_suffices(solvers):
            solvers = {name: s for name, s in solvers.items() if s.algorithm == "Winograd" and s.IsDynamic()}
        solvers |= {choice.option.solver.name: choice.option.solver for choice in self._recorded}
        shown = (ranking.solvers.get(name) or catalogue.solver_named(name) for name in self._shown)
        solvers |= {solver.name: solver for solver in shown if filters.exclusion(solver) is None}
        return [
            self._pick(solver, "search", solver.GetWorkspaceSize(self._ctx, self._problem, {}))
            for solver in solvers.values()
        ]

    def _winograd_suffices(self, applicable: Mapping[str, mi.Solver]) -> bool:
        """Where its oldest 3x3 kernel does well, MIOpen times no other algorithm."""
        if winograd.ConvBinWinograd3x3U.name not in applicable or self._variables.only_solvers:
            return False
        return self._case.roles.k >= 16 and self._case.roles.k % 2 == 0

    def _offered(self, candidates: list[Pick]) -> int:
        """The query leaves GEMM out of a dilated problem, though the search does not."""
        dilated = max(self._case.dilation) > 1
        sizes = [pick.workspace for pick in candidates if not (dilated and pick.algorithm == "GEMM")]
        limit = self._ctx.workspace_limit
        return min(max(sizes, default=0), math.inf if limit is None else limit)  # type: ignore[return-value]

    def _likeliest_first(self, picks: list[Pick]) -> list[Pick]:
        """The measured by their times, then the ranker's order, then the estimates'. Naive comes last."""
        guessed = sum(pick.estimated and not pick.naive for pick in picks)
        ranked = self._learned.rank(self._ctx, self._problem) if self._learned and guessed > 1 else ()
        places = {} if isinstance(ranked, mi.Refusal) else {s.solver: at for at, s in enumerate(ranked)}
        alone = all(pick.estimated or pick.naive for pick in picks)

        def order(pick: Pick) -> tuple[float, ...]:
            if not pick.estimated:
                return pick.naive and alone, 0, pick.time_ms
            doubtful = pick.caveat == NECESSARY_ONLY
            return pick.naive, 1, places.get(pick.solver, math.inf), doubtful, pick.time_ms

        return sorted(picks, key=order)

    def _chosen(self, choice: Choice) -> Pick:
        return self._pick(choice.option.solver, choice.source, choice.option.workspace)

    def _pick(self, solver: mi.Solver, source: str, workspace: int) -> Pick:
        measured = self._times.get(solver.name)
        model = solver if isinstance(solver, MiopenSolver) else catalogue.solver_named(solver.name)
        caveat = "" if measured and source == "search" else self._ranking.filters.rules.caveat(solver)
        time_ms = measured or estimate_ms(model, self._case)
        return Pick(solver.name, solver.algorithm, source, workspace, time_ms, not measured, caveat)
