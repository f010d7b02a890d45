"""Shapes that gave wrong results, crashed or ran slowly in public reports on MIOpen, cuDNN and PyTorch.

They are shrunk, so that every solver can be checked. `make test-reported` runs each one's pick at full size.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import miopen_py as mi

REPORTS = [
    json.loads(line)
    for name in ("reported-convolutions.jsonl", "slow-convolutions.jsonl")
    for line in Path(__file__).with_name(name).read_text().splitlines()
]


def fields_of(valid):
    for report in REPORTS:
        fields = {name: value for name, value in report.items() if name != "kind"}
        if (report["kind"] != "invalid") == valid:
            for direction in ("fwd", "bwd", "wrw") if fields["direction"] == "all" else [fields["direction"]]:
                yield {**fields, "direction": direction}


def shrunk(problem, flops=3e8, traffic=2e7):
    """Halve the batch, then the longest side, then the channels, until the problem is small."""
    if problem.transposed:  # the naive solver tries every tap for every output
        problem = problem.replace(n=min(problem.n, 9))
    while problem.flops > flops or problem.traffic > traffic:
        reach = [d * (f - 1) + 1 for d, f in zip(problem.dilation, problem.filter, strict=True)]
        longest = int(np.argmax(np.subtract(problem.size, reach)))
        if problem.n > 1:
            problem = problem.replace(n=problem.n // 2)
        elif problem.size[longest] > 2 * reach[longest] + 4:
            problem = problem.replace(
                size=[s // 2 if i == longest else s for i, s in enumerate(problem.size)]
            )
        else:
            problem = problem.replace(
                c=max(problem.c // 2, 1), k=max(problem.k // 2, 1), groups=max(problem.groups // 2, 1)
            )
    return problem


def check_whole(problem):
    solution = mi.find_convolution(problem, mi.Handle(db=":memory:"))
    assert solution.solver != "CpuNaive"
    if problem.traffic + solution.workspace > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2:
        pytest.skip("needs more than half of this machine's memory")
    rng = np.random.default_rng(0)
    inputs = problem.sample(rng)
    result = solution(*(inputs[operand.name] for operand in problem.operands[:2])).reshape(-1)
    indices = np.append(rng.integers(0, result.size, 500), result.size - 1)
    expected = problem.reference_at(inputs, "out", indices)
    error = np.abs(result[indices].astype(np.float64) - expected).max()
    assert error <= problem.tolerance("standard") * np.abs(expected).max()


@pytest.mark.parametrize(
    "problem", [mi.ConvProblem(**f) for f in fields_of(valid=True)], ids=lambda problem: problem.label()
)
def test_a_reported_problem_is_right(bench, problem):
    if os.environ.get("WHOLE_PROBLEMS"):
        check_whole(problem)
    else:
        assert bench.check(shrunk(problem), configs=2) > {"CpuNaive"}


@pytest.mark.parametrize("fields", list(fields_of(valid=False)))
def test_an_impossible_one_is_refused(fields):
    with pytest.raises(mi.BadProblem, match="groups"):
        mi.ConvProblem(**fields)
