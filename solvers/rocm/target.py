"""A gfx target: selection only."""

from __future__ import annotations

import attrs

import miopen_py as mi
from solvers.rocm import environment, tunanet
from solvers.rocm.case import Cases
from solvers.rocm.environment import Environment
from solvers.rocm.gpus import USUAL_CARDS, Gpu
from solvers.rocm.rules import MiopenRules


class GfxTarget(mi.Target):
    family = "rocm"

    def __init__(
        self,
        device: mi.MiopenDevice,
        variables: Environment,
        network: mi.Heuristic | mi.Refusal,
        variations: dict[str, mi.Target],
    ) -> None:
        self._identity = mi.Identity(name=device.base_name)  # with no architecture, so that it never borrows
        self.gpu = Gpu.of(device, variables.alternate_fp16)
        self.cases = Cases(self.gpu)
        self.rules = MiopenRules(self.gpu, device.base_name, variables, network, variations)
        self.default_heuristic = "wti" if isinstance(network, mi.Refusal) else network.name

    @property
    def identity(self) -> mi.Identity:
        return self._identity

    def ideal_ms(self, problem: mi.Problem) -> float:
        return self.gpu.ideal_ms(problem, getattr(problem, "dtype", "fp32") != "fp32")


def open_target(request: mi.TargetRequest) -> GfxTarget:
    device = mi.MiopenDevice.parse(request.name)
    if device is None:
        raise mi.BadSetting(
            f"unknown target {request.name!r}; give an architecture (gfx90a), one with its CU count "
            "(gfx90a:110), or the base name of a database (gfx90a6e, gfx1030_36)"
        )
    variables = Environment(request.environ)
    if not device.units:
        device = _with_likely_count(device, request, variables)
    directories = [variables.directory(environment.SYSTEM_DB_PATH), request.system_db]
    network = tunanet.locate(device.architecture, request.tunanet, directories)
    variations: dict[str, mi.Target] = {
        setting: GfxTarget(device, others, network, {})
        for setting, others in variables.without_each().items()
    }
    return GfxTarget(device, variables, network, variations)


def _with_likely_count(
    device: mi.MiopenDevice, request: mi.TargetRequest, variables: Environment
) -> mi.MiopenDevice:
    """The usual card's, unless the databases at hand are all of one other card."""
    files: list[mi.MiopenFile | None] = []
    directories = map(variables.directory, (environment.USER_DB_PATH, environment.SYSTEM_DB_PATH))
    for place in filter(None, [request.system_db, *directories]):
        files += [mi.MiopenFile.named(place), *mi.MiopenFile.within(place)]
    at_hand = {file.device for file in files if file and file.device and device.covers(file.device)} - {
        device
    }
    if len(at_hand) == 1:
        return at_hand.pop()
    usual = USUAL_CARDS.get(device.architecture)
    return attrs.evolve(device, units=usual.units) if usual else device
