"""What a tuning run found."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import attrs

from miopen_py.contracts.problem import Problem
from miopen_py.io import tables


@attrs.frozen
class Pick:
    """A solver and config, with its measured time."""

    solver: str
    config: dict[str, Any]
    time_ms: float | None


@attrs.frozen
class FailedTrial:
    """A solver and config that was wrong, crashed, timed out or was skipped."""

    solver: str
    config: dict[str, Any]
    outcome: str  # "wrong", "crashed", "timed out" or "skipped"
    detail: str


@attrs.frozen
class ProblemReport:
    """What tuning did for one problem.

    `tuned` is None if no solver passed. `complete` is false if the budget ended the search.
    """

    problem: Problem
    untuned: Pick | None
    tuned: Pick | None
    measurements: int
    complete: bool
    failures: list[FailedTrial]

    @property
    def key(self) -> str:
        return self.problem.key

    @property
    def gain(self) -> float | None:
        """The untuned pick's time over the tuned pick's."""
        if self.untuned and self.tuned and self.untuned.time_ms and self.tuned.time_ms:
            return self.untuned.time_ms / self.tuned.time_ms
        return None

    def as_dict(self) -> dict[str, Any]:
        """What `miopen-py tune --json` prints for it."""
        fields = attrs.asdict(self, filter=lambda field, _: field.name != "problem")
        return {"key": self.key, **fields, "gain": self.gain}


@attrs.frozen(repr=False)
class TuningReport:
    """What `tune` did. It prints as a table, and iterates over a `ProblemReport` for each problem."""

    target: str
    problems: list[ProblemReport]
    seconds: float
    compiles: int
    unfinished: int = 0  # problems that an interruption left without a report
    save_error: str | None = None  # why results exist in this handle's memory only

    @property
    def measurements(self) -> int:
        return sum(problem.measurements for problem in self.problems)

    @property
    def unsolved(self) -> list[ProblemReport]:
        return [problem for problem in self.problems if problem.tuned is None]

    @property
    def ok(self) -> bool:
        return not (self.unsolved or self.unfinished or self.save_error)

    def _joined(self, *others: TuningReport) -> TuningReport:
        """One report of several runs."""
        runs = (self, *others)
        return TuningReport(
            ", ".join(run.target for run in runs),
            [problem for run in runs for problem in run.problems],
            sum(run.seconds for run in runs),
            sum(run.compiles for run in runs),
            sum(run.unfinished for run in runs),
            next((run.save_error for run in runs if run.save_error), None),
        )

    def __iter__(self) -> Iterator[ProblemReport]:
        return iter(self.problems)

    def __len__(self) -> int:
        return len(self.problems)

    def __str__(self) -> str:
        rows = [
            (
                report.problem.label(),
                report.untuned and report.untuned.solver,
                report.untuned and tables.milliseconds(report.untuned.time_ms),
                report.tuned.solver + " (partial search)" * (not report.complete)
                if report.tuned
                else "NONE PASSED",
                report.tuned and tables.milliseconds(report.tuned.time_ms),
                report.gain and f"{report.gain:.2f}x",
                report.measurements,
            )
            for report in self.problems
        ]
        table = tables.render(rows, ["problem", "untuned pick", "ms", "tuned pick", "ms", "gain", "trials"])
        return "\n".join([table, "", *self._failure_lines(), self.summary()])

    __repr__ = __str__

    def html(self) -> str:
        """One self-contained page."""
        from miopen_py.tuning.report_page import render

        return render(self)

    def _failure_lines(self) -> list[str]:
        failures = [failure for report in self.problems for failure in report.failures]
        counts = Counter((failure.solver, failure.outcome) for failure in failures)
        examples = {(failure.solver, failure.outcome): failure.detail for failure in reversed(failures)}
        return [
            tables.printable(
                f"{solver}: {outcome} in {tables.counted(count, 'trial')}: {examples[solver, outcome]}"
            )
            for (solver, outcome), count in counts.items()
        ]

    def summary(self) -> str:
        """The totals, as text."""
        text = (
            f"{tables.counted(len(self.problems), 'problem')} on {self.target} in {self.seconds:.1f} s: "
            f"{tables.counted(self.measurements, 'measurement')}, {tables.counted(self.compiles, 'compile')}."
        )
        if self.unfinished:
            text += f" Interrupted with {self.unfinished} to go; tuning again resumes from the saved trials."
        return text


class TuningInterrupted(KeyboardInterrupt):
    """Ctrl-C during `tune`. `report` covers the problems that were finished."""

    report: TuningReport

    def __init__(self, report: TuningReport) -> None:
        super().__init__(report.summary())
        self.report = report
