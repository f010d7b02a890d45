"""Float64 results of canonical convolutions, in plain NumPy. No kernel shares this code."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from miopen_py.problems.conv.problem import ConvProblem

_COLUMN_ELEMENTS = 1 << 22

Tap = tuple[int, ...]


def whole(problem: ConvProblem, inputs: Mapping[str, Any]) -> np.ndarray:
    """The result, in the problem's layout."""
    first, second = (_channels_last(problem, inputs[o.name]).astype(np.float64) for o in problem.operands[:2])
    compute = {"fwd": _forward, "bwd": _backward_data, "wrw": _backward_weights}[problem.direction]
    with np.errstate(all="ignore"):
        result = compute(problem, first, second)
        result = _epilogue(problem, inputs, result, lambda bias: bias, lambda z: _channels_last(problem, z))
    return np.ascontiguousarray(result if problem.channels_last else np.moveaxis(result, -1, 1))


def at(problem: ConvProblem, inputs: Mapping[str, Any], indices: np.ndarray) -> np.ndarray:
    """The result at flat indices, for the price of those elements alone."""
    outer, *position = np.unravel_index(indices, problem.operands[2].shape)
    channel = position.pop(-1 if problem.channels_last else 0)
    first, second = (_channels_last(problem, inputs[o.name]) for o in problem.operands[:2])
    compute = {"fwd": _forward_at, "bwd": _backward_data_at, "wrw": _backward_weights_at}[problem.direction]
    with np.errstate(all="ignore"):
        result = compute(problem, first, second, outer, np.array(position), channel)
        return _epilogue(
            problem, inputs, result, lambda bias: bias[channel], lambda z: z.reshape(-1)[indices]
        )


def _channels_last(problem: ConvProblem, array: np.ndarray) -> np.ndarray:
    return array if problem.channels_last else np.moveaxis(array, 1, -1)


def _split_groups(problem: ConvProblem, array: np.ndarray) -> np.ndarray:
    return array.reshape(*array.shape[:-1], problem.groups, -1)


def _taps(problem: ConvProblem) -> Iterator[Tap]:
    return itertools.product(*map(range, problem.filter))


def _overlap(problem: ConvProblem, tap: Tap) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The parts of y and of x, over all images, that one filter tap connects."""
    in_y, in_x = [slice(None)], [slice(None)]
    for axis, offset in enumerate(tap):
        step, shift = problem.stride[axis], offset * problem.dilation[axis] - problem.pad[axis]
        first = max(0, -(shift // step))
        count = max(0, min(problem.out_size[axis], (problem.size[axis] - 1 - shift) // step + 1) - first)
        in_y.append(slice(first, first + count))
        in_x.append(slice(first * step + shift, (first + count) * step + shift, step))
    return tuple(in_y), tuple(in_x)


def _blocks(problem: ConvProblem) -> Iterator[tuple[slice, slice, list[Tap]]]:
    """Ranges of images and of taps whose patch matrix stays small."""
    taps = list(_taps(problem))
    per_tap = math.prod(problem.out_size) * problem.c
    tap_count = min(len(taps), max(1, _COLUMN_ELEMENTS // per_tap))
    image_count = max(1, _COLUMN_ELEMENTS // (per_tap * tap_count))
    for image in range(0, problem.n, image_count):
        for tap in range(0, len(taps), tap_count):
            chosen = slice(tap, tap + tap_count)
            yield slice(image, image + image_count), chosen, taps[chosen]


def _patches(problem: ConvProblem, x: np.ndarray, taps: list[Tap]) -> np.ndarray:
    """(group, pixel, tap and channel)."""
    x = _split_groups(problem, x)
    patches = np.zeros((len(x), *problem.out_size, problem.groups, len(taps), x.shape[-1]))
    for index, tap in enumerate(taps):
        in_y, in_x = _overlap(problem, tap)
        patches[in_y][..., index, :] = x[in_x]
    return patches.reshape(-1, problem.groups, len(taps) * x.shape[-1]).swapaxes(0, 1)


def _by_pixel(problem: ConvProblem, y: np.ndarray) -> np.ndarray:
    """(group, pixel, filter)."""
    return y.reshape(-1, problem.groups, problem.k // problem.groups).swapaxes(0, 1)


def _filters(problem: ConvProblem, w: np.ndarray) -> np.ndarray:
    """(group, filter, tap, channel)."""
    return w.reshape(problem.groups, problem.k // problem.groups, -1, w.shape[-1])


def _forward(problem: ConvProblem, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    y, w = np.zeros((problem.n, *problem.out_size, problem.k)), _filters(problem, w)
    for images, chosen, taps in _blocks(problem):
        filters = w[:, :, chosen].reshape(*w.shape[:2], -1)
        _by_pixel(problem, y[images])[...] += _patches(problem, x[images], taps) @ filters.swapaxes(1, 2)
    return y


def _backward_data(problem: ConvProblem, dy: np.ndarray, w: np.ndarray) -> np.ndarray:
    dx, w = np.zeros((problem.n, *problem.size, problem.c)), _filters(problem, w)
    for images, chosen, taps in _blocks(problem):
        patches = _by_pixel(problem, dy[images]) @ w[:, :, chosen].reshape(*w.shape[:2], -1)
        patches = patches.swapaxes(0, 1).reshape(
            -1, *problem.out_size, problem.groups, len(taps), w.shape[-1]
        )
        for index, tap in enumerate(taps):
            in_y, in_x = _overlap(problem, tap)
            _split_groups(problem, dx[images])[in_x] += patches[in_y][..., index, :]
    return dx


def _backward_weights(problem: ConvProblem, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    dw = np.zeros((problem.k, *problem.filter, problem.c // problem.groups))
    for images, chosen, taps in _blocks(problem):
        part = _filters(problem, dw)[:, :, chosen]
        sums = _by_pixel(problem, dy[images]).swapaxes(1, 2) @ _patches(problem, x[images], taps)
        part += sums.reshape(part.shape)
    return dw


def _column(values: tuple[int, ...]) -> np.ndarray:
    return np.array(values)[:, None]


def _row_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first.astype(np.float64) * second.astype(np.float64)).sum(-1)


def _forward_at(
    problem: ConvProblem, x: np.ndarray, w: np.ndarray, n: np.ndarray, position: np.ndarray, k: np.ndarray
) -> np.ndarray:
    x, group, sums = _split_groups(problem, x), k // (problem.k // problem.groups), np.zeros(len(n))
    corner = position * _column(problem.stride) - _column(problem.pad)
    for tap in _taps(problem):
        source = corner + _column(tap) * _column(problem.dilation)
        inside = ((source >= 0) & (source < _column(problem.size))).all(0)
        sums[inside] += _row_products(x[n[inside], *source[:, inside], group[inside]], w[k[inside], *tap])
    return sums


def _backward_data_at(
    problem: ConvProblem, dy: np.ndarray, w: np.ndarray, n: np.ndarray, position: np.ndarray, c: np.ndarray
) -> np.ndarray:
    dy, sums = _split_groups(problem, dy), np.zeros(len(n))
    group, channel = np.divmod(c, problem.c // problem.groups)
    w = _split_groups(problem, np.moveaxis(w, 0, -1))
    for tap in _taps(problem):
        reach = position + _column(problem.pad) - _column(tap) * _column(problem.dilation)
        source, between = np.divmod(reach, _column(problem.stride))
        inside = ((between == 0) & (source >= 0) & (source < _column(problem.out_size))).all(0)
        gradients = dy[n[inside], *source[:, inside], group[inside]]
        sums[inside] += _row_products(gradients, w[*tap, channel[inside], group[inside]])
    return sums


def _backward_weights_at(
    problem: ConvProblem, dy: np.ndarray, x: np.ndarray, k: np.ndarray, position: np.ndarray, c: np.ndarray
) -> np.ndarray:
    channel = k // (problem.k // problem.groups) * (problem.c // problem.groups) + c
    sums = np.zeros(len(k))
    for index, tap in enumerate(position.T.tolist()):
        in_y, in_x = _overlap(problem, tap)
        sums[index] = _row_products(dy[..., k[index]][in_y], x[..., channel[index]][in_x]).sum()
    return sums


def _epilogue(
    problem: ConvProblem,
    inputs: Mapping[str, Any],
    result: np.ndarray,
    align_bias: Callable[[np.ndarray], np.ndarray],
    align_residual: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    fusion = problem.fusion
    if fusion is None:
        return result
    result = result * inputs["conv_scale"]
    if fusion.residual:
        result += inputs["residual_scale"] * align_residual(inputs["residual"]).astype(np.float64)
    if fusion.bias:
        result += align_bias(inputs["bias"]).astype(np.float64)
    power_floor = 1e-4 if problem.dtype == "fp16" else 1e-6
    return _activate(fusion.activation, result, fusion.alpha, fusion.beta, fusion.gamma, power_floor)


def _activate(
    name: str | None, v: np.ndarray, alpha: float, beta: float, gamma: float, power_floor: float
) -> np.ndarray:
    formulas: dict[str | None, Callable[[], np.ndarray]] = {
        None: lambda: v,
        "logistic": lambda: 1 / (1 + np.exp(-v)),
        "tanh": lambda: beta * np.tanh(alpha * v),
        "relu": lambda: np.maximum(v, 0),
        "softrelu": lambda: np.logaddexp(v, 0),
        "abs": lambda: np.abs(v),
        "power": lambda: np.where(alpha + beta * v <= power_floor, 0, (alpha + beta * v) ** gamma),
        "clippedrelu": lambda: np.minimum(np.maximum(v, 0), alpha),
        "leakyrelu": lambda: np.where(v > 0, v, alpha * v),
        "elu": lambda: np.where(v > 0, v, alpha * np.expm1(v)),
        "gelu": lambda: v / 2 * np.vectorize(math.erfc, otypes=[float])(-v / math.sqrt(2)),
        "silu": lambda: v / (1 + np.exp(-v)),
        "hardswish": lambda: v * np.clip(v + 3, 0, 6) / 6,
    }
    return formulas[name]()
