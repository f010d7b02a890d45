"""`convolve`: a convolution of arrays in one call."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

from miopen_py.api import find_convolution, resolve_handle
from miopen_py.contracts import fields
from miopen_py.contracts.dtypes import numpy_dtype
from miopen_py.contracts.host import HostRuntime
from miopen_py.errors import BadOperand
from miopen_py.handle import Handle
from miopen_py.problems.conv.problem import LAYOUTS, Axes, ConvProblem

_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int8": "int8"}
_DLPACK_CARDS = (2, 10)  # CUDA and ROCm


def convolve(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Axes = 1,
    pad: Axes | str = 0,
    pad_end: Axes | None = None,
    dilation: Axes = 1,
    groups: int = 1,
    transposed: bool = False,
    output_pad: Axes = 0,
    layout: str = "NCHW",
    activation: str | None = None,
    handle: Handle | None = None,
) -> Any:
    """`activation(convolution(x, w) + bias)`, by the solver that `find_convolution` picks.

    Takes NumPy arrays, torch tensors and other DLPack arrays. Returns a tensor if `x` is one, and
    otherwise a NumPy array. It computes no gradients.
    """
    given = {"x": x, "w": w} | ({} if bias is None else {"bias": bias})
    arrays = {name: _imported(name, array) for name, array in given.items()}
    geometry = {"stride": stride, "pad": pad, "pad_end": pad_end, "dilation": dilation}
    problem = _problem(
        arrays["x"], arrays["w"], layout, groups, transposed, output_pad=output_pad, **geometry
    )
    if bias is not None or activation is not None:
        problem = problem.fuse(bias=bias is not None, activation=activation)

    card = getattr(arrays["x"], "is_cuda", False)
    handle = _card_handle(arrays["x"].device.index) if handle is None and card else resolve_handle(handle)
    runtime = handle.target.runtime
    solution = find_convolution(problem, handle)
    is_host = isinstance(runtime, HostRuntime)
    operands = {
        name: _on_host(name, each) if is_host else _on_card(runtime, each) for name, each in arrays.items()
    }
    result = solution(operands.pop("x"), operands.pop("w"), **operands)
    if not _is_tensor(x):
        return runtime.download(result)
    return _without_gradient(_as_tensor(result) if is_host else result.to(x.device), given)


def _problem(x: Any, w: Any, layout: str, groups: int, transposed: bool, **geometry: Any) -> ConvProblem:
    if not 3 <= x.ndim == w.ndim <= 5:
        raise BadOperand(
            "x and w must both have 3, 4 or 5 axes: batch or filters, channels, and 1 to 3 sides; "
            f"their shapes are {tuple(x.shape)} and {tuple(w.shape)}"
        )
    if (type_name := _type_name(x)) not in _DTYPES:
        raise BadOperand(f"x must have one of the types {', '.join(_DTYPES)}, not {type_name}")
    if LAYOUTS[fields.choice("layout", layout, LAYOUTS)] == "NHWC":
        (n, *size, c), (outer, *sides, inner) = x.shape, w.shape
    else:
        (n, c, *size), (outer, inner, *sides) = x.shape, w.shape
    inner *= fields.integer("groups", groups, 1)
    read, written = (outer, inner) if fields.flag("transposed", transposed) else (inner, outer)
    if read != c:
        raise BadOperand(
            f"x of shape {tuple(x.shape)} has {c} channels in layout {layout}, "
            f"but w of shape {tuple(w.shape)} takes {read} with groups={groups}"
        )
    return ConvProblem(
        n=n, c=c, k=written, size=size, filter=sides, groups=groups, transposed=transposed,
        dtype=_DTYPES[type_name], layout=layout, **geometry,
    )  # fmt: skip


@cache
def _card_handle(index: int) -> Handle:
    return Handle(f"gpu:{index}")


def _is_tensor(array: Any) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _type_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def _imported(name: str, array: Any) -> Any:
    """As a NumPy array or a tensor, without a copy."""
    if isinstance(array, np.ndarray):
        return array
    if _is_tensor(array):
        return array.detach().resolve_neg()
    if not hasattr(array, "__dlpack__"):
        raise BadOperand(
            f"{name} must be a NumPy array, a tensor or a DLPack array, not {type(array).__name__}"
        )
    if array.__dlpack_device__()[0] in _DLPACK_CARDS:
        import torch

        return torch.from_dlpack(array)
    # NumPy's side of DLPack lacks bf16, which libraries such as JAX give through `__array__`.
    return np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array)


def _on_host(name: str, array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    torch = sys.modules["torch"]
    if not array.is_cpu or array.layout != torch.strided or _type_name(array) not in _DTYPES:
        raise BadOperand(
            f"{name} must be a dense tensor on the CPU, of one of the types {', '.join(_DTYPES)}; "
            f"it is {array.layout}, {_type_name(array)} and on {array.device}"
        )
    # `Tensor.numpy` would forbid ever resizing the tensor.
    bits = array.view(torch.int16) if array.dtype == torch.bfloat16 else array
    return np.from_dlpack(bits).view(numpy_dtype(_DTYPES[_type_name(array)]))


def _on_card(runtime: Any, array: Any) -> Any:
    return runtime.upload(array) if isinstance(array, np.ndarray) else array


def _as_tensor(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _without_gradient(result: Any, given: dict[str, Any]) -> Any:
    """A result that refuses `backward`, rather than cutting the graph without a word."""
    tracked = [array for array in given.values() if _is_tensor(array) and array.requires_grad]
    return _refusal().apply([result], *tracked) if tracked else result


@cache
def _refusal() -> Any:
    import torch

    class Convolve(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, results: list[Any], *tracked: Any) -> Any:
            return results[0]

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            raise BadOperand("convolve computes no gradients; train through miopen_py.torch.optimize")

    return Convolve
