"""The three directions as PyTorch operators, each differentiable through the other two.

`torch.ops.miopen_py.convolution`, `convolution_backward_data` and `convolution_backward_weights` take tensors
in PyTorch's order of axes, then the geometry, `channels_last` for the layout to compute in, and `handle`:
0 to follow PyTorch's settings.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from miopen_py.errors import BadOperand
from miopen_py.handle import Handle
from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.torch import arrays, compat, devices, layouts
from miopen_py.torch.ahead import compile_backward_pass
from miopen_py.torch.lowering import Geometry, output_shape, problem_of

_SHARED = (
    "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups, "
    "bool channels_last, int handle"
)
_library = torch.library.Library("miopen_py", "DEF")
_library.define(f"convolution(Tensor x, Tensor w, Tensor? bias, {_SHARED}) -> Tensor")
_library.define(f"convolution_backward_data(Tensor dy, Tensor w, SymInt[] x_shape, {_SHARED}) -> Tensor")
_library.define(f"convolution_backward_weights(Tensor dy, Tensor x, SymInt[] w_shape, {_SHARED}) -> Tensor")

convolution = torch.ops.miopen_py.convolution.default
_backward_data = torch.ops.miopen_py.convolution_backward_data.default
_backward_weights = torch.ops.miopen_py.convolution_backward_weights.default

_handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()


def _token(handle: Handle) -> int:
    """An operator's arguments cannot be Python objects."""
    if id(handle) not in _handles:
        _handles[id(handle)] = handle
    return id(handle)


def _geometry(shared: Sequence[Any]) -> Geometry:
    return Geometry._make(tuple(value) if isinstance(value, list) else value for value in shared[:6])


def _handle(number: int, device: torch.device) -> Handle:
    if (handle := _handles.get(number) or devices.handle_for(None, device)) is None:
        raise BadOperand(f"there are no kernels for the device {device}")
    return handle


def _solve(
    handle: Handle, problem: ConvProblem, operands: Sequence[torch.Tensor], shape: Any, bias: Any = None
) -> torch.Tensor:
    last = problem.channels_last
    out = layouts.empty(shape, operands[0], last)
    keywords = {} if bias is None else {"bias": arrays.array(handle, bias)}
    given = [arrays.operand(handle, tensor, last) for tensor in operands]
    handle.engine.dispatcher.find(problem)(*given, out=arrays.operand(handle, out, last), **keywords)
    return out


def _forward(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *shared: Any) -> torch.Tensor:
    problem = problem_of(x.shape, w.shape, x.dtype, _geometry(shared), shared[6], "fwd", bias is not None)
    return _solve(_handle(shared[7], x.device), problem, (x, w), output_shape(problem), bias)


def _data(dy: torch.Tensor, w: torch.Tensor, x_shape: list[int], *shared: Any) -> torch.Tensor:
    problem = problem_of(tuple(x_shape), w.shape, dy.dtype, _geometry(shared), shared[6], "bwd")
    return _solve(_handle(shared[7], dy.device), problem, (dy, w), x_shape)


def _weights(dy: torch.Tensor, x: torch.Tensor, w_shape: list[int], *shared: Any) -> torch.Tensor:
    problem = problem_of(x.shape, tuple(w_shape), dy.dtype, _geometry(shared), shared[6], "wrw")
    return _solve(_handle(shared[7], dy.device), problem, (dy, x), w_shape)


def _fake(shape: Any, like: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """The sides may be symbols, which `layouts.empty` could not cache."""
    return like.new_empty_strided(
        shape, layouts.strides_in(shape, layouts.axis_order(len(shape), channels_last))
    )


def _fake_forward(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, *shared: Any) -> torch.Tensor:
    return _fake(torch.convolution(x, w, None, *shared[:6]).shape, x, shared[6])


def _fake_gradient(dy: torch.Tensor, other: torch.Tensor, shape: list[int], *shared: Any) -> torch.Tensor:
    return _fake(shape, dy, shared[6])


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.shared, ctx.handle = inputs[3:], _handles.get(inputs[-1])  # keeps it alive until the backward pass


def _forward_gradients(ctx: Any, dy: torch.Tensor) -> tuple[Any, ...]:
    (x, w), needs = ctx.saved_tensors, ctx.needs_input_grad
    if ctx.shared[6]:  # once, rather than in both operators
        dy = dy.movedim(1, -1).contiguous().movedim(-1, 1)
    return (
        _backward_data(dy, w, x.shape, *ctx.shared) if needs[0] else None,
        _backward_weights(dy, x, w.shape, *ctx.shared) if needs[1] else None,
        dy.sum([0, *range(2, dy.dim())]) if needs[2] else None,
        *[None] * len(ctx.shared),
    )


def _data_gradients(ctx: Any, ddx: torch.Tensor) -> tuple[Any, ...]:
    (dy, w), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        convolution(ddx, w, None, *ctx.shared) if needs[0] else None,
        _backward_weights(dy, ddx, w.shape, *ctx.shared) if needs[1] else None,
        *[None] * (1 + len(ctx.shared)),
    )


def _weights_gradients(ctx: Any, ddw: torch.Tensor) -> tuple[Any, ...]:
    (dy, x), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        convolution(x, ddw, None, *ctx.shared) if needs[0] else None,
        _backward_data(dy, ddw, x.shape, *ctx.shared) if needs[1] else None,
        *[None] * (1 + len(ctx.shared)),
    )


class _Direct(torch.autograd.Function):
    """The forward operator without two trips through the dispatcher, which take longer than a small layer."""

    @staticmethod
    def forward(
        ctx: Any, x: Any, w: Any, bias: Any, layer: tuple[Handle, ConvProblem, Geometry]
    ) -> torch.Tensor:
        handle, problem, geometry = layer
        ctx.save_for_backward(x, w)
        ctx.shared, ctx.handle = (*geometry, problem.channels_last, _token(handle)), handle
        ctx.description = (x.shape, w.shape, x.dtype, geometry, problem.channels_last)
        return _solve(handle, problem, (x, w), output_shape(problem), bias)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        compile_backward_pass(ctx)
        return _forward_gradients(ctx, dy)[:4]


def convolve(handle: Handle, problem: ConvProblem, geometry: Geometry, *operands: Any) -> torch.Tensor:
    """`convolution` of x, w and bias, for a caller that knows its problem."""
    if compat.dispatch_modes():  # a mode wants to see the operator
        return convolution(*operands, *geometry, problem.channels_last, _token(handle))
    return _Direct.apply(*operands, (handle, problem, geometry))


def _register(name: str, kernel: Any, fake: Any, gradients: Any) -> None:
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"miopen_py::{name}", fake, lib=_library)
    torch.library.register_autograd(f"miopen_py::{name}", gradients, setup_context=_save, lib=_library)


_register("convolution", _forward, _fake_forward, _forward_gradients)
_register("convolution_backward_data", _data, _fake_gradient, _data_gradients)
_register("convolution_backward_weights", _weights, _fake_gradient, _weights_gradients)
