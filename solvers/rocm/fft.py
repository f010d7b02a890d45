"""The FFT solver, which has kernels for four image sizes."""

from __future__ import annotations

from solvers.rocm import needs
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import Case
from solvers.rocm.needs import Need

_POINTS: dict[tuple[int, ...], int] = {(7, 7): 84, (14, 14): 180, (27, 27): 544, (28, 28): 544}


class Fft(MiopenSolver):
    name = "fft"
    id = 34
    algorithm = "FFT"
    dynamic = False
    needs = (
        needs.FORWARD_OR_BACKWARD,
        needs.filter_of(5, 5),
        needs.DEFAULT_LAYOUT,
        needs.FP32,
        needs.UNGROUPED,
        needs.pad(2),
        needs.stride(1),
        needs.UNDILATED,
        Need("square images of side 7, 14, 27 or 28", lambda case: case.x.sides in _POINTS),
        Need("n and k of at most 512", lambda case: max(case.n, case.k) <= 512),
        Need(
            "n*c, n*k and c*k in multiples of 16",
            lambda case: case.n * case.c % 16 == case.n * case.k % 16 == case.c * case.k % 16 == 0,
        ),
    )

    def workspace(self, case: Case) -> int:
        n, c, k, *_ = case.roles
        return 16 * _POINTS[case.x.sides] * max(n * c + c * k + 128, n * k + 64)


SOLVERS = (Fft,)
