"""Layers that run on the wrong solver, or on none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs

from miopen_py.diagnosis import figures
from miopen_py.diagnosis.case import Case
from miopen_py.diagnosis.finding import Finding, Remedy, Severity, cost_of, quoted
from miopen_py.diagnosis.outcome import Outcome, is_naive, searched_afresh
from miopen_py.diagnosis.what_if import WhatIf
from miopen_py.io import tables

NO_ALGORITHM = "No suitable algorithm"
LOG_COMMANDS = {"MIOPEN_ENABLE_LOGGING_CMD": "1", "MIOPEN_LOG_LEVEL": "5"}

_NAIVE_NAMES = {
    "fwd": "ConvDirectNaiveConvFwd",
    "bwd": "ConvDirectNaiveConvBwd",
    "wrw": "ConvDirectNaiveConvWrw",
}
_DILATED = (
    "MIOpen's workspace query gives GEMM 0 bytes whenever a convolution is dilated, so Find passes over it"
)
_NEVER_STORED = "It stores no record after a refusal, so every process searches again."


def naive_for(layer: Outcome) -> str:
    return _NAIVE_NAMES[layer.asked.canonical().direction]


def findings(case: Case, what_if: WhatIf) -> Iterator[Finding]:
    layers = case.worst_first
    yield from _no_solver(case, what_if, [layer for layer in layers if layer.solver is None])
    yield from _refused(case, what_if, [layer for layer in layers if layer.solver and layer.refused])
    by_cause: dict[str, list[Outcome]] = defaultdict(list)
    for layer in layers:
        if layer.naive and not layer.refused:
            by_cause[_why_naive(case, layer)].append(layer)
    for cause, group in by_cause.items():
        yield _naive(case, what_if, cause, group)
    yield from _stray_naive(case, what_if)
    unfolded = [one for one in layers if one.algorithm == "GEMM" and max(one.asked.filter) > 1]
    # Where the log and the mirror disagree, the mirror's "what if" is worth little.
    if improvable := [
        layer for layer in unfolded if layer.predicted == layer.solver and what_if.can_improve(layer)
    ]:
        yield from _gemm_fallback(case, what_if, improvable)


def _verb(layers: Sequence[Outcome], verb: str) -> str:
    """Such as "2 layers run", or "1 layer will run" for a prediction."""
    if all(layer.evidence == "predicted" for layer in layers):
        return f"{figures.counted(len(layers), 'layer')} will {verb}"
    return figures.counted(len(layers), "layer", verb)


def _show_layers(case: Case) -> Remedy:
    """It cures nothing, so a script leaves it out."""
    logging = Remedy.setting(LOG_COMMANDS, case.windows)
    return Remedy(logging.action, "the next log names the layers, and the doctor can say more")


def _fast(what_if: WhatIf, remedies: Sequence[Remedy] = ()) -> list[Remedy]:
    """FAST mode cures a refusal even where it changes no pick."""
    if what_if.fast is None or any(remedy.variables == what_if.fast.remedy.variables for remedy in remedies):
        return []
    return [attrs.evolve(what_if.fast.remedy, effect="GEMM gets its workspace, and nothing is searched")]


def _no_solver(case: Case, what_if: WhatIf, layers: list[Outcome]) -> Iterator[Finding]:
    logged = [message for message in case.log.messages.values() if NO_ALGORITHM in message.text]
    if not (layers or logged):
        return
    mirror, causes = case.mirror, []
    refused = [(solver, size) for layer in layers for solver, size in layer.refused.items()]
    if refused := refused or ([] if layers else [refusal[:2] for refusal in case.log.stray_refusals]):
        causes.append(f"{_refusals(refused)}. {_DILATED}.")
    obstacles = [mirror.obstacle(layer.asked, naive_for(layer)) for layer in layers]
    switched_off = {
        name: "1" for name, value in case.variables.items() if "NAIVE_CONV" in name and value == "0"
    }
    if any(obstacles):
        causes.append(
            f"The naive solver, the last resort, is out: {figures.listed(filter(None, obstacles), 2)}."
        )
    else:
        switches = figures.listed(f"{name}=0" for name in switched_off)
        causes.append(
            f"The naive solver is switched off by {switches}, and nothing else can run."
            if switched_off
            else "The naive solver normally takes what is left, so it is probably switched off."
        )
    remedies = what_if.remedies(layers) if layers else []
    if not (remedies or any(obstacles)):
        named = [mirror.switch(naive_for(layer)) for layer in layers] or [mirror.switch(_NAIVE_NAMES["fwd"])]
        switches_on = switched_off or dict.fromkeys(filter(None, named), "1")
        remedies = [*_fast(what_if), Remedy.setting(switches_on, case.windows, "it runs, though slowly")]
    which = f" for {figures.counted(len(layers), 'layer')}" * bool(layers)
    yield Finding(
        kind="no-solver",
        title=f'MIOpen {"fails" if logged else "will fail"} with "{NO_ALGORITHM}"{which}',
        cause=" ".join(causes),
        remedies=remedies + [_show_layers(case)] * (not layers),
        layers=layers,
        severity=Severity.FAILS,
        quotes=list(map(quoted, logged)),
    )


def _refusals(refused: Sequence[tuple[str, int]]) -> str:
    solvers = figures.listed((solver for solver, _ in refused), 2)
    sizes = sorted({size for _, size in refused}, reverse=True)
    most = "up to " * (len(sizes) > 1) + tables.size(sizes[0])
    return f"{solvers} needed {figures.listed(sizes, 4)} bytes of workspace ({most})"


def _refused(case: Case, what_if: WhatIf, layers: list[Outcome]) -> Iterator[Finding]:
    strays = case.log.stray_refusals
    if not (layers or strays):
        return
    refused = [*((s, size) for one in layers for s, size in one.refused.items()), *(r[:2] for r in strays)]
    offered = {size for one in layers for _, size in one.seen.refusals.values()} | {r[2] for r in strays}
    naive = [layer for layer in layers if layer.naive]
    remedies = what_if.remedies(naive or layers) if layers else []
    by_query = any(solver.startswith("Gemm") for solver, _ in refused) and offered <= {0}
    if by_query and (strays or any(max(layer.asked.dilation) > 1 for layer in layers)):
        why, remedies = _DILATED, [*_fast(what_if, remedies), *remedies]
    else:
        why = "Memory was short, or MIOpen's workspace query asked the program for too little"
        more = Remedy(
            "Free GPU memory, or lift the program's limit on workspace", "Find can time every solver"
        )
        remedies = [*remedies, *_fast(what_if, remedies), more]
    solvers = figures.listed((solver for solver, _ in refused), 2)
    title = f"Find passes over {solvers} for lack of workspace"
    if naive:
        title += f", so {_verb(naive, 'run')} on the naive solver"
    elif not layers:
        why += " and usually runs the naive solver"
    got = f" and got {figures.listed(sorted(offered))}" * bool(offered)
    finding = Finding(
        kind="workspace-refused",
        title=title,
        cause=f"{_refusals(refused)}{got}. {why}. {_NEVER_STORED}",
        remedies=remedies + [_show_layers(case)] * (not layers),
        layers=layers,
        cost=f"unknown from {figures.counted(strays.total(), 'warning')} alone, but often most of a run",
    )
    if naive:
        finding = attrs.evolve(finding, **cost_of(naive, case.total_ms))
    elif layers:
        search_ms = sum(layer.search_ms for layer in layers)
        cost = f"{figures.marked(search_ms, True)} of searching in each process" * bool(search_ms)
        finding = attrs.evolve(finding, cost_ms=search_ms or None, estimated=True, cost=cost)
    yield finding
    if naive:
        title = f"{_verb(naive, 'run')} on the naive solver"
        yield attrs.evolve(finding, kind="naive", title=title, layers=naive, is_echo=True)


def _why_naive(case: Case, layer: Outcome) -> str:
    mirror, problem = case.mirror, layer.asked
    needed, ceiling = mirror.gemm_workspace(problem) or (0, 0)
    if needed > case.log.ceilings.get(needed, ceiling):
        return "ceiling"
    if len(layer.times) > 1:
        return "fastest"
    fresh = searched_afresh(problem, mirror).winner
    if fresh is not None and not fresh.naive:
        return "unexpected"
    return "layout" if problem.channels_last else "alone"


def _naive(case: Case, what_if: WhatIf, why: str, layers: list[Outcome]) -> Finding:
    mirror, remedies = case.mirror, what_if.remedies(layers)
    here = f"on {mirror.architecture} under ROCm {mirror.release.rocm}"
    if why == "ceiling":
        needed, ceiling = max(mirror.gemm_workspace(layer.asked) or (0, 0) for layer in layers)
        ceiling = case.log.ceilings.get(needed, ceiling)
        cause = (
            f"GEMM's im2col would need {needed} bytes ({tables.size(needed)}) of "
            f"workspace, over its ceiling of {ceiling} ({tables.size(ceiling)}), and nothing else can run."
        )
    elif why == "fastest":
        cause = "Find timed the other solvers, and they were slower still."
    elif why == "unexpected":
        expected = [searched_afresh(layer.asked, mirror).winner for layer in layers]
        cause = (
            f"A fresh search {here} should find {figures.listed((p.solver for p in expected if p), 2)}. "
            "An old record, the find mode or a solver that failed to build keeps it from that."
        )
        remedies.insert(0, retuning(layers, "a new search replaces the record"))
    elif why == "layout":
        cause = f"No other solver takes such a channels-last (NHWC) problem {here}."
    else:
        blocking = [r for r in remedies if any(name.startswith("MIOPEN_DEBUG") for name in r.variables)]
        switches = figures.listed(f"{n}={case.variables[n]}" for remedy in blocking for n in remedy.variables)
        cause = f"{switches} switches off the others." if blocking else f"No other solver can run {here}."
    title = f"{_verb(layers, 'run')} on the naive solver, MIOpen's slow last resort"
    return Finding(
        kind="naive",
        title=title,
        cause=cause,
        remedies=remedies,
        layers=layers,
        **cost_of(layers, case.total_ms),
    )


def retuning(layers: Sequence[Outcome], effect: str) -> Remedy:
    action = "Retune: run the program once with MIOPEN_FIND_ENFORCE=SEARCH_DB_UPDATE, or the script of --fix"
    return Remedy(action, effect, retune=[layer.asked for layer in layers])


def _stray_naive(case: Case, what_if: WhatIf) -> Iterator[Finding]:
    times = {solver: ms for solver, ms in case.log.stray_times_ms.items() if is_naive(solver)}
    if times:
        total_ms = sum(times.values())
        yield Finding(
            kind="naive",
            title="MIOpen chose the naive solver, its slow last resort",
            cause=f"The log shows {figures.listed(times)}, but not for which layer.",
            remedies=[*(_fast(what_if) if case.log.stray_refusals else []), _show_layers(case)],
            cost_ms=total_ms or None,
            estimated=True,  # after a fallback, MIOpen makes its times up
            cost=f"{figures.duration(total_ms)} by the log's own figures" * bool(total_ms),
        )


def _gemm_fallback(case: Case, what_if: WhatIf, layers: list[Outcome]) -> Iterator[Finding]:
    if not (remedies := what_if.remedies(layers)):
        return
    workspace = max(
        layer.workspace or (case.mirror.gemm_workspace(layer.asked) or (0,))[0] for layer in layers
    )
    cause = (
        f"im2col unfolds each input into a workspace of up to {tables.size(workspace)} before it multiplies."
    )
    if any(layer.asked.dtype == "bf16" and layer.asked.rank < 3 for layer in layers):
        cause = f"There is no BF16 Winograd, so {cause}"
    total_ms, estimated = sum(one.total_ms for one in layers), any(one.estimated for one in layers)
    saved_ms = max(remedy.saved_ms for remedy in remedies)
    yield Finding(
        kind="gemm-fallback",
        title=f"{_verb(layers, 'fall')} back on im2col and GEMM",
        cause=cause,
        remedies=remedies,
        layers=layers,
        cost_ms=saved_ms,
        estimated=True,
        cost=f"{figures.marked(saved_ms, True)} of their {figures.duration(total_ms, estimated)} is waste",
    )
