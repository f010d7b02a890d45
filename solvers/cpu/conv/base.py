"""What the CPU's convolution solvers have in common."""

from __future__ import annotations

import miopen_py as mi

STRICT = mi.Traits(capturable=True)
STANDARD = mi.Traits(capturable=True, accuracy="standard")

NEEDS_DATA_DIRECTION = mi.Refusal("computes forward and backward data only")
NEEDS_FLOAT = mi.Refusal("needs a floating-point type")


class CpuConvSolver(mi.Solver):
    """Deterministic, fused through the epilogue, and run from a native launch list."""

    problem_type = (mi.ConvProblem, mi.FusedConvProblem)
    defers_workspace = True
    traits = STRICT

    def GetTraits(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Traits:
        return self.traits


def float_data_refusal(problem: mi.ConvProblem) -> mi.Refusal | None:
    if problem.direction == "wrw":
        return NEEDS_DATA_DIRECTION
    return NEEDS_FLOAT if problem.dtype == "int8" else None


def is_pointwise(problem: mi.ConvProblem) -> bool:
    return max(problem.filter) == 1 and not any(problem.pad)
