"""Tells problem types apart, by a stored key or by the names of fields."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from miopen_py.contracts.listed import PROBLEM_TYPES, ListedProblem
from miopen_py.problems import (  # noqa: F401 (registers)
    attention,
    bottleneck,
    concat,
    copy,
    elementwise,
    matmul,
    norm,
    pair,
    pool,
    projection,
    reduce,
    resize,
    softmax,
)
from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.problems.norm_sums import NormSumsProblem  # noqa: F401 (registers)


def registered_type(key: Any) -> Any:
    """The type whose prefix starts this key, or None. Convolutions have MIOpen's keys, with no prefix."""
    if not isinstance(key, str):
        return None
    return PROBLEM_TYPES.get(key.lstrip().partition("-")[0].lower() + "-")


def problem_of_key(key: Any) -> ListedProblem:
    """Raises `BadProblem` for a key of an unknown type."""
    return (registered_type(key) or ConvProblem).from_key(key)


def kind_with(field_names: Collection[str]) -> type[ListedProblem]:
    """The type whose first required field is among these; by default, a convolution."""
    for kind in PROBLEM_TYPES.values():
        if any(name in field_names for name in getattr(kind, "_required", ())[:1]):
            return kind
    return ConvProblem
