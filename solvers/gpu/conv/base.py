"""What all GPU solvers share."""

from typing import Any, ClassVar

import miopen_py as mi
from solvers.gpu.device.program import Program

CAPTURABLE = mi.Traits(capturable=True)


class GpuSolver(mi.Solver):
    """A solver made of our own kernels."""

    target = "gpu"
    problem_type: ClassVar[Any] = (mi.ConvProblem, mi.FusedConvProblem)
    supports = frozenset({"pad_end"})

    def program(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Program:
        """The launches for a valid config. Needs no card."""
        raise NotImplementedError

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return self.program(ctx, problem, config).plan(ctx.target.runtime, problem)

    def GetTraits(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Traits:
        return CAPTURABLE
