"""The vendor's library (cuDNN or MIOpen) through PyTorch, so that tuning never ends slower than it."""

import threading
from contextlib import ExitStack
from typing import Any

import torch

import miopen_py as mi
from solvers.gpu.conv.planning import estimate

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

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        call = _LibraryCall(problem, config["deterministic"], config["tf32"], ctx.target.runtime)
        return mi.Plan(call.run, produce=call.produce)


def _uses_tf32(ctx: mi.Context, problem: mi.ConvProblem) -> bool:
    return problem.dtype == "fp32" and ctx.accuracy == "tf32"


class _LibraryCall:
    """Lets the library search its algorithms, as `cudnn.benchmark` does, except while a graph is recorded."""

    def __init__(self, problem: mi.ConvProblem, deterministic: bool, tf32: bool, runtime: Any) -> None:
        self._problem, self._deterministic, self._tf32 = problem, deterministic, tf32
        self._capturing, self._allocate = runtime.capturing, runtime.allocator(problem.operands[2])
        axes = zip(problem.size, problem.filter, problem.stride, problem.pad, problem.dilation, strict=True)
        self._unread = [(x + 2 * p - d * (f - 1) - 1) % s for x, f, s, p, d in axes]

    def run(self, first: Any, second: Any, out: Any, workspace: Any) -> None:
        out = self._channels_second(out)
        if (result := self._compute(first, second, out)) is not out:
            out.copy_(result)

    def produce(self, first: Any, second: Any, workspace: Any) -> Any:
        result = self._compute(first, second, None)
        return (result.movedim(1, -1) if self._problem.channels_last else result).contiguous()

    def _channels_second(self, tensor: Any) -> Any:
        return tensor.detach().movedim(-1, 1) if self._problem.channels_last else tensor.detach()

    def _compute(self, first: Any, second: Any, out: Any | None) -> Any:
        """Returns `out`, or else a new tensor: PyTorch can write only some results in place."""
        p = self._problem
        first, second = self._channels_second(first), self._channels_second(second)
        with torch.autocast(first.device.type, enabled=False):
            if p.direction == "wrw":
                like = self._channels_second(self._allocate()) if out is None else out
                return self._backward_weights(first, second, like)
            search, transposed = not self._capturing(), p.direction == "bwd"
            if out is not None and self._writes_in_place(out):
                options = (p.pad, p.stride, p.dilation, p.groups, search, self._deterministic, self._tf32)
                return torch.cudnn_convolution(first, second, *options, out=out)
            extra = self._unread if transposed else [0] * p.rank
            geometry = (p.stride, p.pad, p.dilation, transposed, extra, p.groups)
            flags = (search, self._deterministic, True, self._tf32)
            return torch._convolution(first, second, None, *geometry, *flags)

    def _writes_in_place(self, out: Any) -> bool:
        """cuDNN's own entry point does, but bypasses PyTorch's depthwise kernels."""
        p = self._problem
        dense = (p.channels_last or p.groups == 1) and min(p.c // p.groups, p.k) > 1
        return bool(p.direction == "fwd" and dense and out.is_cuda and torch.version.cuda)

    def _backward_weights(self, dy: Any, x: Any, like: Any) -> Any:
        p = self._problem
        geometry = (p.stride, p.pad, p.dilation, False, [0] * p.rank, p.groups)
        cudnn = torch.backends.cudnn
        # This operator reads global flags. `cudnn.flags` would raise once a program has set `fp32_precision`.
        with _GLOBAL_FLAGS, ExitStack() as restoring:
            _override(restoring, cudnn, "enabled", True)
            _override(restoring, cudnn, "benchmark", not self._capturing())
            _override(restoring, cudnn, "deterministic", self._deterministic)
            if p.dtype == "fp32":
                _override(restoring, cudnn.conv, "fp32_precision", "tf32" if self._tf32 else "ieee")
            return torch.ops.aten.convolution_backward(dy, x, like, None, *geometry, [False, True, False])[1]


def _override(restoring: ExitStack, owner: Any, name: str, value: Any) -> None:
    if (before := getattr(owner, name)) != value:
        setattr(owner, name, value)
        restoring.callback(setattr, owner, name, before)
