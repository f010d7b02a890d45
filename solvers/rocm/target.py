"""A gfx target: selection only."""

from __future__ import annotations

from collections.abc import Mapping

import miopen_py as mi
from miopen_py.internal import Find, MirroredTarget, Pick, Ranking, ReleaseName
from solvers.rocm import catalogue, environment, find, gemm, releases
from solvers.rocm.case import Case
from solvers.rocm.estimates import estimate_ms
from solvers.rocm.installation import Installation
from solvers.rocm.rules import MiopenRules


class GfxTarget(MirroredTarget):
    family = "rocm"

    def __init__(self, installed: Installation) -> None:
        self._installed, self._variables = installed, installed.variables
        self.gpu, self.cases = installed.gpu, installed.cases
        self.miopen_device, self.card, self.release = installed.device, installed.card, installed.release
        self.modelled, self.find_mode = self.gpu.modelled, self._variables.find_mode
        self.environ = installed.request.environ
        self.default_heuristic = "wti" if isinstance(installed.tunanet, mi.Refusal) else "tunanet"
        self.rules = MiopenRules(installed, GfxTarget)

    @property
    def identity(self) -> mi.Identity:
        return self._installed.identity

    def ideal_ms(self, problem: mi.Problem) -> float:
        return self.gpu.ideal_ms(problem, getattr(problem, "dtype", "fp32") != "fp32")

    def varied(self, environ: Mapping[str, str], release: ReleaseName | None, logged: bool) -> GfxTarget:
        return GfxTarget(self._installed.varied(environ, release, logged))

    def later_releases(self) -> list[str]:
        place = self.release.name.place
        return [str(later.name) for later in releases.RELEASES if later.rocm > place and not later.between]

    def first_release_with_find_db(self) -> str | None:
        since = releases.first_with_find_db(self.miopen_device)
        return since and str(ReleaseName.of_rocm(since))

    def keyed(self, problem: mi.Problem) -> mi.Problem:
        return self._installed.keyed(problem)

    def immediate(self, ranking: Ranking) -> Pick | None:
        return find.Forecast(ranking, self._variables, {}).immediate()

    def find(self, ranking: Ranking, times: Mapping[str, float], learned: mi.Heuristic | None) -> Find:
        return find.Forecast(ranking, self._variables, times, learned).find()

    def search_ms(self, times: Mapping[str, float]) -> float:
        return find.search_ms(times, self.gpu.release, self._variables)

    def estimate_ms(self, problem: mi.Problem, solver: str) -> float:
        return estimate_ms(catalogue.solver_named(solver), self._case(problem))

    def peak_tflops(self, problem: mi.Problem) -> float:
        return self.gpu.peak_gigaflops(self._case(problem).arithmetic) / 1000

    def gemm_workspace(self, problem: mi.Problem) -> tuple[int, int] | None:
        case = self._case(problem)
        # Where two would do, the later takes what the earlier has no room for.
        fitting = [solver for solver in gemm.SOLVERS if solver.fits_but_for_its_ceiling(case)]
        needed = fitting[-1]().workspace(case) if fitting else 0
        return (needed, fitting[-1].ceiling(case)) if needed else None

    def solver_name(self, number: int) -> str | None:
        return catalogue.NAMES_BY_ID.get(number)

    def algorithm(self, solver: str) -> str:
        return catalogue.solver_named(solver).algorithm

    def switch(self, solver: str) -> str | None:
        return environment.switch_of(catalogue.solver_named(solver), self.gpu.release)

    def _case(self, problem: mi.Problem) -> Case:
        if not isinstance(problem, mi.ConvProblem):
            raise mi.BadProblem(f"only MIOpen's convolutions are modelled, and {problem.label()} is none")
        return self.cases.of(problem)


def open_target(request: mi.TargetRequest) -> GfxTarget:
    return GfxTarget(Installation.requested(request))
