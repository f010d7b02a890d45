"""A convolution in a few words, for tables and messages."""

from __future__ import annotations

from typing import TYPE_CHECKING

from miopen_py.problems.conv import keys

if TYPE_CHECKING:
    from miopen_py.problems.conv.problem import ConvProblem


def label(problem: ConvProblem) -> str:
    def sides(values: tuple[int, ...]) -> str:
        return "x".join(map(str, values))

    words = [
        problem.direction,
        f"n{problem.n}",
        f"{problem.c}>{problem.k}",
        sides(problem.size),
        f"f{sides(problem.filter)}",
    ]
    for letter, values, usual in (
        ("s", problem.stride, 1),
        ("p", problem.pad, 0),
        ("d", problem.dilation, 1),
    ):
        if set(values) != {usual}:
            words.append(letter + sides(values[:1] if len(set(values)) == 1 else values))
    if problem.pad_end is not None:
        words.append(f"end({','.join(map(str, problem.pad_end))})")
    words += [f"g{problem.groups}"] * (problem.groups > 1) + ["transposed"] * problem.transposed
    return " ".join([*words, problem.dtype, problem.layout]) + keys.suffix(
        problem.fusion, problem.constant_weights
    )
