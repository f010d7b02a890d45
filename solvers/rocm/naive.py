"""The reference kernels, which take whatever nothing else does."""

from __future__ import annotations

import miopen_py as mi
from solvers.rocm import needs
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import FLOAT8, Case
from solvers.rocm.needs import Need


def _type_suits(case: Case) -> bool:
    forward_int8 = case.direction == "fwd" and case.widening_int8
    return case.type in ("FP32", "FP16", "BF16") or case.any_float8 or forward_int8


def _casts_suit(case: Case) -> bool:
    other = case.y if case.direction == "wrw" else case.w
    return not case.any_cast or (case.x.cast in FLOAT8 and other.cast in FLOAT8)


_COMMON = (
    needs.EITHER_LAYOUT,
    Need("FP32, FP16, BF16, 8-bit floats, or forward INT8 with INT32 or FP32 output", _type_suits),
    Need("x and the other operand cast to 8-bit floats, or none", _casts_suit),
)


class _Naive(MiopenSolver):
    algorithm = "Direct"
    known_on = ("gfx",)

    def wti(self, case: Case) -> float:
        return mi.WTI_NAIVE


class ConvDirectNaiveConvFwd(_Naive):
    id = 85
    switch = "CONV_DIRECT_NAIVE_CONV_FWD"
    needs = (needs.FORWARD, *_COMMON)


class ConvDirectNaiveConvBwd(_Naive):
    id = 86
    switch = "CONV_DIRECT_NAIVE_CONV_BWD"
    needs = (needs.BACKWARD, *_COMMON)


class ConvDirectNaiveConvWrw(_Naive):
    id = 87
    switch = "CONV_DIRECT_NAIVE_CONV_WRW"
    needs = (needs.WEIGHTS, *_COMMON)


SOLVERS = (ConvDirectNaiveConvFwd, ConvDirectNaiveConvBwd, ConvDirectNaiveConvWrw)
