"""The launches of the forward pass."""

from functools import cache
from typing import Any, NamedTuple

import miopen_py as mi
from solvers.gpu.conv.planning.views import ceil_div
from solvers.gpu.device.bounds import INDEX_TYPES
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.device.launch import BoundLaunch, Launch, Pointer
from solvers.gpu.embedding import calls
from solvers.gpu.embedding.calls import Slot
from solvers.gpu.embedding.kernels.pooling import pool_bags

_WARPS = 2


class Pooling(NamedTuple):
    lanes: int  # threads that share a bag
    unroll: int  # rows that each reads at once


def workspace_bytes(problem: mi.EmbeddingProblem) -> int:
    calls.take_addresses(scratch := calls.Scratch(), problem)
    return scratch.nbytes


class Forward:
    def __init__(self, problem: mi.EmbeddingProblem, hardware: Hardware, pooling: Pooling) -> None:
        self._problem, self._hardware, self._pooling = problem, hardware, pooling
        self._constants = calls.Constants(problem)

    def launches(self, index_type: str) -> list[Launch]:
        problem, addresses = self._problem, calls.take_addresses(calls.Scratch(), self._problem)
        bags = _WARPS * self._hardware.warp_size // self._pooling.lanes
        columns = self._pooling.lanes * calls.vector_of(problem)
        column_blocks = ceil_div(max(problem.dims), columns)
        arguments = {
            "tables": self._constants.tables(addresses),
            "features": self._constants.features(),
            "indices": Pointer(Slot.INDICES, 0, index_type),
            "offsets": Pointer(Slot.OFFSETS, 0, "int64"),
            "sample_weights": Pointer(Slot.SAMPLE_WEIGHTS, 0, "fp32") if problem.weighted else None,
            "out": Pointer(Slot.OUT, 0, problem.grad_dtype),
            "column_blocks": column_blocks,
            "MEAN": problem.pooling == "mean",
            "BAGS": bags,
            "COLUMNS": columns,
            "UNROLL": self._pooling.unroll,
        }
        programs = problem.feature_count * ceil_div(problem.batch, bags) * column_blocks
        return [*calls.address_launches(problem, addresses), Launch(pool_bags, programs, arguments, _WARPS)]

    def plan(self, runtime: Any) -> mi.Plan:
        constants = runtime.upload(self._constants.values)

        @cache
        def bound(index_size: int) -> list[BoundLaunch]:
            return [runtime.bind(launch, {}) for launch in self.launches(INDEX_TYPES[index_size])]

        def run(
            weights: list[Any],
            indices: Any,
            offsets: Any,
            out: Any,
            workspace: Any,
            per_sample_weights: Any = None,
        ) -> None:
            buffers = (constants, workspace, indices, offsets, per_sample_weights, out, None, *weights)
            runtime.submit(bound(indices.itemsize), buffers)

        kernels = {launch.kernel for dtype in INDEX_TYPES.values() for launch in self.launches(dtype)}
        return mi.Plan(run, list(kernels))
