"""Solvers that Find passes over for lack of workspace, and layers that are left with none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from miopen_py.diagnosis import figures
from miopen_py.diagnosis.case import Case
from miopen_py.diagnosis.finding import Finding, Remedy, Severity, cost_of, quoted, subject
from miopen_py.diagnosis.findings.remedies import fast_mode, fuller_log
from miopen_py.diagnosis.outcome import NAIVE_SOLVERS, Outcome
from miopen_py.diagnosis.what_if import WhatIf
from miopen_py.io import tables

_GETS_WORKSPACE = "GEMM gets its workspace, and nothing is searched"
_MOST_SIZES = 4


@attrs.frozen
class _Refusals:
    """Those of some layers, and those that the log ties to none."""

    required: list[tuple[str, int]]  # solver, bytes
    offered: set[int]
    may_be_dilated: bool

    @classmethod
    def of(cls, layers: Sequence[Outcome], strays: Sequence[tuple[str, int, int]]) -> _Refusals:
        return cls(
            [*(pair for layer in layers for pair in layer.refused.items()), *(stray[:2] for stray in strays)],
            {size for one in layers for _, size in one.seen.refusals.values()} | {one[2] for one in strays},
            bool(strays) or any(layer.refused and max(layer.asked.dilation) > 1 for layer in layers),
        )

    @property
    def solvers(self) -> str:
        return figures.listed((solver for solver, _ in self.required), 2)

    @property
    def by_dilation(self) -> bool:
        is_im2col = any(solver.startswith("Gemm") and "1x1" not in solver for solver, _ in self.required)
        return is_im2col and self.may_be_dilated and self.offered <= {0}

    def __str__(self) -> str:
        sizes = sorted({size for _, size in self.required if size}, reverse=True)
        exact = ", ".join([*map(str, sizes[:_MOST_SIZES]), *["..."] * (len(sizes) > _MOST_SIZES)])
        most = "up to " * (len(sizes) > 1) + tables.size(max(sizes, default=0))
        needed = f"{most} of workspace ({exact} bytes)" if sizes else "workspace"
        got = f" and got {figures.listed(sorted(self.offered))}" * bool(self.offered)
        why = (
            "MIOpen's workspace query gives GEMM 0 bytes whenever a convolution is dilated"
            if self.by_dilation
            else "The program offered too little: memory was short, or it did not ask MIOpen how much"
        )
        return f"{self.solvers} needed {needed}{got}. {why}."


def findings(case: Case, what_if: WhatIf) -> Iterator[Finding]:
    yield from _no_solver(case, what_if, [layer for layer in case.worst_first if layer.solver is None])
    yield from _refused(case, what_if, [one for one in case.worst_first if one.solver and one.refused])


def _no_solver(case: Case, what_if: WhatIf, layers: list[Outcome]) -> Iterator[Finding]:
    mirror, messages = case.mirror, case.log.messages.values()
    if not (logged := [message for message in messages if message.says_no_algorithm]) and not layers:
        return
    refusals = _Refusals.of(layers, [] if layers else list(case.log.stray_refusals))
    remedies = what_if.remedies(layers) if layers else []
    naive = [layer.naive_solver for layer in layers] or NAIVE_SOLVERS.values()
    switches = [switch for switch in dict.fromkeys(map(mirror.switch, naive)) if switch]
    if obstacles := list(filter(None, (mirror.obstacle(one.asked, one.naive_solver) for one in layers))):
        cause = f"The naive solver, the last resort, is out: {figures.listed(obstacles, 2)}."
    else:
        known = [switch for switch in switches if switch in case.variables]
        if known:
            settings = figures.listed(f"{name}={case.variables[name]}" for name in known)
            cause = f"The naive solver, the last resort, is switched off by {settings}."
        elif any(
            message.is_error and not (message.says_no_algorithm or message.is_status) for message in messages
        ):
            cause = (
                "The naive solver takes whatever is left, so the log's other errors probably stopped it too."
            )
        else:
            cause = "The naive solver takes whatever is left, so it is probably switched off."
        switch_on = Remedy.setting(dict.fromkeys(known or switches[:1], "1"), case.windows, "it runs, slowly")
        remedies = remedies or [*fast_mode(what_if, _GETS_WORKSPACE), switch_on]
    which = f" for {figures.counted(len(layers), 'layer')}" * bool(layers)
    yield Finding(
        kind="no-solver",
        title=f'MIOpen {"fails" if logged else "will fail"} with "No suitable algorithm"{which}',
        cause=f"{refusals} {cause}" if refusals.required else cause,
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
        remedies = [*fast_mode(what_if, _GETS_WORKSPACE, remedies), *remedies]
    else:
        remedies += fast_mode(what_if, "Find takes the solver that its workspace query was for", remedies)
        remedies.append(Remedy("Free GPU memory, or lift the program's limit on workspace"))
    usual = "Find then usually runs the naive solver. " * (refusals.by_dilation and not layers)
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
        cost += ", but often most of a run" * refusals.by_dilation
        yield attrs.evolve(finding, cost=cost * (not layers))
