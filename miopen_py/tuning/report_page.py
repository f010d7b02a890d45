"""The tuning report as an HTML page."""

from __future__ import annotations

from miopen_py.io import page, tables
from miopen_py.tuning.report import Pick, ProblemReport, TuningReport

_MOST_BARS = 30


def render(report: TuningReport) -> str:
    headers = ["problem", "untuned pick", "untuned ms", "tuned pick", "tuned ms", "gain", "trials", "details"]
    parts = [page.paragraph(report.summary()), page.table(headers, map(_row, report))]
    gains = sorted(((done.gain, done.problem.label()) for done in report if done.gain), reverse=True)
    if gains:
        title = "The largest gains: untuned time over tuned time"
        bars = [page.Bar(label, gain, f"{gain:.2f}x") for gain, label in gains[:_MOST_BARS]]
        parts += [page.heading(title), page.bar_chart(title, bars)]
    return page.document(f"Tuning on {report.target}", *parts)


def _row(done: ProblemReport) -> list[page.Content | page.Cell]:
    facts = [f"key: {done.key}", *["the search is partial"] * (not done.complete)]
    facts += [
        f"{what}: {tables.config(p.config)}"
        for what, p in (("untuned", done.untuned), ("tuned", done.tuned))
        if p
    ]
    facts += [f"{f.solver} {tables.config(f.config)}: {f.outcome}: {f.detail}" for f in done.failures]
    summary = tables.counted(len(done.failures), "failed trial") if done.failures else "configs"
    return [
        done.problem.label(),
        done.untuned.solver if done.untuned else "",
        _time(done.untuned),
        done.tuned.solver if done.tuned else page.Cell("none passed", flagged=True),
        _time(done.tuned),
        page.Cell(f"{done.gain:.2f}x" if done.gain else "", done.gain),
        page.Cell(str(done.measurements), done.measurements),
        page.Cell(page.details(summary, page.bullets(facts)), flagged=bool(done.failures)),
    ]


def _time(pick: Pick | None) -> page.Cell:
    time_ms = pick.time_ms if pick else None
    return page.Cell(tables.milliseconds(time_ms), time_ms)
