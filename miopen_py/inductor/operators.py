"""The convolutions that also give a norm its sums, and the marks that show where a graph could use them.

They have no gradients of their own: they enter a graph after autograd has been through it.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import torch

from miopen_py.contracts.problem import Problem
from miopen_py.problems.norm_sums import NormGradientProblem, StatisticsProblem
from miopen_py.torch import operators
from miopen_py.torch.operators import SHARED, library

_NORM = (
    "Tensor norm_input, Tensor mean, Tensor scale, Tensor shift, bool per_image, str activation, float alpha"
)
_PAIR = "(Tensor, Tensor)"
library.define(
    f"convolution_with_statistics(Tensor x, Tensor w, Tensor? bias, bool per_image, {SHARED}) -> {_PAIR}"
)
library.define(
    "convolution_backward_data_with_sums"
    f"(Tensor dy, Tensor w, Tensor? residual, Tensor? gate, {_NORM}, {SHARED}) -> {_PAIR}"
)
# A mark returns its first two operands. The others say what those are the sums of.
library.define(f"mark_statistics(Tensor mean, Tensor variance, Tensor x, bool per_image) -> {_PAIR}")
library.define(f"mark_gradient_sums(Tensor first, Tensor second, Tensor dy, {_NORM}) -> {_PAIR}")

with_statistics = torch.ops.miopen_py.convolution_with_statistics.default
with_sums = torch.ops.miopen_py.convolution_backward_data_with_sums.default
mark_statistics = torch.ops.miopen_py.mark_statistics.default
mark_gradient_sums = torch.ops.miopen_py.mark_gradient_sums.default

_cached_statistics = lru_cache(4096)(StatisticsProblem)
_cached_gradient = lru_cache(4096)(NormGradientProblem)


def _statistics_problem(x: Any, w: Any, bias: Any, per_image: bool, *shared: Any) -> StatisticsProblem:
    return _cached_statistics(conv=operators.problem_for("fwd", x, w, bias, *shared), per_image=per_image)


def _gradient_problem(
    dy: Any, w: Any, residual: Any, gate: Any, norm_input: Any, *rest: Any
) -> NormGradientProblem:
    per_image, activation, alpha, *shared = rest[3:]
    return _cached_gradient(
        conv=operators.problem_for("bwd", dy, w, norm_input, *shared),
        per_image=per_image,
        residual=residual is not None,
        gated=gate is not None,
        activation=activation,
        alpha=alpha,
    )


_PROBLEMS: dict[Any, Any] = {
    **{operator: partial(operators.problem_for, way) for operator, way in operators.DIRECTIONS.items()},
    with_statistics: _statistics_problem,
    with_sums: _gradient_problem,
}
SOLVED = frozenset(_PROBLEMS)


def problem_of(operator: Any, arguments: Any) -> Problem:
    """The tensors among the arguments need only a shape and a type."""
    return _PROBLEMS[operator](*arguments)


def _solve(problem: Any, first: Any, second: Any, token: int, **named: Any) -> tuple[Any, Any]:
    sums = first.new_empty((2, *problem.sum_shape), dtype=torch.float32)
    handle = operators.handle_of(token, first.device)
    return operators.solve(handle, problem.conv, first, second, problem, sums=sums, **named), sums


def _forward(x: Any, w: Any, bias: Any, *rest: Any) -> tuple[Any, Any]:
    return _solve(
        _statistics_problem(x, w, bias, *rest), x, w, rest[-1], **({} if bias is None else {"bias": bias})
    )


def _backward(dy: Any, w: Any, *rest: Any) -> tuple[Any, Any]:
    images = zip(("residual", "gate", "norm_input"), rest, strict=False)
    named = {name: tensor.movedim(1, -1) for name, tensor in images if tensor is not None}
    named.update(zip(("mean", "scale", "shift"), rest[3:], strict=False))
    return _solve(_gradient_problem(dy, w, *rest), dy, w, rest[-1], **named)


def _with_fake_sums(result: Any, per_image: bool) -> tuple[Any, Any]:
    shape = 2, result.shape[0] if per_image else 1, result.shape[1]
    return result, result.new_empty(shape, dtype=torch.float32)


def _fake_forward(x: Any, w: Any, bias: Any, per_image: bool, *shared: Any) -> tuple[Any, Any]:
    return _with_fake_sums(operators.fake_forward(x, w, bias, *shared), per_image)


def _fake_backward(dy: Any, w: Any, residual: Any, gate: Any, norm_input: Any, *rest: Any) -> tuple[Any, Any]:
    return _with_fake_sums(operators.fake_gradient(dy, w, norm_input.shape, *rest[6:]), rest[3])


def _unmarked(first: Any, second: Any, *described: Any) -> tuple[Any, Any]:
    return first.clone(), second.clone()


for _operator, _kernel, _fake in (
    (with_statistics, _forward, _fake_forward),
    (with_sums, _backward, _fake_backward),
    (mark_statistics, _unmarked, _unmarked),
    (mark_gradient_sums, _unmarked, _unmarked),
):
    library.impl(_operator, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=library)
