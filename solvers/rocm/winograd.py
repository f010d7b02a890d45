"""The Winograd assembly kernels, one of which has a cost model."""

from __future__ import annotations

import math

import miopen_py as mi
from solvers.rocm import gpus, needs
from solvers.rocm.base import NECESSARY_ONLY, MiopenSolver
from solvers.rocm.case import Case, Roles, ceil_div
from solvers.rocm.needs import Need

# Cycles: at the start, for each filter pass, for each inner step, and for each job.
_CYCLES = {"FP32": (23652, 648, 308, 2039), "FP16": (28561, 872, 327, 1852)}
_FEWEST_MODELLED_CYCLES = 100_000
_WIDE_PRODUCTS_SINCE = (7, 13)


def _tiles(roles: Roles) -> int:
    return math.prod(ceil_div(side, 2) for side in roles.out_size)


def _tiny(case: Case) -> bool:
    return case.n <= 4 and case.source.channels <= 4 and max(case.source.sides) <= 6


def _fields_fit(case: Case) -> bool:
    roles = case.roles
    numbers = (roles.n, roles.c, roles.k, *roles.filter, *roles.size, *roles.out_size, *case.pad)
    return max(numbers) < 2**16


def _offsets_fit(case: Case, older_kernel: bool) -> bool:
    roles = case.roles
    c, k = roles.c, roles.k
    taps, area, out_area = map(math.prod, (roles.filter, roles.size, roles.out_size))
    if not older_kernel:
        products = [area, k * taps, (c + 1) * taps, (c + 1) * area, (k + 1) * out_area]
        if case.gpu.release.rocm < _WIDE_PRODUCTS_SINCE:  # a product that overflows 32 bits may pass
            products = [(product + 2**31) % 2**32 - 2**31 for product in products]
        return all(product < 2**bits for product, bits in zip(products, (29, 28, 22, 30, 30), strict=True))
    padded = max((c + 1) * area, (k + 1) * out_area)
    whole_tiles = case.unit_stride and (roles.n == 1 or _tiles(roles) % 16 == 0)
    images_fit = padded < 2**29 or (whole_tiles and max(c * area, k * out_area) < 2**30)
    return c * taps < 2**22 and k * taps < 2**28 and images_fit


def rxs_cycles(case: Case) -> int:
    """MIOpen's model, which it applies only to one group at stride 1."""
    roles, half = case.roles, case.type == "FP16"
    height, width = roles.filter
    blocks = case.groups * ceil_div(roles.k, 32) * ceil_div(roles.n * _tiles(roles), 32)
    jobs = ceil_div(blocks, case.gpu.compute_units)
    passes = jobs * ceil_div(height, 3) * ceil_div(width, 6)
    steps = passes * ceil_div(roles.c, 2 if half else 1) * (2 if width > 3 else 1)
    start, per_pass, per_step, per_job = _CYCLES["FP16" if half else "FP32"]
    return start + per_pass * passes + per_step * steps + per_job * jobs


def _on_gfx906(case: Case) -> bool:
    return case.gpu.architecture == "gfx906"


_BASICS = (
    needs.TWO_D,
    needs.DEFAULT_LAYOUT,
    needs.dtype("FP32", "FP16"),
    needs.USUAL_FP16,
    needs.UNDILATED,
    needs.stride(1, 2),
    Need("stride 1 in direction wrw", lambda case: case.direction != "wrw" or case.unit_stride),
    needs.NO_CASTS,
    needs.NO_XNACK,
    needs.FITS,
    Need("bias 0", lambda case: not case.bias),
)
_RXS = (
    *_BASICS,
    Need(
        "ROCm 7.1 or later on this GPU", lambda c: not c.gpu.architecture.startswith(gpus.RDNA4), until=(7, 1)
    ),
    Need(
        "FP32 on this GPU",
        lambda case: case.type == "FP32" or case.gpu.architecture != "gfx950",
        until=(7, 1),
    ),
    Need(
        "each pad below its filter side in direction bwd",
        lambda case: case.direction != "bwd" or all(map(int.__lt__, case.pad, case.filter)),
    ),
    Need("more than 4 images, 4 channels or 6x6 pixels", lambda case: not _tiny(case)),
    Need("sizes below 2^16", _fields_fit),
)
_OFFSETS = "tensors within the kernel's offset limits"
_F2X3_OFFSETS = Need(_OFFSETS, lambda case: _offsets_fit(case, _on_gfx906(case)))
_OLDER_GPU = needs.architecture("gfx906", "gfx908")


class _Winograd(MiopenSolver):
    algorithm = "Winograd"


class ConvBinWinogradRxSf3x2(_Winograd):
    id = 37
    switch = "AMD_WINOGRAD_RXS_F3X2"
    needs = (*_RXS, Need(_OFFSETS, lambda case: _offsets_fit(case, _on_gfx906(case) and case.unit_stride)))


class ConvBinWinogradRxSf2x3(_Winograd):
    id = 53
    switch = "AMD_WINOGRAD_RXS_F2X3"
    needs = (
        Need("groups, or direction wrw", lambda case: case.groups > 1 or case.direction == "wrw"),
        *_RXS,
        _F2X3_OFFSETS,
    )


class ConvBinWinogradRxSf2x3g1(_Winograd):
    id = 84
    switch = "AMD_WINOGRAD_RXS_F2X3_G1"
    needs = (needs.UNGROUPED, *_RXS, _F2X3_OFFSETS)

    def wti(self, case: Case) -> float:
        if not case.unit_stride or (cycles := rxs_cycles(case)) <= _FEWEST_MODELLED_CYCLES:
            return mi.WTI_UNKNOWN
        rate = gpus.multiplies_per_cycle(case.type == "FP16")
        return case.roles.multiplies / (case.gpu.compute_units * rate * cycles)


class ConvBinWinograd3x3U(_Winograd):
    id = 14
    switch = "AMD_WINOGRAD_3X3"
    needs = (
        _OLDER_GPU,
        needs.FORWARD_OR_BACKWARD,
        needs.filter_of(3, 3),
        needs.DEFAULT_LAYOUT,
        needs.FP32,
        needs.UNGROUPED,
        needs.pad(1),
        needs.stride(1),
        needs.UNDILATED,
        Need(
            "an even number of channels to sum, at least 18", lambda c: c.roles.c % 2 == 0 and c.roles.c >= 18
        ),
        Need("sizes below 2^16", lambda case: max(case.n, case.c, case.k, *case.x.sides) < 2**16),
        Need(_OFFSETS, lambda case: max(case.c, case.k) * max(case.x.area, 9) <= 2**28),
    )


class ConvBinWinogradRxS(_Winograd):
    id = 15
    switch = "AMD_WINOGRAD_RXS"
    caveat = NECESSARY_ONLY
    needs = (
        _OLDER_GPU,
        needs.UNGROUPED,
        *_BASICS,
        Need("FP32 in direction wrw", lambda case: case.direction != "wrw" or case.type == "FP32"),
    )


SOLVERS = (
    ConvBinWinograd3x3U,
    ConvBinWinogradRxS,
    ConvBinWinogradRxSf3x2,
    ConvBinWinogradRxSf2x3,
    ConvBinWinogradRxSf2x3g1,
)
