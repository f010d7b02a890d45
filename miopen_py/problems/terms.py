"""The terms of an elementwise expression, and their values in float64."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.errors import BadProblem
from miopen_py.problems import operation, spelling
from miopen_py.problems.conv import reference
from miopen_py.problems.conv.fusion import ACTIVATIONS

# Each takes a term's arguments, and then its constants.
_BINARY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "prelu": lambda v, slope: np.where(v > 0, v, slope * v),
}
_UNARY: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda v: 1 / np.sqrt(v),
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "clamp": lambda v, low, high: np.minimum(np.maximum(v, low), high),
    "gelu_tanh": lambda v: v / (1 + np.exp(-math.sqrt(8 / math.pi) * (v + 0.044715 * v**3))),
    "hardsigmoid": lambda v: np.clip(v + 3, 0, 6) / 6,
    "mish": lambda v: v * np.tanh(np.logaddexp(v, 0)),
    "softplus": lambda v, beta, threshold: np.where(
        v * beta > threshold, v, np.logaddexp(v * beta, 0) / beta
    ),
}
_PARAMETERS: dict[str, dict[str, float | None]] = {
    **ACTIVATIONS,
    "const": {"value": None},
    "clamp": {"low": None, "high": None},
    "softplus": {"beta": 1.0, "threshold": 20.0},
}
# How many arguments each operation takes.
OPS = {"const": 0} | dict.fromkeys(_BINARY, 2) | dict.fromkeys([*_UNARY, *ACTIVATIONS], 1)
_PYTORCH_NAMES = {"sigmoid": "logistic", "leaky_relu": "leakyrelu"}


@attrs.frozen(init=False)
class Term:
    """`op` of the values that `args` number: first the inputs, then the earlier terms.

    `constants` are the operation's parameters in order; those left out take their defaults.
    """

    op: str
    args: tuple[int, ...]
    constants: tuple[float, ...]

    def __init__(self, op: str, args: Sequence[int] = (), constants: Sequence[float] = ()) -> None:
        op = _PYTORCH_NAMES.get(op, op) if isinstance(op, str) else reprlib.repr(op)
        if op not in OPS:
            raise BadProblem(f"unknown operation {reprlib.repr(op)}; there are: {', '.join(OPS)}")
        args = operation.sequence(f"the args of {op}", args, OPS[op], OPS[op])
        parameters = _PARAMETERS.get(op, {})
        given = operation.sequence(f"the constants of {op}", constants, 0, len(parameters))
        values = zip(parameters, (*given, *list(parameters.values())[len(given) :]), strict=True)
        self.__attrs_init__(
            op,
            tuple([operation.count("args", number, 0) for number in args]),
            tuple([operation.constant(f"the {name} of {op}", value) for name, value in values]),
        )


def evaluate(expression: Sequence[Term], inputs: Sequence[np.ndarray], dtype: str) -> np.ndarray:
    """`dtype` is the result's, which decides where MIOpen's `power` is cut off."""
    values = list(inputs)
    for term in expression:
        arguments = [values[number] for number in term.args]
        if term.op == "const":
            values.append(np.full(1, term.constants[0]))
        elif formula := _BINARY.get(term.op) or _UNARY.get(term.op):
            values.append(formula(*arguments, *term.constants))
        else:
            alpha, beta, gamma = (*term.constants, 0.0, 0.0, 0.0)[:3]
            name, floor = None if term.op == "pasthru" else term.op, 1e-4 if dtype == "fp16" else 1e-6
            values.append(reference._activate(name, arguments[0], alpha, beta, gamma, floor))
    return values[-1]


def activated(activation: Term | None, values: np.ndarray, dtype: str = "fp32") -> np.ndarray:
    return evaluate([activation], [values], dtype) if activation else values


def check_activation(activation: Any) -> None:
    if not (activation is None or (isinstance(activation, Term) and activation.args == (0,))):
        raise BadProblem(f"an activation must be a Term whose args are (0,), not {activation!r}")


TERM = spelling.record(Term, op=spelling.WORD, args=spelling.INTEGERS, constants=spelling.REALS)
ACTIVATION = spelling.optional(TERM)
