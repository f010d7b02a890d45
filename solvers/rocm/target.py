"""A gfx target: selection only."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

import miopen_py as mi
from miopen_py.internal import Card, ChosenRelease, Find, MirroredTarget, Pick, Ranking, ReleaseName
from solvers.rocm import cards, catalogue, environment, files, find, gemm, gpus, releases, tunanet
from solvers.rocm.case import Case, Cases
from solvers.rocm.environment import Environment
from solvers.rocm.estimates import estimate_ms
from solvers.rocm.gpus import Gpu
from solvers.rocm.rules import MiopenRules

_FORMS = (
    "give an architecture (gfx90a), one with its CU count (gfx90a:110), the base name of a database "
    "(gfx90a6e, gfx1030_36) or a card (MI300X, 'RX 7900 XTX'); @7.2 after it names the ROCm release"
)


class GfxTarget(MirroredTarget):
    family = "rocm"

    def __init__(
        self, request: mi.TargetRequest, device: mi.MiopenDevice, card: Card, release: ChosenRelease
    ) -> None:
        self._request, self.miopen_device, self.card, self.release = request, device, card, release
        self.named_release = release.name if release.source in ("given", "log") else None
        rules = releases.rules_of(release.name)
        self.environ, self.variables = request.environ, Environment(request.environ, rules)
        self.gpu = Gpu.of(device, card, rules, self.variables.alternate_fp16, self.variables.direct_max_size)
        self.modelled, self.find_mode = self.gpu.modelled, self.variables.find_mode
        self.cases = Cases(self.gpu)
        self.files = files.Files.of(request, device, self.named_release)
        directories = [environment.directory(request.environ, environment.SYSTEM_DB_PATH), request.system_db]
        self.tunanet = tunanet.locate(self.gpu, request.tunanet, directories)
        self.default_heuristic = "wti" if isinstance(self.tunanet, mi.Refusal) else self.tunanet.name
        self._identity = mi.Identity(
            name=_stored_name(request.name, device),
            architecture=device.base_name,  # which the card's records of every release share
            model=str(self.named_release or ""),
        )
        self.rules = MiopenRules(self)

    @property
    def identity(self) -> mi.Identity:
        return self._identity

    def ideal_ms(self, problem: mi.Problem) -> float:
        return self.gpu.ideal_ms(problem, getattr(problem, "dtype", "fp32") != "fp32")

    def varied(self, environ: Mapping[str, str], release: ReleaseName | None, logged: bool) -> GfxTarget:
        chosen = self.release
        if release is not None:
            chosen = releases.chosen(release, "log", "as the log says") if logged else _given(release)
        return GfxTarget(attrs.evolve(self._request, environ=environ), self.miopen_device, self.card, chosen)

    def later_releases(self) -> list[str]:
        place = self.release.name.place
        return [str(later.name) for later in releases.RELEASES if later.rocm > place and not later.between]

    def first_release_with_find_db(self) -> str | None:
        since = releases.FIND_DB_SINCE.get(self.miopen_device.base_name)
        return since and str(ReleaseName.of_rocm(since))

    def keyed(self, problem: mi.Problem) -> mi.Problem:
        if not (self.variables.tf32 and self.gpu.architecture in gpus.WITH_TF32):
            return problem
        if (
            not isinstance(problem, mi.ConvProblem)
            or isinstance(problem, mi.FusedConvProblem)
            or problem.needs
        ):
            return problem
        key = mi.KeyFields.of(problem.canonical())
        plain_fp32 = set(key.types) == {"FP32"} and not key.arithmetic
        return mi.MiopenOnlyProblem(key._replace(arithmetic="TF32")) if plain_fp32 else problem

    def immediate(self, ranking: Ranking) -> Pick | None:
        return find.Forecast(ranking, self.variables, {}).immediate()

    def find(self, ranking: Ranking, times: Mapping[str, float], learned: mi.Heuristic | None) -> Find:
        return find.Forecast(ranking, self.variables, times, learned).find()

    def search_ms(self, times: Mapping[str, float]) -> float:
        return find.search_ms(times, self.gpu.release, self.variables)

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
    name, at, version = (part.strip() for part in request.name.partition("@"))
    given = ReleaseName.parse(version)
    if at and given is None:
        raise mi.BadSetting(
            f"{version!r} in the target {request.name!r} is not one release of ROCm, such as 7.2, "
            "or one version of MIOpen, such as 3.5.2"
        )
    card = None if name.startswith("gfx") else cards.named(name)
    device = mi.MiopenDevice(card.architecture, card.units) if card else mi.MiopenDevice.parse(name)
    if device is None:
        raise mi.BadSetting(f"unknown target {request.name!r}; {_FORMS}")
    at_hand = files.at_hand(request)
    if not device.units:
        device = _with_likely_count(device, at_hand)
    release = _given(given) if given else _likely_release(device, at_hand)
    return GfxTarget(request, device, card or cards.assumed(device), release)


def _given(name: ReleaseName) -> ChosenRelease:
    return releases.chosen(name, "given", "as given")


def _likely_release(device: mi.MiopenDevice, at_hand: list[mi.MiopenFile]) -> ChosenRelease:
    dated = [
        (file.release is not None, release, file.path.name)
        for file in at_hand
        if file.kind == "find" and file.device in (None, device) and (release := file.earliest_release)
    ]
    if dated:
        _, release, file_name = max(dated)
        return releases.chosen(release, "database", f"as the name of {file_name} says")
    default = releases.FIRST if device.architecture in gpus.OLDEST_MODELLED else releases.NEWEST_EXACT
    why = f"the default for {device.architecture}, since none was given (--rocm)"
    return releases.chosen(default.name, "default", why)


def _with_likely_count(device: mi.MiopenDevice, at_hand: list[mi.MiopenFile]) -> mi.MiopenDevice:
    """The usual card's, unless the databases at hand are all of one other card."""
    counted = {file.device for file in at_hand if file.device and device.covers(file.device)} - {device}
    if len(counted) == 1:
        return counted.pop()
    return attrs.evolve(device, units=cards.usual_count(device.architecture))


def _stored_name(given: str, device: mi.MiopenDevice) -> str:
    """Records of "gfx110060" were once stored under that very name, and must stay reachable."""
    kept = device._compute_units > 64 and given.partition("@")[0] == device._hexadecimal_name
    return device._hexadecimal_name if kept else device.base_name
