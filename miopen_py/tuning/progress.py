"""Progress on standard error: a bar on a terminal, else a line for each finished problem."""

from __future__ import annotations

import sys

from tqdm import tqdm

from miopen_py.io import tables
from miopen_py.tuning.report import ProblemReport


class Progress:
    def __init__(self, total: int, shown: bool | None) -> None:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._bar = (
            tqdm(total=total, unit="problem", leave=False) if on_terminal and shown is not False else None
        )
        self._lines = bool(shown) and not on_terminal
        self._total, self._done = total, 0

    def doing(self, activity: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(activity)

    def finished(self, report: ProblemReport) -> None:
        self._done += 1
        if self._bar is not None:
            self._bar.update()
        elif self._lines and report.measurements:
            outcome = report.tuned.solver if report.tuned else "none passed"
            trials = tables.counted(report.measurements, "trial")
            print(
                f"[{self._done}/{self._total}] {report.problem.label()}: {outcome}, {trials}", file=sys.stderr
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
