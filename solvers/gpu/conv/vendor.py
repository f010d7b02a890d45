"""The vendor's library (cuDNN or MIOpen) through PyTorch, so that tuning never ends slower than it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

import miopen_py as mi
from miopen_py.internal import fork_safe
from solvers.gpu.conv.planning import estimate

# An estimate that errs on the slow side: the library searches at its first call in every process.
_ASSUMED_EFFICIENCY = 0.05
_EFFICIENCY_WITHOUT_RIVAL = 0.5  # where only the library reaches the matrix units
_ASSUMED_START_SECONDS = 10e-6
_GLOBAL_FLAGS = fork_safe(threading.Lock())


class _Flag(NamedTuple):
    """A global setting of PyTorch. The public setters raise after `disable_global_flags`."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]


_ENABLED = _Flag(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled)
_BENCHMARK = _Flag(torch._C._get_cudnn_benchmark, torch._C._set_cudnn_benchmark)
_DETERMINISTIC = _Flag(torch._C._get_cudnn_deterministic, torch._C._set_cudnn_deterministic)
# One that is unset reads as the one before it, so writing back what it read would pin it.
# Overridden in this order, only those that a program has set still differ when their turn comes.
_PRECISIONS = [
    _Flag(
        partial(torch._C._get_fp32_precision_getter, *at), partial(torch._C._set_fp32_precision_setter, *at)
    )
    for at in (("generic", "all"), ("cuda", "all"), ("cuda", "conv"))
]


class GpuVendor(mi.Solver):
    target = "gpu"
    algorithm = "vendor"
    supports = frozenset({"pad_end"})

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
        efficiency = _ASSUMED_EFFICIENCY if hardware.uses_matrix_units else _EFFICIENCY_WITHOUT_RIVAL
        seconds = estimate.ideal_seconds(problem, hardware) / efficiency + _ASSUMED_START_SECONDS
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
        options = (config["deterministic"], config["tf32"], ctx.target.runtime)
        call = (_UnevenCall if problem.needs else _LibraryCall)(problem, *options)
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
        wanted: dict[_Flag, Any] = {_ENABLED: True, _DETERMINISTIC: self._deterministic}
        wanted[_BENCHMARK] = not self._capturing()
        precision = "tf32" if self._tf32 else "ieee"
        with _GLOBAL_FLAGS, ExitStack() as restoring:  # this operator has no arguments for them
            if p.dtype == "fp32" and _PRECISIONS[-1].read() != precision:
                wanted |= dict.fromkeys(_PRECISIONS, precision)
            for flag, value in wanted.items():
                if (before := flag.read()) != value:
                    restoring.callback(flag.write, before)
                    flag.write(value)
            return torch.ops.aten.convolution_backward(dy, x, like, None, *geometry, [False, True, False])[1]


class _UnevenCall(_LibraryCall):
    """The library pads both ends alike, so it gets a padded copy of x, or gives the gradient of one."""

    def __init__(self, problem: mi.ConvProblem, deterministic: bool, tf32: bool, runtime: Any) -> None:
        sides = list(zip(problem.size, problem.pad, problem.pad_after, strict=True))
        padded = problem.replace(size=[sum(side) for side in sides], pad=0, pad_end=None)
        super().__init__(padded, deterministic, tf32, runtime)
        self._margins = [margin for _, *ends in reversed(sides) for margin in ends]

    def _compute(self, first: Any, second: Any, out: Any | None) -> Any:
        direction, channels = self._problem.direction, [0, 0] if self._problem.channels_last else []
        if direction == "bwd":
            cropping = [-margin for margin in self._margins]
            return torch.constant_pad_nd(super()._compute(first, second, None), cropping)
        if direction == "fwd":
            first = torch.constant_pad_nd(first.detach(), channels + self._margins)
        else:
            second = torch.constant_pad_nd(second.detach(), channels + self._margins)
        return super()._compute(first, second, out)
