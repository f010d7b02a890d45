"""One problem of a workload: its pick, its cost, and what is amiss with it."""

from __future__ import annotations

from typing import Any, Literal

import attrs

from miopen_py import api
from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import WTI_NAIVE
from miopen_py.diagnosis.audit.logged import Logged
from miopen_py.diagnosis.mirror import Mirror
from miopen_py.diagnosis.outcome import Row
from miopen_py.errors import NoSolution
from miopen_py.execution.solution import Solution
from miopen_py.handle import Handle
from miopen_py.io import tables
from miopen_py.miopen.commands import command_if_any
from miopen_py.miopen.find_db import LONGEST_PLAUSIBLE_MS
from miopen_py.miopen.log import Observed
from miopen_py.selection.explanation import environment_notes
from miopen_py.selection.ranking import Ranking


@attrs.frozen
class Cost:
    """The time of one call, and where the figure comes from."""

    ms: float
    source: Literal["logged", "recorded", "estimate"]

    @property
    def estimated(self) -> bool:
        return self.source == "estimate"

    def text(self, calls: int = 1) -> str:
        figure = tables.milliseconds(self.ms * calls)
        return f"~{figure} (estimate)" if self.estimated else figure


@attrs.frozen
class AuditedLayer:
    problem: Problem
    count: int
    pick: Solution | None
    cost: Cost | None
    caveat: str  # what is uncertain about the pick
    suspicions: list[str]  # reasons to distrust its record
    notes: list[str]
    logged: Logged | None

    @classmethod
    def of(
        cls, problem: Problem, count: int, observed: Observed | None, handle: Handle, mirror: Mirror | None
    ) -> AuditedLayer:
        pick = _pick(problem, handle)
        ranking = handle.engine.dispatcher.ranking(problem)
        logged = Logged.of(observed, ranking, pick) if observed else None
        return cls(
            problem,
            count,
            pick,
            _cost(pick, logged, ranking, mirror),
            handle.target.rules.caveat(pick._choice.option.solver) if pick else "",
            _suspicions(pick, ranking, mirror),
            environment_notes(ranking),
            logged,
        )

    @property
    def solver(self) -> str:
        return self.pick.solver if self.pick else "none"

    @property
    def hit(self) -> bool:
        return self.pick is not None and _is_recorded(self.pick)

    @property
    def fallback(self) -> str | None:
        """Says "naive" or "GEMM" if a miss ends there."""
        if self.pick is None or self.hit:
            return None
        if self.pick.wti == WTI_NAIVE:
            return "naive"
        return "GEMM" if self.pick.algorithm.upper() == "GEMM" else None

    @property
    def total_ms(self) -> float:
        return self.cost.ms * self.count if self.cost else 0.0

    @property
    def workspace(self) -> int:
        return self.pick.workspace if self.pick else 0

    @property
    def disagreements(self) -> list[str]:
        return self.logged.disagreements if self.logged else []

    def row(self, handle: Handle) -> Row:
        return Row(
            problem=self.problem,
            count=self.count,
            solver=self.pick.solver if self.pick else None,
            evidence="find-db" if self.hit else "predicted",
            time_ms=self.cost.ms if self.cost else None,
            estimated=bool(self.cost and self.cost.estimated),
            total_ms=self.total_ms,
            workspace=self.workspace,
            ideal_ms=handle.target.ideal_ms(self.problem.canonical()),
        )

    def as_dict(self) -> dict[str, Any]:
        fields = ("solver", "source", "wti", "time_ms", "workspace", "config")
        return {
            "key": self.problem.key,
            "count": self.count,
            **{name: getattr(self.pick, name, None) for name in fields},
            "estimated_ms": self.cost.ms if self.cost and self.cost.estimated else None,
            "fallback": self.fallback,
            "caveat": self.caveat or None,
            "suspicions": self.suspicions,
            "notes": self.notes,
            "logged": self.logged and attrs.asdict(self.logged),
            "command": command_if_any(self.problem),
        }


def _pick(problem: Problem, handle: Handle) -> Solution | None:
    """Where nothing is to be run, one problem with no solver must not cost the answers for the others."""
    try:
        return api.find_convolution(problem, handle)
    except NoSolution:
        if handle.target.selection_only and handle.mode != "frozen":
            return None
        raise


def _is_recorded(pick: Solution) -> bool:
    return pick._choice.entry is not None


def _cost(
    pick: Solution | None, logged: Logged | None, ranking: Ranking, mirror: Mirror | None
) -> Cost | None:
    if logged and logged.time_ms and not logged.time_is_estimate:
        return Cost(logged.time_ms, "logged")
    if pick is None:
        return None
    if pick.time_ms:
        return Cost(pick.time_ms, "recorded")
    if mirror is not None:
        return Cost(mirror.estimate_ms(ranking.problem, pick.solver), "estimate")
    wti = pick.wti if pick.wti > 0 else 1.0  # one that wins with no WTI is among the fastest kernels
    if wti != WTI_NAIVE and pick.source != "wti":  # preferred to the WTI pick, so presumably no slower
        wti = max(wti, next((choice.wti for choice in ranking.by_wti()), wti))
    ideal_ms = ranking.filters.ctx.target.ideal_ms(ranking.canonical)
    return Cost(ideal_ms / wti, "estimate") if ideal_ms > 0 else None


def _suspicions(pick: Solution | None, ranking: Ranking, mirror: Mirror | None) -> list[str]:
    found = []
    if (record := next(ranking.records(), None)) and record.entries:
        fastest = record.entries[0].solver
        # An entry that only a filter stops is sound, so the filters are left out of this.
        if mirror is not None:
            reason = mirror.dropped(ranking.problem).get(fastest)
        elif fastest not in ranking.solvers:
            reason = "not a registered solver"
        else:
            refusal = ranking.filters.applicability(ranking.solvers[fastest], ranking.canonical)
            reason = None if refusal is None else refusal.reason
        if reason:
            found.append(f"its fastest entry, {fastest}, is dropped: {reason}")
    if pick is not None and (entry := pick._choice.entry) is not None:
        if pick.wti == WTI_NAIVE:
            found.append("the naive solver wins")
        if entry.time_ms is not None and not 0 < entry.time_ms <= LONGEST_PLAUSIBLE_MS:
            found.append(f"the winner's time is {entry.time_ms:g} ms")
    return found
