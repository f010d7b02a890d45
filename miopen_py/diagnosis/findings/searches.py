"""Time that goes into Find's searches rather than into convolutions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import attrs

from miopen_py.diagnosis import figures
from miopen_py.diagnosis.case import Case
from miopen_py.diagnosis.finding import Finding, Remedy
from miopen_py.diagnosis.findings.solvers import naive_for
from miopen_py.diagnosis.mirror import Mirror
from miopen_py.diagnosis.outcome import FIND_ENFORCE, FIND_MODE, Outcome, Search, is_naive
from miopen_py.diagnosis.what_if import WhatIf, drawback
from miopen_py.problems.conv.problem import ConvProblem

WATCHDOG_MS = 2000  # Windows resets a driver whose kernel runs longer
FEWEST_SHAPES = 3

# A search is worth a finding from this long: as the input shows it, and as the mirror guesses it.
_SEEN_MS, _GUESSED_MS = 1000, 5000


def findings(case: Case, what_if: WhatIf) -> Iterator[Finding]:
    yield from _many_shapes(case, what_if)
    # Where the naive solver wins, the finding about that counts its search.
    searched = {one: one.search for one in case.layers if one.search and not one.naive}
    seen_ms = sum(
        _on_naive_ms(s, case.mirror) if s.estimated else s.ms for s in searched.values() if _shown(s)
    )
    guessed_ms = sum(search.ms for search in searched.values() if not _shown(search))
    if seen_ms >= _SEEN_MS or guessed_ms >= _GUESSED_MS:
        yield _search_cost(case, what_if, dict(sorted(searched.items(), key=lambda pair: -pair[1].ms)))


def _shown(search: Search) -> bool:
    return search.seen or not search.estimated


def _on_naive_ms(search: Search, mirror: Mirror) -> float:
    others = {solver: ms for solver, ms in search.times.items() if not is_naive(solver)}
    return mirror.search_ms(search.times) - mirror.search_ms(others)


def _search_cost(case: Case, what_if: WhatIf, searches: dict[Outcome, Search]) -> Finding:
    mirror, layers = case.mirror, list(searches)
    total_ms = sum(search.ms for search in searches.values())
    estimated = any(search.estimated for search in searches.values())
    naive_ms = min(sum(_on_naive_ms(search, mirror) for search in searches.values()), total_ms)
    slowest = max(searches.values(), key=lambda search: search.naive_ms)
    always = mirror.find_mode == "NORMAL"
    cause = f"{'In NORMAL mode' if always else 'For each problem with no record,'} Find times every solver"
    if slowest.naive_ms:
        # A measured time is given as the log has it, so that it can be found there.
        run = (
            f"{figures.number(slowest.naive_ms)} ms"
            if slowest.seen
            else figures.marked(slowest.naive_ms, True)
        )
        run = "up to " * (len(layers) > 1) + run
        cause += f", naive included: {run} a run, and {figures.percent(naive_ms / total_ms)} of the search"
    if slowest.naive_ms >= WATCHDOG_MS:
        cause += ". On Windows so long a kernel can make the watchdog reset the driver"
    remedies = [
        *sorted(
            [*_without_searching(what_if), *_without_naive(case, layers, naive_ms)],
            key=lambda remedy: "; but " in remedy.effect,
        ),
        *_with_records(case, layers),
        *_by_upgrading(case, what_if, list(searches.values()), total_ms),
    ]
    tense = "takes" if any(map(_shown, searches.values())) else "will take"
    return Finding(
        kind="search-cost",
        title=f"Find's search {tense} {figures.marked(total_ms, estimated)} before the first result",
        cause=f"{cause}.",
        remedies=remedies,
        layers=layers,
        cost_ms=total_ms,
        estimated=estimated,
        cost=(
            f"{figures.marked(total_ms, estimated)} for {figures.counted(len(layers), 'layer')}, "
            f"{'in each process' if always else 'until a record is stored'}; compiling adds to it"
        ),
    )


def _without_searching(what_if: WhatIf) -> Iterator[Remedy]:
    if what_if.fast is not None and (slower := what_if.side_effects(what_if.fast)) is not None:
        yield attrs.evolve(what_if.fast.remedy, effect=f"nothing is timed{drawback(slower)}")


def _without_naive(case: Case, layers: Sequence[Outcome], saved_ms: float) -> Iterator[Remedy]:
    """Only for the directions in which no layer depends on the naive solver."""
    needed = {naive_for(layer) for layer in case.layers if layer.naive}
    timed = {naive_for(layer) for layer in layers if layer.search and layer.search.naive_ms}
    switches = sorted(filter(None, map(case.mirror.switch, timed - needed)))
    if switches and saved_ms >= _SEEN_MS / 2:
        saving = f"{'up to ' * bool(timed & needed)}{figures.marked(saved_ms, True)}"
        effect = f"Find skips naive and saves {saving}; a layer that has no other solver would fail"
        yield Remedy.setting(dict.fromkeys(switches, "0"), case.windows, effect)


def _with_records(case: Case, layers: Sequence[Outcome]) -> Iterator[Remedy]:
    if case.mirror.find_mode == "NORMAL":
        variables = {FIND_MODE: "HYBRID"} | dict.fromkeys({FIND_ENFORCE} & case.variables.keys())
        effect = "a warm user database spares the search; in PyTorch, leave cudnn.benchmark off too"
        yield Remedy.setting(variables, case.windows, effect)
    elif not all(layer.refused for layer in layers):
        folder = r"%USERPROFILE%\.miopen\db" if case.windows else "~/.config/miopen"
        yield Remedy(f"Keep the user database, {folder}, between runs", "each problem is searched only once")


def _by_upgrading(case: Case, what_if: WhatIf, searches: Sequence[Search], now_ms: float) -> Iterator[Remedy]:
    for rocm in case.mirror.later_releases():
        later = case.mirror.what_if(rocm=rocm)
        if (then_ms := sum(later.search_ms(search.times) for search in searches)) < now_ms / 2 and all(
            search.times for search in searches
        ):
            yield Remedy(what_if.upgrade(rocm), f"Find abandons naive early: {figures.marked(then_ms, True)}")
            return


def _many_shapes(case: Case, what_if: WhatIf) -> Iterator[Finding]:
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
    pad = Remedy(f"Pad each input to one of a few {noun}s, such as the next multiple of a round number")
    yield Finding(
        kind="many-shapes",
        title=f"{len(layers):,} problems differ only in {noun}, and each starts a search",
        cause=(
            f"MIOpen keys its records by exact shape. One layer, {longest[0].c}>{longest[0].k} with filter "
            f"{'x'.join(map(str, longest[0].filter))}, comes in the {noun}s {figures.listed(values, 4)}."
        ),
        remedies=[*_without_searching(what_if), attrs.evolve(pad, effect=f"only a new {noun} stalls")],
        layers=layers,
        cost_ms=search_ms or None,
        estimated=True,
        cost=f"{figures.marked(search_ms, True)} so far, and a stall at every new {noun}" * bool(search_ms),
    )


def _is_varied(problems: Sequence[ConvProblem]) -> bool:
    """A network's own levels, each half as high and wide as the last, count as one shape."""
    shapes: list[ConvProblem] = []
    for problem in sorted(problems, key=lambda one: one.size):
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
