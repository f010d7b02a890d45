"""Sets what a log says about a problem beside our prediction."""

from __future__ import annotations

import attrs

from miopen_py.diagnosis.outcome import is_made_up
from miopen_py.execution.solution import Solution
from miopen_py.io import tables
from miopen_py.miopen.log import Observed
from miopen_py.selection.ranking import Ranking

# Times further apart than this are not explained by noise.
_NOTABLE_RATIO = 2.0


@attrs.frozen
class Logged:
    solver: str | None
    time_ms: float | None
    time_is_estimate: bool
    workspace: int | None
    refusals: list[str]
    disagreements: list[str]

    @classmethod
    def of(cls, observed: Observed, ranking: Ranking, pick: Solution | None) -> Logged | None:
        """None if the log says nothing that can be shown."""
        if observed.solver is None and observed.entries:  # a record in the input is evidence too
            best = observed.entries[0]
            observed = attrs.evolve(
                observed, solver=best.solver, time_ms=best.time_ms, workspace=best.workspace, measured=True
            )
        solver = observed.solver
        if solver is not None and solver.isdigit():
            numbered = (
                name for name, one in ranking.solvers.items() if str(getattr(one, "id", "")) == solver
            )
            solver = next(numbered, f"solver {solver}")
        estimate = is_made_up(observed, solver, ranking)
        refusals = [
            f"{name} was refused: it required {required} bytes of workspace"
            + f" and got {provided}" * (provided is not None)
            for name, (required, provided) in observed.refusals.items()
        ]
        disagreements = ["the driver's verification failed"] * observed.failed
        if pick is not None:
            disagreements += _disagreements(observed, solver, estimate, pick)
        if not (solver or refusals or disagreements or observed.time_ms is not None):
            return None
        return cls(solver, observed.time_ms, estimate, observed.workspace, refusals, disagreements)

    def text(self) -> str:
        time = f"{tables.milliseconds(self.time_ms)} ms" + " (estimate)" * self.time_is_estimate
        parts = [self.solver, self.time_ms is not None and time, bool(self.refusals) and "workspace refused"]
        return ", ".join(part for part in parts if part)


def _disagreements(observed: Observed, solver: str | None, estimate: bool, pick: Solution) -> list[str]:
    found = []
    if pick.solver in observed.refusals:
        provided = observed.refusals[pick.solver][1] or 0
        found.append(f"our pick {pick.solver} was refused its workspace; try --workspace-limit {provided}")
    if solver not in (None, pick.solver):
        return [f"MIOpen chose {solver}, and we predict {pick.solver}", *found]
    if observed.workspace not in (None, pick.workspace):
        found.append(f"MIOpen took {observed.workspace} bytes of workspace, and we predict {pick.workspace}")
    logged_ms, recorded_ms = None if estimate else observed.time_ms, pick.time_ms
    if logged_ms and recorded_ms and not 1 / _NOTABLE_RATIO <= logged_ms / recorded_ms <= _NOTABLE_RATIO:
        found.append(f"it took {logged_ms:g} ms, and the record says {recorded_ms:g} ms")
    return found
