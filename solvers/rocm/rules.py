"""Where MIOpen's order of selection departs from ours."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import miopen_py as mi
from solvers.rocm import catalogue, environment
from solvers.rocm.base import MiopenSolver
from solvers.rocm.environment import Environment
from solvers.rocm.gpus import Gpu


class MiopenRules(mi.SelectionRules):
    trusts_recorded_workspace = True
    mirrors = f"MIOpen {catalogue.VERSION}"

    def __init__(
        self,
        gpu: Gpu,
        base_name: str,
        variables: Environment,
        tunanet: mi.Heuristic | mi.Refusal,
        variations: Mapping[str, mi.Target],
    ) -> None:
        self._gpu, self._base_name, self._variables = gpu, base_name, variables
        self._tunanet, self._variations = tunanet, variations
        self.user_file = self._find_db(environment.USER_DB_PATH, user=True)
        self.system_file = self._find_db(environment.SYSTEM_DB_PATH, user=False)

    def _find_db(self, variable: str, user: bool) -> Path | None:
        if (directory := self._variables.directory(variable)) is None:
            return None
        plain = [file for file in mi.MiopenFile.within(directory) if not file.compressed]  # as MIOpen reads
        found = mi.MiopenFile.find_db_among(plain, self._base_name, user=user)
        return found.path if found else None

    def disabled(self, solver: mi.Solver) -> mi.Refusal | None:
        return self._variables.disabled_algorithms.get(solver.algorithm)

    def skipped(self, step: str) -> mi.Refusal | None:
        return self._variables.skipped_steps.get(step)

    def recorded_solver(
        self, name: str, algorithm: str, registered: mi.Solver | None
    ) -> mi.Solver | mi.Refusal:
        if isinstance(registered, MiopenSolver) and not (registered.on_every_gpu or self._gpu.modelled):
            return catalogue.on_trust(name, algorithm)
        if registered is not None:
            return registered
        if name in catalogue.REMOVED:
            return mi.Refusal(f"removed from MIOpen before {catalogue.VERSION}")
        if name in catalogue.FUSION_ONLY:
            return mi.Refusal("a fusion solver, which no convolution uses")
        return catalogue.on_trust(name, algorithm)

    def heuristic(self, name: str) -> mi.Heuristic | mi.Refusal:
        return self._tunanet if name == "tunanet" else super().heuristic(name)

    def variations(self) -> Mapping[str, mi.Target]:
        return self._variations

    def caveat(self, solver: mi.Solver) -> str:
        return solver.caveat if isinstance(solver, MiopenSolver) else ""

    def scope(self) -> list[str]:
        variables = self._variables
        deciding = environment.FIND_ENFORCE if variables.enforced else environment.FIND_MODE
        why = variables.setting(deciding) if variables.is_set(deciding) else "the default"
        lines = [
            f"the picks are those of {self.mirrors} in immediate mode, or with MIOPEN_FIND_MODE=FAST",
            f"Find calls run in {variables.find_mode} mode ({why})",
        ]
        if isinstance(self._tunanet, mi.Refusal) and self.skipped("tunanet") is None:
            lines.append(
                f"on a miss MIOpen asks TunaNet first, which is not available here ({self._tunanet.reason}), "
                "so its pick may differ from a WTI pick"
            )
        if not self._gpu.modelled:
            lines.append(f"partial: for {self._gpu.architecture} only the GEMM and naive rules are modelled")
        if variables.only_solvers:
            only = ", ".join(variables.only_solvers)
            lines.append(f"{environment.ONLY_SOLVER} limits benchmarking to {only}; it changes no pick here")
        files = {environment.USER_DB_PATH: self.user_file, environment.SYSTEM_DB_PATH: self.system_file}
        return lines + [
            f"{variables.setting(name)} has {file.name if file else f'no find-db of {self._base_name}'}"
            for name, file in files.items()
            if variables.is_set(name)
        ]

    def notes(self, problem: mi.Problem, hit: bool) -> list[str]:
        notes = []
        if isinstance(problem, mi.FusedConvProblem):
            notes.append(
                "MIOpen's fusion solvers are not modelled: this is the pick for the convolution alone"
            )
        if self.stops_to_measure(hit):
            mode = self._variables.find_mode
            which = "dynamic" if mode == "DYNAMIC_HYBRID" else "applicable"
            notes.append(f"a Find call in {mode} mode would stop here to benchmark the {which} solvers")
        return notes

    def stops_to_measure(self, hit: bool) -> bool:
        mode = self._variables.find_mode
        return mode == "NORMAL" or not (hit or mode == "FAST" or self._variables.accepts_fallback)
