"""The CPU's embedding solvers. They share their kernels' code, and differ in how it walks a row."""

from __future__ import annotations

from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.embedding import costs, plans
from solvers.cpu.embedding.rows import Style

_SCALAR = Style(unroll=1, scalar=True)
_ANY_DIM = Style(unroll=8)

_ROWWISE_DIMS = (64, 128, 192, 256)
_PREFETCH_DEPTHS = (2, 4, 8, 16, 32)
_UNROLLS = (2, 4, 8, 16)


class _CpuEmbeddingSolver(mi.Solver):
    problem_type = mi.EmbeddingProblem
    style: Style

    def IsApplicable(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> bool | mi.Refusal:
        return True

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.EmbeddingProblem, config: mi.Config) -> int:
        return plans.workspace_bytes(ctx, problem)

    def GetSolution(self, ctx: mi.Context, problem: mi.EmbeddingProblem, config: mi.Config) -> mi.Plan:
        if problem.direction == "fwd":
            return plans.forward_plan(ctx, problem, self.style)
        depth = plans.prefetch_depth(problem, problem.total_dim // problem.feature_count)
        return plans.backward_plan(ctx, problem, self.style, depth)


class CpuEmbeddingNaive(_CpuEmbeddingSolver):
    """One element at a time, with no prefetch."""

    algorithm = "naive"
    style = _SCALAR

    def GetWti(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> float:
        return mi.WTI_NAIVE


class CpuEmbeddingGeneral(_CpuEmbeddingSolver):
    """Vectors and prefetch, for every problem. All sizes are taken at run time."""

    algorithm = "embedding"
    style = _ANY_DIM

    def GetWti(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> float:
        return costs.wti(ctx, problem, self.style)


class CpuEmbeddingRowwise(_CpuEmbeddingSolver):
    """Backward row-wise Adagrad with the dimension compiled in, so that a row needs no loop."""

    algorithm = "embedding"

    def IsApplicable(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> bool | mi.Refusal:
        if problem.direction != "bwd":
            return mi.Refusal("computes the backward pass only")
        if problem.optimizer != "rowwise_adagrad":
            return mi.Refusal(f"needs the optimizer rowwise_adagrad, not {problem.optimizer}")
        least, most = min(problem.dims), max(problem.dims)
        if least != most:
            return mi.Refusal(f"needs one dimension for all features, not {least} to {most}")
        if most not in _ROWWISE_DIMS:
            return mi.Refusal(f"needs a dimension of 64, 128, 192 or 256, not {most}")
        return True

    def GetWti(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> float:
        return costs.wti(ctx, problem, _ANY_DIM._replace(dim=problem.dims[0]))

    def GetConfigs(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> Iterator[mi.Config]:
        dim = problem.dims[0]
        depth = plans.prefetch_depth(problem, dim)
        unrolls = [unroll for unroll in _UNROLLS if unroll * ctx.target.lanes <= dim]
        for unroll in sorted(unrolls, key=lambda unroll: abs(unroll - _ANY_DIM.unroll)):
            for prefetch in sorted(_PREFETCH_DEPTHS, key=lambda prefetch: abs(prefetch - depth)):
                yield {"prefetch": prefetch, "unroll": unroll}

    def GetSolution(self, ctx: mi.Context, problem: mi.EmbeddingProblem, config: mi.Config) -> mi.Plan:
        style = Style(config["unroll"], problem.dims[0])
        return plans.backward_plan(ctx, problem, style, config["prefetch"])
