"""About how long each solver takes, from the shape of its kernels.

The costs are fitted to AMD's records of gfx942, and scale to other cards by their peak and bandwidth.
`benchmarks/miopen_find.py` measures how far off they are.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from solvers.rocm import winograd, winograd_matrix
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import Case, ceil_div
from solvers.rocm.winograd_transposed import Transposing


class Work(NamedTuple):
    """What a call does, or what one of each costs in ms."""

    launches: float = 0
    arithmetic: float = 0  # in ms at the peak, with tiles' padding
    traffic: float = 0  # of the operands, in ms at full bandwidth
    copying: float = 0  # likewise, of transposing or unfolding them
    depth: float = 0  # in millions of steps that must follow one another


# By the kind of kernel and the direction.
_COSTS = {
    ("assembly", "fwd"): Work(0.0068, 1.2, 2.5, 3.5, 12),
    ("assembly", "bwd"): Work(0.0072, 1.3, 3.4, 2.4, 9),
    ("assembly", "wrw"): Work(0.009, 1.3, 1.5, 3.6, 0.013),
    ("ck", "fwd"): Work(0.0063, 2, 1.1, 4.9, 5.9),
    ("ck", "bwd"): Work(0.0085, 2.1, 1.6, 5.6, 17),
    ("ck", "wrw"): Work(0.0086, 2.8, 1, 4.3, 0.19),
    ("gemm", "fwd"): Work(0.012, 1.1, 5.5, 13, 6.1),
    ("gemm", "bwd"): Work(0.015, 1.3, 2.9, 7.4, 12),
    ("gemm", "wrw"): Work(0.0098, 1.1, 4.4, 14, 3.4),
    ("naive", "fwd"): Work(0.0031, 0.54, 1, 0, 210),
    ("naive", "bwd"): Work(0.0044, 1.2, 2.6, 0, 310),
    ("naive", "wrw"): Work(0.0037, 0.59, 13, 0, 160),
    ("winograd", "fwd"): Work(0.002, 1.1, 2.3),
    ("winograd", "bwd"): Work(0.0055, 0.72, 1.1),
    ("winograd", "wrw"): Work(0.002, 1.1, 5.9),
}
# Copies come nearer to RDNA's bandwidth than to HBM's, by the few times that users have reported.
_RDNA_COPY_SPEEDUP = 2.5


def estimate_ms(solver: MiopenSolver, case: Case) -> float:
    """Of one call, whether or not the solver applies."""
    kind, work = work_of(solver, case)
    return sum(amount * cost for amount, cost in zip(work, _COSTS[kind, case.direction], strict=True))


def work_of(solver: MiopenSolver, case: Case) -> tuple[str, Work]:
    if isinstance(solver, Transposing):
        kind, work = work_of(solver.inner, case)
        return kind, work._replace(launches=work.launches + 3, traffic=3 * work.traffic)
    if "Naive" in solver.name:
        return "naive", _naive(case)
    if solver.algorithm == "GEMM":
        return "gemm", _gemm(solver, case)
    if case.rank == 2 and (cycles := _winograd_cycles(solver, case)):
        arithmetic = cycles / case.gpu.card.gigahertz / 1e6
        return "winograd", Work(1, arithmetic, _traffic(case))
    return "assembly" if solver.name.startswith("ConvAsmImplicitGemm") else "ck", _implicit_gemm(solver, case)


def _moving_ms(case: Case, nbytes: float) -> float:
    speedup = _RDNA_COPY_SPEEDUP if case.gpu.architecture.startswith("gfx1") else 1
    return nbytes / (speedup * case.gpu.card.gigabytes_per_second * 1e6)


def _traffic(case: Case) -> float:
    return _moving_ms(case, sum(tensor.nbytes for tensor in case.tensors))


def _product_ms(case: Case, products: int, sides: tuple[int, int, int], tile: tuple[int, int, int]) -> float:
    padded = math.prod(ceil_div(side, step) * step for side, step in zip(sides, tile, strict=True))
    return 2 * products * padded / case.gpu.peak_gigaflops(case.arithmetic) / 1e6


def _naive(case: Case) -> Work:
    """A workgroup of 256 threads for each plane of the result, and a thread sums each element alone."""
    c, k, taps = case.c // case.groups, case.k // case.groups, case.w.area
    if case.direction == "wrw":
        plane, terms = c * taps, case.n * case.y.area
    else:
        result, terms = case.result, (c if case.direction == "fwd" else k) * taps
        plane = result.area if case.default_layout else result.area // result.sides[0] * result.channels
    multiplies = case.result.elements // plane * ceil_div(plane, 64) * 64 * terms
    # Its sums are in FP64, which RDNA does at a fraction of the rate.
    slowness = 4 if case.gpu.architecture.startswith("gfx1") else 1
    arithmetic = slowness * multiplies / case.gpu.gigacycles / 1e6
    return Work(1, arithmetic, _traffic(case), depth=ceil_div(plane, 256) * terms / 1e6)


def _gemm(solver: MiopenSolver, case: Case) -> Work:
    k, columns, pixels = case.k // case.groups, case.w.channels * case.w.area, case.y.area
    sides = {"fwd": (k, pixels, columns), "bwd": (columns, pixels, k), "wrw": (k, columns, pixels)}
    workspace = solver.workspace(case)
    transposes = solver.name.endswith(("_0_2", "_stride2"))
    # Images go one at a time, unless one batched call can take them as they lie.
    singly = not transposes and (workspace > 0 or case.direction == "wrw" or case.groups > 1)
    turns = case.n if singly else 1
    return Work(
        launches=turns * (3 if transposes else 2 if workspace else 1),
        arithmetic=_product_ms(case, case.n * case.groups, sides[case.direction], (32, 32, 16)),
        traffic=_traffic(case),
        copying=_moving_ms(case, turns * workspace),
        depth=turns * sides[case.direction][2] / 1e6,
    )


def _implicit_gemm(solver: MiopenSolver, case: Case) -> Work:
    c, k, taps, pixels = case.c // case.groups, case.k // case.groups, case.w.area, case.n * case.y.area
    sides = {"fwd": (pixels, k, c), "bwd": (pixels, c, k), "wrw": (k, c, pixels)}[case.direction]
    tile = (32, 8, 32) if case.direction == "wrw" else (64, 32, 8)
    transposes = case.default_layout and solver.dynamic
    return Work(
        launches=4 if transposes else 1,
        arithmetic=_product_ms(case, case.groups * taps, sides, tile),
        traffic=_traffic(case),
        copying=_traffic(case) * transposes,
        depth=sides[2] * (1 if case.direction == "wrw" else taps) / 1e6,
    )


def _winograd_cycles(solver: MiopenSolver, case: Case) -> float:
    """Zero for a solver with no model of its own."""
    if isinstance(solver, winograd_matrix.Fury):
        return case.groups * solver.cycles(case)
    if isinstance(solver, winograd_matrix.Rage):
        return solver.cycles(case)
    return winograd.rxs_cycles(case) if solver.name.startswith("ConvBinWinograd") else 0
