"""Unique problems with their counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from miopen_py.io.skips import Skips

if TYPE_CHECKING:
    from miopen_py.miopen.log import Log


class Workload(list[Any]):
    """Unique problems in order of first appearance; `counts[problem]` says how often each occurs.

    `skips` counts what its file held besides, and `log` has what MIOpen said there about the problems.
    """

    counts: Counter[Any]

    def __init__(
        self, counted: Iterable[tuple[Any, int]] = (), skips: Skips | None = None, log: Log | None = None
    ) -> None:
        self.skips, self.log = skips or Skips(), log
        self.counts = Counter()
        for problem, count in counted:
            self.counts[problem] += count
        super().__init__(self.counts)

    def __getitem__(self, index: Any) -> Any:
        """A slice keeps its counts."""
        if isinstance(index, slice):
            return Workload(self.items()[index], self.skips, self.log)
        return super().__getitem__(index)

    def items(self) -> list[tuple[Any, int]]:
        """Pairs of a problem and its count."""
        return [(problem, self.counts[problem] or 1) for problem in self]
