"""The naive, the general and the specialised solver."""

import itertools
from collections.abc import Iterator
from typing import ClassVar

import miopen_py as mi
from solvers.gpu.conv.planning import estimate
from solvers.gpu.conv.planning.views import ceil_div, next_power_of_two
from solvers.gpu.embedding import forward
from solvers.gpu.embedding.backward import Backward, Update
from solvers.gpu.embedding.calls import vector_of
from solvers.gpu.embedding.forward import Forward, Pooling

_SPECIALISED_DIMS = (64, 128, 192, 256)
_MOST_LANES = 32
_MOST_PIECES = 8  # vectors of a row that one thread holds
_MOST_BLOCKS = 2**30 - 1  # of up to 32 columns of a bag: bags and programs are numbered in 32 bits
# On an H200: of sorting an index and listing its run, and of a backward pass with hardly any.
_SORT_SECONDS, _LEAST_SECONDS = 5.5e-11, 5e-5


class _EmbeddingSolver(mi.Solver):
    target = "gpu"
    problem_type = mi.EmbeddingProblem
    algorithm = "direct"
    row_cost: ClassVar[float]  # of the update's bytes, relative to streaming them

    def IsApplicable(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> bool | mi.Refusal:
        if problem.feature_count * problem.batch * ceil_div(max(problem.dims), 32) > _MOST_BLOCKS:
            return mi.Refusal("needs fewer than 2**30 bags, counting each once for every 32 columns")
        return True

    def GetWti(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> float:
        hardware = ctx.target.hardware
        seconds = estimate.memory_seconds(problem.traffic, hardware) * self.row_cost
        if problem.direction == "bwd":
            seconds += problem.index_count * _SORT_SECONDS + _LEAST_SECONDS
        return estimate.wti(problem, hardware, seconds + 2 * estimate.LAUNCH_SECONDS)

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.EmbeddingProblem, config: mi.Config) -> int:
        if problem.direction == "fwd":
            return forward.workspace_bytes(problem)
        return self._update(problem, config).workspace(problem, problem.index_count).nbytes

    def GetSolution(self, ctx: mi.Context, problem: mi.EmbeddingProblem, config: mi.Config) -> mi.Plan:
        return self.program(ctx, problem, config).plan(ctx.target.runtime)

    def program(self, ctx: mi.Context, problem: mi.EmbeddingProblem, config: mi.Config) -> Forward | Backward:
        """What makes the launches for a valid config. Needs no card."""
        if problem.direction == "fwd":
            return Forward(problem, ctx.target.hardware, self._pooling(config))
        return Backward(problem, ctx.target.hardware, self._update(problem, config))

    def _pooling(self, config: mi.Config) -> Pooling:
        return Pooling(**config)

    def _update(self, problem: mi.EmbeddingProblem, config: mi.Config) -> Update:
        return Update(**config)


class GpuEmbeddingNaive(_EmbeddingSolver):
    """A warp for each bag and a program for each touched row, however often it occurs."""

    algorithm = "naive"

    def GetWti(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> float:
        return mi.WTI_NAIVE

    def _pooling(self, config: mi.Config) -> Pooling:
        return Pooling(lanes=_MOST_LANES, unroll=1)

    def _update(self, problem: mi.EmbeddingProblem, config: mi.Config) -> Update:
        return Update(split=False)


class GpuEmbeddingGeneral(_EmbeddingSolver):
    row_cost = 1.03

    def GetConfigs(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> Iterator[mi.Config]:
        if problem.direction == "fwd":
            widest = next_power_of_two(max(problem.dims) // vector_of(problem))
            usual = min(next_power_of_two(max(problem.bag_length, 1)), 8)
            choices = itertools.product((min(widest, 16), min(widest, _MOST_LANES)), (usual, 8, 4, 1))
        else:
            choices = itertools.product(lanes := _row_lanes(problem), (2, 1) if any(lanes) else (1,))
        for choice in dict.fromkeys(choices):
            yield dict(zip(("lanes", "unroll"), choice, strict=True))


class GpuEmbeddingRowwise(_EmbeddingSolver):
    """The row's width is compiled in, and tuning may overlap later rows' lookups with this one's update."""

    row_cost = 1.0

    def IsApplicable(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> bool | mi.Refusal:
        if problem.direction != "bwd" or problem.optimizer != "rowwise_adagrad":
            return mi.Refusal("needs the backward pass with row-wise Adagrad")
        if len(set(problem.dims)) > 1:
            return mi.Refusal("needs the same dim in every table")
        if problem.dims[0] not in _SPECIALISED_DIMS:
            return mi.Refusal(f"needs a dim of 64, 128, 192 or 256, not {problem.dims[0]}")
        return super().IsApplicable(ctx, problem)

    def GetConfigs(self, ctx: mi.Context, problem: mi.EmbeddingProblem) -> Iterator[mi.Config]:
        for lanes, prefetch, unroll in itertools.product(_row_lanes(problem), (0, 1, 2), (2, 1)):
            yield {"lanes": lanes, "prefetch": prefetch, "unroll": unroll}

    def _update(self, problem: mi.EmbeddingProblem, config: mi.Config) -> Update:
        return Update(**config, fixed_dim=problem.dims[0])


def _row_lanes(problem: mi.EmbeddingProblem) -> list[int]:
    """Threads for a row, the default first. There are none if a warp's registers cannot hold one."""
    vectors = max(problem.dims) // vector_of(problem)
    if vectors > _MOST_LANES * _MOST_PIECES:
        return [0]
    fewest = min(next_power_of_two(vectors), 8)
    wanted = (next_power_of_two(ceil_div(vectors, pieces)) for pieces in (4, 2))
    return sorted({min(max(lanes, fewest), _MOST_LANES) for lanes in wanted})


SOLVERS: tuple[type[mi.Solver], ...] = (GpuEmbeddingRowwise, GpuEmbeddingGeneral, GpuEmbeddingNaive)
