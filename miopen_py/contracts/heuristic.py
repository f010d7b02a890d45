"""A ranking that takes WTI's place on a find-db miss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import attrs

from miopen_py.contracts.solver import Config, Context, Refusal


@attrs.frozen
class Suggestion:
    """A solver that a heuristic proposes. Without a usable `config`, its default one serves."""

    solver: str
    config: Config | None = None


class Heuristic(ABC):
    """Ranks solvers for a problem that has no record.

    Its suggestions must still pass every filter. If none does, or if it declines, WTI decides.
    """

    # What `Handle(heuristic=...)` and `Solution.source` call it.
    name: ClassVar[str]
    dynamic_only: ClassVar[bool] = True

    def refresh(self) -> None:  # noqa: B027
        """Called when the find-db has changed."""

    @abstractmethod
    def rank(self, ctx: Context, problem: Any) -> Iterable[Suggestion] | Refusal:
        """Solvers for a canonical problem, best first and applicable or not; or why it declines."""
