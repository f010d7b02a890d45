"""Fury and Rage: FP16 Winograd kernels on the matrix units, whose WTI is relative to the matrix peak."""

from __future__ import annotations

import math

import miopen_py as mi
from solvers.rocm import gpus, needs
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import Case, Roles, ceil_div
from solvers.rocm.needs import Need

# By the channels in a step. Cycles: at the start, for each further step, for each job, and to load filters.
_FURY_CYCLES = {16: (6060, 1343, 1495, 1010), 32: (6984, 2287, 2443, 1746)}
# By whether the GPU is RDNA and the filter at most 3x3. Cycles: at the start, and a pass, a step and a job.
_RAGE_CYCLES = {
    (False, True): (22850, 244, 1396, 2244),
    (False, False): (22724, 512, 1372, 2244),
    (True, True): (9505, 79, 1522, 1533),
    (True, False): (9740, 182, 1506, 1533),
}
_RAGE_MODELLED = (10, 0)


def _on_rdna4(case: Case) -> bool:
    return case.gpu.architecture.startswith(gpus.RDNA4)


def _tile_blocks(roles: Roles) -> int:
    height, width = roles.out_size
    return ceil_div(roles.n * ceil_div(height, 2) * (ceil_div(width, 2) + 1), 62)


def _offsets_fit(case: Case) -> bool:
    n, c, k, _, size, out_size = case.roles
    tensors = ((c, size), (k, out_size))
    return (
        max(n, c, *size, out_size[0], out_size[1] + 3) < 2**16
        and all(((n - 1) * case.groups * depth + 1) * math.prod(sides) < 2**31 for depth, sides in tensors)
        and max(case.c * case.x.area, case.k * case.y.area) < 2**32
    )


def _weights_fit(case: Case, filter_pitch: int) -> bool:
    _, c, k, sides, *_ = case.roles
    last_filter = (case.groups * k - 1) * filter_pitch
    return max(case.groups * max(c, k), *sides) < 2**16 and (last_filter + 1) * math.prod(sides) < 2**28


def _fury_units(case: Case) -> int:
    return min(case.gpu.compute_units, 255)


_SHARED = (
    needs.TWO_D,
    needs.DEFAULT_LAYOUT,
    needs.dtype("FP16"),
    needs.NO_CASTS,
    needs.stride(1),
    needs.UNDILATED,
    Need("tensors within the kernel's offset limits", _offsets_fit),
)
_WEIGHTS = "weights within the kernel's offset limits"


class Fury(MiopenSolver):
    name = "ConvWinoFuryRxS<2-3>"
    id = 139
    algorithm = "Winograd"
    switch = "AMD_WINOGRAD_FURY_RXS_F2X3"
    needs = (
        *needs.architecture_since(dict.fromkeys(gpus.RDNA3, (6, 3)) | dict.fromkeys(gpus.RDNA4, (7, 2))),
        Need("another GPU: it is off on gfx1103", lambda c: c.gpu.architecture != "gfx1103", since=(7, 11)),
        *_SHARED,
        Need("a filter of at most 3x3", lambda case: max(case.roles.filter) <= 3),
        Need("at most 16 result channels a CU", lambda case: ceil_div(case.roles.k, 16) <= _fury_units(case)),
        Need("one group on gfx11", lambda case: case.groups == 1 or _on_rdna4(case)),
        Need(_WEIGHTS, lambda case: not _on_rdna4(case) or _weights_fit(case, case.roles.c)),
    )

    def workspace(self, case: Case) -> int:
        return 2048

    def cycles(self, case: Case) -> int:
        """Of one group."""
        roles = case.roles
        slices = ceil_div(roles.k, 16)
        jobs = ceil_div(_tile_blocks(roles), max(1, _fury_units(case) // slices))

        def with_step(channels: int, start: int, per_step: int, per_job: int, per_load: int) -> int:
            steps = ceil_div(roles.c, channels)
            loads = 1 if steps == 1 else steps * ceil_div(jobs, 10)
            return start + per_step * jobs * (steps - 1) + per_job * jobs + per_load * loads

        return min(with_step(channels, *costs) for channels, costs in _FURY_CYCLES.items())

    def wti(self, case: Case) -> float:
        if not _on_rdna4(case):
            return mi.WTI_UNKNOWN
        return case.groups * case.roles.multiplies / (512 * case.gpu.compute_units * self.cycles(case))


class Rage(MiopenSolver):
    name = "ConvWinoRageRxS<2-3>"
    id = 180
    algorithm = "Winograd"
    since = (7, 1)
    switch, switch_since = "AMD_WINOGRAD_RAGE_RXS_F2X3", (7, 11)
    needs = (
        *needs.architecture_since({"gfx942": (7, 1), "gfx120": (10, 0), "gfx950": (10, 1)}),
        *_SHARED,
        needs.NO_XNACK,
        Need(_WEIGHTS, lambda case: _weights_fit(case, case.groups * case.roles.c)),
        Need(
            "at most 32 result channels a CU",
            lambda case: case.roles.k <= 32 * case.gpu.compute_units,
            until=_RAGE_MODELLED,
        ),
        Need("at most 256 result channels a CU", lambda case: case.roles.k <= 256 * case.gpu.compute_units),
    )

    def cycles(self, case: Case) -> int:
        roles, units = case.roles, case.gpu.compute_units
        start, per_pass, per_step, per_job = _RAGE_CYCLES[_on_rdna4(case), max(roles.filter) <= 3]
        slices, passes = ceil_div(roles.k, 32), math.prod(ceil_div(side, 3) for side in roles.filter)
        job = passes * (per_pass + ceil_div(roles.c, 16) * per_step) + per_job
        return min(
            ceil_div(case.groups * slices * teams, units)
            * (start + ceil_div(_tile_blocks(roles), teams) * job)
            for teams in {max(1, rounds * units // slices) for rounds in range(1, 9)}
        )

    def wti(self, case: Case) -> float:
        if case.gpu.release.rocm < _RAGE_MODELLED:
            return mi.WTI_UNKNOWN
        roles = case.roles
        padded = roles._replace(c=16 * ceil_div(roles.c, 16), k=32 * ceil_div(roles.k, 32))
        rate = 512 if _on_rdna4(case) else 1024
        return case.groups * padded.multiplies / (rate * case.gpu.compute_units * self.cycles(case))


SOLVERS = (Fury, Rage)
