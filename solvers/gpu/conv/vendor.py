"""The vendor's library (cuDNN or MIOpen) through PyTorch, so that tuning never ends slower than it."""

import threading
from collections.abc import Callable
from typing import Any

import torch

import miopen_py as mi
from solvers.gpu.planning import estimate

# An estimate that errs on the slow side: the library searches at its first call in every process.
_ASSUMED_EFFICIENCY = 0.05
_ASSUMED_START_SECONDS = 10e-6
_GLOBAL_FLAGS = threading.Lock()


class GpuVendor(mi.Solver):
    target = "gpu"
    algorithm = "vendor"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if problem.dtype == "int8":
            return mi.Refusal("PyTorch has no int8 convolution into int32")
        if ctx.workspace_limit is not None:
            return mi.Refusal("the library takes workspace of its own, which cannot be limited")
        if ctx.accuracy == "strict":
            return mi.Refusal("the library may use Winograd or FFT, so its accuracy is not strict")
        return True

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        hardware = ctx.target.hardware
        seconds = estimate.ideal_seconds(problem, hardware) / _ASSUMED_EFFICIENCY + _ASSUMED_START_SECONDS
        return estimate.wti(problem, hardware, seconds)

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> tuple[mi.Config, ...]:
        return ({"deterministic": ctx.deterministic, "tf32": _uses_tf32(ctx, problem)},)

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        if config.keys() != {"deterministic", "tf32"} or any(
            type(flag) is not bool for flag in config.values()
        ):
            return mi.Refusal("the config must hold the booleans deterministic and tf32")
        return True

    def GetTraits(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Traits:
        accuracy = "tf32" if config["tf32"] else "standard"
        return mi.Traits(deterministic=config["deterministic"], accuracy=accuracy, capturable=True)

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Callable[..., None]:
        call = _LibraryCall(problem, config["deterministic"], config["tf32"], ctx.target.runtime.capturing)
        compute = {"fwd": call.forward, "bwd": call.backward_data, "wrw": call.backward_weights}[
            problem.direction
        ]

        def run(first: Any, second: Any, out: Any, workspace: Any) -> None:
            tensors = [tensor.detach() for tensor in (first, second, out)]
            if problem.channels_last:
                tensors = [tensor.movedim(-1, 1) for tensor in tensors]
            with torch.autocast(out.device.type, enabled=False):
                result = compute(*tensors)
            if result is not tensors[2]:
                tensors[2].copy_(result)

        return run


def _uses_tf32(ctx: mi.Context, problem: mi.ConvProblem) -> bool:
    return problem.dtype == "fp32" and ctx.accuracy == "tf32"


class _LibraryCall:
    """Lets the library search its algorithms, as `cudnn.benchmark` does, except while a graph is recorded."""

    def __init__(
        self, problem: mi.ConvProblem, deterministic: bool, tf32: bool, capturing: Callable[[], bool]
    ) -> None:
        self._problem, self._deterministic, self._tf32, self._capturing = (
            problem,
            deterministic,
            tf32,
            capturing,
        )
        axes = zip(problem.size, problem.filter, problem.stride, problem.pad, problem.dilation, strict=True)
        self._unread = [(x + 2 * p - d * (f - 1) - 1) % s for x, f, s, p, d in axes]

    def forward(self, x: Any, w: Any, out: Any) -> Any:
        p = self._problem
        # Only this entry point writes in place. PyTorch's own depthwise kernels are behind the other.
        if (
            x.is_cuda
            and torch.version.cuda
            and (p.channels_last or p.groups == 1)
            and min(p.c // p.groups, p.k) > 1
        ):
            flags = (not self._capturing(), self._deterministic, self._tf32)
            return torch.cudnn_convolution(x, w, p.pad, p.stride, p.dilation, p.groups, *flags, out=out)
        return self._convolution(x, w, transposed=False)

    def backward_data(self, dy: Any, w: Any, out: Any) -> Any:
        return self._convolution(dy, w, transposed=True)

    def _convolution(self, images: Any, w: Any, transposed: bool) -> Any:
        p = self._problem
        extra = self._unread if transposed else [0] * p.rank
        flags = (not self._capturing(), self._deterministic, True, self._tf32)
        return torch._convolution(
            images, w, None, p.stride, p.pad, p.dilation, transposed, extra, p.groups, *flags
        )

    def backward_weights(self, dy: Any, x: Any, out: Any) -> Any:
        p = self._problem
        # This operator reads its flags from global state.
        flags = {
            "benchmark": not self._capturing(),
            "deterministic": self._deterministic,
            "allow_tf32": self._tf32,
        }
        with _GLOBAL_FLAGS, torch.backends.cudnn.flags(enabled=True, **flags):
            return torch.ops.aten.convolution_backward(
                dy,
                x,
                out,
                None,
                p.stride,
                p.pad,
                p.dilation,
                False,
                [0] * p.rank,
                p.groups,
                [False, True, False],
            )[1]
