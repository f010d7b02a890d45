"""The audit for a terminal."""

from __future__ import annotations

import shlex

from miopen_py.diagnosis.audit.layer import AuditedLayer
from miopen_py.diagnosis.audit.summary import Audit, Section
from miopen_py.io import tables

MOST_ROWS = 10


def paragraphs(audit: Audit, flags: list[str]) -> list[str]:
    """The picks; then, for a mirrored library, what stands out; then the overview.

    `flags` give another command the same handle.
    """
    sections = audit.sections() if audit.handle.target.rules.mirrors else []
    caveats = {layer.solver: layer.caveat for layer in audit.layers if layer.caveat}
    footnotes = [tables.printable(f"? {solver}: {caveat}") for solver, caveat in caveats.items()]
    picks = "\n".join([_picks(audit.layers), *footnotes])
    return [picks, *map(_section, sections), *_costliest(audit, flags), overview(audit)]


def _costliest(audit: Audit, flags: list[str]) -> list[str]:
    """The tables have labels, which no command takes."""
    layer = audit.worst_first[0]
    if not (audit.handle.target.rules.mirrors and layer.total_ms and len(audit.layers) > 1):
        return []
    command = tables.printable(shlex.join(["miopen-py", "explain", layer.problem.key, *flags]))
    return [
        f"The costliest is {layer.problem.label()}. For the reasons:\n  {command}\n"
        "For causes and remedies, give the same arguments to `miopen-py doctor`."
    ]


def overview(audit: Audit) -> str:
    return "\n".join(map(tables.printable, audit.overview()))


def _picks(layers: list[AuditedLayer]) -> str:
    headers = ["problem", "count", "solver", "source", "WTI", "ms", "workspace", "in the log"]
    if not any(layer.logged for layer in layers):
        headers.pop()
    return tables.render([_pick(layer)[: len(headers)] for layer in layers], headers)


def _pick(layer: AuditedLayer) -> list[object]:
    pick = layer.pick
    figures = (
        [tables.wti(pick.wti), tables.milliseconds(pick.time_ms), tables.size(pick.workspace)] if pick else []
    )
    return [
        layer.problem.label(),
        layer.count,
        layer.solver + " ?" * bool(layer.caveat),
        *([pick.source, *figures] if pick else [None] * 4),
        layer.logged and layer.logged.text() + " (disagrees)" * bool(layer.disagreements),
    ]


def _section(section: Section) -> str:
    rows = [
        (
            layer.problem.label(),
            layer.count,
            layer.solver,
            layer.cost and layer.cost.text(layer.count),
            remark,
        )
        for layer, remark in section.rows[:MOST_ROWS]
    ]
    lines = [f"{section.title}:", tables.render(rows, ["problem", "count", "solver", "total ms", "remark"])]
    if more := len(section.rows) - len(rows):
        lines.append(f"and {more} more; --json and --html have them all")
    return "\n".join(lines)
