"""`find` and `explain`."""

from __future__ import annotations

from pathlib import Path

import click

from miopen_py import api
from miopen_py.cli import output
from miopen_py.cli.options import FILE, handle_flags, with_handle, with_workload
from miopen_py.cli.paths import check_outputs
from miopen_py.handle import Handle
from miopen_py.io import tables
from miopen_py.io.writing import write_text
from miopen_py.miopen.commands import command_if_any
from miopen_py.miopen.log import Log
from miopen_py.workloads.workload import Workload


@click.command()
@with_workload
@with_handle
@click.option("--fix", type=FILE, help="Write a script that has MIOpen retune the misses and suspect hits.")
@click.option("--html", "page", type=FILE, help="Write a page with every layer's explanation.")
def find(workload: Workload, handle: Handle, as_json: bool, fix: Path | None, page: Path | None) -> None:
    """Show the pick for each unique problem; on a gfx target, with an audit."""
    from miopen_py.diagnosis.audit.summary import Audit
    from miopen_py.diagnosis.case import Case
    from miopen_py.diagnosis.diagnosis import Diagnosis
    from miopen_py.diagnosis.reports import html, listing, script

    if fix and not handle.target.rules.mirrors:
        raise click.UsageError("--fix writes MIOpenDriver commands, for a gfx --target; here, use `tune`")
    check_outputs(handle, fix, page)
    audit = Audit(workload, handle)
    if fix and audit.mirror:
        write_text(fix, script.of_audit(audit, audit.mirror, fix), executable=True)
    if page and audit.mirror:
        write_text(page, html.of_diagnosis(Diagnosis(Case(workload, audit.mirror))))
    elif page:
        write_text(page, html.of_audit(audit))
    if as_json:
        output.show_json([layer.as_dict() for layer in audit.layers])
        if handle.target.rules.mirrors or workload.skips.counts:
            click.echo(listing.overview(audit), err=True)
    else:
        output.show(*listing.paragraphs(audit, handle_flags()))


@click.command()
@with_workload
@with_handle
@click.option("--all", "everything", is_flag=True, help="Give a row to each solver that does not apply, too.")
def explain(workload: Workload, handle: Handle, as_json: bool, everything: bool) -> None:
    """Show the solvers that decide each pick, and why the others lost."""
    from miopen_py.diagnosis.case import under_logged_release
    from miopen_py.diagnosis.mirror import Mirror
    from miopen_py.diagnosis.reports import forecast

    mirror = None
    if handle.target.rules.mirrors:
        mirror = under_logged_release(Mirror(handle), workload.log or Log())
        handle = mirror.handle
    listed, texts = [], []
    for problem, count in workload.items():
        explanation, command = api.explain(problem, handle), command_if_any(problem)
        found = mirror.find(problem) if mirror and command else None
        if as_json:
            extra = {"find": forecast.as_dict(found)} if found else {}
            listed.append({**explanation.as_dict(), "count": count, "command": command, **extra})
            continue
        texts.append(explanation._text(folded=not everything))
        if command and found:
            texts += ["\n".join(map(tables.printable, forecast.lines(found))), command]
    if as_json:
        output.show_json(listed)
    else:
        output.show(*texts)
