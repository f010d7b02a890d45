"""A list of launches, and the `Plan` that runs it."""

from functools import cached_property
from typing import Any

import attrs

import miopen_py as mi
from solvers.gpu.device.launch import BoundLaunch, Buffer, Launch


@attrs.frozen(kw_only=True)
class Program:
    launches: tuple[Launch, ...]
    pack_filters: Launch | None = None  # comes first, and depends on the weights alone
    filters_offset: int = 0  # in the workspace
    filters_bytes: int = 0

    @property
    def all_launches(self) -> tuple[Launch, ...]:
        return (self.pack_filters, *self.launches) if self.pack_filters else self.launches

    def plan(self, runtime: Any) -> mi.Plan:
        runner = _Runner(self, runtime)
        kernels = [launch.kernel for launch in self.all_launches]
        if self.pack_filters is None:
            return mi.Plan(runner.run, kernels)
        return mi.Plan(runner.run, kernels, runner.prepare, runner.run_prepared)


class _Runner:
    """Passes buffers in the order of `Buffer`. Launches are bound at their first use."""

    def __init__(self, program: Program, runtime: Any) -> None:
        self._program = program
        self._runtime = runtime

    def run(
        self,
        first: Any,
        second: Any,
        out: Any,
        workspace: Any,
        bias: Any = None,
        residual: Any = None,
        conv_scale: float = 1.0,
        residual_scale: float = 1.0,
    ) -> None:
        buffers = (first, second, out, workspace, workspace, bias, residual)
        self._runtime.submit(self._through_workspace, buffers, (conv_scale, residual_scale))

    def prepare(self, w: Any) -> Any:
        packed = self._runtime.take_workspace(self._program.filters_bytes)
        self._runtime.submit(self._through_packed[:1], {Buffer.SECOND: w, Buffer.PACKED_FILTERS: packed}, ())
        return packed

    def run_prepared(
        self,
        first: Any,
        packed: Any,
        out: Any,
        workspace: Any,
        bias: Any = None,
        residual: Any = None,
        conv_scale: float = 1.0,
        residual_scale: float = 1.0,
    ) -> None:
        buffers = (first, None, out, workspace, packed, bias, residual)
        self._runtime.submit(self._through_packed[1:], buffers, (conv_scale, residual_scale))

    @cached_property
    def _through_workspace(self) -> list[BoundLaunch]:
        offset = self._program.filters_offset
        return [self._runtime.bind(launch, offset) for launch in self._program.all_launches]

    @cached_property
    def _through_packed(self) -> list[BoundLaunch]:
        return [self._runtime.bind(launch, 0) for launch in self._program.all_launches]
