"""Depthwise convolution, in every direction."""

import itertools
import math
from collections.abc import Iterator

import miopen_py as mi
from solvers.gpu.conv.base import GpuSolver
from solvers.gpu.conv.planning import arguments, estimate, limits, sliding
from solvers.gpu.conv.planning.assembly import assemble
from solvers.gpu.conv.planning.depthwise_launches import (
    THREADS,
    Patch,
    depthwise_launch,
    filter_pieces,
    patch_counts,
    stage_depthwise,
)
from solvers.gpu.conv.planning.sliding import Slide
from solvers.gpu.conv.planning.staging import Staging
from solvers.gpu.conv.planning.views import Conv, ceil_div, round_up
from solvers.gpu.device.program import Program

_TALLEST_FILTER = 32
_LARGEST_BACKWARD_STRIDE = 8
_UNROLLED_PRODUCTS = 200  # of a patch with its taps: bounds the time to compile
_SUMS_PER_THREAD = 72
_LARGEST_SPLIT = 1024
_INSTRUCTIONS_PER_PRODUCT = 2.5  # a multiply-add, with its share of loads and conversions
_BUSY_THREADS = 512  # per multiprocessor
_SLIDING_RESULTS = 2**14  # likewise
_SHAPES = ((4, 2), (7, 2), (4, 4), (2, 2), (7, 1))  # rows and columns, the default first


class GpuDepthwise(GpuSolver):
    algorithm = "depthwise"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if not problem.c == problem.k == problem.groups:
            return mi.Refusal("needs one input and one output channel per group")
        if problem.dtype == "int8":
            return mi.Refusal("needs a floating-point type")
        if problem.filter[-2] > _TALLEST_FILTER:
            return mi.Refusal(f"needs a filter of at most {_TALLEST_FILTER} rows")
        if problem.direction == "bwd" and problem.stride[-2] > _LARGEST_BACKWARD_STRIDE:
            return mi.Refusal(f"backward data needs a vertical stride of at most {_LARGEST_BACKWARD_STRIDE}")
        refusal = limits.index_refusal(problem)
        return True if refusal is None else refusal

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        hardware = ctx.target.hardware
        scalar = _vector(problem) == 1
        instructions = problem.flops * _INSTRUCTIONS_PER_PRODUCT * (2 if scalar else 1)
        bounds = (estimate.memory_seconds(problem.traffic, hardware), instructions / hardware.vector_flops)
        seconds = max(bounds) + min(bounds) / 4
        return estimate.wti(problem, hardware, seconds + 2 * estimate.LAUNCH_SECONDS)

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        hardware = ctx.target.hardware
        kinds = [(s._asdict() for s in sliding.slides(problem, hardware)), self._patch_configs(ctx, problem)]
        # Sliding pays once it has rows enough to walk, and where a pixel meets more than a few taps.
        is_long = problem.operands[2].size >= _SLIDING_RESULTS * hardware.multiprocessors
        slides_first = is_long and math.prod(problem.filter) >= 4 * math.prod(problem.stride)
        return itertools.chain(*(kinds if slides_first else kinds[::-1]))

    def _patch_configs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        seen = set()
        patches = list(_patches(problem))
        tall = _tall_patch(problem)
        if tall and _threads(problem, tall) >= _BUSY_THREADS * ctx.target.hardware.multiprocessors:
            patches.insert(0, tall)
        for patch in patches:
            for split in _splits(ctx, problem, patch):
                if (candidate := patch._replace(split=split)) not in seen:
                    seen.add(candidate)
                    yield candidate._asdict()

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        if config.keys() == set(Slide._fields) and all(type(value) is int for value in config.values()):
            is_valid = (config["columns"], config["vector"]) in sliding.shapes(problem)
            is_valid = is_valid and sliding.fits(problem, Slide(**config))
            return is_valid or mi.Refusal("not one of the solver's ways to slide over this problem")
        if config.keys() != set(Patch._fields) or any(type(value) is not int for value in config.values()):
            return mi.Refusal(f"the config must hold the whole numbers {', '.join(Patch._fields)}")
        patch = Patch(**config)
        if patch._replace(split=1) not in _patches(problem):
            return mi.Refusal("not one of the solver's patches for this problem")
        largest = _LARGEST_SPLIT if problem.direction == "wrw" else 1
        if not 1 <= patch.split <= largest:
            return mi.Refusal(f"split must be between 1 and {largest}")
        if _threads(problem, patch) >= limits.INDEX_LIMIT:
            return mi.Refusal("its thread indices are 32 bits wide")
        return True

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return _staged(problem, config).workspace

    def program(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Program:
        staging = _staged(problem, config)
        conv = staging.conv
        if "band" in config:
            views = {"source": conv.source, "filters": conv.w, "result": conv.result}
            operands = {name: arguments.pointer(view) for name, view in views.items()}
            operands |= arguments.epilogue_arguments(problem.fusion, conv.result)
            launch = sliding.sliding_launch(
                problem, Slide(**config), conv.w.channels, **operands, partial_sums=None
            )
        else:
            launch = depthwise_launch(conv, Patch(**config), problem.fusion)
        return assemble(staging, [launch], problem.fusion)


def _staged(problem: mi.ConvProblem, config: mi.Config) -> Staging:
    if "band" in config:
        return stage_depthwise(Conv.of(problem), 1, by_taps=True)
    return stage_depthwise(Conv.of(problem), config["split"], by_taps=config["vector"] > 1)


def _vector(problem: mi.ConvProblem) -> int:
    return 4 if problem.channels_last and problem.c % 4 == 0 else 1


def _patch_count(problem: mi.ConvProblem, patch: Patch) -> int:
    sizes = problem.size if problem.direction == "bwd" else problem.out_size
    return problem.n * math.prod(patch_counts(sizes, patch))


def _threads(problem: mi.ConvProblem, patch: Patch) -> int:
    return _patch_count(problem, patch) * problem.c // patch.vector


def _tall_patch(problem: mi.ConvProblem) -> Patch | None:
    """For filters too large to unroll whole, which leave registers for more rows and channels."""
    if _fitted(problem, *_SHAPES[0], 1).columns > 1 or _vector(problem) == 1:
        return None
    if problem.direction == "wrw":
        return _fitted(problem, 7, 2, 4)._replace(block_channels=32)
    return _fitted(problem, 7, 2, 8) if problem.c % 8 == 0 and problem.dtype != "fp32" else None


def _paired_patch(problem: mi.ConvProblem) -> Patch | None:
    """A tall patch for weight gradients, with two columns of the filter that share their loads."""
    tall, (*_, filter_rows, filter_columns) = _tall_patch(problem), problem.filter
    if tall is None or filter_columns == 1 or max(*problem.stride, *problem.dilation) > 1:
        return None
    fits = (
        2 * filter_rows * tall.vector <= _SUMS_PER_THREAD
        and 4 * tall.rows * filter_rows <= _UNROLLED_PRODUCTS
    )
    return tall._replace(columns=2, filter_columns=2) if fits else None


def _patches(problem: mi.ConvProblem) -> Iterator[Patch]:
    """With vectors first; the last needs no workspace."""
    vector = _vector(problem)
    if problem.direction == "wrw":
        for block_channels in (32, 64) if problem.channels_last and problem.c > 1 else (1,):
            for shape in _SHAPES:
                yield _fitted(problem, *shape, vector)._replace(block_channels=block_channels)
        if paired := _paired_patch(problem):
            yield paired
        return
    for shape in _SHAPES:
        yield _fitted(problem, *shape, vector)
    if tall := _tall_patch(problem):
        yield tall
    yield _fitted(problem, *_SHAPES[0], 1)


def _fitted(problem: mi.ConvProblem, rows: int, columns: int, vector: int) -> Patch:
    """The nearest patch that suits the problem's filter and strides."""
    *_, filter_rows, filter_columns = problem.filter
    if (problem.size if problem.direction == "bwd" else problem.out_size)[-2] == 1:
        rows = 1
    if problem.direction == "bwd":
        rows, columns = round_up(rows, problem.stride[-2]), round_up(columns, problem.stride[-1])
    # Dilated taps share few loads, and so take longer to compile.
    most = _UNROLLED_PRODUCTS // (2 if problem.dilation[-1] > 1 else 1)
    if rows * columns * filter_rows * filter_columns > most:
        columns, filter_columns = 1, 1
    if problem.direction == "wrw":
        filter_columns = max(min(filter_columns, _SUMS_PER_THREAD // (filter_rows * vector)), 1)
    return Patch(rows, columns, filter_columns, vector)


def _splits(ctx: mi.Context, problem: mi.ConvProblem, patch: Patch) -> Iterator[int]:
    """Slices for about three and two programs per multiprocessor, and none if workspace may be lacking."""
    if problem.direction == "wrw":
        programs = ceil_div(problem.c, patch.block_channels) * math.prod(filter_pieces(problem.filter, patch))
        steps = ceil_div(_patch_count(problem, patch) * patch.block_channels, THREADS * patch.vector)
        for resident in (3, 2) if patch.vector > 1 else (8, 4):
            wanted = resident * ctx.target.hardware.multiprocessors // programs
            yield max(min(wanted, steps, _LARGEST_SPLIT), 1)
    if problem.direction != "wrw" or ctx.workspace_limit is not None:
        yield 1
