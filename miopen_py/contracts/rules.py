"""How a target departs from the usual order of selection."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import Refusal, Solver

if TYPE_CHECKING:
    from finddb import Record
    from miopen_py.contracts.heuristic import Heuristic
    from miopen_py.contracts.target import Target


class SelectionRules:
    """How a target that models another library departs from the usual order of selection."""

    mirrors: str = ""  # that library's name and version
    # Whether a hit has the workspace that was recorded, rather than the one that its solver computes.
    trusts_recorded_workspace: ClassVar[bool] = False

    # Files in MIOpen's format that are read before the handle's `db`, and in place of an absent `system_db`.
    user_file: Path | None = None
    system_file: Path | None = None

    def disabled(self, solver: Solver) -> Refusal | None:
        """Why the environment rules a solver out everywhere, if it does."""
        return None

    def skipped(self, step: str) -> Refusal | None:
        """Why the environment turns off "find-db", "wti" or the heuristic of that name, if it does."""
        return None

    def recorded_solver(self, name: str, algorithm: str, registered: Solver | None) -> Solver | Refusal:
        """The solver that judges a recorded entry."""
        return Refusal("not a registered solver") if registered is None else registered

    def _serving(self, records: list[Record]) -> list[Record]:
        """Of one database's records for a key, those that may serve."""
        return records

    def _vouches_for(self, record: Record, solver: Solver, problem: Problem) -> bool:
        """Whether a measured entry outranks its solver's own refusal."""
        return False

    def _estimated_ms(self, solver: Solver, problem: Problem) -> float | None:
        """About how long a call takes, if the target has a model for every solver."""
        return None

    def heuristic(self, name: str) -> Heuristic | Refusal:
        """A heuristic of the target's own."""
        return Refusal("this target has no such heuristic")

    def variations(self) -> Mapping[str, Target]:
        """For each environment setting in force, such as "NAME=0", the target as it would be without it."""
        return {}

    def caveat(self, solver: Solver) -> str:
        """What is not known about a solver that calls itself applicable."""
        return ""

    def scope(self) -> list[str]:
        """Sentences on what the answers stand for."""
        return []

    def notes(self, problem: Problem, hit: bool) -> list[str]:
        """Remarks on one problem's answer."""
        return []

    def stops_to_measure(self, hit: bool) -> bool:
        """Whether the mirrored library would benchmark after such a lookup."""
        return False
