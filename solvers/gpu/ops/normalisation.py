"""Group, layer, instance and RMS normalisation."""

import math
from collections.abc import Iterable
from typing import Any

import miopen_py as mi
from miopen_py.internal import NormProblem
from solvers.gpu.conv.planning.views import ceil_div, next_power_of_two, round_up
from solvers.gpu.device.launch import ALIGNMENT, WORKSPACE, Launch, Pointer
from solvers.gpu.device.program import Program
from solvers.gpu.ops.arguments import THREADS, Indexing, expression, full_vector
from solvers.gpu.ops.base import OperationSolver, lane_configs
from solvers.gpu.ops.kernels import normalisation as kernels
from solvers.gpu.ops.reduction import Columns, walk_configs

_LONGEST_ROW = 16384  # that the registers of one program hold
_MOST_PER_THREAD = 32
_FEW_ENTRIES = 256


class GpuRowNorm(OperationSolver):
    """Layer and RMS norms, in one pass."""

    problem_type = NormProblem

    def IsApplicable(self, ctx: mi.Context, problem: NormProblem) -> bool | mi.Refusal:
        if problem.pixels > 1 or problem.groups > 1 or problem.c > _LONGEST_ROW:
            return mi.Refusal(f"needs one pixel and one group, of at most {_LONGEST_ROW} channels")
        return True

    def GetConfigs(self, ctx: mi.Context, problem: NormProblem) -> Iterable[mi.Config]:
        return lane_configs(1 if problem.c <= 128 else 2)

    def program(self, ctx: mi.Context, problem: NormProblem, config: mi.Config) -> Program:
        indexing, columns = Indexing.of(problem), next_power_of_two(problem.c)
        rows = max(THREADS * 8 * config["vectors"] // columns, 1)
        arguments = {
            **_shared_arguments(problem, indexing),
            "rows": indexing.integer(problem.n),
            "width": indexing.integer(problem.c, math.gcd(problem.c, full_vector(problem.dtype))),
            "ROWS": rows,
            "COLUMNS": columns,
        }
        warps = max(columns // (_MOST_PER_THREAD * 32), 4)
        return Program(
            launches=(Launch(kernels.normalise_rows, ceil_div(problem.n, rows), arguments, warps),)
        )


class GpuGroupNorm(OperationSolver):
    """Any norm: each channel's moments, then each group's factors, and then a second pass over the tensor."""

    problem_type = NormProblem
    supports = frozenset({"measured"})

    def work(self, problem: NormProblem) -> tuple[int, int]:
        return (problem.traffic, 2) if problem.measured else (problem.traffic + problem.operands[0].nbytes, 3)

    def GetConfigs(self, ctx: mi.Context, problem: NormProblem) -> Iterable[mi.Config]:
        # Narrow tiles need fewer slices, which counts while the tensor is in the cache.
        return walk_configs(32 if problem.traffic < ctx.target.hardware.cache_bytes else 64)

    def GetWorkspaceSize(self, ctx: mi.Context, problem: NormProblem, config: mi.Config) -> int:
        return sum(_array_bytes(_columns(ctx, problem, config)))

    def program(self, ctx: mi.Context, problem: NormProblem, config: mi.Config) -> Program:
        indexing, columns = Indexing.of(problem), _columns(ctx, problem, config)
        sizes = _array_bytes(columns)
        scales, shifts, *moments = (Pointer(WORKSPACE, sum(sizes[:i]), "fp32") for i in range(len(sizes)))
        total, width = problem.n * problem.groups, problem.c // problem.groups
        found, slices = kernels.Moments(*moments), columns.slices
        if problem.measured:
            means, variances = (Pointer("sums", 4 * columns.count * i, "fp32") for i in (0, 1))
            found, slices = kernels.Moments(None, means, variances), 1
        groups, entries = (8, 64) if width * slices <= _FEW_ENTRIES else (1, 1024)
        arguments = {
            **_shared_arguments(problem, indexing),
            "moments": found,
            "scales": scales,
            "shifts": shifts,
            "walk": columns.walk(indexing),
            "total": indexing.integer(total),
            "groups": indexing.divisor(problem.groups),
            "width": indexing.integer(width),
            "entries": indexing.integer(width * slices),
            "GROUPS": groups,
            "ENTRIES": entries,
        }
        programs = {
            kernels.channel_moments: columns.programs,
            kernels.group_factors: ceil_div(total, groups),
            kernels.scale_columns: columns.blocks * columns.chunks,
        }
        launches = [Launch(*launch, arguments) for launch in programs.items()]
        return Program(launches=tuple(launches[problem.measured :]))


def _columns(ctx: mi.Context, problem: NormProblem, config: mi.Config) -> Columns:
    columns = Columns.of(problem.n, problem.pixels, problem.c, full_vector(problem.dtype), config)
    return columns.filling(ctx.target.hardware, config)


def _array_bytes(columns: Columns) -> list[int]:
    """Of the scales, the shifts and the three moments."""
    return [round_up(4 * columns.count * each, ALIGNMENT) for each in (1, 1, *[columns.slices] * 3)]


def _shared_arguments(problem: NormProblem, indexing: Indexing) -> dict[str, Any]:
    return {
        "source": Pointer("x", 0, problem.dtype),
        "result": Pointer("y", 0, problem.dtype),
        **{name: Pointer(name, 0, "fp32") if problem.affine else None for name in ("weight", "bias")},
        "eps": problem.eps,
        "activation": expression([problem.activation] if problem.activation else [], problem.dtype),
        "CENTRED": problem.centred,
        "FLOORED": problem.floored,
        "WIDE": indexing.wide,
    }
