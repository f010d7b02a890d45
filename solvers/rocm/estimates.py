"""About how long each solver takes. The constants are fitted to AMD's records, mostly of gfx942."""

from __future__ import annotations

import math

from solvers.rocm import winograd, winograd_matrix
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import Case, ceil_div
from solvers.rocm.winograd_transposed import Transposing

_LAUNCH_MS = 0.006


def estimate_ms(solver: MiopenSolver, case: Case) -> float:
    """Of one call, whether or not the solver applies."""
    if isinstance(solver, Transposing):
        return estimate_ms(solver.inner, case) + _transposes_ms(case)
    if "Naive" in solver.name:
        return _naive_ms(case)
    if solver.algorithm == "GEMM":
        return _gemm_ms(solver, case)
    if case.rank == 2 and isinstance(solver, winograd_matrix.Fury | winograd_matrix.Rage):
        groups = case.groups if isinstance(solver, winograd_matrix.Fury) else 1
        return _LAUNCH_MS + _cycles_ms(case, groups * solver.cycles(case))
    if case.rank == 2 and solver.name.startswith("ConvBinWinogradRxSf"):
        return _LAUNCH_MS + _cycles_ms(case, winograd.rxs_cycles(case))
    if solver.algorithm == "ImplicitGEMM" and solver.dynamic:
        return _product_ms(case, case.n) + _transposes_ms(case) * case.default_layout
    return 2 * _product_ms(case, case.n)


def _cycles_ms(case: Case, cycles: float) -> float:
    return cycles / case.gpu.card.gigahertz / 1e6


def _traffic_ms(case: Case, nbytes: float) -> float:
    return nbytes / (0.5e6 * case.gpu.card.gigabytes_per_second)


def _transposes_ms(case: Case) -> float:
    return 3 * _LAUNCH_MS + _traffic_ms(case, 2 * sum(tensor.nbytes for tensor in case.tensors))


def _flops(case: Case) -> int:
    return 2 * case.n * case.y.area * case.w.elements


def _naive_ms(case: Case) -> float:
    rate = 1 if case.gpu.architecture.startswith("gfx1") else 4
    return _LAUNCH_MS + _flops(case) / (rate * case.gpu.gigacycles * 1e6)


def _product_ms(case: Case, images: int) -> float:
    flops = _flops(case) * images / max(case.n, 1)
    nbytes = (case.x.nbytes + case.y.nbytes) * images / max(case.n, 1) + case.w.nbytes
    return _LAUNCH_MS + flops / (0.4e6 * case.gpu.peak_gigaflops(case.arithmetic)) + _traffic_ms(case, nbytes)


def _gemm_ms(solver: MiopenSolver, case: Case) -> float:
    workspace = solver.workspace(case)
    if not workspace:
        return _product_ms(case, case.n)
    return case.n * (
        _LAUNCH_MS + _traffic_ms(case, 2 * workspace) + _product_ms(case, 1)
    ) + 0 * math.pi * ceil_div(1, 1)
