"""What all of MIOpen's solvers have in common here."""

from __future__ import annotations

from functools import cache
from typing import Any, ClassVar

import miopen_py as mi
from miopen_py.internal import NOT_MODELLED, ReleaseName, Rocm
from solvers.rocm import gpus
from solvers.rocm.case import Case, case_of
from solvers.rocm.needs import Need
from solvers.rocm.releases import ALWAYS, NEVER

NECESSARY_ONLY = "uncertain: only necessary conditions are known"
DIRECT_MAX_SIZE = "MIOPEN_CONV_DIRECT_MAX_SIZE"

_NOT_DETERMINISTIC = mi.Refusal("not deterministic")


class MiopenSolver(mi.Solver):
    """A subclass lists its `needs`; the first that fails is the reason for a refusal."""

    target = "rocm"
    problem_type = (mi.ConvProblem, mi.FusedConvProblem, mi.MiopenOnlyProblem)

    id: ClassVar[int | None] = None  # MIOpen's own number
    needs: ClassVar[tuple[Need, ...]] = ()
    since: ClassVar[Rocm] = ALWAYS
    until: ClassVar[Rocm] = NEVER  # the first release without it
    known_on: ClassVar[tuple[str, ...]] = gpus.MODELLED  # the architectures on which we have its rules
    caveat: ClassVar[str] = ""
    dynamic: ClassVar[bool] = True
    deterministic_since: ClassVar[Rocm] = ALWAYS
    switch: ClassVar[str] = ""  # what follows MIOPEN_DEBUG_ in the variable that turns it off
    switch_since: ClassVar[Rocm] = ALWAYS

    def workspace(self, case: Case) -> int:
        return 0

    def wti(self, case: Case) -> float:
        return mi.WTI_UNKNOWN

    @classmethod
    def refusal(cls, case: Case, guessing: bool = True) -> mi.Refusal | None:
        """By the solver's own conditions: without `guessing`, only by those that are certain."""
        gpu = case.gpu
        for need in _needs(cls, gpu.release.rocm, gpu.architecture):  # type: ignore[arg-type]
            if not need.holds(case) and (guessing or not need.guessed):
                return need.refusal
        return None

    @classmethod
    def too_large(cls, case: Case) -> mi.Refusal | None:
        limit = case.gpu.largest_direct_result
        if limit and cls.algorithm == "Direct" and case.result.elements > limit:
            return mi.Refusal(f"disabled by {DIRECT_MAX_SIZE}={limit}: the result has more elements")
        return None

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        case = case_of(ctx, problem)
        if (refusal := self.refusal(case)) is not None or (refusal := self.too_large(case)) is not None:
            return refusal
        return not ctx.deterministic or self._deterministic(ctx) or _NOT_DETERMINISTIC

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return float(f"{self.wti(case_of(ctx, problem)):.7g}")  # MIOpen's is single precision

    def IsDynamic(self) -> bool:
        return self.dynamic

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return self.workspace(case_of(ctx, problem))

    def GetTraits(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Traits:
        accuracy = "standard" if self.algorithm in ("Winograd", "FFT") else "strict"
        return mi.Traits(deterministic=self._deterministic(ctx), accuracy=accuracy)

    def _deterministic(self, ctx: mi.Context) -> bool:
        return bool(ctx.target.gpu.release.rocm >= self.deterministic_since)


@cache
def _needs(solver: type[MiopenSolver], rocm: Rocm, architecture: str) -> tuple[Need, ...]:
    """Those that bind in one release on one architecture."""
    if rocm < solver.since:
        return (Need.never(f"needs ROCm {ReleaseName.of_rocm(solver.since)} or later"),)
    if rocm >= solver.until:
        return (Need.never(f"removed in ROCm {ReleaseName.of_rocm(solver.until)}"),)
    binding = tuple(need for need in solver.needs if need.since <= rocm < need.until)
    if architecture.startswith(solver.known_on):
        return binding
    unknown = Need.never(f"{NOT_MODELLED}: we lack its rules for {architecture}")
    return (*binding, unknown) if architecture.startswith(gpus.MODELLED) else (unknown,)


def variant(base: type[MiopenSolver], name: str, **members: Any) -> type[MiopenSolver]:
    """A solver whose name is no identifier, as those of C++ templates are not."""
    spelled = name.encode("unicode_escape").decode()  # Python refuses NUL and surrogates in a class's own
    return type(spelled, (base,), {"__module__": base.__module__, "name": name, **members})
