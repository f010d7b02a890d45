"""Replaces the batch, type, layout or direction of every problem in a workload."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from miopen_py.contracts.listed import ListedProblem
from miopen_py.contracts.problem import Problem
from miopen_py.errors import BadProblem
from miopen_py.workloads.workload import Workload


def overridden(workload: Workload, direction: Any, **overrides: Any) -> Workload:
    """Problems come direction by direction. None changes nothing."""
    if direction is None and all(value is None for value in overrides.values()):
        return workload
    variants = [
        (turn, _changed(problem, direction=one, **overrides), count)
        for problem, count in workload.items()
        for turn, one in enumerate(directions(direction, type(problem)))
    ]
    variants.sort(key=lambda variant: variant[0])
    return Workload(((problem, count) for _, problem, count in variants), workload.skips, workload.log)


def directions(text: Any, kind: type[Problem]) -> Iterable[Any]:
    """From one, "all", or several with commas."""
    if not (isinstance(text, str) and issubclass(kind, ListedProblem)):
        return [text]
    if text.lower() == "all":
        return kind._directions
    words = list(dict.fromkeys(word.strip() for word in text.split(",")))
    return words if len(kind._directions) > 1 else words[:1]  # or it would count once for each


def _changed(problem: Problem, **overrides: Any) -> Problem:
    if not isinstance(problem, ListedProblem):
        return problem
    try:
        return problem._overridden(**overrides)
    except BadProblem as error:
        raise BadProblem(f"{problem.label()}: {error}") from None
