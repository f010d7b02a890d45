"""The activations of fused problems, on fp32 tiles. All of them keep NaN."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Parameters(NamedTuple):
    alpha: float
    beta: float
    gamma: float
    threshold: float  # `power` gives zero for bases up to this


@triton.jit
def _clamp(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0.0, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def identity(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return x


@triton.jit
def logistic(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))  # a division takes four times the instructions
    return root * root


@triton.jit
def tanh(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    x *= parameters.alpha
    decay = tl.exp(-2 * tl.abs(x))
    magnitude = (1 - decay) / (1 + decay)
    series = x * (1 - x * x * (1 / 3 - x * x * (2 / 15)))  # the quotient cancels near zero
    return parameters.beta * tl.where(tl.abs(x) < 0.1, series, tl.where(x < 0, -magnitude, magnitude))


@triton.jit
def relu(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL)


@triton.jit
def softrelu(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    decay = tl.exp(-tl.abs(x))
    series = decay * (1 - decay * (1 / 2 - decay * (1 / 3)))  # adding 1 would round it away
    return tl.maximum(x, 0.0) + tl.where(decay < 0.01, series, tl.log(1 + decay))


@triton.jit
def absolute(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def power(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    base = parameters.alpha + parameters.beta * x
    return tl.where(base <= parameters.threshold, 0, tl.exp2(parameters.gamma * tl.log2(tl.abs(base))))


@triton.jit
def clippedrelu(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return _clamp(x, parameters.alpha)


@triton.jit
def leakyrelu(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return tl.where(x > 0, x, parameters.alpha * x)


@triton.jit
def elu(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24))))  # the difference cancels near zero
    return tl.where(x > 0, x, parameters.alpha * tl.where(x > -0.1, series, tl.exp(x) - 1))


@triton.jit
def gelu(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    """Within 6e-7, by a minimax fit to the logarithm of the normal distribution's tail."""
    t = tl.minimum(tl.abs(x), 16.0)
    slope = -1.151047 + t * (-0.45945987 + t * (-0.052281351 + t * (0.0072530985 + t * -0.00049573175)))
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL) - t * tl.exp2(slope * t - 1)


@triton.jit
def silu(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return x * logistic(x, parameters)


@triton.jit
def hardswish(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return x * (_clamp(x + 3, 6.0) * (1 / 6))


BY_NAME: dict[str | None, Any] = {
    None: identity,
    "logistic": logistic,
    "tanh": tanh,
    "relu": relu,
    "softrelu": softrelu,
    "abs": absolute,
    "power": power,
    "clippedrelu": clippedrelu,
    "leakyrelu": leakyrelu,
    "elu": elu,
    "gelu": gelu,
    "silu": silu,
    "hardswish": hardswish,
}
