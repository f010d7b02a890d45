"""The Winograd assembly kernels, one of which has a cost model."""

from __future__ import annotations

import math

import miopen_py as mi
from solvers.rocm import gpus, needs
from solvers.rocm.base import NECESSARY_ONLY, MiopenSolver, variant
from solvers.rocm.case import Case, Roles, ceil_div
from solvers.rocm.needs import Need

# Cycles: at the start, for each filter pass, for each inner step, and for each job.
_CYCLES = {"FP32": (23652, 648, 308, 2039), "FP16": (28561, 872, 327, 1852)}
_FEWEST_MODELLED_CYCLES = 100_000


def _tiles(roles: Roles) -> int:
    return math.prod(ceil_div(side, 2) for side in roles.out_size)


def _tiny(case: Case) -> bool:
    return case.n <= 4 and case.source.channels <= 4 and max(case.source.sides) <= 6


def _fields_fit(case: Case) -> bool:
    roles = case.roles
    numbers = (roles.n, roles.c, roles.k, *roles.filter, *roles.size, *roles.out_size, *case.pad)
    return max(numbers) < 2**16 and roles.k * math.prod(roles.filter) < 2**28


def _offsets_fit(case: Case, older_kernel: bool) -> bool:
    roles = case.roles
    c, k = roles.c, roles.k
    taps, area, out_area = map(math.prod, (roles.filter, roles.size, roles.out_size))
    padded = max((c + 1) * area, (k + 1) * out_area)
    if not older_kernel:
        return (c + 1) * taps < 2**22 and area < 2**29 and padded < 2**30
    whole_tiles = case.unit_stride and (roles.n == 1 or _tiles(roles) % 16 == 0)
    return c * taps < 2**22 and (padded < 2**29 or (whole_tiles and max(c * area, k * out_area) < 2**30))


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
        "each pad below its filter side in direction bwd",
        lambda case: case.direction != "bwd" or all(map(int.__lt__, case.pad, case.filter)),
    ),
    Need("more than 4 images, 4 channels or 6x6 pixels", lambda case: not _tiny(case)),
    Need("sizes below 2^16 and under 2^28 weights", _fields_fit),
)
_OFFSETS = "tensors within the kernel's offset limits"
_F2X3_OFFSETS = Need(_OFFSETS, lambda case: _offsets_fit(case, _on_gfx906(case)))
_OLDER_GPU = needs.architecture("gfx906", "gfx908")


class _Winograd(MiopenSolver):
    algorithm = "Winograd"


class ConvBinWinogradRxSf3x2(_Winograd):
    id = 37
    needs = (*_RXS, Need(_OFFSETS, lambda case: _offsets_fit(case, _on_gfx906(case) and case.unit_stride)))


class ConvBinWinogradRxSf2x3(_Winograd):
    id = 53
    needs = (
        Need("groups, or direction wrw", lambda case: case.groups > 1 or case.direction == "wrw"),
        *_RXS,
        _F2X3_OFFSETS,
    )


class ConvBinWinogradRxSf2x3g1(_Winograd):
    id = 84
    needs = (needs.UNGROUPED, *_RXS, _F2X3_OFFSETS)

    def wti(self, case: Case) -> float:
        if not case.unit_stride:
            return mi.WTI_UNKNOWN
        roles, units, half = case.roles, case.gpu.compute_units, case.type == "FP16"
        height, width = roles.filter
        jobs = ceil_div(ceil_div(roles.k, 32) * ceil_div(roles.n * _tiles(roles), 32), units)
        passes = jobs * ceil_div(height, 3) * ceil_div(width, 6)
        steps = passes * ceil_div(roles.c, 2 if half else 1) * (2 if width > 3 else 1)
        start, per_pass, per_step, per_job = _CYCLES[case.type]
        cycles = start + per_pass * passes + per_step * steps + per_job * jobs
        if cycles <= _FEWEST_MODELLED_CYCLES:
            return mi.WTI_UNKNOWN
        multiplies = roles.n * roles.c * roles.k * height * width * math.prod(roles.out_size)
        return multiplies / (units * gpus.multiplies_per_cycle(half) * cycles)


class ConvBinWinograd3x3U(_Winograd):
    id = 14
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
    caveat = NECESSARY_ONLY
    needs = (
        _OLDER_GPU,
        needs.UNGROUPED,
        *_BASICS,
        Need("FP32 in direction wrw", lambda case: case.direction != "wrw" or case.type == "FP32"),
    )


class _Multipass(_Winograd):
    """Transforms x and dy, multiplies them with rocBLAS, and transforms the product back."""

    caveat = NECESSARY_ONLY
    output_tile: tuple[int, int]
    filter_tile: tuple[int, int]

    def workspace(self, case: Case) -> int:
        axes = zip(self.output_tile, self.filter_tile, case.stride, strict=True)
        # The tiles of seven outputs are laid out for stride 2, whatever the stride.
        points = math.prod(side + (taps - 1) * (2 if side == 7 else step) for side, taps, step in axes)
        tiles = math.prod(map(ceil_div, case.y.sides, self.filter_tile))
        return case.x.item * points * (case.n * tiles * (case.c + case.k) + case.c * case.k)


def _multipass(id: int, sizes: tuple[int, ...], *strides: int) -> type[MiopenSolver]:
    """`sizes` are the sides of the output and filter tiles: in height and, if they differ, in width."""
    output_tile, filter_tile = (sizes[0], sizes[-2]), (sizes[1], sizes[-1])
    conditions = (
        needs.WEIGHTS,
        needs.filter_of(*output_tile),
        needs.architecture("gfx906", "gfx908", "gfx90a"),
        needs.stride(*strides),
        needs.DEFAULT_LAYOUT,
        needs.UNGROUPED,
        needs.UNDILATED,
        needs.FLOAT,
        needs.USUAL_FP16,
    )
    name = f"ConvWinograd3x3MultipassWrW<{'-'.join(map(str, sizes))}>"
    return variant(
        _Multipass, name, id=id, needs=conditions, output_tile=output_tile, filter_tile=filter_tile
    )


SOLVERS = (
    ConvBinWinograd3x3U,
    ConvBinWinogradRxS,
    ConvBinWinogradRxSf3x2,
    ConvBinWinogradRxSf2x3,
    ConvBinWinogradRxSf2x3g1,
    _multipass(35, (3, 4), 1, 2),
    _multipass(38, (3, 5), 1, 2),
    _multipass(39, (3, 6), 1, 2),
    _multipass(40, (3, 2), 2),
    _multipass(41, (3, 3), 2),
    _multipass(42, (7, 2), 1),
    _multipass(43, (7, 3), 1),
    _multipass(44, (7, 2, 1, 1), 1),
    _multipass(45, (7, 3, 1, 1), 1),
    _multipass(46, (1, 1, 7, 2), 1),
    _multipass(47, (1, 1, 7, 3), 1),
    _multipass(48, (5, 3), 1),
    _multipass(49, (5, 4), 1),
)
