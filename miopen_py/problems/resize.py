"""Nearest and linear resizing, with PyTorch's index arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts import fields
from miopen_py.contracts.problem import Operand
from miopen_py.errors import BadProblem
from miopen_py.problems import operation, spelling

_LONGEST_SIDE = 2**31 - 1


def _scales(value: Any) -> tuple[float, ...]:
    scales = [fields.real("scales", scale) for scale in operation.sequence("scales", value, 1, 3)]
    if not 0 <= min(scales) <= max(scales) <= _LONGEST_SIDE:
        raise BadProblem(f"scales must be between 0 and {_LONGEST_SIDE}, not {tuple(scales)}")
    return tuple([float(np.float32(scale)) + 0.0 for scale in scales])


@attrs.frozen(kw_only=True, cache_hash=True)
class ResizeProblem(operation.OperationProblem):
    """`x` is (n, *size, c) and `y` is (n, *out_size, c).

    In fp32, output i of an axis lies at the source position `i * scale`; for "linear" without
    `align_corners`, at `max((i + 0.5) * scale - 0.5, 0)`. "nearest" takes the pixel at its floor, and
    "linear" blends that with the next. Both stop at the last pixel.
    """

    n: int = operation.count_field("n")
    c: int = operation.count_field("c")
    size: tuple[int, ...] = operation.counts_field("size", 3)
    out_size: tuple[int, ...] = operation.counts_field("out_size", 3)
    mode: str = operation.choice_field("mode", "nearest", "linear")
    scales: tuple[float, ...] = attrs.field(converter=_scales)
    align_corners: bool = operation.flag_field("align_corners", False)
    dtype: str = operation.choice_field("dtype", *operation.DTYPES)

    key_prefix = "resize-"
    _words = (
        ("mode", "", spelling.WORD),
        ("n", "n", spelling.INTEGER),
        ("size", "", spelling.INTEGERS),
        ("c", "c", spelling.INTEGER),
        ("out_size", "to", spelling.INTEGERS),
        ("scales", "s", spelling.REALS),
        ("align_corners", "corners", spelling.FLAG),
        ("dtype", "", spelling.WORD),
    )

    def __attrs_post_init__(self) -> None:
        if not len(self.size) == len(self.out_size) == len(self.scales):
            raise BadProblem(f"out_size and scales must each have {len(self.size)} numbers, as size has")
        if max(*self.size, *self.out_size) > _LONGEST_SIDE:
            raise BadProblem(f"a side is longer than {_LONGEST_SIDE}: {self.size} to {self.out_size}")
        if self.align_corners and self.mode == "nearest":
            raise BadProblem('align_corners needs mode="linear"')
        operation.check_size((self.n, *self.size, self.c), self.y_shape)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.n, *self.out_size, self.c)

    def _read_operands(self) -> list[Operand]:
        return [Operand("x", (self.n, *self.size, self.c), self.dtype)]

    @property
    def flops(self) -> int:
        return 0 if self._exact else 2 * self._reads_per_value * math.prod(self.y_shape)

    @property
    def _exact(self) -> bool:
        return self.mode == "nearest"

    @property
    def _reads_per_value(self) -> int:
        return 1 if self._exact else 2 ** len(self.size)

    def tolerance(self, accuracy: str, operand: Operand | None = None) -> float:
        """A position's last bit depends on whether its product and sum are fused."""
        return super().tolerance(accuracy) + (0 if self._exact else 2**-22 * sum(self.size))

    def _taps(self, axis: int, index: np.ndarray) -> list[tuple[np.ndarray, Any]]:
        """Source pixels with their weights."""
        scale, last, half = np.float32(self.scales[axis]), self.size[axis] - 1, np.float32(0.5)
        place = index.astype(np.float32)
        from_corner = self.mode == "nearest" or self.align_corners
        place = place * scale if from_corner else np.maximum((place + half) * scale - half, 0)
        first = np.minimum(place.astype(np.int64), last)
        if self.mode == "nearest":
            return [(first, 1.0)]
        weight = np.minimum(place.astype(np.float64) - first, 1)
        return [(first, 1 - weight), (np.minimum(first + 1, last), weight)]

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        image, *pixel, channel = position
        total = np.zeros(len(image))
        for corner in itertools.product(*itertools.starmap(self._taps, enumerate(pixel))):
            source, weights = zip(*corner, strict=True)
            total += math.prod(weights) * inputs["x"][image, *source, channel].astype(np.float64)
        return total

    def label(self) -> str:
        sizes = f"{operation.shown(self.size)}->{operation.shown(self.out_size)}"
        return f"{self.mode} resize {self.dtype} n{self.n} c{self.c} {sizes}"
