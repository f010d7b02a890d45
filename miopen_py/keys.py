"""From a stored key back to its problem, for every problem type that the library defines."""

from __future__ import annotations

from typing import Any

from miopen_py.conv.problem import ConvProblem
from miopen_py.embedding.keys import PREFIX
from miopen_py.embedding.problem import EmbeddingProblem

KeyedProblem = ConvProblem | EmbeddingProblem


def problem_of_key(key: Any) -> KeyedProblem:
    """Raises `BadProblem` for a key of any other type."""
    is_embedding = isinstance(key, str) and key.lstrip().lower().startswith(PREFIX)
    return (EmbeddingProblem if is_embedding else ConvProblem).from_key(key)
