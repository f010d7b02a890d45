"""The PyTorch functions that have a typed operation. All else is opaque."""

from __future__ import annotations

import re
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from miopen_py.errors import BadProblem, reraise_interruption
from miopen_py.graph import operations as op
from miopen_py.graph.arrays import Array, Shape, order_of
from miopen_py.graph.emitter import Emitter, require
from miopen_py.graph.framework import Framework
from miopen_py.graph.nodes import Node, Value
from miopen_py.graph.recording import Event, Ref, leaves, mapped
from miopen_py.problems.operation import DTYPES
from miopen_py.problems.view import MOST_AXES
from miopen_py.torch import devices, layouts, lowering
from miopen_py.torch.arrays import TORCH_TYPES
from miopen_py.torch.capture import formulas
from miopen_py.torch.layers import Layers, has_small_integers
from miopen_py.torch.lowering import Unsupported, per_axis

_NOT_TYPED = (Unsupported, BadProblem, op.Unfit, TypeError, ValueError, LookupError, AttributeError)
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


def _autocast(device: str, dtype: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    with torch.autocast(device, dtype, dtype is not None):
        return function(*arguments, **keywords)


class Vocabulary:
    """Each private method that is named after a function takes its result, and then its own arguments."""

    def __init__(self, layers: Layers, filters: MutableMapping[Any, Any], framework: Framework) -> None:
        """`filters` has the weights that other recordings computed, by their origin."""
        self._layers, self._filters, self._device = layers, filters, devices.device_of(framework.handle)
        self._framework, self.any_size = framework, True

    def runner(self, event: Event, is_folded: bool) -> Callable[..., tuple[Any, list[Any]]]:
        function, fill, dtype = event.function, event.filler(), event.autocast
        if function in lowering.FUNCTIONS and not is_folded:
            convolve = partial(self._layers.convolve, event.layer or "", _VARYING_WEIGHTS, function)
            function = lambda *arguments, **keywords: convolve(arguments, keywords, True)  # noqa: E731
        if dtype != devices.autocast_type(self._device):
            function = partial(_autocast, self._device.type, dtype, function)

        def call(*tensors: torch.Tensor) -> tuple[Any, list[Any]]:
            arguments, keywords = fill(tensors)
            result = function(*arguments, **keywords)
            return result, [result] if type(result) is torch.Tensor else leaves(result, torch.Tensor)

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
        self._event, self._out = event, Emitter(self._framework, self._filters, event.layer or "")
        values = dict(zip(event.reads, inputs, strict=True))
        arguments, keywords = mapped((event.arguments, event.keywords), Ref, values.get)
        keywords = {name: value for name, value in keywords.items() if name != "out" or value is not None}
        try:
            if not self._as_view(event, arguments, keywords, results, is_view):
                (y,) = results
                self._computed(event, y, arguments, keywords)
            last = self._out.nodes[-1]
            require(last.operation.shape([value.shape for value in last.inputs]) in (None, results[0].shape))
        except _NOT_TYPED as error:
            reraise_interruption(error)
            return []
        return self._out.nodes

    def _as_view(
        self, event: Event, arguments: Any, keywords: dict[str, Any], results: list[Value], is_view: bool
    ) -> bool:
        word, function = _word(event), event.function
        if event.writes or not (word in _PERMUTES or word in _RESHAPES or (word in _SLICES and is_view)):
            return False
        x, rest = arguments[0], (arguments[1:], keywords)
        require(
            all(v.constant is not None for v in leaves(rest, Value))
            and all(y.dtype == x.dtype for y in results)
        )
        given, named = mapped(rest, Value, lambda value: value.constant)

        def viewed(shape: Shape, strides: Shape) -> list[torch.Tensor]:
            return leaves(
                function(torch.empty_strided(shape, strides, device="meta"), *given, **named), torch.Tensor
            )

        index = given[0] if word == "getitem" and type(given[0]) is tuple else ()
        if index and results[0].shape == x.shape and all(type(part) is slice for part in index):
            self._out.unchanged(results[0], x, [a for a, part in enumerate(index) if part != slice(None)])
            return True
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
        self._out.nodes.append(Node(operation, (x,), tuple(results)))
        return True

    def _computed(self, event: Event, y: Value, arguments: Any, keywords: dict[str, Any]) -> None:
        word, x = _word(event), arguments[0] if arguments else None
        if word in _CASTS and x.dtype == y.dtype and x.constant is None:  # type: ignore[union-attr]
            self._out.emit(op.Permute(tuple(range(len(y.shape)))), arguments[:1], y)
            return
        is_convolution = event.function in lowering.FUNCTIONS
        for value in (y, *(v for v in leaves((arguments, keywords), Value) if v.constant is None or v.shape)):
            is_here = value.constant is None or value.constant.device == self._device
            is_filled = 0 not in value.shape or is_convolution or (word in _CASTS and value is not y)
            require(value.dtype in DTYPES and 0 < len(value.shape) <= MOST_AXES and is_filled and is_here)
        if is_convolution:
            self._convolution(y, lowering.named_arguments(event.function, arguments, keywords))
        elif word in _CASTS:
            self._out.emit(op.Copy(), arguments[:1], y)
        elif word in formulas.FORMULAS:
            self._out.elementwise(y, formulas.FORMULAS[word](*arguments, **keywords))
        else:
            require(
                not event.writes
                and (word not in ("batch_norm", "instance_norm") or event.function is getattr(F, word))
            )
            _METHODS[re.sub("[123]d$", "", word)](self, y, *arguments, **keywords)

    def _convolution(self, y: Value, given: dict[str, Any]) -> None:
        x, weight, dtype = given["input"], given["weight"], TORCH_TYPES[y.dtype]
        require(weight.constant is not None)
        shape = (1, *x.shape)[-len(weight.shape) :]
        geometry, extra = lowering.geometry_of(
            self._event.function, shape, weight.shape, None, dtype, *lowering.settings(given)
        )
        padded = (*shape[:2], *map(sum, zip(shape[2:], extra, strict=True)))
        layer = lowering.problem_of(padded, weight.shape, dtype, geometry)
        if any(extra):
            layer = layer.replace(
                size=shape[2:], pad_end=list(map(sum, zip(geometry.pad, extra, strict=True)))
            )
        # In 3D, PyTorch keeps channels last only from some size on.
        self.any_size &= len(shape) < 5 or all(order_of(v.strides)[-1] != 1 for v in (x, weight))
        self._out.convolution(y, x, weight, given["bias"], layer, exact=has_small_integers(weight.constant))

    def _linear(self, y: Value, input: Value, weight: Value, bias: Value | None = None) -> None:
        # On a card, PyTorch's products in fp32 follow a setting of their own.
        require(self._device.type == "cpu" or y.dtype != "fp32")
        self._out.linear(y, input, weight, bias)

    def _batch_norm(
        self, y: Value, input: Value, running_mean: Value, running_var: Value, weight: Any = None,
        bias: Any = None, training: bool = False, momentum: Any = None, eps: float = 1e-5,
    ) -> None:  # fmt: skip
        require(not training)
        self._out.batch_norm(y, input, running_mean, running_var, weight, bias, eps)

    def _prelu(self, y: Value, input: Value, weight: Value) -> None:
        self._out.prelu(y, input, weight)

    def _layer_norm(
        self, y: Value, input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None,
        eps: float = 1e-5,
    ) -> None:  # fmt: skip
        self._out.norm(y, input, weight, bias, axes=len(normalized_shape), eps=eps)

    def _rms_norm(
        self, y: Value, input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> None:
        self._out.norm(y, input, weight, None, axes=len(normalized_shape), eps=float(eps), centred=False)

    def _normalize(self, y: Value, input: Value, p: float = 2, dim: int = 1, eps: float = 1e-12) -> None:
        require(p == 2 and type(dim) is int)
        self._out.normalize(y, input, dim, eps)

    def _group_norm(
        self, y: Value, input: Value, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> None:
        self._out.norm(y, input, weight, bias, groups=num_groups, eps=eps)

    def _instance_norm(self, y: Value, input: Value, **named: Any) -> None:
        require(named["use_input_stats"])
        input.read_sides[1] = input.shape[1]
        self._group_norm(y, input, input.shape[1], named["weight"], named["bias"], named["eps"])

    def _window(self, window: Any, stride: Any, pad: Any) -> dict[str, Shape]:
        given = {"window": window, "stride": stride or window, "pad": pad}
        return {name: per_axis(value, int(self._event.name[-2])) for name, value in given.items()}

    def _max_pool(
        self, y: Value, input: Value, kernel_size: Any, stride: Any = None, padding: Any = 0,
        dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
    ) -> None:  # fmt: skip
        require(set(leaves(dilation, int)) == {1})
        self._out.pool(
            y, input, mode="max", ceil_mode=ceil_mode, **self._window(kernel_size, stride, padding)
        )

    def _avg_pool(
        self, y: Value, input: Value, kernel_size: Any, stride: Any = None, padding: Any = 0,
        ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Any = None,
    ) -> None:  # fmt: skip
        require(divisor_override is None)
        window = self._window(kernel_size, stride, padding)
        self._out.pool(
            y, input, mode="avg", ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window
        )

    def _adaptive_pool(self, y: Value, input: Value, output_size: Any, return_indices: bool = False) -> None:
        rank, name = int(self._event.name[-2]), self._event.name
        require(set(per_axis(output_size, rank)) == {1})
        self._out.reduce(y, input, "max" if "max" in name else "mean", range(-rank, 0), True)

    def _reduce(self, y: Value, input: Value, dim: Any, keepdim: bool = False) -> None:
        how = self._event.name.removeprefix("a")
        self._out.reduce(y, input, how, [dim] if isinstance(dim, int) else dim, keepdim)

    def _interpolate(
        self, y: Value, input: Value, size: Any, scale_factor: Any, mode: str, **named: Any
    ) -> None:
        require(not (named["antialias"] or leaves(size, Value)))
        factors = () if scale_factor is None else per_axis(scale_factor, len(y.shape) - 2)
        mode = "nearest" if mode == "nearest-exact" and factors else mode  # they agree at whole factors
        self._out.resize(y, input, factors, mode=_RESIZES[mode], align_corners=bool(named["align_corners"]))

    def _attention(
        self, y: Value, query: Value, key: Value, value: Value, attn_mask: Any = None, dropout_p: float = 0.0,
        is_causal: bool = False, *, scale: Any = None, enable_gqa: bool = False,
    ) -> None:  # fmt: skip
        require(not (dropout_p or is_causal))
        self._out.attention(y, query, key, value, attn_mask, scale)

    def _shuffle(self, y: Value, input: Value, factor: int) -> None:
        self._out.shuffle(y, input, self._event.name, factor)

    def _matmul(self, y: Value, input: Value, other: Value) -> None:
        self._out.matmul(y, input, other)

    def _softmax(self, y: Value, input: Value, dim: int, dtype: Any = None, _stacklevel: int = 0) -> None:
        self._out.softmax(y, input, dim)

    def _norm(
        self, y: Value, input: Value, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
    ) -> None:
        require(p == 2 and self._event.function in (torch.norm, torch.Tensor.norm))
        self._out.length(y, input, [dim] if isinstance(dim, int) else dim, keepdim)

    def _roll(self, y: Value, input: Value, shifts: Any, dims: Any) -> None:
        self._out.roll(y, input, leaves(shifts, int), leaves(dims, int))

    def _cat(self, y: Value, tensors: Sequence[Value], dim: int = 0) -> None:
        self._out.concat(y, tensors, dim)

    def _pad(
        self, y: Value, input: Value, pad: Sequence[int], mode: str = "constant", value: Any = None
    ) -> None:
        require(mode != "circular")
        pad = mapped(pad, Value, lambda side: side.constant.item())
        self._out.pad(y, input, list(zip(pad[-2::-2], pad[::-2], strict=True)), mode, float(value or 0))


_RESIZES = {"nearest": "nearest"} | dict.fromkeys(("linear", "bilinear", "trilinear"), "linear")
_NAMED = (
    "linear batch_norm prelu layer_norm rms_norm group_norm instance_norm max_pool avg_pool interpolate pad"
)
_METHODS: dict[str, Callable[..., None]] = {
    **{name: getattr(Vocabulary, f"_{name}") for name in _NAMED.split()},
    "normalize": Vocabulary._normalize,
    "scaled_dot_product_attention": Vocabulary._attention,
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"), Vocabulary._shuffle),
    **{name: getattr(Vocabulary, f"_{name}") for name in ("matmul", "softmax", "norm", "roll")},
    "bmm": Vocabulary._matmul,
    **dict.fromkeys(("cat", "concat"), Vocabulary._cat),
    **dict.fromkeys(("adaptive_avg_pool", "adaptive_max_pool"), Vocabulary._adaptive_pool),
    **dict.fromkeys(("mean", "sum", "amax"), Vocabulary._reduce),
}
