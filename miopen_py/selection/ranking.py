"""Ranks the solvers for one problem: by its find-db record, or else by the heuristic."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from finddb import Entry, Record, Trial
from miopen_py import provenance
from miopen_py.problem import Problem
from miopen_py.selection.screen import Option, Screen
from miopen_py.solver import WTI_UNKNOWN, Refusal, Solver

if TYPE_CHECKING:
    from miopen_py.store import Store


@attrs.frozen
class Choice:
    """An option with the grounds for choosing it."""

    option: Option
    source: str
    wti: float
    time_ms: float | None = None
    entry: Entry | None = None


class Ranking:
    """Both rankings are lazy, so that finding the best pays for no more than that."""

    def __init__(
        self,
        screen: Screen,
        store: Store,
        solvers: Mapping[str, Solver],
        problem: Problem,
        unbuildable: Mapping[str, Refusal],
    ) -> None:
        self.screen, self.solvers, self.problem = screen, solvers, problem
        self.canonical = problem.canonical()
        self._store, self._unbuildable = store, unbuildable
        self._records, self._failures = store.lookup(problem.key)

    def refusal(self, solver: Solver) -> Refusal | None:
        if solver.name in self._unbuildable:
            return self._unbuildable[solver.name]
        return self.screen.refusal(solver, self.canonical)

    def wti(self, solver: Solver) -> float:
        wti = self.screen.wti(solver, self.canonical)
        return WTI_UNKNOWN if isinstance(wti, Refusal) else wti

    def failure(self, solver: Solver, config: Mapping[str, Any]) -> Trial | None:
        """A current trial in which this solver and config were wrong or crashed."""
        for trial in self._failures:
            same = trial.solver == solver.name and trial.config == config
            if same and trial.versions == provenance.versions(self.screen.ctx.target, solver):
                return trial
        return None

    def default_option(self, solver: Solver) -> Option | Refusal:
        """The first usable config of an applicable solver, else why the very first is not."""
        first_refusal = None
        for option in self.screen.options(solver, self.canonical):
            if isinstance(option, Option):
                if (trial := self.failure(solver, option.config)) is None:
                    return option
                option = Refusal(f"its trial's outcome was {trial.outcome}: {trial.detail}")
            if first_refusal is None:
                first_refusal = option
        return Refusal("it has no config for this problem") if first_refusal is None else first_refusal

    def by_wti(self) -> Iterator[Choice]:
        scored = []
        for solver in self.solvers.values():
            if (
                self.refusal(solver) is None
                and (wti := self.wti(solver)) >= 0
                and self.screen.is_dynamic(solver)
            ):
                scored.append((wti, solver))
        scored.sort(key=lambda pair: -pair[0])  # stable, so ties keep registration order
        for wti, solver in scored:
            if isinstance(option := self.default_option(solver), Option):
                yield Choice(option, "wti", wti)

    def recorded(self) -> Iterator[Choice]:
        """Each solver's best surviving entry, from the first record that has any."""
        for record in self.records():
            if self.overlooked_pick(record) is None:
                choices = self._survivors(record)
                if (best := next(choices, None)) is not None:
                    yield best
                    yield from choices
                    return

    def records(self) -> Iterator[Record]:
        yield from self._records
        if not self._records:
            for key in self.problem.fallback_keys:
                yield from self._store.lookup(key)[0]

    def overlooked_pick(self, record: Record) -> Choice | None:
        """This handle's WTI pick, if the record's search never tried it: the record could be worse."""
        if record.skipped and (pick := next(self.by_wti(), None)) is not None:
            tried = record.skipped.get(pick.option.solver.name)
            if tried is not None and pick.option.config not in tried:
                return pick
        return None

    def judge(self, entry: Entry) -> Option | Refusal:
        solver = self.solvers.get(entry.solver)
        if solver is None:
            return Refusal("not a registered solver")
        if (refusal := self.refusal(solver)) is not None:
            return refusal
        if entry.config is None:
            return self.default_option(solver)
        if (trial := self.failure(solver, entry.config)) is not None:
            return Refusal(f"its trial's outcome was {trial.outcome}: {trial.detail}")
        return self.screen.admit(solver, self.canonical, dict(entry.config))

    def _survivors(self, record: Record) -> Iterator[Choice]:
        own_hardware = record.hardware.name == self._store.hardware.name
        measured = own_hardware and record.key == self.problem.key
        seen = set()
        for entry in record.entries:
            if entry.solver not in seen and isinstance(option := self.judge(entry), Option):
                seen.add(entry.solver)
                source = "find-db" if own_hardware else "borrowed"
                yield Choice(
                    option, source, self.wti(option.solver), entry.time_ms if measured else None, entry
                )

    def is_stale(self, entry: Entry) -> bool:
        """Whether an entry of a registered solver was measured with other versions."""
        solver = self.solvers.get(entry.solver)
        if solver is None or not entry.stamp:
            return False
        return entry.stamp != provenance.stamp(provenance.versions(self.screen.ctx.target, solver))
