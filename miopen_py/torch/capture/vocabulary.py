"""The PyTorch functions that have a typed operation. All else is opaque."""

from __future__ import annotations

import re
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from miopen_py.errors import BadProblem, reraise_interruption
from miopen_py.graph import operations as op
from miopen_py.graph.arrays import Array, Shape, order_of
from miopen_py.graph.framework import Framework
from miopen_py.graph.nodes import Node, Value
from miopen_py.graph.recording import Event, Ref, leaves, mapped
from miopen_py.problems.concat import MOST_INPUTS
from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.problems.operation import DTYPES
from miopen_py.problems.terms import Term
from miopen_py.problems.view import MOST_AXES
from miopen_py.torch import devices, layouts, lowering
from miopen_py.torch.arrays import TORCH_TYPES
from miopen_py.torch.capture import formulas
from miopen_py.torch.capture.formulas import Formula
from miopen_py.torch.layers import Layers, has_small_integers
from miopen_py.torch.lowering import Unsupported, per_axis

_VARYING_WEIGHTS = "unfused, since its weights depend on the input"
_CASTS = frozenset("contiguous clone detach data to type_as float half bfloat16 type cpu cuda".split())
# If these return their operand, they do so at every size.
UNCHANGING = _CASTS | frozenset(
    "flatten dropout dropout1d dropout2d dropout3d alpha_dropout as_tensor".split()
)
_PERMUTES = frozenset("permute transpose t T mT movedim moveaxis swapaxes swapdims".split())
_RESHAPES = frozenset("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze".split())
_SLICES = frozenset(
    "getitem narrow select chunk split tensor_split unbind expand expand_as broadcast_to unfold".split()
)
_COMPARISONS = frozenset("eq ne gt lt ge le greater less greater_equal less_equal not_equal isclose".split())
_TESTS_FIRST = frozenset("rdiv rtruediv reciprocal rsqrt bool sign logical_not".split())
_TESTS_SECOND = frozenset("div truediv true_divide divide floor_divide floordiv".split())


def _word(event: Event) -> str:
    """`add` for `add_`, `__add__` and `__iadd__` too."""
    return re.sub(r"^__i(?=add|sub|mul|div|truediv|pow)", "", event.name).strip("_")


def _require(condition: Any) -> None:
    if not condition:
        raise Unsupported


class Vocabulary:
    """Each private method that is named after a function takes its result, and then its own arguments."""

    def __init__(self, layers: Layers, filters: MutableMapping[Any, Any], framework: Framework) -> None:
        """`filters` has the weights that other recordings computed, by their origin."""
        self._layers, self._filters, self._device = layers, filters, devices.device_of(framework.handle)
        self._values, self.any_size = framework.values, True

    def runner(self, event: Event, is_folded: bool) -> Callable[..., tuple[Any, list[Any]]]:
        function, places = event.function, {ref: place for place, ref in enumerate(event.reads)}
        given, dtype, device = (event.arguments, event.keywords), event.autocast, self._device
        switches = dtype != devices.autocast_type(device)
        is_ours = function in lowering.FUNCTIONS and not is_folded
        convolve = partial(self._layers.convolve, event.layer or "", _VARYING_WEIGHTS, function, exact=True)

        def call(*tensors: torch.Tensor) -> tuple[Any, list[Any]]:
            arguments, keywords = mapped(given, Ref, lambda ref: tensors[places[ref]])
            with torch.autocast(device.type, dtype, dtype is not None) if switches else nullcontext():
                result = convolve(arguments, keywords) if is_ours else function(*arguments, **keywords)
            return result, leaves(result, torch.Tensor)

        return call

    def note(self, node: Node, event: Event) -> None:
        word, varying = _word(event), tuple(value for value in node.inputs if value.constant is None)
        is_activation = word in formulas.ACTIVATIONS or word in ("prelu", "selu", "celu")
        node.keeps_zeros = event.is_pointwise and not is_activation and event.layer is None
        is_test = (word in _COMPARISONS and len(varying) == 1) or (
            word == "to" and node.result.dtype == "torch.bool"
        )
        is_inverse = word == "pow" and any(power < 0 for power in leaves(event.arguments[1:], int | float))
        if is_test or is_inverse or word in _TESTS_FIRST:
            node.tested = varying
        elif word in _TESTS_SECOND and leaves((event.arguments[1:], event.keywords), Ref):
            node.tested = node.inputs[-1:]

    def typed(self, event: Event, inputs: Sequence[Value], results: list[Value], is_view: bool) -> list[Node]:
        self._event, self._nodes = event, list[Node]()
        values = dict(zip(event.reads, inputs, strict=True))
        arguments, keywords = mapped((event.arguments, event.keywords), Ref, values.get)
        keywords = {name: value for name, value in keywords.items() if name != "out" or value is not None}
        try:
            if not self._as_view(event, arguments, keywords, results, is_view):
                (y,) = results
                self._computed(event, y, arguments, keywords)
            last = self._nodes[-1]
            _require(last.operation.shape([value.shape for value in last.inputs]) in (None, results[0].shape))
        except (
            Unsupported,
            BadProblem,
            op.Unfit,
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
        ) as error:
            reraise_interruption(error)
            return []
        return self._nodes

    def _emit(self, operation: op.Operation, inputs: Sequence[Value], result: Value | str) -> Value:
        """`result` is only a type for a value in between."""
        if isinstance(result, str):
            shape = operation.shape([value.shape for value in inputs])
            assert shape is not None
            result = Value(shape, result, layouts.dense_strides(shape, False))
        self._nodes.append(Node(operation, tuple(inputs), (result,), keeps_zeros=True))
        return result

    def _as_view(
        self, event: Event, arguments: Any, keywords: dict[str, Any], results: list[Value], is_view: bool
    ) -> bool:
        word, function = _word(event), event.function
        if event.writes or not (word in _PERMUTES or word in _RESHAPES or (word in _SLICES and is_view)):
            return False
        x, rest = arguments[0], (arguments[1:], keywords)
        _require(
            all(v.constant is not None for v in leaves(rest, Value))
            and all(y.dtype == x.dtype for y in results)
        )
        given, named = mapped(rest, Value, lambda value: value.constant)

        def viewed(shape: Shape, strides: Shape) -> list[torch.Tensor]:
            return leaves(
                function(torch.empty_strided(shape, strides, device="meta"), *given, **named), torch.Tensor
            )

        operation: op.Operation
        if word in _PERMUTES:
            steps = layouts.dense_strides(sides := (2,) * len(x.shape), False)
            operation = op.Permute(tuple(map(steps.index, viewed(sides, steps)[0].stride())))
        elif word in _RESHAPES:
            known = {x.shape: results[0].shape}
            operation = op.Reshape(
                lambda s: known.get(s) or tuple(viewed(s, layouts.dense_strides(s, False))[0].shape)
            )
        else:
            # Whether the result still counts as channels-last depends on the remainder.
            self.any_size &= not any(
                type(part) is slice and part.step
                for index in given
                for part in (index if type(index) is tuple else [index])
            )
            operation = op.Slice(
                lambda a: [
                    Array(a.buffer, tuple(t.shape), t.stride(), a.offset + t.storage_offset())
                    for t in viewed(a.shape, a.strides)
                ]
            )
        self._nodes.append(Node(operation, (x,), tuple(results)))
        return True

    def _computed(self, event: Event, y: Value, arguments: Any, keywords: dict[str, Any]) -> None:
        word, x = _word(event), arguments[0] if arguments else None
        if word in _CASTS and x.dtype == y.dtype and x.constant is None:  # type: ignore[union-attr]
            self._emit(op.Permute(tuple(range(len(y.shape)))), arguments[:1], y)
            return
        is_convolution = event.function in lowering.FUNCTIONS
        for value in (y, *(v for v in leaves((arguments, keywords), Value) if v.constant is None or v.shape)):
            is_here = value.constant is None or value.constant.device == self._device
            is_filled = 0 not in value.shape or is_convolution or (word in _CASTS and value is not y)
            _require(value.dtype in DTYPES and 0 < len(value.shape) <= MOST_AXES and is_filled and is_here)
        if is_convolution:
            self._convolution(y, lowering.named_arguments(event.function, arguments, keywords))
        elif word in _CASTS:
            self._emit(op.Copy(), arguments[:1], y)
        elif word in formulas.FORMULAS:
            self._elementwise(y, formulas.FORMULAS[word](*arguments, **keywords))
        else:
            _require(
                not event.writes
                and (word not in ("batch_norm", "instance_norm") or event.function is getattr(F, word))
            )
            _METHODS[re.sub("[123]d$", "", word)](self, y, *arguments, **keywords)

    def _cast(self, x: Value, dtype: str) -> Value:
        _require(x.constant is None)
        return x if x.dtype == dtype else self._emit(op.Copy(), [x], dtype)

    def _constant(self, tensor: torch.Tensor) -> Value:
        return Value(tuple(tensor.shape), "fp32", tensor.stride(), tensor)

    def _elementwise(self, y: Value, formula: Formula) -> None:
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
        _require(inputs)
        self._emit(op.Elementwise(tuple(terms)), inputs, y)

    def _layer(
        self, y: Value, x: Value, weight: Value, bias: Value | None, layer: ConvProblem, **more: Any
    ) -> Value:
        _require(
            weight.constant is not None
            and (bias is None or (bias.constant is not None and bias.shape == (layer.k,)))
        )
        w = self._filters.setdefault(weight.origin, weight.constant)
        shift = None if bias is None else self._values(bias.constant)
        filters, order = op.Filters(w, weight.shape, weight.origin, None, shift), tuple(range(len(x.shape)))
        layer = layer.replace(constant_weights=True)
        convolution = op.Convolution(
            name=self._event.layer or "", layer=layer, filters=filters, order=order, **more
        )
        return self._emit(convolution, [self._cast(x, y.dtype)], y if len(y.shape) == len(order) else y.dtype)

    def _convolution(self, y: Value, given: dict[str, Any]) -> None:
        x, weight, event = given["input"], given["weight"], self._event
        _require(weight.constant is not None)
        if len(x.shape) < len(weight.shape):
            x = self._emit(op.Reshape(lambda shape: (1, *shape)), [x], x.dtype)
        dtype = TORCH_TYPES[y.dtype]
        geometry, extra = lowering.geometry_of(
            event.function, x.shape, weight.shape, None, dtype, *lowering.settings(given)
        )
        padded = (*x.shape[:2], *map(sum, zip(x.shape[2:], extra, strict=True)))
        layer = lowering.problem_of(padded, weight.shape, dtype, geometry)
        layer = layer.replace(size=x.shape[2:], pad_end=list(map(sum, zip(geometry.pad, extra, strict=True))))
        # In 3D, PyTorch keeps channels last only from some size on.
        self.any_size &= len(x.shape) < 5 or all(order_of(v.strides)[-1] != 1 for v in (x, weight))
        made = self._layer(y, x, weight, given["bias"], layer, exact=has_small_integers(weight.constant))
        if made is not y:
            self._emit(op.Reshape(lambda shape: shape[1:]), [made], y)

    def _linear(self, y: Value, input: Value, weight: Value, bias: Value | None = None) -> None:
        # On a card, PyTorch's products in fp32 follow a setting of their own.
        _require(self._device.type == "cpu" or y.dtype != "fp32")
        k, c = weight.shape
        layer = ConvProblem(n=1, c=c, k=k, size=(1, 1), filter=1, dtype=y.dtype, layout="NHWC")
        self._layer(y, input, weight, bias, layer, linear=True)

    def _batch_norm(self, y: Value, input: Value, *given: Any, **named: Any) -> None:
        names = ("running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
        named = (
            {"weight": None, "bias": None, "training": False, "eps": 1e-5}
            | dict(zip(names, given, strict=False))
            | named
        )
        _require(not named["training"])
        mean, variance, gain, shift = (named[name] and named[name].constant.float() for name in names[:4])
        scale = torch.rsqrt(variance + named["eps"]) * (1 if gain is None else gain)
        shift = (0 if shift is None else shift) - mean * scale
        a, b = (self._constant(t.view(-1, *[1] * (len(y.shape) - 2))) for t in (scale, shift))
        self._elementwise(y, formulas.of("add", formulas.of("mul", input, a), b))

    def _prelu(self, y: Value, input: Value, weight: Value) -> None:
        slopes = self._constant(weight.constant.float().reshape(-1, *[1] * (len(y.shape) - 2)))
        self._elementwise(y, formulas.of("prelu", input, slopes))

    def _norm(self, y: Value, x: Value, weight: Value | None, bias: Value | None, **fields: Any) -> None:
        factors = []
        if present := weight or bias:
            ones = torch.ones_like(present.constant, dtype=torch.float32)
            factors = [
                weight.constant.float() if weight else ones,
                bias.constant.float() if bias else 0 * ones,
            ]
        self._emit(
            op.Norm(**fields), [self._cast(x, y.dtype), *[self._constant(t.flatten()) for t in factors]], y
        )

    def _layer_norm(
        self,
        y: Value,
        input: Value,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> None:
        input.read_sides |= dict(list(enumerate(input.shape))[-len(normalized_shape) :])
        self._norm(y, input, weight, bias, axes=len(normalized_shape), eps=eps)

    def _rms_norm(
        self, y: Value, input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> None:
        input.read_sides |= dict(list(enumerate(input.shape))[-len(normalized_shape) :])
        self._norm(y, input, weight, None, axes=len(normalized_shape), eps=float(eps), centred=False)

    def _group_norm(
        self, y: Value, input: Value, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> None:
        self._norm(y, input, weight, bias, groups=num_groups, eps=eps)

    def _instance_norm(self, y: Value, input: Value, **named: Any) -> None:
        _require(named["use_input_stats"])
        input.read_sides[1] = input.shape[1]
        self._group_norm(y, input, input.shape[1], named["weight"], named["bias"], named["eps"])

    def _pool(self, y: Value, x: Value, window: Any, stride: Any, pad: Any, **fields: Any) -> None:
        rank = int(self._event.name[-2])
        _require(len(x.shape) == rank + 2)
        window, stride, pad = (per_axis(value, rank) for value in (window, stride or window, pad))
        self._emit(op.Pool(window=window, stride=stride, pad=pad, **fields), [self._cast(x, y.dtype)], y)

    def _max_pool(
        self, y: Value, input: Value, kernel_size: Any, stride: Any = None, padding: Any = 0,
        dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
    ) -> None:  # fmt: skip
        _require(set(leaves(dilation, int)) == {1})
        self._pool(y, input, kernel_size, stride, padding, mode="max", ceil_mode=ceil_mode)

    def _avg_pool(
        self, y: Value, input: Value, kernel_size: Any, stride: Any = None, padding: Any = 0,
        ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Any = None,
    ) -> None:  # fmt: skip
        _require(divisor_override is None)
        self._pool(
            y,
            input,
            kernel_size,
            stride,
            padding,
            mode="avg",
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
        )

    def _adaptive_pool(self, y: Value, input: Value, output_size: Any, return_indices: bool = False) -> None:
        rank, name = int(self._event.name[-2]), self._event.name
        _require(set(per_axis(output_size, rank)) == {1})
        self._reduce("max" if "max" in name else "mean", y, input, range(-rank, 0), True)

    def _reduce(self, how: str, y: Value, input: Value, dim: Any, keepdim: bool = False) -> None:
        axes = sorted(axis % len(input.shape) for axis in ([dim] if isinstance(dim, int) else dim))
        _require(axes)
        self._emit(op.Reduce(how, tuple(axes), keepdim), [self._cast(input, y.dtype)], y)

    def _interpolate(
        self, y: Value, input: Value, size: Any, scale_factor: Any, mode: str, **named: Any
    ) -> None:
        _require(not named["antialias"] and mode in ("nearest", "linear", "bilinear", "trilinear"))
        rank, corners = len(y.shape) - 2, bool(named["align_corners"])
        factors = () if scale_factor is None else per_axis(scale_factor, rank)
        _require(not leaves(size, Value) and all(factor == int(factor) for factor in factors))
        to = {"factors": tuple(map(int, factors))} if factors else {"size": y.shape[2:]}
        resize = op.Resize(mode="nearest" if mode == "nearest" else "linear", align_corners=corners, **to)
        self._emit(resize, [self._cast(input, y.dtype)], y)

    def _cat(self, y: Value, tensors: Sequence[Value], dim: int = 0) -> None:
        _require(
            len(tensors) <= MOST_INPUTS
            and all((t.dtype, len(t.shape)) == (y.dtype, len(y.shape)) for t in tensors)
        )
        self._emit(op.Concat(dim % len(y.shape)), tensors, y)

    def _pad(
        self, y: Value, input: Value, pad: Sequence[int], mode: str = "constant", value: Any = None
    ) -> None:
        pad = mapped(pad, Value, lambda side: side.constant.item())
        _require(
            mode != "circular"
            and all(type(side) is int and side >= 0 for side in pad)
            and input.dtype == y.dtype
        )
        pairs = [(0, 0)] * (len(y.shape) - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
        _require(value == value)
        self._emit(op.Copy(tuple(pairs), mode, float(value or 0)), [self._cast(input, y.dtype)], y)


def _reduction(how: str) -> Callable[..., None]:
    return lambda self, *arguments, **keywords: self._reduce(how, *arguments, **keywords)


_NAMED = (
    "linear batch_norm prelu layer_norm rms_norm group_norm instance_norm max_pool avg_pool interpolate pad"
)
_METHODS: dict[str, Callable[..., None]] = {
    **{name: getattr(Vocabulary, f"_{name}") for name in _NAMED.split()},
    **dict.fromkeys(("cat", "concat"), Vocabulary._cat),
    **dict.fromkeys(("adaptive_avg_pool", "adaptive_max_pool"), Vocabulary._adaptive_pool),
    **{name: _reduction(how) for name, how in (("mean", "mean"), ("sum", "sum"), ("amax", "max"))},
}
