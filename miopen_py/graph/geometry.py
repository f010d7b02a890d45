"""The problem of a convolution that is described as PyTorch's functions describe it."""

from __future__ import annotations

from typing import Any, NamedTuple

from miopen_py.errors import BadProblem
from miopen_py.problems.conv.problem import ConvProblem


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


def problem_of(
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    dtype: str,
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
    problem = ConvProblem(
        n=x_shape[0],
        c=c,
        k=k,
        size=x_shape[2:],
        filter=w_shape[2:],
        dtype=dtype,
        layout="NHWC" if channels_last else "NCHW",
        direction=direction,
        **geometry._asdict(),
    )
    return problem.fuse(bias=True) if bias else problem


def geometry_of(
    rank: int,
    transposed: bool,
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    bias_shape: Any,
    dtype: str,
    *settings: Any,
) -> tuple[Geometry, tuple[int, ...]]:
    """Also the padding that the input needs on its far sides."""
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
