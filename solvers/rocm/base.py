"""What all of MIOpen's solvers have in common here."""

from __future__ import annotations

from typing import Any, ClassVar

import miopen_py as mi
from solvers.rocm.case import Case, case_of
from solvers.rocm.needs import Need

NECESSARY_ONLY = "uncertain: only necessary conditions are known"

_DIRECT_SUMS, _TRANSFORMED = mi.Traits(), mi.Traits(accuracy="standard")


class MiopenSolver(mi.Solver):
    """A subclass lists its `needs`; the first that fails is the reason for a refusal."""

    target = "rocm"
    problem_type = (mi.ConvProblem, mi.FusedConvProblem, mi.MiopenOnlyProblem)

    id: ClassVar[int | None] = None  # MIOpen's own number
    needs: ClassVar[tuple[Need, ...]] = ()
    caveat: ClassVar[str] = ""
    dynamic: ClassVar[bool] = True
    deterministic: ClassVar[bool] = True
    on_every_gpu: ClassVar[bool] = False  # whether the rules hold beyond the modelled GPUs

    def workspace(self, case: Case) -> int:
        return 0

    def wti(self, case: Case) -> float:
        return mi.WTI_UNKNOWN

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        case = case_of(ctx, problem)
        if not (self.on_every_gpu or case.gpu.modelled):
            return mi.Refusal(f"its rules for {case.gpu.architecture} are not modelled")
        for need in self.needs:
            if not need.holds(case):
                return need.refusal
        return self.deterministic or not ctx.deterministic or mi.Refusal("not deterministic")

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return float(f"{self.wti(case_of(ctx, problem)):.7g}")  # MIOpen's is single precision

    def IsDynamic(self) -> bool:
        return self.dynamic

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return self.workspace(case_of(ctx, problem))

    def GetTraits(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Traits:
        return _TRANSFORMED if self.algorithm in ("Winograd", "FFT") else _DIRECT_SUMS


def variant(base: type[MiopenSolver], name: str, **members: Any) -> type[MiopenSolver]:
    """A solver whose name is no identifier, as those of C++ templates are not."""
    spelled = name.encode("unicode_escape").decode()  # Python refuses NUL and surrogates in a class's own
    return type(spelled, (base,), {"__module__": base.__module__, "name": name, **members})
