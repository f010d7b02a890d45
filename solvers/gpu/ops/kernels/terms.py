"""The operations of an elementwise expression, on fp32 tiles. All of them keep NaN."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels import activations
from solvers.gpu.conv.kernels.activations import Parameters, logistic


class Term(NamedTuple):
    """Only `parameters`, which hold the term's constants in order, are given at run time."""

    function: Any
    arguments: tuple[Any, ...]  # numbers of earlier values
    parameters: Parameters


@triton.jit
def evaluate(values: tl.tuple, terms: tl.tuple) -> tl.tensor:
    """The last term, or with none the last of the values. They all have one shape."""
    for i in tl.static_range(len(terms)):
        values += (_apply(values, terms[i]),)
    return values[len(values) - 1]


@triton.jit
def _apply(values: tl.tuple, term: Term) -> tl.tensor:
    if len(term.arguments) == 2:
        result = term.function(values[term.arguments[0]], values[term.arguments[1]])
    else:
        result = term.function(values[term.arguments[0]], term.parameters)
    return result


@triton.jit
def add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x + y


@triton.jit
def sub(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x - y


@triton.jit
def mul(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@triton.jit
def div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, tl.PropagateNan.ALL)


@triton.jit
def prelu(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, slope * x)


@triton.jit
def const(like: tl.tensor, parameters: Parameters) -> tl.tensor:
    return tl.full(like.shape, parameters.alpha, tl.float32)


@triton.jit
def neg(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return x * -1.0  # Triton's minus sign subtracts from zero, which loses the sign of a zero


@triton.jit
def exp(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def log(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return tl.log(x)


@triton.jit
def sqrt(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def rsqrt(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return tl.rsqrt(x)


@triton.jit
def sin(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return tl.sin(x)


@triton.jit
def cos(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return tl.cos(x)


@triton.jit
def erf(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return tl.erf(x)


@triton.jit
def clamp(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return minimum(maximum(x, parameters.alpha), parameters.beta)


@triton.jit
def gelu_tanh(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return x * logistic(x * (1.5957691216057308 + 0.07135481627260025 * x * x), parameters)


@triton.jit
def hardsigmoid(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    return minimum(maximum(x + 3, 0.0), 6.0) * (1 / 6)


@triton.jit
def mish(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    growth = tl.exp(tl.minimum(x, 20.0))  # beyond which the tanh is 1
    square = growth * (growth + 2)
    return x * (square / (square + 2))


@triton.jit
def softplus(x: tl.tensor, parameters: Parameters) -> tl.tensor:
    scaled = x * parameters.alpha
    decay = tl.exp(-tl.abs(scaled))
    tail = tl.where(decay < 0.02, decay * (1 - decay * (1 / 2 - decay * (1 / 3))), tl.log(1 + decay))
    return tl.where(scaled > parameters.beta, x, (tl.maximum(scaled, 0.0) + tail) / parameters.alpha)


_OWN = (add, sub, mul, div, maximum, minimum, prelu, const, neg, exp, log, sqrt, rsqrt, sin, cos, erf)
BY_NAME: dict[str | None, Any] = {
    **activations.BY_NAME,
    "pasthru": activations.BY_NAME[None],
    **{function.fn.__name__: function for function in (*_OWN, clamp, gelu_tanh, hardsigmoid, mish, softplus)},
}
