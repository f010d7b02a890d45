"""Pooling and resizing: each pixel of the result comes from a small window of the source."""

import math
from collections.abc import Iterable
from typing import Any

import miopen_py as mi
from miopen_py.internal import PoolProblem, ReduceProblem, ResizeProblem
from solvers.gpu.conv.planning.views import row_major_strides
from solvers.gpu.device.launch import Integer, Launch, Pointer
from solvers.gpu.device.program import Program
from solvers.gpu.ops.arguments import Indexing, full_vector, lane_launch, rows_of
from solvers.gpu.ops.base import OperationSolver, lane_configs
from solvers.gpu.ops.kernels.windows import PoolAxis, ResizeAxis, pool, resize
from solvers.gpu.ops.reduction import GpuReduce, walk_configs


class _WindowSolver(OperationSolver):
    def GetConfigs(self, ctx: mi.Context, problem: Any) -> Iterable[mi.Config]:
        return lane_configs(1)  # a window's loads are already several at a time


class GpuPool(_WindowSolver):
    problem_type = PoolProblem

    def IsApplicable(self, ctx: mi.Context, problem: PoolProblem) -> bool | mi.Refusal:
        return mi.Refusal("a whole image is too much for one thread") if _is_global(problem) else True

    def program(self, ctx: mi.Context, problem: PoolProblem, config: mi.Config) -> Program:
        taps = math.prod(problem.window)
        reach = max(problem.size) + 2 * max(problem.window) + max(problem.stride)
        indexing = Indexing.of(problem, taps, reach)
        counted = problem.pad if problem.count_include_pad else [0] * len(problem.pad)
        sides = zip(problem.size, problem.window, problem.stride, problem.pad, counted, strict=True)
        axes = zip(_pitches(problem, indexing), sides, strict=True)
        arguments = {
            "axes": tuple(PoolAxis(pitch, *map(indexing.integer, numbers)) for pitch, numbers in axes),
            "window": tuple(map(indexing.divisor, problem.window[1:])),
            "taps": indexing.integer(taps),
            "MAXIMUM": problem.mode == "max",
            "UNROLL": 9 if taps % 9 == 0 else 4,
        }
        return Program(launches=(_image_launch(pool, problem, indexing, config, arguments),))


class GpuGlobalPool(OperationSolver):
    """A window that is the whole image makes a reduction."""

    problem_type = PoolProblem

    def IsApplicable(self, ctx: mi.Context, problem: PoolProblem) -> bool | mi.Refusal:
        return _is_global(problem) or mi.Refusal("needs a window of the image's size, and no padding")

    def GetConfigs(self, ctx: mi.Context, problem: PoolProblem) -> Iterable[mi.Config]:
        return walk_configs(64)

    def GetWorkspaceSize(self, ctx: mi.Context, problem: PoolProblem, config: mi.Config) -> int:
        return GpuReduce().GetWorkspaceSize(ctx, _as_reduction(problem), config)

    def program(self, ctx: mi.Context, problem: PoolProblem, config: mi.Config) -> Program:
        return GpuReduce().program(ctx, _as_reduction(problem), config)


class GpuResize(_WindowSolver):
    problem_type = ResizeProblem

    def program(self, ctx: mi.Context, problem: ResizeProblem, config: mi.Config) -> Program:
        indexing, linear = Indexing.of(problem), problem.mode == "linear"
        axes = zip(_pitches(problem, indexing), problem.size, problem.scales, strict=True)
        arguments = {
            "axes": tuple(
                ResizeAxis(pitch, indexing.integer(size - 1), scale) for pitch, size, scale in axes
            ),
            "centre": 0.5 if linear and not problem.align_corners else 0.0,
            "LINEAR": linear,
        }
        return Program(launches=(_image_launch(resize, problem, indexing, config, arguments),))


def _is_global(problem: PoolProblem) -> bool:
    return problem.window == problem.size and not any(problem.pad)


def _as_reduction(problem: PoolProblem) -> ReduceProblem:
    op, length = "max" if problem.mode == "max" else "mean", math.prod(problem.size)
    return ReduceProblem(outer=problem.n, length=length, inner=problem.c, op=op, dtype=problem.dtype)


def _vector(problem: PoolProblem | ResizeProblem) -> int:
    return math.gcd(problem.c, full_vector(problem.dtype))


def _pitches(problem: PoolProblem | ResizeProblem, indexing: Indexing) -> list[Integer]:
    return [indexing.integer(pitch, _vector(problem)) for pitch in row_major_strides(problem.size, problem.c)]


def _image_launch(
    function: Any,
    problem: PoolProblem | ResizeProblem,
    indexing: Indexing,
    config: mi.Config,
    arguments: dict[str, Any],
) -> Launch:
    vector = _vector(problem)
    return lane_launch(
        function,
        indexing.lanes((problem.n, *problem.out_size, problem.c // vector), rows_of(vector, config), vector),
        source=Pointer("x", 0, problem.dtype),
        result=Pointer("y", 0, problem.dtype),
        image_pitch=indexing.integer(math.prod(problem.size) * problem.c, vector),
        **arguments,
    )
