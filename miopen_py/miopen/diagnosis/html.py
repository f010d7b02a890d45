"""The audit as one page."""

from __future__ import annotations

from miopen_py import api
from miopen_py.io import page, tables
from miopen_py.miopen.commands import command_if_any
from miopen_py.miopen.diagnosis.findings import Audit, Section
from miopen_py.miopen.diagnosis.layer import Layer

MOST_BARS = 15


def render(audit: Audit) -> str:
    with_log = any(layer.logged for layer in audit.layers)
    headers = ["problem", "calls", "solver", "source", "ms a call", "total ms", "workspace", "remarks"]
    rows = [_row(audit, layer, with_log) for layer in audit.worst_first]
    return page.document(
        f"Convolutions on {audit.target}",
        page.bullets(audit.overview()),
        *_chart(audit),
        page.heading("Layers"),
        page.paragraph("Click a heading to sort, and a problem for its explanation."),
        page.table(headers + ["in the log"] * with_log, rows),
        *(part for section in audit.sections() for part in _section(section)),
    )


def _chart(audit: Audit) -> list[page.Markup]:
    timed = [(layer, layer.cost) for layer in audit.worst_first if layer.cost]
    bars = [
        page.Bar(layer.problem.label(), layer.total_ms, cost.text(layer.count), cost.estimated)
        for layer, cost in timed[:MOST_BARS]
    ]
    if rest := timed[MOST_BARS:]:
        total, estimates = sum(layer.total_ms for layer, _ in rest), [cost.estimated for _, cost in rest]
        mark = " (estimate)" if all(estimates) else " (partly an estimate)" * any(estimates)
        others = tables.counted(len(rest), "other problem")
        bars.append(page.Bar(others, total, tables.milliseconds(total) + mark, any(estimates)))
    title = "Where the time goes"
    legend = "Milliseconds over all calls. Hatched bars are estimates from WTI; the others were measured."
    return [page.heading(title), page.paragraph(legend), page.bar_chart(title, bars)] if bars else []


def _row(audit: Audit, layer: Layer, with_log: bool) -> list[page.Content | page.Cell]:
    problem, cost = layer.problem, layer.cost
    explanation = [page.preformatted(str(api.explain(problem, audit.handle)))]
    if audit.handle.target.rules.mirrors and (command := command_if_any(problem)):
        explanation.insert(0, page.preformatted(command))
    fallback = layer.fallback and f"{layer.fallback} fallback"
    remarks = filter(None, [fallback, *layer.suspicions, *layer.notes, *layer.disagreements, layer.caveat])
    logged = page.Cell(layer.logged.text() if layer.logged else "", flagged=bool(layer.disagreements))
    return [
        page.details(problem.label(), *explanation),
        page.Cell(str(layer.count), layer.count),
        layer.solver,
        page.Cell(layer.pick.source if layer.pick else "", flagged=not layer.hit),
        page.Cell(cost.text(), cost.ms) if cost else "",
        page.Cell(cost.text(layer.count), layer.total_ms) if cost else "",
        page.Cell(tables.size(layer.workspace), layer.workspace),
        page.Cell("; ".join(remarks), flagged=True),
        *[logged] * with_log,
    ]


def _section(section: Section) -> list[page.Markup]:
    items = [f"{layer.problem.label()}, {layer.solver}: {remark}" for layer, remark in section.rows]
    return [page.heading(section.title), page.bullets(items)]
