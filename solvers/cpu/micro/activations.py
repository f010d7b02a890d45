"""Activation functions on vectors, accurate to a few units of fp32's last place. NaN stays NaN."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from solvers.cpu.jit.values import Vec

_LN2_HIGH = 0.693359375  # short enough that its product with any exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_LIMIT = 88.0
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits

# Abramowitz and Stegun, formula 7.1.26.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def activate(x: Vec, activation: str | None, alpha: Vec, beta: Vec, gamma: Vec, dtype: str) -> Vec:
    select = x.k.select
    formulas: dict[str | None, Callable[[], Vec]] = {
        None: lambda: x,
        "logistic": lambda: 1 / (1 + _exp(-x)),
        "tanh": lambda: beta * _tanh(alpha * x),
        "relu": lambda: _at_least(x, 0),
        "softrelu": lambda: _at_least(x, 0) + _log1p_small(_exp(-x.intrinsic("fabs"))),
        "abs": lambda: x.intrinsic("fabs"),
        "power": lambda: _power(alpha + beta * x, gamma, 1e-4 if dtype == "fp16" else 1e-6),
        "clippedrelu": lambda: _at_most(_at_least(x, 0), alpha),
        "leakyrelu": lambda: select(x > 0, x, alpha * x),
        "elu": lambda: select(x > 0, x, alpha * _expm1(x)),
        "gelu": lambda: x * _normal_cdf(x),
        "silu": lambda: x / (1 + _exp(-x)),
        "hardswish": lambda: x * _at_most(_at_least(x * (1 / 6) + 0.5, 0), 1),
    }
    return formulas[activation]()


def _at_least(x: Vec, low: float) -> Vec:
    return x.k.select(x < low, x.constant(low), x)


def _at_most(x: Vec, high: Vec | float) -> Vec:
    return x.k.select(x > high, x.constant(high), x)


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    *lower, highest = coefficients
    return functools.reduce(lambda total, term: total * x + term, reversed(lower), x.constant(highest))


def _exp_parts(x: Vec) -> tuple[Vec, Vec]:
    """(s, f) with exp(x) = s * (1 + f), where s is a power of two. It saturates at 0 and 1e38."""
    x = _at_most(_at_least(x, -_EXP_LIMIT), _EXP_LIMIT)
    shifted = x * (1 / math.log(2)) + _ROUNDER
    exponent = shifted - _ROUNDER
    rest = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    scale = (shifted.convert("bitcast", "i32") + 127).binary("shl", 23).convert("bitcast", "float")
    return scale, rest * _polynomial(rest, [1 / math.factorial(n) for n in range(1, 7)])


def _exp(x: Vec) -> Vec:
    scale, fraction = _exp_parts(x)
    return scale * fraction + scale


def _expm1(x: Vec) -> Vec:
    scale, fraction = _exp_parts(x)
    return scale * fraction + (scale - 1)


def _tanh(x: Vec) -> Vec:
    decay = _expm1(-2 * x.intrinsic("fabs"))
    return (decay / (decay + 2)).intrinsic("copysign", x)


def _log1p_small(x: Vec) -> Vec:
    """log(1 + x) for x in [-0.5, 1], as 2 * atanh(x / (x + 2))."""
    ratio = x / (x + 2)
    return ratio * _polynomial(ratio * ratio, [2 / n for n in range(1, 15, 2)])


def _log(x: Vec) -> Vec:
    """For positive, normal x."""
    bits = x.convert("bitcast", "i32")
    exponent = (bits - 0x3F3504F3).binary("ashr", 23)  # leaves a mantissa between √½ and √2
    mantissa = (bits - exponent.binary("shl", 23)).convert("bitcast", "float")
    return exponent.convert("sitofp", "float") * math.log(2) + _log1p_small(mantissa - 1)


def _power(base: Vec, exponent: Vec, floor: float) -> Vec:
    select = base.k.select
    raised = select(base.compare("uno", base), base, _exp(exponent * _log(base)))
    return select(base.compare("ole", floor), base.constant(0), raised)


def _normal_cdf(x: Vec) -> Vec:
    t = 1 / (x.intrinsic("fabs") * (_ERFC_SCALE / math.sqrt(2)) + 1)
    tail = _polynomial(t, [term / 2 for term in _ERFC_TERMS]) * _exp(x * x * -0.5)
    return x.k.select(x > 0, 1 - tail, tail)
