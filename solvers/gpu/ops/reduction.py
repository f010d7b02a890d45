"""Sums, means and maxima along one axis, in two passes where one would leave the card idle."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import ReduceProblem
from solvers.gpu.conv.planning.views import ceil_div, next_power_of_two
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.device.launch import WORKSPACE, Fixed, Launch, Pointer
from solvers.gpu.device.program import Program
from solvers.gpu.ops.arguments import THREADS, Indexing, full_vector
from solvers.gpu.ops.base import OperationSolver
from solvers.gpu.ops.kernels.reduction import UNROLL, Walk, reduce

_MOST_CHUNKS_UNSPLIT = 4  # walking them takes no longer than a second launch
_LONGEST_WALK = 1024  # chunks: bounds the rounding error of a running sum


def walk_configs(default_columns: int) -> list[mi.Config]:
    """A tile's most columns, and the programs that should share a multiprocessor."""
    widths = dict.fromkeys((default_columns, 32, 64, 128))
    return [{"columns": columns, "resident": resident} for columns in widths for resident in (8, 4)]


class Columns(NamedTuple):
    """How programs cover a tensor of (outer, length, inner): see `Walk`."""

    outer: int
    length: int
    inner: int
    vector: int
    tile_rows: int
    slices: int = 1

    @classmethod
    def of(cls, outer: int, length: int, inner: int, widest: int, config: mi.Config) -> "Columns":
        vector = math.gcd(widest, length if inner == 1 else inner)
        rows = THREADS * vector // min(next_power_of_two(inner), config["columns"])
        while rows >= max(length, 4 * (vector if inner == 1 else 1)):  # in big steps, for fewer kernels
            rows //= 4
        return cls(outer, length, inner, vector, rows)

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.outer * self.inner

    @property
    def tile_columns(self) -> int:
        return THREADS * self.vector // self.tile_rows

    @property
    def blocks(self) -> int:
        return ceil_div(self.count, self.tile_columns)

    @property
    def chunks(self) -> int:
        return ceil_div(self.length, UNROLL.value * self.tile_rows)

    @property
    def programs(self) -> int:
        return self.blocks * self.slices

    def filling(self, hardware: Hardware, config: mi.Config) -> "Columns":
        """With as many slices as the card can walk at once."""
        fitting = hardware.multiprocessors * config["resident"] // self.blocks
        turns = min(ceil_div(self.chunks, max(fitting, 1)), _LONGEST_WALK)
        return self._replace(slices=ceil_div(self.chunks, turns))

    def walk(self, indexing: Indexing) -> Walk:
        along, across = (self.vector, 1) if self.inner == 1 else (1, self.vector)
        return Walk(
            indexing.integer(self.length, along),
            Fixed(1) if self.inner == 1 else indexing.integer(self.inner, across),
            indexing.integer(self.count, across),
            indexing.divisor(self.inner),
            indexing.integer(self.length * self.inner, self.vector),
            indexing.divisor(self.blocks),
            indexing.integer(self.chunks),
            indexing.integer(self.slices),
            *map(Fixed, (self.tile_rows, self.tile_columns, self.vector, across, indexing.wide)),
        )


class GpuReduce(OperationSolver):
    problem_type = ReduceProblem

    def GetConfigs(self, ctx: mi.Context, problem: ReduceProblem) -> Iterable[mi.Config]:
        return walk_configs(64)

    def GetWorkspaceSize(self, ctx: mi.Context, problem: ReduceProblem, config: mi.Config) -> int:
        columns = _first_pass(ctx, problem, config)
        return 4 * columns.count * columns.slices if columns.slices > 1 else 0

    def program(self, ctx: mi.Context, problem: ReduceProblem, config: mi.Config) -> Program:
        indexing, first = Indexing.of(problem), _first_pass(ctx, problem, config)

        def launch(columns: Columns, source: Pointer, result: Pointer, scale: float) -> Launch:
            arguments = {"source": source, "result": result, "scale": scale, "walk": columns.walk(indexing)}
            return Launch(reduce, columns.programs, {**arguments, "MAXIMUM": problem.op == "max"})

        x, y = Pointer("x", 0, problem.dtype), Pointer("y", 0, problem.dtype)
        scale = 1 / problem.length if problem.op == "mean" else 1.0
        if first.slices == 1:
            return Program(launches=(launch(first, x, y, scale),))
        partial, second = Pointer(WORKSPACE, 0, "fp32"), Columns.of(first.count, first.slices, 1, 1, config)
        return Program(launches=(launch(first, x, partial, scale), launch(second, partial, y, 1.0)))


def _first_pass(ctx: mi.Context, problem: ReduceProblem, config: mi.Config) -> Columns:
    columns = Columns.of(problem.outer, problem.length, problem.inner, full_vector(problem.dtype), config)
    return columns if columns.chunks <= _MOST_CHUNKS_UNSPLIT else columns.filling(ctx.target.hardware, config)
