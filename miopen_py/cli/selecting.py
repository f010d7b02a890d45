"""`find` and `explain`."""

from __future__ import annotations

from collections import Counter

import click

from miopen_py import api, tables
from miopen_py.cli import output
from miopen_py.cli.options import with_handle, with_workload
from miopen_py.handle import Handle
from miopen_py.solution import Solution
from miopen_py.workloads.workload import Workload


@click.command()
@with_workload
@with_handle
def find(workload: Workload, handle: Handle, as_json: bool) -> None:
    """Show the pick for each unique problem."""
    picks = [(api.find_convolution(problem, handle), count) for problem, count in workload.items()]
    if as_json:
        fields = ("solver", "source", "wti", "time_ms", "workspace", "config")
        output.show_json(
            [
                {"key": s.problem.key, "count": count, **{f: getattr(s, f) for f in fields}}
                for s, count in picks
            ]
        )
        return
    rows = [
        (
            s.problem.label(),
            count,
            s.solver,
            s.source,
            tables.wti(s.wti),
            tables.milliseconds(s.time_ms),
            tables.size(s.workspace),
        )
        for s, count in picks
    ]
    table = tables.render(rows, ["problem", "count", "solver", "source", "WTI", "ms", "workspace"])
    output.show(table, _summary(picks, handle))


def _summary(picks: list[tuple[Solution, int]], handle: Handle) -> str:
    sources = Counter(solution.source for solution, _ in picks)
    calls = tables.counted(sum(count for _, count in picks), "call")
    text = f"{tables.counted(len(picks), 'unique problem')} ({calls}) on {handle.target.identity.name}: "
    text += ", ".join(f"{count} from {source}" for source, count in sources.most_common()) + "."
    if all(solution.time_ms is not None for solution, _ in picks):
        total = sum((solution.time_ms or 0) * count for solution, count in picks)
        text += f" Recorded time of all calls: {tables.milliseconds(total)} ms."
    return text


@click.command()
@with_workload
@with_handle
def explain(workload: Workload, handle: Handle, as_json: bool) -> None:
    """Show every solver, and why it lost."""
    explanations = [(api.explain(problem, handle), count) for problem, count in workload.items()]
    if as_json:
        output.show_json([{**explanation.as_dict(), "count": count} for explanation, count in explanations])
    else:
        output.show(*(explanation for explanation, _ in explanations))
