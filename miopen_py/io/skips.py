"""Keeps count of what a reader passed over, and says so."""

from __future__ import annotations

import warnings
from collections import Counter

from miopen_py.io import tables

MOST_REPORTED = 100


class Skips:
    """`counts` has everything, by cause. Only the first `MOST_REPORTED` faults are kept word for word."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []

    def fault(self, cause: str, name: str, line: int | str, message: object) -> None:
        self.counts[cause] += 1
        self.remark(name, line, message)

    def remark(self, name: str, line: int | str, message: object) -> None:
        """For a line that was used all the same. A file without lines names the place in words."""
        if len(self.faults) < MOST_REPORTED:
            place = line if isinstance(line, str) else f"line {line}"
            self.faults.append(f"{name}, {place}: {message}")

    def absorb(self, other: Skips) -> None:
        self.counts += other.counts
        self.faults += other.faults[: MOST_REPORTED - len(self.faults)]

    def tally(self) -> str:
        counted = ", ".join(f"{cause} ({count})" for cause, count in self.counts.most_common())
        return f"{self.counts.total()}: {counted}"

    def summary(self) -> str:
        return f"Skipped {self.tally()}." if self.counts else ""

    def warn(self, category: type[Warning]) -> None:
        for fault in self.faults:
            warnings.warn(fault, category, stacklevel=3)
        if len(self.faults) == MOST_REPORTED:
            warnings.warn(f"only the first faults are listed. {self.summary()}", category, stacklevel=3)

    def explanation(self) -> str:
        """Why an input had nothing usable, to append to the error."""
        lines = [*self.faults[:5], self.summary()] if self.counts else []
        return "".join(f"\n  {tables.printable(line)}" for line in lines)
