"""Builds the typed operations for one function of a front end. Each method takes the result first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from miopen_py.contracts.host import HostRuntime
from miopen_py.graph import operations as op
from miopen_py.graph.arrays import Array, Buffer, Shape, dense_strides
from miopen_py.graph.framework import Framework
from miopen_py.graph.fused.products import Attention, Matmul, Softmax, is_served
from miopen_py.graph.nodes import Node, Value
from miopen_py.graph.recording import leaves
from miopen_py.problems.concat import MOST_INPUTS
from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.problems.terms import Term

_FEWEST_PRODUCT_ROWS = 4
# How each splits the axes, orders the parts, and joins them.
_SHUFFLES: dict[str, tuple[Callable[..., Shape], Shape, Callable[..., Shape]]] = {
    "pixel_shuffle": (
        lambda n, c, h, w, r: (n, c // r**2, r, r, h, w),
        (0, 1, 4, 2, 5, 3),
        lambda n, c, h, i, w, j: (n, c, h * i, w * j),
    ),
    "pixel_unshuffle": (
        lambda n, c, h, w, r: (n, c, h // r, r, w // r, r),
        (0, 1, 3, 5, 2, 4),
        lambda n, c, i, j, h, w: (n, c * i * j, h, w),
    ),
    "channel_shuffle": (
        lambda n, c, h, w, r: (n, r, c // r, h, w),
        (0, 2, 1, 3, 4),
        lambda n, c, g, h, w: (n, c * g, h, w),
    ),
}


class Formula(NamedTuple):
    op: str
    operands: tuple[Any, ...]  # formulas, values and numbers
    constants: tuple[float, ...] = ()


def of(name: str, *operands: Any) -> Formula:
    return Formula(name, operands)


def require(condition: Any) -> None:
    """Else the function stays opaque."""
    if not condition:
        raise op.Unfit


def _halves(array: Array, axis: int, cut: int) -> list[Array]:
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    return [
        array._replace(shape=(*before, side, *after), offset=array.offset + start * array.strides[axis])
        for start, side in ((0, cut), (cut, array.shape[axis] - cut))
    ]


class Emitter:
    def __init__(self, framework: Framework, filters: MutableMapping[Any, Any], name: str) -> None:
        """`filters` has the weights that other recordings computed, by their origin. `name` is a layer's."""
        self._framework, self._filters, self._name = framework, filters, name
        self.nodes: list[Node] = []

    def emit(self, operation: op.Operation, inputs: Sequence[Value], result: Value | str) -> Value:
        """`result` is only a type for a value in between."""
        if isinstance(result, str):
            shape = operation.shape([value.shape for value in inputs])
            assert shape is not None
            result = Value(shape, result, dense_strides(shape, range(len(shape))))
        self.nodes.append(Node(operation, tuple(inputs), (result,), keeps_zeros=True))
        return result

    def _cast(self, x: Value, dtype: str) -> Value:
        require(x.constant is None)
        return x if x.dtype == dtype else self.emit(op.Copy(), [x], dtype)

    def _numbers(self, value: Value) -> np.ndarray:
        require(value.constant is not None)
        return self._framework.values(value.constant).ravel()

    def _constant(self, numbers: np.ndarray, ones: int = 0) -> Value:
        """With so many axes of 1 after its own."""
        shape = (numbers.size, *[1] * ones)
        return Value(shape, "fp32", (1,) * len(shape), self._framework.upload(numbers.reshape(shape), "fp32"))

    def elementwise(self, y: Value, formula: Formula) -> None:
        inputs = list(dict.fromkeys(value for value in leaves(formula, Value) if value.shape))
        terms: list[Term] = []

        def number(part: Any) -> int:
            if isinstance(part, Value) and part.shape:
                return inputs.index(part)
            if not isinstance(part, Formula):
                part = Formula("const", (), (float(part.constant if isinstance(part, Value) else part),))
            terms.append(Term(part.op, [number(operand) for operand in part.operands], part.constants))
            return len(inputs) + len(terms) - 1

        number(formula)
        require(inputs)
        self.emit(op.Elementwise(tuple(terms)), inputs, y)

    def convolution(
        self, y: Value, x: Value, weight: Value, bias: Value | None, layer: ConvProblem, **more: Any
    ) -> None:
        """Of a batch, or of one image with no axis for it."""
        require(weight.constant is not None and (bias is None or bias.shape == (layer.k,)))
        if is_single := len(x.shape) < len(weight.shape) and not more.get("linear"):
            x = self.emit(op.Reshape(lambda shape: (1, *shape)), [x], x.dtype)
        w = self._filters.setdefault(weight.origin, weight.constant)
        convolution = op.Convolution(
            name=self._name,
            layer=layer.replace(constant_weights=True),
            written=layer,
            filters=op.Filters(w, weight.shape, weight.origin, None, self._numbers(bias) if bias else None),
            order=tuple(range(len(x.shape))),
            **more,
        )
        made = self.emit(convolution, [self._cast(x, y.dtype)], y.dtype if is_single else y)
        if is_single:
            self.emit(op.Reshape(lambda shape: shape[1:]), [made], y)

    def linear(self, y: Value, x: Value, weight: Value, bias: Value | None) -> None:
        k, c = weight.shape
        layer = ConvProblem(n=1, c=c, k=k, size=(1, 1), filter=1, dtype=y.dtype, layout="NHWC")
        self.convolution(y, x, weight, bias, layer, linear=True)

    def batch_norm(
        self, y: Value, x: Value, mean: Value, variance: Value, gain: Any, shift: Any, eps: float
    ) -> None:
        """With fixed statistics."""
        with np.errstate(all="ignore"):
            scale = (self._numbers(gain) if gain else 1) / np.sqrt(self._numbers(variance) + eps)
            shift = (self._numbers(shift) if shift else 0) - self._numbers(mean) * scale
        a, b = (self._constant(numbers, len(y.shape) - 2) for numbers in (scale, shift))
        self.elementwise(y, of("add", of("mul", x, a), b))

    def prelu(self, y: Value, x: Value, slopes: Value) -> None:
        self.elementwise(y, of("prelu", x, self._constant(self._numbers(slopes), len(y.shape) - 2)))

    def norm(
        self, y: Value, x: Value, weight: Value | None, bias: Value | None, axes: int = 0, **fields: Any
    ) -> None:
        """Over the last so many axes."""
        fields["axes"] = tuple(range(len(x.shape) - axes, len(x.shape)))
        x.read_sides |= {axis: x.shape[axis] for axis in fields["axes"]}
        factors = []
        if present := weight or bias:
            given = self._numbers(present)
            gain = given if weight else np.ones_like(given)
            factors = [gain, self._numbers(bias) if bias else np.zeros_like(given)]
        self.emit(op.Norm(**fields), [self._cast(x, y.dtype), *map(self._constant, factors)], y)

    def normalize(self, y: Value, x: Value, axis: int, eps: float) -> None:
        """To a Euclidean length of 1, which is an RMS norm times a constant."""
        c = x.read_sides[axis % len(x.shape)] = x.shape[axis]
        require(1e-36 < eps * eps / c < 1e36 and eps > 0)  # fp32 holds its square
        norm = op.Norm(axes=(axis % len(x.shape),), eps=eps * eps / c, centred=False, floored=True)
        self.emit(norm, [self._cast(x, y.dtype), *map(self._constant, (np.full(c, c**-0.5), np.zeros(c)))], y)

    def pool(self, y: Value, x: Value, **fields: Any) -> None:
        require(len(x.shape) == len(fields["window"]) + 2)
        self.emit(op.Pool(**fields), [self._cast(x, y.dtype)], y)

    def reduce(self, y: Value, x: Value, how: str, over: Iterable[int], keeps_axes: bool) -> None:
        require(axes := sorted(axis % len(x.shape) for axis in over))
        self.emit(op.Reduce(how, tuple(axes), keeps_axes), [self._cast(x, y.dtype)], y)

    def resize(self, y: Value, x: Value, factors: Sequence[float], **fields: Any) -> None:
        """With no factors, to the result's size."""
        require(all(factor == int(factor) for factor in factors))
        if x.shape == y.shape:
            self.unchanged(y, x, () if factors else range(2, len(x.shape)))
            return
        to: dict[str, Any] = {"factors": tuple(map(int, factors))} if factors else {"size": y.shape[2:]}
        self.emit(op.Resize(**fields, **to), [self._cast(x, y.dtype)], y)

    def unchanged(self, y: Value, x: Value, fixed: Iterable[int]) -> None:
        """For as long as these axes keep their sides."""
        require(x.constant is None and x.dtype == y.dtype)
        x.read_sides |= {axis: x.shape[axis] for axis in fixed}
        self.emit(op.Permute(tuple(range(len(x.shape)))), [x], y)

    def shuffle(self, y: Value, x: Value, kind: str, r: int) -> None:
        """Of images, by the factor or the groups r."""
        require(len(x.shape) == 4 and x.constant is None)
        split, order, join = _SHUFFLES[kind]

        def parted(shape: Shape) -> Shape:
            require(math.prod(sides := split(*shape, r)) == math.prod(shape))
            return sides

        parts = self.emit(op.Permute(order), [self.emit(op.Reshape(parted), [x], x.dtype)], x.dtype)
        self.emit(op.Reshape(lambda shape: join(*shape)), [parts], y)

    def _product(self, y: Value, operation: Attention | Matmul | Softmax, inputs: Sequence[Value]) -> None:
        require({each.dtype for each in (y, *inputs)} == {"fp32"})
        require(is_served(self._framework.handle, operation.problem([each.shape for each in inputs])))
        self.emit(operation, inputs, y)

    def attention(self, y: Value, q: Value, k: Value, v: Value, mask: Value | None, scale: Any) -> None:
        require({len(each.shape) for each in (q, k, v)} == {4})
        self._product(y, Attention(scale), [q, k, v, mask] if mask else [q, k, v])

    def matmul(self, y: Value, a: Value, b: Value) -> None:
        """A large constant would be copied, and a product with few rows or columns only streams memory."""
        require(min(len(a.shape), len(b.shape)) > 1 and min(y.shape[-2:]) >= _FEWEST_PRODUCT_ROWS)
        require(all(each.constant is None or math.prod(each.shape) < 1 << 18 for each in (a, b)))
        self._product(y, Matmul(), [a, b])

    def softmax(self, y: Value, x: Value, axis: int) -> None:
        self._product(y, Softmax(axis % len(x.shape)), [x])

    def length(self, y: Value, x: Value, over: Iterable[int], keeps_axes: bool) -> None:
        """The Euclidean norm. On a card, the squares would cost a pass of their own through its memory."""
        require(x.dtype == "fp32" and isinstance(self._framework.handle.target.runtime, HostRuntime))
        squares = self.emit(op.Elementwise((Term("mul", (0, 0)),)), [x], "fp32")
        self.reduce(total := Value(y.shape, "fp32", y.strides), squares, "sum", over, keeps_axes)
        self.elementwise(y, of("sqrt", total))

    def roll(self, y: Value, x: Value, shifts: Sequence[int], axes: Sequence[int]) -> None:
        require(x.constant is None and axes)
        for shift, axis in zip(shifts, axes, strict=True):
            side = x.read_sides[axis % len(x.shape)] = x.shape[axis]
            if cut := -shift % side:
                halves = partial(_halves, axis=axis % len(x.shape), cut=cut)
                parts = tuple(
                    [
                        Value(a.shape, x.dtype, x.strides)
                        for a in halves(Array(Buffer(0, x.dtype, 0), x.shape, x.strides))
                    ]
                )
                self.nodes.append(Node(op.Slice(halves), (x,), parts, keeps_zeros=True))
                x = self.emit(op.Concat(axis % len(x.shape)), parts[::-1], x.dtype)
        self.unchanged(y, x, ())

    def concat(self, y: Value, parts: Sequence[Value], axis: int) -> None:
        is_alike = all((part.dtype, len(part.shape)) == (y.dtype, len(y.shape)) for part in parts)
        require(is_alike and len(parts) <= MOST_INPUTS)
        self.emit(op.Concat(axis % len(y.shape)), parts, y)

    def pad(self, y: Value, x: Value, pairs: Sequence[tuple[int, int]], mode: str, value: float) -> None:
        """The pairs are those of the last axes."""
        require(all(type(side) is int and side >= 0 for pair in pairs for side in pair))
        require(x.constant is None and x.dtype == y.dtype and value == value)
        self.emit(op.Copy((*[(0, 0)] * (len(y.shape) - len(pairs)), *pairs), mode, value), [x], y)
