"""Convolutions as rocBLAS calls. In each direction at most one of them applies."""

from __future__ import annotations

from solvers.rocm import needs
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import FLOAT8, Case
from solvers.rocm.needs import Need

WORKSPACE_LIMIT = 7_287_183_769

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


def _unfolding(case: Case) -> int:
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
        lambda case: not any(all(need.holds(case) for need in solver.needs) for solver in earlier),
    )


_COMMON = (
    needs.DEFAULT_LAYOUT,
    needs.FITS,
    Need("a type that rocBLAS multiplies", lambda case: case.x.type not in ("INT32", "INT64", "FP64")),
    Need("INT32 or FP32 output from INT8", lambda case: not _forward_int8(case) or case.widening_int8),
    Need(
        "gfx942 for FP8 and casts",
        lambda case: not (case.any_cast or case.any_float8) or case.gpu.architecture == "gfx942",
    ),
    Need("both operands cast to 8-bit floats, or none", lambda case: not case.any_cast or _casts_suit(case)),
)
_1X1 = Need("a 1x1 filter with pad 0 and stride 1", lambda case: _shape(case) == "1x1")
_STRIDED_1X1 = Need("a 2D 1x1 filter with pad 0 and stride 2", lambda case: _shape(case) == "strided 1x1")
_WITHIN = f"a workspace of at most {WORKSPACE_LIMIT} bytes"
_COLUMNS_FIT = Need(_WITHIN, lambda case: _columns(case) <= WORKSPACE_LIMIT)
_TRANSPOSING_FITS = Need(_WITHIN, lambda case: _transposing(case) <= WORKSPACE_LIMIT)
_UNFOLDING_FITS = Need(
    f"{_WITHIN}, or twice that in FP32",
    lambda case: _unfolding(case) <= WORKSPACE_LIMIT * (2 if case.type == "FP32" else 1),
)


class _Gemm(MiopenSolver):
    algorithm = "GEMM"
    on_every_gpu = True

    def wti(self, case: Case) -> float:
        """It follows the shape, whichever solver took the problem."""
        int8 = _forward_int8(case)
        wti, batched, grouped = _WTI["int8" if int8 else case.direction, _shape(case)]
        converted = 0.95 if int8 and case.y.type == "FP32" else 1
        return wti * (batched if case.n > 1 else 1) * (grouped if case.groups > 1 else 1) * converted


class _Transposing(_Gemm):
    def workspace(self, case: Case) -> int:
        return _transposing(case)


class _Unfolding(_Gemm):
    def workspace(self, case: Case) -> int:
        return _unfolding(case)


class GemmFwd1x1_0_1(_Gemm):
    id = 88
    needs = (needs.FORWARD, _1X1, *_COMMON, Need("a type other than INT8", lambda c: not _forward_int8(c)))


class GemmFwd1x1_0_1_int8(_Gemm):
    id = 89
    needs = (
        needs.FORWARD,
        Need("INT8", _forward_int8),
        _1X1,
        *_COMMON,
        needs.UNGROUPED,
        needs.NO_CASTS,
        _COLUMNS_FIT,
    )

    def workspace(self, case: Case) -> int:
        return _columns(case)


class GemmFwd1x1_0_2(_Transposing):
    id = 90
    needs = (needs.FORWARD, _STRIDED_1X1, *_COMMON, _TRANSPOSING_FITS)


class GemmFwdRest(_Unfolding):
    id = 91
    needs = (
        needs.FORWARD,
        *_COMMON,
        _not_taken_by(GemmFwd1x1_0_1, GemmFwd1x1_0_1_int8, GemmFwd1x1_0_2),
        _UNFOLDING_FITS,
    )


class GemmBwd1x1_stride2(_Transposing):
    id = 95
    needs = (needs.BACKWARD, _STRIDED_1X1, *_COMMON, _TRANSPOSING_FITS)


class GemmBwd1x1_stride1(_Gemm):
    id = 96
    needs = (needs.BACKWARD, _1X1, *_COMMON)


class GemmBwdRest(_Unfolding):
    id = 97
    needs = (needs.BACKWARD, *_COMMON, _not_taken_by(GemmBwd1x1_stride1, GemmBwd1x1_stride2), _UNFOLDING_FITS)


class GemmWrw1x1_stride1(_Gemm):
    id = 101
    needs = (needs.WEIGHTS, _1X1, *_COMMON)


class GemmWrwUniversal(_Unfolding):
    id = 102
    needs = (needs.WEIGHTS, *_COMMON, _not_taken_by(GemmWrw1x1_stride1), _COLUMNS_FIT)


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
