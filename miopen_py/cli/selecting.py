"""`find` and `explain`."""

from __future__ import annotations

from pathlib import Path

import click

from miopen_py import api
from miopen_py.cli import output
from miopen_py.cli.options import handle_flags, with_handle, with_workload
from miopen_py.cli.paths import check_outputs
from miopen_py.handle import Handle
from miopen_py.io.writing import write_text
from miopen_py.miopen.commands import command_if_any
from miopen_py.workloads.workload import Workload

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@with_workload
@with_handle
@click.option("--fix", type=_FILE, help="Write a script that has MIOpen retune the misses and suspect hits.")
@click.option("--html", "page", type=_FILE, help="Write a page with every layer's explanation.")
def find(workload: Workload, handle: Handle, as_json: bool, fix: Path | None, page: Path | None) -> None:
    """Show the pick for each unique problem; on a gfx target, with an audit."""
    from miopen_py.miopen.diagnosis import html, script, text
    from miopen_py.miopen.diagnosis.findings import Audit

    if fix and not handle.target.rules.mirrors:
        raise click.UsageError("--fix writes MIOpenDriver commands, for a gfx --target; here, use `tune`")
    check_outputs(handle, fix, page)
    audit = Audit(workload, handle)
    if fix:
        write_text(fix, script.render(audit), executable=True)
    if page:
        write_text(page, html.render(audit))
    if as_json:
        output.show_json([layer.as_dict() for layer in audit.layers])
        if handle.target.rules.mirrors or workload.skips.counts:
            click.echo(text.overview(audit), err=True)
    else:
        output.show(*text.paragraphs(audit, handle_flags()))


@click.command()
@with_workload
@with_handle
def explain(workload: Workload, handle: Handle, as_json: bool) -> None:
    """Show every solver, and why it lost."""
    explanations = [api.explain(problem, handle) for problem in workload]
    commands = [command_if_any(problem) for problem in workload]
    if as_json:
        output.show_json(
            [
                {**explanation.as_dict(), "count": count, "command": command}
                for explanation, command, (_, count) in zip(
                    explanations, commands, workload.items(), strict=True
                )
            ]
        )
    elif handle.target.rules.mirrors:
        output.show(
            *(part for pair in zip(explanations, commands, strict=True) for part in pair if part is not None)
        )
    else:
        output.show(*explanations)
