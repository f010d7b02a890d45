"""The launches that give a norm its sums: from a matrix kernel's tiles, or in a pass over its result."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from miopen_py.internal import NormGradientProblem, NormSumsProblem
from solvers.gpu.conv.kernels.box_gemm import box_gemm
from solvers.gpu.conv.kernels.gather_gemm import gather_gemm
from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.kernels.sums import DERIVATIVES, BoxPixels, Norm, merge_parts, sum_result
from solvers.gpu.conv.planning.arguments import divisors, layout, pointer
from solvers.gpu.conv.planning.views import Buffer, View, ceil_div, round_up
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.device.launch import WORKSPACE, Fixed, Integer, Launch, Pointer

_REGION_ALIGNMENT = 256
_WARPS = 8
_LONGEST_WALK = 256  # chunks: bounds the rounding error of a running sum
# Parts, channels and warps of a program that merges. There are few shapes, since each is a kernel to compile.
_FEW_PARTS, _MANY_PARTS = (256, 8, 4), (1024, 4, 8)


class Summing(NamedTuple):
    launches: tuple[Launch, ...]
    workspace: int  # bytes, with those before the first part


def parts_in_epilogue(problem: NormSumsProblem, launch: Launch) -> int:
    """The tiles of each sum. None of them, unless the launch writes the result and no tile spans two sums."""
    given, sums = launch.arguments, problem.sum_shape[0]
    if launch.function is box_gemm:
        result, images, rows = given["results"][0].pointer, given["images"], given["BLOCK_M"]
        tiles, is_whole = given["tiles"] * given["strip"].length.value, given["box"].images == 1
        tiles //= _product(given["grid"])
        if given["box"].channels_first.value:
            return 0
    elif launch.function is gather_gemm and given["gate"] is None:
        result, images, rows = given["result"], given["result_layout"].outer, given["BLOCK_M"]
        tiles, is_whole = launch.programs // _product(given["grid"]), _product(given["positions"]) % rows == 0
    else:
        return 0
    if images != problem.conv.n:  # all pixels are in one row
        is_whole = math.prod(problem.result.shape[1:-1]) % rows == 0
    return tiles // sums if result.buffer is Buffer.OUT and (is_whole or sums == 1) else 0


def overhangs(problem: NormSumsProblem, launch: Launch) -> bool:
    pixels = problem.result.size // math.prod(problem.sum_shape)
    return parts_in_epilogue(problem, launch) * launch.arguments["BLOCK_M"] != pixels


def _product(sizes: tuple[Divisor, ...]) -> int:
    return math.prod(size.value for size in sizes)


def in_epilogue(problem: NormSumsProblem, launch: Launch, start: int) -> Summing:
    """Takes the place of `launch`. Its parts lie in the workspace, from the byte `start` on."""
    parts, results = parts_in_epilogue(problem, launch), launch.arguments.get("results")

    def first(norm: Norm) -> Launch:
        norm = norm._replace(overhangs=Fixed(overhangs(problem, launch)))
        if results:
            shape, box, steps = results[0].shape, results[0].box, results[0].steps
            norm = norm._replace(
                box=BoxPixels(shape[0], shape[1:-1], divisors(*box[1:-1]), steps[1:-1]),
                images=tuple(
                    tuple(attrs.evolve(result, pointer=start) for start in starts)
                    for starts in norm.images
                    for result in results
                ),
            )
        return attrs.evolve(launch, arguments={**launch.arguments, "norm": norm})

    return _summing(problem, first, parts, start)


def apart(problem: NormSumsProblem, hardware: Hardware) -> Summing:
    (sums, channels), dtype = problem.sum_shape, problem.result.dtype
    view = View.dense(Buffer.OUT, dtype, sums, (problem.result.size // (sums * channels),), channels)
    columns = 64 if channels % 64 == 0 or channels > 256 else 32
    rows, blocks = 32 * _WARPS * view.full_vector // columns, ceil_div(channels, columns)
    tensors = sum(
        operand.shape == problem.result.shape for operand in problem.operands[len(problem.conv.operands) :]
    )
    unroll = 2 if tensors > 1 else 4
    chunks = ceil_div(view.plane, unroll * rows)
    fitting = max((2 if tensors else 4) * hardware.multiprocessors // (sums * blocks), 1)
    parts = ceil_div(chunks, min(ceil_div(chunks, fitting), _LONGEST_WALK))

    def first(norm: Norm) -> Launch:
        arguments = {
            "result": pointer(view),
            "norm": norm,
            "layout": layout(view),
            "column_blocks": Divisor.of(blocks),
            "chunks": chunks,
            "ROWS": rows,
            "COLUMNS": columns,
            "UNROLL": unroll,
        }
        return Launch(sum_result, sums * parts * blocks, arguments, _WARPS)

    return _summing(problem, first, parts, 0)


def _summing(problem: NormSumsProblem, first: Callable[[Norm], Launch], parts: int, end: int) -> Summing:
    (sums, channels), is_gradient = problem.sum_shape, isinstance(problem, NormGradientProblem)
    width = Integer(channels, 4 if channels % 4 == 0 else 1)

    def take(count: int) -> Pointer:
        nonlocal end
        end = (start := round_up(end, _REGION_ALIGNMENT)) + 4 * count
        return Pointer(WORKSPACE, start, "fp32")

    def level(parts: int) -> tuple[Pointer, Pointer]:
        return take(sums * parts * 2 * channels), take(sums * parts)

    source, counts = level(parts)
    launches = [first(_norm(problem, source, counts, width, parts))]
    while len(launches) == 1 or parts > 1:
        rows, columns, warps = _MANY_PARTS if _FEW_PARTS[0] < parts <= _MANY_PARTS[0] else _FEW_PARTS
        grid = ceil_div(parts, rows), ceil_div(channels, columns)
        (merged, merged_counts), is_last = level(grid[0]), grid[0] == 1
        arguments = {
            "source": source,
            "source_counts": None if is_gradient else counts,
            "width": width,
            "sums": Pointer("sums", 0, "fp32") if is_last else merged,
            "counts": merged_counts,
            "parts": parts,
            "grid": divisors(*grid),
            "row_stride": channels if is_last else 2 * channels,
            "second_sum": Integer(sums * channels if is_last else channels, wide=True),
            "is_last": int(is_last),
            "ROWS": rows,
            "COLUMNS": columns,
        }
        launches.append(Launch(merge_parts, sums * math.prod(grid), arguments, warps))
        source, counts, parts = merged, merged_counts, grid[0]
    return Summing(tuple(launches), end)


def _norm(problem: NormSumsProblem, start: Pointer, counts: Pointer, width: Integer, parts: int) -> Norm:
    images: tuple[Any, ...] = ()
    factors: tuple[Any, ...] = ()
    residual, gated, activation, alpha = False, False, "none", 0.0
    if is_gradient := isinstance(problem, NormGradientProblem):
        residual, gated, activation, alpha = (
            problem.residual,
            problem.gated,
            problem.activation,
            problem.alpha,
        )
        names = ["norm_input", *["residual"] * residual, *["gate"] * gated]
        images = (tuple(Pointer(name, 0, problem.result.dtype) for name in names),)
        factors = tuple(Pointer(name, 0, "fp32") for name in ("mean", "scale", "shift"))
    constants = False, is_gradient, residual, gated, activation != "none", DERIVATIVES.get(activation, 0)
    return Norm(start, counts, width, (), images, factors, Divisor.of(parts), alpha, *map(Fixed, constants))
