"""Brings a call of `conv1d` to `conv_transpose3d` into the one form that our problems describe."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from miopen_py.errors import BadProblem
from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.torch.arrays import DTYPES, is_plain
from miopen_py.torch.devices import autocast_type

_ORDINARY = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}
_settings = itemgetter("stride", "dilation", "output_padding", "padding", "groups")

# Function -> (rank, transposed).
FUNCTIONS = {
    getattr(torch, f"conv{kind}{rank}d"): (rank, bool(kind))
    for kind in ("", "_transpose")
    for rank in (1, 2, 3)
}


class Unsupported(Exception):
    """This call is left to PyTorch, which also reports whatever is wrong with it."""


class Geometry(NamedTuple):
    """In the order of `torch.convolution`'s arguments."""

    stride: tuple[int, ...]
    pad: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_pad: tuple[int, ...]
    groups: int


Core = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, Geometry], torch.Tensor]


@lru_cache(maxsize=4096)
def problem_of(
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    dtype: torch.dtype,
    geometry: Geometry,
    channels_last: bool = False,
    direction: str = "fwd",
    bias: bool = False,
) -> ConvProblem:
    """Shapes have PyTorch's order of axes."""
    c, k = (
        (w_shape[0], w_shape[1] * geometry.groups)
        if geometry.transposed
        else (w_shape[1] * geometry.groups, w_shape[0])
    )
    if x_shape[1] != c:
        raise BadProblem(f"the input has {x_shape[1]} channels, and the weights take {c}")
    if dtype not in DTYPES:
        raise BadProblem(f"{dtype} is not supported")
    problem = ConvProblem(
        n=x_shape[0],
        c=c,
        k=k,
        size=x_shape[2:],
        filter=w_shape[2:],
        dtype=DTYPES[dtype],
        layout="NHWC" if channels_last else "NCHW",
        direction=direction,
        **geometry._asdict(),
    )
    return problem.fuse(bias=True) if bias else problem


def named_arguments(function: Any, arguments: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    return {
        **_DEFAULTS,
        **dict(zip(_TRANSPOSED if FUNCTIONS[function][1] else _ORDINARY, arguments, strict=False)),
        **keywords,
    }


def settings(given: dict[str, Any]) -> list[Any]:
    return [tuple(value) if isinstance(value, list) else value for value in _settings(given)]


def lower(function: Any, given: dict[str, Any], core: Core) -> torch.Tensor:
    """Applies autocast, a batch axis and "same" padding around `core`; or raises `Unsupported` first."""
    x, w, bias = given["input"], given["weight"], given["bias"]
    dtype = _common_dtype([x, w] if bias is None else [x, w, bias])
    geometry, extra = geometry_of(
        function, x.shape, w.shape, None if bias is None else bias.shape, dtype, *settings(given)
    )
    if not (batched := x.dim() == w.dim()):
        x = x.unsqueeze(0)
    if any(extra):
        x = F.pad(x, [side for more in reversed(extra) for side in (0, more)])
    x, w, bias = [t if t is None or t.dtype == dtype else t.to(dtype) for t in (x, w, bias)]
    y = core(x, w, bias, geometry)
    return y if batched else y.squeeze(0)


@lru_cache(maxsize=4096)
def geometry_of(
    function: Any,
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    bias_shape: Any,
    dtype: torch.dtype,
    *settings: Any,
) -> tuple[Geometry, tuple[int, ...]]:
    """Also the padding that the input needs on its far sides."""
    rank, transposed = FUNCTIONS[function]
    if len(x_shape) not in (rank + 1, rank + 2) or len(w_shape) != rank + 2:
        raise Unsupported("its operands have the wrong number of axes")
    *axes, padding, groups = settings
    stride, dilation, output_pad = (per_axis(value, rank) for value in axes)
    pad, extra = _padding(padding, w_shape[2:], stride, dilation)
    geometry = Geometry(stride, pad, dilation, transposed, output_pad, groups)
    sides = [side + more for side, more in zip(x_shape[-rank:], extra, strict=True)]
    images = x_shape[0] if len(x_shape) == rank + 2 else 1
    try:
        problem = problem_of((images, x_shape[-rank - 1], *sides), w_shape, dtype, geometry)
    except BadProblem as error:
        raise Unsupported(str(error)) from None
    if bias_shape not in (None, (problem.k,)):
        raise Unsupported("its bias has the wrong shape")
    return geometry, extra


def _common_dtype(tensors: list[Any]) -> torch.dtype:
    for tensor in tensors:
        if not is_plain(tensor):
            raise Unsupported(f"an operand is a {type(tensor).__name__} that is not a plain dense tensor")
        if tensor.dtype not in DTYPES:
            raise Unsupported(f"{tensor.dtype} is not supported")
    x, w, last = tensors[0], tensors[1], tensors[-1]
    if not (device := x.device) == w.device == last.device:
        raise Unsupported("its operands are on different devices")
    if (x.is_cuda or x.is_cpu) and (cast := autocast_type(device)) is not None:
        return cast
    if not x.dtype == w.dtype == last.dtype:
        raise Unsupported("its operands have different types")
    return x.dtype


def per_axis(value: Any, rank: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, rank):
        raise Unsupported("an argument has the wrong number of axes")
    return values * rank if len(values) == 1 else values


def _padding(
    padding: Any, filter: Any, stride: Any, dilation: Any
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The padding of both sides, and what "same" adds to the far side of an even filter."""
    none = (0,) * len(filter)
    if not isinstance(padding, str):
        return per_axis(padding, len(filter)), none
    if padding == "valid":
        return none, none
    if padding != "same" or set(stride) != {1}:
        raise Unsupported(f"the padding {padding!r} is not valid here")
    totals = [step * (side - 1) for side, step in zip(filter, dilation, strict=True)]
    return tuple(total // 2 for total in totals), tuple(total % 2 for total in totals)
