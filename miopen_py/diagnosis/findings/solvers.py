"""Layers that run on the naive solver, or on im2col where something better is within reach."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from miopen_py.diagnosis import figures
from miopen_py.diagnosis.case import Case
from miopen_py.diagnosis.finding import Finding, Remedy, Severity, cost_of, subject
from miopen_py.diagnosis.findings.remedies import fuller_log, retuning
from miopen_py.diagnosis.outcome import Outcome, is_naive, searched_afresh
from miopen_py.diagnosis.what_if import MOST_ASKED, WhatIf
from miopen_py.io import tables
from miopen_py.miopen.releases import spelled

_NO_CEILING_SINCE = (7, 11)
_IM2COL = {"fwd": "GemmFwdRest", "bwd": "GemmBwdRest", "wrw": "GemmWrwUniversal"}


def findings(case: Case, what_if: WhatIf) -> Iterator[Finding]:
    layers = case.worst_first
    by_cause: dict[str, list[Outcome]] = defaultdict(list)
    for layer in layers:
        if layer.naive and not layer.refused:
            by_cause[_why_naive(case, layer)].append(layer)
    for cause, group in by_cause.items():
        yield _naive(case, what_if, cause, group)
    yield from _stray_naive(case)
    unfolded = [layer for layer in layers if layer.algorithm == "GEMM" and max(layer.asked.filter) > 1]
    if improvable := list(filter(what_if.can_improve, unfolded[:MOST_ASKED])):
        yield from _gemm_fallback(case, what_if, improvable, len(unfolded[MOST_ASKED:]))


def _why_naive(case: Case, layer: Outcome) -> str:
    mirror, problem = case.mirror, layer.asked
    if over_ceiling(case, [layer]):
        return "ceiling"
    if len(layer.times) > 1:
        return "fastest"
    fresh = searched_afresh(problem, mirror).winner
    if fresh is not None and not fresh.naive:
        return "unexpected"
    return "layout" if problem.channels_last else "alone"


def _naive(case: Case, what_if: WhatIf, why: str, layers: list[Outcome]) -> Finding:
    mirror, remedies = case.mirror, what_if.remedies(layers)
    here = f"on {mirror.architecture} under ROCm {mirror.release.rocm}"
    if why == "ceiling":
        cause = f"{over_ceiling(case, layers)}, and nothing else can run."
    elif why == "fastest":
        cause = "Find timed the other solvers, and they were slower still."
    elif why == "unexpected":
        expected = [searched_afresh(layer.asked, mirror).winner for layer in layers]
        cause = (
            f"A fresh search {here} should find {figures.listed((p.solver for p in expected if p), 2)}. "
            "An old record, the find mode or a solver that failed to build keeps it from that."
        )
        remedies = [*retuning(case, layers), *remedies]
    elif why == "layout":
        cause = f"No other solver takes such a channels-last (NHWC) problem {here}."
    else:
        blocking = [r for r in remedies if any(name.startswith("MIOPEN_DEBUG") for name in r.variables)]
        switches = figures.listed(f"{n}={case.variables[n]}" for remedy in blocking for n in remedy.variables)
        cause = f"{switches} switches off the others." if blocking else _why_alone(case, layers[0], here)
    is_best = why == "fastest" and not remedies
    title = f"{subject(layers, 'run')} on the naive solver" + ", MIOpen's slow last resort" * (not is_best)
    return Finding(
        kind="naive",
        title=title,
        cause=cause,
        remedies=remedies,
        layers=layers,
        severity=Severity.HARMLESS if is_best else Severity.SLOWS,
        **cost_of(layers, case.total_ms),
    )


def _why_alone(case: Case, layer: Outcome, here: str) -> str:
    gemm = _IM2COL[layer.asked.canonical().direction]
    obstacle = case.mirror.obstacle(layer.asked, gemm)
    known = "" if case.mirror.modelled else " whose rules we know"
    return f"No other solver{known} can run {here}." + f" {gemm}: {obstacle}." * bool(obstacle)


def _stray_naive(case: Case) -> Iterator[Finding]:
    if not (times := {solver: ms for solver, ms in case.log.stray_times_ms.items() if is_naive(solver)}):
        return
    total_ms, cause, remedies = sum(times.values()), "The log does not say for which layer.", []
    if case.log.ceilings:
        cause = f"{_needs(*max(case.log.ceilings.items()))}, and nothing else can run."
        remedies = [
            Remedy(
                f"Upgrade to ROCm {spelled(_NO_CEILING_SINCE)} or later, or tile the input",
                "GEMM can take it",
            )
        ]
    yield Finding(
        kind="naive",
        title=f"MIOpen chose {figures.listed(times)}, its slow last resort",
        cause=cause,
        remedies=[*remedies, fuller_log(case)],
        cost_ms=total_ms or None,
        estimated=True,  # after a fallback, MIOpen makes its times up
        cost=f"{figures.duration(total_ms)} by the log's own figures" * bool(total_ms),
    )


def over_ceiling(case: Case, layers: Sequence[Outcome]) -> str:
    """A clause about the largest workspace, if GEMM may not have it."""
    mirror = case.mirror
    needed, ceiling = max((mirror.gemm_workspace(layer.asked) or (0, 0) for layer in layers), default=(0, 0))
    if needed <= (ceiling := case.log.ceilings.get(needed, ceiling)):
        return ""
    if needed in case.log.ceilings or mirror.release.name.place < _NO_CEILING_SINCE:
        return _needs(needed, ceiling)
    memory = f"the card's memory ({mirror.card.gigabytes} GiB{'' if mirror.card.named else ' at most'})"
    return f"GEMM's im2col would need {tables.size(needed)} of workspace, over 85% of {memory}"


def _needs(needed: int, ceiling: int) -> str:
    return (
        f"GEMM's im2col would need {needed} bytes ({tables.size(needed)}) of workspace, "
        f"over its ceiling of {ceiling} ({tables.size(ceiling)})"
    )


def _gemm_fallback(case: Case, what_if: WhatIf, layers: list[Outcome], unasked: int) -> Iterator[Finding]:
    if not (remedies := what_if.remedies(layers)):
        return
    workspace = max(
        layer.workspace or (case.mirror.gemm_workspace(layer.asked) or (0,))[0] for layer in layers
    )
    cause = (
        f"im2col unfolds each input into a workspace of up to {tables.size(workspace)} before it multiplies."
    )
    if any(layer.asked.dtype == "bf16" for layer in layers) and any("Wino" in one.effect for one in remedies):
        cause = f"There is no BF16 Winograd, so {cause}"
    cause += f" {figures.counted(unasked, 'cheaper layer')} on im2col went unexamined." * bool(unasked)
    total_ms, estimated = sum(one.total_ms for one in layers), any(one.estimated for one in layers)
    saved_ms = max(remedy.saved_ms for remedy in remedies)
    saved = figures.marked(saved_ms, True)
    yield Finding(
        kind="gemm-fallback",
        title=f"{subject(layers, 'fall')} back on im2col and GEMM",
        cause=cause,
        remedies=remedies,
        layers=layers,
        cost_ms=saved_ms,
        recurring_ms=saved_ms,
        estimated=True,
        cost=f"{figures.duration(total_ms, estimated)}, of which {saved} could be saved",
    )
