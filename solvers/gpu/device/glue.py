"""Checks and launches the kernel that runs between a model's convolutions."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import miopen_py as mi
from solvers.gpu.conv.planning.views import Sides
from solvers.gpu.ops.pooling import max_pool_launch

if TYPE_CHECKING:
    from solvers.gpu.device.tensors import TensorRuntime


class GpuGlue:
    # PyTorch's own kernels do these, and join a CUDA graph as ours do.
    transpose = mean = linear = launches_of = None

    def __init__(self, runtime: TensorRuntime, type_names: dict[Any, str]) -> None:
        self._runtime, self._type_names = runtime, type_names
        self._pooling = lru_cache(maxsize=64)(self._plan_pooling)

    def compile(self, dtype: str) -> None:
        """Nothing can be built ahead: the kernel depends on sizes."""

    def max_pool(self, x: Any, out: Any, window: Sides, stride: Sides, pad: Sides) -> None:
        """Pools floating-point (N, H, W, C) images into `out`, whose height and width the caller chose."""
        if out.numel():
            geometry = (tuple(window), tuple(stride), tuple(pad))
            accept_x, accept_out, launches = self._pooling(x.dtype, x.shape, out.shape[1:3], *geometry)
            self._runtime.submit(launches, (accept_x(x), accept_out(out)))

    def _plan_pooling(self, torch_type: Any, shape: Sides, out_size: Sides, *geometry: Sides) -> Any:
        runtime, dtype = self._runtime, self._type_names[torch_type]
        x, out = (
            mi.Operand("x", shape, dtype),
            mi.Operand("out", (shape[0], *out_size, shape[3]), dtype, "write"),
        )
        launch = max_pool_launch(dtype, shape, out_size, *geometry)
        return (
            runtime.acceptor(x),
            runtime.acceptor(out),
            [runtime.bind(launch, {"x": (0, 0), "out": (1, 0)})],
        )
