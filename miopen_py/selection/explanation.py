"""Why each solver won or lost."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import attrs

from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import Refusal, Solver
from miopen_py.errors import tolerating
from miopen_py.io import tables
from miopen_py.miopen.answers import NOT_MODELLED

if TYPE_CHECKING:
    from miopen_py.selection.ranking import Choice, Ranking

_FOLDED_WHOLE, _MOST_REASONS, _MOST_NAMES = 24, 8, 3


@attrs.frozen(kw_only=True)
class Candidate:
    """One solver's row of an `Explanation`.

    `applicable` is the solver's own answer. A filter that stops it shows in `reason`.
    """

    solver: str
    algorithm: str
    applicable: bool
    reason: str
    wti: float | None = None
    time_ms: float | None = None
    config: dict[str, Any] | None = None
    workspace: int | None = None
    rank: int | None = None  # 1 for the pick; None outside the ranking
    stale: bool = False
    caveat: str = ""  # what is uncertain about `applicable`; `reason` repeats it


@attrs.frozen(repr=False)
class Explanation:
    """How every solver fared on one problem. It prints as a table.

    `solver` and `source` are those of the pick, or None if there is none.
    """

    problem: Problem
    target: str
    solver: str | None
    source: str | None
    candidates: list[Candidate]
    notes: list[str]

    def as_dict(self) -> dict[str, Any]:
        """What `miopen-py explain --json` prints for it."""
        return {
            "key": self.problem.key,
            **attrs.asdict(self, filter=lambda field, _: field.name != "problem"),
        }

    def __str__(self) -> str:
        return self._text(folded=True)

    def _text(self, folded: bool) -> str:
        """Folded, the solvers that do not apply take a line for each reason instead of a row each."""
        refused = [c for c in self.candidates if folded and not c.applicable]
        pick = tables.printable(f"{self.solver} ({self.source})") if self.solver else "none"
        rows = [
            (
                c.rank,
                c.solver,
                "yes" if c.applicable else NOT_MODELLED if c.reason.startswith(NOT_MODELLED) else "no",
                tables.wti(c.wti),
                tables.milliseconds(c.time_ms) + " (stale)" * c.stale,
                tables.size(c.workspace),
                c.reason,
            )
            for c in self.candidates
            if c.applicable or not folded
        ]
        table = tables.render(rows, ["#", "solver", "applicable", "WTI", "ms", "workspace", "reason"])
        heading = [f"{self.problem.label()} on {self.target}", f"key:  {self.problem.key}", f"pick: {pick}"]
        notes = [f"note: {tables.printable(note)}" for note in self.notes]
        return "\n\n".join(
            filter(None, map("\n".join, [heading, [table] * bool(rows), _folded(refused), notes]))
        )

    __repr__ = __str__


def _folded(refused: list[Candidate]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for candidate in refused:
        by_reason.setdefault(candidate.reason, []).append(candidate.solver)
    groups = list(by_reason.items())
    shown = groups if len(refused) <= _FOLDED_WHOLE else groups[:_MOST_REASONS]
    most = len(refused) if len(refused) <= _FOLDED_WHOLE else _MOST_NAMES
    lines = []
    for reason, names in shown:
        others = f" and {len(names) - most} more" * (len(names) > most)
        lines.append(tables.printable(f"  {', '.join(names[:most])}{others}: {reason}"))
    if rest := sum(len(names) for _, names in groups[len(shown) :]):
        lines.append(f"  and {rest} more; `explain --all` and `candidates` have every one")
    return [f"{tables.counted(len(refused), 'other solver')} cannot be used:", *lines] if refused else []


def explain(ranking: Ranking, mode: str) -> Explanation:
    recorded = list(ranking.recorded())
    choices = recorded or list(ranking.predicted())
    source = choices[0].source if choices else None
    ranked = [_ranked(ranking, choice, choices[0], rank) for rank, choice in enumerate(choices, 1)]
    listed = {candidate.solver for candidate in ranked}
    others = [_unranked(ranking, s, source) for name, s in ranking.solvers.items() if name not in listed]
    others.sort(key=lambda candidate: (not candidate.applicable, -_promise(ranking, candidate)))
    return Explanation(
        ranking.problem,
        ranking.filters.ctx.target.identity.name,
        ranked[0].solver if ranked else None,
        source,
        ranked + others,
        [
            *ranking.filters.rules.scope(),
            *_notes(ranking, mode, bool(recorded)),
            *environment_notes(ranking),
        ],
    )


def _promise(ranking: Ranking, candidate: Candidate) -> float:
    """Higher for a solver whose refusal is more likely to have decided the pick."""
    solver, filters = ranking.solvers[candidate.solver], ranking.filters
    if candidate.applicable or "direction" in candidate.reason or not filters.is_dynamic(solver):
        return -math.inf
    # Only a mirror's solvers can rate a problem that they refuse.
    with tolerating(Exception):  # and even they need not
        return solver.GetWti(filters.ctx, ranking.canonical) if filters.rules.mirrors else 0.0
    return 0.0


def environment_notes(ranking: Ranking) -> list[str]:
    """Names each environment setting without which the pick would be another."""

    def answer(of: Ranking) -> str:
        best = of.best()
        return f"{best.option.solver.name} ({best.source})" if best else "none"

    return [
        f"{setting} changed the answer: without it the pick is {otherwise}"
        for setting, target in ranking.filters.rules.variations().items()
        if (otherwise := answer(ranking.on(target))) != answer(ranking)
    ]


def _ranked(ranking: Ranking, choice: Choice, best: Choice, rank: int) -> Candidate:
    if choice.entry is None and choice.source != "wti":
        reason = (
            f"picked: ranked first by {choice.source}" if rank == 1 else f"ranked lower by {choice.source}"
        )
    elif choice.entry is None:
        tie = "the same WTI as the pick, registered later"
        reason = "picked: the highest WTI" if rank == 1 else tie if choice.wti == best.wti else "a lower WTI"
    elif rank == 1:
        reason = "picked: the fastest recorded"
    elif choice.time_ms and best.time_ms and choice.time_ms > best.time_ms:
        reason = f"takes {choice.time_ms / best.time_ms:.2f}x the pick's time"
    else:
        reason = "recorded as no faster than the pick"
    option = choice.option
    return Candidate(
        solver=option.solver.name,
        algorithm=option.solver.algorithm,
        **_applicable(ranking, option.solver, reason),
        wti=choice.wti,
        time_ms=choice.time_ms,
        config=dict(option.config),
        workspace=option.workspace,
        rank=rank,
        stale=choice.entry is not None and ranking.is_stale(choice.entry),
    )


def _unranked(ranking: Ranking, solver: Solver, source: str | None) -> Candidate:
    facts: dict[str, Any] = {"solver": solver.name, "algorithm": solver.algorithm}
    if (refusal := ranking.filters.applicability(solver, ranking.canonical)) is not None:
        return Candidate(**facts, applicable=False, reason=refusal.reason)
    wti = ranking.filters.wti(solver, ranking.canonical)
    option = refusal if (refusal := ranking.refusal(solver)) is not None else ranking.default_option(solver)
    facts["wti"] = None if isinstance(wti, Refusal) else wti
    if isinstance(option, Refusal):
        return Candidate(**facts, **_applicable(ranking, solver, option.reason))
    if source in ("find-db", "borrowed"):
        reason = "has no usable entry in the find-db record"
    elif source not in ("wti", None):
        reason = f"not ranked by {source}"
    elif (skipped := ranking.filters.rules.skipped("wti")) is not None:
        reason = skipped.reason
    elif isinstance(wti, Refusal):
        reason = wti.reason
    else:
        reason = f"{'its WTI is unknown' if wti < 0 else 'not dynamic'}, so only tuning can pick it"
    facts |= _applicable(ranking, solver, reason)
    return Candidate(**facts, config=option.config, workspace=option.workspace)


def _applicable(ranking: Ranking, solver: Solver, reason: str) -> dict[str, Any]:
    caveat = ranking.filters.rules.caveat(solver)
    return {"applicable": True, "reason": f"{reason} ({caveat})" if caveat else reason, "caveat": caveat}


def _notes(ranking: Ranking, mode: str, hit: bool) -> list[str]:
    notes = []
    if (record := next(ranking.records(), None)) is not None:
        if record.hardware.name != ranking.filters.ctx.target.identity.name:
            notes.append(f"the nearest record is borrowed from {record.hardware.name}")
        if record.source_file:
            notes.append(f"the record comes from {record.source_file}")
        if record.key != ranking.problem.key:
            notes.append(f"it has no record of its own, and uses that of {record.key}")
        if not record.complete:
            notes.append("the record's search ran out of budget; tune again to finish it")
        if added := ranking.unmeasured(record):
            notes.append(f"the record is stale: it has no trial of {', '.join(added)}; tune again")
        if (pick := ranking.overlooked_pick(record)) is not None:
            notes.append(f"the record is ignored: its search never tried {pick.option.solver.name}")
        verdicts = [(entry.solver, ranking.judge(entry)) for entry in record.entries]
        dropped = {solver: verdict.reason for solver, verdict in verdicts if isinstance(verdict, Refusal)}
        notes += [f"a recorded entry of {solver} is dropped: {reason}" for solver, reason in dropped.items()]
    heuristic = None if hit else ranking.heuristic
    if heuristic is not None and isinstance(suggested := ranking.suggested(heuristic), Refusal):
        notes.append(f"{heuristic.name} declined, so WTI decides: {suggested.reason}")
    if mode == "normal" or (mode != "fast" and not hit):
        action = "raises an error" if mode == "frozen" else "measures"
        notes.append(f"in mode {mode}, finding this problem {action} instead")
    return notes + ranking.filters.rules.notes(ranking.problem, hit)
