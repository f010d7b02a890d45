"""Convolutions as rocBLAS calls. In each direction at most one of them applies."""

from __future__ import annotations

import miopen_py as mi
from solvers.rocm import needs
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import FLOAT8, Case, aligned
from solvers.rocm.needs import Need

FIXED_CEILING = 7_287_183_769
_SHARE_OF_MEMORY = 0.85

# By direction and shape: the WTI, then its factors for a batch and for groups.
_WTI = {
    ("fwd", "1x1"): (0.9, 0.9, 0.95),
    ("fwd", "strided 1x1"): (0.441, 1, 0.95),
    ("fwd", "other"): (0.36, 0.72, 0.95),
    ("int8", "1x1"): (0.63, 0.81, 1),
    ("int8", "strided 1x1"): (0.3087, 1, 0.95),
    ("int8", "other"): (0.252, 0.648, 0.95),
    ("bwd", "1x1"): (0.9, 0.95, 1),
    ("bwd", "strided 1x1"): (0.41895, 1, 0.95),
    ("bwd", "other"): (0.36, 0.72, 0.95),
    ("wrw", "1x1"): (0.63, 0.9, 0.9),
    ("wrw", "strided 1x1"): (0.252, 0.72, 0.95),
    ("wrw", "other"): (0.252, 0.72, 0.95),
}


def _shape(case: Case) -> str:
    if case.unpadded_1x1 and case.unit_stride:
        return "1x1"
    return "strided 1x1" if case.unpadded_1x1 and case.stride == (2, 2) else "other"


def _forward_int8(case: Case) -> bool:
    return case.direction == "fwd" and case.x.type == "INT8"


def _columns(case: Case) -> int:
    """The bytes of one unfolded image."""
    return case.c * case.w.area * case.y.area * case.x.item


def _point_output(case: Case) -> bool:
    """Whether each image is one patch, which makes the convolution one plain product."""
    since = (7, 14) if (case.rank, case.direction) == (3, "fwd") else (10, 1)
    if case.gpu.release.rocm < since or case.direction == "wrw" or _forward_int8(case):
        return False
    patch = case.y.area == case.groups == max(case.dilation) == 1 and case.stride == case.filter
    return patch and not any(case.pad) and (case.direction == "bwd" or case.x.sides == case.filter)


def _in_place(case: Case) -> bool:
    return _point_output(case) and case.x.sides == case.filter


def _unfolding(case: Case) -> int:
    if _point_output(case):
        return 0 if _in_place(case) else case.n * _columns(case)
    if (case.direction, case.type) == ("wrw", "BF16") and case.n > 1 and case.gpu.release.rocm >= (7, 13):
        return aligned(_columns(case)) + 4 * case.w.elements
    return _columns(case) * (2 if _forward_int8(case) else 1)


def _transposing(case: Case) -> int:
    subsampled = case.n * case.c * case.y.area * case.x.item
    return subsampled * (2 if _forward_int8(case) else 1) + case.y.nbytes


def _casts_suit(case: Case) -> bool:
    if case.direction == "wrw":
        return bool(case.x.cast and case.y.cast) and (case.x.cast == "FP8" or case.y.cast == "BF8")
    return case.source.cast in FLOAT8 and case.w.cast in FLOAT8


def _not_taken_by(*earlier: type[MiopenSolver]) -> Need:
    return Need(
        f"a problem that {needs.either(*(solver.name for solver in earlier))} does not take",
        lambda case: all(solver.refusal(case) is not None for solver in earlier),
    )


_TYPES_AND_SIZES = (
    needs.FITS,
    Need("a type that rocBLAS multiplies", lambda case: case.x.type not in ("INT32", "INT64", "FP64")),
    Need("INT32 or FP32 output from INT8", lambda case: not _forward_int8(case) or case.widening_int8),
    Need(
        "gfx942 or gfx950 for FP8 and casts",
        lambda case: not (case.any_cast or case.any_float8) or case.gpu.architecture in ("gfx942", "gfx950"),
    ),
    Need("both operands cast to 8-bit floats, or none", lambda case: not case.any_cast or _casts_suit(case)),
)
_COMMON = (needs.DEFAULT_LAYOUT, *_TYPES_AND_SIZES)
_REST = (
    Need("the NCHW layout", lambda case: case.default_layout or (case.channels_last and _in_place(case))),
    *_TYPES_AND_SIZES,
)
_1X1 = Need("a 1x1 filter with pad 0 and stride 1", lambda case: _shape(case) == "1x1")
_STRIDED_1X1 = Need("a 2D 1x1 filter with pad 0 and stride 2", lambda case: _shape(case) == "strided 1x1")


class Gemm(MiopenSolver):
    algorithm = "GEMM"
    known_on = ("gfx",)

    twice_in_fp32 = False  # whether its fixed ceiling doubles

    @classmethod
    def ceiling(cls, case: Case) -> int:
        memory = int(_SHARE_OF_MEMORY * case.gpu.card.gigabytes * 2**30)
        fixed = FIXED_CEILING * (2 if cls.twice_in_fp32 and case.type == "FP32" else 1)
        return min(memory, fixed) if case.gpu.release.gemm_ceiling else memory

    @classmethod
    def refusal(cls, case: Case, guessing: bool = True) -> mi.Refusal | None:
        if (refusal := super().refusal(case, guessing)) is not None:
            return refusal
        needed, ceiling = cls().workspace(case), cls.ceiling(case)
        # The card's memory is only assumed, and a record shows that it was enough.
        if needed <= ceiling or not (guessing or case.gpu.release.gemm_ceiling):
            return None
        return mi.Refusal(f"needs a workspace of at most {ceiling} bytes, not {needed}")

    @classmethod
    def fits_but_for_its_ceiling(cls, case: Case) -> bool:
        return super().refusal(case) is None

    def wti(self, case: Case) -> float:
        """It follows the shape, whichever solver took the problem."""
        if _point_output(case) and _shape(case) != "1x1":
            return 0.9 * (0.95 if case.n > 1 else 1) * (1 if _in_place(case) else 0.4)
        int8 = _forward_int8(case)
        wti, batched, grouped = _WTI["int8" if int8 else case.direction, _shape(case)]
        converted = 0.95 if int8 and case.y.type == "FP32" else 1
        return wti * (batched if case.n > 1 else 1) * (grouped if case.groups > 1 else 1) * converted


class _Transposing(Gemm):
    def workspace(self, case: Case) -> int:
        return _transposing(case)


class _Unfolding(Gemm):
    def workspace(self, case: Case) -> int:
        return _unfolding(case)


class GemmFwd1x1_0_1(Gemm):
    id = 88
    needs = (needs.FORWARD, _1X1, *_COMMON, Need("a type other than INT8", lambda c: not _forward_int8(c)))


class GemmFwd1x1_0_1_int8(Gemm):
    id = 89
    needs = (
        needs.FORWARD,
        Need("INT8", _forward_int8),
        _1X1,
        *_COMMON,
        needs.UNGROUPED,
        needs.NO_CASTS,
    )

    def workspace(self, case: Case) -> int:
        return _columns(case)


class GemmFwd1x1_0_2(_Transposing):
    id = 90
    needs = (needs.FORWARD, _STRIDED_1X1, *_COMMON)


class GemmFwdRest(_Unfolding):
    id = 91
    twice_in_fp32 = True
    needs = (
        needs.FORWARD,
        *_REST,
        _not_taken_by(GemmFwd1x1_0_1, GemmFwd1x1_0_1_int8, GemmFwd1x1_0_2),
    )


class GemmBwd1x1_stride2(_Transposing):
    id = 95
    needs = (needs.BACKWARD, _STRIDED_1X1, *_COMMON)


class GemmBwd1x1_stride1(Gemm):
    id = 96
    needs = (needs.BACKWARD, _1X1, *_COMMON)


class GemmBwdRest(_Unfolding):
    id = 97
    twice_in_fp32 = True
    needs = (needs.BACKWARD, *_REST, _not_taken_by(GemmBwd1x1_stride1, GemmBwd1x1_stride2))


class GemmWrw1x1_stride1(Gemm):
    id = 101
    needs = (needs.WEIGHTS, _1X1, *_COMMON)


class GemmWrwUniversal(_Unfolding):
    id = 102
    needs = (needs.WEIGHTS, *_COMMON, _not_taken_by(GemmWrw1x1_stride1))


SOLVERS = (
    GemmFwd1x1_0_1,
    GemmFwd1x1_0_1_int8,
    GemmFwd1x1_0_2,
    GemmFwdRest,
    GemmBwd1x1_stride2,
    GemmBwd1x1_stride1,
    GemmBwdRest,
    GemmWrw1x1_stride1,
    GemmWrwUniversal,
)
