"""Our answers beside those of the real libraries, recorded in `picks-rocm-RELEASE.jsonl.bz2`.

python -m benchmarks.miopen_picks FILE... [--tunanet DIRECTORY]
"""

from __future__ import annotations

import argparse
import bz2
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from tabulate import tabulate

import miopen_py as mi
from solvers.rocm import composable_kernel

# The libraries were built without these.
_CK = [solver.name for solver in composable_kernel.SOLVERS]


@cache
def _handle(target: str, tunanet: Path | None) -> mi.Handle:
    heuristic = "tunanet" if tunanet else "wti"
    return mi.Handle(target, ":memory:", exclude=_CK, heuristic=heuristic, tunanet=tunanet, environ={})


def _ranked(problem: mi.ConvProblem, handle: mi.Handle) -> list[list[Any]]:
    try:
        return [[solution.solver, solution.workspace] for solution in mi.get_solutions(problem, handle)]
    except mi.NoSolution:
        return []


def faults(answer: dict[str, Any], release: str, tunanet: Path | None = None) -> Iterator[tuple[str, Any]]:
    """Each respect in which we differ from one recorded answer, with what we say."""
    target = f"{answer['arch']}:{answer['units']}@{release}"
    problem, handle = mi.ConvProblem.from_key(answer["key"]), _handle(target, None)
    dynamic = {solver.name for solver in handle.registry.solvers("rocm") if solver.IsDynamic()} - set(_CK)
    candidates = mi.explain(problem, handle).candidates
    wtis = {c.solver: c.wti or 0.0 for c in candidates if c.applicable and c.solver in dynamic}
    if wtis.keys() != answer["wti"].keys():
        yield "applicability", wtis
    elif not all(math.isclose(wti, answer["wti"][name], rel_tol=2e-5) for name, wti in wtis.items()):
        yield "WTI", wtis
    if (ranked := _ranked(problem, handle)) != answer["by_wti"]:
        yield "order and workspace", ranked
    ranked = _ranked(problem, _handle(target, tunanet)) if tunanet and "default" in answer else None
    if ranked not in (None, answer.get("default")):
        yield "the same with TunaNet", ranked


def answers(path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Each with the release that the file is named for."""
    release = re.findall(r"\d+\.\d+", path.name)[0]
    with bz2.open(path, "rt") as lines:
        yield from ((json.loads(line), release) for line in lines)


def agreement(path: Path, tunanet: Path | None = None) -> Counter[str]:
    counts: Counter[str] = Counter()
    for answer, release in answers(path):
        wrong = [f"wrong in {respect}" for respect, _ in faults(answer, release, tunanet)]
        counts.update(["answers", *(wrong or ["right in every respect"])])
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--tunanet", type=Path, help="the directory of ROCm 7.2's .tn.model files")
    arguments = parser.parse_args()
    for file in arguments.files:
        print(tabulate(agreement(file, arguments.tunanet).items(), [file.name, "count"]), end="\n\n")
