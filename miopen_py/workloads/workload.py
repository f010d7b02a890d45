"""Unique problems with their counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from miopen_py.conv import problem as conv
from miopen_py.embedding import problem as embedding
from miopen_py.embedding.problem import EmbeddingProblem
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

    def __getitem__(self, index: Any) -> Any:
        """A slice keeps its counts."""
        if isinstance(index, slice):
            return Workload(self.items()[index], self.skips, self.log)
        return super().__getitem__(index)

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
        if batch is dtype is layout is direction is None:
            return self
        variants = [
            (turn, _changed(problem, batch, dtype, layout, one), count)
            for problem, count in self.items()
            for turn, one in enumerate(directions(direction, type(problem)))
        ]
        variants.sort(key=lambda variant: variant[0])
        return Workload(((problem, count) for _, problem, count in variants), self.skips, self.log)


def directions(text: Any, kind: Any) -> Iterable[Any]:
    if not isinstance(text, str):
        return [text]
    if text.lower() == "all":
        return embedding.DIRECTIONS if issubclass(kind, EmbeddingProblem) else conv.DIRECTIONS
    return dict.fromkeys(word.strip() for word in text.split(","))


def _changed(problem: Any, batch: Any, dtype: Any, layout: Any, direction: Any) -> Any:
    """An embedding has no layout, and its tables are never bf16."""
    is_embedding = isinstance(problem, EmbeddingProblem)
    if is_embedding:
        given = {"batch": batch, "grad_dtype": dtype, "weights_dtype": None if dtype == "bf16" else dtype}
    else:
        given = {"n": batch, "dtype": dtype, "layout": layout}
    changes = {name: value for name, value in {**given, "direction": direction}.items() if value is not None}
    try:
        if is_embedding or problem.fusion is None:
            return problem.replace(**changes)
        # Going through `fuse` again refuses a direction or type that cannot be fused.
        return problem.plain.replace(**changes).fuse(**problem.fusion.arguments())
    except BadProblem as error:
        raise BadProblem(f"{problem.label()}: {error}") from None
