"""Where MIOpen's order of selection departs from ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import attrs

import miopen_py as mi
from miopen_py.internal import NOT_MODELLED, Record, serving
from solvers.rocm import catalogue, environment, gpus, needs
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import Case
from solvers.rocm.estimates import estimate_ms
from solvers.rocm.installation import Installation
from solvers.rocm.releases import RELEASES, TF32_SINCE


class MiopenRules(mi.SelectionRules):
    trusts_recorded_workspace = True

    def __init__(self, installed: Installation, as_target: Callable[[Installation], mi.Target]) -> None:
        self._installed, self._as_target = installed, as_target
        self._gpu, self._variables = installed.gpu, installed.variables
        name = installed.release.name
        self.mirrors = f"MIOpen {name.miopen_text}" if name.miopen else name.label()
        self.user_file, self.system_file = installed.files.user, installed.files.system
        self._variations: dict[str, mi.Target] | None = None

    def disabled(self, solver: mi.Solver) -> mi.Refusal | None:
        return self._variables.disabled(solver)

    def skipped(self, step: str) -> mi.Refusal | None:
        return self._variables.skipped_steps.get(step)

    def recorded_solver(
        self, name: str, algorithm: str, registered: mi.Solver | None
    ) -> mi.Solver | mi.Refusal:
        architecture = self._gpu.architecture
        if isinstance(registered, MiopenSolver) and not architecture.startswith(registered.known_on):
            return catalogue.on_trust(name, algorithm)
        if registered is not None:
            return registered
        if (refusal := catalogue.absence(name, self._gpu.release)) is not None:
            return refusal
        return catalogue.on_trust(name, algorithm)

    def _serving(self, records: list[Record]) -> list[Record]:
        ignored = self._variables.ignored_origins
        readable = (record for record in records if record.origin not in ignored)
        best = serving.best_record(readable, self._installed.identity.name, self._installed.named_release)
        return [] if best is None else [best]

    def _vouches_for(self, record: Record, solver: mi.Solver, problem: mi.Problem) -> bool:
        """MIOpen measured the entry, so only what a measurement cannot show can rule it out."""
        if not (isinstance(solver, MiopenSolver) and isinstance(problem, mi.ConvProblem)) or problem.needs:
            return False
        case = self._installed.cases.of(problem)
        firm = (need for need in solver.needs if need in needs.FIRM)
        if solver.too_large(case) is not None or not all(need.holds(case) for need in firm):
            return False
        if serving.release_of(record.hardware) is not None:
            return True
        # Of a record with no release we know only that some release wrote it: this one, or perhaps a later.
        own = self._gpu.release
        possible = [own] if self._installed.named_release else [r for r in RELEASES if r.rocm >= own.rocm]
        cases = (Case(mi.KeyFields.of(problem), attrs.evolve(self._gpu, release=r)) for r in possible)
        return any(solver.refusal(case, guessing=False) is None for case in cases)

    def _estimated_ms(self, solver: mi.Solver, problem: mi.Problem) -> float | None:
        if not isinstance(problem, mi.ConvProblem):
            return None
        return estimate_ms(catalogue.solver_named(solver.name), self._installed.cases.of(problem))

    def heuristic(self, name: str) -> mi.Heuristic | mi.Refusal:
        return self._installed.tunanet if name == "tunanet" else super().heuristic(name)

    def variations(self) -> Mapping[str, mi.Target]:
        if self._variations is None:
            self._variations = {
                setting: self._as_target(self._installed.varied(environ, None, logged=False))
                for setting, environ in self._variables.without_each().items()
            }
        return self._variations

    def caveat(self, solver: mi.Solver) -> str:
        return solver.caveat if isinstance(solver, MiopenSolver) else ""

    def scope(self) -> list[str]:
        variables = self._variables
        deciding = environment.FIND_ENFORCE if variables.enforced else environment.FIND_MODE
        why = variables.setting(deciding) if variables.is_set(deciding) else "the default"
        lines = [
            f"the release is {self._installed.release}",
            f"the picks are those of {self.mirrors} in immediate mode, or with MIOPEN_FIND_MODE=FAST",
            f"Find calls run in {variables.find_mode} mode ({why})",
            *self._gaps(),
            *variables.unread,
        ]
        if variables.only_solvers:
            only = ", ".join(variables.only_solvers)
            lines.append(f"{environment.ONLY_SOLVER} limits benchmarking to {only}; it changes no pick here")
        return lines + self._installed.files.notes

    def _gaps(self) -> list[str]:
        architecture, release, tunanet = self._gpu.architecture, self._gpu.release, self._installed.tunanet
        gaps = []
        if (
            isinstance(tunanet, mi.Refusal)
            and release.tunanet(architecture)
            and self.skipped("tunanet") is None
        ):
            gaps.append(
                f"on a miss MIOpen asks TunaNet first, which is not available here ({tunanet.reason}), "
                "so its pick may differ from a WTI pick"
            )
        if not self._gpu.modelled:
            gaps.append(f"partial: for {architecture} only the GEMM and naive rules are modelled")
        if architecture == "gfx950" and release.rocm >= (10, 1):
            gaps.append(f"ConvHipConv is {NOT_MODELLED}, and may win on channels-last 16-bit or TF32 layers")
        return gaps

    def notes(self, problem: mi.Problem, hit: bool) -> list[str]:
        notes = []
        if isinstance(problem, mi.FusedConvProblem):
            notes.append(
                "MIOpen's fusion solvers are not modelled: this is the pick for the convolution alone"
            )
        if "_cxTF32" in problem.key:
            if self._gpu.release.rocm < TF32_SINCE or self._gpu.architecture not in gpus.WITH_TF32:
                notes.append("MIOpen has TF32 keys only after ROCm 7.2, on gfx942 and gfx950")
        elif (keyed := self._installed.keyed(problem)) is not problem:
            notes.append(f"with {self._variables.setting(environment.TF32)}, MIOpen looks up {keyed.key}")
        if self.stops_to_measure(hit):
            mode = self._variables.find_mode
            which = "applicable" if mode in ("NORMAL", "HYBRID") else "dynamic"
            notes.append(f"a Find call in {mode} mode would stop here to benchmark the {which} solvers")
        return notes

    def stops_to_measure(self, hit: bool) -> bool:
        mode = self._variables.find_mode
        return mode == "NORMAL" or not (hit or mode == "FAST" or self._variables.accepts_fallback)
