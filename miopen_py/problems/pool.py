"""Maximum and average pooling, as PyTorch defines them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.cached import cached
from miopen_py.contracts.problem import Operand
from miopen_py.errors import BadProblem
from miopen_py.problems import operation, spelling


@attrs.frozen(kw_only=True, cache_hash=True)
class PoolProblem(operation.OperationProblem):
    """`x` is (n, *size, c) and `y` is (n, *out_size, c). A NaN is the maximum of its window."""

    n: int = operation.count_field("n")
    c: int = operation.count_field("c")
    size: tuple[int, ...] = operation.counts_field("size", 3)
    window: tuple[int, ...] = operation.counts_field("window", 3)
    stride: tuple[int, ...] = operation.counts_field("stride", 3)
    pad: tuple[int, ...] = operation.counts_field("pad", 3, least=0)
    mode: str = operation.choice_field("mode", "max", "avg")
    ceil_mode: bool = operation.flag_field("ceil_mode", False)
    count_include_pad: bool = operation.flag_field("count_include_pad", True)
    dtype: str = operation.choice_field("dtype", *operation.DTYPES)

    key_prefix = "pool-"
    _words = (
        ("mode", "", spelling.WORD),
        ("n", "n", spelling.INTEGER),
        ("size", "", spelling.INTEGERS),
        ("c", "c", spelling.INTEGER),
        ("window", "w", spelling.INTEGERS),
        ("stride", "s", spelling.INTEGERS),
        ("pad", "p", spelling.INTEGERS),
        ("ceil_mode", "ceil", spelling.FLAG),
        ("count_include_pad", "countpad", spelling.FLAG),
        ("dtype", "", spelling.WORD),
    )

    def __attrs_post_init__(self) -> None:
        if not len(self.size) == len(self.window) == len(self.stride) == len(self.pad):
            raise BadProblem(f"window, stride and pad must each have {len(self.size)} numbers, as size has")
        if any(2 * pad > window for pad, window in zip(self.pad, self.window, strict=True)):
            raise BadProblem(f"the pad {self.pad} is more than half of the window {self.window}")
        if min(self.out_size) < 1:
            raise BadProblem(f"the window {self.window} is larger than the size {self.size} with its pad")
        operation.check_size((self.n, *self.size, self.c), self.y_shape, self.window)

    @cached
    def out_size(self) -> tuple[int, ...]:
        sides = []
        for size, window, stride, pad in zip(self.size, self.window, self.stride, self.pad, strict=True):
            last = (size + 2 * pad - window + (stride - 1) * self.ceil_mode) // stride
            sides.append(last + (last * stride < size + pad))  # no window starts in the far pad
        return tuple(sides)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.n, *self.out_size, self.c)

    def _read_operands(self) -> list[Operand]:
        return [Operand("x", (self.n, *self.size, self.c), self.dtype)]

    @property
    def flops(self) -> int:
        return math.prod(self.y_shape) * math.prod(self.window)

    @property
    def _exact(self) -> bool:
        return self.mode == "max"

    @property
    def _reads_per_value(self) -> int:
        return math.prod(self.window)

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        image, *pixel, channel = position
        size, stride, pad = (np.array(values)[:, None] for values in (self.size, self.stride, self.pad))
        corner = np.array(pixel) * stride - pad
        result, counted = np.full(len(image), -np.inf if self.mode == "max" else 0.0), np.zeros(len(image))
        for tap in itertools.product(*map(range, self.window)):
            source = corner + np.array(tap)[:, None]
            inside = ((source >= 0) & (source < size)).all(0)
            values = inputs["x"][image[inside], *source[:, inside], channel[inside]].astype(np.float64)
            result[inside] = (np.maximum if self.mode == "max" else np.add)(result[inside], values)
            counted += (source < size + pad).all(0) if self.count_include_pad else inside
        return result if self.mode == "max" else result / counted

    def label(self) -> str:
        size, window, stride = map(operation.shown, (self.size, self.window, self.stride))
        return f"{self.mode} pool {self.dtype} n{self.n} c{self.c} {size} {window}/{stride}"
