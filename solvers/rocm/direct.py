"""Direct kernels compiled for each shape. Their conditions serve to reject a recorded entry."""

from __future__ import annotations

from solvers.rocm import gpus, needs
from solvers.rocm.base import NECESSARY_ONLY, MiopenSolver, variant
from solvers.rocm.case import Case, ceil_div
from solvers.rocm.needs import Need

_COMMON = (*needs.OLDER_KERNEL, needs.TWO_D)
_POINTWISE = (needs.filter_of(1, 1), needs.pad(0), needs.UNGROUPED)
_BLOCKED_WRW = (
    needs.WEIGHTS,
    *_COMMON,
    needs.UNDILATED,
    Need("filter - stride >= pad in height", lambda case: case.filter[0] - case.stride[0] >= case.pad[0]),
)


def _subsampled(case: Case) -> int:
    return 0 if case.unit_stride else case.n * case.c * case.y.area * case.x.item


def _partial_sums(case: Case, images_per_block: int) -> int:
    blocks = ceil_div(case.n, images_per_block)
    return blocks * case.w.nbytes if blocks > 1 else 0


class _Direct(MiopenSolver):
    algorithm = "Direct"
    caveat = NECESSARY_ONLY
    dynamic = False
    known_on = gpus.OLDEST_MODELLED


class _Subsampling(_Direct):
    def workspace(self, case: Case) -> int:
        return _subsampled(case)


class _Blocked(_Direct):
    until = (7, 14)
    switch = "CONV_DIRECT_OCL_WRW2"
    images_per_block = 1

    def workspace(self, case: Case) -> int:
        return _partial_sums(case, self.images_per_block)


class ConvAsm3x3U(_Direct):
    id = 1
    switch = "CONV_DIRECT_ASM_3X3U"
    needs = (
        needs.FORWARD_OR_BACKWARD,
        *_COMMON,
        needs.filter_of(3, 3),
        needs.FP32,
        needs.pad(1),
        needs.stride(1),
        needs.UNDILATED,
    )


class ConvAsm1x1U(_Subsampling):
    id = 2
    switch = "CONV_DIRECT_ASM_1X1U"
    needs = (
        needs.FORWARD_OR_BACKWARD,
        *_COMMON,
        *_POINTWISE,
        needs.stride(1, 2),
        needs.dtype("FP32", "FP16"),
        needs.USUAL_FP16,
    )


class ConvAsm1x1UV2(_Direct):
    id = 3
    switch = "CONV_DIRECT_ASM_1X1UV2"
    needs = (needs.FORWARD_OR_BACKWARD, *_COMMON, *_POINTWISE, needs.FP32, needs.stride(2))


class ConvOclDirectFwd11x11(_Direct):
    id = 8
    switch = "CONV_DIRECT_OCL_FWD11X11"
    needs = (needs.FORWARD, *_COMMON, needs.filter_of(11, 11), needs.stride(4), needs.UNGROUPED)


class ConvOclDirectFwdGen(_Direct):
    id = 9
    until = (7, 14)
    switch = "CONV_DIRECT_OCL_FWDGEN"
    needs = (
        needs.FORWARD,
        *_COMMON,
        needs.UNGROUPED,
        Need(
            "a filter side above 11, or a strided filter larger than 1x1",
            lambda case: max(case.filter) > 11 or (not case.unit_stride and case.w.area > 1),
        ),
    )


class ConvOclDirectFwd(_Direct):
    id = 11
    switch = "CONV_DIRECT_OCL_FWD"
    needs = (needs.FORWARD_OR_BACKWARD, *_COMMON, needs.EQUAL_STRIDES, needs.EQUAL_PADS, needs.UNDILATED)


class ConvOclDirectFwd1x1(_Direct):
    id = 13
    until = (7, 14)
    switch = "CONV_DIRECT_OCL_FWD1X1"
    needs = (needs.FORWARD_OR_BACKWARD, *_COMMON, *_POINTWISE)


class ConvAsmBwdWrW1x1(_Subsampling):
    id = 17
    switch = "CONV_DIRECT_ASM_WRW1X1"
    needs = (needs.WEIGHTS, *_COMMON, *_POINTWISE, needs.stride(1, 2), needs.USUAL_FP16)


class ConvOclBwdWrW2NonTunable(_Blocked):
    id = 23
    needs = _BLOCKED_WRW


class ConvOclBwdWrW53(_Direct):
    id = 24
    switch = "CONV_DIRECT_OCL_WRW53"
    needs = (needs.WEIGHTS, *_COMMON, needs.stride(1), needs.UNDILATED)

    def workspace(self, case: Case) -> int:
        if case.c * case.k <= 8192:
            return _partial_sums(case, 1)
        return 0 if case.n <= 16 or case.y.sides[1] <= 32 else _partial_sums(case, 4)


class ConvOclBwdWrW1x1(_Direct):
    id = 25
    until = (7, 14)
    switch = "CONV_DIRECT_OCL_WRW1X1"
    needs = (
        needs.WEIGHTS,
        *_COMMON,
        needs.filter_of(1, 1),
        needs.UNGROUPED,
        Need("channels in multiples of 16", lambda case: case.c % 16 == case.k % 16 == 0),
    )

    def workspace(self, case: Case) -> int:
        return _subsampled(case) if not any(case.pad) and (case.n >= 16 or 2 * case.c > case.k) else 0


def _blocked(id: int, images: int) -> type[MiopenSolver]:
    enough = Need(f"a batch of at least {images}", lambda case: case.n >= images)
    name = f"ConvOclBwdWrW2<{images}>"
    return variant(_Blocked, name, id=id, needs=(*_BLOCKED_WRW, enough), images_per_block=images)


SOLVERS = (
    ConvAsm3x3U,
    ConvAsm1x1U,
    ConvAsm1x1UV2,
    ConvOclDirectFwd11x11,
    ConvOclDirectFwdGen,
    ConvOclDirectFwd,
    ConvOclDirectFwd1x1,
    ConvAsmBwdWrW1x1,
    *(_blocked(id, images) for id, images in enumerate((1, 2, 4, 8, 16), 18)),
    ConvOclBwdWrW2NonTunable,
    ConvOclBwdWrW53,
    ConvOclBwdWrW1x1,
)
