"""Weight gradients that transform x and dy, multiply them with rocBLAS, and transform the product back."""

from __future__ import annotations

import math

from solvers.rocm import needs
from solvers.rocm.base import MiopenSolver, variant
from solvers.rocm.case import Case, ceil_div
from solvers.rocm.needs import Need

_COMMON = (
    needs.architecture("gfx906", "gfx908", "gfx90a", "gfx950"),
    Need("another GPU: it is off on gfx950", lambda case: case.gpu.architecture != "gfx950", since=(7, 1)),
    needs.DEFAULT_LAYOUT,
    needs.UNGROUPED,
    needs.UNDILATED,
    needs.FLOAT,
    needs.USUAL_FP16,
    needs.NO_CASTS,
    needs.NO_XNACK,
    needs.FITS,
)
# These come from the answers of ROCm 6.4 and later.
_LIMITS = (
    Need("pads of at most 3", lambda case: max(case.pad) <= 3),
    Need("sizes below 2^16", lambda case: max(case.c, case.k, *case.x.sides) < 2**16),
    Need("under 2^22 elements in each image of dy", lambda case: case.k * case.y.area < 2**22),
)


class _Multipass(MiopenSolver):
    algorithm = "Winograd"
    output_tile: tuple[int, int]
    filter_tile: tuple[int, int]

    def workspace(self, case: Case) -> int:
        return case.x.item * sum(_transformed(case, self.output_tile, self.filter_tile))


def _transformed(case: Case, output_tile: tuple[int, int], filter_tile: tuple[int, int]) -> list[int]:
    """The elements of x, dw and dy."""
    axes = zip(output_tile, filter_tile, case.stride, strict=True)
    # The tiles of seven outputs are laid out for stride 2, whatever the stride.
    points = math.prod(side + (taps - 1) * (2 if side == 7 else step) for side, taps, step in axes)
    tiles = case.n * math.prod(map(ceil_div, case.y.sides, filter_tile))
    return [points * tiles * case.c, points * case.c * case.k, points * tiles * case.k]


def _multipass(id: int, sizes: tuple[int, ...], *strides: int) -> type[MiopenSolver]:
    """`sizes` are the sides of the output and filter tiles: in height and, if they differ, in width."""
    output_tile, filter_tile = (sizes[0], sizes[-2]), (sizes[1], sizes[-1])
    indexable = Need(
        "under 2^31 transformed elements",
        lambda case: sum(_transformed(case, output_tile, filter_tile)[:2]) < 2**31,
    )
    limits = (need.only(since=(6, 4)) for need in (*_LIMITS, indexable))
    return variant(
        _Multipass,
        f"ConvWinograd3x3MultipassWrW<{'-'.join(map(str, sizes))}>",
        id=id,
        needs=(needs.WEIGHTS, needs.filter_of(*output_tile), needs.stride(*strides), *_COMMON, *limits),
        switch=f"AMD_WINOGRAD_MPASS_F{max(output_tile)}X{max(filter_tile)}",
        output_tile=output_tile,
        filter_tile=filter_tile,
    )


SOLVERS = (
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
