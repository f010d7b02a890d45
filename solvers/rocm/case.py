"""One problem on one GPU, in the terms that MIOpen's rules use."""

from __future__ import annotations

import copy
import math
from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import cached
from solvers.rocm.gpus import Gpu

FLOAT8 = ("FP8", "BF8")


class Tensor(NamedTuple):
    type: str
    cast: str
    channels: int
    sides: tuple[int, ...]
    area: int  # the product of the sides
    item: int  # bytes per element
    elements: int
    nbytes: int


class Roles(NamedTuple):
    """A 2D problem as a forward kernel sees it, whatever its direction."""

    n: int
    c: int
    k: int
    filter: tuple[int, ...]
    size: tuple[int, ...]
    out_size: tuple[int, ...]

    @property
    def multiplies(self) -> int:
        """Of one group."""
        return self.n * self.c * self.k * math.prod(self.filter) * math.prod(self.out_size)


class Case:
    """Everything is in forward terms. `type` is empty unless all three tensors share one."""

    def __init__(self, key: mi.KeyFields, gpu: Gpu) -> None:
        self.gpu, self.direction, self.bias = gpu, key.direction, key.bias
        self.n, self.c, self.k, self.groups = key.n, key.c, key.k, key.groups
        self.filter, self.pad, self.stride, self.dilation = key.filter, key.pad, key.stride, key.dilation
        self.rank = len(key.size)
        shapes = [
            (key.n, key.c, key.size),
            (key.k, key.c // key.groups, key.filter),
            (key.n, key.k, key.out_size),
        ]
        self.x, self.w, self.y = self.tensors = [
            _tensor(word, cast, item, *shape)
            for word, cast, item, shape in zip(key.types, key.casts, key.item_sizes, shapes, strict=True)
        ]
        self.type = key.types[0] if len(set(key.types)) == 1 else ""
        self.arithmetic = key.arithmetic or key.types[0]
        self.any_cast = any(key.casts)
        self.any_float8 = any(word in FLOAT8 for word in key.types)
        self.default_layout = set(key.layouts) <= {"NCHW", "NCDHW"}
        self.channels_last = set(key.layouts) <= {"NHWC", "NDHWC"}

    @property
    def source(self) -> Tensor:
        """The tensor that the key calls "in"."""
        return self.x if self.direction == "fwd" else self.y

    @property
    def result(self) -> Tensor:
        return {"fwd": self.y, "bwd": self.x, "wrw": self.w}[self.direction]

    @property
    def unpadded_1x1(self) -> bool:
        return self.w.area == 1 and not any(self.pad)

    @property
    def unit_stride(self) -> bool:
        return max(self.stride) == 1

    @property
    def widening_int8(self) -> bool:
        return self.x.type == self.w.type == "INT8" and self.y.type in ("INT32", "FP32")

    @property
    def alternate_fp16(self) -> bool:
        """Whether MIOpen asks for gfx90a's other FP16 arithmetic, which keeps denormals."""
        return self.type == "FP16" and self.direction in self.gpu.alternate_fp16

    @cached
    def in_default_layout(self) -> Case:
        twin = copy.copy(self)
        twin.default_layout, twin.channels_last = True, False
        return twin

    @cached
    def roles(self) -> Roles:
        c, k = self.c // self.groups, self.k // self.groups
        if self.direction == "fwd":
            return Roles(self.n, c, k, self.filter, self.x.sides, self.y.sides)
        if self.direction == "bwd":
            return Roles(self.n, k, c, self.filter, self.y.sides, self.x.sides)
        return Roles(c, self.n, k, self.y.sides, self.x.sides, self.filter)


class Cases:
    """Every solver is asked about one problem in turn, so the latest case is kept."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._latest: tuple[mi.ConvProblem, Case] | None = None

    def of(self, problem: mi.ConvProblem) -> Case:
        latest = self._latest  # read once: another thread may replace it
        if latest is None or latest[0] is not problem:
            latest = self._latest = problem, Case(mi.KeyFields.of(problem), self._gpu)
        return latest[1]


def case_of(ctx: mi.Context, problem: mi.ConvProblem) -> Case:
    return ctx.target.cases.of(problem)


def _tensor(word: str, cast: str, item: int, outer: int, channels: int, sides: tuple[int, ...]) -> Tensor:
    area = math.prod(sides)
    elements = outer * channels * area
    return Tensor(word, cast, channels, sides, area, item, elements, elements * item)


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, 256) * 256


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
