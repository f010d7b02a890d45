"""Asks a gfx handle what MIOpen does, and what it would do if something changed."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import Refusal
from miopen_py.diagnosis.mirrored import MirroredTarget
from miopen_py.errors import BadSetting
from miopen_py.errors import Warning as OurWarning
from miopen_py.miopen.answers import NOT_MODELLED, Find, Pick
from miopen_py.miopen.releases import ReleaseName
from miopen_py.tuning.learning.heuristic import Stored

if TYPE_CHECKING:
    from miopen_py.handle import Handle
    from miopen_py.selection.ranking import Ranking

_CACHED_PROBLEMS = 256


class Mirror:
    """Its answers are cached, so it does not follow later changes to the databases."""

    def __init__(self, handle: Handle, *, hypothetical: bool = False) -> None:
        if not isinstance(target := handle.target, MirroredTarget):
            raise BadSetting(f"only a gfx target mirrors MIOpen, and {target.identity.name} is none")
        self.handle, self._target, self._hypothetical = handle, target, hypothetical
        self.device, self.architecture = target.miopen_device.base_name, target.miopen_device.architecture
        self.release, self.card, self.find_mode = target.release, target.card, target.find_mode
        self.modelled = target.modelled  # if not, only GEMM's and naive's rules are known
        self._ranking = lru_cache(_CACHED_PROBLEMS)(self._new_ranking)
        self._find = lru_cache(_CACHED_PROBLEMS)(self._new_find)
        engine = handle.engine
        self._learned = Stored(engine.filters, handle.registry, engine.store)  # declines if there is none
        self._variants: dict[Hashable, Mirror] = {}

    def with_logged(self, release: ReleaseName | None) -> Mirror:
        """Under the release that a log names, unless one was given."""
        if release is None or self.release.source == "given":
            return self
        target = self._target.varied(self._target.environ, release, logged=True)
        return Mirror(self.handle.replace(target=target), hypothetical=self._hypothetical)

    def what_if(self, rocm: str | None = None, variables: Mapping[str, str | None] | None = None) -> Mirror:
        """With the same databases. A variable's None unsets it."""
        if (name := (rocm, *sorted((variables or {}).items()))) not in self._variants:
            release = None if rocm is None else ReleaseName.parse(rocm)
            if rocm is not None and release is None:
                raise BadSetting(f"{rocm!r} is no release of ROCm")
            changed = {**self._target.environ, **(variables or {})}
            environ = {variable: value for variable, value in changed.items() if value is not None}
            with warnings.catch_warnings(action="ignore", category=OurWarning):
                target = self._target.varied(environ, release, logged=False)
                handle = self.handle.replace(target=target, environ=environ)
            self._variants[name] = Mirror(handle, hypothetical=True)
        return self._variants[name]

    def later_releases(self) -> list[str]:
        """Those with rules of their own, oldest first."""
        return self._target.later_releases()

    def first_release_with_find_db(self) -> str | None:
        """From which release a system find-db that AMD ships serves this card."""
        return self._target.first_release_with_find_db()

    def keyed(self, problem: Problem) -> Problem:
        """The problem as MIOpen looks it up, which a variable may change."""
        return self._target.keyed(problem)

    def immediate(self, problem: Problem) -> Pick | None:
        return self._target.immediate(self._ranking(problem))

    def find(self, problem: Problem, times: Mapping[str, float] | None = None) -> Find:
        """Measured `times` replace the estimates, and show their solvers to be applicable."""
        return self._find(problem, tuple((times or {}).items()))

    def search_ms(self, times: Mapping[str, float]) -> float:
        """About how long a search takes that times solvers of these speeds."""
        return self._target.search_ms(times)

    def estimate_ms(self, problem: Problem, solver: str) -> float:
        return self._target.estimate_ms(self.keyed(problem).canonical(), solver)

    def peak_tflops(self, problem: Problem) -> float:
        """For the problem's type, on the matrix units if the card has any for it."""
        return self._target.peak_tflops(self.keyed(problem).canonical())

    def ideal_ms(self, problem: Problem) -> float:
        """At that peak, or at the card's bandwidth if that is slower. Zero if the card is unknown."""
        if not self.card.known:
            return 0.0
        arithmetic = problem.flops / self.peak_tflops(problem) / 1e9
        return max(arithmetic, problem.traffic / self.card.gigabytes_per_second / 1e6)

    def obstacle(self, problem: Problem, solver: str) -> str | None:
        """Why the solver cannot take the problem, or that we cannot tell. None if it can."""
        ranking = self._ranking(problem)
        if (known := ranking.solvers.get(solver)) is None:
            judge = self._target.rules.recorded_solver(solver, "", None)
            return judge.reason if isinstance(judge, Refusal) else f"{NOT_MODELLED}: we lack its rules"
        refusal = ranking.refusal(known)
        return None if refusal is None else refusal.reason

    def dropped(self, problem: Problem) -> dict[str, str]:
        """The recorded solvers that MIOpen's own rules drop, whatever the filters, each with the reason."""
        ranking, rules, found = self._ranking(problem), self._target.rules, {}
        for record in ranking.records():
            for entry in record.entries:
                solver = rules.recorded_solver(
                    entry.solver, entry.algorithm, ranking.solvers.get(entry.solver)
                )
                if isinstance(solver, Refusal):
                    found[entry.solver] = solver.reason
                elif not rules._vouches_for(record, solver, ranking.canonical):
                    refusal = ranking.filters.unfiltered().applicability(solver, ranking.canonical)
                    found |= {} if refusal is None else {entry.solver: refusal.reason}
        return found

    def gemm_workspace(self, problem: Problem) -> tuple[int, int] | None:
        """The bytes that GEMM needs, and its ceiling. None if it needs none, or is out for another reason."""
        return self._target.gemm_workspace(problem.canonical())

    def solver_name(self, number: int) -> str | None:
        return self._target.solver_name(number)

    def algorithm(self, solver: str) -> str:
        return self._target.algorithm(solver)

    def switch(self, solver: str) -> str | None:
        """The variable that turns off this solver alone."""
        return self._target.switch(solver)

    def _new_ranking(self, problem: Problem) -> Ranking:
        dispatcher, keyed = self.handle.engine.dispatcher, self.keyed(problem)
        if not self._hypothetical:
            return dispatcher.ranking(keyed)
        with warnings.catch_warnings(action="ignore", category=OurWarning):  # of files that no longer fit
            return dispatcher.ranking(keyed)

    def _new_find(self, problem: Problem, times: tuple[tuple[str, float], ...]) -> Find:
        return self._target.find(self._ranking(problem), dict(times), self._learned)
