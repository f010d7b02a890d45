"""`heuristic="learned"`: the ranker that the find-db holds for this hardware, or for the nearest."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from miopen_py.contracts.heuristic import Heuristic, Suggestion
from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import Context, Refusal
from miopen_py.selection.filters import Filters
from miopen_py.tuning.learning.ranker import KIND, Ranker

if TYPE_CHECKING:
    from miopen_py.registry.solvers import Registry
    from miopen_py.storage.store import Store


class Learned(Heuristic):
    name = KIND
    dynamic_only = False

    def __init__(self, filters: Filters, registry: Registry, ranker: Ranker | Refusal) -> None:
        self._filters, self._registry, self._ranker = filters, registry, ranker

    def rank(self, ctx: Context, problem: Problem) -> Iterable[Suggestion] | Refusal:
        if isinstance(self._ranker, Refusal):
            return self._ranker
        solvers = self._registry._solvers_for(ctx.target.family, type(problem))
        return self._ranker.rank(self._filters, solvers, problem)


class Stored(Learned):
    """Reads the ranker at the first miss, and again after the find-db has changed."""

    def __init__(self, filters: Filters, registry: Registry, store: Store) -> None:
        super().__init__(filters, registry, _parsed(None))
        self._store = store
        self._text: str | None = None
        self._current = False

    def refresh(self) -> None:
        self._current = False

    def rank(self, ctx: Context, problem: Problem) -> Iterable[Suggestion] | Refusal:
        if not self._current:
            if (text := self._store.model(KIND)) != self._text:
                self._ranker, self._text = _parsed(text), text
            self._current = True
        return super().rank(ctx, problem)


def _parsed(text: str | None) -> Ranker | Refusal:
    if text is None:
        return Refusal("the find-db holds no ranker for this target; `miopen-py learn` fits one")
    try:
        return Ranker.from_json(text)
    except ValueError as error:
        return Refusal(f"the stored ranker cannot be used ({error}); run `miopen-py learn` again")
