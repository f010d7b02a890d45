"""The vendor's matrix product (cuBLAS or hipBLAS) through PyTorch, for linear layers and their like."""

import math
from typing import Any, ClassVar

import torch

import miopen_py as mi
from solvers.gpu.conv.planning import estimate
from solvers.gpu.conv.planning.views import Conv

_EFFICIENCY = 0.05
_TRAITS = mi.Traits(capturable=True)


class GpuVendorGemm(mi.Solver):
    target = "gpu"
    algorithm = "vendor"
    problem_type: ClassVar[Any] = (mi.ConvProblem, mi.FusedConvProblem)

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        is_product = problem.channels_last and problem.groups == 1 and Conv.of(problem).is_pointwise
        if not (is_product and problem.direction == "fwd"):
            return mi.Refusal("needs a forward 1x1 layer with channels last, one group and no stride or pad")
        if problem.dtype not in ("fp16", "bf16"):
            return mi.Refusal("needs a 16-bit type: in fp32, the library follows a setting of its own")
        if problem.fusion is not None and problem.fusion.steps != ("bias",):
            return mi.Refusal("can fuse only a bias")
        if ctx.workspace_limit is not None or ctx.accuracy == "strict":
            return mi.Refusal("the library takes workspace of its own, and may add partial sums in 16 bits")
        return True

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        hardware = ctx.target.hardware
        return estimate.wti(
            problem, hardware, estimate.ideal_seconds(problem, hardware) / _EFFICIENCY + 10e-6
        )

    def GetTraits(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Traits:
        return _TRAITS

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        rows, c, k = problem.n * math.prod(problem.size), problem.c, problem.k

        def run(
            x: Any, w: Any, out: Any, workspace: Any, bias: Any = None, conv_scale: float = 1, **_: Any
        ) -> None:
            left, right, result = (
                x.detach().view(rows, c),
                w.detach().view(k, c).T,
                out.detach().view(rows, k),
            )
            if bias is None:
                torch.mm(left, right, out=result)
            else:
                torch.addmm(bias.detach(), left, right, alpha=conv_scale, out=result)

        return mi.Plan(run)
