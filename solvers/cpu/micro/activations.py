"""The activations of a fusion, on vectors. NaN stays NaN."""

from __future__ import annotations

from collections.abc import Callable

from solvers.cpu.jit.values import Vec
from solvers.cpu.micro import functions
from solvers.cpu.micro.functions import at_least, at_most


def activate(x: Vec, activation: str | None, alpha: Vec, beta: Vec, gamma: Vec, dtype: str) -> Vec:
    select = x.k.select
    formulas: dict[str | None, Callable[[], Vec]] = {
        None: lambda: x,
        "logistic": lambda: 1 / functions.logistic_divisor(x),
        "tanh": lambda: beta * functions.tanh(alpha * x),
        "relu": lambda: at_least(x, 0),
        "softrelu": lambda: functions.softplus(x),
        "abs": lambda: x.intrinsic("fabs"),
        "power": lambda: _power(alpha + beta * x, gamma, 1e-4 if dtype == "fp16" else 1e-6),
        "clippedrelu": lambda: at_most(at_least(x, 0), alpha),
        "leakyrelu": lambda: select(x > 0, x, alpha * x),
        "elu": lambda: select(x > 0, x, alpha * functions.exp_saturated(x, less=1)),
        "gelu": lambda: functions.gelu(x),
        "silu": lambda: x / functions.logistic_divisor(x),
        "hardswish": lambda: x * at_most(at_least(x * (1 / 6) + 0.5, 0), 1),
    }
    return formulas[activation]()


def _power(base: Vec, exponent: Vec, floor: float) -> Vec:
    select = base.k.select
    raised = select(
        exponent.compare("oeq", 0), base.constant(1), functions.exp(exponent * functions.log(base))
    )
    return select(base.compare("ole", floor), base.constant(0), raised)
