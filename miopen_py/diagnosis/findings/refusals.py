"""Solvers that Find passes over for lack of workspace, and layers that are left with none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from miopen_py.diagnosis import figures
from miopen_py.diagnosis.case import Case
from miopen_py.diagnosis.finding import Finding, Remedy, Severity, cost_of, quoted, subject
from miopen_py.diagnosis.findings.remedies import FAST_IS_OVERRIDDEN, fast_mode, fuller_log
from miopen_py.diagnosis.findings.solvers import over_ceiling
from miopen_py.diagnosis.outcome import NAIVE_SOLVERS, Outcome, is_naive
from miopen_py.diagnosis.what_if import WhatIf
from miopen_py.io import tables
from miopen_py.miopen.log.facts import UNNAMED_SOLVER
from miopen_py.miopen.log.messages import direction_of

_GETS_WORKSPACE = "GEMM gets its workspace, and nothing is searched"
_MOST_SIZES = 4


@attrs.frozen
class _Refusals:
    """Those of some layers, and those that the log ties to none."""

    required: list[tuple[str, int]]  # solver, bytes
    offered: set[int]
    may_be_dilated: bool

    @classmethod
    def of(cls, layers: Sequence[Outcome], strays: Sequence[tuple[str, int, int | None]]) -> _Refusals:
        offered = [
            *(size for one in layers for _, size in one.seen.refusals.values()),
            *(s[2] for s in strays),
        ]
        return cls(
            [*(pair for layer in layers for pair in layer.refused.items()), *(stray[:2] for stray in strays)],
            {size for size in offered if size is not None},
            bool(strays) or any(layer.refused and max(layer.asked.dilation) > 1 for layer in layers),
        )

    @property
    def solvers(self) -> str:
        return figures.listed((solver for solver, _ in self.required), 2)

    @property
    def by_dilation(self) -> bool:
        solvers = {solver for solver, _ in self.required}
        is_im2col = any(solver.startswith("Gemm") and "1x1" not in solver for solver in solvers)
        return (is_im2col or UNNAMED_SOLVER in solvers) and self.may_be_dilated

    def __str__(self) -> str:
        sizes = sorted({size for _, size in self.required if size}, reverse=True)
        exact = ", ".join([*map(str, sizes[:_MOST_SIZES]), *["..."] * (len(sizes) > _MOST_SIZES)])
        most = "up to " * (len(sizes) > 1) + tables.size(max(sizes, default=0))
        needed = f"{most} of workspace ({exact} bytes)" if sizes else "workspace"
        got = f" and got {figures.listed(sorted(self.offered))}" * bool(self.offered)
        why = "The program offered too little: memory was short, or it did not ask MIOpen how much"
        if self.by_dilation:
            why = "MIOpen's workspace query gives GEMM 0 bytes whenever a convolution is dilated"
            why += ", so Find gets only what another solver needs" * any(self.offered)
        return f"{figures.sentence(f'{self.solvers} needed {needed}{got}')} {why}."


def findings(case: Case, what_if: WhatIf, errors: Sequence[Finding]) -> Iterator[Finding]:
    """The log's other `errors` may be why no solver is left."""
    yield from _no_solver(case, what_if, [one for one in case.worst_first if one.solver is None], errors)
    yield from _refused(case, what_if, [one for one in case.worst_first if one.solver and one.refused])


def _no_solver(
    case: Case, what_if: WhatIf, layers: list[Outcome], errors: Sequence[Finding]
) -> Iterator[Finding]:
    mirror, messages = case.mirror, case.log.messages.values()
    if not (logged := [message for message in messages if message.says_no_algorithm]) and not layers:
        return
    refusals = _Refusals.of(layers, [] if layers else list(case.log.stray_refusals))
    # The mirror cannot say what would help a layer for which it expects a good solver already.
    explained = [layer for layer in layers if layer.predicted is None or is_naive(layer.predicted)]
    remedies = what_if.remedies(explained) if explained else []
    ways = [*filter(None, (direction_of(solver) for solver, _ in refusals.required)), *NAIVE_SOLVERS]
    naive = [layer.naive_solver for layer in layers] or [NAIVE_SOLVERS[way] for way in ways]
    switches = [switch for switch in dict.fromkeys(map(mirror.switch, naive)) if switch]
    if obstacles := list(filter(None, (mirror.obstacle(one.asked, one.naive_solver) for one in layers))):
        cause = f"The naive solver, the last resort, is out: {figures.listed(obstacles, 2)}."
    elif only := case.variables.get("MIOPEN_DEBUG_FIND_ONLY_SOLVER"):
        cause = f"MIOPEN_DEBUG_FIND_ONLY_SOLVER={only} keeps Find from every other solver."
    elif errors and not any(switch in case.variables for switch in switches):
        cause = "The naive solver takes whatever is left, so the log's other errors probably stopped it too."
        remedies = remedies or list(errors[0].remedies)
    else:
        known = [switch for switch in switches if switch in case.variables]
        settings = figures.listed(f"{name}={case.variables[name]}" for name in known)
        cause = (
            f"The naive solver, the last resort, is switched off by {settings}."
            if known
            else "The naive solver takes whatever is left, so it is probably switched off."
        )
        switch_on = Remedy.setting(dict.fromkeys(known or switches[:1], "1"), case.windows, "it runs, slowly")
        remedies = [*fast_mode(what_if, _GETS_WORKSPACE, remedies), *remedies, switch_on]
    too_large = over_ceiling(case, layers)
    which = f" for {figures.counted(len(layers), 'layer')}" * bool(layers)
    yield Finding(
        kind="no-solver",
        title=f'MIOpen {"fails" if logged else "will fail"} with "No suitable algorithm"{which}',
        cause=" ".join(
            [str(refusals)] * bool(refusals.required) + [f"{too_large}."] * bool(too_large) + [cause]
        ),
        remedies=remedies + [fuller_log(case)] * (not layers),
        layers=layers,
        severity=Severity.FAILS,
        quotes=list(map(quoted, logged)),
    )


def _refused(case: Case, what_if: WhatIf, layers: list[Outcome]) -> Iterator[Finding]:
    strays = case.log.stray_refusals
    if not (layers or strays):
        return
    refusals, naive = _Refusals.of(layers, list(strays)), [layer for layer in layers if layer.naive]
    remedies = what_if.remedies(naive or layers) if layers else []
    if refusals.by_dilation:
        cure = fast_mode(what_if, _GETS_WORKSPACE, remedies) if what_if.fast else [FAST_IS_OVERRIDDEN]
        remedies = [*cure, *remedies]
    else:
        remedies += fast_mode(what_if, "Find takes the solver that its workspace query was for", remedies)
    if not refusals.by_dilation or (any(refusals.offered) and not layers):
        remedies.append(Remedy("Free GPU memory, or lift the program's limit on workspace"))
    usual = "Find then usually runs the naive solver. " * (
        refusals.by_dilation and not (layers or any(refusals.offered))
    )
    finding = Finding(
        kind="workspace-refused",
        title=f"Find passes over {refusals.solvers} for lack of workspace",
        cause=f"{refusals} {usual}No record is stored after a refusal, so every process searches again.",
        remedies=remedies + [fuller_log(case)] * (not layers),
        layers=layers,
    )
    if naive:
        title = f"{subject(naive, 'run')} on the naive solver"
        finding = attrs.evolve(finding, title=f"{finding.title}, so {title}", **cost_of(naive, case.total_ms))
        yield from (finding, attrs.evolve(finding, kind="naive", title=title, layers=naive, is_echo=True))
    elif search_ms := sum(layer.search_ms for layer in layers):
        cost = f"{figures.marked(search_ms, True)} of searching in each process"
        yield attrs.evolve(finding, cost_ms=search_ms, estimated=True, cost=cost)
    else:
        cost = f"unknown from {figures.counted(strays.total(), 'warning')} alone"
        cost += ", but often most of a run" * bool(usual)
        # With no layer, the finding about the failure has told of these refusals.
        is_told = any(one.says_no_algorithm for one in case.log.messages.values()) and not case.layers
        yield attrs.evolve(finding, cost=cost * (not layers), is_echo=is_told)
