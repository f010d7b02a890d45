"""Depthwise kernels, each built for a few shapes."""

from __future__ import annotations

import miopen_py as mi
from solvers.rocm import needs
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import Case
from solvers.rocm.needs import Need

# The image sides that have a kernel, by filter side and stride.
_SIDES = {(3, 1): (7, 14, 56, 112), (3, 2): (28, 112), (5, 1): (7, 14, 28), (5, 2): (14, 28, 56)}
_CDNA = ("gfx90a", "gfx942", "gfx950")


def _has_kernel(case: Case) -> bool:
    side, taps, step = case.x.sides[0], case.filter[0], case.stride[0]
    sides = _SIDES.get((taps, step), ())
    if taps == 7 and case.gpu.architecture == "gfx950" and case.gpu.release.rocm >= (10, 0):
        sides = _SIDES.get((5, step), ())
    square = (case.x.sides, case.filter, case.stride, case.pad)
    return side in sides and square == tuple((value, value) for value in (side, taps, step, taps // 2))


_COMMON = (
    Need("one channel in each group", lambda case: case.c == case.k == case.groups),
    needs.DEFAULT_LAYOUT,
    needs.dtype("FP16", "BF16"),
    needs.UNDILATED,
)
_TWO_D = (*_COMMON, needs.TWO_D, Need("one of the shapes that have a kernel", _has_kernel, guessed=True))


class _Depthwise(MiopenSolver):
    algorithm = "Direct"
    caveat = "uncertain: its shapes are inferred from its kernels' tiles"

    def wti(self, case: Case) -> float:
        return mi.WTI_CK


class ConvDepthwiseFwd2D(_Depthwise):
    id = 185
    since = (7, 12)
    switch = "CONV_DEPTHWISE_FWD_2D"
    needs = (
        needs.FORWARD,
        *_TWO_D,
        *needs.architecture_since(
            dict.fromkeys(_CDNA, (7, 12)) | dict.fromkeys(("gfx110", "gfx115", "gfx120"), (10, 1))
        ),
    )


class ConvDepthwiseBwdData2D(_Depthwise):
    id = 219
    since = (10, 0)
    switch = "CONV_DEPTHWISE_BWD_DATA_2D"
    needs = (needs.BACKWARD, *_TWO_D, needs.architecture(*_CDNA), needs.stride(1))


class ConvDepthwiseFwd3D(MiopenSolver):
    id = 216
    algorithm = "Direct"
    since = (7, 13)
    dynamic = False
    switch = "CONV_DEPTHWISE_FWD_3D"
    needs = (
        needs.FORWARD,
        *_COMMON,
        needs.architecture("gfx942", "gfx950"),
        needs.stride(1),
        Need(
            "its one shape: 1x512x61x45x80 with a 3x5x5 filter and pad 0x2x2",
            lambda c: (c.n, c.c, *c.x.sides, *c.filter, *c.pad) == (1, 512, 61, 45, 80, 3, 5, 5, 0, 2, 2),
        ),
    )


SOLVERS = (ConvDepthwiseFwd2D, ConvDepthwiseBwdData2D, ConvDepthwiseFwd3D)
