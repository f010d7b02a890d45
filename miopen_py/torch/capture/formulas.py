"""PyTorch's elementwise functions as expressions. Each takes the function's own arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from miopen_py.graph.emitter import Formula, of


def _unary(op: str, *constants: float) -> Callable[..., Formula]:
    return lambda input, inplace=False: Formula(op, (input,), constants)


def _sum(op: str) -> Callable[..., Formula]:
    return lambda input, other, *, alpha=1: of(op, input, other if alpha == 1 else of("mul", other, alpha))


def _clamp(input: Any, min: Any = None, max: Any = None) -> Formula:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    if low == 0 < high:
        return (
            Formula("clippedrelu", (input,), (high,))
            if high < 1e30
            else Formula("clamp", (input,), (low, high))
        )
    return Formula("clamp", (input,), (low, high))


def _power(x: Any, exponent: Any) -> Formula:
    square = of("mul", x, x)
    powers = {
        2: square,
        3: of("mul", square, x),
        0.5: of("sqrt", x),
        -0.5: of("rsqrt", x),
        -1: of("div", 1, x),
    }
    return powers[exponent]


ACTIVATIONS: dict[str, Callable[..., Formula]] = {
    **{name: _unary(name) for name in "relu sigmoid tanh silu hardswish hardsigmoid mish".split()},
    "relu6": _unary("clippedrelu", 6.0),
    "hardtanh": lambda input, min_val=-1, max_val=1, inplace=False: _clamp(input, min_val, max_val),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: Formula(
        "leakyrelu", (input,), (negative_slope,)
    ),
    "elu": lambda input, alpha=1.0, inplace=False: Formula("elu", (input,), (alpha,)),
    "gelu": lambda input, approximate="none": of({"none": "gelu", "tanh": "gelu_tanh"}[approximate], input),
    "softplus": lambda input, beta=1, threshold=20: Formula("softplus", (input,), (beta, threshold)),
}
FORMULAS: dict[str, Callable[..., Formula]] = {
    **ACTIVATIONS,
    **{name: _unary(name) for name in "abs neg exp log sqrt rsqrt sin cos erf".split()},
    **dict.fromkeys(("add", "radd"), _sum("add")),
    **dict.fromkeys(("sub", "subtract"), _sum("sub")),
    **dict.fromkeys(("mul", "rmul", "multiply"), lambda input, other: of("mul", input, other)),
    **dict.fromkeys(("div", "truediv", "true_divide"), lambda input, other: of("div", input, other)),
    **dict.fromkeys(("rdiv", "rtruediv"), lambda input, other: of("div", other, input)),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "rsub": lambda input, other: of("sub", other, input),
    "maximum": lambda input, other: of("maximum", input, other),
    "minimum": lambda input, other: of("minimum", input, other),
    "addcmul": lambda input, first, second: of("add", input, of("mul", first, second)),
    "reciprocal": lambda input: _power(input, -1),
    "square": lambda input: _power(input, 2),
    "pow": _power,
}
