"""Runs of problems that differ only in a size, each of which starts a search."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from miopen_py.diagnosis import figures
from miopen_py.diagnosis.case import Case
from miopen_py.diagnosis.finding import Finding, Remedy
from miopen_py.diagnosis.findings.remedies import fast_mode
from miopen_py.diagnosis.outcome import Outcome
from miopen_py.diagnosis.what_if import WhatIf
from miopen_py.problems.conv.problem import ConvProblem

FEWEST_SHAPES = 3


def findings(case: Case, what_if: WhatIf) -> Iterator[Finding]:
    alike: dict[Hashable, list[Outcome]] = defaultdict(list)
    for layer in case.layers:
        # A result in the log is of a search too, the first time that its key is seen.
        if layer.search or (layer.evidence == "log" and case.mirror.find(layer.asked).searches):
            p = layer.asked
            kind = p.dtype, p.layout, p.direction, p.transposed
            alike[p.c, p.k, p.filter, p.stride, p.pad, p.dilation, p.groups, kind].append(layer)
    runs = sorted((run for run in alike.values() if _is_varied([one.asked for one in run])), key=len)
    if not runs:
        return
    layers, longest = [layer for run in runs for layer in run], [layer.asked for layer in runs[-1]]
    sizes = sorted({problem.size for problem in longest})
    if len(sizes) > 1:
        varying = [axis for axis in range(len(sizes[0])) if len({size[axis] for size in sizes}) > 1]
        noun = "length" if len(varying) == 1 else "size"
        values = ["x".join(str(size[axis]) for axis in varying) for size in sizes]
    else:
        noun, values = "batch size", [str(n) for n in sorted(problem.n for problem in longest)]
    search_ms = sum(layer.search_ms for layer in layers)
    pad = f"Pad each input to one of a few {noun}s, such as the next multiple of a round number"
    yield Finding(
        kind="many-shapes",
        title=f"{len(layers):,} problems differ only in {noun}, and each starts a search",
        cause=(
            f"MIOpen keys its records by exact shape. One layer, {longest[0].c}>{longest[0].k} with filter "
            f"{'x'.join(map(str, longest[0].filter))}, comes in the {noun}s {figures.listed(values, 4)}."
        ),
        remedies=[*fast_mode(what_if, "nothing is timed"), Remedy(pad, f"only a new {noun} stalls")],
        layers=layers,
        cost_ms=search_ms or None,
        estimated=True,
        cost=f"{figures.marked(search_ms, True)} so far, and a stall at every new {noun}" * bool(search_ms),
    )


def _is_varied(problems: Sequence[ConvProblem]) -> bool:
    """A network's own levels, each half as high and wide as the last, count as one shape."""
    shapes: list[ConvProblem] = []
    for problem in sorted({(one.n, one.size): one for one in problems}.values(), key=lambda one: one.size):
        if not any(_is_level_of(problem, other) for other in shapes):
            shapes.append(problem)
        if len(shapes) >= FEWEST_SHAPES:
            return True
    return False


def _is_level_of(large: ConvProblem, small: ConvProblem) -> bool:
    """A video's depth need not halve with its frames. Levels may be padded, or rounded up."""
    sides = list(zip(large.size, small.size, strict=True))[-2:]
    if large.n != small.n or len(sides) < 2 or min(large.size[-2:]) == 1:
        return False
    margin = max(large.filter)
    return any(all(abs(x - y * 2**level) <= margin * 2**level for x, y in sides) for level in range(1, 8))
