"""Tells the library's problem types apart, by a stored key or by the names of fields."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from miopen_py.contracts.listed import ListedProblem
from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.problems.embedding.keys import PREFIX
from miopen_py.problems.embedding.problem import EmbeddingProblem


def problem_of_key(key: Any) -> ListedProblem:
    """Raises `BadProblem` for a key of any other type."""
    is_embedding = isinstance(key, str) and key.lstrip().lower().startswith(PREFIX)
    return (EmbeddingProblem if is_embedding else ConvProblem).from_key(key)


def kind_with(field_names: Collection[str]) -> type[ListedProblem]:
    return EmbeddingProblem if "tables" in field_names else ConvProblem
