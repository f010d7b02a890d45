"""From a stored key back to its problem, for every problem type that the library defines."""

from __future__ import annotations

from miopen_py.conv.problem import ConvProblem
from miopen_py.problem import Problem


def problem_of_key(key: str) -> Problem:
    """Raises `BadProblem` for a key of any other type."""
    return ConvProblem.from_key(key)
