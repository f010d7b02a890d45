"""Unique problems with their counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from miopen_py.conv.problem import DIRECTIONS
from miopen_py.errors import BadProblem
from miopen_py.files.skips import Skips

if TYPE_CHECKING:
    from miopen_py.miopen.log import Log


class Workload(list[Any]):
    """Unique problems in order of first appearance; `counts[problem]` says how often each occurs.

    `skips` counts what its file held besides, and `log` has what MIOpen said there about the problems.
    """

    def __init__(
        self, counted: Iterable[tuple[Any, int]] = (), skips: Skips | None = None, log: Log | None = None
    ) -> None:
        self.skips, self.log = skips or Skips(), log
        self.counts: Counter[Any] = Counter()
        for problem, count in counted:
            self.counts[problem] += count
        super().__init__(self.counts)

    def items(self) -> list[tuple[Any, int]]:
        return [(problem, self.counts[problem] or 1) for problem in self]

    def overridden(
        self,
        *,
        batch: int | None = None,
        dtype: str | None = None,
        layout: str | None = None,
        direction: str | None = None,
    ) -> Workload:
        """With these fields replaced in every problem. `direction` may be "all", or several with commas."""
        given = {"n": batch, "dtype": dtype, "layout": layout}
        changes = [{field: value for field, value in given.items() if value is not None}]
        if direction is not None:
            changes = [{**changes[0], "direction": one} for one in directions(direction)]
        if not changes[0]:
            return self
        counted = ((_changed(problem, change), n) for change in changes for problem, n in self.items())
        return Workload(counted, self.skips, self.log)


def directions(text: Any) -> Iterable[Any]:
    if not isinstance(text, str):
        return [text]
    return DIRECTIONS if text.lower() == "all" else dict.fromkeys(word.strip() for word in text.split(","))


def _changed(problem: Any, changes: dict[str, Any]) -> Any:
    try:
        if problem.fusion is None:
            return problem.replace(**changes)
        # Going through `fuse` again refuses a direction or type that cannot be fused.
        return problem.plain.replace(**changes).fuse(**problem.fusion.arguments())
    except BadProblem as error:
        raise BadProblem(f"{problem.label()}: {error}") from None
